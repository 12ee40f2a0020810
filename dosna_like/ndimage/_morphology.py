"""Minima and maxima, and grey morphology."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dosna_like.ndimage._calls import Input, Integers, image_filter_like
from dosna_like.ndimage._combined import Curvature, Difference, Total
from dosna_like.ndimage._linear import uniform_filter
from dosna_like.ndimage._lines import along_axis, uniform_filter1d
from dosna_like.ndimage._ranks import extremes
from dosna_like.storage import Layout, Source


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


@image_filter_like(uniform_filter1d)
def minimum_filter1d(input: Input, size: int, **_: Any) -> Source:
    """The minimum over `size` cells along one `axis`. The result is as for `minimum_filter`."""
    return along_axis(input, minimum_filter)


@image_filter_like(uniform_filter1d)
def maximum_filter1d(input: Input, size: int, **_: Any) -> Source:
    """The maximum over `size` cells along one `axis`. The result is as for `maximum_filter`."""
    return along_axis(input, maximum_filter)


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


@image_filter_like(grey_erosion)
def morphological_gradient(input: Input, **_: Any) -> Source:
    """The dilation less the erosion: the range of each window.

    The arguments and the result are as for `grey_erosion`.
    """
    dilated, eroded = extremes(input._replace(options={}), "grey_dilation"), extremes(input, "grey_erosion")
    return _difference(input, [dilated, eroded], eroded.layout)


@image_filter_like(grey_erosion)
def morphological_laplace(input: Input, **_: Any) -> Source:
    """The dilation plus the erosion, less twice the input.

    The arguments and the result are as for `grey_erosion`.
    """
    dilated, eroded = (extremes(input, name) for name in ("grey_dilation", "grey_erosion"))
    if eroded.layout.dtype.kind == "b":
        raise TypeError(f"{input.verb} cannot give bool; pass a signed type as dtype=")
    return _difference(input, [dilated, eroded, input.source], eroded.layout, Curvature)


def _in_turn(input: Input, first: str, second: str) -> Source:
    return extremes(input._replace(source=extremes(input._replace(options={}), first)), second)


def _difference(
    input: Input, terms: Sequence[Source], layout: Layout, join: type[Total] = Difference
) -> Source:
    given, asked = input.source.layout.dtype, layout.dtype
    if not np.can_cast(np.result_type(given, asked), asked, "same_kind"):
        raise TypeError(
            f"{input.verb} cannot give {asked} for {given}; "
            "leave dtype= out, and convert the result with astype"
        )
    return join(terms, layout)
