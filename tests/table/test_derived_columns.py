"""Tables made of tables: with_columns, nesting, rename, concat, units and batches."""

import pickle

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._table import contents
from dosna_like.testing._examples import assert_same, seeds
from tests.support import counting_decodes, given_on_all_ranks, on_root
from tests.table.test_tables import as_lists, legend, ragged, write  # noqa: F401 (a fixture)

collective = pytest.mark.collective
ROWS = st.lists(st.integers(0, 15)) | st.slices(16)


def chosen(rows):
    return np.arange(16)[rows if isinstance(rows, slice) else np.array(rows, int)]


@collective
@given_on_all_ranks(ROWS, 0.5)
def test_every_kind_of_new_column_on_any_rows(legend, rows):  # noqa: F811
    table, entries = legend[0][rows], chosen(rows)
    places = np.arange(len(entries))
    more = table[["energy", "wave", "geds.t0"]].with_columns(
        {"a.b": "wave * 2"},
        energy="energy + 1",
        twice=lambda columns: 2 * columns["energy"],
        place=places,
        late="geds.t0[geds.t0 > 4]",
        one=1.5,
        tier=legend[0][::-1][rows][["ok"]],
    )
    assert more.columns == ["energy", "wave", "geds.t0", "a.b", "twice", "place", "late", "one", "tier.ok"]
    found = more[::-1].read()
    assert_same(found["a.b"][::-1], 2 * table["wave"].astype("i8"))
    assert_same(found["twice"][::-1], 2.0 * entries + 2)
    assert_same(found["one"], np.full(len(entries), 1.5))
    assert found["late"][::-1].tolist() == [[n] * (n % 3) * (n > 4) for n in entries.tolist()]
    passed, mask = more.where("tier.ok and twice > 8"), (entries % 2 == 1) & (entries > 3)
    assert_same(passed["place"], places[mask])
    assert_same(passed.index, entries[mask])
    assert passed.files == table.files


def test_new_columns_are_lazy_and_read_their_inputs_once_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "BLOCK_BYTES", 8000)
    data, seen = np.arange(10_000), []
    table = dn.Table.open(write(tmp_path / "a.h5", {"a": data, "b": data}, chunks=(500,), compression="gzip"))
    more = table.with_columns(c="a * 2", d="c + a", same="a", n=lambda x: seen.append(len(x["a"])) or x["a"])
    assert not seen
    with counting_decodes() as decodes:
        found = more[["a", "c", "d", "same"]].read()
    assert decodes == [20]
    found["a"][:] = 0
    assert_same(found["d"], 3 * data)
    assert_same(found["same"], data)
    shuffled = np.random.default_rng(0).integers(0, len(data), 5000)
    assert_same(more[shuffled]["n"], shuffled)
    assert max(seen) <= 1000
    assert more[:0]["n"].dtype == data.dtype


def test_a_function_sees_only_the_rows_of_its_table():
    table = dn.Table({"x": ragged([[], [4, 5], [], [6]])}).where("count(x) > 0")
    assert table.with_columns(y=lambda rows: [row[0] for row in rows["x"]])["y"].tolist() == [4, 6]


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows["x"] > rows["x"].mean(),
        lambda rows: rows["x"].cumsum() > 900,
        lambda rows: rows["x"] / rows["x"].sum(),
        lambda rows: dn.Ragged(rows["r"].values - rows["r"].values.min(), rows["r"].offsets),
    ],
)
def test_a_function_whose_rows_depend_on_each_other_is_refused(function):
    table = dn.Table({"x": np.arange(100.0), "r": dn.Ragged(np.arange(100), np.arange(101))})
    with pytest.raises(
        ValueError, match="function for 'y' gives a row another result when other rows change"
    ):
        table.with_columns(y=function)["y"]
    with pytest.raises(ValueError, match="cut gives a row another result"):
        table.where(lambda rows: rows["x"] > np.median(rows["x"]))


