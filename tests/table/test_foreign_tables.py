"""Tables as pandas, Spark, Arrow, PyTables and LEGEND write them, and their exports in those libraries."""

import datetime
import decimal
import pickle

import h5py
import lgdo
import lh5
import numpy as np
import pytest

import dosna_like as dn
from dosna_like._table.formats import lh5_writer, parquet_writer, thrift
from dosna_like.io.descriptor import Descriptor
from dosna_like.testing._examples import assert_same
from dosna_like.testing._lockstep import from_all_ranks
from tests.support import on_root
from tests.table.test_tables import as_lists, ragged

ak, pd, pa, pq = map(pytest.importorskip, ("awkward", "pandas", "pyarrow", "pyarrow.parquet"))
collective = pytest.mark.collective


def reopened(tmp_path, table, **options):
    pq.write_table(table, tmp_path / "t.parquet", **options)
    return dn.Table.open(tmp_path / "t.parquet")


@collective
@pytest.mark.parametrize("ending", ["lh5", "parquet"])
def test_files_that_differ_in_a_unit_are_refused(folder, ending):
    for number, unit in enumerate(["", "keV", "keV", "MeV"]):
        schema = pa.schema([pa.field("e", "f8", metadata={"units": unit}), ("n", "i8")])
        dn.Table(pa.table([[1.0], [number]], schema)).export(folder / f"{number}.{ending}")
    assert dn.Table.open(folder / f"[012].{ending}", "table").units == {"e": "keV"}
    table = dn.Table.open(folder / f"*.{ending}", "table")
    assert table["n"].tolist() == [0, 1, 2, 3]
    for use in (table.read, lambda: table.where("e > 0"), lambda: table.units, lambda: table.sort("n")):
        with pytest.raises(ValueError, match=rf"'e' is in 'keV' in .*1\.{ending}.*, but in 'MeV' in .*3\."):
            use()


def test_partitions_in_folders(tmp_path):
    columns = {"x": [1, 2, 3, 4], "run": [10, 2, None, 2], "site": ["a/b c", "é", "é", "é"]}
    pq.write_to_dataset(pa.table(columns), root := tmp_path / "lr=1" / "data", ["run", "site"])
    (root / "_SUCCESS").touch()
    (root / "run=2" / ".part.crc").touch()
    files = [str(path) for path in root.rglob("*.parquet")]
    for given_as in (root, root / "*/*/*.parquet", files):
        table = pickle.loads(pickle.dumps(dn.Table.open(given_as)))
        assert as_lists(table[table["x"].argsort()]) == columns
    assert table.where("run == 2")["x"].tolist() == [2, 4]
    assert dn.Table.open(files[0]).columns == ["x"]
    (root / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake, whose files also hold deleted rows"):
        dn.Table.open(root)


def test_the_summary_files_of_spark_and_dask_have_no_rows(tmp_path):
    table, found = pa.table({"x": [1, 2]}), []
    pq.write_to_dataset(table, tmp_path, metadata_collector=found)
    pq.write_metadata(table.schema, tmp_path / "_metadata", found)
    (tmp_path / "_SUCCESS").touch()
    assert dn.Table.open(tmp_path / "*")["x"].tolist() == dn.Table.open(tmp_path)["x"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="only describes other Parquet files"):
        dn.Table.open(tmp_path / "_metadata")


def test_the_indexes_and_units_of_pandas(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2, 3]}, pd.RangeIndex(10, 4, -2, name="event"))
    frame.attrs["units"] = {"x": "mm"}
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame.iloc[[2, 0, 1]].to_parquet(tmp_path / "b.parquet")
    table = dn.Table.open(tmp_path / "*.parquet")
    assert as_lists(table[1:]) == {"event": [8, 6, 6, 10, 8], "x": [2, 3, 3, 1, 2]} and table.units == {
        "x": "mm"
    }
    frame.reset_index(drop=True).iloc[[2, 0, 1]].to_parquet(tmp_path / "c.pq")
    assert dn.Table.open(tmp_path / "c.pq").columns == ["x"]
    assert reopened(tmp_path, pq.read_table(tmp_path / "a.parquet")[1:]).columns == ["x"]


