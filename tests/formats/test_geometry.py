"""Axes, spacing and units: read from files, carried through operations, and written for viewers."""

import contextlib
import io
import json
import pickle

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.testing._examples import assert_same, values
from tests.support import on_root, warned

collective = pytest.mark.collective
MICRONS = ("micrometer",) * 3
ZYX = dn.Geometry("zyx", (2, 0.5, 0.25), (10, 20, -30), "micrometer")
CZYX = dn.Geometry("czyx", (None, 2, 0.5, 0.25), (None, 0, 0, 0), (None, *MICRONS))
VOLUME = values((6, 8, 10), "u2")


def located(array=VOLUME, geometry=ZYX, **options):
    return dn.asdataset(array, geometry=geometry, **options)


def assert_near(found, expected):
    assert (found.names, found.units) == (expected.names, expected.units)
    assert found.scale + found.offset == pytest.approx(expected.scale + expected.offset)


def test_a_geometry_is_a_checked_and_frozen_record():
    geometry = dn.Geometry(["y", None], np.array([1, 2]), units="nm")
    assert (
        geometry
        == dn.Geometry(("y", None), (1.0, 2.0), (None, None), ("nm", "nm"))
        == pickle.loads(pickle.dumps(geometry))
    )
    with pytest.raises(AttributeError):
        geometry.scale = (1, 1)
    for call, words in [
        (lambda: dn.Geometry("yx", [1]), "has 1 entries"),
        (lambda: dn.Geometry("xx"), "must differ"),
        (lambda: dn.Geometry("x", [0]), "cannot be an axis's scale"),
        (lambda: dn.Geometry("x", ["1"]), "must be a number"),
        (lambda: dn.Geometry("x", [1], coordinates=[[1, 2]]), "either coordinates, or a scale"),
        (lambda: dn.Geometry("x", coordinates=[[1, np.nan]]), "finite numbers or texts"),
        (
            lambda: located(geometry=dn.Geometry("zyx", coordinates=[[1], None, None])),
            "1 coordinates for axis 0",
        ),
        (lambda: located(geometry=geometry), "has 2 axes"),
        (lambda: located(geometry="zyx"), "must be a dn.Geometry"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            call()


@collective
def test_it_is_stored_and_hidden_from_the_attributes(pool):
    x = pool.create_dataset("x", data=VOLUME, geometry=ZYX)
    assert (
        x.geometry == pool["x"].geometry == ZYX
        and dict(x.attrs) == {}
        and "dosna_like_geometry" not in x.attrs
    )
    x.attrs.update(voxel_size=[1, 1, 1], origin="beamline 7")
    x.load(VOLUME + 1)
    x.apply(np.sqrt, dtype="f4")
    x.clear()
    assert x.geometry == x.clone("a").geometry == pool.create_dataset("b", data=x, root=0).geometry == ZYX
    with warned("leaves out 'voxel_size'"):
        assert x.copy("c", geometry=None).geometry is None and list(pool["c"].attrs) == ["origin"]
    x.geometry = dn.Geometry("zyx", (3, 2, 1))
    assert pool["x"].geometry.scale == (3, 2, 1) and x.attrs["voxel_size"].tolist() == [1, 2, 3]
    x.attrs.clear()
    assert x.geometry is not None
    x.geometry = None
    assert x.geometry is None
    with pytest.raises(ValueError, match="is reserved"):
        x.attrs["dosna_like_geometry"] = "{}"
    with pytest.raises(dn.ReadOnlyError):
        located().geometry = ZYX


STEPS = {
    "crop": lambda e: e.lazy[1:, ..., 2:],
    "thin": lambda e: e.lazy[..., ::2],
    "pick": lambda e: e.lazy[[1, 0]],
    "flip": lambda e: np.flip(e, 1),
    "turn": lambda e: np.moveaxis(e, 0, -1),
    "rejoin": lambda e: np.concatenate([e.lazy[:1], e.lazy[1:]]),
    "pad": lambda e: np.pad(e, ((2, 1), (0, 0), (1, 3)), "reflect").lazy[2:-1, :, 1:-3],
    "reshape": lambda e: e.reshape(1, *e.shape).lazy[0],
    "add": lambda e: (e + np.zeros(e.shape[-1]) + e) / 2,
    "map": lambda e: e.map(np.copy, halo=1, dtype="f8"),
    "bin": lambda e: ndimage.downsample(e.lazy[: len(e) // 2 * 2], factors=(2, 1, 1)),
    "zoom": lambda e: ndimage.zoom(e, zoom=1.5, order=1, mode="nearest"),
    "right angle": lambda e: ndimage.rotate(e, angle=90, order=3, mode="nearest"),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=4), st.integers(0, 2))
def test_cells_that_hold_their_own_position_still_do(names, axis):
    positions = np.indices((6, 8, 10))[axis] * ZYX.scale[axis] + ZYX.offset[axis]
    e = located(positions).expr
    for name in names:
        e = STEPS[name](e) if min(e.shape) > 2 else e
    place, geometry = e.geometry.names.index(ZYX.names[axis]), e.geometry
    expected = geometry.offset[place] + geometry.scale[place] * np.indices(e.shape)[place]
    np.testing.assert_allclose(e[...], expected, atol=1e-4)
    assert geometry.units == MICRONS


@collective
def test_what_has_no_true_value_becomes_none(pool):
    x = located().expr
    assert x.lazy[[0, 1, 3], 2].geometry == dn.Geometry("zx", (None, 0.25), (None, -30), "micrometer")
    assert (x.lazy[1:] - x.lazy[:-1]).geometry.offset == (None, 20, -30)
    assert np.concatenate([x, x]).geometry.offset == (None, 20, -30)
    assert np.stack([x, x]).geometry.names == (None, "z", "y", "x")
    assert x.reshape(48, 10).geometry.names == (None, "x") and np.ravel(x).geometry is None
    assert x.map(np.copy, shape=(6, 8, 2), dtype="f4").geometry.scale == (2, 0.5, None)
    turned = ndimage.rotate(
        located(geometry=dn.Geometry("zyx", (2, 1, 1), 0, "nm")), angle=30, axes=(1, 2), order=0
    )
    assert_near(turned.geometry, dn.Geometry("zyx", (2, 1, 1), (0, None, None), "nm"))
    assert x.mean(1, name="mean", pool=pool).geometry == dn.Geometry("zx", (2, 0.25), (10, -30), "micrometer")
    assert x.percentile([5, 9], 0, keepdims=True, name="p", pool=pool).geometry.scale == (
        None,
        None,
        0.5,
        0.25,
    )


@collective
def test_coordinates_follow_their_cells_or_go(pool):
    levels = dn.Geometry(
        ["p", "y", "C"], types=[None, None, "channel"], coordinates=[[9, 5, 4], None, ["a", "b"]]
    )
    x = pool.create_dataset("x", (3, 4, 2), geometry=levels)
    assert pool["x"].geometry == (x + x).geometry == ndimage.uniform_filter(x, 3).geometry == levels
    assert x.lazy[::-2, 0, [1, 1, 0]].geometry.coordinates == ((4, 9), ("b", "b", "a"))
    assert np.concatenate([x, x.lazy[..., :1]], 2).geometry.coordinates == ((9, 5, 4), None, ("a", "b", "a"))
    for lost in (
        x.lazy[1:] - x.lazy[:-1],
        x.lazy[:0],
        np.pad(x, ((0, 1), (0, 0), (0, 0))),
        ndimage.downsample(x, factors=(2, 1, 1)),
        ndimage.shift(x, (1, 0, 0), order=0),
        x + dn.asdataset(x, geometry=dn.Geometry(levels.names, (2, None, None))),
    ):
        assert lost.geometry.coordinates == (None, None, ("a", "b")) and lost.geometry.scale[0] is None
        assert lost.geometry.types == levels.types


def write_mrc(path, **header):
    with mrcfile.new(path, VOLUME.astype("f4")) as file:
        file.voxel_size = 1, 2, 3
        for name, value in header.items():
            file.header[name] = value


def header_of(dataset, path):
    dataset.export(path, overwrite=True)
    report = io.StringIO()
    assert mrcfile.validate(path, report), report.getvalue()
    with mrcfile.open(path) as file:
        header = file.header.copy()
        assert (header.dmin, header.dmax) == (file.data.min(), file.data.max()) and header.rms > 0
        return file.voxel_size.tolist(), header


def test_padding_invents_no_coordinates():
    levels = located(np.zeros(2), dn.Geometry(["level"], coordinates=[(1000, 850)]))
    apart = np.concatenate([levels.lazy[:1], np.zeros(2), levels.lazy[1:]])
    for padded in np.pad(levels, 1), np.diff(levels, prepend=0), apart:
        assert padded.geometry == dn.Geometry(["level"])
    beside = np.pad(levels.lazy[None], [(1, 0), (0, 0)])
    assert beside.geometry.coordinates == (None, (1000, 850))


@pytest.mark.parametrize("offset", [100, 1.6e9])
def test_dates_are_true_or_unknown(tmp_path, offset):
    unit = "seconds since 1970-01-01"
    series = located(np.zeros(8), dn.Geometry("t", [60], [offset], unit)).lazy
    assert (series[1:] - series[:-1]).geometry == dn.Geometry("t", units=unit)
    assert np.concatenate([series[:2], series[2:]]).geometry == series[:].geometry
    assert np.fft.fftshift(np.fft.fft(series[:])).geometry.units == ("1/seconds",)
    series[:2].export(tmp_path / "0.nc")
    series[5:].export(tmp_path / "1.nc")
    both = dn.open(str(tmp_path / "*.nc"))
    assert both.geometry.coordinates == (tuple(offset + 60 * n for n in (0, 1, 5, 6, 7)),)


@pytest.mark.parametrize("step", [2, -2])
@pytest.mark.parametrize("ending", ["nc", "nxs"])
def test_parts_with_a_gap_or_an_overlap_keep_their_positions(tmp_path, ending, step):
    positions = 400 + step * np.arange(8.0)
    series = located(positions, dn.Geometry("w", [step], [400], "nm")).lazy
    for cuts in np.s_[:2, 2:2, 5:], np.s_[:4, 3:4, 6:]:
        paths = [tmp_path / f"{number}.{ending}" for number in range(3)]
        for path, cut in zip(paths, cuts, strict=True):
            series[cut].export(path, overwrite=True)
        for both in dn.open(paths), np.concatenate([series[cut] for cut in cuts]):
            assert both.geometry == dn.Geometry("w", units="nm", coordinates=[both[...]])


@pytest.mark.parametrize("ending", ["nc", "nxs"])
def test_coordinates_do_not_start_anew(tmp_path, disk, ending):
    def written(x):
        x.copy("x", pool=disk, overwrite=True).export(path := tmp_path / f"a.{ending}", overwrite=True)
        assert dn.open(path).geometry == x.geometry
        with contextlib.suppress(dn.DatasetNotFoundError):
            return dn.open(path, "w" if ending == "nc" else "entry/data/w")[...].tolist()

    x, loose = (located(np.zeros(3), dn.Geometry("w", [2], [offset], "nm")) for offset in (400, None))
    for lost in x.lazy[1:] - x.lazy[:-1], np.concatenate([x, x]), np.concatenate([x.lazy[1:], x]).lazy[1:]:
        assert lost.geometry == loose.geometry and written(lost) is None
    assert written(np.concatenate([x.lazy[:1], np.zeros(2), x.lazy[1:]])) is None
    assert written(loose) == [0, 2, 4] and written(loose.lazy[:0:-1]) == [4, 2]
    assert written(np.concatenate([loose, loose])) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("ending", ["tif", "ome.tif", "zarr", "h5"])
def test_a_scale_without_an_offset_comes_back(tmp_path, ending):
    loose = located(geometry=dn.Geometry("zyx", ZYX.scale, units="micrometer"))
    for x in (
        loose.lazy[2:, 1:],
        np.concatenate([located(), located()]),
        located().lazy[:, 1:] - located().lazy[:, :-1],
    ):
        x.export(path := tmp_path / f"a.{ending}", overwrite=True)
        assert dn.open(path).geometry == x.geometry


def test_whole_numbers_are_not_evened_out(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["t"], file["x"] = [0, 3600, 7202, 10800], np.zeros(4)
        file["x"].dims[0].attach_scale(file["t"])
    assert dn.open(tmp_path / "x.h5", "x").geometry.coordinates == ((0, 3600, 7202, 10800),)


@collective
def test_mrc_to_mrc(pool, folder):
    on_root(lambda: write_mrc(folder / "a.mrc", origin=(5, 6, 7)))
    x, out = dn.open(folder / "a.mrc"), folder / "b.mrc"
    assert x.geometry == dn.Geometry("zyx", (3, 2, 1), (7, 6, 5), "angstrom")
    thinned = x.lazy[::2, ::2, ::2]
    assert header_of(thinned, out)[0] == (2, 4, 6) == tuple(thinned.attrs["voxel_size"])
    assert header_of(x.lazy[1:, 2:, 3:], out)[1].origin.tolist() == (8, 10, 10)
    assert header_of(x.transpose(), out)[0] == (3, 2, 1)
    assert header_of(ndimage.gaussian_filter(x, "smooth", 1, pool=pool), out)[0] == (1, 2, 3)
    assert header_of(located(VOLUME % 2 == 0), out)[0] == (2500, 5000, 20000)


@collective
def test_an_mrc_keeps_its_axis_order_start_and_skew(pool, folder):
    header = {"mapc": 3, "mapr": 1, "maps": 2, "nxstart": -2, "nystart": 4, "cellb": (90, 100, 90)}
    on_root(lambda: write_mrc(folder / "a.mrc", **header))
    x = dn.open(folder / "a.mrc").copy("x", pool=pool)
    assert x.geometry == dn.Geometry("yxz", (2, 1, 3), (0, 4, -6), "angstrom")
    voxel, found = header_of(x, folder / "b.mrc")
    assert voxel == (1, 2, 3) and {name: found[name].tolist() for name in header} == header
    assert header_of(x.lazy[..., 3:], folder / "b.mrc")[1].nxstart == 1
    with warned("cannot keep the skew"):
        x.transpose().copy("turned")
    with warned("skewed cell"):
        x.export(folder / "a.ome.zarr")


def test_public_files(samples, tmp_path):
    _, header = header_of(dn.open(samples / "EMD-3197.map"), tmp_path / "a.mrc")
    assert header.nxstart == -2 and header.origin.tolist() == (0, 0, 0)
    climate = dn.open(samples / "noy_UKESM1.nc", "noy").geometry
    with h5py.File(samples / "noy_UKESM1.nc") as file:
        assert (climate.offset[2], climate.scale[2]) == (file["lat"][0], file["lat"][1] - file["lat"][0])
    assert climate.names == ("time", "plev", "lat") and climate.scale[1] is None


@collective
def test_stale_attributes_without_a_geometry_are_left_out(pool):
    x = pool.create_dataset("x", data=VOLUME)
    x.attrs.update(voxel_size=[1, 2, 3], origin=[0, 0, 0], axes="ZYX", note="kept")
    assert list(x.lazy[:3].attrs) == list(x.attrs) and list(x.lazy[1].attrs) == ["note", "voxel_size"]
    with warned("leaves out 'axes', 'origin', 'voxel_size'"):
        assert list(x.lazy[::2].copy("y").attrs) == ["note"]


@pytest.mark.parametrize("ending", ["ome.tif", "ome.zarr"])
def test_an_export_that_reorders_the_axes_names_them_anew(disk, folder, ending):
    x = disk.create_dataset("x", (5, 6, 2), geometry=dn.Geometry("yxc"))
    x.attrs["axes"] = "YXC"
    x.export(path := folder / f"a.{ending}")
    assert dn.open(path).shape == (2, 5, 6) and dn.open(path).attrs["axes"] == "CYX"


def test_dates_keep_their_calendar_and_their_spread_is_no_date(disk):
    days = disk.create_dataset("days", data=np.eye(4))
    days.attrs.update(dates := {"units": "days since 2000-01-01", "calendar": "360_day"})
    assert days.lazy.mean(0).attrs == days.max(0, name="last").attrs == dates
    binned = ndimage.downsample(days, factors=2, method="sum")
    assert days.lazy.std(0).lazy[1:].attrs == days.sum(0, name="sum").attrs == binned.attrs == {}


def test_an_axis_that_is_transformed_twice_has_no_frequencies():
    assert np.fft.fftshift(np.fft.fftn(located(), axes=(1, 2, 2))).geometry.scale == (None, 0.25, None)


def write_czyx(kind, path, array):
    if kind == "ome":
        sizes = {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
        tifffile.imwrite(path, array, ome=True, photometric="minisblack", metadata={"axes": "CZYX", **sizes})
    else:
        metadata = {"axes": "ZCYX", "spacing": 2, "unit": "um"}
        tifffile.imwrite(path, array.swapaxes(0, 1), imagej=True, resolution=(4, 2), metadata=metadata)


ENDINGS = ["tif", "ome.tif", "zarr", "ome.zarr", "h5", "nxs"]


@pytest.mark.filterwarnings("ignore:.*cannot keep the attr")
@pytest.mark.parametrize("kind", ["ome", "imagej"])
@pytest.mark.parametrize("first", ENDINGS)
def test_axes_survive_any_two_formats(folder, kind, first):
    array = values((2, 5, 8, 10), "u2")
    on_root(lambda: write_czyx(kind, folder / "in.tif", array))
    dn.open(folder / "in.tif").export(folder / f"a.{first}")
    for second in ENDINGS:
        dn.open(folder / f"a.{first}").export(folder / f"b.{second}")
        back = dn.open(folder / f"b.{second}")
        back = back.transpose([back.geometry.names.index(name) for name in "czyx"])
        assert back.geometry == CZYX
        assert_same(back[...], array)


@collective
def test_other_programs_find_the_axes(folder):
    x = located()
    for ending in ("tif", "ome.tif", "zarr", "nxs"):
        x.export(folder / f"made/here/a.{ending}")
    folder = folder / "made/here"
    with tifffile.TiffFile(folder / "a.tif") as tif:
        keys = tif.imagej_metadata
        assert (tif.series[0].axes, keys["spacing"], keys["unit"], keys["zorigin"]) == (
            "ZYX",
            2,
            "micron",
            -5,
        )
        assert tif.pages[0].get_resolution(1) == (4, 2)
    with tifffile.TiffFile(folder / "a.ome.tif") as tif:
        pixels = tifffile.xml2dict(tif.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (tif.series[0].kind, tif.series[0].axes, pixels["PhysicalSizeX"]) == ("ome", "ZYX", 0.25)
        assert pixels["Plane"][2]["PositionZ"] == 14
    assert zarr.open_array(folder / "a.zarr").metadata.dimension_names == ("z", "y", "x")
    with h5py.File(folder / "a.nxs") as file:
        assert list(file["entry/data"].attrs["axes"]) == ["z", "y", "x"] and file["entry/data/z"][1] == 12


@pytest.mark.parametrize("ending", ["tif", "ome.tif", "nxs"])
def test_the_formats_own_fields_give_the_same_geometry_as_ours(tmp_path, ending):
    located().export(path := tmp_path / f"a.{ending}")
    if ending == "nxs":
        with h5py.File(path, "r+") as file:
            del file["entry/data/data"].attrs["dosna_like_geometry"]
    else:
        path.write_bytes(path.read_bytes().replace(b"dosna_like=", b"other_name="))
    assert_near(dn.open(path).geometry, ZYX)


def test_geometries_that_others_wrote(tmp_path):
    tifffile.imwrite(tmp_path / "0.tif", VOLUME[0], resolution=(100, 50), resolutionunit="CENTIMETER")
    tifffile.imwrite(tmp_path / "1.tif", VOLUME[1], resolution=(100, 50), resolutionunit="CENTIMETER")
    assert dn.open(tmp_path / "?.tif").geometry == dn.Geometry(
        (None, "y", "x"), (None, 0.02, 0.01), (None, 0, 0), (None, "centimeter", "centimeter")
    )
    tifffile.imwrite(tmp_path / "plain.tif", VOLUME)
    assert dn.open(tmp_path / "plain.tif").geometry is None
    zarr.create_array(tmp_path / "a.zarr", data=VOLUME, dimension_names=["angle", None, "x"])
    assert dn.open(tmp_path / "a.zarr").geometry == dn.Geometry(["angle", None, "x"])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        data, file["edges"], file["uneven"] = (
            file.create_dataset("d", data=VOLUME),
            np.arange(6) * 0.5,
            np.arange(8) ** 2,
        )
        for axis, name in enumerate(["edges", "uneven"]):
            file[name].make_scale()
            data.dims[axis].attach_scale(file[name])
    assert dn.open(tmp_path / "a.h5", "d").geometry == dn.Geometry(
        ["edges", "uneven", None],
        [0.5, None, None],
        [0, None, None],
        coordinates=[None, np.arange(8) ** 2, None],
    )


def test_unreadable_metadata_gives_none_and_a_warning(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, imagej=True, metadata={"axes": "ZYX", "spacing": "wide"})
    zarr.create_array(tmp_path / "a.zarr", data=VOLUME, attributes={"dosna_like_geometry": "{"})
    write_mrc(tmp_path / "a.mrc", cella=(np.nan, 1, 1))
    for name in ("a.tif", "a.zarr", "a.mrc"):
        x = dn.open(tmp_path / name)
        with warned("axes and spacing .* cannot be read"):
            assert x.geometry is None
        assert (x[...] == VOLUME).all()


@collective
@pytest.mark.parametrize("ending", ["tif", "ome.tif"])
def test_colour_stays_one_page(folder, ending):
    rgb = values((40, 50, 3), "u1")
    on_root(lambda: tifffile.imwrite(folder / "rgb.tif", rgb, photometric="rgb"))
    dn.open(folder / "rgb.tif").export(folder / f"b.{ending}")
    with tifffile.TiffFile(folder / f"b.{ending}") as tif:
        assert [page.photometric for page in tif.pages] == [tifffile.PHOTOMETRIC.RGB]
        assert_same(tif.asarray(), rgb)


@collective
@pytest.mark.parametrize("ending", [*ENDINGS, "mrc", "npy"])
def test_masks_in_every_format(folder, ending):
    (located().expr % 2 == 0).export(folder / f"a.{ending}")
    assert np.array_equal(dn.open(folder / f"a.{ending}")[...], VOLUME % 2 == 0)


@collective
@pytest.mark.parametrize("method", ["mean", "mode", "first"])
def test_a_cropped_and_filtered_ome_tiff_as_a_pyramid(folder, method):
    on_root(lambda: write_czyx("ome", folder / "in.tif", values((2, 13, 40, 45), "u2")))
    crop = dn.asdataset(dn.open(folder / "in.tif").lazy[:, 2:, 4:, ::2], chunks=(1, 4, 8, 8))
    level, path = ndimage.median_filter(crop, size=(1, 1, 3, 3)), folder / "a.ome.zarr"
    level.export(path, method=method)
    pytest.importorskip("ome_zarr_models.v05.image").Image.from_zarr(zarr.open_group(path, mode="r"))
    images = pytest.importorskip("ngff_zarr").from_ngff_zarr(str(path)).images
    assert len(images) == 4 and dn.open(path).shape == level.shape
    for number, image in enumerate(images):
        steps = 2**number * np.array([2, 0.5, 0.5])
        starts = np.array([4, 2, 0]) + (method != "first") * (steps - [2, 0.5, 0.5]) / 2
        assert [image.scale[a] for a in "zyx"] == list(steps) and [
            image.translation[a] for a in "zyx"
        ] == list(starts)
        assert_same(np.asarray(image.data), level[...])
        assert dn.open(path, str(number)).geometry == level.geometry == dn.open(path / str(number)).geometry
        level = ndimage.downsample(
            dn.asdataset(level[...], geometry=level.geometry), factors=(1, 2, 2, 2), method=method
        )


def test_a_pyramid_reads_its_input_once(tmp_path):
    reads = np.zeros((20, 33), int)

    def counted(block, region):
        reads[region] += 1
        return block

    dn.asdataset(reads * 1.0, chunks=4).map(counted, with_region=True, dtype="f4").export(
        tmp_path / "a.ome.zarr", levels=3
    )
    listed = json.loads((tmp_path / "a.ome.zarr/zarr.json").read_text())["attributes"]["ome"]["multiscales"][
        0
    ]
    assert (reads == 1).all() and [each["path"] for each in listed["datasets"]] == ["0", "1", "2"]


@collective
def test_slices(folder):
    x, path = located(), folder / "rec/slice.tif"
    on_root((folder / "rec").mkdir)
    x.export(path, slices=True)
    with pytest.raises(dn.AlreadyExistsError):
        x.export(path, slices=True)
    x.lazy[:2].export(path, slices=True, overwrite=True)
    assert sorted(each.name for each in path.parent.iterdir()) == ["slice_0000.tif", "slice_0001.tif"]
    assert_same(dn.open(path.parent)[...], VOLUME[:2])
    assert dn.open(path.parent).geometry.scale == (None, 0.5, 0.25)
    on_root((folder / "rec/notes.txt").touch)
    with pytest.raises(IsADirectoryError, match="other data than these slices"):
        x.export(path, slices=True, overwrite=True)


def test_mistakes_in_exports_are_named(tmp_path):
    for dataset, name, options, words in [
        (located(), "a.zarr", {"levels": 2}, r"ends in \.ome\.zarr"),
        (located(), "a.ome.zarr", {"method": "median"}, "method must be one of"),
        (located(), "a/a.npy", {"slices": True}, r"plain \.tif"),
        (dn.asdataset(VOLUME[0, 0]), "a.ome.zarr", {}, "two or three axes of space"),
        (dn.asdataset(np.ones((2,) * 6)), "a.ome.tif", {}, "OME-TIFF holds"),
    ]:
        with pytest.raises(ValueError, match=words):
            dataset.export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
    with warned("flipped axis"):
        located().lazy[::-1].export(tmp_path / "a.ome.zarr")
