"""Binary morphology."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._comm.wire import describe
from dosna_like._dataset.arguments import integer
from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import Options
from dosna_like._execute.identity import state_of
from dosna_like._execute.job import Job
from dosna_like._execute.reductions import fold
from dosna_like._execute.resolving import computed_once
from dosna_like._graph.derived import placed
from dosna_like._graph.elementwise import applied
from dosna_like._graph.halo import Stencil, core, fill_outside, no_halo
from dosna_like._graph.views import Cast
from dosna_like._plan.blocks import own_blocks
from dosna_like.base.grid import Array, Region, at, relative, whole
from dosna_like.ndimage._boxes import for_two_passes
from dosna_like.ndimage._calls import Input, Integers, image_filter, image_filter_like
from dosna_like.ndimage._windows import Window, generate_binary_structure, window_of
from dosna_like.storage import Source

Mask: TypeAlias = Expression | ArrayLike | None
_ROUND = 16  # Iterations between two looks at whether anything still changes.


def _is_endless(arguments: Options) -> bool:
    return integer(arguments.get("iterations", 0), "iterations") < 1


@functools.partial(image_filter, is_collective=_is_endless)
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

    It is repeated `iterations` times. With fewer than 1 it is repeated until nothing changes, which makes the
    call collective, as `binary_propagation` is. Only cells where `mask` is true may change; the mask
    is a dataset or an array of the input's shape. `border_value` stands beyond the edges. `brute_force` only
    chooses between SciPy's algorithms, so it has no effect. The result is boolean.
    """
    return _repeated(input, dilates=False)


@image_filter_like(binary_erosion, _is_endless)
def binary_dilation(input: Input, **_: Any) -> Source:
    """True where any cell under the mirrored `structure` is nonzero.

    The arguments and the result are as for `binary_erosion`.
    """
    return _repeated(input, dilates=True)


@functools.partial(image_filter, is_collective=_is_endless)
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
    return _in_turn(input, dilates=False)


@image_filter_like(binary_opening, _is_endless)
def binary_closing(input: Input, **_: Any) -> Source:
    """Dilations and then as many erosions, which fills small holes and thin gaps.

    The arguments and the result are as for `binary_erosion`.
    """
    return _in_turn(input, dilates=True)


@functools.partial(image_filter, is_collective=_is_endless)
def binary_propagation(
    input: Input,
    structure: ArrayLike | None = None,
    mask: Mask = None,
    output: DTypeLike | None = None,
    border_value: int = 0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
) -> Source:
    """Dilate within `mask` until nothing changes, and return a dataset of bool. Collective.

    The arguments are those of `binary_erosion`. A structure that is symmetric and has its centre takes one
    pass. Any other takes a pass for every 16 dilations, and raises ValueError if they run in a circle.

    Example:
        edges = ndimage.binary_propagation(gradient > high, mask=gradient > low)
    """
    return _repeated(input, dilates=True)


@image_filter
def binary_hit_or_miss(
    input: Input,
    structure1: ArrayLike | None = None,
    structure2: ArrayLike | None = None,
    output: DTypeLike | None = None,
    origin1: Integers = 0,
    origin2: Integers | None = None,
    *,
    axes: Integers | None = None,
) -> Source:
    """True where all cells under `structure1` are nonzero, and all under `structure2` are zero.

    The first defaults to a cell and its face neighbours, and the second to the rest of the first's box.
    `origin2` defaults to `origin1`. Cells beyond the edges count as zero. The result is boolean.
    """
    first = generate_binary_structure(len(input.axes), 1) if structure1 is None else structure1
    second = np.logical_not(first) if structure2 is None else structure2
    zeros = applied(np.logical_not, input.source)

    def eroded(source: Source, structure: Any, origin: Any, border: bool) -> Source:
        own = dict(structure=structure, origin=origin, axes=axes, border_value=border)
        return _Binary(Input(source, input.verb, own, {}), False, 1)

    hits = eroded(input.source, first, origin1, False)
    misses = eroded(zeros, second, origin1 if origin2 is None else origin2, True)
    return Cast(applied(np.logical_and, hits, misses), input.result_layout(np.dtype(bool)))


