"""The sources for separable filters, and for those that join a separable filter for each axis."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import Options
from dosna_like.ndimage._combined import Combination
from dosna_like.ndimage._flat_blocks import Window
from dosna_like.ndimage._general import Filter, ThroughScipy, result_type, scipy_filter
from dosna_like.ndimage._neighbourhoods import correlated
from dosna_like.ndimage._parameters import as_axes, as_modes, window_modes
from dosna_like.ndimage._running import own_arguments, result_layout, result_of
from dosna_like.ndimage._separable import AxisPass, Separable, halo_of
from dosna_like.storage import Layout, Source

Passes: TypeAlias = Sequence[AxisPass | None]


def separable(
    verb: str,
    ds: Expression,
    output: Options,
    given: Options,
    plan: Callable[[int], Passes],
    fallback: Callable[[Options], Filter] | None = None,
) -> Expression:
    """`plan` gives the passes for a number of axes. `fallback` takes `given`, if SciPy has no such filter."""

    def make(source: Source) -> Source:
        own, passes = own_arguments(verb, source, output, given), plan(len(source.layout.shape))
        run = fallback(own) if fallback else scipy_filter(verb, own)
        layout = result_layout(verb, source, output, _natural_type(source, passes, run, own["cval"]))
        return _in_passes(source, layout, passes, verb, run, own)

    return result_of(verb, ds, output, given, make)


def joined_over_axes(
    verb: str,
    ds: Expression,
    output: Options,
    given: Options,
    term: Callable[[Options, int, int, str], tuple[str, Options, Passes]],
    join: type[Combination],
    shortcut: Callable[[Source, Layout, Options], Source | None] | None = None,
) -> Expression:
    """`term(given, ndim, axis, mode)` gives a separable filter of SciPy's: its name, arguments and passes.

    `shortcut` may give a faster source for the same values.
    """

    def make(source: Source) -> Source:
        own, ndim = own_arguments(verb, source, output, given), len(source.layout.shape)
        axes = as_axes(own["axes"], ndim)
        layout = result_layout(
            verb, source, output, _natural_type(source, [], scipy_filter(verb, own), own["cval"])
        )
        if shortcut and (faster := shortcut(source, layout, own)):
            return faster
        inner = dataclasses.replace(layout, dtype=np.dtype("f4")) if layout.dtype.char == "e" else layout
        terms = []
        for axis, mode in zip(axes, as_modes(own["mode"], len(axes)), strict=True):
            kind, arguments, passes = term(own, ndim, axis, mode)
            arguments = {**arguments, "mode": mode, "cval": own["cval"]}
            terms.append(_in_passes(source, inner, passes, kind, scipy_filter(kind, arguments), arguments))
        return (
            join(terms, layout)
            if terms
            else _in_passes(source, layout, [], verb, scipy_filter(verb, own), own)
        )

    return result_of(verb, ds, output, given, make)


def laplace_at_once(source: Source, layout: Layout, own: Options) -> Source | None:
    """One correlation with a cross. Only for float32, where its order of summing cannot be seen."""
    ndim = len(layout.shape)
    axes = as_axes(own["axes"], ndim)
    if layout.dtype != np.float32 or not 1 <= len(axes) <= 4:
        return None
    box = Window(tuple((1, 1) if axis in axes else (0, 0) for axis in range(ndim)))
    steps = abs(np.indices((3,) * len(axes)) - 1).sum(axis=0).reshape(box.shape)
    weights = np.where(steps[steps <= 1], 1.0, -2.0 * len(axes))
    modes = window_modes(own["mode"], axes, ndim)
    return correlated(source, layout, box._replace(footprint=steps <= 1), modes, own["cval"], weights)


def _natural_type(source: Source, passes: Passes, run: Filter, cval: Any) -> np.dtype[Any]:
    dtype = source.layout.dtype
    if dtype.kind == "c" or any(map(np.iscomplexobj, [cval, *(each.weights for each in passes if each)])):
        return result_type(run, source)
    return dtype.newbyteorder("=") if dtype.kind == "f" else np.dtype(np.float32)


def _in_passes(
    source: Source, layout: Layout, planned: Passes, name: str, run: Filter, own: Options
) -> Source:
    passes, ndim = [each for each in planned if each], len(layout.shape)
    modes = [next((each.mode for each in passes if each.axis == axis), "constant") for axis in range(ndim)]
    if passes and layout.dtype.kind == "f" and not np.iscomplexobj(own["cval"]):
        return Separable(source, layout, passes, modes, own["cval"])
    # SciPy truncates an integer result after each pass, so only its own arithmetic gives its answer.
    kernels = [each.weights for each in passes]
    return ThroughScipy(source, layout, halo_of(passes, ndim), modes, name, run, own, kernels)
