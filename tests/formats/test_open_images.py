"""TIFF and MRC files that are sparse, truncated, wrongly described or part of a set."""

import bz2
import gzip
import json
import logging
import pickle
import struct

import mrcfile
import numpy as np
import pytest
import tifffile

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values
from tests.formats.generators.other_files import mark_as_imod
from tests.formats.generators.tiff_files import write_ome_set

pytestmark = pytest.mark.filterwarnings("error::dosna_like.DataWarning")
STACK = values((6, 20, 18), "u2")
GREY = {"photometric": "minisblack"}
codecs = pytest.mark.parametrize("compression", [None, "zlib"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("i2", "-9999"), ("i2", "32767"), ("f4", "nan"), ("f4", "-3.4028234663852886e+38")]
)
def test_omitted_tiles_hold_the_nodata_value(path, dtype, nodata):
    tile, expected = np.ones((16, 16), dtype), np.ones((32, 32), dtype)
    options = {"tile": (16, 16), "extratags": [(42113, "s", 0, nodata, False)]}
    tifffile.imwrite(path, iter([tile, None, tile, tile]), shape=(32, 32), dtype=dtype, **options)
    expected[:16, 16:] = float(nodata)
    assert_same(dn.open(path)[...], expected)


@codecs
def test_tiles_larger_than_their_page(path, compression):
    array = values((6, 100, 100), "u1")
    tifffile.imwrite(path, array, tile=(128, 128), compression=compression, **GREY)
    assert_same(dn.open(path)[...], array)


def test_each_series_has_its_own_attributes(path):
    with tifffile.TiffWriter(path) as file:
        file.write(STACK, metadata={"gain": 1})
        file.write(STACK[0], metadata={"gain": 2})
    assert [dict(dn.open(path, key).attrs) for key in "01"] == [{"gain": 1}, {"gain": 2}]


def test_stacked_series_keep_the_attributes_that_they_share(path):
    for angle, page in enumerate(STACK):
        tifffile.imwrite(path, page, append=True, metadata={"gain": 1, "angle": angle})
    with pytest.warns(dn.DataWarning, match="leaves out the attributes 'angle'"):
        assert dict(dn.open(path).attrs) == {"gain": 1}


