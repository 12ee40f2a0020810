"""Reading a selection into the caller's own array, on threads when it is large."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from h5py._objects import phil

from dosna_like._indexing.selection import Piece, Selection, field_names, pieces, select, simple_box
from dosna_like.base.grid import KIB, MIB, Array, Region, Shape, at, cut, extent, grow, relative, whole
from dosna_like.base.threads import in_worker, overlapped
from dosna_like.storage import Layout, Source

_TASK = 4 * MIB
_DECODING_TASK = 256 * KIB
_CALL = 4 * KIB  # A client fetches at least a page.
_Move = Callable[[Region, Array], None]


class CellTaking:
    """A capability of sources that find one cell faster than a region."""

    def take_cell(self, index: Shape) -> Any:
        """None if that is not so now."""


class Gathering(ABC):
    """A capability of sources that are not in memory, but can read a selection faster than as regions."""

    @abstractmethod
    def gather(self, selection: Selection, out: Array) -> bool:
        """Fill an arranged result. False if the selection does not suit it."""


def read_cell(source: Source, index: Shape) -> Any:
    found = source.take_cell(index) if isinstance(source, CellTaking) else None
    return source.peek(tuple([slice(n, n + 1) for n in index])).flat[0] if found is None else found


def read(source: Source, index: Any, threads: int, out: Array | None = None) -> Any:
    """What `array[index]` would give, as a new array or in `out`."""
    layout = source.layout
    as_scalar = out is None and not layout.dtype.names  # A record would be a view.
    if as_scalar and type(index) is tuple and len(index) == len(layout.shape) > 0:
        # Loops over single elements are common, and each microsecond shows.
        for entry, length in zip(index, layout.shape):  # noqa: B905 (a hot path)
            if type(entry) is not int or not 0 <= entry < length:
                break
        else:
            return read_cell(source, index)
    if out is None and (box := simple_box(index, layout.shape)):
        region, sizes, shape = box
        if as_scalar and not shape:
            return source.peek(region).flat[0]
        out = np.empty(sizes, layout.dtype)
        in_parts(source.read_into, source, region, out, threads)
        return out if len(shape) == len(sizes) else out.reshape(shape) if shape else out.flat[0]
    if field_names(index, layout.dtype):
        return _read_fields(source, index, out)

    selection = select(index, layout.shape)
    result = _checked_out(out, selection.shape, layout.dtype)
    is_direct = result.dtype == layout.dtype and (result.flags.c_contiguous or not selection.points)
    values = result if is_direct else np.empty(selection.shape, layout.dtype)
    if values.size:
        gather(source, selection, selection.arrange(values), threads)
    if not is_direct:
        result[...] = values
    return result[()] if out is None and selection.scalar else result


def split(source: Source, region: Region, threads: int = 1) -> list[Region]:
    """Whole-chunk parts of a region, each worth a thread's while.

    Where there are plenty, they are larger, so that threads do not write to the same lines of memory.
    """
    layout, itemsize = source.layout, source.layout.dtype.itemsize
    share = math.prod(extent(region)) * itemsize // (16 * threads)
    cells = (min(max(share, _DECODING_TASK), _TASK) if source.decodes else _TASK) // itemsize
    return list(cut(region, grow(layout.chunks, layout.shape, cells)))


def thread_count(source: Source, nbytes: int, threads: int) -> int:
    """How many threads to use for so many bytes, by a caller that has `threads` cores."""
    if source.in_flight > 1:
        return source.in_flight
    large = max(nbytes, source.layout.chunk_nbytes) > _DECODING_TASK if source.decodes else nbytes > 2 * _TASK
    # In `file["x"] = dataset`, h5py reads us while it holds its lock, which other threads may need.
    return threads if large and threads > 1 and not in_worker.get() and not phil._is_owned() else 1


def in_parts(move: _Move, source: Source, region: Region, data: Array, threads: int) -> None:
    """Read or write a region, on threads if it is large."""
    threads = thread_count(source, data.nbytes, threads)
    if threads > 1 and len(parts := split(source, region, threads)) > 1:
        overlapped(lambda part: move(part, data[relative(part, region)]), parts, threads)
    else:
        move(region, data)


def read_region(source: Source, region: Region, out: Array, threads: int) -> None:
    in_parts(source.read_into, source, region, out, threads)


def _outer(picks: Sequence[range | Array]) -> Selection:
    ranges = {axis: pick for axis, pick in enumerate(picks) if isinstance(pick, range)}
    points = {axis: pick for axis, pick in enumerate(picks) if not isinstance(pick, range)}
    return Selection(tuple(map(len, picks)), ranges, points)


def read_outer(
    source: Source, picks: Sequence[range | Array], out: Array, grain: Callable[[], Shape]
) -> None:
    """Read a range on each axis, or valid coordinates on one, into an array with the source's axes.

    Unless the picks form a box, they are read by tiles of the shape that `grain` gives.
    """
    selection = _outer(picks)
    arranged = selection.ascending(selection.points_first(out) if selection.points else out[None])
    gather(source, selection, arranged, 1, grain() if selection.box() is None else None)


def outer_regions(picks: Sequence[range | Array], grain: Callable[[], Shape]) -> list[Region]:
    """The regions that `read_outer` reads."""
    selection = _outer(picks)
    box = selection.box()
    return [piece.region for piece in pieces(selection, grain())] if box is None else [box]


def gather(
    source: Source, selection: Selection, out: Array, threads: int, grain: Shape | None = None
) -> None:
    """Fill an arranged result."""
    if (box := selection.box()) is not None:
        read_region(source, box, out[0, ...], threads)
        return
    if (array := source.as_array()) is not None:
        spans = (span if span.step > 0 else span[::-1] for span in selection.ranges.values())
        key = (*(selection.points.values() or [None]), *(slice(s.start, s.stop, s.step) for s in spans))
        out[...] = selection.points_first(array)[key]
        return
    reader = None if source.decodes else source.pinned()
    if isinstance(reader, Gathering) and reader.gather(selection, out):
        return

    def copy(batch: list[Piece]) -> None:
        for region, key, target in batch:
            out[target] = selection.points_first(source.peek(region))[key]

    found = list(pieces(selection, grain or source.layout.chunks))
    if source.fetches and (finer := _finer(source.layout, selection, found, out.nbytes)):
        found = list(pieces(selection, finer))
    cost = len(found) * source.layout.chunk_nbytes if source.decodes else out.nbytes
    if (threads := thread_count(source, cost, threads)) > 1:
        step = math.ceil(len(found) / (4 * threads))
        overlapped(copy, [found[start : start + step] for start in range(0, len(found), step)], threads)
    else:
        copy(found)


def _finer(layout: Layout, selection: Selection, found: list[Piece], wanted: int) -> Shape | None:
    """Tiles that leave out the gaps of a sparse selection, if its pieces hold more than their calls cost."""
    itemsize = layout.dtype.itemsize
    stepped = {axis: len(span) for axis, span in selection.ranges.items() if abs(span.step) > 1}
    calls = math.prod(stepped.values()) * max(map(len, selection.points.values()), default=1)
    wasted = sum(math.prod(extent(piece.region)) for piece in found) * itemsize - wanted
    if wasted < max(wanted // 4, calls * _CALL):
        return None
    return tuple(
        max(1, min(step, _CALL // (math.prod(layout.chunks[axis + 1 :]) * itemsize)))
        if axis in stepped or axis in selection.points
        else step
        for axis, step in enumerate(layout.chunks)
    )


def _read_fields(source: Source, names: Any, out: Array | None) -> Array:
    layout = source.layout
    model = np.empty(0, layout.dtype)[names]
    out = _checked_out(out, layout.shape + model.shape[1:], model.dtype)
    for region in split(source, whole(layout.shape)):
        at(out, region)[...] = source.peek(region)[names]
    return out


def _checked_out(out: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    if out is None:
        return np.empty(shape, dtype)
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the selection has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot read {dtype} data into an array of {out.dtype}")
    return out
