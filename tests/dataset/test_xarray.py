"""xarray's operations stay lazy, and equal those on NumPy."""

import subprocess
import sys

import numba
import numpy as np
import pytest

import dosna_like as dn
from dosna_like._dataset.duck_array import DuckArray
from dosna_like._graph import blocks
from tests.support import counting_decodes, from_all_ranks, warned

xarray = pytest.importorskip("xarray")

GEOMETRY = dn.Geometry("tyx", (1, 0.5, 2), (10, 0, -4), ("s", "mm", "mm"))
ARRAY = np.random.default_rng(0).normal(size=(24, 6, 8)).astype("f4")
ARRAY[3, 2, 1] = ARRAY[7, :, 5] = np.nan
WEIGHTS = xarray.DataArray(np.arange(6.0), dims="y")


def by_phase(a):
    return a.assign_coords(phase=a.t % 3).groupby("phase")


def in_place(a):
    b = a.astype(a.dtype)
    b /= 2
    return a + b


CALLS = {
    "arithmetic": lambda a: np.exp(-(a**2)) + a.isel(t=0) * WEIGHTS,
    "in place": in_place,
    "sel": lambda a: a.sel(t=slice(12, 20), x=[4, -2], y=1.0).T,
    "outer": lambda a: a.isel(t=[5, 1, 1], x=[4, 2]),
    "points": lambda a: a.isel(t=xarray.DataArray([1, 5], dims="p"), x=xarray.DataArray([0, 7], dims="p")),
    "reductions": lambda a: (
        a.mean("t") + a.std(["t", "x"], ddof=1) * a.max() - a.sum("y", min_count=1).median("t")
    ),
    "counts": lambda a: a.count("t") + a.argmax("t") + (a > 0).any("t") + a.fillna(1).astype("i2").prod("t"),
    "rolling": lambda a: a.rolling(t=5, center=True, min_periods=2).mean(),
    "rolling others": lambda a: a.rolling(t=3, x=2).max() + a.rolling(y=4).std(),
    "coarsen": lambda a: a.coarsen(t=5, x=2, boundary="pad").mean(),
    "groupby": lambda a: by_phase(a) - by_phase(a).mean(),
    "first": lambda a: by_phase(a).first(),
    "where": lambda a: a.where(a > a.mean("t")).clip(0, 1).round(),
    "weighted": lambda a: a.weighted(WEIGHTS).mean(["y", "x"]) + a.weighted(WEIGHTS).std("y").sum("x"),
    "cumsum": lambda a: a.cumsum("t") + a.cumprod("y", skipna=False),
    "quantile": lambda a: a.quantile([0.1, 0.5], "t") + a.quantile(0.3, skipna=True),
    "shapes": lambda a: xarray.concat([a.shift(t=2), a.roll(x=3)], "c").stack(z=("y", "x")).diff("t"),
    "interp": lambda a: (
        a.fillna(0).astype("f8").interp(x=[-3.2, 5]) + xarray.ones_like(a.isel(x=0, drop=True))
    ),
    "calculus": lambda a: a.differentiate("x").integrate("y"),
    "ufunc": lambda a: xarray.apply_ufunc(
        np.ptp,
        a,
        input_core_dims=[["t"]],
        kwargs={"axis": -1},
        dask="parallelized",
        dask_gufunc_kwargs={"allow_rechunk": True},
    ),
}


@pytest.fixture
def frames(disk, monkeypatch):
    monkeypatch.setattr(blocks, "SMALLEST", 1024)
    frames = disk.create_dataset("v", data=ARRAY, chunks=(2, -1, -1), compression="lz4", geometry=GEOMETRY)
    frames.attrs["units"] = "K"
    return frames


@pytest.mark.collective
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_operations_stay_lazy_and_equal_those_on_numpy(frames):
    labelled = frames.to_xarray()
    for name, call in CALLS.items():
        with counting_decodes() as decoded:
            lazy = call(labelled)
            repr(lazy)
        assert isinstance(lazy.data, DuckArray) and decoded == [0], name
        expected, found = call(labelled.copy(data=ARRAY)), lazy.compute()
        assert type(found.data) is np.ndarray and found.dtype == lazy.dtype == expected.dtype, name
        xarray.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"full": True}, {"cov": True, "w": np.arange(24.0)}], ids=len)
def test_polyfit(frames, options):
    doubled = frames.to_xarray().astype("f8") * 2
    for lazy in doubled, doubled.fillna(0), doubled.isel(y=2, x=1), doubled.isel(y=0, x=0):
        found, expected = (x.polyfit("t", 2, **options) for x in (lazy, lazy.compute()))
        xarray.testing.assert_allclose(found.compute(), expected)


