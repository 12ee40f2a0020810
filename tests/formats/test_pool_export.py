"""A pool as one file that netCDF4 and xarray open."""

import numpy as np
import pytest

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values
from tests.support import on_root, warned

pytestmark = [pytest.mark.collective, pytest.mark.filterwarnings("error::dosna_like.DataWarning")]
endings = pytest.mark.parametrize("ending", ["nc", "h5", "zarr"])
GRID = dn.Geometry("tyx", (0.5, 2, 0.1), (0, -4, 1), ("s", "m", "m"))


def seen_by_xarray(path):
    """Only rank 0 imports it."""

    def load():
        try:
            import netCDF4  # noqa: F401
            import xarray
        except ImportError:
            return None
        whole = xarray.load_dataset(path, engine="zarr" if path.suffix == ".zarr" else "netcdf4")
        return {"": ((), None, whole.attrs)} | {
            name: (each.dims, each.values, each.attrs) for name, each in whole.variables.items()
        }

    return on_root(load) or pytest.skip("needs xarray and netCDF4")


@endings
def test_fields_share_their_dimensions(pool, folder, ending):
    maxshape = (None, 300, 500) if pool._session.store.grows else None
    arrays = {
        "rho": (
            values((3, 300, 500), "f4"),
            dict(geometry=GRID, compression="zstd", maxshape=maxshape),
        ),
        "solid": (values((300, 500), "?"), dict(geometry=dn.Geometry("yx", (2, 0.1), (-4, 1)))),
        "speed": (values((3, 300, 500), "f8"), dict(geometry=GRID, compression="lz4", chunks=(1, 64, 200))),
        "id": (values((1000,), "i8"), dict(compression="gzip")),
        "mass": (values((1000,), "f4"), {}),
        "stress": (values((3, 3), "i2"), {}),
        "energy": (np.float64(2.5), {}),
        "none": (np.zeros((0, 3), "f4"), {}),
    }
    for name, (array, options) in arrays.items():
        pool.create_dataset(name, data=array, **options).attrs["units"] = f"of {name}"
    pool.export(path := folder / f"run.{ending}")
    for name, (array, _) in arrays.items():
        assert_same(dn.open(path, name)[...], np.asarray(array))
    assert dn.open(path, "rho").geometry == GRID and dn.open(path, "stress").geometry is None
    found = seen_by_xarray(path)
    assert found.keys() == {"", *arrays, *"tyx"}
    for name, (array, _) in arrays.items():
        assert np.array_equal(found[name][1], array) and found[name][2]["units"] == f"of {name}"
    assert found["rho"][0] == found["speed"][0] == ("t", *found["solid"][0]) == ("t", "y", "x")
    assert found["id"][0] == found["mass"][0] and len(set(found["stress"][0])) == 2
    assert found["t"][1].tolist() == [0, 0.5, 1] and found["y"][1][2] == 0 and found["x"][2] == {"units": "m"}


@endings
def test_names_that_collide_and_datasets_that_are_coordinates(disk, folder, ending):
    axes = dn.Geometry(["time", "x"], (None, 1), (None, 0), ("s", "m"))
    fine = disk.create_dataset("fine", (3, 8), geometry=axes)
    fine.lazy[:, ::2].copy("thin")
    disk.create_dataset("time", data=[0.0, 0.1, 0.5], compression="gzip")
    disk.create_dataset("x", data=np.arange(8.0) ** 2)
    with warned("'x' of 'fine' as 'x_2', 'x' of 'thin' as 'x_3'"):
        disk.export(path := folder / f"run.{ending}")
    found = seen_by_xarray(path)
    assert (found["fine"][0], found["thin"][0], found["time"][0]) == (
        ("time", "x_2"),
        ("time", "x_3"),
        ("time",),
    )
    assert (
        found["x_3"][1].tolist() == [0, 2, 4, 6]
        and found["x"][1][7] == 49
        and found["time"][2]["units"] == "s"
    )
    assert dn.open(path, "thin").geometry.coordinates == ((0, 0.1, 0.5), None)