def test_a_function_may_draw_random_numbers():
    table, random = dn.Table({"x": np.arange(1000)}), np.random.default_rng(0)
    for _ in range(30):
        assert 0 < len(table.where(lambda rows: random.random(len(rows["x"])) < 0.02)) < 60


def test_mappings_nest_and_functions_may_use_awkward():
    pytest.importorskip("awkward")
    table = dn.Table({"a": {"x": ragged([[1, 2], []])}}).with_columns(
        y=lambda rows: rows["a.x"].to_awkward() * 2
    )
    assert as_lists(table) == {"a.x": [[1, 2], []], "y": [[2, 4], []]}


def test_new_columns_that_do_not_fit():
    table = dn.Table({"a": [1, 2, 3]})
    with pytest.raises(ValueError, match="column 'b' has 3 rows, but the table has 2"):
        table[1:].with_columns(b=[1, 2, 3])
    with pytest.raises(ValueError, match="names 'aa', which is no column; did you mean 'a'"):
        table.with_columns(b="aa + 1")
    with pytest.raises(
        ValueError, match="function for 'b' must return a row for each of 3, not a single value"
    ):
        table.with_columns(b=lambda rows: rows["a"].sum())["b"]
    with pytest.raises(ValueError, match="'x' has 3 rows, and 'y' has 2"):
        dn.Table({"x": table, "y": table[1:]})
    with pytest.raises(ValueError, match=r"both be named 'x\.a'"):
        dn.Table({"x": table, "x.a": [1, 2, 3]})
    with pytest.raises(TypeError, match="name must be text"):
        table.with_columns({1: "a"})


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("differing", ["a + {}", np.arange(2), 1.5, dn.Table({"a": np.arange(9)})], ids=type)
def test_ranks_must_define_the_same_columns(differing):
    rank = dn.mpi_rank()
    if isinstance(differing, str | dn.Table):
        own = differing.format(rank) if isinstance(differing, str) else differing[rank : rank + 2]
    else:
        own = differing + rank
    with pytest.raises(ValueError, match="different columns on rank 0 and rank 1"):
        dn.Table({"a": [1, 2]}).with_columns(b=own).where("a > 0")


@collective
def test_a_cut_spans_two_tiers(folder):
    def make():
        for run in range(2):
            write(folder / f"hit{run}.h5", {"e": np.arange(5) + 5 * run})
            write(folder / f"dsp{run}.h5", {"e": np.arange(5) % 2, "key": [1] * 5, "row": np.arange(5)[::-1]})
            write(folder / f"raw{run}.h5", {"ch1/n": np.arange(5) + 10 * run})

    on_root(make)
    hit, dsp = (dn.Table.open(folder / f"{tier}*.h5") for tier in ("hit", "dsp"))
    both = dn.Table({"hit": hit, "dsp": dsp}).where("hit.e > 2 and dsp.e == 1")
    assert both["hit.e"].tolist() == both.index.tolist() == [3, 6, 8]
    assert both.join(folder / "raw*.h5", "ch{key}", key="dsp.key", row="dsp.row")["n"].tolist() == [1, 13, 11]


def test_rename():
    table = dn.Table({"a": [1], "b": [2], "c": [3]})
    assert as_lists(table.rename({"a": "b", "b": "a"}).where("a == 2")) == {"b": [1], "a": [2], "c": [3]}
    assert table.with_columns(d="a + c").rename({"a": "z"})["d"].tolist() == [4]
    with pytest.raises(ValueError, match="both be named 'b'"):
        table.rename({"a": "b"})
    with pytest.raises(KeyError, match="no column 'x'"):
        table.rename({"x": "y"})


@collective
@given_on_all_ranks(st.tuples(st.lists(ROWS, min_size=1, max_size=3), seeds), 0.5)
def test_concat_of_any_rows(legend, case):  # noqa: F811
    (table, lists), (selections, seed) = legend, case
    random = np.random.default_rng(seed)
    joined = dn.Table.concat(table[rows][random.permutation(table.columns).tolist()] for rows in selections)
    entries = np.concatenate(list(map(chosen, selections)))
    places = random.permutation(len(entries))
    assert as_lists(joined[places]) == {
        name: [own[n] for n in entries[places]] for name, own in lists.items()
    }
    assert_same(joined.where("ok").index, np.flatnonzero(entries % 2 == 0))


