"""The axes of OME-Zarr, OME-TIFF, ImageJ and NeXus files, as their specifications give them."""

import json
import pickle
import typing

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values
from tests.support import warned

pytestmark = pytest.mark.filterwarnings("error::dosna_like.DataWarning")
IMAGE = values((2, 8, 10), "u2")
CHANNELS = ("DAPI", 'a<b> &amp; "µ"')
YX = [{"name": name, "type": "space", "unit": "decimeter"} for name in "yx"]


def write_pyramid(path, axes, array=IMAGE, version="0.5", **attrs):
    steps = [{"type": "scale", "scale": [2.0] * array.ndim}]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    group = zarr.create_group(path, attributes={"ome": {"version": version, "multiscales": [image], **attrs}})
    group.create_array("0", data=array, chunks=(1, *[4] * (array.ndim - 1)))


def ome_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["ome"]


@pytest.mark.parametrize(
    ("name", "kind", "letter"),
    [
        ("C", "channel", "C"),
        ("ch", "channel", "C"),
        ("frame", "time", "T"),
        ("z", "phase", "Z"),
        ("q", None, "Z"),
    ],
)
def test_an_axis_keeps_its_type(tmp_path, disk, name, kind, letter):
    write_pyramid(tmp_path / "a.zarr", [{"name": name} | ({"type": kind} if kind else {}), *YX])
    x = dn.open(tmp_path / "a.zarr").copy("x", pool=disk) + 0
    x.export(path := tmp_path / "b.ome.zarr", levels=2)
    assert ome_of(path)["multiscales"][0]["axes"] == [{"name": name, "type": kind or "other"}, *YX]
    assert dn.open(path, "1").shape == (2, 4, 5)
    x.export(tmp_path / "b.ome.tif")
    with tifffile.TiffFile(tmp_path / "b.ome.tif") as tif:
        assert tif.series[0].axes == f"{letter}YX" and 'PhysicalSizeXUnit="dm"' in tif.ome_metadata
    assert dn.open(tmp_path / "b.ome.tif").geometry == x.geometry


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6", "zipped"])
def test_ngff_zarr_finds_in_an_export_what_it_wrote(tmp_path, version):
    ngff_zarr = pytest.importorskip("ngff_zarr")
    place = dict(scale={"y": 0.5, "x": 0.25}, translation={"y": 20, "x": -30})
    image = ngff_zarr.to_ngff_image(IMAGE, "cyx", **place, axes_units={"y": "decimeter", "x": "parsec"})
    given, window = ngff_zarr.to_multiscales(image, []), ngff_zarr.OmeroWindow(0, 9, 0, 9)
    given.metadata.omero = ngff_zarr.Omero([ngff_zarr.OmeroChannel("FF0000", window, x) for x in CHANNELS])
    path = tmp_path / ("a.ozx" if version == "zipped" else "a.zarr")
    ngff_zarr.to_ngff_zarr(str(path), given, version=version.replace("zipped", "0.5"))
    x, units = dn.open(path), (None, "decimeter", "parsec")
    assert x.geometry == dn.Geometry(
        "cyx", (None, 0.5, 0.25), (None, 20, -30), units, None, (CHANNELS, None, None)
    )
    x.lazy[::-1].export(tmp_path / "b.ome.zarr")
    back = ngff_zarr.from_ngff_zarr(str(tmp_path / "b.ome.zarr"))
    found, channels = back.images[0], back.metadata.omero.channels
    assert_same(np.asarray(found.data), IMAGE[::-1])
    assert (found.scale["x"], found.translation["y"], found.axes_units["y"]) == (0.25, 20, "decimeter")
    assert [(each.label, each.window.end) for each in channels] == [
        (CHANNELS[n], IMAGE[n].max()) for n in (1, 0)
    ]
    pytest.importorskip("ome_zarr_models.v05.image").Image.from_zarr(
        zarr.open_group(tmp_path / "b.ome.zarr", mode="r")
    )


def test_every_unit_of_ome_zarr_is_known():
    from dosna_like.formats.units import factor, unit_of

    names = pytest.importorskip("ngff_zarr.v04.zarr_metadata")
    for listed, is_time in ((names.SpaceUnits, False), (names.TimeUnits, True)):
        for name in (typing.get_args(each)[0] for each in typing.get_args(listed)):
            assert unit_of(name)[::3] == unit_of(unit_of(name).symbol)[::3] == (name, is_time)
    assert (factor("Mm", "km"), factor("dam", "dm"), factor("ms", "mm")) == (1000, 100, None)


