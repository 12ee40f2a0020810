"""`demo`: a Gaussian as one filter and as a pass per axis, beside SciPy's."""

import functools
import math
import os
import time
from argparse import Namespace

import numpy as np

from dosna_like import ndimage
from dosna_like._cli import pictures, places, report
from dosna_like._comm import ALONE, group_of
from dosna_like._comm.helpers import MpiTimer
from dosna_like._dataset import Cluster, Expression, Pool, arguments
from dosna_like.base.grid import MIB, Array, Region, Shape, extent, size_text
from dosna_like.io import coherence
from dosna_like.io.blobs import check_local, is_s3

_TOLERANCE = 1e-5  # Of the largest value; float32 rounding stays far below it.
_MOST_CHECKED = 256 * MIB  # Cells. SciPy needs them all in the memory of one rank.
_BODIES = (  # Ellipsoids: centre, radii, and the density that each adds.
    ((0.0, 0.0, 0.0), (0.90, 0.90, 0.72), 1.0),
    ((0.0, 0.0, 0.0), (0.84, 0.84, 0.66), -0.6),
    ((0.0, -0.1, -0.25), (0.35, 0.40, 0.14), -0.3),
    ((0.0, -0.1, 0.25), (0.30, 0.30, 0.11), -0.3),
    ((0.1, 0.45, 0.0), (0.30, 0.20, 0.25), 0.25),
    ((0.0, -0.62, -0.1), (0.06, 0.05, 0.05), 0.3),
    ((0.0, -0.62, 0.08), (0.04, 0.03, 0.03), 0.3),
)


def run(given: Namespace) -> int:
    if given.source and given.size is not None:
        raise ValueError("--size is that of the phantom, so it cannot go with a file")
    if not given.sigma > 0:
        raise ValueError(f"--sigma must be positive, not {given.sigma}")
    source = places.open_dataset(given.source, given) if given.source else None
    if source and not (source.ndim and source.size):
        raise ValueError(f"there is nothing to smooth in {given.source}: it is {report.summary(source)}")
    store = os.path.join(given.output, "store")
    if is_s3(store):  # The picture stays here.
        given.output, given.backend = "demo-output", "zarr" if given.backend == "hdf5" else given.backend
    group_of().first(lambda: coherence.make_folders(check_local(given.output)))
    with places.cluster_at(store, given, backend=given.backend) as cluster:
        pool = cluster.create_pool("demo", exist_ok=True)
        with MpiTimer() as loading:
            volume = _load(pool, source, given)
        report.say(
            f"{given.source or 'A noisy phantom'}: {report.summary(volume)}, {size_text(volume.nbytes)}, "
            f"in chunks of {report.shape_text(volume.chunks)}; loaded in {loading.time:.2f} s",
            f"Backend {given.backend}; ranks {group_of().size}; threads per rank {volume._context.threads}",
        )
        agrees = _compare(pool, volume, given.sigma)
        _draw(volume, pool["smooth"], given)
    return 0 if agrees else 1


def _load(pool: Pool, source: Expression | None, given: Namespace) -> Expression:
    if source:
        return pool.create_dataset("volume", data=source, chunks=given.chunks, overwrite=True)
    shape = arguments.as_shape(arguments.per_axis(given.size or 256, 3, "--size"), "--size", 1)
    phantom = functools.partial(_phantom, shape)
    return pool.generate("volume", shape, np.float32, phantom, chunks=given.chunks, overwrite=True)


def _phantom(shape: Shape, region: Region) -> Array:
    axes = np.ix_(*(np.linspace(-1, 1, n, dtype="f4")[part] for n, part in zip(shape, region, strict=True)))
    noise = np.random.default_rng([part.start for part in region])
    block = 0.2 * noise.standard_normal(extent(region), np.float32)
    for centre, radii, density in _BODIES:
        block[sum(((x - c) / r) ** 2 for x, c, r in zip(axes, centre, radii, strict=True)) < 1] += density
    return block


def _load_kernels(volume: Expression) -> None:
    """A process's first filter loads kernels, and the very first compiles them. That is not to be timed."""
    with Cluster("warm-up", backend="memory", comm=ALONE) as cluster:
        plane: Expression = cluster.create_pool("warm-up").create_dataset("plane", (1, 256), volume.dtype)
        for name in ("from the input's type", "from the result's"):
            plane = ndimage.gaussian_filter(plane, name, 1)


def _compare(pool: Pool, volume: Expression, sigma: float) -> bool:
    _load_kernels(volume)
    for name in sorted({"smooth", *(f"pass{axis}" for axis in range(volume.ndim))} & set(pool)):
        pool.del_dataset(name)
    with MpiTimer() as once:
        smooth = ndimage.gaussian_filter(volume, "smooth", sigma)
    with MpiTimer() as in_turn:
        passed = volume
        for axis in range(volume.ndim):
            passed = ndimage.gaussian_filter1d(passed, f"pass{axis}", sigma, axis)
    planes = min(len(volume), max(1, _MOST_CHECKED // math.prod(volume.shape[1:])))
    seconds, *errors = group_of().first(lambda: _scipy(volume, sigma, planes, [smooth, passed]))
    rows = [[f"Gaussian, sigma {sigma:g}", "seconds", "against SciPy", "largest error"]]
    labels = f"one {volume.ndim}-D filter", f"{volume.ndim} passes of 1-D"
    for label, timer, error in zip(labels, (once, in_turn), errors, strict=True):
        speed = f"{seconds / timer.time:.1f}x as fast" if planes == len(volume) else ""
        rows.append([label, f"{timer.time:.3f}", speed, f"{error:.1e}"])
    part = "" if planes == len(volume) else f", first {planes} planes"
    rows.append([f"SciPy, one core, in memory{part}", f"{seconds:.3f}", ""])
    agrees = all(error <= _TOLERANCE for error in errors)
    verdict = "Both equal SciPy's result to rounding." if agrees else "A result DIFFERS from SciPy's."
    report.say("", *report.columns(rows), "", f"{verdict} Errors are relative to the largest value.")
    return agrees


def _scipy(volume: Expression, sigma: float, planes: int, results: list[Expression]) -> list[float]:
    """SciPy's time for the first planes, and then how far each result is from its answer."""
    from scipy.ndimage import gaussian_filter

    data, started = volume[: planes + math.ceil(4 * sigma) + 1], time.perf_counter()
    expected = gaussian_filter(data, sigma, output=results[0].dtype)[:planes]
    seconds, finite = time.perf_counter() - started, np.isfinite(expected)
    scale = float(abs(expected).max(initial=0, where=finite)) or 1
    with np.errstate(invalid="ignore"):
        errors = [abs(each[:planes] - expected).max(initial=0, where=finite) for each in results]
    return [seconds, *(float(error) / scale for error in errors)]


def _draw(volume: Expression, smooth: Expression, given: Namespace) -> None:
    path = os.path.join(given.output, "demo.png")
    middle = pictures.middle_slice(dict(enumerate(volume.shape)))
    panels = {"before": (volume, middle), f"after, sigma {given.sigma:g}": (smooth, middle)}
    title = f"The middle slice of {os.path.basename(given.source or 'a noisy phantom')}"
    try:
        pictures.save(path, title, panels, limits=None, labels=False, overwrite=True)
    except ImportError as error:
        report.say(f"No picture: {error}")
    else:
        report.say(f"The picture is {path}")