LAYOUTS = {
    "block": {},
    "one-directory": {"imagej": True, "truncate": True},
    "imagej": {"imagej": True},
    "ome": {"ome": True, "compression": "zlib"},
    "bare": {"metadata": None, "compression": "zlib", "rowsperstrip": 3},
    "big": {"metadata": None, "tile": (16, 16), "bigtiff": True, "byteorder": ">"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_truncation_is_noticed_without_logging(path, name):
    tifffile.imwrite(path, STACK, **GREY, **LAYOUTS[name])
    raw, noticed = path.read_bytes(), 0
    logging.disable()
    try:
        for size in (sizes := range(8, len(raw), 37)):
            path.write_bytes(raw[:size])
            try:
                assert_same(dn.open(path)[...], STACK)
            except (dn.CorruptDataError, dn.DataWarning):
                noticed += 1
    finally:
        logging.disable(logging.NOTSET)
    assert noticed >= len(sizes) - 2  # The last bytes can be padding.


def test_a_chain_of_pages_that_loops(path):
    tifffile.imwrite(path, values((150, 2, 2), "u1"), metadata=None, **GREY)
    with tifffile.TiffFile(path) as file, open(path, "r+b") as raw:
        raw.seek(file.pages.next_page_offset)
        raw.write(struct.pack("<I", file.pages[120].offset))
    with pytest.raises(dn.CorruptDataError, match="page 149 leads back"):
        dn.open(path)


@codecs
@pytest.mark.parametrize("pages", [STACK[:4], STACK[:4, :2, :2], STACK[0]], ids=["four", "tiny", "one"])
@pytest.mark.parametrize(
    "text",
    ["ImageJ=1.53\nimages=6\nslices=6\n", '{"shape": [6, Y, X]}', '{"shape": [6, Y, X], "axes": "zyx"}'],
)
def test_whole_pages_of_which_the_description_claims_more(path, compression, pages, text):
    text = text.replace("Y, X", str(pages.shape[-2:])[1:-1])
    tifffile.imwrite(path, pages, description=text, metadata=None, compression=compression, **GREY)
    with pytest.warns(dn.DataWarning, match="does not fit its [14] pages"):
        assert_same(dn.open(path)[...], pages)


def test_pages_that_the_description_leaves_out_are_named(path):
    tifffile.imwrite(path, STACK, description="ImageJ=1.53\nimages=4\nslices=4\n", metadata=None, **GREY)
    with pytest.warns(dn.DataWarning, match="has 2 more pages"):
        assert_same(dn.open(path)[...], tifffile.imread(path))


def test_an_unknown_compression_is_no_damage(path):
    tifffile.imwrite(path, STACK[0], compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(40404)
    with pytest.raises(OSError, match=r"cannot decode .*40404") as caught:
        dn.open(path)[...]
    assert not isinstance(caught.value, dn.CorruptDataError)


def write_micro_manager(path, planes, position):
    """One position of two, in Micro-Manager's multipage format: pixels come 162 bytes after a directory."""
    summary = json.dumps({"MicroManagerVersion": "2.0", "Frames": len(planes), "Positions": 2}).encode()
    index_at, (height, width), size = 40 + len(summary), planes[0].shape, planes[0].nbytes
    note = b'{"Camera": "test"}'
    starts = [index_at + 8 + 20 * len(planes) + n * (162 + size + len(note)) for n in range(len(planes))]
    raw = b"II*\0" + struct.pack("<9I", starts[0], 54773648, index_at, 0, 0, 0, 0, 2355492, len(summary))
    raw += summary + struct.pack("<2I", 3453623, len(planes))
    raw += b"".join(struct.pack("<5I", 0, 0, frame, position, at) for frame, at in enumerate(starts))
    for plane, at, following in zip(planes, starts, [*starts[1:], 0], strict=True):
        tags = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: at + 162, 278: height, 279: size}
        entries = [struct.pack("<HHII", code, 4, 1, value) for code, value in tags.items()]
        entries.append(struct.pack("<HHII", 51123, 2, len(note), at + 162 + size))
        directory = struct.pack("<H", len(entries)) + b"".join(entries) + struct.pack("<I", following)
        raw += directory.ljust(162, b"\0") + plane.tobytes() + note
    path.write_bytes(raw)


def test_a_micro_manager_set(tmp_path):
    paths, parts = [tmp_path / f"run_MMStack_Pos{n}.ome.tif" for n in range(2)], np.split(STACK, 2)
    for position, part in enumerate(parts):
        write_micro_manager(paths[position], part, position)
    assert tifffile.imread(paths[0]).size == STACK.size
    for key in (None, "0"):
        with pytest.warns(dn.DataWarning, match=r"one file of a set.*'run_MMStack_Pos0\.ome\.tif'"):
            assert_same(dn.open(paths[1], key)[...], parts[1])
    assert_same(dn.open(tmp_path)[...], STACK)
    paths[0].unlink()
    with pytest.warns(dn.DataWarning, match="holds 3 of the 6 images"):
        assert_same(dn.open(paths[1])[...], parts[1])


@codecs
def test_an_ome_set(tmp_path, compression):
    first, second, third = write_ome_set(tmp_path, [STACK], 2, compression=compression)
    with pytest.warns(
        dn.DataWarning, match=r"without those of 'part0\.ome\.tif', 'part2\.ome\.tif'.* the key"
    ):
        assert_same(dn.open(second)[...], STACK[2:4])
    with pytest.warns(dn.DataWarning, match=r"without those of 'part2\.ome\.tif';"):
        assert_same(dn.open([first, second])[...], STACK[:4])
    for dataset in (
        dn.open(tmp_path),
        dn.open(tmp_path, "0"),
        dn.open(second, "0"),
        dn.open(first, "image 0"),
    ):
        assert_same(pickle.loads(pickle.dumps(dataset))[...], STACK)
    whole = dn.open(first, "0")
    tifffile.imwrite(third, STACK[0])
    with pytest.raises(OSError, match=r"part2\.ome\.tif has changed"):
        whole[5]
    third.unlink()
    with pytest.raises(OSError, match=r"lacks 2 of its 6 planes, since files are missing: 'part2\.ome\.tif'"):
        dn.open(first, "0")


@pytest.mark.parametrize(
    ("flags", "expected"), [(0, [10, 200, 250]), (1, [10, -56, -6]), (None, [10, -56, -6])]
)
def test_imod_says_whether_bytes_are_signed(tmp_path, flags, expected):
    mrcfile.write(path := tmp_path / "a.mrc", np.array([[10, 200, 250]], "u1").view("i1"))
    if flags is not None:
        mark_as_imod(path, flags)
    assert dn.open(path)[0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "module", "command"),
    [("a.map.gz", gzip, "gunzip"), ("a.map", gzip, "gunzip"), ("b", bz2, "bunzip2")],
)
def test_a_compressed_map_must_be_decompressed(tmp_path, name, module, command):
    mrcfile.write(tmp_path / "plain.map", STACK)
    (tmp_path / name).write_bytes(module.compress((tmp_path / "plain.map").read_bytes()))
    with pytest.raises(ValueError, match=f"decompress it with {command}"):
        dn.open(tmp_path / name)


def changed_map(tmp_path, offset, new):
    mrcfile.write(path := tmp_path / "a.mrc", STACK)
    raw = path.read_bytes()
    path.write_bytes(raw[:offset] + new + raw[offset + len(new) :])
    return path


def test_a_wrong_machine_stamp(tmp_path):
    assert_same(dn.open(changed_map(tmp_path, 212, b"\x11\x11"))[...], STACK)


def test_a_mode_that_mrcfile_lacks_is_no_damage(tmp_path):
    with pytest.raises(TypeError, match=r"4-bit values \(MRC mode 101\)"):
        dn.open(changed_map(tmp_path, 12, struct.pack("<i", 101)))


def test_sections_that_the_header_leaves_out_are_named(tmp_path):
    with pytest.warns(dn.DataWarning, match=r"has 1\.4 KiB after the \(4, 20, 18\)"):
        assert_same(dn.open(changed_map(tmp_path, 8, struct.pack("<i", 4)))[...], STACK[:4])
