"""Jobs on 4 GiB, with 2 GiB of memory. We run with no option set, and peers sync what they have written."""

import contextlib
import functools
import os
from typing import NamedTuple

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read zstd)
import numpy as np
import scipy.ndimage

import dosna_like as dn
from benchmarks.computing import CUBE, INPUT, codec_of, on_dask, ours, slabs
from benchmarks.harness import OURS, OUT, Contender, pool, with_fsync
from benchmarks.small_memory import WARM_UP, LargeJob
from dosna_like import ndimage

VOLUME, FRAME, BOXES, BATCH = (512, 2048, 2048), (1, -1, -1), 1000, 256


class Volume(NamedTuple):
    """uint16: blobs under noise. With a `file`, it is a user's own, and has no copy in Zarr for Dask."""

    shape: tuple[int, ...] = VOLUME
    chunks: tuple[int, ...] | None = FRAME
    compression: str | None = None
    file: str | None = None

    def __call__(self):
        self.write(self.shape)
        os.mkdir(WARM_UP)
        with contextlib.chdir(WARM_UP):
            self.write([min(length, 160) for length in self.shape])

    def write(self, shape):
        options = {"chunks": self.chunks, "compression": self.compression}
        dataset = pool().generate("x", shape, "u2", blobs, **options)
        if not self.file:
            _for_dask(dataset)
            return
        if self.file.endswith(".tif"):
            dataset.export(self.file)
        else:
            with h5py.File(self.file, "w") as file:
                own = file.create_dataset("data", shape, "u2", chunks=self.chunks and dataset.chunks)
                for start in range(0, len(own), 16):
                    own[start : start + 16] = dataset[start : start + 16]
        pool().del_dataset("x")


def blobs(region):
    random = np.random.default_rng([part.start for part in region])
    waves = [np.sin(x / (23 + 8 * n), dtype="f4") for n, x in enumerate(np.ogrid[region])]
    return (functools.reduce(np.multiply, waves, 500) + 1000).astype("u2") + random.integers(
        0, 40, [part.stop - part.start for part in region], "u2"
    )


def _for_dask(dataset):
    import dask.array
    import zarr

    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=2, shuffle="shuffle") if dataset.compression else None
    array = zarr.create_array(
        "x.zarr", shape=dataset.shape, dtype="u2", chunks=dataset.chunks, compressors=codec
    )
    dask.array.store(dask.array.from_array(dataset, dataset.chunks), array, lock=False)


def job(name, work, most, volume, operation, check, by_dask=None, by_hand=None, **more):
    """`operation` takes the input, and `pool=` for its result."""
    own = Contender(lambda: lambda: operation(dn.open(volume.file), pool=pool(OUT, None)), 2)
    contenders = {OURS: own if volume.file else ours(operation, sync=None)}
    peers = {"Dask on Zarr": by_dask, "h5py by hand": by_hand}
    contenders |= {peer: with_fsync(each) for peer, each in peers.items() if each}
    path = volume.file or INPUT
    checked = functools.partial(_opening, path, check)
    return LargeJob(f"large-{name}", work, most, volume, path, checked, contenders, **more)


def _opening(path, check, result):
    check(result, dn.open(path))


