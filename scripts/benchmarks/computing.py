"""Filters, maps, reslicing and reductions, from store to store."""

import dataclasses
import functools
from pathlib import Path

import h5py
import numpy as np
import scipy.ndimage

import dosna_like as dn
from benchmarks.harness import OURS, OUT, Contender, Job, pool, with_fsync
from dosna_like import ndimage

INPUT, RESULT = "store/pool/x.h5", OUT / "pool/y.h5"


def prepared(shape, dtype, chunks, *, for_dask=False, compression=None):
    """Every peer reads the same values in the same chunks. h5py reads our own file."""

    def noise(region):
        random = np.random.default_rng([part.start for part in region])
        wave = 1000 + 500 * np.sin(np.arange(region[-1].start, region[-1].stop, dtype="f4") / 40)
        return wave + 40 * random.random([part.stop - part.start for part in region], "f4")

    def prepare():
        dataset = pool().generate("x", shape, dtype, noise, chunks=chunks, compression=compression)
        if for_dask:
            import dask.array
            import zarr

            codecs = zarr.codecs.ZstdCodec(level=3) if compression else None
            array = zarr.create_array(
                "x.zarr", shape=shape, dtype=dtype, chunks=dataset.chunks, compressors=codecs
            )
            dask.array.store(dask.array.from_array(dataset, dataset.chunks), array, lock=False)

    return prepare


def ours(operation, ranks=2, backend="hdf5", threads=None, peer=False, sync=False):
    def begin():
        source = pool(threads=threads)["x"]
        if backend == "hdf5":
            return lambda: operation(source, pool=pool(OUT, sync, threads=threads))
        held = source.copy("x", pool=pool("held", backend=backend))
        return lambda: operation(held, overwrite=True)

    return Contender(begin, ranks, peer)


def codec_of(data):
    """The options with which h5py compresses as that dataset is: with zstd, or not at all."""
    import hdf5plugin

    return {"shuffle": True, **hdf5plugin.Zstd(3)} if data.shuffle else {}