@pytest.mark.parametrize("order", [1, -1])
def test_pandas_chooses_a_type_for_each_file(tmp_path, order):
    none = [None, None]
    frames = [
        {
            "f": [0.5, 1],
            "n": [1, 2],
            "s": ["a", "b"],
            "r": [[1], []],
            "gap": [1, 2],
            "c": pd.Categorical(["u", "v"]),
        },
        {"f": none, "n": none, "s": none, "r": [[], []], "gap": [3, None], "c": none},
    ]
    for number, frame in enumerate(frames[::order]):
        pd.DataFrame(frame).to_parquet(tmp_path / f"{number}.parquet")
    table = dn.Table.open(tmp_path)[[0, 1, 2, 3] if order > 0 else [2, 3, 0, 1]]
    expected = {
        "f": [0.5, 1, np.nan, np.nan],
        "n": [1, 2, *none],
        "s": ["a", "b", *none],
        "r": [[1], [], [], []],
    }
    expected |= {"gap": [1, 2, 3, np.nan], "c": ["u", "v", *none]}
    np.testing.assert_equal(as_lists(pickle.loads(pickle.dumps(table))), expected)
    pd.DataFrame({"n": ["text"]}).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(ValueError, match=r"column 'n' is .*2\.parquet"):
        dn.Table.open(tmp_path)["n"]


def test_the_types_of_arrow(tmp_path):
    tensors = np.arange(48, dtype="f4").reshape(2, 2, 3, 4)
    swapped = tensors.transpose(0, 1, 3, 2)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=(2, 0, 1))
    turned = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(tensors.ravel(), 24))
    cases = {
        "price": (pa.array([decimal.Decimal("1.10"), None], pa.decimal128(25, 2)), [1.1, np.nan]),
        "id": (pa.array([decimal.Decimal(10**17 + 1), None], pa.decimal128(18)), [10**17 + 1, None]),
        "clock": (
            pa.array([datetime.time(1, 2), None], pa.time32("ms")),
            [datetime.timedelta(minutes=62), None],
        ),
        "day": (pa.array([datetime.date(2020, 1, 2), None]), [datetime.date(2020, 1, 2), None]),
        "fixed": (pa.array([b"a\0", None], pa.binary(2)), [b"a\0", None]),
        "view": (pa.array(["é", None], pa.string_view()), ["é", None]),
        "half": (pa.array(np.array([1.5, 2], "f2")), [1.5, 2]),
        "none": (pa.nulls(2), [np.nan, np.nan]),
        "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(tensors[:, 0].copy()), tensors[:, 0].tolist()),
        "swapped": (pa.FixedShapeTensorArray.from_numpy_ndarray(swapped), swapped.tolist()),
        "turned": (turned, tensors.transpose(0, 3, 1, 2).tolist()),
    }
    columns = {name: array for name, (array, _) in cases.items()}
    columns["map"] = pa.array([[("a", 1), ("b", None)], None], pa.map_(pa.string(), pa.int32()))
    expected = {name: rows for name, (_, rows) in cases.items()}
    expected |= {"map.key": [["a", "b"], []], "map.value": [[1, None], []]}
    for table in (dn.Table(pa.table(columns)), reopened(tmp_path, pa.table(columns))):
        np.testing.assert_equal(as_lists(table), expected)
        table.sort("id").export(tmp_path / "out.parquet", overwrite=True)
        np.testing.assert_equal(as_lists(dn.Table.open(tmp_path / "out.parquet")), expected)
    others = {
        "runs": pa.RunEndEncodedArray.from_arrays([2], [7]),
        "lists": pa.array([[1], [2, 3]], pa.large_list_view(pa.int8())),
        "flags": pa.Bool8Array.from_numpy(np.array([True, False])),
    }
    assert as_lists(dn.Table(pa.table(others))) == {
        "runs": [7, 7],
        "lists": [[1], [2, 3]],
        "flags": [True, False],
    }


def test_only_the_metadata_of_geoparquet_is_dropped(tmp_path):
    table = reopened(tmp_path, pa.table({"e": [1]}, metadata={"geo": "{}", "geometry": "coaxial"}))
    assert table.to_arrow().schema.metadata == {b"geometry": b"coaxial"}


def test_the_columns_of_a_row_group_share_a_reader(tmp_path, monkeypatch):
    columns = {f"c{number}": [number, 1, 2, 3] for number in range(20)}
    table, opened, reader = reopened(tmp_path, pa.table(columns), row_group_size=2), [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda view, **how: opened.append(view) or reader(view, **how))
    assert as_lists(table) == columns and len(opened) == 2


