"""netCDF files and xarray's Zarr, which netCDF4 and xarray write and read for comparison."""

import functools
import pickle
import random
import warnings

import h5py
import hdf5plugin  # noqa: F401 (or else h5py would find netCDF4's plugins, which are for another HDF5)
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, values
from tests.support import warned

netCDF4, xarray = pytest.importorskip("netCDF4"), pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("error::dosna_like.DataWarning", "ignore:Consolidated metadata")
FORMATS = ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
PACKED = {"dtype": "i2", "scale_factor": 0.1, "add_offset": 270.0, "_FillValue": -999}


def load(path, **options):
    options |= {"engine": "zarr", "consolidated": False} if path.suffix == ".zarr" else {"engine": "netcdf4"}
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        return xarray.load_dataset(path, **options)


def save(dataset, path, form, **options):
    if isinstance(form, int):
        dataset.to_zarr(path := path.with_suffix(".zarr"), zarr_format=form, **options)
    else:
        dataset.to_netcdf(path, format=form, engine="netcdf4", **options)
    return path


def weather(start=0):
    """Months of unequal length in a calendar of its own, uneven levels, and one missing value."""
    kelvin = 271.3 + 0.1 * np.arange(3 * 4 * 5).reshape(3, 4, 5)
    kelvin[1, 2, 3] = np.nan
    months = {"units": "days since 2000-01-01", "calendar": "noleap"}
    coords = {
        "time": ("time", start + np.array([15.5, 45, 74.5]), months),
        "level": ("level", [1000, 850, 500, 200], {"units": "hPa"}),
        "lon": ("lon", np.arange(5) * 0.25 - 10, {"units": "degrees_east"}),
        "height": 2.0,
    }
    return xarray.Dataset({"temp": (("time", "level", "lon"), kelvin, {"units": "K"})}, coords)


def random_packing(seeded, dtype):
    number = seeded.choice([np.float32, np.float64])
    offered = {
        "scale_factor": number(seeded.choice([0.1, -3])),
        "add_offset": seeded.choice([number, np.float64])(271.3),
        "_FillValue": dtype.type(seeded.choice([7, {"i": -1, "u": 0, "f": np.nan}[dtype.kind]])),
        "missing_value": np.array(seeded.choice([[3], [3, 4]]), dtype),
        "_Unsigned": {"i": "true", "u": "false"}.get(dtype.kind),
    }
    return {name: value for name, value in offered.items() if value is not None and seeded.random() < 0.45}


@pytest.mark.parametrize("form", FORMATS)
def test_packed_and_missing_values_are_those_of_xarray(tmp_path, form):
    seeded, path = random.Random(form), tmp_path / "a.nc"
    types = ["i1", "i2", "i4", "f4", "f8"] + ["u1", "u2", "u4", "i8"] * (form in (FORMATS[0], FORMATS[-1]))
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("t", None), file.createDimension("x", 5)
        for number in range(24):
            attrs = random_packing(seeded, dtype := np.dtype(seeded.choice(types)))
            axes, fill = seeded.choice([("t", "x"), ("t",), ("x",), ()]), attrs.pop("_FillValue", None)
            variable = file.createVariable(f"v{number}", dtype, axes, fill_value=fill, zlib=number % 2)
            variable.setncatts(attrs | {"units": "µm", "flags": np.array([1, 2], "i2")})
            variable.set_auto_maskandscale(False)
            shape = [{"t": 3, "x": 5}[axis] for axis in axes]
            variable[...] = np.reshape(seeded.choices(range(-1, 9), k=int(np.prod(shape))), shape).astype(
                dtype
            )
    for decode in (True, False):
        for name, expected in load(path, mask_and_scale=decode).items():
            found = dn.open(path, name, decode=decode)
            assert_same(found[...], expected.values)
            np.testing.assert_equal(dict(found.attrs), expected.attrs)


@pytest.mark.parametrize("form", [*FORMATS[::2], 2, 3])
def test_a_variable_that_xarray_packed(tmp_path, disk, form):
    path = save(weather(), tmp_path / "a.nc", form, encoding={"temp": PACKED})
    expected, x = load(path, decode_times=False).temp, dn.open(path)
    for each in (x, pickle.loads(pickle.dumps(x)), x.copy("x", pool=disk)):
        assert_same(each[...], expected.values)
        assert dict(each.attrs) == {"units": "K", "coordinates": "height"}
        assert each.geometry == dn.Geometry(
            expected.dims,
            scale=[29.5, None, 0.25],
            offset=[15.5, None, -10],
            units=["days since 2000-01-01", "hPa", "degrees_east"],
            coordinates=[None, expected.level.values, None],
            calendars=["noleap", None, None],
        )
    assert ndimage.maximum_filter(x.lazy[0], 1)[0, 0] == pytest.approx(271.3) and np.isnan(x.max())
    stored = dn.open(path, "temp", decode=False)
    assert (stored[0, 0, 0], stored.attrs["_FillValue"], stored.attrs["scale_factor"]) == (13, -999, 0.1)