@pytest.mark.collective
def test_all_ranks_share_the_work_and_only_values_is_independent(frames):
    seen = []
    counted = frames.map(
        lambda block, region: seen.append(region[0].start) or block, with_region=True, dtype="f4"
    )
    mean = counted.to_xarray().mean("y")
    mean.compute()
    shares = from_all_ranks(seen)
    assert sorted(start for own in shares for start in own) == list(range(0, 24, 2)) and all(shares[:2])
    if dn.mpi_is_root():
        np.testing.assert_allclose(mean.values[:7], np.nanmean(ARRAY[:7], 1), atol=1e-6)


@pytest.mark.collective
def test_there_and_back(disk, frames):
    labelled = frames.to_xarray()
    assert labelled.dims == ("t", "y", "x") and labelled.name == "v" and labelled.attrs == {"units": "K"}
    assert labelled.x.values.tolist() == list(range(-4, 12, 2)) and labelled.y.units == "mm"
    stored = dn.asdataset(labelled.isel(x=slice(1, None, 2)).max("y", keep_attrs=True).persist()).copy("w")
    assert (
        stored.geometry == dn.Geometry("tx", (1, 4), (10, -2), ("s", "mm")) and stored.attrs["units"] == "K"
    )
    np.testing.assert_array_equal(stored[:7], np.nanmax(ARRAY[:7, :, 1::2], 1))
    with warned("'x' of 'w' as 'x_2'"):
        assert disk.to_xarray().w.x_2.values.tolist() == [-2, 2, 6, 10]
    stored.delete()
    frames.geometry = dn.Geometry("tyx", units=GEOMETRY.units)
    disk.create_dataset("t", data=np.arange(24) ** 2, geometry=dn.Geometry("t"))
    disk.create_dataset("plain", data=[1, 2])
    both = disk.to_xarray()
    assert list(both) == ["plain", "v"] and both.plain.dims == ("dim_0",)
    assert both.v.t[-1] == 23**2 and both.t.units == "s"
    xarray.testing.assert_allclose(both.mean().compute(), both.compute().mean(), atol=1e-6)


def test_what_comes_back_describes_its_own_cells(frames):
    frames.attrs.update(axes="TYX", voxel_size=[2, 0.5, 1], origin=[-4, 0, 10])
    back, same = dn.asdataset(frames.to_xarray()[..., 1::2].T), frames.lazy[..., 1::2].T
    np.testing.assert_equal(dict(back.attrs), dict(same.attrs))
    assert back.attrs["axes"] == "XYT" and dn.asdataset(dn.asdataset(ARRAY).to_xarray()).geometry is None


def test_dates_and_uneven_levels_come_back():
    geometry = dn.Geometry(
        "tp", (1, None), (5, None), ("days since 2000-01-01", "hPa"), coordinates=(None, [9, 5, 4])
    )
    dated = xarray.decode_cf(dn.asdataset(ARRAY[:4, :3, 0], geometry=geometry).to_xarray().to_dataset())[
        "array"
    ]
    assert dated.p.values.tolist() == [9, 5, 4] and dated.t.dt.day.values.tolist() == [6, 7, 8, 9]
    found = dn.asdataset(dated.sel(t=slice("2000-01-07", None)) * 2).geometry
    assert (found.offset[0], found.units, found.coordinates) == (6, geometry.units, geometry.coordinates)


def test_wrapping_a_dataset_reads_nothing(frames, tmp_path):
    import dask.array

    with counting_decodes() as decoded:
        labelled, tasks = xarray.DataArray(frames, dims=list("tyx")), dask.array.from_array(frames)
        mean = (labelled * 2).rolling(t=2).mean().mean("x")
        repr(labelled)
    assert decoded == [0]
    np.testing.assert_array_equal(tasks.compute(), labelled.compute())
    expected = (labelled.copy(data=ARRAY) * 2).rolling(t=2).mean().mean("x")
    xarray.testing.assert_allclose(mean.compute(), expected, atol=1e-6)
    mean.rename("m").to_zarr(tmp_path / "m.zarr", consolidated=False)
    xarray.testing.assert_allclose(
        xarray.open_zarr(tmp_path / "m.zarr", consolidated=False).m, expected, atol=1e-6
    )


def test_a_generalised_ufunc_along_an_axis_stays_lazy(frames):
    """numbagg's moving windows are of this kind."""

    def roll(line, steps, out):
        out[steps:], out[:steps] = line[:-steps], line[-steps:]

    ufunc = numba.guvectorize(["void(f4[:], i8, f4[:])"], "(n),()->(n)", forceobj=True)(roll).ufunc
    rolled = ufunc(frames.to_xarray().data * 2, 5, axis=0)
    assert isinstance(rolled, DuckArray)
    np.testing.assert_array_equal(rolled, np.roll(ARRAY * 2, 5, 0), strict=True)


def test_other_programs_that_use_xarray_do_not_import_us():
    code = "import sys, xarray; xarray.DataArray([1]).chunk().compute(); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "dosna_like_xarray" in modules and "dosna_like" not in modules
