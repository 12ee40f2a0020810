"""Reading attributes one at a time, and what copies and exports keep of them."""

import json
import os
import warnings

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import dosna_like as dn
from tests.support import on_root, warned

pytestmark = pytest.mark.collective
MANY = {f"a{number}": number for number in range(30)}
NESTED = {"scale": {"unit": "nm", "steps": [1, 2.5, None]}, "mixed": [1, "a"], "none": None, "big": 1 << 70}


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_a_dict_of_them_reads_each_once(disk, folder, monkeypatch):
    stored = disk.create_dataset("x", (3,))
    stored.attrs.update(MANY)
    path, reads, read = folder / "store/pool/x.h5", [], h5py.AttributeManager.__getitem__
    opened = dn.open(path)
    monkeypatch.setattr(
        h5py.AttributeManager, "__getitem__", lambda attrs, name: reads.append(name) or read(attrs, name)
    )
    with h5py.File(path, locking=False) as file:
        for dataset in (stored, stored.lazy[1:], opened, dn.asdataset(file["data"], chunks=1)):
            reads.clear()
            assert dict(dataset.attrs) == MANY
            assert reads.count("a7") == 2  # Listing the names leaves out those that cannot be read.


def test_a_change_shows_at_once_though_the_files_size_and_time_stay(disk, folder):
    stored, path = disk.create_dataset("x", (3,)), folder / "store/pool/x.h5"
    stored.attrs["n"] = 0
    handles, before = [disk["x"].attrs, dn.open(path).attrs], os.stat(path)
    for number in range(3):
        stored.attrs["n"] = number
        on_root(lambda: os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns)))
        assert [attrs["n"] for attrs in handles] == [number, number]
    del stored.attrs["n"]
    assert not any("n" in attrs for attrs in handles)


def test_odd_names_are_missing_and_values_are_the_callers_own(pool):
    attrs = pool.create_dataset("x", (3,)).attrs
    attrs.update({"unit": [1, 2], "two\nlines": 3})
    attrs["unit"][0] = 9
    assert attrs["unit"].tolist() == [1, 2] and attrs["two\nlines"] == 3
    assert not any(name in attrs for name in ("", "unit\0", b"unit", 5, None, "\udc80", "x" * 70_000))
    with pytest.raises(KeyError, match="did you mean 'unit'"):
        attrs["units"]


@pytest.fixture(params=["zarr", "tif"])
def nested(request, folder):
    path, attrs = folder / f"in.{request.param}", NESTED | {"unit": "nm"}

    def write():
        if request.param == "zarr":
            zarr.create_array(path, shape=(2, 2), dtype="f4", attributes=attrs)
        else:
            tifffile.imwrite(path, np.zeros((2, 2), "f4"), metadata=attrs)

    on_root(write)
    return dn.open(path)


@pytest.mark.parametrize("extension", ["zarr", "tif"])
def test_json_keeps_nested_attributes(nested, folder, extension):
    with warned(None):
        nested.export(folder / f"out.{extension}")
    assert dict(dn.open(folder / f"out.{extension}").attrs) == NESTED | {"unit": "nm"}


def test_a_copy_names_those_that_a_dataset_cannot_hold(nested, disk, folder):
    with warned(r"copy\('x'\) cannot keep the attributes .*'scale'.* json.dumps"):
        assert dict(nested.copy("x", pool=disk).attrs) == {"unit": "nm"}
    with warned("cannot keep the attributes .*'mixed'"):
        nested.export(folder / "out.h5")
    with warnings.catch_warnings(action="error"):
        with pytest.raises(dn.DataWarning):
            nested.copy("y", pool=disk)
        with pytest.raises(dn.DataWarning):
            nested.export(folder / "strict.h5")
    assert list(disk) == ["x"] and not (folder / "strict.h5").exists()


@pytest.mark.parametrize(
    ("extension", "attrs", "lost", "kept"),
    [
        ("npy", {"unit": "nm"}, "attribute 'unit'. A .npy file", {}),
        ("npy", {}, None, {}),
        ("mrc", {"unit": "nm", "voxel_size": 2}, "attribute 'unit'. An MRC", {"voxel_size": [2, 2, 2]}),
        ("mrc", {"origin": [1, 2], "voxel_size": "fine"}, "attributes 'origin', 'voxel_size'", {}),
        ("mrc", {"origin": [1, 2, 3]}, None, {"origin": [1, 2, 3]}),
        ("h5", {"z": 1j, "raw": b"\xff", "top": np.inf}, None, {"z": 1j, "raw": b"\xff", "top": np.inf}),
        ("tif", {"z": 1j, "top": np.inf}, "attribute 'z'. JSON", {"z": "1j", "top": np.inf}),
        ("zarr", {"raw": b"\xff", "text": b"ok"}, "attribute 'raw'. JSON", {"raw": "\\xff", "text": "ok"}),
        ("zarr", {"pair": np.array((1, 2), "i4,i4")}, "attribute 'pair'", {"pair": [1, 2]}),
    ],
)
def test_an_export_names_those_that_its_format_cannot_hold(disk, folder, extension, attrs, lost, kept):
    dataset = disk.create_dataset("x", (2, 2, 2))
    dataset.attrs.update(attrs)
    with warned(lost):
        dataset.export(folder / f"out.{extension}")
    found = dn.open(folder / f"out.{extension}").attrs
    assert {name: np.asarray(found[name]).tolist() for name in kept} == kept


def test_zarr_metadata_is_valid_json(disk, folder):
    dataset = disk.create_dataset("x", (2,), fillvalue=np.nan)
    dataset.attrs.update(missing=np.float32("nan"), range=[-np.inf, 1, np.inf], gain=1.5)
    with warned("attributes 'missing', 'range'. JSON"):
        dataset.export(folder / "out.zarr")
    expected = {"missing": "NaN", "range": ["-Infinity", 1, "Infinity"], "gain": 1.5}
    assert strict_json(folder / "out.zarr/zarr.json")["attributes"].items() >= expected.items()
