"""Grey and binary morphology, with SciPy's signatures."""

from collections.abc import Sequence
from typing import TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._dataset.arguments import integer
from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import Options, ResultOptions
from dosna_like.ndimage._binary import BinaryMorphology
from dosna_like.ndimage._combined import Difference
from dosna_like.ndimage._filters import Integers, Modes
from dosna_like.ndimage._flat_blocks import Window
from dosna_like.ndimage._neighbourhoods import grey, windowed
from dosna_like.ndimage._parameters import as_axes, as_footprint, as_window, mirrored_origins, window_lengths
from dosna_like.ndimage._running import in_scipys_order, own_arguments, result_layout, result_of
from dosna_like.storage import Source

Mask: TypeAlias = Expression | ArrayLike | None


@in_scipys_order
def grey_erosion(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The minimum over a window, of the values less `structure` if that is given.

    The window is a box of `size`, the true cells of `footprint`, or all of `structure`. The result has the
    input's type, and is NaN where the window holds one.
    """
    given = dict(
        size=size, footprint=footprint, structure=structure, mode=mode, cval=cval, origin=origin, axes=axes
    )
    return windowed("grey_erosion", input, options, given, grey, dilates=False)


@in_scipys_order
def grey_dilation(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The maximum over the mirrored window, of the values plus `structure` if that is given.

    The arguments and the result are as for `grey_erosion`.
    """
    given = dict(
        size=size, footprint=footprint, structure=structure, mode=mode, cval=cval, origin=origin, axes=axes
    )
    return windowed("grey_dilation", input, options, given, grey, dilates=True)


@in_scipys_order
def grey_opening(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """An erosion and then a dilation, which removes bright details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    given = dict(
        size=size, footprint=footprint, structure=structure, mode=mode, cval=cval, origin=origin, axes=axes
    )
    return windowed("grey_opening", input, options, given, _there_and_back, closes=False)


@in_scipys_order
def grey_closing(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """A dilation and then an erosion, which removes dark details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    given = dict(
        size=size, footprint=footprint, structure=structure, mode=mode, cval=cval, origin=origin, axes=axes
    )
    return windowed("grey_closing", input, options, given, _there_and_back, closes=True)


@in_scipys_order
def white_tophat(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The input less its opening: the bright details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    given = dict(
        size=size, footprint=footprint, structure=structure, mode=mode, cval=cval, origin=origin, axes=axes
    )
    return windowed("white_tophat", input, options, given, _tophat, closes=False)


@in_scipys_order
def black_tophat(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The closing less the input: the dark details that are smaller than the window.

    The arguments and the result are as for `grey_erosion`.
    """
    given = dict(
        size=size, footprint=footprint, structure=structure, mode=mode, cval=cval, origin=origin, axes=axes
    )
    return windowed("black_tophat", input, options, given, _tophat, closes=True)


def _there_and_back(verb: str, source: Source, output: Options, own: Options, closes: bool) -> Source:
    return grey(verb, grey(verb, source, {}, own, closes), output, own, not closes)


def _tophat(verb: str, source: Source, output: Options, own: Options, closes: bool) -> Source:
    smooth = _there_and_back(verb, source, output, own, closes)
    given, asked = source.layout.dtype, smooth.layout.dtype
    if not np.can_cast(np.result_type(given, asked), asked, "same_kind"):
        raise TypeError(
            f"{verb} cannot give {asked} for {given}; leave dtype= out, and convert the result with astype"
        )
    return Difference([smooth, source] if closes else [source, smooth], smooth.layout)


@in_scipys_order
def binary_erosion(
    input: Expression,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: Mask = None,
    output: DTypeLike | None = None,
    border_value: int = 0,
    origin: Integers = 0,
    brute_force: bool = False,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """True where all cells under `structure` are nonzero: by default, a cell and its face neighbours.

    It is repeated `iterations` times, at least once. Only cells where `mask` is true may change; the mask
    is a dataset or an array of the input's shape. `border_value` stands beyond the edges. `brute_force` only
    chooses between SciPy's algorithms, so it has no effect. The result is boolean.
    """
    given = dict(
        structure=structure, iterations=iterations, border_value=border_value, origin=origin, axes=axes
    )
    return _binary("binary_erosion", input, options, given, mask, dilates=[False])


@in_scipys_order
def binary_dilation(
    input: Expression,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: Mask = None,
    output: DTypeLike | None = None,
    border_value: int = 0,
    origin: Integers = 0,
    brute_force: bool = False,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """True where any cell under the mirrored `structure` is nonzero.

    The arguments and the result are as for `binary_erosion`.
    """
    given = dict(
        structure=structure, iterations=iterations, border_value=border_value, origin=origin, axes=axes
    )
    return _binary("binary_dilation", input, options, given, mask, dilates=[True])


@in_scipys_order
def binary_opening(
    input: Expression,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: DTypeLike | None = None,
    origin: Integers = 0,
    mask: Mask = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Erosions and then as many dilations, which removes small objects and thin bridges.

    The arguments and the result are as for `binary_erosion`.
    """
    given = dict(
        structure=structure, iterations=iterations, border_value=border_value, origin=origin, axes=axes
    )
    return _binary("binary_opening", input, options, given, mask, dilates=[False, True])


@in_scipys_order
def binary_closing(
    input: Expression,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: DTypeLike | None = None,
    origin: Integers = 0,
    mask: Mask = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Dilations and then as many erosions, which fills small holes and thin gaps.

    The arguments and the result are as for `binary_erosion`.
    """
    given = dict(
        structure=structure, iterations=iterations, border_value=border_value, origin=origin, axes=axes
    )
    return _binary("binary_closing", input, options, given, mask, dilates=[True, False])


def _binary(
    verb: str,
    ds: Expression,
    output: Options,
    given: Options,
    mask: Mask,
    dilates: Sequence[bool],
) -> Expression:
    """`dilates` has an entry for each step."""

    def make(source: Source, mask: Source | None = None) -> Source:
        own, shape = own_arguments(verb, source, output, given), source.layout.shape
        for each in (source,) if mask is None else (source, mask):
            if each.layout.dtype.kind not in "biuf":
                raise TypeError(f"{verb} is not defined for the type {each.layout.dtype}")
        if mask is not None and mask.layout.shape != shape:
            raise ValueError(f"mask has shape {mask.layout.shape}, but the input has shape {shape}")
        if (iterations := integer(own["iterations"], "iterations")) < 1:
            raise ValueError(
                f"iterations={iterations}, which repeats until nothing changes, is not supported; "
                "pass a count of at least 1"
            )
        border = own["border_value"]
        border = bool(border if isinstance(border, bool | np.bool_) else integer(border, "border_value"))
        for number, step in enumerate(dilates, 1):
            layout = result_layout(verb, source, output if number == len(dilates) else {}, np.dtype(bool))
            source = BinaryMorphology(
                source, mask, layout, _element(own, len(shape), step), step, iterations, border
            )
        return source

    return result_of(verb, ds, output, given, make, [] if mask is None else [mask])


def _element(own: Options, ndim: int, mirrored: bool) -> Window:
    axes, structure, origin = as_axes(own["axes"], ndim), own["structure"], own["origin"]
    if structure is None:
        structure = abs(np.indices((3,) * len(axes)) - 1).sum(axis=0) <= 1
    structure = as_footprint(structure, "structure")
    lengths = window_lengths(structure.shape, len(axes))
    if mirrored:
        structure, origin = np.flip(structure), mirrored_origins(lengths, origin)
    return as_window(lengths, structure, origin, axes, ndim)
