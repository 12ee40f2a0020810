"""Filters along one axis that are special cases of others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._dataset.array import Expression
from dosna_like.ndimage._calls import Input, image_filter
from dosna_like.ndimage._linear import correlation, uniform_filter
from dosna_like.ndimage._whole_lines import by_scipys_lines
from dosna_like.ndimage._windows import window_length
from dosna_like.storage import Source


@image_filter
def uniform_filter1d(
    input: Input,
    size: int,
    axis: int = -1,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Source:
    """The mean over `size` cells along one `axis`, which `origin` shifts.

    Integer input gives float32.
    """
    return along_axis(input, uniform_filter)


def along_axis(input: Input, other: Callable[..., Expression]) -> Source:
    """A filter that takes `axes`, along the one `axis` of this call."""
    own = {name: value for name, value in input.arguments.items() if name != "axis"}
    return input.through(other, input.options.get("dtype"), axes=(_checked_axis(input, own["size"]),), **own)


def _checked_axis(input: Input, size: Any) -> int:
    axis = input.only_axis()
    correlation(np.ones(window_length(size, 1)), axis, input.arguments["origin"])  # It checks the origin.
    return axis


@image_filter
def generic_filter1d(
    input: Input,
    function: Callable[..., Any],
    filter_size: int,
    axis: int = -1,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    extra_arguments: Sequence[Any] = (),
    extra_keywords: Mapping[str, Any] | None = None,
) -> Source:
    """Call `function(line, result, *extra_arguments, **extra_keywords)` for each whole line along `axis`.

    The line has `filter_size - 1` more cells from beyond its ends, and the function fills `result`. Lines
    come in any order, perhaps on several threads at once. The result has the input's type.
    """
    along, dtype = _checked_axis(input, filter_size), input.result_type(input.source.layout.dtype)
    if input.source.layout.dtype.kind == "c" or dtype.kind == "c":
        raise TypeError(f"{input.verb} is not defined for complex values")
    return by_scipys_lines(
        input.verb, input.source, along, {**input.options, "dtype": dtype}, input.arguments
    )
