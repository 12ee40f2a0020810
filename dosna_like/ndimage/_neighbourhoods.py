"""The sources for filters with an N-D window: a compiled kernel where one serves, and otherwise SciPy."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._base.grid import MIB, Array, Shape, padded, size_text
from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import Options
from dosna_like._graph.losses import exact_scalar
from dosna_like._system import host
from dosna_like.ndimage import _parameters
from dosna_like.ndimage._correlation import Correlation
from dosna_like.ndimage._extremes import ExtremeFilter
from dosna_like.ndimage._flat_blocks import Window
from dosna_like.ndimage._general import NonFlatMorphology, ThroughScipy, result_type, scipy_filter, supported
from dosna_like.ndimage._medians import LARGEST_NETWORK, RankFilter
from dosna_like.ndimage._parameters import as_axes, as_mode, as_window, window_lengths
from dosna_like.ndimage._running import own_arguments, result_layout, result_of
from dosna_like.storage import Layout, Source

_LEAST_WEIGHT = np.finfo(np.float64).eps  # SciPy skips the weights that are no larger.


def windowed(
    verb: str,
    ds: Expression,
    output: Options,
    given: Options,
    build: Callable[..., Source],
    **settings: Any,
) -> Expression:
    """The result of `build(verb, source, output, arguments, **settings)`."""

    def make(source: Source) -> Source:
        return build(verb, source, output, own_arguments(verb, source, output, given), **settings)

    return result_of(verb, ds, output, given, make)


def ranks(verb: str, source: Source, output: Options, own: Options, rank_in: Callable[[int], int]) -> Source:
    """`rank_in` gives the rank for a window of so many cells."""
    footprint, lengths, axes = _footprint(verb, source, own)
    as_mode(own["mode"])
    window = as_window(lengths, footprint, own["origin"], axes, len(source.layout.shape))
    rank = rank_in(window.size)
    arguments = {key: value for key, value in own.items() if key != "percentile"} | {"rank": rank}
    safe = _through_scipy(verb, "rank_filter", source, output, arguments, lengths, footprint)
    if not (common := _for_selecting(safe, window, own["cval"])):
        return safe
    if rank in (0, window.size - 1):
        return ExtremeFilter(*common, largest=rank > 0)
    # Along a single axis, SciPy's time grows only with the logarithm of the window.
    long_line = len(window.shape) == 1 and window.footprint is None and window.size > LARGEST_NETWORK
    return safe if long_line or _dwarfs(window, source) else RankFilter(*common, rank=rank)


def extremes(verb: str, source: Source, output: Options, own: Options, largest: bool) -> Source:
    footprint, lengths, axes = _footprint(verb, source, own)
    kind = "maximum_filter" if largest else "minimum_filter"
    safe = _through_scipy(verb, kind, source, output, own, lengths, footprint)
    separable = footprint is None or footprint.all()
    window = as_window(lengths, footprint, own["origin"], axes, len(safe.halo), separable)
    common = _for_selecting(safe, window, own["cval"])
    if not common or (not separable and _dwarfs(window, source)):
        return safe
    return ExtremeFilter(*common, largest=largest)


def grey(verb: str, source: Source, output: Options, own: Options, dilates: bool) -> Source:
    """An erosion or a dilation."""
    own = dict(own)
    if (structure := own.pop("structure")) is not None:
        return _non_flat(verb, source, output, own, np.asarray(structure, float), dilates)
    if dilates:
        footprint, lengths, _ = _footprint(verb, source, own)
        own["footprint"] = None if footprint is None else np.flip(footprint)
        own["origin"] = _parameters.mirrored_origins(lengths, own["origin"])
    return extremes(verb, source, output, own, dilates)


def _non_flat(
    verb: str, source: Source, output: Options, own: Options, structure: Any, dilates: bool
) -> Source:
    if own["size"] is not None:
        raise ValueError(f"{verb} takes its window from structure, so it takes no size beside it")
    if not np.isfinite(structure).all():
        raise ValueError("structure must be finite; leave cells out of the window with footprint=")
    if own["footprint"] is None:
        own = {**own, "footprint": np.ones(structure.shape, bool)}
    footprint, lengths, _ = _footprint(verb, source, own)
    if lengths != structure.shape:
        raise ValueError(f"footprint has shape {lengths}, but structure has shape {structure.shape}")
    kind = "grey_dilation" if dilates else "grey_erosion"
    return _through_scipy(verb, kind, source, output, {**own, "structure": structure}, lengths, footprint)


def weighted_sums(verb: str, source: Source, output: Options, own: Options) -> Source:
    """SciPy's `convolve` or `correlate`, as `verb` says."""
    if own["weights"] is None:
        raise ValueError(f"{verb} needs weights")
    weights = np.asarray(own["weights"], complex if np.iscomplexobj(own["weights"]) else float)
    ndim = len(source.layout.shape)
    axes = as_axes(own["axes"], ndim)
    lengths = window_lengths(weights.shape, len(axes))
    safe = _through_scipy(verb, verb, source, output, own, lengths, weights)
    taken, dtype = abs(weights) > _LEAST_WEIGHT, safe.layout.dtype
    if not taken.any() or dtype.kind in "bc" or dtype.char == "e" or (dtype.kind, dtype.itemsize) == ("u", 8):
        return safe
    window, weights = as_window(lengths, taken, own["origin"], axes, ndim), weights[taken]
    if _dwarfs(window, source):
        return safe
    if verb == "convolve":
        window, weights = window.mirrored(), weights[::-1].copy()
    return correlated(source, safe.layout, window, safe.modes, own["cval"], weights)