def near_the_middle(func, halo, tolerance=1e-5):
    """Compares a part of the two planes where the ranks meet."""

    def check(result, source):
        for plane in (len(source) // 2 - 1, len(source) // 2):
            expected = func(source[plane - halo : plane + halo + 1, : 64 + halo, : 64 + halo])[halo, :64, :64]
            np.testing.assert_allclose(result[plane][:64, :64], expected, tolerance)

    return check


def along_the_frames(func):
    return lambda result, source: np.testing.assert_allclose(result[20], func(source[:, 20], 0), 1e-9)


def by_hand(work, view=lambda result: result):
    """`work` takes h5py's dataset. It runs on two ranks."""

    def opened():
        with h5py.File(INPUT) as file:
            return work(file["data"])

    return Contender(lambda: opened, 2, view=view)


def _own(length, step):
    """The starts of this rank's steps."""
    return np.array_split(range(0, length, step), dn.mpi_size())[dn.mpi_rank()].tolist()


def _sum_by_hand(data):
    return dn.mpi_comm().allreduce(sum(int(data[n].sum(dtype="u8")) for n in _own(len(data), 1)))


def _check_sum(result, source):
    assert result == sum(int(source[n].sum()) for n in range(len(source)))


def _std_by_hand(data):
    sums, step = np.zeros((2, *data.shape[1:])), data.chunks[0]
    for start in _own(len(data), step):
        values = data[start : start + step].astype("f8")
        sums[0] += values[0] if step == 1 else values.sum(0)
        sums[1] += np.einsum("i...,i...->...", values, values)
    dn.mpi_comm().Allreduce(sums.copy(), sums)
    return np.sqrt(sums[1] / len(data) - (sums[0] / len(data)) ** 2)


def _strips(data, rows=64):
    return [(slice(None), slice(start, start + rows)) for start in _own(data.shape[1], rows)]


def _median_by_hand(data):
    return np.concatenate([np.median(data[strip], 0, overwrite_input=True) for strip in _strips(data)])


def _sinograms_by_hand(data, rows=128):
    codec = codec_of(data)
    with h5py.File(OUT / f"{dn.mpi_rank()}.h5", "w") as file:
        result = file.create_dataset(
            "data", data.shape, data.dtype, chunks=(len(data), 1, data.shape[2]), **codec
        )
        for strip in _strips(data, rows):
            result[strip] = data[strip]


def _check_sinograms(result, source):
    np.testing.assert_array_equal(result[:, 20], source[:, 20])


def chain(x, filters=scipy.ndimage, **output):
    smooth = filters.gaussian_filter(filters.median_filter(x, size=3), 2, **output)
    return filters.gaussian_gradient_magnitude(smooth, 1) > 12


def _check_chain(result, source):
    plane, halo = len(source) // 2, 13
    expected = chain(source[plane - halo : plane + halo + 1, :256, :256], output="f4")[halo, :200, :200]
    assert 0.02 < expected.mean() < 0.98
    assert (result[plane][:200, :200] != expected).mean() < 1e-3  # Rounding decides a few cells.


def _in_dask_image(name, dtype, *arguments):
    def func(array):
        import dask_image.ndfilters

        return getattr(dask_image.ndfilters, name)(array.astype(dtype), *arguments)

    return func


def _chain_in_dask(array):
    import dask_image.ndfilters

    return chain(array.astype("f4"), dask_image.ndfilters)


def _labels_in_dask(array):
    import dask_image.ndmeasure

    return dask_image.ndmeasure.label(array > 1300)[0]


def _check_labels(result, source):
    box = slice(len(source) // 2 - 40, len(source) // 2 + 40), slice(200), slice(200)
    found, (expected, count) = result[box], scipy.ndimage.label(source[box] > 1300)
    np.testing.assert_array_equal(found > 0, expected > 0)
    assert len(np.unique(found.astype("i8") * (count + 1) + expected)) == count + 1 > 2


def _rotated_in_dask(array):
    import dask_image.ndinterp

    return dask_image.ndinterp.rotate(array, 30, order=1, output_chunks=(256, 256, 256))


def _check_rotated(result, source):
    expected = scipy.ndimage.rotate(source[:, :, 20], 30, order=1)
    assert abs(result[:, :, 20].astype(int) - expected).max() <= 1


def _pyramid_in_dask():
    import dask.array
    import ngff_zarr
    import zarr

    def work():
        image = ngff_zarr.to_ngff_image(dask.array.from_zarr("x.zarr", chunks=(16, -1, -1)), "zyx")
        levels = ngff_zarr.to_multiscales(
            image, [2, 4, 8], ngff_zarr.Methods.ITKWASM_BIN_SHRINK, (16, 256, 256)
        )
        codec = zarr.codecs.BloscCodec(cname="zstd", clevel=2, shuffle="shuffle")
        ngff_zarr.to_ngff_zarr(str(OUT / "y.ome.zarr"), levels, "0.5", compressors=codec)

    return work


def _check_pyramid(result, source):
    import ngff_zarr

    levels, corner = ngff_zarr.from_ngff_zarr(str(OUT / "y.ome.zarr")).images, source[:8, :8, :8]
    np.testing.assert_array_equal(levels[0].data[:8, :8, :8], corner)
    np.testing.assert_allclose(levels[3].data[0, 0, 0], corner.mean(), atol=2)


def _corners(shape):
    return np.random.default_rng(0).integers(0, np.array(shape) - 64, (BOXES, 3)).tolist()


def _boxes(data, **_):
    corners = _corners(data.shape)[dn.mpi_rank() :: dn.mpi_size()]
    return [np.asarray(data[z : z + 64, y : y + 64, x : x + 64])[-1, -1, -1] for z, y, x in corners]


def _boxes_in_dask():
    import dask.array

    return lambda: _boxes(dask.array.from_zarr("x.zarr"))


def _check_boxes(result, source):
    assert result == [source[z + 63, y + 63, x + 63] for z, y, x in _corners(source.shape)[::2]]


def _epoch(source, **_):
    loader = dn.Loader({"x": source}, BATCH, shuffle=True)
    return [(batch.index, batch["x"][:, 0, 0].copy()) for batch in loader]


def _epoch_by_hand(data):
    order = np.random.default_rng(0).permutation(len(data))
    batches = [
        np.sort(order[n : n + BATCH][dn.mpi_rank() :: dn.mpi_size()]) for n in range(0, len(data), BATCH)
    ]
    return [(rows, np.stack([data[row] for row in rows.tolist()])[:, 0, 0].copy()) for rows in batches]


def _check_epoch(result, source):
    rows, corners = map(np.concatenate, zip(*result, strict=True))
    assert len(set(rows.tolist())) == len(source) // 2
    np.testing.assert_array_equal(corners[:500], [source[row, 0, 0] for row in rows[:500].tolist()])


def gaussian(name, work, most, volume, dtype="u2", blocks=(64, 512, 512)):
    by_scipy = functools.partial(scipy.ndimage.gaussian_filter, sigma=2, output=dtype)
    operation = functools.partial(ndimage.gaussian_filter, sigma=2, name="y", dtype=dtype)
    chunks = volume.chunks if volume.chunks == CUBE else (1, *blocks[1:])
    by_dask = on_dask(_in_dask_image("gaussian_filter", dtype, 2), blocks, chunks, bool(volume.compression))
    by_hand = slabs(by_scipy, 8, dtype, 16 if volume.shape == VOLUME else 512, whole_chunks=False)
    check = near_the_middle(by_scipy, 8, 1e-5 * (dtype == "f4"))
    return job(name, work, most, volume, operation, check, *([] if volume.file else [by_dask, by_hand]))


def spread(name, work, most, volume, blocks):
    peers = on_dask(lambda a: a.std(axis=0), blocks), by_hand(_std_by_hand)
    return job(name, work, most, volume, lambda x, **_: x.std(axis=0), along_the_frames(np.std), *peers)


def median(name, work, most, volume):
    peers = on_dask(lambda a: np.median(a, axis=0), (-1, 32, -1)), by_hand(_median_by_hand)
    operation, check = lambda x, **_: x.median(axis=0), along_the_frames(np.median)
    return job(name, work, most, volume, operation, check, *([] if volume.file else peers))


def sinograms(name, work, most, volume):
    operation = functools.partial(dn.Dataset.copy, name="y", chunks=(-1, 1, -1))
    chunks, compressed = (VOLUME[0], 1, VOLUME[2]), bool(volume.compression)
    by_dask = on_dask(lambda a: a, (-1, 64, -1), chunks, compressed)
    own_files = by_hand(_sinograms_by_hand, lambda _: dn.open(OUT / "0.h5"))
    return job(name, work, most, volume, operation, _check_sinograms, by_dask, own_files)


def _doubled(block):
    return block * 2 + 1


FRAMES, CUBES, PACKED = Volume(), Volume(chunks=CUBE), Volume(compression="zstd")
ROWS, SMALL_PLANES = Volume((131072, 128, 128), None), Volume((32768, 256, 256))
LONG = Volume((1 << 25, 64), None)
OWN_HDF5, OWN_TIFF = Volume(chunks=(1, 256, 256), file="own.h5"), Volume(file="own.tif")
_SLAB = (8, -1, -1)

JOBS = [
    job(
        "sum",
        "sum()",
        (1.1, 1.5),
        FRAMES,
        lambda x, **_: x.sum(),
        _check_sum,
        on_dask(lambda a: a.sum(), _SLAB),
        by_hand(_sum_by_hand),
    ),
    spread("std", "std(axis=0)", (1.1, 2.5), FRAMES, (4, -1, -1)),
    median("median", "median(axis=0)", (1.2, 8), FRAMES),
    job(
        "map",
        "map of x * 2 + 1",
        (1.1, 1.3),
        FRAMES,
        functools.partial(dn.Dataset.map, func=_doubled, name="y"),
        near_the_middle(_doubled, 0),
        on_dask(_doubled, _SLAB, (1, *VOLUME[1:])),
        slabs(_doubled, 0, "u2", 1),
    ),
    gaussian("gaussian", "Gaussian, sigma 2, to float32", (1.1, 1.3), FRAMES, "f4"),
    gaussian("gaussian-uint16", "the same to uint16", (1.15, 2), FRAMES),
    job(
        "chain",
        "median 3³, Gaussian, gradient magnitude, threshold",
        (1.2, 5),
        FRAMES,
        lambda x, **output: chain(x, ndimage).copy("y", **output),
        _check_chain,
        on_dask(_chain_in_dask, (64, 512, 512), (1, 512, 512)),
        slabs(functools.partial(chain, output="f4"), 13, bool, 4),
    ),
    sinograms("sinograms", "frames to sinograms", (1.2, 1.5), FRAMES),
    job(
        "label",
        "label of a threshold, to zstd",
        (1.3, 5),
        FRAMES,
        lambda x, **output: ndimage.label(x > 1300, name="y", compression="zstd", **output)[0],
        _check_labels,
        on_dask(_labels_in_dask, (64, 512, 512), (1, 512, 512)),
    ),
    job(
        "rotate",
        "rotate by 30° across the frames, order 1",
        (1.3, 2.5),
        FRAMES,
        functools.partial(ndimage.rotate, angle=30, order=1, name="y"),
        _check_rotated,
        on_dask(_rotated_in_dask, (64, 512, 512), (256, 256, 256)),
    ),
    job(
        "pyramid",
        "four levels of OME-Zarr",
        (1.1, 3),
        FRAMES,
        lambda x, **_: x.export(OUT / "y.ome.zarr", levels=4),
        _check_pyramid,
        Contender(_pyramid_in_dask),
    ),
    gaussian("gaussian-cubes", "Gaussian to uint16, in 64³ chunks", (1.15, 2), CUBES),
    job(
        "boxes",
        "1,000 random 64³ boxes of those",
        (4.8, 7),
        CUBES,
        _boxes,
        _check_boxes,
        Contender(_boxes_in_dask, 2),
        by_hand(_boxes),
        reads=BOXES * 2 * 64**3,
    ),
    median("median-zstd", "median(axis=0) of zstd frames", (4.7, 15), PACKED),
    gaussian("gaussian-zstd", "Gaussian to uint16, zstd in and out", (1.15, 10), PACKED),
    sinograms("sinograms-zstd", "frames to sinograms, zstd in and out", (3.1, 4), PACKED),
    job(
        "epoch",
        "a shuffled epoch of 32 KiB rows",
        (1.2, 3),
        ROWS,
        _epoch,
        _check_epoch,
        None,
        by_hand(_epoch_by_hand),
    ),
    gaussian(
        "small-planes", "Gaussian to uint16, of 32,768 frames of 256²", None, SMALL_PLANES, "u2", (256,) * 3
    ),
    spread("small-planes-std", "std(axis=0) of those", None, SMALL_PLANES, (256, -1, -1)),
    spread("long-std", "std(axis=0) of 34 million rows of 64", None, LONG, (1 << 18, -1)),
    gaussian("own-hdf5", "Gaussian to uint16, of h5py's file in 1x256² chunks", None, OWN_HDF5),
    median("own-hdf5-median", "median(axis=0) of that", None, OWN_HDF5),
    gaussian("own-tiff", "Gaussian to uint16, of a TIFF stack", None, OWN_TIFF),
    median("own-tiff-median", "median(axis=0) of that", None, OWN_TIFF),
]
