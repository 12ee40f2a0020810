"""Transforms, scans, sorts, a decomposition, a deconvolution, and xarray."""

import functools

import h5py
import numpy as np
import scipy.fft
import scipy.signal

import dosna_like as dn
from benchmarks.computing import INPUT, on_dask, ours, prepared
from benchmarks.harness import OURS, OUT, Contender, Job
from dosna_like import ndimage

FRAMES, FRAME = (256, 512, 640), (1, 512, 640)
STEPS, WINDOW, MONTHS = 20, 7, 12
frames = prepared(FRAMES, "f4", FRAME, for_dask=True)
PSF = functools.reduce(np.multiply.outer, [scipy.signal.windows.gaussian(31, 4)] * 3).astype("f4")
PSF /= PSF.sum()


def stored(func):
    return ours(lambda source, **output: func(source).copy("y", **output))


def in_memory(func):
    """From h5py's read of our file to a file of NumPy's, which is the quickest to write."""

    def work():
        with h5py.File(INPUT) as file, scipy.fft.set_workers(2):
            np.save(OUT / "y.npy", func(file["data"][...]))

    return Contender(lambda: work, view=lambda _: np.load(OUT / "y.npy", mmap_mode="r"))


def checking_lines(func):
    def check(result):
        for row in (0, 255, 256, 511):
            np.testing.assert_allclose(result[:, row], func(dn.open(INPUT)[:, row]), 1e-5)

    return check


def _fft_by_dask(array):
    """Dask transforms only axes that its chunks hold whole."""
    import dask.array

    planes = dask.array.fft.fft_wrap(scipy.fft.rfft2)(array)
    return dask.array.fft.fft_wrap(scipy.fft.fft)(planes.rechunk((-1, 32, -1)), axis=0)


def _check_fft(result):
    """The sum along an axis is the plane of its zero frequency."""
    for axis in (0, 1):
        expected = scipy.fft.rfft2(dn.open(INPUT)[...].sum(axis, "f8"))
        found = result[0] if axis == 0 else result[:, 0]
        np.testing.assert_allclose(found, expected, 1e-4, 1e-8 * abs(expected).max())


def _svd(source, **output):
    u, s, vh = np.linalg.svd(source, full_matrices=False)
    return u.copy("y", **output), s, vh


def _svd_by_dask():
    import dask.array
    import zarr
    from threadpoolctl import threadpool_limits

    def work():
        u, s, vh = dask.array.linalg.svd(dask.array.from_zarr("x.zarr"))
        target = zarr.create_array(
            OUT / "y.zarr", shape=u.shape, dtype=u.dtype, chunks=u.chunksize, compressors=None
        )
        with threadpool_limits(1):
            return target, *dask.compute(s, vh, dask.array.store(u, target, lock=False, compute=False))[:2]

    return work


def _check_svd(result):
    u, s, vh = result[0][...], *result[1:]
    np.testing.assert_allclose(u[::97] * s @ vh, dn.open(INPUT)[::97], 1e-3)
    np.testing.assert_allclose(u.T @ u, np.eye(len(s)), 0, 1e-3)


def _deconvolved(image):
    estimate = np.full_like(image, 0.5)
    for _ in range(STEPS):
        ratio = image / (ndimage.fftconvolve(estimate, PSF, "same") + 1e-12)
        estimate = (estimate * ndimage.fftconvolve(ratio, np.flip(PSF), "same")).persist()
    return estimate


def _by_scikit_image(image):
    from skimage.restoration import richardson_lucy

    return richardson_lucy(image, PSF, STEPS, clip=False)


def _check_deconvolution(result):
    """Each step keeps the image's sum, and brings the blurred estimate closer to the image."""
    blurred = scipy.signal.fftconvolve(result[...], PSF, "same")
    image = dn.open(INPUT)[...]
    np.testing.assert_allclose(result[...].sum(dtype="f8"), image.sum(dtype="f8"), 1e-4)
    assert abs(blurred - image)[32:-32, 32:-32, 32:-32].mean() < 11  # The noise alone gives 10.


