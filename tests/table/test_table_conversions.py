"""Tables to and from pandas, Arrow, Awkward and Parquet."""

import pickle

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._table.formats import parquet_writer
from tests.support import counting_decodes, given_on_all_ranks, on_root, run
from tests.table.test_tables import as_lists, legend, ragged  # noqa: F401 (a fixture)

ak, pd, pa, pq = map(pytest.importorskip, ("awkward", "pandas", "pyarrow", "pyarrow.parquet"))
collective = pytest.mark.collective

COLUMNS = {
    "f": np.array([0.5, 2, -1], ">f4"),
    "u": np.array([2**64 - 1, 0, 1], "u8"),
    "ok": np.array([True, False, True]),
    "str": np.array(["é", "", "abc"]),
    "bytes": np.array([b"a\0b", b"", b"\xff"]),
    "objects": np.array(["x", "yy", ""], object),
    "image": np.arange(12, dtype="u2").reshape(3, 2, 2),
    "geds.t0": ragged([[1], [], [2, 3]], "f4"),
    "geds.deep": ragged([[[1], []], [], [[2, 3]]]),
    "geds.points": dn.Ragged(np.arange(6.0).reshape(3, 2), [0, 1, 1, 3]),
    "geds.names": dn.Ragged(["a", "bc"], [0, 0, 2, 2]),
}


@pytest.mark.parametrize("rows", [[2, 0, 1], []], ids=str)
@pytest.mark.parametrize("library", ["pandas", "arrow", "awkward", "parquet"])
def test_there_and_back(tmp_path, library, rows):
    energy = dn.Table(pa.table({"e": [1, 2, 3]}, pa.schema([pa.field("e", "i8", metadata={"units": "keV"})])))
    table = dn.Table({**COLUMNS, "hit": energy})[rows]
    expected = as_lists(table)
    if library == "parquet":
        table.export(tmp_path / "x.parquet", compression="zstd")
        assert pq.read_table(tmp_path / "x.parquet").to_pydict() == expected
        back = dn.Table.open(tmp_path / "x.parquet")
    else:
        theirs = getattr(table, f"to_{library}")()
        if library == "awkward":
            assert theirs.geds.deep.tolist() == expected["geds.deep"]
            assert theirs.bytes.tolist() == expected["bytes"] and theirs.image.tolist() == expected["image"]
        else:
            assert pa.table(theirs).to_pydict() == expected
        back = dn.Table(theirs)
    assert as_lists(back) == expected and back.columns == table.columns and back.units == {"hit.e": "keV"}
    assert back["f"].dtype == back["geds.t0"].values.dtype == "f4"
    assert back["image"].shape == (len(rows), 2, 2) and back["geds.points"].values.shape[1:] == (2,)


RECORDS = [
    {"e": 1.5, "hits": [{"id": 1, "pos": {"x": 0.5}}, {"id": 2, "pos": {"x": 1.5}}], "tag": "a"},
    {"e": None, "hits": [], "tag": "b"},
    {"e": 3.0, "hits": [{"id": 3, "pos": {"x": 2.5}}], "tag": "a"},
]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ak.Array(RECORDS)[[0, 1, 2, 0]][1:],
        lambda: pa.concat_tables([pa.Table.from_pylist(RECORDS)] * 2).slice(1, 3),
        lambda: pd.DataFrame(RECORDS).astype({"tag": "category"}).iloc[[1, 2, 0]],
    ],
    ids=["awkward", "arrow", "pandas"],
)
def test_sliced_records_with_lists_of_records(make):
    table = dn.Table(make())
    expected = {
        "e": [np.nan, 3, 1.5],
        "hits.id": [[], [3], [1, 2]],
        "hits.pos.x": [[], [2.5], [0.5, 1.5]],
        "tag": ["b", "a", "a"],
    }
    np.testing.assert_equal(as_lists(table), expected)
    assert table.where("tag == 'a' and 2 in hits.id").index.tolist() == [2]
    assert dn.Table({"n": [1, 2, 3]}).with_columns(x=make())["x.hits.id"].tolist() == expected["hits.id"]


