"""Minima and maxima, and grey and binary morphology."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._comm.wire import describe
from dosna_like._dataset.arguments import integer
from dosna_like._dataset.array import Expression
from dosna_like._graph.derived import placed
from dosna_like._graph.halo import Stencil, core, fill_outside, no_halo
from dosna_like.base.grid import Array, Region, at, relative, whole
from dosna_like.ndimage._calls import Input, Integers, image_filter, image_filter_like
from dosna_like.ndimage._combined import Difference
from dosna_like.ndimage._linear import uniform_filter
from dosna_like.ndimage._ranks import extremes
from dosna_like.ndimage._windows import as_footprint, cross, window_of
from dosna_like.storage import Layout, Source

Mask: TypeAlias = Expression | ArrayLike | None


@image_filter_like(uniform_filter)
def minimum_filter(
    input: Input, size: Integers | None = None, footprint: ArrayLike | None = None, **_: Any
) -> Source:
    """The minimum over a window, which is a box of `size` or the true cells of `footprint`.

    The result has the input's type, and is NaN where the window holds one.
    """
    return extremes(input, "minimum_filter")


@image_filter_like(minimum_filter)
def maximum_filter(input: Input, **_: Any) -> Source:
    """The maximum over a window, which is a box of `size` or the true cells of `footprint`.

    The result has the input's type, and is NaN where the window holds one.
    """
    return extremes(input, "maximum_filter")


@image_filter_like(minimum_filter)
def grey_erosion(
    input: Input,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    **_: Any,
) -> Source:
    """The minimum over a window, of the values less `structure` if that is given.

    The window is a box of `size`, the true cells of `footprint`, or all of `structure`. The result has the
    input's type, and is NaN where the window holds one.
    """
    return extremes(input, "grey_erosion")


@image_filter_like(grey_erosion)
def grey_dilation(input: Input, **_: Any) -> Source:
    """The maximum over the mirrored window, of the values plus `structure` if that is given.

    The arguments and the result are as for `grey_erosion`.
    """
    return extremes(input, "grey_dilation")


@image_filter_like(grey_erosion)
def grey_opening(input: Input, **_: Any) -> Source:
    """An erosion and then a dilation, which removes bright details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    return _in_turn(input, "grey_erosion", "grey_dilation")


@image_filter_like(grey_erosion)
def grey_closing(input: Input, **_: Any) -> Source:
    """A dilation and then an erosion, which removes dark details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    return _in_turn(input, "grey_dilation", "grey_erosion")


@image_filter_like(grey_erosion)
def white_tophat(input: Input, **_: Any) -> Source:
    """The input less its opening: the bright details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    opened = _in_turn(input, "grey_erosion", "grey_dilation")
    return _difference(input, [input.source, opened], opened.layout)


@image_filter_like(grey_erosion)
def black_tophat(input: Input, **_: Any) -> Source:
    """The closing less the input: the dark details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    closed = _in_turn(input, "grey_dilation", "grey_erosion")
    return _difference(input, [closed, input.source], closed.layout)


def _in_turn(input: Input, first: str, second: str) -> Source:
    return extremes(input._replace(source=extremes(input._replace(options={}), first)), second)


def _difference(input: Input, terms: Sequence[Source], layout: Layout) -> Source:
    given, asked = input.source.layout.dtype, layout.dtype
    if not np.can_cast(np.result_type(given, asked), asked, "same_kind"):
        raise TypeError(
            f"{input.verb} cannot give {asked} for {given}; "
            "leave dtype= out, and convert the result with astype"
        )
    return Difference(terms, layout)


@image_filter
def binary_erosion(
    input: Input,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: Mask = None,
    output: DTypeLike | None = None,
    border_value: int = 0,
    origin: Integers = 0,
    brute_force: bool = False,
    *,
    axes: Integers | None = None,
) -> Source:
    """True where all cells under `structure` are nonzero: by default, a cell and its face neighbours.

    It is repeated `iterations` times, at least once. Only cells where `mask` is true may change; the mask
    is a dataset or an array of the input's shape. `border_value` stands beyond the edges. `brute_force` only
    chooses between SciPy's algorithms, so it has no effect. The result is boolean.
    """
    return _Binary(input, dilates=False)


@image_filter_like(binary_erosion)
def binary_dilation(input: Input, **_: Any) -> Source:
    """True where any cell under the mirrored `structure` is nonzero.

    The arguments and the result are as for `binary_erosion`.
    """
    return _Binary(input, dilates=True)


@image_filter
def binary_opening(
    input: Input,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: DTypeLike | None = None,
    origin: Integers = 0,
    mask: Mask = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Integers | None = None,
) -> Source:
    """Erosions and then as many dilations, which removes small objects and thin bridges.

    The arguments and the result are as for `binary_erosion`.
    """
    return _Binary(input._replace(source=_Binary(input._replace(options={}), dilates=False)), dilates=True)


@image_filter_like(binary_opening)
def binary_closing(input: Input, **_: Any) -> Source:
    """Dilations and then as many erosions, which fills small holes and thin gaps.

    The arguments and the result are as for `binary_erosion`.
    """
    return _Binary(input._replace(source=_Binary(input._replace(options={}), dilates=True)), dilates=False)


class _Binary(Stencil):
    """Sets a cell if any cell of its window is set (`dilates`), or else if all are.

    All iterations are done on one block.
    """

    cell_bytes = 5

    def __init__(self, input: Input, dilates: bool) -> None:
        own, sources = input.arguments, [each for each in (input.source, input.mask) if each is not None]
        for layout in (each.layout for each in sources):
            if layout.dtype.kind not in "biuf":
                raise TypeError(f"{input.verb} is not defined for the type {layout.dtype}")
            if layout.shape != input.shape:
                raise ValueError(f"mask has shape {layout.shape}, but the input has shape {input.shape}")
        if (count := integer(own["iterations"], "iterations")) < 1:
            raise ValueError(
                f"iterations={count}, which repeats until nothing changes, is not supported; "
                "pass a count of at least 1"
            )
        border = own["border_value"]
        self._border = bool(border if type(border) in (bool, np.bool_) else integer(border, "border_value"))
        structure = cross(len(input.axes)) if own["structure"] is None else own["structure"]
        footprint = as_footprint(structure, "structure")
        self._window = window_of(input, footprint.shape, footprint, mirrored=dilates)
        self._dilates, self._iterations = dilates, count
        sides = zip(self._window.halo, input.shape, strict=True)
        halo = tuple((min(count * before, n), min(count * after, n)) for (before, after), n in sides)
        super().__init__(sources, input.result_layout(np.dtype(bool)), halo, ["constant"] * len(halo))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        (_, around), halo = next(self.needs(region)), self._window.halo
        state, *masks = (each.peek(around).astype(bool) for each in inputs)
        block = self._window.block(state.shape, np.dtype(bool))
        # The border is wrong where the array goes on, but the error spreads only as far as the halo is deep.
        for remaining in reversed(range(self._iterations)):
            at(block.array, core(whole(state.shape), halo))[...] = state
            fill_outside(block.array, halo, no_halo(state.shape), self._border)
            changes = block.extremes(self._dilates) ^ state
            for mask in masks:
                changes &= mask
            state ^= changes
            if remaining and not changes.any():
                break
        return placed(at(state, relative(region, around)).astype(self.layout.dtype, copy=False), out)

    def settings(self) -> object:
        return describe([self._window, self._dilates, self._iterations, self._border])