def _in_turn(input: Input, dilates: bool) -> Source:
    return _repeated(input._replace(source=_repeated(input._replace(options={}), dilates)), not dilates)


def _repeated(input: Input, dilates: bool) -> Source:
    if input.job is None:
        return _Binary(input, dilates, integer(input.arguments["iterations"], "iterations"))
    return Cast(propagated(input.job, input, dilates), input.result_layout(np.dtype(bool)))


def structure_window(input: Input, dilates: bool) -> Window:
    structure = input.arguments["structure"]
    footprint = np.array(
        generate_binary_structure(len(input.axes), 1) if structure is None else structure, bool
    )
    return window_of(input, footprint.shape, footprint, mirrored=dilates)


def is_symmetric(offsets: Array) -> bool:
    """Whether a window has its own cell, and with each neighbour the opposite one."""
    return len(offsets) % 2 == 1 and np.array_equal(offsets, -offsets[::-1])


def propagated(job: Job, input: Input, dilates: bool) -> Source:
    """Collective. The state in which more iterations change nothing, as bool."""
    from dosna_like.ndimage._matching import seeded

    source, *masks = for_two_passes(job, [each for each in (input.source, input.operand) if each is not None])
    input = input._replace(source=source, operand=next(iter(masks), None), options={})
    step, offsets = _Binary(input, dilates, 1), structure_window(input, dilates).offsets
    if not step.layout.nbytes:
        return step
    if not input.ndim or not is_symmetric(offsets):
        return _settled(job, input, dilates)
    # The value spreads over each connected part of the cells that may change, if it enters in the first step.
    regions = applied(_regions, dilates, source, *masks)
    reached = seeded(job, regions, applied(np.equal, step, dilates), offsets)(step.layout)
    return applied(np.equal, reached, dilates)


def _regions(spreading: bool, values: Array, mask: Any = True) -> Array:
    """2 for the cells that have the value that spreads, and 1 for those that may get it."""
    return np.where((values != 0) == spreading, np.uint8(2), mask != 0)


def _settled(job: Job, input: Input, dilates: bool) -> Source:
    """Collective. It iterates until a state comes again, which is then the last one or part of a circle."""
    with job.with_scratch(job.scratch.nested()) as meanwhile:
        seen: list[str] = []
        while len(seen) == len(set(seen)):
            later = _Binary(input, dilates, _ROUND)
            input = input._replace(source=computed_once(meanwhile, later, own_blocks(later)))
            seen.append(state_of(meanwhile, input.source))
        changes = applied(np.not_equal, _Binary(input, dilates, 1), input.source)
        if fold(meanwhile, changes, np.any, np.logical_or):
            raise ValueError(
                f"{input.verb} never comes to rest, because its structure lacks the centre; "
                "set that, or pass a count as iterations="
            )
        return computed_once(job, input.source, own_blocks(input.source))


class _Binary(Stencil):
    """Sets a cell if any cell of its window is set (`dilates`), or else if all are.

    All iterations are done on one block.
    """

    cell_bytes = 5

    def __init__(self, input: Input, dilates: bool, count: int) -> None:
        own, sources = input.arguments, [each for each in (input.source, input.operand) if each is not None]
        for layout in (each.layout for each in sources):
            if layout.dtype.kind not in "biuf":
                raise TypeError(f"{input.verb} is not defined for the type {layout.dtype}")
            if layout.shape != input.shape:
                raise ValueError(f"mask has shape {layout.shape}, but the input has shape {input.shape}")
        border = own["border_value"]
        self._border = bool(border if type(border) in (bool, np.bool_) else integer(border, "border_value"))
        self._window = structure_window(input, dilates)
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
            changes = (block.extremes(self._dilates) if self._window.size else not self._dilates) ^ state
            for mask in masks:
                changes &= mask
            state ^= changes
            if remaining and not changes.any():
                break
        return placed(at(state, relative(region, around)).astype(self.layout.dtype, copy=False), out)

    def settings(self) -> object:
        return describe([self._window, self._dilates, self._iterations, self._border])
