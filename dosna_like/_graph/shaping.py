"""Sources that give the cells of others a new shape: reshaped, concatenated, rolled or padded."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import as_strided

from dosna_like._graph.derived import Derived, Need, derived_layout, graph, placed
from dosna_like._graph.halo import source_index
from dosna_like._graph.locating import EVERY_PART
from dosna_like._graph.views import Relocated, Transparent, rearranged, sliced, viewed
from dosna_like.base.geometry import Dimension, Geometry, joined
from dosna_like.base.grid import (
    Array,
    Region,
    Shape,
    at,
    cells,
    clip,
    default_chunks,
    extent,
    grow,
    relative,
    with_axis,
)
from dosna_like.base.spans import c_strides
from dosna_like.storage import Layout, Source

_FEW_CELLS = 1 << 14  # Reading so many for nothing costs less than another read.


class Filled(Derived):
    """Holds its layout's fill value everywhere."""

    selects = True

    def __init__(self, layout: Layout) -> None:
        super().__init__([], layout)

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        fill = np.asarray(self.layout.fillvalue, self.layout.dtype)
        return placed(np.broadcast_to(fill, extent(region)), out)

    def settings(self) -> object:
        return self.layout.shape, repr(self.layout.fillvalue)


def full(like: Layout, shape: Shape, value: Array, geometry: Geometry | None = None) -> Source:
    """An array of one value. Unlike a `Filled`, it keeps that when it is stored with another fill value."""
    chunks = like.chunks if shape == like.shape else default_chunks(shape, value.itemsize)
    layout = derived_layout(like, shape, value.dtype, clip(chunks, shape))
    return Relocated(Filled(dataclasses.replace(layout, fillvalue=value[()])), geometry)


class _Counting(Derived):
    selects = True

    def __init__(self, length: int) -> None:
        dtype = np.dtype(np.intp)
        super().__init__([], Layout((length,), dtype, default_chunks((length,), dtype.itemsize), np.intp(0)))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        return placed(np.arange(region[0].start, region[0].stop), out)

    def settings(self) -> object:
        return self.layout.shape


def counting(shape: Shape, axis: int) -> Source:
    """The index of each cell along one axis of a shape, with length 1 in the others."""
    return rearranged(_Counting(shape[axis]), [0 if each == axis else None for each in range(len(shape))])


class _Run(NamedTuple):
    """Some cells of a group of axes, and the stretch of their C order in which they lie."""

    region: Region
    start: int
    stop: int


