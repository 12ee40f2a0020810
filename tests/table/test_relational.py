"""sort, group_by and merge, against pandas."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._execute import scratch
from dosna_like._table.relational import keys, sorting
from dosna_like.testing._examples import assert_same, seeds
from tests.support import given_on_all_ranks
from tests.table.test_tables import as_lists, legend, ragged  # noqa: F401 (a fixture)

pd, pa = map(pytest.importorskip, ("pandas", "pyarrow"))
collective = pytest.mark.collective

KEYS = ["int", "float", "text", "nullable", "flag", "heavy", "time", "wide"]
SIZES = st.sampled_from(
    [(0, 1 << 30), (1, 1 << 30), (3, 1 << 30), (150, 1 << 30), (150, 60_000), (150, 60_000)]
)
"""Rows, and the memory of a rank."""
BY = st.lists(st.sampled_from(KEYS), min_size=1, max_size=2, unique=True)


def frame_of(seed, count):
    random = np.random.default_rng(seed)

    def some(*values):
        return [values[number] for number in random.integers(len(values), size=count)]

    return pd.DataFrame(
        {
            "int": random.integers(-20, 20, count).astype("i2"),
            "float": np.array(some(np.nan, -np.inf, -1.5, -0.0, 0.0, 1, 1 + 2e-16, 1e300), float),
            "text": pd.array(some("", "a", "ab", "é", "z", None), "string"),
            "nullable": pd.array(some(-(2**63), -1, 2**63 - 2, 2**63 - 1, None), "Int64"),
            "flag": pd.array(some(True, False, None), "boolean"),
            "heavy": np.where(random.random(count) < 0.9, 5, random.integers(0, 9, count)),
            "time": np.array(some("1960-01-01", "2020-05-05", "NaT"), "M8[us]"),
            "wide": np.array(some(0, 2**63, 2**64 - 1), "u8"),
            "x": np.where(random.random(count) < 0.2, np.nan, random.normal(1e6, 1, count)),
            "n": pd.array(some(1, 2, 7, None), "Int32"),
            "row": np.arange(count),
        }
    )


def table_of(frame, names):
    """With the ragged column `hits`, which follows from `row`."""
    rows = frame["row"].to_numpy()
    hits = dn.Ragged(rows.repeat(rows % 3), np.append(0, (rows % 3).cumsum()))
    chunked = dn.asdataset(rows, chunks=7)
    return dn.Table(frame[list(dict.fromkeys(names))]).with_columns(row=chunked, hits=hits)


def plain(values):
    """As lists, with None for what is missing."""
    found = values.tolist() if not hasattr(values, "isna") else values.astype(object).tolist()
    return [x if isinstance(x, list) else None if pd.isna(x) else x for x in found]


def hits_of(rows):
    return [[] if row is None else [row] * (int(row) % 3) for row in rows]


@collective
@given_on_all_ranks(st.tuples(seeds, SIZES, BY, st.lists(st.booleans(), min_size=2, max_size=2)))
def test_sort(memory, monkeypatch, case):
    seed, (count, nbytes), by, descending = case
    memory(nbytes)
    monkeypatch.setattr(sorting, "_MOST_RANGES", 2 if seed % 2 else 256)
    frame, descending = frame_of(seed, count), descending[: len(by)]
    found = table_of(frame, [*by, "x", "text"]).sort(by, descending)
    expected = frame.sort_values(by, ascending=[not each for each in descending], kind="stable")
    assert found.index.tolist() == found["row"].tolist() == expected["row"].tolist()
    assert found["hits"].tolist() == hits_of(expected["row"])
    for name in [*by, "x", "text"]:
        assert plain(found[::-1][name]) == plain(expected[name])[::-1]


@collective
@given_on_all_ranks(st.tuples(seeds, SIZES, BY))
def test_group_by(memory, case):
    seed, (count, nbytes), by = case
    memory(nbytes)
    frame = frame_of(seed, count)
    wanted = {
        f"{f}_{x}": (x, f) for x in "xn" for f in ("count", "sum", "mean", "std", "min", "max", "first")
    }
    wanted |= {f"{f}_{x}": (x, f) for x in ("text", "time", "flag") for f in ("min", "max", "first")}
    calls = {name: f"{function}({column})" for name, (column, function) in wanted.items()}
    table = table_of(frame, [*by, "x", "n", "text", "time", "flag"])
    found = table.group_by(by).agg(
        calls, size="count()", rows="list(row)", hits="list(hits)", all="sum(hits)"
    )
    expected = (
        frame.groupby(by, dropna=False).agg(**wanted, size=("row", "size"), rows=("row", list)).reset_index()
    )
    for name in expected:
        if name.startswith(("sum_x", "mean", "std")):
            np.testing.assert_allclose(found[name], expected[name].to_numpy(float, na_value=np.nan), 1e-7)
        else:
            assert plain(found[name]) == plain(expected[name]), name
    assert found["hits"].tolist() == list(map(hits_of, expected["rows"]))
    assert found["all"].tolist() == [sum(map(sum, hits_of(rows))) for rows in expected["rows"]]


@collective
@given_on_all_ranks(
    st.tuples(seeds, SIZES, st.sampled_from([0, 2, 30]), BY, st.sampled_from(["inner", "left"]))
)
def test_merge(memory, case):
    seed, (count, nbytes), others, on, how = case
    memory(nbytes // 3)
    left, right = frame_of(seed, min(count, 25)), frame_of(seed + 1, others)
    found = table_of(left, [*on, "x"]).merge(table_of(right, [*on, "n"]), on, how)
    expected = (
        left[[*on, "x", "row"]].merge(right[[*on, "n", "row"]], how, on).sort_values(["row_x", "row_y"])
    )
    assert found.columns == [*on, "x", "row_x", "hits_x", "n", "row_y", "hits_y"]
    for name in expected:
        assert plain(found[name]) == plain(expected[name]), name
    assert found["hits_y"].tolist() == hits_of(plain(expected["row_y"]))


@given(seeds, st.lists(st.sampled_from([0, 1, 30, 55, 63]), min_size=1, max_size=4), st.integers(0, 300))
def test_keys_that_differ_only_in_late_bits(seed, widths, count):
    random = np.random.default_rng(seed)
    columns = [random.integers(0, 2, count) << width | random.integers(0, 3, count) for width in widths]
    table = pa.table(columns, names=list("abcd"[: len(widths)]))
    by = [keys.Key(name) for name in table.column_names]
    assert_same(keys.order_of(table, by), np.lexsort(columns[::-1]))
    _, firsts, numbers = np.unique(np.stack(columns, 1), return_index=True, return_inverse=True, axis=0)
    np.testing.assert_equal(keys.numbered(table, by), (numbers.ravel(), firsts))


@collective
def test_sums_have_the_same_bits_with_any_ranks_and_memory(memory):
    random, found = np.random.default_rng(0), []
    columns = {"k": random.integers(0, 40, 600), "x": random.normal(size=600), "t": random.random(600)}
    for nbytes, comm in ((1 << 30, "self"), (40_000, None)):
        memory(nbytes, 2000)
        table = dn.Table({name: dn.asdataset(x, chunks=50) for name, x in columns.items()}, comm=comm)
        found.append(as_lists(table.sort("t").group_by("k").agg(s="sum(x)", d="std(x)")))
    assert found[0] == found[1]


@collective
def test_a_result_is_a_table_like_any_other(legend, folder, memory):  # noqa: F811
    table, lists = legend
    memory(20_000)
    chosen = table[::-1].where("energy > 2").sort(["ok", "sum(geds.t0)"], descending=[True, False])
    entries = sorted(range(15, 2, -1), key=lambda n: (n % 2, n * (n % 3)))
    assert chosen.index.tolist() == entries and chosen.files == table.files and chosen.units == table.units
    assert as_lists(chosen) == {name: [own[n] for n in entries] for name, own in lists.items()}
    assert chosen.where("not ok").sort(lambda rows: -rows["energy"]).index.tolist() == list(range(15, 2, -2))
    chosen.drop("wave", "name").export(folder / "out.lh5")
    assert dn.Table.open(folder / "out.lh5", "table").columns == [
        x for x in chosen.columns if x not in ("wave", "name")
    ]
    for batch in dn.Loader(chosen, 5, shuffle="chunks"):
        assert_same(batch["energy"], batch.index.astype(float))
    groups = table.group_by("energy // 8").agg(
        e="max(energy)", w="mean(wave)", t="first(geds.t0)", n="count(geds.t0)"
    )
    assert as_lists(groups) == {
        "energy // 8": [0, 1],
        "e": [7, 15],
        "w": [4, 12],
        "t": [[], [8, 8]],
        "n": [7, 8],
    }
    assert groups.units == {"e": "keV"}


@collective
@pytest.mark.parametrize("name", ["t.lh5", "t.parquet"])
def test_a_table_without_columns(folder, name):
    table = dn.Table({"a": [2, 1]})
    table.drop("a").export(folder / name)
    assert dn.Table.open(folder / name, "table").columns == [] and table.group_by("a").agg()[
        "a"
    ].tolist() == [1, 2]
    assert table.drop("a").sort("1").index.tolist() == [0, 1]


def test_a_small_result_pickles():
    assert pickle.loads(pickle.dumps(dn.Table({"a": [2, 1]}).sort("a"))).index.tolist() == [1, 0]


@collective
def test_the_room_of_a_result_is_freed(folder, monkeypatch, memory):
    monkeypatch.setenv("DOSNA_LIKE_SCRATCH", str(folder))
    table = dn.Table({"x": np.arange(500.0)})
    for nbytes in (30_000 // dn.mpi_size(), 300_000):
        memory(nbytes)
        found = table.sort("x", descending=True)
        assert found["x"][0] == 499 and bool(list(folder.iterdir())) == (nbytes < 100_000)
        del found
        table.where("x > 0")
        assert not list(folder.iterdir()) and not any(scratch.held_in_memory.values())
        dn.mpi_barrier()


@collective
def test_keys_of_different_types():
    table = dn.Table({"k": np.array([3, 1, 200], "u1"), "s": np.array([b"a", b"b", "é".encode()])})
    assert as_lists(table.merge({"k": [200.0, 1.5, 3.0], "v": [1, 2, 3]}, "k"))["v"] == [3, 1]
    assert as_lists(table.merge(pd.DataFrame({"s": ["é"], "v": [1]}), "s", "left"))["v"] == [None, None, 1]
    large = dn.Table({"k": np.array([2**62 + 1, 2**62], "u8")})
    assert large.merge({"k": [2**62]}, "k")["k"].tolist() == [2**62]
    with pytest.raises(ValueError, match="does not fit into double"):
        large.merge({"k": [2.0**62]}, "k")
    with pytest.raises(TypeError, match="cannot merge on 'k', which is uint8 in one table and str"):
        table.merge({"k": ["3"]}, "k")


@collective
def test_what_is_refused():
    table = dn.Table({"k": [1, 2], "s": ["a", "b"], "r": ragged([[1], []]), "k_x": [1, 2]})
    in_units = [
        dn.Table(pa.table([[1]], pa.schema([pa.field("e", "i8", metadata={"units": x})]))) for x in "gs"
    ]
    for words, call in {
        "did you mean 'k'": lambda: table.sort("kk"),
        r"one number, time or text in each row, but 'r' is var \* int64": lambda: table.group_by("r").agg(),
        "descending must be True or False": lambda: table.sort("k", "yes"),
        "by must be the name of a column": lambda: table.sort([]),
        "must be 'count\\(\\)', or one of": lambda: table.group_by("k").agg(x="sum(k) / 2"),
        "cannot be the mean of str": lambda: table.group_by("k").agg(x="mean(s)"),
        "both be named 'k'": lambda: table.group_by("k").agg(k="count()"),
        "both be named 'k_x'": lambda: table.merge({"s": ["a"], "k": [1]}, "s"),
        "how must be": lambda: table.merge(table, "k", "outer"),
        "no column 's'": lambda: table.merge({"k": [1]}, "s"),
        "which is in 'g' and in 's'": lambda: in_units[0].merge(in_units[1], "e"),
        "no type for column 'z'": lambda: table.with_columns(z=1j).sort("k"),
        "no column 'x'": lambda: table.drop("x"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()


@collective
def test_an_error_in_one_block_reaches_every_rank(memory, folder):
    def key(rows):
        return 1 // int(not (rows["x"] == 399).any()) * rows["x"]

    memory(30_000)
    table = dn.Table({"x": dn.asdataset(np.arange(400), chunks=10)}).with_columns(y=key)
    for call in (
        lambda: table.sort("x"),
        lambda: table.group_by("y").agg(),
        lambda: table.merge({"x": [1]}, "x"),
        lambda: table.export(folder / "t.lh5"),
        lambda: table.export(folder / "t.parquet"),
    ):
        with pytest.raises(ZeroDivisionError):
            call()
    assert not list(folder.iterdir())