@pytest.mark.parametrize(("version", "axes"), [("0.1", {}), ("0.2", {}), ("0.3", {"axes": list("tczyx")})])
def test_early_versions_have_names_but_no_spacing_and_keep_their_zeros(tmp_path, version, axes):
    image = {"version": version, "datasets": [{"path": "0"}, {"path": "1"}], **axes}
    group = zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": [image]})
    for level in "01":
        named = {"_ARRAY_DIMENSIONS": axes["axes"]} if axes else {}
        group.create_array(level, shape=(1, 2, 1, 4, 4), dtype="u1", fill_value=0, attributes=named)
    for key in (None, "1"):
        assert dn.open(tmp_path, key).geometry == dn.Geometry("tczyx")
        assert_same(dn.open(tmp_path, key)[0, 0, 0, 0], np.zeros(4, "u1"))


def test_an_image_in_the_layout_of_bioformats2raw_with_labels(tmp_path):
    zarr.create_group(tmp_path, attributes={"ome": {"bioformats2raw.layout": 3}})
    write_pyramid(tmp_path / "0", YX, IMAGE[0])
    zarr.create_group(tmp_path / "0/labels")
    write_pyramid(tmp_path / "0/labels/cells", YX, IMAGE[1])
    assert_same(dn.open(tmp_path)[...], IMAGE[0])
    assert_same(dn.open(tmp_path, "0/labels")[...], IMAGE[1])
    write_pyramid(tmp_path / "1", YX, IMAGE[1])
    with pytest.raises(ValueError, match=r"give one as the key: '0', '1'$"):
        dn.open(tmp_path)


def test_what_ome_zarr_has_no_place_for_is_named(tmp_path):
    geometry = dn.Geometry(
        "zyx", (None, 1, 1), units=(None, "degree", "mm"), coordinates=([0, 5], None, None)
    )
    with warned("no place in OME-Zarr for the coordinates or units of 'z', 'y'"):
        dn.asdataset(IMAGE, geometry=geometry).export(tmp_path / "a.ome.zarr")


def test_the_channels_and_planes_of_ome_tiff(tmp_path):
    array, (t, _, z) = values((3, 2, 4, 5, 6), "u1"), np.indices((3, 2, 4)).reshape(3, -1)
    planes = {"DeltaT": np.array([0, 1, 5.0])[t].tolist(), "PositionZ": (9.0 - 2 * z).tolist()}
    planes |= {"PositionZUnit": ["mm"] * len(z)}
    sizes = {"PhysicalSizeZ": 2000, "PhysicalSizeX": 3, "PhysicalSizeXUnit": "dam"}
    metadata = {"axes": "TCZYX", "Channel": {"Name": ["DAPI", "GFP"]}, "Plane": planes, **sizes}
    tifffile.imwrite(tmp_path / "a.ome.tif", array, photometric="minisblack", metadata=metadata)
    x, units = dn.open(tmp_path / "a.ome.tif"), ("second", None, "micrometer", None, "decameter")
    listed = [0, 1, 5], ["DAPI", "GFP"], None, None, None
    assert x.geometry == dn.Geometry(
        "tczyx", (None, None, -2000, None, 3), (None, None, 9000, None, 0), units, None, listed
    )
    x.lazy[:, ::-1, ::-1].export(path := tmp_path / "b.ome.tif")
    pixels = tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]["Image"]["Pixels"]
    assert [channel["Name"] for channel in pixels["Channel"]] == ["GFP", "DAPI"]
    assert (pixels["Plane"][-1]["DeltaT"], pixels["Plane"][-1]["PositionZ"]) == (5, 9000)


AWKWARD = [
    dn.Geometry("zyx", (2, 0.3, 0.7), (1, None, -3), "µm"),
    dn.Geometry("zyx", (2, None, 1e-12), None, ("degree", None, "m")),
    dn.Geometry(["angle", None, "2θ"], (2, 1e6 / 3, 1), None, None),
    dn.Geometry(["C", "Y", "X"], types=["channel", None, None], coordinates=[CHANNELS, None, None]),
    dn.Geometry("tyx", units=("ms", None, None), coordinates=[[1, 7], None, None]),
    dn.Geometry("xzy", (1, 2, 3), (0, 5, 0), "nm"),
]