@endings
def test_no_axis_gets_the_coordinates_of_another(disk, folder, ending):
    axes = dn.Geometry("tx", (None, 2), (None, 5))
    rho = disk.create_dataset("rho", data=values((3, 4), "f4"), geometry=axes)
    disk.create_dataset("t", data=[0.0, 0.1, 0.5])
    disk.create_dataset("mask", (4,), geometry=dn.Geometry("x"))
    abs(np.fft.fft2(rho)).copy("power")
    np.sort(rho, 0).copy("ranked")
    renamed = "'x' of 'mask' as 'x_2', 't' of 'power' as 't_2', 'x' of 'power' as 'x_2', 't' of 'ranked'"
    with warned(renamed):
        disk.export(path := folder / f"run.{ending}")
    for name in "mask", "power":
        assert not any(dn.open(path, name).geometry.scale + dn.open(path, name).geometry.coordinates)
    found = seen_by_xarray(path)
    assert (found["rho"][0], found["power"][0]) == (("t", "x"), ("t_2", "x_2"))
    assert found.keys() == {"", *disk, "x"} and found["x"][1].tolist() == [5, 7, 9, 11]
    with warned(renamed):
        lazy = disk.to_xarray()
    assert {name: x.dims for name, x in lazy.variables.items()} == {x: found[x][0] for x in found if x}


@endings
def test_it_appears_whole_or_not_at_all(disk, folder, ending, monkeypatch):
    path = folder / f"out/run.{ending}"
    disk.export(path)
    for name in "ab":
        disk.create_dataset(name, data=values((50, 50), "u2"), chunks=10, compression="zstd")
    with pytest.raises(dn.AlreadyExistsError):
        disk.export(path)
    disk.export(path, iter(["a", "a"]), overwrite=True)

    def spoil():
        raw = (stored := folder / "store/pool/b.h5").read_bytes()
        stored.write_bytes(raw[:-20] + bytes(20))

    on_root(spoil)
    with pytest.raises(dn.CorruptDataError):
        disk.export(path, overwrite=True)
    assert_same(dn.open(path)[...], disk["a"][...])
    assert [each.name for each in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("ending", ["nc", "h5"])
def test_attributes_that_would_keep_xarray_out(disk, folder, ending):
    x = disk.create_dataset("x", (2, 2), geometry=dn.Geometry(["a/b", "_c"], 2, 0))
    x.attrs.update(matrix=np.eye(2), CLASS="IMAGE")
    with warned("cannot keep the attribute 'matrix'"):
        disk.export(path := folder / f"run.{ending}")
    assert seen_by_xarray(path)["x"][2]["matrix"].tolist() == [1, 0, 0, 1]
    assert dn.open(path).geometry == x.geometry and dn.open(path).attrs["CLASS"] == "IMAGE"


@endings
def test_the_pools_attributes_and_each_history_travel(pool, folder, ending):
    twice = (pool.create_dataset("x", data=[1, 2]) * 2).copy("twice")
    pool.attrs.update(step=40, title="é")
    pool.export(path := folder / f"run.{ending}")
    assert dn.open(path, "twice").history == twice.history and len(twice.history) == 2
    assert seen_by_xarray(path)[""][2] == {"step": 40, "title": "é"}


def test_mistakes_are_named(disk, folder):
    disk.create_dataset("rho", data=np.zeros(2, "i2,f4"))
    for name, names, error, words in [
        ("a.tif", None, ValueError, r"ends in \.nc, \.h5 or \.zarr"),
        ("a.ome.zarr", None, ValueError, r"ends in \.nc, \.h5 or \.zarr"),
        ("a.nc", ["rh"], dn.DatasetNotFoundError, "did you mean 'rho'"),
        ("a.nc", "rho", TypeError, "must be a list"),
        ("a.nc", None, TypeError, "netCDF cannot hold the type .* of 'rho'"),
    ]:
        with pytest.raises(error, match=words):
            disk.export(folder / name, names)
    assert [each.name for each in folder.iterdir()] == ["store"]


def test_an_export_to_s3(disk, bucket):
    disk.create_dataset("rho", data=values((3, 4, 5), "f4"), geometry=GRID)
    disk.export(f"{bucket}/run.zarr")
    assert dn.open(f"{bucket}/run.zarr").geometry == GRID and dn.open(f"{bucket}/run.zarr", "t")[2] == 1
    with pytest.raises(ValueError, match=r"only \.zarr"):
        disk.export(f"{bucket}/run.nc")


def test_float16_is_widened_for_netcdf4(pool, folder):
    pool.create_dataset("half", data=np.array([0.5, 255], "f2"), fillvalue=3)
    pool.export(path := folder / "all.h5")
    assert_same(dn.open(path)[:], np.array([0.5, 255], "f4"))
    assert seen_by_xarray(path)["half"][1].tolist() == [0.5, 255]
