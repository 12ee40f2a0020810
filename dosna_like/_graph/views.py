"""Sources that select from another, reorder its axes, or relabel it, as they are read."""

import dataclasses
import operator
import zlib
from collections.abc import Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from dosna_like._graph import locating
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.conversions import as_type
from dosna_like._graph.derived import Derived, Need, computes, derived_layout, evaluate, placed
from dosna_like._indexing.read import gather
from dosna_like._indexing.selection import Selection, pieces, select
from dosna_like.base.geometry import Dimension, Geometry
from dosna_like.base.grid import Array, Region, Shape, clip
from dosna_like.storage import Layout, Source

Pick: TypeAlias = range | Array


class Transparent(Derived):
    """It shows the attributes of its first input, with those that describe a geometry kept true."""

    def stale(self) -> frozenset[str]:
        """The names of the attributes that it may make untrue."""
        return frozenset()

    def attrs(self) -> dict[str, Any]:
        attrs = locating.visible(self.inputs[0].attrs())
        stale = locating.stale_among(attrs, self.stale())
        return locating.adjusted(attrs, stale, locating.geometry_of(self)) if stale else attrs

    def attr(self, name: str) -> Any:
        return self.attrs()[name] if name in self.stale() else self.inputs[0].attr(name)


def attrs_left_out(source: Source) -> list[str]:
    """Those of the array under a view that would no longer be true."""
    base = source
    while isinstance(base, Transparent):
        base = base.inputs[0]
    shown = source.attrs() if base is not source else locating.EVERY_PART
    return [name for name in ("axes", "origin", "voxel_size") if name not in shown and name in base.attrs()]


class View(Transparent):
    """`picks` has an entry per axis of the source. `axes` lists those that remain; None adds one."""

    local, selects = True, True

    def __init__(self, source: Source, picks: Sequence[Pick], axes: Sequence[int | None]) -> None:
        self.picks, self.axes = picks, axes
        layout = source.layout
        shape = tuple(1 if axis is None else len(picks[axis]) for axis in axes)
        chunks = [1 if axis is None else _thinned(layout.chunks[axis], picks[axis]) for axis in axes]
        super().__init__([source], dataclasses.replace(layout, shape=shape, chunks=clip(chunks, shape)))
        self.decodes, self.fetches = source.decodes, source.fetches
        # A selection has its points first, and then its ranges in the source's order.
        places = [axis if axis is not None and isinstance(picks[axis], range) else -1 for axis in axes]
        self._order = np.argsort(places).tolist()

    def _selection(self, region: Region) -> Selection:
        """The cells of the source that show in a region."""
        parts = dict(zip(self.axes, region, strict=True))
        picks = [pick[parts.get(axis, slice(None))] for axis, pick in enumerate(self.picks)]
        ranges = {axis: pick for axis, pick in enumerate(picks) if isinstance(pick, range)}
        points = {axis: pick for axis, pick in enumerate(picks) if not isinstance(pick, range)}
        return Selection(tuple(map(len, picks)), ranges, points)

    def _read_tile(self) -> Shape:
        return read_tile(self.inputs[0])

    def needs(self, region: Region) -> list[Need]:
        selection = self._selection(region)
        if (box := selection.box()) is not None:
            return [(0, box)]
        return [(0, piece.region) for piece in pieces(selection, self._read_tile())]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        out, selection = self._room(region, out), self._selection(region)
        gather(inputs[0], selection, selection.arrange(out.transpose(self._order)), 1, self._read_tile)
        return out

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [Dimension() if a is None else inputs[0][a].picked(self.picks[a]) for a in self.axes]

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        """Once frames are turned, they may be meant, or else the planes that now lie in their place."""
        kept = {place: axis for place, axis in enumerate(self.axes) if axis is not None}
        moved = {place for place, axis in kept.items() if axis in inputs[0]}
        in_place = {n for n, axis in zip(kept, sorted(kept.values()), strict=True) if axis in inputs[0]}
        return moved | in_place if len(moved) > 1 else moved

    def stale(self) -> frozenset[str]:
        shape, kept = self.inputs[0].layout.shape, [axis for axis in self.axes if axis is not None]
        boxed = all(isinstance(pick, range) and pick.step == 1 for pick in self.picks)
        if not boxed or kept != list(range(len(shape) - len(kept), len(shape))):
            return locating.EVERY_PART
        stale = locating.COUNTS if self.layout.shape != shape else frozenset()
        stale |= locating.POSITION if any(pick[0] for pick in self.picks if len(pick)) else frozenset()
        return stale | (locating.ORDER if len(self.axes) != len(shape) or None in self.axes else frozenset())

    def settings(self) -> object:
        picks = [pick if isinstance(pick, range) else zlib.crc32(pick.tobytes()) for pick in self.picks]
        return picks, list(self.axes)