@pytest.mark.parametrize("ending", ["tif", "ome.tif", "nxs", "h5", "nc", "zarr"])
def test_our_json_adds_what_a_format_has_no_place_for(tmp_path, ending):
    for geometry in AWKWARD[: -1 if ending == "ome.tif" else None]:
        for dtype in ("u2", "f8"):
            x = dn.asdataset(IMAGE.astype(dtype), geometry=geometry)
            x.export(path := tmp_path / f"a.{ending}", "v", overwrite=True)
            assert dn.open(path).geometry == geometry


@pytest.mark.parametrize(
    ("ending", "old", "new"),
    [
        ("tif", b"spacing=2.0", b"spacing=7.0"),
        ("ome.tif", b'PhysicalSizeZ="2.0"', b'PhysicalSizeZ="7.0"'),
        ("nxs", "entry/data/z", None),
        ("h5", "z", None),
        ("nc", "z", None),
    ],
)
def test_a_spacing_that_the_user_has_corrected(tmp_path, ending, old, new):
    geometry = dn.Geometry("zyx", (2, 1, 1), 0, "micrometer")
    dn.asdataset(IMAGE, geometry=geometry).export(path := tmp_path / f"a.{ending}")
    if new:
        path.write_bytes(path.read_bytes().replace(old, new))
    else:
        with h5py.File(path, "r+") as file:
            file[old][:] = 0, 7
    assert dn.open(path).geometry == dn.Geometry("zyx", (7, 1, 1), 0, "micrometer")


def test_an_export_that_gets_another_geometry_in_a_pool(disk, folder):
    dn.asdataset(IMAGE, geometry=dn.Geometry("zyx", 2, 0)).export(path := folder / "store/pool/x.h5")
    disk["x"].geometry = dn.Geometry("cyx", 3)
    assert dn.open(path).geometry == disk["x"].geometry == dn.Geometry("cyx", 3)
    assert_same(disk["x"][...], IMAGE)


def nxdata(file, **attrs):
    group = file.create_group("entry/data")
    group.attrs.update(attrs, NX_class="NXdata")
    file["entry"].attrs["NX_class"] = "NXentry"
    group["y"], group["x"] = np.arange(8) * 2.0, np.arange(11.0)
    return group


@pytest.mark.parametrize("link", ["soft", "external", "soft to external"])
def test_a_signal_and_its_axes_behind_links(tmp_path, link):
    with h5py.File(tmp_path / "frames.h5", "w") as far, h5py.File(path := tmp_path / "a.nxs", "w") as file:
        far["frames"], far["angles"], file["near"] = IMAGE, [10, 15], IMAGE
        file["far"], group = (
            h5py.ExternalLink("frames.h5", "/"),
            nxdata(file, signal="s", axes=["angle", "y", "x"]),
        )
        links = {"soft": h5py.SoftLink("/near"), "external": h5py.ExternalLink("frames.h5", "frames")}
        group["s"] = links.get(link, h5py.SoftLink("/far/frames"))
        group["angle"], file["shortcut"] = h5py.SoftLink("/far/angles"), h5py.SoftLink("/entry/data/s")
    expected = dn.Geometry(["angle", "y", "x"], (5, 2, 1), (10, 0, 0.5))
    assert (
        dn.open(path).geometry
        == pickle.loads(pickle.dumps(dn.open(path, "entry/data/s"))).geometry
        == expected
    )
    if link == "soft":
        (tmp_path / "frames.h5").unlink()
        assert dn.open(path).geometry.scale == (None, 2, 1)


def test_the_default_entry_in_another_file(tmp_path):
    dn.asdataset(IMAGE, geometry=dn.Geometry("zyx", 2, 0)).export(tmp_path / "scan.nxs")
    with h5py.File(tmp_path / "master.nxs", "w") as file:
        file["first"], file["title"], file.attrs["default"] = (
            h5py.ExternalLink("scan.nxs", "entry"),
            "",
            "first",
        )
    assert dn.open(tmp_path / "master.nxs").geometry.scale == (2, 2, 2)