def test_concat_finds_a_common_type_or_names_the_column(legend):  # noqa: F811
    small, wide = (dn.Table({"x": np.ones(2, kind), "r": ragged([[1], []], kind)}) for kind in ("u1", "f4"))
    joined = dn.Table.concat([small, wide])
    assert joined[:1]["x"].dtype == joined[:1]["r"].values.dtype == "f4"
    with pytest.raises(ValueError, match="only one of table 0 and table 1 has 'r'"):
        dn.Table.concat([small, wide[["x"]]])
    for odd in (ragged([[1], []]), ["a", "b"], np.ones((2, 2))):
        with pytest.raises(ValueError, match=r"column 'x' is .* in table 1, but uint8 in table 0"):
            dn.Table.concat([small, small.with_columns(x=odd)])["x"]
    with pytest.raises(ValueError, match="one or more tables"):
        dn.Table.concat([])
    for _ in range(400):
        joined = dn.Table.concat([joined, small])
    assert joined["x"].sum() == 804
    twice = dn.Table.concat([legend[0], legend[0][2:]])
    assert twice.files == 2 * legend[0].files and twice.file_starts.tolist() == [0, 4, 11, 16, 18, 25]


@collective
def test_units_follow_their_columns(legend, disk, folder):  # noqa: F811
    times = disk.create_dataset("t", data=np.arange(16.0))
    times.attrs["units"] = "µs"
    table = dn.Table({"evt": legend[0][["energy", "ok"]], "t": times, "r": dn.Ragged(times, np.arange(17))})
    table = table[1:].rename({"t": "time"}).with_columns(alias="evt.energy", ratio="evt.energy / time")
    units = {"evt.energy": "keV", "time": "µs", "r": "µs", "alias": "keV"}
    dn.Table.concat([table, table]).export(folder / "out.lh5")
    assert table.units == dn.Table.open(folder / "out.lh5", "table").units == units
    with pytest.raises(ValueError, match="'time' is in 'µs' in one table and in 'keV' in another"):
        dn.Table.concat([table, table.with_columns(time="alias")]).export(folder / "mixed.lh5")


@pytest.mark.parametrize("rows", [None, 1, 5, 16, 99])
def test_batches(legend, rows):  # noqa: F811
    table, lists = legend
    batches = list(table[::-1].batches(rows))
    assert [len(batch["ok"]) for batch in batches[:-1]] == [rows] * (15 // (rows or 16))
    for name, column in lists.items():
        assert [row for batch in batches for row in batch[name].tolist()] == column[::-1]
    assert not list(table[:0].batches(rows))
    with pytest.raises(ValueError, match="rows"):
        table.batches(0)


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_such_tables_pickle_and_feed_loaders(legend, shuffle):  # noqa: F811
    table = (
        legend[0][3:].with_columns(n="count(geds.t0) + 1", place=np.arange(13), one=1).rename({"ok": "fine"})
    )
    table = pickle.loads(pickle.dumps(dn.Table.concat([table, table[::2]])))
    expected = as_lists(table)
    assert expected["n"][:3] == [1, 2, 3]
    for batch in dn.Loader(table, 6, shuffle=shuffle):
        assert {name: own.tolist() for name, own in batch.items()} == {
            name: [own[n] for n in batch.index] for name, own in expected.items()
        }


def test_batches_keep_the_entry_numbers_of_a_selection_with_new_arrays():
    table = dn.Table({"a": np.arange(9)})[[7, 2, 2]].with_columns(b=[1, 2, 3])
    (batch,) = dn.Loader(table, 3)
    assert batch.index.tolist() == table.index.tolist() == [7, 2, 2]