def test_single_columns_of_other_libraries():
    frame = pd.DataFrame({"id": [5, 6], "n": pd.array([1, 2], "Int64"), "t": pd.to_datetime([0, None])})
    table = dn.Table(frame.set_index("id")).with_columns(s=pd.Series(["a", "b"]), r=ak.Array([[1], []]))
    assert as_lists(table[["id", "n", "s", "r"]]) == {
        "id": [5, 6],
        "n": [1, 2],
        "s": ["a", "b"],
        "r": [[1], []],
    }
    assert table.to_pandas()["t"].isna().tolist() == [False, True]


def test_what_has_no_column():
    with pytest.raises(TypeError, match="column 'n' holds Python objects of no one type"):
        dn.Table(pd.DataFrame({"n": [1, "a"]}))
    with pytest.raises(TypeError, match="name must be text, not 0"):
        dn.Table(pd.DataFrame(np.eye(2)))
    with pytest.raises(ValueError, match="both be named 'a'"):
        dn.Table(pd.DataFrame(np.eye(2), columns=["a", "a"]))
    with pytest.raises(TypeError, match="Arrow has no type for column 'z'"):
        dn.Table({"z": [1j]}).to_arrow()


@collective
@given_on_all_ranks(st.lists(st.integers(0, 31)) | st.slices(32), 0.5)
def test_any_rows_of_parquet_files(legend, folder, monkeypatch, rows):  # noqa: F811
    monkeypatch.setattr(parquet_writer, "_GROUP_ROWS", 3)
    legend[0].export(folder / "x.parquet", overwrite=True)
    table = dn.Table.open([folder / "x.parquet"] * 2)[rows]
    entries = (table.index % 16).tolist()
    assert as_lists(pickle.loads(pickle.dumps(table))) == {
        name: [own[n] for n in entries] for name, own in legend[1].items()
    }
    assert table.where("any(geds.t0 > 6)")["energy"].tolist() == [n for n in entries if n > 6 and n % 3]


@collective
def test_parquet_is_read_by_row_groups_and_columns(folder):
    columns = {"a": np.arange(100), "n": [None, *range(99)], "s": [{"x": 1, "y": 2}] * 100}
    on_root(lambda: pq.write_table(pa.table(columns), folder / "x.parquet", row_group_size=10))
    table = dn.Table.open(folder / "x.parquet")
    with counting_decodes() as decodes:
        assert as_lists(table[[95, 3, 96]][["a", "s.y"]]) == {"a": [95, 3, 96], "s.y": [2] * 3}
    assert decodes == [4 * dn.mpi_size()]
    assert table.where("n < 2").index.tolist() == [1, 2]


def test_files_that_are_refused(tmp_path):
    table = dn.Table({"a": [1]})
    for name in ("x.csv", "x.CSV.gz"):
        with pytest.raises(ValueError, match=r"to_pandas\(\)\.to_csv"):
            table.export(tmp_path / name)
    with pytest.raises(ValueError, match="has no groups"):
        table.export(tmp_path / "x.parquet", "evt")
    assert not list(tmp_path.iterdir())
    with dn.TableWriter(path := tmp_path / "x.parquet") as writer:
        writer.append({"a": [1, 2]})
    assert pq.read_table(path).to_pydict() == {"a": [1, 2]}
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(dn.CorruptDataError, match=r"x\.parquet is damaged"):
        dn.Table.open(path)


def test_the_packages_are_optional():
    run("""
        table = dn.Table({"a": [1], "s": ["x"]}).with_columns(b="a + 1").where("a > 0")
        assert not {"pandas", "pyarrow", "awkward"} & set(sys.modules)
        sys.modules["pyarrow"] = None
        assert dn.Table(table.to_pandas())["s"].tolist() == ["x"] and dn.Table(table[["b"]].to_awkward())
        try:
            table.to_arrow()
        except ImportError as error:
            assert "pip install pyarrow" in str(error)
        else:
            sys.exit(1)
    """)


@pytest.mark.parametrize("name", ["t.lh5", "t.parquet"])
def test_a_writer_takes_its_columns_from_the_first_batch_with_rows(tmp_path, name):
    with dn.TableWriter(tmp_path / name, comm="self") as writer:
        writer.append({"x": [], "y": []})
        writer.append({"b": [1], "a": [2.5]})
        writer.append({"a": [3.5], "b": [4]})
    table = dn.Table.open(tmp_path / name, "table", comm="self")
    assert table.columns == ["b", "a"]
    assert table["b"].tolist() == [1, 4] and table["a"].tolist() == [2.5, 3.5]