@pytest.mark.parametrize("form", ["NETCDF4", 2, 3])
def test_masks_texts_and_the_fill_values_of_floats(tmp_path, form):
    data = {"mask": ("c", [True, False]), "real": ("c", np.array([np.nan, 1], "f4")), "count": ("c", [0, 1])}
    given = xarray.Dataset(data, {"c": np.array(["né", "b"], object)})
    path = save(given, tmp_path / "a.nc", form, encoding={"real": {"_FillValue": -9.0}})
    for name in data:
        x = dn.open(path, name)
        assert_same(x[...], given[name].values)
        assert not x.attrs and x.geometry.coordinates == (("né", "b"),)


def test_valid_limits_are_unpacked_with_the_values(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        variable = file.createVariable("v", "i2", file.createDimension("x", 3))
        variable[:] = 1, 5, 9
        variable.setncatts({"scale_factor": -100.0, "valid_min": np.int16(2)})
    dn.open(tmp_path / "a.nc").export(tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as old, netCDF4.Dataset(tmp_path / "b.nc") as new:
        assert old["v"][:].tolist() == new["data"][:].tolist() == [None, -500, -900]


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC", 3])
def test_packed_coordinates(tmp_path, form):
    path = save(weather(), tmp_path / "a.nc", form, encoding={"lon": {"dtype": "i2", "scale_factor": 0.25}})
    assert (dn.open(path).geometry.scale[2], dn.open(path).geometry.offset[2]) == (0.25, -10)


def test_plain_hdf5_is_not_decoded(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("density", data=[1, 2]).attrs["scale_factor"] = 0.5
    assert dn.open(tmp_path / "a.h5")[:].tolist() == [1, 2]


@pytest.mark.parametrize("options", [{}, {"fill_value": False}, {"fill_value": 7}, {"zlib": True}], ids=str)
def test_a_variable_is_as_long_as_its_dimension(tmp_path, options):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("x", 3)
        file.createGroup("inner").createVariable("long", "i1", "t")[:5] = 1
        file.createVariable("t", "f8", "t")[:2] = 0, 1
        for dtype in (types := ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]):
            file.createVariable(dtype, dtype, ("t", "x"), **options)[0] = 2
        file.createVariable("unwritten", "f4", ("x", "t"), **options)
    for name in (*types, "t", "unwritten"):
        found, expected = dn.open(path, name), load(path)[name].values
        assert 5 in found.shape
        assert_same(found[...], expected)
        assert_same(found[1:, ...], expected[1:])
    before = dn.open(path, "f4")
    with netCDF4.Dataset(path, "a") as file:
        file["inner/long"][6] = 1
    before.refresh()
    assert_same(before[...], load(path).f4.values)


def test_two_unlimited_dimensions_and_text(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("u", None)
        file.createVariable("small", "i2", ("t", "u"), fill_value=-1)[0, 0] = 5
        file.createVariable("large", "i2", ("u", "t"))[2, 1] = 5
        file.createVariable("text", str, "t")[0] = "a"
    assert dn.open(path, "small", decode=False)[...].tolist() == [[5, -1, -1], [-1, -1, -1]]
    assert dn.open(path, "text")[...].tolist() == [b"a", b""]


def test_variables_that_are_named_like_dimensions(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        for name, length in {"x": 3, "y": 2, "n": 4}.items():
            file.createDimension(name, length)
        file.createVariable("x", "f4", "n")[:] = 7
        file.createVariable("y", "f4", ("y", "x"))[:] = 8
    assert dn.open(path, "x")[:].tolist() == [7] * 4 and dn.open(path, "y").geometry.names == ("y", "x")
    assert not dn.open(path, "y").attrs
    with pytest.raises(dn.DatasetNotFoundError, match="'n' is a dimension"):
        dn.open(path, "n")
    with pytest.raises(ValueError, match=r"give one as the key: 'y', 'x'$"):
        dn.open(path)


@pytest.fixture(scope="module")
def classic(tmp_path_factory):
    """A short row, one that is longer than a read in vain, and the only variable with records, unpadded."""
    found = []
    for form, shapes in zip(FORMATS[2:], [[(3, 5), (3, 2001)], [(3, 5)], [(3, 5), (3, 2001)]], strict=True):
        arrays = {f"v{shape[1]}": values((6, *shape), "i2" if shape[1] == 5 else "f8") for shape in shapes}
        with netCDF4.Dataset(path := tmp_path_factory.mktemp("classic") / "a.nc", "w", format=form) as file:
            file.createDimension("t", None), file.createDimension("y", 3)
            for name, array in arrays.items():
                axes = "t", "y", file.createDimension(f"of {name}", array.shape[2]).name
                file.createVariable(name, array.dtype, axes)[:] = array
        found += [(dn.open(path, name), array) for name, array in arrays.items()]
    return found


@given(data=st.data())
def test_any_index_into_classic_records(classic, data):
    for dataset, array in classic:
        index = data.draw(_examples.indices(array.shape))
        assert_same(*(outcome(functools.partial(x.__getitem__, index)) for x in (dataset, array)))


def test_a_classic_file_that_grows_streams_or_is_truncated(tmp_path):
    path = save(weather(), tmp_path / "a.nc", FORMATS[2], unlimited_dims=["time"])
    x, raw = dn.open(path), path.read_bytes()
    with netCDF4.Dataset(path, "a") as file:
        file["temp"][3] = 5
    x.refresh()
    assert x[3, 0, 0] == 5
    path.write_bytes(raw[:4] + b"\xff" * 4 + raw[8:])
    assert_same(dn.open(path)[...], weather().temp.values)
    for kept in (30, len(raw) - 100):
        path.write_bytes(raw[:kept])
        with pytest.raises(dn.CorruptDataError, match=r"a\.nc is truncated"):
            dn.open(path)


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC", 3])
def test_each_file_of_a_join_has_its_own_packing_and_times(tmp_path, form):
    parts = [weather().isel(time=[0]), weather(100)]
    packings = [{"temp": PACKED}, {"temp": PACKED | {"add_offset": 100.0}}]
    paths = [save(parts[n], tmp_path / f"{n}.nc", form, encoding=packings[n]) for n in (0, 1)]
    x = dn.open(paths, "temp")
    np.testing.assert_allclose(x[...], np.concatenate([part.temp for part in parts]))
    assert x.geometry.coordinates[0] == (15.5, 115.5, 145, 174.5)


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("times", [(0, 1, 2), (0, 1, 5)])
def test_a_record_that_is_out_of_sight_has_no_coordinate(tmp_path, form, times):
    path = save(weather().assign_coords(time=list(times)), tmp_path / "a.nc", form, unlimited_dims=["time"])
    before = (x := dn.open(path)).geometry
    with netCDF4.Dataset(path, "a") as file:
        file["time"][3] = times[2] + 1
    assert x.geometry == before and len(x) == 3


def test_a_file_that_is_packed_anew_while_it_is_open(tmp_path):
    x = dn.open(path := save(weather(), tmp_path / "a.nc", "NETCDF4", encoding={"temp": PACKED}))
    with netCDF4.Dataset(path, "a") as file:
        file["temp"].add_offset = 0.0
    assert x[0, 0, 0] == pytest.approx(1.3)


def test_asdataset_of_a_netcdf4_variable(tmp_path):
    given = weather().assign(count=("level", [1, 2, np.nan, 4]))
    encoding = {"temp": PACKED, "count": {"dtype": "i2", "_FillValue": -1}}
    with netCDF4.Dataset(path := save(given, tmp_path / "a.nc", "NETCDF4", encoding=encoding)) as file:
        assert_same(dn.asdataset(file["temp"])[...], load(path).temp.values)
        assert dn.asdataset(file["count"])[:2].tolist() == [1, 2]
        with pytest.raises(TypeError, match="masked cells"):
            dn.asdataset(file["count"])[...]


def test_blocks_that_the_stated_type_cannot_hold():
    class Packed:
        shape, dtype = (3,), np.dtype("i2")

        def __getitem__(self, region):
            return np.array([271, 272, 271.3])[region]

    assert dn.asdataset(Packed())[:2].tolist() == [271, 272]
    with pytest.raises(TypeError, match="float64 values that its dtype, int16, cannot hold"):
        dn.asdataset(Packed())[...]


@pytest.mark.parametrize("form", ["NETCDF4", 3])
@pytest.mark.parametrize("name", ["b.nc", "b.h5", "b.zarr"])
@pytest.mark.parametrize(("decode", "packing"), [(True, PACKED), (False, PACKED), (False, {})], ids=str)
def test_xarray_finds_in_an_export_what_it_wrote(tmp_path, form, name, decode, packing):
    path = save(weather().drop_vars("height"), tmp_path / "a.nc", form, encoding={"temp": packing})
    x = dn.open(path, decode=decode)
    x.export(tmp_path / name, "temp")
    found, expected = load(tmp_path / name).temp, load(path).temp
    xarray.testing.assert_equal(found, expected)
    assert (found.units, found.level.units) == ("K", "hPa")
    back = dn.open(tmp_path / name, decode=decode)
    assert back.geometry == x.geometry
    assert_same(back[...], x[...])


@pytest.mark.parametrize("name", ["b.nc", "b.h5", "b.zarr"])
def test_attributes_that_an_earlier_copy_took_from_netcdf(tmp_path, disk, name):
    x = disk.create_dataset("x", data=np.array([1, 9], "f4"), geometry=dn.Geometry("x"))
    x.attrs.update(
        _FillValue=np.array([9.0]), scale_factor=np.array([2.0]), _Netcdf4Coordinates=np.int32([5])
    )
    x.export(tmp_path / name, "v")
    np.testing.assert_equal(load(tmp_path / name).v.values, [2, np.nan])


@pytest.mark.parametrize("name", ["b.nc", "b.h5", "b.zarr"])
@pytest.mark.parametrize("names", ["zyx", [None, None, "x"]])
def test_what_xarray_changes_counts_although_it_keeps_our_json(tmp_path, name, names):
    geometry = dn.Geometry(names, (3, 2, 0.1), (0, None, 5), "mm")
    dn.asdataset(values((4, 4, 4), "f4"), geometry=geometry).export(tmp_path / name, "cube")
    cube, form = load(tmp_path / name).drop_encoding(), 3 if "zarr" in name else "NETCDF4"
    assert "dosna_like_geometry" in cube.cube.attrs
    changes = {
        "same": (cube, (3, 2, 0.1)),
        "turned": (cube.transpose(), (0.1, 2, 3)),
        "flipped": (cube.isel(x=slice(None, None, -1)), (3, 2, -0.1)),
        "corrected": (cube.assign_coords(x=cube.x * 10), (3, 2, 1)),
        "cropped": (cube.isel(x=slice(2)), (3, 2, 0.1)),
    }
    for change, (changed, scale) in changes.items():
        found = dn.open(save(changed, tmp_path / f"{change}.nc", form)).geometry
        assert found.scale == pytest.approx(scale) and (found == geometry) == (change == "same")


def test_netcdf_takes_what_types_and_attributes_it_can(tmp_path, disk):
    path = tmp_path / "a.nc"
    for dtype in ("?", "f2", ">i4", "u8", "c8"):
        x = disk.create_dataset("x", data=values((3, 4), dtype), compression="lz4", overwrite=True)
        x.attrs.update(good=True, names=["é", "b"], empty="", long="é" * 40_000, matrix=np.eye(2))
        with warned("cannot keep the attribute 'matrix'"):
            x.export(path, "a/b", overwrite=True)
        found = load(path, group="a", auto_complex=True).b
        assert np.array_equal(found, x[...]) and (found.dtype == bool) == (dtype == "?")
        assert (found.good, found.names, found.empty, found.long) == (1, ["é", "b"], "", "é" * 40_000)
        assert_same(dn.open(path)[...], found.values)
    with netCDF4.Dataset(path, "a") as file:
        file["a"].createVariable("more", "i2", "dim_0")[:] = 4
    assert dn.open(path, "a/more")[:].tolist() == [4] * 3
    with pytest.raises(TypeError, match=r"netCDF cannot hold the type \|S3"):
        dn.asdataset(np.array([b"abc"])).export(tmp_path / "b.nc")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_even_coordinates_keep_every_digit(disk, tmp_path, dtype):
    xarray, places = pytest.importorskip("xarray"), np.round(np.arange(-179.95, 180, 0.1), 2).astype(dtype)
    original = xarray.DataArray(np.arange(3600.0), {"lon": places}, name="v")
    original.to_netcdf(tmp_path / "in.nc")
    x = dn.open(tmp_path / "in.nc")
    assert x.geometry.scale == pytest.approx((0.1,))
    stored = (x + 0).lazy[7::3].copy("v", pool=disk)
    stored.export(tmp_path / "out.nc", "v")
    for found in (stored.to_xarray(), xarray.load_dataarray(tmp_path / "out.nc")):
        assert (found - original).values.tolist() == [0] * len(stored)
    assert x.lazy[[0, 1, 5]].geometry.coordinates == (tuple(places[[0, 1, 5]].tolist()),)
