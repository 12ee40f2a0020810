"""The two ways a filter becomes a source: as separable passes, or through SciPy with a window."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._errors import warn
from dosna_like._grid import MIB, Shape, size_text
from dosna_like._handles.arguments import per_axis
from dosna_like._handles.dataset import Dataset
from dosna_like._handles.expression import derived
from dosna_like._handles.writing import Options, check_unnamed, chosen_chunks
from dosna_like._sources.derived import derived_layout
from dosna_like._system import host
from dosna_like.ndimage import _general, _parameters
from dosna_like.ndimage._general import ThroughScipy
from dosna_like.ndimage._ranking import RANKING
from dosna_like.ndimage._separable import AxisPass, Separable, halo_of
from dosna_like.storage import Layout, Source

REQUIRED: Any = type("Required", (), {"__repr__": lambda self: "<required>"})()
"""The default of a parameter that has none, but follows `name`, which has."""


def result_of(
    verb: str,
    ds: Dataset,
    name: str | None,
    output: Options,
    given: Options,
    make: Callable[[Source], Source],
) -> Dataset:
    """`make(source)`: stored under `name`, or else as an expression. `given` are SciPy's arguments."""
    if not isinstance(ds, Dataset):
        raise TypeError(f"{verb} takes a Dataset, not {type(ds).__name__}; wrap an array with dn.asdataset")
    if not isinstance(name, str | None):
        raise TypeError(
            f"the second argument of {verb} is the result's name, which must be text, not "
            f"{type(name).__name__}; for an expression, pass the filter's arguments by keyword"
        )
    for missing in (key for key, value in given.items() if value is REQUIRED):
        raise TypeError(f"{verb}() needs the argument {missing!r}")
    if name is None:
        check_unnamed(verb, output)
        return derived(verb + "({})", make, [ds])
    rest = {key: value for key, value in output.items() if key != "dtype"}  # `make` sees to the type.
    return ds._stored(verb, name, rest, [given, output.get("dtype")], lambda job: make(ds._sources(job)[0]))


def separable(
    verb: str,
    ds: Dataset,
    name: str | None,
    output: Options,
    given: Options,
    plan: Callable[[int], Sequence[AxisPass | None]],
    fallback: Callable[[Options], _general.Filter] | None = None,
) -> Dataset:
    """`plan` gives the passes for a number of axes. `fallback` takes `given`, if SciPy has no such filter."""

    def make(source: Source) -> Source:
        own, ndim = _checked(verb, source, output, given), len(source.layout.shape)
        passes, dtype = [each for each in plan(ndim) if each], source.layout.dtype
        run = fallback(own) if fallback else _general.scipy_filter(verb, own)
        real = dtype.kind != "c" and not any(
            map(np.iscomplexobj, [own["cval"], *(p.weights for p in passes)])
        )
        natural = dtype.newbyteorder("=") if dtype.kind == "f" else np.dtype(np.float32)
        layout = _layout(verb, source, output, natural if real else _general.result_type(run, source))
        modes = [
            next((each.mode for each in passes if each.axis == axis), "constant") for axis in range(ndim)
        ]
        if real and passes and layout.dtype.kind == "f":
            return Separable(source, layout, passes, modes, own["cval"])
        # SciPy truncates an integer result after each pass, so only its own arithmetic gives its answer.
        kernels = [each.weights for each in passes]
        return ThroughScipy(source, layout, halo_of(passes, ndim), modes, verb, run, own, kernels)

    return result_of(verb, ds, name, output, given, make)


def windowed(verb: str, ds: Dataset, name: str | None, output: Options, given: Options) -> Dataset:
    """`given` are SciPy's arguments, with a window in `weights`, `footprint` or `size`."""

    def make(source: Source) -> Source:
        own, shape = _checked(verb, source, output, given), source.layout.shape
        size, kernel = own.get("size"), own.get("weights", own.get("footprint"))
        if (size is None) == (kernel is None):
            raise ValueError(f"{verb} needs {'weights' if 'weights' in own else 'either size or footprint'}")
        axes = _parameters.as_axes(own["axes"], len(shape))
        window = size if kernel is None else np.shape(kernel)
        halo = _parameters.window_halo(window, own["origin"], axes, len(shape))
        modes = _parameters.window_modes(own["mode"], axes, len(shape))
        table = _table_bytes(verb, window, kernel, shape, {axis: modes[axis] for axis in sorted(axes)})
        run = _general.scipy_filter(verb, own)
        layout = _layout(verb, source, output, _general.result_type(run, source))
        kernels = (
            [np.asarray(kernel, complex if np.iscomplexobj(kernel) else float)] if "weights" in own else []
        )
        return ThroughScipy(source, layout, halo, modes, verb, run, own, kernels, table)

    return result_of(verb, ds, name, output, given, make)


def _checked(verb: str, source: Source, output: Options, given: Options) -> Options:
    """The arguments as the filter's own, since an expression uses them later."""
    own = source.layout.dtype
    for dtype in (own, own if output.get("dtype") is None else np.dtype(output["dtype"])):
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise TypeError(f"{verb} is not defined for the type {dtype}")
    if np.ndim(given["cval"]) or np.asarray(given["cval"]).dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, not {given['cval']!r}")
    return copy.deepcopy(given)


def _layout(verb: str, source: Source, output: Options, natural: np.dtype[Any]) -> Layout:
    """As in SciPy, a real `dtype=` for a complex result gives way to a complex type that holds it."""
    like, dtype = source.layout, natural if output.get("dtype") is None else np.dtype(output["dtype"])
    if natural.kind == "c" and dtype.kind != "c":
        asked, dtype = dtype, np.promote_types(dtype, np.complex64)
        warn(
            f"{verb} has a complex result, so it is stored as {dtype} and not as {asked}; "
            "pass a complex dtype=, or take the real part with .expr.real"
        )
    return derived_layout(like, like.shape, dtype, chosen_chunks(output, like.shape, like.chunks))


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
