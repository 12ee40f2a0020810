"""Public files that other programs wrote."""

import h5py
import hdf5plugin  # noqa: F401 (for h5py, the oracle)
import mrcfile
import numpy as np
import pytest
import scipy.ndimage
import tifffile

import dosna_like as dn
from tests.support import run


def fixed_size_datasets(file):
    found = []
    file.visititems(lambda key, node: found.append(key) if isinstance(node, h5py.Dataset) else None)
    for key in found:
        try:
            if b"not a netCDF variable" in bytes(file[key].attrs.get("NAME", b"")):
                continue
            if not file[key].dtype.hasobject and file[key].shape is not None and not file[key].is_virtual:
                yield key, file[key][...]
        except ValueError:  # Quadruple precision, which h5py cannot read either.
            continue


def test_every_dataset_reads_as_in_h5py(samples):
    count = 0
    for path in filter(h5py.is_hdf5, sorted(samples.rglob("*.*"))):
        with h5py.File(path) as file:
            for key, expected in fixed_size_datasets(file):
                found, count = dn.open(path, key, decode=False)[...], count + 1
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (path, key)
                if expected.dtype.names:
                    np.testing.assert_equal(
                        [found[n] for n in found.dtype.names], [expected[n] for n in found.dtype.names]
                    )
                else:
                    np.testing.assert_array_equal(found, expected, f"{path}::{key}")
    assert count > 300


@pytest.mark.parametrize("name", ["a.nc", "a.h5", "a.zarr"])
def test_a_climate_model_keeps_its_levels_and_its_calendar(samples, tmp_path, name):
    pytest.importorskip("netCDF4")
    xarray = pytest.importorskip("xarray")
    dn.open(samples / "noy_UKESM1.nc").export(tmp_path / name, "noy")
    found = xarray.load_dataset(tmp_path / name, **{"consolidated": False} if "zarr" in name else {})
    xarray.testing.assert_equal(found.noy, xarray.load_dataset(samples / "noy_UKESM1.nc").noy)


def test_mrc_and_tiff(samples):
    for name, read in (("EMD-3197.map", mrcfile.read), ("blobs_3d_fiji_skeleton.tif", tifffile.imread)):
        np.testing.assert_array_equal(dn.open(samples / name)[...], read(samples / name), strict=True)


def test_a_missing_source_is_an_error_and_not_zeros(samples):
    with pytest.raises(OSError, match=r"Therm_6_2_000001\.h5"):
        dn.open(samples / "DLS_i03_i04_NXmx_Therm_6_2.nxs", "entry/data/data")[0, 0, :5]


def test_detector_frames_need_no_plugin(samples):
    code = f"""
        frames = dn.open({str(samples / "gpl/test_00_master.h5")!r}, "entry/data/data_000001")[...]
        print(frames.shape, frames.dtype, frames.sum(), "hdf5plugin" in sys.modules)
    """
    with h5py.File(samples / "gpl/test_00_data_000001.h5") as file:
        assert run(code).stdout == f"(16, 192, 192) uint32 {file['entry/data/data'][...].sum()} False\n"


def test_an_lh5_table(samples):
    path = samples / "gpl/drift_time_maps.lh5"
    with h5py.File(path) as file:
        expected = file["B99000A/dt"][...]
    np.testing.assert_array_equal(
        dn.Table.open(path, "B99000A").where("dt > 500")["dt"], expected[expected > 500]
    )


def test_filtering_a_real_scan_on_two_ranks(samples, tmp_path):
    source = f"{samples / 'k11-18014.nxs'}::entry/imaging/data"
    run(["-m", "dosna_like", "filter", "gaussian", source, tmp_path / "out.h5", "--sigma", "1.5"], 2)
    with h5py.File(samples / "k11-18014.nxs") as scan, h5py.File(tmp_path / "out.h5") as result:
        expected = scipy.ndimage.gaussian_filter(scan["entry/imaging/data"][...], 1.5, output="f4")
        np.testing.assert_allclose(result["data"][...], expected, 1e-6, strict=True)