@pytest.mark.parametrize("prefix", ["s_", ""])
@pytest.mark.parametrize(
    ("offset", "factor", "dtype"),
    [
        (-400, 0.1, "f8"),
        (np.float32([-400]), np.float32(0.5), "f4"),
        (IMAGE[0], np.array([[2.0], [3.0]]), "f8"),
        (IMAGE, np.array([2.0, 3.0]), "f8"),
        (0, 1.0, "u2"),
    ],
)
def test_a_signal_is_scaled(tmp_path, disk, prefix, offset, factor, dtype):
    with h5py.File(tmp_path / "frames.h5", "w") as far, h5py.File(path := tmp_path / "a.nxs", "w") as file:
        far.create_dataset("frames", data=IMAGE, chunks=(1, 4, 4), compression="gzip").attrs["units"] = "eV"
        group = nxdata(file, signal="s", auxiliary_signals=["more"], axes=[".", "y", "x"])
        group["s"], group["more"] = h5py.ExternalLink("frames.h5", "frames"), IMAGE
        group[f"{prefix}offset"], group[f"{prefix}scaling_factor"] = offset, factor
    expected = ((IMAGE.astype("f8") + offset) * np.reshape(factor, (-1, 1, 1))).astype(dtype)
    x = dn.open(path)
    for each in x, pickle.loads(pickle.dumps(x)), x.copy("x", pool=disk), dn.open([path]):
        assert_same(each[...], expected)
        assert_same(each[1, 2:7, [9, 0]], expected[1, 2:7, [9, 0]])
        assert each.attrs["units"] == "eV" and each.geometry.scale == (None, 2, 1)
    assert_same((x - dn.open(path, decode=False))[...], expected - IMAGE)
    assert_same(dn.open(path, "entry/data/more")[...], IMAGE)


def test_fields_that_only_look_like_a_scaling(tmp_path):
    dn.asdataset(IMAGE, geometry=dn.Geometry(["offset", "y", "x"], 2, 5)).export(path := tmp_path / "a.nxs")
    assert_same(dn.open(path)[...], IMAGE)
    with h5py.File(path, "r+") as file:
        file["entry/data/data_scaling_factor"] = [1, 2, 3]
    with pytest.raises(ValueError, match=r"holds \(3,\) int64, which cannot correct .* decode=False"):
        dn.open(path)
    assert_same(dn.open(path, decode=False)[...], IMAGE)


def test_what_nxdata_says_of_axes(tmp_path):
    with h5py.File(path := tmp_path / "a.nxs", "w") as file:
        group = nxdata(file, signal="s", auxiliary_signals=["more"], axes=["channel", "y", "x"])
        group["s"] = group["more"] = group["s_errors"] = group["other"] = IMAGE
        group["channel"], group["y_offset"], group["y_scaling_factor"] = ["low", "high"], 1, 0.5
        group["x"][:] = np.arange(11) ** 2
    centres = (np.arange(10) ** 2 + np.arange(1, 11) ** 2) / 2
    listed = ["low", "high"], None, centres
    expected = dn.Geometry(["channel", "y", "x"], (None, 1, None), (None, 0.5, None), coordinates=listed)
    assert [dn.open(path, f"entry/data/{key}").geometry for key in ("s", "more", "s_errors", "other")] == [
        *[expected] * 3,
        None,
    ]
    dn.open(path).export(tmp_path / "b.nxs")
    nexus = pytest.importorskip("nexusformat.nexus")
    axes = nexus.nxload(tmp_path / "b.nxs").plottable_data.nxaxes
    assert [axis.nxname for axis in axes] == list(expected.names) and axes[2].nxvalue.tolist() == list(
        centres
    )


@pytest.mark.parametrize(
    ("of_group", "of_fields", "names"),
    [
        ({"signal": "s", "axes": "y", "y_indices": 1}, {}, (None, "y", None)),
        ({}, {"s": {"signal": 1, "axes": ".:y:x"}}, (None, "y", "x")),
        (
            {},
            {"s": {"signal": 1}, "x": {"axis": 1}, "y": {"axis": 2, "primary": 1}, "z": {"axis": 2}},
            (None, "y", "x"),
        ),
        ({}, {"s": {"signal": "1"}, "x": {"axis": "3"}, "y": {"axis": "2"}}, (None, "y", "x")),
    ],
)
def test_older_ways_to_name_axes(tmp_path, of_group, of_fields, names):
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        group = nxdata(file, **of_group)
        group["s"], group["z"] = IMAGE, np.arange(8)
        for name, attrs in of_fields.items():
            group[name].attrs.update(attrs)
    assert dn.open(tmp_path / "a.nxs").geometry.names == names