def test_the_times_of_spark(tmp_path):
    times = np.array(["0001-01-01", "9999-12-31T23:59:59.999999"], "M8[us]")
    pq.write_table(pa.table({"t": times}), path := tmp_path / "t.parquet", flavor="spark", store_schema=False)
    data = path.read_bytes()
    assert data.count(b"parquet-cpp") == 1
    path.write_bytes(data.replace(b"parquet-cpp", b"parquet-mr "))
    assert_same(dn.Table.open(path)["t"], times)


def test_a_page_with_a_wrong_checksum(tmp_path):
    reopened(
        tmp_path,
        pa.table({"x": np.full(99, 0x4142434445464748)}),
        write_page_checksum=True,
        compression="none",
    )
    (path := tmp_path / "t.parquet").write_bytes(path.read_bytes().replace(b"HGFEDCBA", b"HGFEDCBB", 1))
    with pytest.raises(dn.CorruptDataError, match="checksum"):
        dn.Table.open(path)["x"]


def test_zones_and_metadata_come_back(tmp_path):
    fields = [
        pa.field("t", pa.timestamp("ms", "Asia/Tokyo")),
        pa.field("e", "f4", metadata={"units": "V", "by": "x"}),
    ]
    given = pa.table([[5, None], [1, 2]], pa.schema(fields, {"description": "a run"}))
    for table in (stored := reopened(tmp_path, given), stored.sort("e")):
        table.export(tmp_path / "out.parquet", overwrite=True)
        for back in (pq.read_table(tmp_path / "out.parquet"), table.to_arrow()):
            assert back.equals(given) and back.schema.metadata == given.schema.metadata
            assert back.field("e").metadata == {b"units": b"V", b"by": b"x"}


@pytest.mark.filterwarnings("ignore:.*pickle")
def test_pytables_and_to_hdf(tmp_path):
    tables = pytest.importorskip("tables")
    records = np.array(
        [(1, True, b"a", [True, False], 7), (2, False, b"bc", [False, True], 9)],
        [("n", "i4"), ("ok", "?"), ("s", "S3"), ("pair", "?", 2), ("small", "u1")],
    )
    with tables.open_file(path := tmp_path / "t.h5", "w") as file:
        file.create_table(
            "/g", "t", records, "a title", tables.Filters(5), createparents=True
        ).cols.n.create_index()
        file.create_array("/g", "flags", records["ok"])
        file.create_vlarray("/", "objects", tables.ObjectAtom()).append({})
    table = dn.Table.open(path, "g/t")
    for name in records.dtype.names:
        assert_same(table[::-1][name], records[name][::-1])
    assert dn.open(path, "g/flags")[...].tolist() == [1, 0]
    assert dn.Table.open(path, "g").where("flags and t.ok").index.tolist() == [0]
    table.export(tmp_path / "out.lh5")
    with h5py.File(tmp_path / "out.lh5") as file:
        assert set(file["table"].attrs) == {"TITLE", "datatype"}
    with pytest.raises(ValueError, match="PyTables has packed Python's objects"):
        dn.Table.open(path, "objects")
    for form in ("fixed", "table"):
        pd.DataFrame({"a": [1, 2, 3], "b": 1.5}).to_hdf(tmp_path / "p.h5", key="frame", mode="w", format=form)
        for group in ("/", "frame", *["frame/table"] * (form == "table")):
            with pytest.raises(ValueError, match=r"pandas wrote .*read_hdf"):
                dn.Table.open(tmp_path / "p.h5", group)


@collective
def test_the_attributes_of_lh5_are_exported(folder):
    def make():
        for run in (1, 2):
            columns = {
                "e": lgdo.Array(np.ones(2), attrs={"units": "keV", "description": "énergie", "gain": 1.5}),
                "id": lgdo.ArrayOfDetectorIDs(np.ones(2, "u4")),
                "geds": lgdo.Table(
                    {"t": lgdo.VectorOfVectors([[1], []], attrs={"clock": "a"})}, attrs={"kind": "Ge"}
                ),
            }
            lh5.write(
                lgdo.Table(columns, attrs={"description": "events", "run": run}), "evt", folder / f"{run}.lh5"
            )

    on_root(make)
    table = dn.Table.open(folder / "?.lh5", "evt").where("e > 0").with_columns(twice="2 * e")
    for given, path in ((table, "table"), (dn.Table({"all": table}).sort("all.e"), "table/all")):
        given.export(folder / "out.lh5", overwrite=True)
        back = lh5.read(path, folder / "out.lh5")
        assert back.attrs["description"] == "events" and "run" not in back.attrs
        assert back["e"].attrs == {
            "datatype": "array<1>{real}",
            "units": "keV",
            "description": "énergie",
            "gain": 1.5,
        }
        assert back["geds"].attrs["kind"] == "Ge" and back["geds"]["t"].attrs["clock"] == "a"
        assert isinstance(back["id"], lgdo.ArrayOfDetectorIDs) and set(back["twice"].attrs) == {"datatype"}


