"""Seeded damage to indexes and headers. Whatever is still read must be what the format's own library reads.

`TEST_EXAMPLES` scales the number of cases.
"""

import collections
import random
import tracemalloc
import warnings

import h5py
import hdf5plugin  # noqa: F401 (h5py needs it for zstd)
import mrcfile
import numpy as np
import pytest
import tifffile
from hypothesis import settings

import dosna_like as dn
from dosna_like.base.grid import MIB
from dosna_like.formats.hdf5.structure import with_checksum
from dosna_like.testing._examples import assert_same, values

MUTATIONS = 3 * settings.default.max_examples


def structures(raw, count):
    """The (start, stop) of the index's header, and of its first block of entries, each with its checksum."""
    header, block = raw.index(b"FAHD"), raw.index(b"FADB")
    width = raw[header + 6]
    if count <= 1024:
        return [(header, header + 28), (block, block + 18 + count * width)]
    return [(header, header + 28), (block, block + 19), (block + 19, block + 23 + 1024 * width)]


def readable_chunks(pool):
    """The values of those of the first six chunks that raise no error, by the place of their first."""
    found, x = {}, pool["x"]
    for start in range(0, 24, 4):
        try:
            found[start] = x[start : start + 4].tolist()
        except dn.CorruptDataError as error:
            assert f"chunk ({start // 4},)" in str(error)
    return found


@pytest.mark.parametrize("count", [6, 1100])
@pytest.mark.parametrize("resealed", [False, True])
def test_a_mutated_index(disk, folder, count, resealed):
    """With a matching checksum, the mutations reach the checks behind it. Without one, all are refused."""
    path, random, seen = folder / "store/pool/x.h5", np.random.default_rng(count), collections.Counter()
    disk.create_dataset("x", data=np.arange(count * 4), chunks=4, compression="zstd")
    original, sound = path.read_bytes(), readable_chunks(disk)
    assert sound == {start: list(range(start, start + 4)) for start in range(0, 24, 4)}
    tracemalloc.start()
    for _ in range(MUTATIONS if resealed else MUTATIONS // 3):
        raw, spans = bytearray(original), structures(original, count)
        start, stop = spans[random.integers(len(spans))]
        for place in random.integers(start, min(stop - 4, start + 90), random.integers(1, 4)):
            raw[place] = random.choice([0, 1, 0x7F, 0xFF, random.integers(256)])
        if resealed:
            raw[start:stop] = with_checksum(bytes(raw[start : stop - 4]))
        if raw == original:
            continue
        path.write_bytes(raw)
        found = readable_chunks(disk)
        assert resealed or not found
        for start in (start for start in found if found[start] != sound[start]):
            with h5py.File(path) as file:
                assert found[start] == file["data"][start : start + 4].tolist()
        seen.update(read=len(found), refused=len(sound) - len(found))
        try:
            disk["x"][1] = -1
        except (dn.CorruptDataError, dn.ReadOnlyError):
            assert path.read_bytes() == raw
        else:
            found[0][1], seen["written"] = -1, seen["written"] + 1
            assert readable_chunks(disk) == found and path.stat().st_size < 2 * len(original)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen["refused"] > MUTATIONS and peak < 32 * MIB
    assert not resealed or (seen["read"] > MUTATIONS and seen["written"] > MUTATIONS // 10)


def write_classic(path, array):
    with pytest.importorskip("netCDF4").Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:
        axes = [file.createDimension(name, n).name for name, n in zip("tyx", (None, 4, 5), strict=True)]
        file.title = "a few records"
        file.createVariable("t", "f8", "t")[:] = range(3)
        file.createVariable("data", array.dtype, axes)[:] = array
        file["data"].units = "K"


def read_classic(path):
    with pytest.importorskip("netCDF4").Dataset(path) as file:
        file.set_auto_maskandscale(False)
        return file["data"][...]


def read_mrc(path):
    with mrcfile.open(path, permissive=True) as file:
        return file.data


def tiff_writer(**options):
    return lambda path, array: tifffile.imwrite(path, array, photometric="minisblack", **options)


# For each: how to write it, how its own library reads it, and the bytes in which to damage it.
FORMATS = {
    "a.npy": (np.save, np.load, [*range(20, 24), *range(58, 72), *range(127, 132)]),
    "a.mrc": (mrcfile.write, read_mrc, range(100)),
    "a.nc": (write_classic, read_classic, range(216)),
    "plain.tif": (tiff_writer(), tifffile.imread, range(260)),
    "pages.tif": (tiff_writer(metadata=None, compression="zlib"), tifffile.imread, range(460)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_mutated_header(tmp_path, name):
    """No checksum guards these, so damage may give other values: those of the format's own library."""
    (write, read, places), array = FORMATS[name], values((3, 4, 5), "i2")
    write(tmp_path / name, array)
    original, chance, seen = (tmp_path / name).read_bytes(), random.Random(0), collections.Counter()
    for number in range(MUTATIONS):
        raw, path = bytearray(original), tmp_path / f"{number}{name}"
        raw[chance.choice(places)] ^= 1 << chance.randrange(7)
        path.write_bytes(raw)
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", dn.DataWarning)
            try:
                found = dn.open(path, "data" if name == "a.nc" else None)[...]
            except (dn.Error, dn.DataWarning, OSError, TypeError, ValueError) as error:
                assert path.name in str(error)
                seen["refused"] += 1
                continue
            is_unchanged = found.dtype == array.dtype and np.array_equal(found, array)
            assert_same(found, array if is_unchanged else read(path))
            seen["read"] += 1
    assert min(seen["read"], seen["refused"]) > MUTATIONS // 10


@pytest.mark.parametrize(("place", "value"), [(119, 1), (143, 0x98), (215, 0xA0), (215, 0xDC), (215, 0xE4)])
def test_classic_variables_that_overlap(tmp_path, place, value):
    """One gets another axis, or starts within the header, its neighbour or the next record."""
    write_classic(path := tmp_path / "a.nc", values((3, 4, 5), "i2"))
    raw = path.read_bytes()
    path.write_bytes(raw[:place] + bytes([value]) + raw[place + 1 :] + bytes(99))
    with pytest.raises(dn.CorruptDataError, match=r"a\.nc has a damaged netCDF header: .* overlap"):
        dn.open(path, "data")


@pytest.mark.parametrize(("tag", "kind"), [("StripOffsets", 6), ("StripByteCounts", 11)])
def test_a_strip_whose_place_becomes_a_signed_byte_or_a_float(tmp_path, tag, kind):
    FORMATS["pages.tif"][0](path := tmp_path / "a.tif", values((3, 4, 5), "i2"))
    with tifffile.TiffFile(path) as file, open(path, "r+b") as raw:
        raw.seek(file.pages[0].tags[tag].offset + 2)
        raw.write(bytes([kind, 0, 1, 0, 0, 0, 0xE0]))
    with pytest.raises(dn.CorruptDataError, match=r"a\.tif .* negative, or no whole number"):
        dn.open(path)
