"""Columns with nulls: as masked arrays, in cuts, and on their way to other libraries."""

import sqlite3

import numpy as np
import pytest

import dosna_like as dn
from tests.support import on_root
from tests.table.test_tables import as_lists, ragged

ak, pd, pa, pq = map(pytest.importorskip, ("awkward", "pandas", "pyarrow", "pyarrow.parquet"))
collective = pytest.mark.collective

FLAT = {
    "n": [1, 3, None, 2, None, 2**60 + 1, 0, None, 1],
    "ok": [True] * 3 + [False] * 3 + [None] * 3,
    "on": [True, False, None] * 3,
    "s": ["a", None, "", "b", "a", None, "é", "a", None],
}
NESTED = {
    "r": [[1, None], [], [None], [5, 2], [], [7], [None, 3], [4], []],
    "names": [["x", None]] + [[]] * 8,
    "wf": pa.array([[1, None], [None, None], *[[4, 3]] * 7], pa.list_(pa.int16(), 2)),
}
ARROW = pa.table(FLAT | NESTED)
TABLE = dn.Table(ARROW)


@collective
@pytest.mark.parametrize(
    ("cut", "sql"),
    [
        *((same, same) for same in ("n > 1", "not n > 1", "n != 3", "not n / 2.0 > 1", "ok", "not ok")),
        *((same, same) for same in ('ok and "on"', 'not (ok and "on")', "ok or n > 1", 'not (ok or "on")')),
        *(
            (same, same)
            for same in ("n in (1, 2)", "n not in (1, 2)", "s != 'a'", "1 in (n, 1)", "2 not in (n, 1)")
        ),
        ("~(ok & on) | (n == 0)", 'not (ok and "on") or n = 0'),
        ("not 0 < n < 1 - 1 * ok", "not (0 < n and n < 1 - ok)"),
        ("is_null(n + ok) and not is_null(s)", "n + ok is null and s is not null"),
        ("fill_null(n, -1) < 1", "coalesce(n, -1) < 1"),
        ("fill_null(s, 'b') == 'b' or fill_null(ok, on)", "coalesce(s, 'b') = 'b' or coalesce(ok, \"on\")"),
        ("not where(on, n, 5) > 1", 'not (case when "on" then n else 5 end) > 1'),
    ],
)
def test_cuts_follow_sql(cut, sql):
    database = sqlite3.connect(":memory:")
    database.execute('create table t (n, ok, "on", s)')
    database.executemany("insert into t values (?, ?, ?, ?)", zip(*FLAT.values(), strict=True))
    expected = [row - 1 for (row,) in database.execute(f"select rowid from t where {sql}")]
    database.close()
    assert TABLE.where(cut.replace('"', "")).index.tolist() == expected


nan = np.nan


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n + 1", [2, 4, None, 3, None, 2**60 + 2]),
        ("sqrt(1.0 * ok) * on", [1, 0, nan, 0, 0, nan]),
        ("r * n", [[1, None], [], [None], [10, 4], [], [7 * (2**60 + 1)]]),
        ("sum(r)", [1, 0, 0, 7, 0, 7]),
        ("count(r)", [1, 0, 0, 2, 0, 1]),
        ("mean(r)", [1, nan, nan, 3.5, nan, 7]),
        ("max(wf)", [1, None, 4, 4, 4, 4]),
        ("argmin(r)", [0, nan, nan, 1, nan, 0]),
        ("r[0] != 5", [True, True, None, False, True, True]),
        ("r[r > 1]", [[], [], [], [5, 2], [], [7]]),
        ("wf[1 * on]", [nan, nan, nan, 3, 4, nan]),
        ("fill_null(r[1], -1)", [-1, -1, -1, 2, -1, -1]),
        ("fill_null(r, 0)", [[1, 0], [], [0], [5, 2], [], [7]]),
        ("n not in r", [False, True, None, False, None, True]),
        ("where(ok, s, 'no')", ["a", None, "", "no", "no", "no"]),
        ("v[s]", [1, None, 2, 3, 1, None]),
    ],
)
def test_new_columns_are_the_same_in_any_blocks(text, expected):
    table = TABLE[:6].with_columns({"y": text}, {"v": {"a": 1, "": 2, "b": 3}})
    np.testing.assert_equal(table["y"].tolist(), expected)
    np.testing.assert_equal([table[row : row + 1]["y"].tolist()[0] for row in range(6)], expected)


