"""Users' own files, read where they lie."""

import io
import json
import struct
import sys

import h5py
import hdf5plugin
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr

import dosna_like as dn
from dosna_like.formats.hdf5.library import LibrarySource
from dosna_like.testing._examples import assert_same, values
from tests.support import finish, run, script, start

ARRAY = values((9, 40, 37), "u2")
OUR_FILTERS = {
    "contiguous": {"chunks": None},
    "chunked": {},
    "growing": {"maxshape": (None, None, 37)},
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "zstd": hdf5plugin.Zstd(),
    "lz4": hdf5plugin.LZ4(),
    "blosc": hdf5plugin.Blosc(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bitshuffle-zstd": hdf5plugin.Bitshuffle(cname="zstd"),
    "bitshuffle-alone": hdf5plugin.Bitshuffle(cname="none"),
}
RARE_FILTERS = {"bzip2": hdf5plugin.BZip2(), "scaleoffset": {"scaleoffset": 0}}


def check(dataset, array):
    assert (dataset.shape, dataset.dtype) == (array.shape, array.dtype)
    for index in (..., -1, np.s_[1:, ::-3], np.s_[[2, 0, 2], 1:]):
        assert_same(dataset[index], array[index])


def write_h5(path, data, key="data", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(key, data=data, **options)
    return path


@pytest.mark.parametrize("name", OUR_FILTERS | RARE_FILTERS)
@pytest.mark.parametrize(
    "form", [{}, {"libver": "latest"}, {"libver": "latest", "userblock_size": 1024}], ids=str
)
def test_hdf5_filters(tmp_path, name, form):
    array = ARRAY.astype(">u2" if form else "<u2")
    array[6:], array[:2] = 5, np.random.default_rng(0).integers(1 << 16, size=array[:2].shape)
    with h5py.File(tmp_path / "a.h5", "w", **form) as file:
        options = {"chunks": (2, 16, 20), **(OUR_FILTERS | RARE_FILTERS)[name]}
        file.create_dataset("data", array.shape, array.dtype, fillvalue=5, **options)[:6] = array[:6]
    dataset = dn.open(tmp_path / "a.h5")
    check(dataset, array)
    assert isinstance(dataset._slot.get().reader(), LibrarySource) == (name in RARE_FILTERS)


def test_hdf5_with_many_listed_chunks(tmp_path):
    array = values((70, 70), "i2")
    dataset = dn.open(write_h5(tmp_path / "a.h5", array, chunks=(1, 1), compression="gzip"))
    assert dataset[3, 4] == array[3, 4]
    check(dataset, array)


def test_hdf5_types(tmp_path):
    padded = np.dtype({"names": ["a", "b"], "formats": ["u1", ">f8"], "offsets": [0, 8], "itemsize": 24})
    for number, dtype in enumerate([padded, [("p", [("x", "f4", 2)]), ("s", "S4")], "?", "c16"]):
        array = values((4, 3), dtype)
        check(
            dn.open(write_h5(tmp_path / "a.h5", array, str(number), compression="gzip"), str(number)), array
        )
    write_h5(tmp_path / "a.h5", ["é", ""], "text")
    assert dn.open(tmp_path / "a.h5", "text")[:].tolist() == ["é".encode(), b""]


def test_links_and_virtual_datasets(tmp_path, monkeypatch):
    (tmp_path / "raw").mkdir()
    layout, expected = h5py.VirtualLayout((12, 40, 37), "u2"), np.full((12, 40, 37), 3, "u2")
    for number, place in enumerate([np.s_[0:8:2], np.s_[1:9:2]]):
        write_h5(tmp_path / f"raw/{number}.h5", ARRAY + number, compression="gzip")
        layout[place] = h5py.VirtualSource(f"raw/{number}.h5", "data", ARRAY.shape)[2:6]
        expected[place] = ARRAY[2:6] + number
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout, fillvalue=3)
        file["far"], file["near"] = h5py.ExternalLink("raw/1.h5", "/"), h5py.SoftLink("far/data")
        file["loop"] = h5py.SoftLink("/loop")
    monkeypatch.chdir("/")
    check(dn.open(tmp_path / "master.h5", "virtual"), expected)
    check(dn.open(tmp_path / "master.h5", "near"), ARRAY + 1)
    with pytest.raises(OSError, match="form a loop"):
        dn.open(tmp_path / "master.h5", "loop")
    (tmp_path / "raw/1.h5").unlink()
    assert_same(dn.open(tmp_path / "master.h5", "virtual")[0], expected[0])
    for key in ("virtual", "near"):
        with pytest.raises(OSError, match=r"needs the file raw/1\.h5"):
            dn.open(tmp_path / "master.h5", key)[1]


def test_the_key_may_be_left_out_where_it_is_clear(tmp_path):
    path = write_h5(tmp_path / "a.h5", [1], "entry/data/counts")
    assert dn.open(path)[0] == 1
    write_h5(path, [2, 2], "entry/data/angles")
    with pytest.raises(ValueError, match="'entry/data/angles', 'entry/data/counts'"):
        dn.open(path)
    with pytest.raises(dn.DatasetNotFoundError, match="did you mean 'counts'"):
        dn.open(path, "entry/data/count")
    with h5py.File(path, "a") as file:
        file.attrs["default"], file["entry"].attrs["default"] = "entry", "data"
        file["entry/data"].attrs["signal"] = "counts"
    assert dn.open(path)[0] == 1


def test_a_file_that_changes_while_it_is_open(tmp_path):
    dataset = dn.open(write_h5(tmp_path / "a.h5", ARRAY, compression="gzip"))
    check(dataset, ARRAY)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["data"][...] = ARRAY * 500
    check(dataset, ARRAY * 500)
    with pytest.raises(dn.ReadOnlyError):
        dataset[0] = 0


WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "a.tif": tifffile.imwrite,
    "big-endian.tif": lambda path, array: tifffile.imwrite(path, array, byteorder=">"),
    "strips.tif": lambda path, array: tifffile.imwrite(path, array, compression="lzw", rowsperstrip=7),
    "tiles.tif": lambda path, array: tifffile.imwrite(
        path, array, compression="zlib", tile=(16, 16), predictor=True
    ),
    "imagej.tif": lambda path, array: tifffile.imwrite(path, array, imagej=True),
    "a.ome.tif": tifffile.imwrite,
    "pages.tif": lambda path, array: [tifffile.imwrite(path, page, append=True) for page in array],
    "a.mrc": mrcfile.write,
    "2.zarr": lambda path, array: zarr.create_array(path, data=array, chunks=(2, 9, 9), zarr_format=2),
    "3.zarr": lambda path, array: zarr.create_array(
        path, name="g/a", data=array, chunks=(2, 8, 8), shards=(4, 16, 16)
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats_are_recognised_by_content(tmp_path, disk, name):
    WRITERS[name](tmp_path / name, ARRAY)
    dataset = dn.open((tmp_path / name).rename(tmp_path / "é [1].DAT"))
    check(dataset, ARRAY)
    assert_same(dataset.copy("x", pool=disk, chunks=8)[...], ARRAY)


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_colour_tiffs(tmp_path, planar):
    array = values((5, 20, 18, 3) if planar == "contig" else (5, 3, 20, 18), "u1")
    tifffile.imwrite(tmp_path / "a.tif", array, photometric="rgb", planarconfig=planar, compression="zlib")
    check(dn.open(tmp_path / "a.tif"), array)


@pytest.mark.parametrize("name", ["a.npy", "a.tif", "strips.tif", "pages.tif", "a.mrc"])
def test_a_truncated_file_is_named(tmp_path, name):
    WRITERS[name](tmp_path / name, ARRAY)
    raw = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(raw[: len(raw) // 2])
    with pytest.raises(dn.CorruptDataError, match=name):
        dn.open(tmp_path / name)[...]


def test_saving_over_a_file_that_another_process_reads(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((16, 512, 512), "u1"))
    writer = start(script("while True: np.save('a.npy', np.ones((16, 512, 512), 'u1'))"), cwd=tmp_path)
    code = """
        failures, end = 0, time.monotonic() + 60
        while failures < 30 and time.monotonic() < end:
            try:
                dataset = dn.open("a.npy")
            except (OSError, ValueError):
                continue
            try:
                while time.monotonic() < end:
                    assert dataset[...].all()
            except dn.CorruptDataError:
                failures += 1
        print(failures)
    """
    try:
        assert run(code, cwd=tmp_path).stdout == "30\n"
    finally:
        writer.kill()
        finish(writer)


@pytest.mark.parametrize(
    ("codec", "error", "message"),
    [
        ("pickle", TypeError, "never loaded"),
        ("novel", OSError, "needs a codec.* that zarr lacks.*novel"),
    ],
)
def test_zarr_codecs_that_are_not_run(tmp_path, codec, error, message):
    WRITERS["2.zarr"](tmp_path, ARRAY)
    described = json.loads((tmp_path / ".zarray").read_text()) | {"filters": [{"id": codec}]}
    (tmp_path / ".zarray").write_text(json.dumps(described))
    with pytest.raises(error, match=message):
        dn.open(tmp_path)


def test_a_long_npy_header_is_no_damage(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(1, [(f"field{number}", "u1") for number in range(600)]))
    with pytest.raises(ValueError, match="longer header than NumPy parses by default"):
        dn.open(tmp_path / "a.npy")


def test_images_stack_in_natural_order(tmp_path):
    for number, image in enumerate(ARRAY, 5):
        tifffile.imwrite(tmp_path / f"img{number}.{'TIF' if number % 2 else 'tiff'}", image)
    check(dn.open(tmp_path), ARRAY)
    check(dn.open(tmp_path / "img*"), ARRAY)
    assert_same(dn.open([tmp_path / "img7.TIF", tmp_path / "img5.TIF"])[...], ARRAY[[2, 0]])
    for odd in (ARRAY[0, 1:], ARRAY[0].astype("f4")):
        tifffile.imwrite(tmp_path / "img99.tif", odd)
        with pytest.raises(ValueError, match=r"img99\.tif holds"):
            dn.open(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no file matches .*scan\*"):
        dn.open(tmp_path / "scan*")


def test_volumes_join_along_the_first_axis(tmp_path):
    for number, part in enumerate(np.split(ARRAY, [0, 4, 4])):
        write_h5(tmp_path / f"{number}.h5", part)
    check(dn.open(tmp_path / "*.h5", "data"), ARRAY)


def test_thousands_of_files_within_the_usual_limit(tmp_path):
    for number in range(1500):
        np.save(tmp_path / f"{number}.npy", np.full((2, 2), number))
    template = write_h5(tmp_path / "template", [7], "t/a", compression="gzip").read_bytes()
    for number in range(1500):
        (tmp_path / f"{number}.h5").write_bytes(template)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        stack, table = dn.open("*.npy"), dn.Table.open("*.h5", "t")
        assert stack[:, 0, 0].tolist() == list(range(1500)) and stack[::-1, 1, 1][0] == stack.max() == 1499
        assert table.where("a == 7")["a"].tolist() == [7] * 1500
    """
    run(code, cwd=tmp_path)


def test_a_dosna_folder(tmp_path):
    array = np.full((5, 4), 7, "i4")
    with h5py.File(tmp_path / "dataset.h5", "w") as file:
        file.attrs.update(shape=(5, 4), dtype="int32", fillvalue=7, chunk_grid=(3, 2), chunk_size=(2, 3))
    write_h5(tmp_path / "chunk_0_0.h5", np.full((2, 3), 1, "i4"))
    write_h5(tmp_path / "chunk_2_1.h5", np.full((2, 3), 2, "i4"))
    array[:2, :3], array[4:, 3:] = 1, 2
    check(dn.open(tmp_path), array)
    assert dn.open(tmp_path).chunks == (2, 3)


def test_absurd_headers_are_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (1 << 50,)}
    )
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    mrcfile.write(tmp_path / "a.mrc", ARRAY)
    (tmp_path / "a.mrc").write_bytes(
        struct.pack("<3i", *[1 << 30] * 3) + (tmp_path / "a.mrc").read_bytes()[12:]
    )
    for name, options in (("a.tif", {}), ("b.tif", {"compression": "zlib"})):
        tifffile.imwrite(tmp_path / name, ARRAY[0], metadata=None, **options)
        with tifffile.TiffFile(tmp_path / name, mode="r+") as file:
            for tag in ("ImageWidth", "ImageLength"):
                file.pages.first.tags[tag].overwrite(1 << 30)
    zarr.create_array(tmp_path / "a.zarr", shape=(1 << 20,) * 2, chunks=(1 << 20,) * 2, dtype="f8")
    for path in tmp_path.iterdir():
        with pytest.raises(dn.CorruptDataError, match=path.name):
            dn.open(path)


def test_files_that_hold_no_array(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(TypeError, match="pickled Python objects, which are never loaded"):
        dn.open(tmp_path / "a.npy")
    (tmp_path / "a.h5").write_text("<html>")
    with pytest.raises(ValueError, match=r"is not an HDF5, netCDF, .* file: it starts with b'<html>'"):
        dn.open(tmp_path / "a.h5")
    with pytest.raises(FileNotFoundError, match=r"no file .*b\.h5"):
        dn.open(tmp_path / "b.h5")


@pytest.mark.parametrize(
    ("name", "package"), [("a.tif", "tifffile"), ("a.mrc", "mrcfile"), ("2.zarr", "zarr")]
)
def test_a_missing_package_is_named_with_its_extra(tmp_path, monkeypatch, name, package):
    WRITERS[name](tmp_path / name, ARRAY)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"pip install {package}, or install dosna_like\[all\]"):
        dn.open(tmp_path / name)


def test_asdataset_wraps_other_libraries(tmp_path, pool):
    with h5py.File(write_h5(tmp_path / "a.h5", ARRAY, chunks=(2, 9, 9))) as file:
        for other in (file["data"], zarr.create_array({}, data=ARRAY, chunks=(2, 9, 9))):
            check(dn.asdataset(other), ARRAY)
            assert dn.asdataset(other).chunks == (2, 9, 9)
            assert_same(pool.create_dataset("x", data=other, overwrite=True)[...], ARRAY)
