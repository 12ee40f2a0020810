"""Reading a selection into the caller's own array, on threads when it is large."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from h5py._objects import phil

from dosna_like._indexing.selection import Piece, Selection, field_names, pieces, select, simple_box
from dosna_like.base.grid import KIB, MIB, Array, Region, Shape, cut, extent, grouped, grow, relative, whole
from dosna_like.base.spans import as_bytes
from dosna_like.base.threads import in_worker, overlapped
from dosna_like.storage import Layout, Source

_TASK = 4 * MIB
_DECODING_TASK = 256 * KIB
_CALL = 4 * KIB  # A client fetches at least a page.
_STRETCH = MIB  # Of neighbouring chunks whose rows are taken together.
_Move = Callable[[Region, Array], None]
_Span = tuple[int, int, int, int]
"""Where the rows of one chunk start and stop among all, and the first and last row to read for them."""


class Gathering:
    """A capability of sources that read some selections faster than as regions. Each method may decline."""

    def take_cell(self, index: Shape) -> Any:
        """One value, or None."""

    def take_rows(self, rows: Array, out: Array) -> bool:
        """Fill a contiguous array with whole rows, or return False."""
        return False

    def gather(self, selection: Selection, out: Array) -> bool:
        """Fill an arranged result, or return False."""
        return False


def read_cell(source: Source, index: Shape) -> Any:
    found = source.take_cell(index) if isinstance(source, Gathering) else None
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


def gather(
    source: Source, selection: Selection, out: Array, threads: int, tile: Callable[[], Shape] | None = None
) -> None:
    """Fill an arranged result. A selection that is no box is read by chunks, or by what `tile` gives."""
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

    found = list(pieces(selection, tile() if tile else source.layout.chunks))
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
        out[region] = source.peek(region)[names]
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


def take_rows(source: Source, rows: Array, out: Array, threads: int) -> None:
    """Gather valid, non-negative rows into a contiguous array. Each chunk is visited once."""
    if not out.size:
        return
    layout, array = source.layout, None if source.decodes else source.as_array()
    if array is not None and array.flags.c_contiguous and not array.dtype.hasobject:
        if not array.flags.aligned:  # `take` would begin with an aligned copy of everything.
            array, out = as_bytes(array).reshape(len(array), -1), as_bytes(out).reshape(len(out), -1)
        array.take(rows, 0, out, "clip")  # Only the default mode goes through a buffer.
    elif source.decodes and layout.chunks[1:] == layout.shape[1:]:
        _take_decoded(source, rows, out, threads)
    elif not (isinstance(reader := source.pinned(), Gathering) and reader.take_rows(rows, out)):
        ranges = {axis: range(length) for axis, length in enumerate(layout.shape) if axis}
        gather(source, Selection(out.shape, ranges, {0: rows}), out, threads)


def _take_decoded(source: Source, rows: Array, out: Array, threads: int) -> None:
    layout, pinned, step = source.layout, source.pinned(), source.layout.chunks[0]
    order, rows, spans = _by_chunk(rows, step, layout.shape[0])
    rest = whole(layout.shape[1:])
    # A read that takes little from each chunk is likely one of many, so its chunks go through the cache.
    dense = 32 * len(rows) >= len(spans) * step
    stretches = _stretches(spans, step, _STRETCH // layout.chunk_nbytes if dense else 1)

    def take(stretch: list[int]) -> None:
        start, stop, low, high = stretch
        block, within = pinned.peek((slice(low, high + 1), *rest)), rows[start:stop] - low
        first = start if order is None else order.item(start)
        last = stop - 1 if order is None else order.item(stop - 1)
        # Within a chunk the order ascends, so its ends tell whether the rows stand together in the result.
        if order is None or (low // step == high // step and last - first == stop - 1 - start):
            block.take(within, 0, out[first : last + 1], "clip")
        else:
            out[order[start:stop]] = block.take(within, 0, None, "clip")

    if (threads := thread_count(source, len(spans) * layout.chunk_nbytes, threads)) > 1:
        overlapped(take, stretches, threads)
    else:
        for stretch in stretches:
            take(stretch)


def _by_chunk(rows: Array, step: int, length: int) -> tuple[Array | None, Array, list[_Span]]:
    """The order that groups the rows by chunk, unless they are grouped; the rows in it; and their spans."""
    first, last = rows.item(0) // step, rows.item(-1) // step
    if not 0 <= last - first < len(rows) or (rows[1:] < rows[:-1]).any():
        order, runs = grouped(rows // step)
        rows, starts = rows if order is None else rows[order], [start for start, _ in runs]
        lows, highs = (extreme.reduceat(rows, starts).tolist() for extreme in (np.minimum, np.maximum))
        return order, rows, [(*run, low, high) for run, low, high in zip(runs, lows, highs, strict=True)]
    spans, edges = [], rows.searchsorted(np.arange(first * step, (last + 2) * step, step)).tolist()
    for start, stop in itertools.pairwise(edges):
        if start < stop:
            low, high = rows.item(start), rows.item(stop - 1)
            # Rows that run through a chunk use it up, so it counts as a whole and needs no cache.
            begin = low - low % step
            end = min(begin + step, length)
            is_used_up = 8 * (high - low) > 7 * (end - begin)
            spans.append((start, stop, begin, end - 1) if is_used_up else (start, stop, low, high))
    return None, rows, spans


def _stretches(spans: list[_Span], step: int, most: int) -> list[list[int]]:
    """Join the spans of up to `most` neighbouring chunks."""
    joined: list[list[int]] = []
    for start, stop, low, high in spans:
        last = joined[-1] if joined else None
        if last and low // step == last[3] // step + 1 and low // step - last[2] // step < most:
            last[1], last[3] = stop, high
        else:
            joined.append([start, stop, low, high])
    return joined
