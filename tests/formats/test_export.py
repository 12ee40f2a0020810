import io

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr

import dosna_like as dn
from dosna_like.io.coherence import JointFile
from dosna_like.testing._examples import assert_same, values
from tests.support import on_root

pytestmark = pytest.mark.collective


def from_hdf5(path, key="data"):
    with h5py.File(path) as file:
        return file[key][...]


READERS = {
    "h5": from_hdf5,
    "nxs": lambda path: from_hdf5(path, "entry/data/data"),
    "npy": np.load,
    "TIF": tifffile.imread,
    "mrc": mrcfile.read,
    "zarr": lambda path: zarr.open_array(path)[...],
}


def listed(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "store")


@pytest.mark.parametrize("extension", READERS)
def test_the_formats_own_library_reads_it(pool, folder, extension):
    array, path = values((70, 150, 130), "f4"), folder / f"é 1.{extension}"
    dataset = pool.create_dataset(
        "x", data=array, chunks=(40, 64, 64), compression="gzip", compression_opts=1
    )
    dataset.attrs.update(unit="µm", voxel_size=[1.5, 1.5, 2])
    dataset.export(path)
    assert_same(READERS[extension](path), array)
    back = dn.open(path)
    assert_same(back[...], array)
    assert extension == "npy" or list(back.attrs["voxel_size"]) == [1.5, 1.5, 2]
    assert extension in ("npy", "mrc") or back.attrs["unit"] == "µm"
    with pytest.raises(dn.AlreadyExistsError, match="overwrite=True"):
        dataset.lazy[0].export(path)
    dataset.lazy[3].transpose().export(path, overwrite=True)
    assert_same(READERS[extension](path), array[3].T)
    assert listed(folder) == [path.name]


@pytest.mark.parametrize("extension", READERS)
def test_a_failed_export_leaves_what_was_there(folder, extension):
    class Failing:
        shape, dtype = (4, 5), np.dtype("f4")

        def __getitem__(self, region):
            raise OSError("the detector is gone")

    array, path = values((3, 4), ">i2"), folder / f"a.{extension}"
    for present in ([], [path.name]):
        with pytest.raises(OSError, match="the detector is gone"):
            dn.asdataset(Failing()).export(path, overwrite=True)
        assert listed(folder) == present
        if not present:
            dn.asdataset(array).export(path)
    assert READERS[extension](path).tolist() == array.tolist()


@pytest.mark.parametrize("extension", ["h5", "npy", "zarr"])
@pytest.mark.parametrize("shape", [(), (0, 3)], ids=str)
def test_one_element_or_none(folder, extension, shape):
    dn.asdataset(np.full(shape, 2.5)).export(folder / f"a.{extension}")
    assert_same(np.asarray(READERS[extension](folder / f"a.{extension}")), np.full(shape, 2.5))


def test_nexus_output_has_a_default_signal(folder):
    dn.asdataset(np.eye(2)).export(folder / "a.nxs", "counts")
    with h5py.File(folder / "a.nxs") as file:
        entry = file[file.attrs["default"]]
        data = entry[entry.attrs["default"]]
        assert (entry.attrs["NX_class"], data.attrs["NX_class"]) == ("NXentry", "NXdata")
        assert data[data.attrs["signal"]].name == "/entry/data/counts"


def test_mrc_output_is_valid(folder):
    dn.asdataset(values((3, 4, 5), "u1")).export(folder / "a.mrc")
    report = io.StringIO()
    assert mrcfile.validate(folder / "a.mrc", report), report.getvalue()


def test_mistakes_are_named(folder):
    dataset = dn.asdataset(np.eye(2))
    on_root(lambda: (folder / "mine.zarr/notes").mkdir(parents=True))
    for name, error, words in [
        ("a.png", ValueError, "end its name with one of"),
        ("a.mrc", TypeError, "MRC cannot hold the type float64"),
        ("mine.zarr", IsADirectoryError, "holds other files"),
    ]:
        with pytest.raises(error, match=words):
            dataset.export(folder / name, overwrite=True)
    assert listed(folder) == ["mine.zarr"]


@pytest.mark.parametrize("extension", ["npy", "tif", "mrc"])
def test_a_transposed_export_is_written_in_long_runs(tmp_path, monkeypatch, extension):
    values = np.random.default_rng(0).random((2, 1024, 1024), "f4")
    writes, write = [], JointFile.write
    monkeypatch.setattr(JointFile, "write", lambda *given: writes.append(write(*given)))
    dn.asdataset(values, chunks=(1, 1024, 1024), comm="self").transpose(1, 2, 0).export(
        tmp_path / f"e.{extension}"
    )
    assert 0 < len(writes) < 100
    assert np.array_equal(dn.open(tmp_path / f"e.{extension}")[...], values.transpose(1, 2, 0))