def correlated(
    source: Source, layout: Layout, window: Window, modes: Sequence[str], cval: Any, weights: Array
) -> Source:
    """A `Correlation`, in the input's type if that holds `cval`."""
    cell, cval = supported(source.layout.dtype), cval if _meets_cval(window, modes) else 0
    cell = cell if _is_exact(cval, cell) else np.dtype(np.float64)
    return Correlation(source, layout, window, modes, cval, cell, weights=weights)


def _footprint(verb: str, source: Source, own: Options) -> tuple[Any, Shape, Shape]:
    """The footprint or None, the window's lengths, and the axes that it has."""
    axes = as_axes(own["axes"], len(source.layout.shape))
    if (own["size"] is None) == (own["footprint"] is None):
        raise ValueError(f"{verb} needs either size or footprint")
    if own["footprint"] is None:
        return None, window_lengths(own["size"], len(axes)), axes
    footprint = _parameters.as_footprint(own["footprint"], "footprint")
    return footprint, window_lengths(footprint.shape, len(axes)), axes


def _through_scipy(
    verb: str, kind: str, source: Source, output: Options, own: Options, lengths: Shape, kernel: Any
) -> ThroughScipy:
    """SciPy's filter `kind`. Making it has SciPy check the arguments, so the kernels start from it too."""
    shape = source.layout.shape
    axes = as_axes(own["axes"], len(shape))
    halo = _parameters.window_halo(lengths, own["origin"], axes, len(shape))
    modes = _parameters.window_modes(own["mode"], axes, len(shape))
    cells = math.prod(lengths) if kernel is None else int(np.count_nonzero(kernel))
    by_lines = kind in ("minimum_filter", "maximum_filter") or (kind == "rank_filter" and len(shape) == 1)
    table = 0
    if not (by_lines and cells == math.prod(lengths)):
        table = _table_bytes(verb, lengths, cells, shape, {axis: modes[axis] for axis in sorted(axes)})
    run = scipy_filter(kind, own)
    layout = result_layout(verb, source, output, result_type(run, source))
    maker = NonFlatMorphology if "structure" in own else ThroughScipy
    return maker(source, layout, halo, modes, kind, run, own, [kernel] if "weights" in own else [], table)


def _table_bytes(verb: str, lengths: Shape, cells: int, shape: Shape, modes: Mapping[int, str]) -> int:
    """SciPy lists the offsets of a window's cells, once for each way that the window can cross an edge."""
    crossings = math.prod(
        min(length, shape[axis]) if mode == "constant" else length
        for length, (axis, mode) in zip(lengths, modes.items(), strict=True)
    )
    if (nbytes := 8 * cells * crossings) > MIB and nbytes > host.rank_memory():
        raise MemoryError(
            f"{verb} needs about {size_text(nbytes)} for a window of {lengths}, but this rank has "
            f"{size_text(host.rank_memory())} of memory; choose a smaller window"
        )
    return nbytes


def _for_selecting(safe: ThroughScipy, window: Window, cval: Any) -> tuple[Any, ...] | None:
    """The arguments of a `WindowFilter` that picks one of a window's values, unless a type might lose it."""
    (source,), dtype = safe.inputs, safe.layout.dtype
    own, cval = source.layout.dtype.newbyteorder("="), cval if _meets_cval(window, safe.modes) else 0
    if own == dtype and own.kind == "f" and abs(cval) <= float(np.finfo(own).max):
        cval = own.type(cval)  # Rounding keeps the order, so it may come first.
    if not (np.can_cast(own, dtype) and dtype.kind != "c" and _is_exact(cval, own)):
        return None
    return source, safe.layout, window, safe.modes, cval, supported(own)


def _dwarfs(window: Window, source: Source) -> bool:
    """Whether a large window is so much wider than the data that a kernel would work mostly on padding."""
    rows = source.layout.shape[1:]
    return window.size > LARGEST_NETWORK and math.prod(padded(rows, window.halo[1:])) > 32 * math.prod(rows)


def _meets_cval(window: Window, modes: Sequence[str]) -> bool:
    return any(mode == "constant" and length > 1 for mode, length in zip(modes, window.shape, strict=True))


def _is_exact(value: Any, dtype: np.dtype[Any]) -> bool:
    try:
        held = exact_scalar(value, dtype, "cval").item()
    except ValueError:
        return False
    return bool(held == np.asarray(value).item() or math.isnan(held))