def slabs(func, halo, dtype, planes=64, whole_chunks=True):
    """The loop that users write. h5py from PyPI is serial, so each rank gets a file of its own."""

    def work():
        with h5py.File(INPUT) as source, h5py.File(OUT / f"{dn.mpi_rank()}.h5", "w") as target:
            data = source["data"]
            options = {"chunks": data.chunks, "fill_time": "never", **codec_of(data)}
            result = target.create_dataset("data", data.shape, dtype, **options)
            thickness = min(max(planes, data.chunks[0] * whole_chunks), -(-len(data) // dn.mpi_size()))
            for start in range(dn.mpi_rank() * thickness, len(data), dn.mpi_size() * thickness):
                low, stop = max(0, start - halo), min(start + thickness, len(data))
                result[start:stop] = func(data[low : stop + halo])[start - low : stop - low]
        return thickness

    class Joined:
        def __init__(self, thickness):
            self.thickness = thickness

        def __getitem__(self, plane):
            return dn.open(OUT / f"{plane // self.thickness % 2}.h5")[plane]

    return Contender(lambda: work, 2, view=Joined)


def on_dask(func, blocks, chunks=None, compressed=False):
    def begin():
        import dask.array
        import zarr

        def work():
            source = zarr.open_array("x.zarr")
            result = func(dask.array.from_zarr(source, chunks=blocks))
            if chunks is None:
                return result.compute()
            options = {"chunks": chunks, "compressors": source.compressors if compressed else None}
            target = zarr.create_array(OUT / "y.zarr", shape=result.shape, dtype=result.dtype, **options)
            dask.array.store(result, target, lock=False)
            return target

        return work

    return Contender(begin)


def copy_of_the_bytes():
    def work():
        size, piece = Path(INPUT).stat().st_size, bytearray(1 << 21)
        with open(INPUT, "rb", 0) as source, open(OUT / str(dn.mpi_rank()), "wb", 0) as target:
            for start in range(dn.mpi_rank() * len(piece), size, dn.mpi_size() * len(piece)):
                source.seek(start)
                target.write(memoryview(piece)[: source.readinto(piece)])

    return Contender(lambda: work, 2, False, None)


def beside(operation):
    """What is shown beside the peers: the limit, and the other ways to run us."""
    return {
        "raw copy": copy_of_the_bytes(),
        "1 rank, 1 thread": ours(operation, 1, threads=1),
        "1 rank, 2 threads": ours(operation, 1, threads=2),
    }


def checking_planes(func, halo):
    """Compares the first and last planes, and the two where the ranks meet."""

    def check(result):
        source = dn.open(INPUT)
        for plane in (0, len(source) // 2 - 1, len(source) // 2, len(source) - 1):
            low = max(0, plane - halo)
            np.testing.assert_allclose(result[plane], func(source[low : plane + halo + 1])[plane - low], 1e-5)

    return check


def gaussian(name, work, least, prepare, sigma, dtype="f4", **more):
    by_scipy, halo = (
        functools.partial(scipy.ndimage.gaussian_filter, sigma=sigma, output=dtype),
        int(4 * sigma + 0.5),
    )
    contenders = {
        OURS: ours(functools.partial(ndimage.gaussian_filter, name="y", sigma=sigma)),
        "mpi4py, h5py and SciPy": slabs(by_scipy, halo, dtype, 256),
    }
    return Job(name, work, least, prepare, checking_planes(by_scipy, halo), contenders | more)


def synced(job, least, operation):
    """The job with default options, beside peers that sync too."""
    others = {name: each for name, each in job.contenders.items() if each.peer or name == "raw copy"}
    contenders = {OURS: ours(operation, sync=None)} | {
        name: with_fsync(each) for name, each in others.items()
    }
    work = f"that {job.name}, until the result is on the disk"
    return dataclasses.replace(job, name=f"synced-{job.name}", work=work, least=least, contenders=contenders)


def in_memory(name, operation, func, halo):
    contenders = {OURS: ours(operation, backend="memory"), "our hdf5 backend": ours(operation, peer=True)}
    return Job(
        f"memory-{name}",
        f"that {name} on the memory backend",
        1,
        _volume,
        checking_planes(func, halo),
        contenders,
    )


def _by_dask_image(array):
    from dask_image.ndfilters import gaussian_filter

    return gaussian_filter(array, 1.5)


def _affine(block):
    return block * 2 + 1


def _check_sinograms(result):
    np.testing.assert_array_equal(result[:, 100], dn.open(INPUT)[:, 100])


def _check_spread(result):
    np.testing.assert_allclose(result[100], dn.open(INPUT)[:, 100].std(0), 1e-9)


CUBE, STACK = (64, 64, 64), (720, 512, 640)
_volume = prepared((512,) * 3, "f4", CUBE, for_dask=True)
_stack = prepared(STACK, "u2", (1, -1, -1), for_dask=True, compression="zstd")
_small = prepared((384,) * 3, "f4", CUBE)
_smooth = functools.partial(ndimage.gaussian_filter, name="y", sigma=1.5)
_mapped = functools.partial(dn.Dataset.map, func=_affine, name="y")
_sinograms = STACK[0], 1, STACK[2]

JOBS = [
    gaussian(
        "gaussian",
        "512³ float32 in 64³ chunks, sigma 1.5, 2 ranks",
        7,
        _volume,
        1.5,
        **{"dask-image on Zarr": on_dask(_by_dask_image, 256, CUBE)},
        **beside(_smooth),
    ),
    Job(
        "map",
        "the same volume, x * 2 + 1",
        2,
        _volume,
        checking_planes(_affine, 0),
        {
            OURS: ours(_mapped),
            "mpi4py and h5py": slabs(_affine, 0, "f4"),
            "Dask on Zarr": on_dask(_affine, 128, CUBE),
            **beside(_mapped),
        },
    ),
    in_memory("gaussian", _smooth, functools.partial(scipy.ndimage.gaussian_filter, sigma=1.5), 6),
    in_memory("map", _mapped, _affine, 0),
    Job(
        "reslice",
        "720x512x640 uint16, zstd: chunks of a frame to chunks of a sinogram",
        1,
        _stack,
        _check_sinograms,
        {
            OURS: ours(functools.partial(dn.Dataset.copy, name="y", chunks=_sinograms)),
            "Dask on Zarr": on_dask(
                lambda a: a.rechunk((-1, 32, -1)), (24, -1, -1), _sinograms, compressed=True
            ),
        },
    ),
    Job(
        "std",
        "std(axis=0) of that stack",
        1,
        _stack,
        _check_spread,
        {
            OURS: ours(lambda source, **output: source.std(axis=0)),
            "Dask on Zarr": on_dask(lambda a: a.std(axis=0), (24, -1, -1)),
        },
    ),
    Job(
        "tiny-blocks",
        "the map on 800³ uint8 in a million chunks of 8³",
        None,
        lambda: pool().create_dataset(
            "x", data=np.broadcast_to(np.arange(800, dtype="u2").astype("u1"), (800,) * 3), chunks=8
        ),
        checking_planes(_affine, 0),
        {OURS: ours(_mapped)},
    ),
    gaussian("sigma-0.5", "384³ float32, sigma 0.5", 3, _small, 0.5),
    gaussian("sigma-8", "384³ float32, sigma 8", 3, _small, 8),
    gaussian("float64", "384³ float64, sigma 1.5", 3, prepared((384,) * 3, "f8", CUBE), 1.5, "f8"),
    gaussian("uint16", "384³ uint16, sigma 1.5", 3, prepared((384,) * 3, "u2", CUBE), 1.5),
    gaussian("2-d", "8192² float32 in 512² chunks, sigma 1.5", 3, prepared((8192,) * 2, "f4", 512), 1.5),
    gaussian(
        "4-d",
        "64x96³ float32 in 16x32³ chunks, sigma 1.5",
        3,
        prepared((64, 96, 96, 96), "f4", (16, 32, 32, 32)),
        1.5,
    ),
    gaussian(
        "frames",
        "384³ float32 in chunks of a frame, sigma 1.5",
        3,
        prepared((384,) * 3, "f4", (1, -1, -1)),
        1.5,
    ),
]
JOBS[2:2] = synced(JOBS[0], 4, _smooth), synced(JOBS[1], 1.5, _mapped)