def test_the_place_of_an_extreme_counts_the_nulls_before_it():
    assert TABLE[[6]].with_columns(y="r[argmax(r)]")["y"].tolist() == [3]


@collective
@pytest.mark.parametrize(
    "way", ["arrow", "pandas", "awkward", "masked", "export", "writer", "files", "loader"]
)
def test_nulls_go_there_and_back(folder, way):
    expected, path = ARROW.to_pydict(), folder / "t.parquet"
    if way == "export":
        TABLE.export(path)
    elif way == "writer":
        with dn.TableWriter(path) as writer:
            for row in range(dn.mpi_rank(), 9, dn.mpi_size()):
                writer.append(TABLE[[row]].read(), [row])
    if way in ("export", "writer"):
        assert pq.read_table(path).to_pydict() == expected
        back = dn.Table.open(path)
    elif way in ("files", "loader"):
        on_root(lambda: [pq.write_table(ARROW[row : row + 1], folder / f"{row}.parquet") for row in range(9)])
        back = dn.Table.open(folder)
        for batch in dn.Loader(back, 2, shuffle=True, comm="self") if way == "loader" else ():
            assert all(x.tolist() == [expected[name][n] for n in batch.index] for name, x in batch.items())
    else:
        back = dn.Table(TABLE.read() if way == "masked" else getattr(TABLE, f"to_{way}")())
    assert as_lists(back[::-1]) == {name: column[::-1] for name, column in expected.items()}
    assert back["n"].dtype == "i8" and back["ok"].dtype == bool and back["wf"].shape == (9, 2)


@collective
def test_functions_and_histograms_see_the_mask():
    assert TABLE.where(lambda rows: rows["n"] < 2).index.tolist() == [0, 6, 8]
    assert TABLE.with_columns(y=lambda rows: -rows["n"])["y"].tolist()[:3] == [-1, -3, None]
    assert TABLE[TABLE["on"]].index.tolist() == [0, 3, 6]
    assert [each.tolist() for each in TABLE.histogram("r", 2)] == [[3, 3], [1, 4, 7]]
    counts, _, keys = TABLE.histogram("n", [0, 5], weights="1 + ok", by="s")
    assert counts.tolist() == [[0], [2], [1], [0]] and keys.tolist() == ["", "a", "b", "é"]
    assert TABLE["r"][:3].pad(fill=9).tolist() == [[1, None], [9, 9], [None, 9]]
    joined = dn.Table.concat([TABLE[["n"]][1:3], dn.Table({"n": [0.5]})])
    np.testing.assert_equal(joined["n"].tolist(), [3, nan, 0.5])


@collective
def test_what_cannot_hold_a_null_refuses_it(folder):
    for name in ("n", "s", "r"):
        with pytest.raises(ValueError, match=rf"column '{name}' has missing values.*fill_null\({name}"):
            TABLE[[name]].export(folder / "t.lh5")
    with pytest.raises(ValueError, match="LH5 has no form"), dn.TableWriter(folder / "t.lh5") as writer:
        writer.append({"n": TABLE["n"]})
    with pytest.raises(IndexError, match="row numbers are missing"):
        TABLE[TABLE["n"]]
    assert not list(folder.iterdir())


def test_a_tensor_cannot_hold_a_null():
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match="column 'n' has missing values, which a tensor cannot hold"):
        list(dn.Loader(TABLE[["n"]], 9, to="cpu"))


def test_the_missing_floats_of_a_function_are_nan(tmp_path):
    table = TABLE[:4].with_columns(half=lambda rows: rows["n"] / 2)[["half"]]
    table.export(tmp_path / "t.lh5")
    for found in (
        table["half"],
        table.to_pandas()["half"],
        dn.Table.open(tmp_path / "t.lh5", "table")["half"],
    ):
        assert found.dtype == float and not np.ma.isMaskedArray(found)
        np.testing.assert_equal(np.asarray(found), [0.5, 1.5, np.nan, 1])


def test_a_missing_list_is_empty_and_one_of_a_fixed_size_is_masked():
    lists = {"r": [None, [1]], "wf": pa.array([None, [1, 2]], pa.list_(pa.int8(), 2)), "s": [None, {"a": 1}]}
    assert as_lists(dn.Table(pa.table(lists))) == {
        "r": [[], [1]],
        "wf": [[None, None], [1, 2]],
        "s.a": [None, 1],
    }
    assert dn.Table({"r": ragged([[1.5]], float)}).where("not any(is_null(r))").index.tolist() == [0]
