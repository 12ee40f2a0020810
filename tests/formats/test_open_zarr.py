"""Users' Zarr in its rarer forms: nested, zipped, or with extensions."""

import json
import pickle
import shutil
import warnings
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values

ARRAY = values((6, 20), "i4")


def edit(path, **changes):
    """None removes an entry."""
    document = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: x for name, x in document.items() if changes.get(name, 0) is not None}))


@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("filters", [None, [numcodecs.Delta("<i4")]], ids=["ours", "zarr's"])
def test_chunks_that_may_be_nested_without_saying_so(tmp_path, separator, filters):
    array, keys = ARRAY * (np.arange(6) > 1)[:, None].astype("i4"), {"name": "v2", "separator": separator}
    path = tmp_path / "a.zarr"
    zarr.create_array(
        path, name="g/a", data=array, chunks=(2, 7), zarr_format=2, chunk_key_encoding=keys, filters=filters
    )
    edit(path / "g/a/.zarray", dimension_separator=None)
    for each in (path, path / "g/a", shutil.make_archive(tmp_path / "a", "zip", path)):
        assert_same(dn.open(each)[...], array)


@pytest.mark.filterwarnings("ignore:Duplicate name", "ignore:The data type")
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (4, 14)}, {"dtype": "S4"}], ids=str)
def test_a_zip_store(tmp_path, disk, compression, options):
    array, options = ARRAY.astype(options.get("dtype", "i4")), {"dtype": "i4"} | options
    with zarr.storage.ZipStore(path := tmp_path / "a.dat", mode="w", compression=compression) as store:
        stored = zarr.create_array(store, name="g/a", shape=array.shape, chunks=(2, 7), **options)
        stored[:], stored.attrs["note"] = array, "written last"
    x = dn.open(path)
    assert_same(pickle.loads(pickle.dumps(x))[1:, ::3], array[1:, ::3])
    assert_same(dn.open(path, "g/a").copy("x", pool=disk)[...], array)
    assert x.attrs["note"] == "written last"


def test_a_zipped_folder_and_archives_that_cannot_be_read(tmp_path):
    geometry = dn.Geometry("yx", (2, 3), (0, 0), "micrometer")
    dn.asdataset(ARRAY, chunks=4, geometry=geometry).export(tmp_path / "a.ome.zarr")
    shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.ome.zarr")
    x = dn.open(path := tmp_path / "a.zip")
    assert x.geometry == geometry and x.sum() == ARRAY.sum()
    with zipfile.ZipFile(path) as archive:
        entry, raw = archive.getinfo("a.ome.zarr/0/c/0/0"), bytearray(path.read_bytes())
    raw[entry.header_offset + 30 + len(entry.filename) + 20] ^= 1
    path.write_bytes(raw + b"\0")
    with pytest.raises(OSError, match="has changed since it was opened"):
        x[...]
    with pytest.raises(dn.CorruptDataError, match="0/c/0/0"):
        dn.open(path)[...]
    path.write_bytes(raw[:-100])
    with pytest.raises(dn.CorruptDataError, match="truncated"):
        dn.open(path)
    np.savez(tmp_path / "a.npz", ARRAY)
    with pytest.raises(ValueError, match="not of one Zarr array or group"):
        dn.open(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "change",
    [
        {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "novel"}]},
        {"data_type": "novel"},
        {"chunk_grid": {"name": "novel", "configuration": {}}},
        {"chunk_key_encoding": {"name": "novel", "configuration": {}}},
        {"storage_transformers": [{"name": "novel"}]},
        {"novel": {"must_understand": True}},
        {
            "chunk_grid": {
                "name": "rectilinear",
                "configuration": {"kind": "inline", "chunk_shapes": [[6], [20]]},
            }
        },
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_extension_is_named_and_is_no_damage(tmp_path, change):
    zarr.create_array(tmp_path, data=ARRAY)
    edit(tmp_path / "zarr.json", **change)
    with pytest.raises(OSError, match=r"that zarr lacks.*(novel|ectilinear)") as caught:
        dn.open(tmp_path)
    assert not isinstance(caught.value, dn.CorruptDataError)


@pytest.mark.skipif(zarr.config.get("array.rectilinear_chunks", None) is None, reason="needs zarr 3.2")
def test_a_rectilinear_grid_is_read_where_zarr_reads_it(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path, shape=ARRAY.shape, dtype="i4", chunks=[[1, 5], [3, 9, 8]])[:] = ARRAY
        assert_same(dn.open(tmp_path)[...], ARRAY)
        assert dn.open(tmp_path).sum() == ARRAY.sum()


def test_a_structured_export_has_its_byte_order(tmp_path):
    dn.asdataset(records := values((5,), [("a", ">i2"), ("b", "f4")])).export(path := tmp_path / "a.zarr")
    assert json.loads((path / "zarr.json").read_text())["codecs"][0]["configuration"] == {"endian": "little"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert zarr.open_array(path)[:].tolist() == dn.open(path)[:].tolist() == records.tolist()


def test_the_name_of_a_dimension_is_no_path(tmp_path):
    zarr.create_array(tmp_path / "g", name="secret", data=np.arange(6), dimension_names=["../secret"])
    zarr.create_array(tmp_path / "g", name="inner/a", data=ARRAY, dimension_names=["../secret", ".."])
    assert dn.open(tmp_path / "g", "inner/a").geometry == dn.Geometry(["../secret", ".."])