@collective
@pytest.mark.parametrize(("name", "packing"), [("t.lh5", None), ("t.lh5", "gzip"), ("t.parquet", "zstd")])
def test_all_ranks_write_an_export_of_many_rounds(folder, monkeypatch, memory, name, packing):
    memory(100_000 * dn.mpi_size())
    monkeypatch.setattr(lh5_writer, "_LARGEST_CHUNK", 1024)
    monkeypatch.setattr(parquet_writer, "_GROUP_ROWS", 20)
    random, written, write = np.random.default_rng(0), [], Descriptor.write
    lists = {
        "x": random.random(900).tolist(),
        "hit.t": [[random.random(n % 3).tolist() for n in range(row % 4)] for row in range(900)],
        "image": random.random((900, 2, 3)).tolist(),
        "none": [[]] * 900,
        "text": [b"x" * (row % 7) if row != 800 else b"y" * 3000 for row in range(900)],
    }
    nested = ragged([[[0.0]], *lists["hit.t"]], "f8")[1:]
    table = dn.Table(
        {
            name: np.array(x, object if name == "text" else float)
            for name, x in lists.items()
            if name != "hit.t"
        }
    )
    table = table.with_columns({"hit.t": nested, "x": dn.asdataset(np.array(lists["x"]), chunks=9)})[
        list(lists)
    ]
    table = table.drop("none") if name == "t.parquet" else table
    monkeypatch.setattr(Descriptor, "write", lambda *x: written.extend(map(len, x[2:])) or write(*x))
    table.export(folder / name, compression=packing)
    shares = from_all_ranks(sum(written))
    assert min(shares) > sum(shares) / dn.mpi_size() / 4
    expected = {key: lists[key] for key in table.columns}
    assert as_lists(dn.Table.open(folder / name, "table")) == expected
    if name == "t.parquet":
        assert pq.read_table(folder / name).to_pydict() == expected
        assert pq.read_table(folder / name, filters=[("x", "<", 0.01)]).num_rows == sum(
            x < 0.01 for x in lists["x"]
        )
    else:
        theirs = lh5.read("table", folder / name)
        assert theirs["hit"]["t"].view_as("ak").tolist() == lists["hit.t"]
        assert all(theirs[key].nda.tolist() == lists[key] for key in ("x", "image", "text"))


def test_legend_can_append_to_an_export(tmp_path):
    dn.Table({"r": ragged([[1, 2]]), "x": [1.0]}).export(path := tmp_path / "t.lh5", compression="gzip")
    lh5.write(lh5.read("table", path), "table", path, wo_mode="append")
    assert as_lists(dn.Table.open(path, "table")) == {"x": [1, 1], "r": [[1, 2]] * 2}


def test_a_footer_is_written_as_it_was_read(tmp_path):
    reopened(tmp_path, pa.table({f"c{n}": [n * -(10**15), None] for n in range(20)}), write_page_index=True)
    data = (tmp_path / "t.parquet").read_bytes()
    footer = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    assert thrift.encode(thrift.decode(footer)) == footer


def test_enumerations_and_views_of_lh5(tmp_path):
    with h5py.File(path := tmp_path / "t.lh5", "w") as file:
        file.create_dataset("t/kind", data=[1, 2]).attrs["datatype"] = kind = (
            "array<1>{enum{real=1,pulser=2}}"
        )
        file.create_group("view").attrs["datatype"] = "view{entries}"
    dn.Table.open(path, "t").export(tmp_path / "out.lh5")
    with h5py.File(tmp_path / "out.lh5") as file:
        assert file["table/kind"].attrs["datatype"] == kind
    with pytest.raises(ValueError, match="is an LH5 view"):
        dn.Table.open(path, "view")


def test_a_writer_gives_parquet_its_times_and_text(tmp_path):
    columns = {
        "t": np.array(["2020-01-01", "NaT"], "M8[ms]"),
        "s": np.array([["é", ""], ["a", "b"]]),
        "b": [b"x", b""],
    }
    with dn.TableWriter(tmp_path / "t.parquet") as writer:
        writer.append(columns)
    assert pq.read_table(tmp_path / "t.parquet").to_pydict() == {
        x: np.array(columns[x]).tolist() for x in columns
    }
