"""xarray's operations stay lazy, and equal those on NumPy."""

import subprocess
import sys

import numpy as np
import pytest

import dosna_like as dn
from dosna_like._dataset.duck_array import DuckArray
from dosna_like._graph import blocks
from tests.support import counting_decodes, from_all_ranks

xarray = pytest.importorskip("xarray")

GEOMETRY = dn.Geometry("tyx", (1, 0.5, 2), (10, 0, -4), ("s", "mm", "mm"))
ARRAY = np.random.default_rng(0).normal(size=(24, 6, 8)).astype("f4")
ARRAY[3, 2, 1] = ARRAY[7, :, 5] = np.nan
WEIGHTS = xarray.DataArray(np.arange(6.0), dims="y")


def by_phase(a):
    return a.assign_coords(phase=a.t % 3).groupby("phase")


def in_place(a):
    a = a.copy()
    a /= 2
    return a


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
    with pytest.raises(ValueError, match="axes of one name differ"):
        disk.to_xarray()
    stored.delete()
    disk.create_dataset("t", data=np.arange(24) ** 2, geometry=dn.Geometry("t"))
    disk.create_dataset("plain", data=[1, 2])
    both = disk.to_xarray()
    assert list(both) == ["plain", "v"] and both.plain.dims == ("plain_dim_0",) and both.t[-1] == 23**2
    xarray.testing.assert_allclose(both.mean().compute(), both.compute().mean(), atol=1e-6)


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


def test_other_programs_that_use_xarray_do_not_import_us():
    code = "import sys, xarray; xarray.DataArray([1]).chunk().compute(); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "dosna_like_xarray" in modules and "dosna_like" not in modules