class Reshaped(Transparent):
    """In C order. The axes form groups, each with as many cells before as after."""

    selects = True

    def __init__(self, source: Source, shape: Shape) -> None:
        old = source.layout
        self._groups = list(_groups(old.shape, shape)) if all(shape) else []
        chunks = [
            length
            for before, after in self._groups
            for length in grow((1,) * len(shape[after]), shape[after], math.prod(old.chunks[before]))
        ]
        super().__init__([source], dataclasses.replace(old, shape=shape, chunks=clip(chunks or shape, shape)))
        self.decodes, self.fetches = source.decodes, source.fetches

    def stale(self) -> frozenset[str]:
        return EVERY_PART if self.layout.shape != self.inputs[0].layout.shape else frozenset()

    def _runs(self, region: Region) -> Iterator[tuple[_Run, ...]]:
        sides = [(self.layout.shape[after], region[after]) for _, after in self._groups]
        runs = (_runs(shape, part, _FEW_CELLS * cells(part) // cells(region)) for shape, part in sides)
        return itertools.product(*runs)

    def _boxes(self, runs: Sequence[_Run]) -> Iterator[tuple[Region, Region]]:
        """The regions of the input that make up these runs, each with its place in them."""
        old = self.inputs[0].layout.shape
        covers = [_cover(old[before], run) for (before, _), run in zip(self._groups, runs, strict=True)]
        for parts in itertools.product(*covers):
            yield sum((box for box, _ in parts), ()), tuple(place for _, place in parts)

    def needs(self, region: Region) -> Iterator[Need]:
        return ((0, box) for runs in self._runs(region) for box, _ in self._boxes(runs))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        shape, out = self.layout.shape, self._room(region, out)
        for runs in self._runs(region):
            flat = np.empty([run.stop - run.start for run in runs], out.dtype)
            for box, place in self._boxes(runs):
                inputs[0].read_into(box, at(flat, place).reshape(extent(box)))  # Splitting axes never copies.
            part: Region = sum((run.region for run in runs), ())
            groups = zip(self._groups, flat.strides, strict=True)
            strides = [step for (_, after), unit in groups for step in c_strides(shape[after], unit)]
            out[relative(part, region)] = as_strided(flat, extent(part), strides)
        return out

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """An axis keeps its meaning if it is neither split nor joined."""
        old, new = self.inputs[0].layout.shape, self.layout.shape
        found = [Dimension()] * len(new)
        for before, after in self._groups:
            long = [[a for a in range(len(s))[part] if s[a] > 1] for s, part in ((old, before), (new, after))]
            if len(long[0]) == len(long[1]) == 1:
                found[long[1][0]] = inputs[0][long[0][0]]
            elif old[before] == new[after]:
                found[after] = inputs[0][before]
        return found

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        old, new = self.inputs[0].layout.shape, range(len(self.layout.shape))
        cut = {axis for axis, length in enumerate(old) if length > 1} - inputs[0]
        groups = (new[after] for before, after in self._groups if cut.isdisjoint(range(len(old))[before]))
        return set(itertools.chain.from_iterable(groups))

    def settings(self) -> object:
        return self.layout.shape


def reshaped(source: Source, lengths: Shape) -> Source:
    """One of the lengths may be -1."""
    old, known = source.layout.shape, math.prod(n for n in lengths if n >= 0)
    shape = tuple(math.prod(old) // max(1, known) if n < 0 else n for n in lengths)
    if math.prod(shape) != math.prod(old) or lengths.count(-1) > bool(known):
        raise ValueError(f"cannot reshape an expression of shape {old} into {lengths}")
    return Reshaped(source.inputs[0] if isinstance(source, Reshaped) else source, shape)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold equally many cells."""
    a = b = 0
    while a < len(old) or b < len(new):
        i, j = min(a + 1, len(old)), min(b + 1, len(new))
        while (excess := math.prod(old[a:i]) - math.prod(new[b:j])) != 0:
            i, j = (i, j + 1) if excess > 0 else (i + 1, j)
        yield slice(a, i), slice(b, j)
        a, b = i, j


def _runs(shape: Shape, region: Region, slack: int) -> list[_Run]:
    """The region in parts whose stretches hold little else."""
    strides = c_strides(shape, 1)
    start = sum(part.start * step for part, step in zip(region, strides, strict=True))
    stop = 1 + sum((part.stop - 1) * step for part, step in zip(region, strides, strict=True))
    if stop - start <= max(2 * cells(region), slack):
        return [_Run(region, start, stop)]
    axis, part = next((axis, part) for axis, part in enumerate(region) if part.stop - part.start > 1)
    middle = (part.start + part.stop) // 2
    halves = slice(part.start, middle), slice(middle, part.stop)
    return [run for half in halves for run in _runs(shape, with_axis(region, axis, half), slack)]


def _cover(shape: Shape, run: _Run) -> list[tuple[Region, slice]]:
    """The fewest boxes that make up a stretch of the C order, each with its place in the stretch."""
    if not shape:
        return [((), slice(0, 1))]
    found, place, strides = [], run.start, c_strides(shape, 1)
    while place < run.stop:
        axis = next(a for a, step in enumerate(strides) if not place % step and place + step <= run.stop)
        corner = [place // step % length for step, length in zip(strides, shape, strict=True)]
        count = min((run.stop - place) // strides[axis], shape[axis] - corner[axis])
        sizes = (1,) * axis + (count,) + shape[axis + 1 :]
        box = tuple(slice(index, index + size) for index, size in zip(corner, sizes, strict=True))
        found.append((box, slice(place - run.start, place - run.start + cells(box))))
        place += cells(box)
    return found


class Concatenation(Derived):
    """Sources whose shapes agree but along `axis`."""

    selects = True
    axis: int

    def __init__(self, sources: Sequence[Source], axis: int, dtype: np.dtype[Any]) -> None:
        parts: list[Source] = []
        for each in sources:  # Joining in a loop would otherwise nest ever deeper.
            alike = type(each) is Concatenation and (each.axis, each.layout.dtype) == (axis, dtype)
            parts += each.inputs if alike and isinstance(each, Derived) else [each]
        self.axis = axis
        self._starts = list(itertools.accumulate((part.layout.shape[axis] for part in parts), initial=0))
        like = max(parts, key=lambda part: part.layout.shape[axis]).layout
        shape = with_axis(like.shape, axis, self._starts[-1])
        super().__init__(parts, derived_layout(like, shape, dtype, clip(like.chunks, shape)))
        self.decodes, self.fetches = any(p.decodes for p in parts), any(p.fetches for p in parts)

    def _pieces(self, region: Region) -> Iterator[tuple[int, Region, Region]]:
        """For each input that a region touches: its position, and the overlap within it and the region."""
        axis, starts = self.axis, self._starts
        start, stop = region[axis].start, region[axis].stop
        for number in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            low, high = max(start, starts[number]), min(stop, starts[number + 1])
            if low < high:
                inner = slice(low - starts[number], high - starts[number])
                outer = (*[slice(None)] * axis, slice(low - start, high - start))
                yield number, with_axis(region, axis, inner), outer

    def needs(self, region: Region) -> Iterator[Need]:
        return ((number, inner) for number, inner, _ in self._pieces(region))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        out = self._room(region, out)
        for number, inner, outer in self._pieces(region):
            read_converted(inputs[number], inner, out[outer])
        return out

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """A part without a geometry, such as padding, continues the others' scale, but no coordinates."""
        spans = itertools.starmap(range, itertools.pairwise(self._starts))
        known = [(span, own) for span, own in zip(spans, inputs, strict=True) if any(map(any, own))]
        return joined(known, self.axis, self._starts[-1])

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        """Those of the longest part. Separate arrays that are joined by rows stay separate."""
        longest = max(range(len(inputs)), key=lambda number: self.inputs[number].layout.shape[self.axis])
        arrays = [sum(not isinstance(x, Derived) for x in graph(top)) for top in (self, self.inputs[longest])]
        return inputs[longest] if self.axis or arrays[0] == arrays[1] else inputs[longest] - {0}

    def share_of(self, position: int) -> float:
        return self.inputs[position].layout.shape[self.axis] / max(1, self._starts[-1])

    def settings(self) -> object:
        return self.axis, str(self.layout.dtype)


def concatenated(sources: Sequence[Source], axis: int) -> Source:
    """In NumPy's common type."""
    shapes = [source.layout.shape for source in sources]
    if not all(shapes):
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, len(shapes[0]))
    for shape in shapes:
        if len(shape) != len(shapes[0]) or np.delete(np.subtract(shape, shapes[0]), axis).any():
            raise ValueError(f"shapes {shapes[0]} and {shape} cannot be concatenated along axis {axis}")
    dtype = np.concatenate([np.empty(0, each.layout.dtype) for each in sources]).dtype
    return Concatenation(sources, axis, dtype)


def resized(source: Source, axis: int, length: int) -> Source:
    """Cut off, or padded with zeros at the end."""
    layout = source.layout
    if (missing := length - layout.shape[axis]) <= 0:
        return sliced(source, axis, 0, length) if missing else source
    zeros = _border(source, axis, range(missing), "constant", np.zeros((), layout.dtype)[()])
    return Concatenation([source, zeros], axis, layout.dtype)


def rolled(source: Source, axis: int, shift: int) -> Source:
    length = source.layout.shape[axis]
    if not length or not (cut := -shift % length):
        return source
    parts = sliced(source, axis, cut, length), sliced(source, axis, 0, cut)
    return _Rolled(parts, axis, source.layout.dtype)


class _Rolled(Concatenation):
    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """The values move, and the cells stay where they are."""
        return list(inputs[1])


def read_converted(source: Source, region: Region, out: Array) -> None:
    """`read_into` an array whose type may differ from the source's."""
    if source.layout.dtype == out.dtype:
        source.read_into(region, out)
    else:
        out[...] = source.peek(region)


def extended(source: Source, widths: Sequence[Shape], mode: str, constants: Sequence[Array]) -> Source:
    """Padded as SciPy's `mode` pads, one axis after the other. Each axis has two widths and constants."""
    for axis, ((before, after), pair) in enumerate(zip(widths, constants, strict=True)):
        length = source.layout.shape[axis]
        if before or after:
            ends = zip((range(-before, 0), range(length, length + after)), pair, strict=True)
            first, last = (_border(source, axis, places, mode, value) for places, value in ends)
            source = Concatenation([first, source, last], axis, source.layout.dtype)
    return source


def _border(source: Source, axis: int, places: range, mode: str, value: Any) -> Source:
    layout = source.layout
    if mode == "constant":
        shape = with_axis(layout.shape, axis, len(places))
        chunks = clip(layout.chunks, shape)
        return Filled(dataclasses.replace(layout, shape=shape, chunks=chunks, fillvalue=value))
    picks: list[Any] = [range(length) for length in layout.shape]
    picks[axis] = np.array([source_index(place, layout.shape[axis], mode) for place in places], np.intp)
    return Relocated(viewed(source, picks, range(len(picks))), None)
