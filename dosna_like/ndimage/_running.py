"""The two ways a filter becomes a dataset: as separable passes, or through SciPy with a window."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._compute.output import Output
from dosna_like._errors import warn
from dosna_like._grid import MIB, Shape, size_text
from dosna_like._handles.arguments import per_axis
from dosna_like._handles.dataset import Dataset, built
from dosna_like._handles.writing import Writing, writing
from dosna_like._system import host
from dosna_like.ndimage import _arguments, _general, _separable
from dosna_like.ndimage._ranking import RANKING
from dosna_like.ndimage._separable import Pass
from dosna_like.storage import Source

Options = Mapping[str, Any]


@contextlib.contextmanager
def _filtering(
    ds: Dataset, verb: str, name: str, output: Options, given: Options
) -> Iterator[tuple[Writing, Source]]:
    if not isinstance(ds, Dataset):
        raise TypeError(f"{verb} takes a Dataset, not {type(ds).__name__}; wrap an array with dn.asdataset")
    with writing(ds._home, verb, name, output, ds, given) as write:
        for dtype in (ds.dtype, ds.dtype if output.get("dtype") is None else np.dtype(output["dtype"])):
            if dtype.kind not in "biufc" or dtype.char in "gG":
                raise TypeError(f"{verb} is not defined for the type {dtype}")
        if np.ndim(given["cval"]) or np.asarray(given["cval"]).dtype.kind not in "biufc":
            raise TypeError(f"cval must be a number, not {given['cval']!r}")
        yield write, ds._input(write)


def separable(
    verb: str,
    ds: Dataset,
    name: str,
    output: Options,
    given: Options,
    plan: Callable[[int], Sequence[Pass | None]],
    fallback: _general.Filter | None = None,
) -> Dataset:
    """`plan` gives the passes for a number of axes. `given` are SciPy's arguments."""
    with _filtering(ds, verb, name, output, given) as (write, source):
        passes = [each for each in plan(ds.ndim) if each]
        run = fallback or _general.scipy_filter(verb, given)
        real = not any(
            map(np.iscomplexobj, [ds.fillvalue, given["cval"], *(each.weights for each in passes)])
        )
        default = ds.dtype.newbyteorder("=") if ds.dtype.kind == "f" else np.dtype(np.float32)
        wanted = _output(write, source, default if real else _general.result_type(run, source))
        assert wanted.dtype is not None
        if real and passes and wanted.dtype.kind == "f":
            return built(
                write, wanted, _separable.recipe(source, passes, given["cval"], wanted.dtype, wanted.chunks)
            )
        # SciPy truncates an integer result after each pass, so only its own arithmetic gives its answer.
        modes = {each.axis: each.mode for each in passes}
        how = _separable.halo_of(passes, ds.ndim), [modes.get(axis, "constant") for axis in range(ds.ndim)]
        kernels = [each.weights for each in passes]
        return built(write, wanted, _general.recipe(source, run, *how, wanted, given, kernels))


def windowed(verb: str, ds: Dataset, name: str, output: Options, given: Options) -> Dataset:
    """`given` are SciPy's arguments, with a window in `weights`, `footprint` or `size`."""
    with _filtering(ds, verb, name, output, given) as (write, source):
        size, kernel = given.get("size"), given.get("weights", given.get("footprint"))
        if (size is None) == (kernel is None):
            raise ValueError(
                f"{verb} needs {'weights' if 'weights' in given else 'either size or footprint'}"
            )
        axes = _arguments.as_axes(given["axes"], ds.ndim)
        window = size if kernel is None else np.shape(kernel)
        halo = _arguments.window_halo(window, given["origin"], axes, ds.ndim)
        modes = _arguments.window_modes(given["mode"], axes, ds.ndim)
        table = _table_bytes(verb, window, kernel, ds.shape, {axis: modes[axis] for axis in sorted(axes)})
        run = _general.scipy_filter(verb, given)
        wanted = _output(write, source, _general.result_type(run, source))
        kernels = (
            [np.asarray(kernel, complex if np.iscomplexobj(kernel) else float)] if "weights" in given else []
        )
        return built(write, wanted, _general.recipe(source, run, halo, modes, wanted, given, kernels, table))


def _output(write: Writing, source: Source, natural: np.dtype[Any]) -> Output:
    """As in SciPy, a real `dtype=` for a complex result gives way to a complex type that holds it."""
    asked = write.options.get("dtype")
    if natural.kind == "c" and asked is not None and np.dtype(asked).kind != "c":
        promoted = np.promote_types(asked, np.complex64)
        warn(
            f"{write.job.call} has a complex result, so it is stored as {promoted} and not as "
            f"{np.dtype(asked)}; pass a complex dtype=, or take the real part with map"
        )
        write = write._replace(options={**write.options, "dtype": promoted})
    return write.like(source.layout, natural)


def _table_bytes(verb: str, window: Any, kernel: Any, shape: Shape, modes: Mapping[int, str]) -> int:
    """SciPy lists the offsets of a window's cells, once for each way that the window can cross an edge."""
    sizes = [int(size) for size in per_axis(window, len(modes), "size")]
    cells = math.prod(sizes) if kernel is None else int(np.count_nonzero(kernel))
    solid = cells == math.prod(sizes)
    if solid and verb in RANKING and (verb != "median_filter" or len(shape) == 1):
        return 0  # These run along one axis at a time.
    crossings = math.prod(
        min(size, shape[axis]) if mode == "constant" else size
        for size, (axis, mode) in zip(sizes, modes.items(), strict=True)
    )
    if (nbytes := 8 * cells * crossings) > MIB and nbytes > host.rank_memory():
        raise MemoryError(
            f"{verb} needs about {size_text(nbytes)} for a window of {tuple(sizes)}, but this rank has "
            f"{size_text(host.rank_memory())} of memory; choose a smaller window"
        )
    return nbytes