def read_tile(source: Source) -> Shape:
    """A selection that is no box is read by such tiles."""
    return source.read_chunks if isinstance(source, Derived) else source.layout.chunks


def _thinned(chunk: int, pick: Pick) -> int:
    """How many of the picked cells an average chunk holds."""
    if len(pick) < 2:
        return 1
    if isinstance(pick, range):
        return -(-chunk // abs(pick.step))
    return min(chunk, -(-len(pick) // len(np.unique(pick // chunk))))


def viewed(source: Source, picks: Sequence[Pick], axes: Sequence[int | None]) -> View:
    """A view. One of another view is a view of the same source, where one view can say that."""
    if isinstance(source, View):
        inner, repeats_new_axis = list(source.picks), False
        for axis, pick in zip(source.axes, picks, strict=True):
            if axis is None:
                repeats_new_axis |= len(pick) != 1
            else:
                inner[axis] = _composed(inner[axis], pick)
        if not repeats_new_axis and sum(not isinstance(pick, range) for pick in inner) <= 1:
            return View(source.inputs[0], inner, [None if a is None else source.axes[a] for a in axes])
    return View(source, picks, axes)


def _composed(inner: Pick, outer: Pick) -> Pick:
    if not isinstance(inner, range):
        return inner[np.asarray(outer, np.intp)]
    if not isinstance(outer, range):
        return np.asarray(inner.start + outer * inner.step)
    first, step = inner.start + outer.start * inner.step, inner.step * outer.step
    return range(first, first + len(outer) * step, step)


def indexed(source: Source, index: Any) -> View:
    """For an index with at most one array, which is 1-D."""
    selection, ndim = select(index, source.layout.shape), len(source.layout.shape)
    picks: dict[int, Pick] = {**selection.ranges, **{a: x.copy() for a, x in selection.points.items()}}
    return viewed(source, [picks[axis] for axis in range(ndim)], selection.axes)


def sliced(source: Source, axis: int, start: int, stop: int, step: int = 1) -> View:
    return indexed(source, (*[slice(None)] * axis, slice(start, stop, step)))


def moved_axis(source: Source, axis: int, to: int) -> Source:
    order = list(range(ndim := len(source.layout.shape)))
    order.insert(to % ndim, order.pop(axis))
    return source if order == sorted(order) else rearranged(source, order)


def rearranged(source: Source, axes: Sequence[int | None]) -> View:
    """With its axes in this order. Those that are left out have length 1, and None adds one."""
    return viewed(source, [range(length) for length in source.layout.shape], axes)


def transposed(source: Source, axes: Sequence[int] | None) -> View:
    ndim = len(source.layout.shape)
    order = list(range(ndim))[::-1] if axes is None else [operator.index(axis) for axis in axes]
    wrapped = [axis + ndim if axis < 0 else axis for axis in order]
    if sorted(wrapped) != list(range(ndim)):
        raise ValueError(f"axes {tuple(order)} are not an ordering of the dataset's {ndim} axes")
    return rearranged(source, wrapped)


class Cast(Transparent):
    """The same cells under another layout. A change of type notes the values that it loses."""

    local = True

    def __init__(self, source: Source, layout: Layout) -> None:
        self.selects = layout.dtype == source.layout.dtype
        super().__init__([source], layout)
        self.fetches = source.fetches
        self.decodes = source.decodes and (computes(source) or layout.chunks == source.layout.chunks)

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        if self.selects:
            return evaluate(inputs[0], region, out)
        return placed(as_type(inputs[0].peek(region), self.layout.dtype), out)

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        return inputs[0] if self.layout.chunks == self.inputs[0].layout.chunks else set()

    def settings(self) -> object:
        return None


class Relocated(Cast, locating.Located):
    """The same array with another geometry, or none."""

    def __init__(self, source: Source, geometry: Geometry | None) -> None:
        super().__init__(source, source.layout)
        self._geometry = geometry

    def geometry(self) -> Geometry | None:
        return self._geometry

    def stale(self) -> frozenset[str]:
        return locating.EVERY_PART - locating.COUNTS

    def as_array(self) -> Array | None:
        return self.inputs[0].as_array()

    def settings(self) -> object:
        return self._geometry


def converted(source: Source, dtype: np.dtype[Any]) -> Source:
    layout = source.layout
    if dtype == layout.dtype:
        return source
    return Cast(source, derived_layout(layout, layout.shape, dtype, layout.chunks))


def rechunked(source: Source, chunks: Shape) -> Source:
    """The same values, under another grid of chunks."""
    if isinstance(source, ArraySource):
        return ArraySource(source.as_array(), chunks)
    layout = source.layout
    return source if chunks == layout.chunks else Cast(source, dataclasses.replace(layout, chunks=chunks))