def _smooth_and_anomaly(array):
    time = array.dims[0]
    months = array.assign_coords(month=(time, np.arange(len(array)) % MONTHS)).groupby("month")
    return {"smooth": array.rolling({time: WINDOW}, center=True).mean(), "anomaly": months - months.mean()}


def _xarray_on_ours(source, pool):
    results = _smooth_and_anomaly(source.to_xarray())
    return pool.store({name: dn.asdataset(each) for name, each in results.items()})


def _xarray_on_dask():
    import dask.array
    import xarray
    import zarr

    def work():
        array = xarray.DataArray(dask.array.from_zarr("x.zarr", chunks=(48, -1, -1)))
        results = {
            name: each.data.rechunk(array.data.chunks) for name, each in _smooth_and_anomaly(array).items()
        }
        options = dict(shape=array.shape, dtype=array.dtype, chunks=(1, *array.shape[1:]), compressors=None)
        targets = {name: zarr.create_array(OUT / name, **options) for name in results}
        dask.array.store(list(results.values()), list(targets.values()), lock=False)
        return targets

    return work


def _check_xarray(results):
    import xarray

    for name, expected in _smooth_and_anomaly(xarray.DataArray(dn.open(INPUT)[:, 255:257])).items():
        np.testing.assert_allclose(results[name][:, 255:257], expected, 1e-5, 2e-3)


def _along_frames(name, func, by_dask):
    return Job(
        name,
        "along axis 0 of 256x512x640 float32 in frames",
        1.5,
        frames,
        checking_lines(func),
        {OURS: stored(func), "Dask on Zarr": by_dask, "NumPy in memory": in_memory(func)},
    )


cumsum, sort = (functools.partial(func, axis=0) for func in (np.cumsum, np.sort))
cube = prepared((512,) * 3, "f4", (1, -1, -1), for_dask=True)
JOBS = [
    Job(
        "fft",
        "rfftn of 512³ float32 in frames",
        3,
        cube,
        _check_fft,
        {OURS: stored(np.fft.rfftn), "Dask on Zarr": on_dask(_fft_by_dask, (32, -1, -1), (512, 32, 257))},
    ),
    Job(
        "fft-in-memory",
        "the same, beside a peer that needs it all in memory",
        0.8,
        cube,
        _check_fft,
        {OURS: stored(np.fft.rfftn), "SciPy, 2 workers": in_memory(scipy.fft.rfftn)},
    ),
    _along_frames("cumsum", cumsum, on_dask(cumsum, (16, -1, -1), FRAME)),
    _along_frames(
        "sort",
        sort,
        on_dask(lambda x: x.rechunk((-1, 32, -1)).map_blocks(sort), (16, -1, -1), (256, 32, 640)),
    ),
    Job(
        "svd",
        "200,000x256 float32; U is stored",
        1.5,
        prepared((200_000, 256), "f4", (4000, -1), for_dask=True),
        _check_svd,
        {OURS: ours(_svd), "Dask on Zarr": Contender(_svd_by_dask)},
    ),
    Job(
        "deconvolve",
        f"{STEPS} Richardson-Lucy steps on 256³ float32, with a kernel of 31³",
        1.5,
        prepared((256,) * 3, "f4", 64),
        _check_deconvolution,
        {OURS: stored(_deconvolved), "scikit-image, 2 workers": in_memory(_by_scikit_image)},
    ),
    Job(
        "xarray",
        f"a rolling mean of {WINDOW} and the anomaly in {MONTHS} groups, 1024x512x512 float32 in frames",
        2,
        prepared((1024, 512, 512), "f4", (1, -1, -1), for_dask=True),
        _check_xarray,
        {OURS: ours(_xarray_on_ours), "xarray on Dask": Contender(_xarray_on_dask)},
    ),
]
