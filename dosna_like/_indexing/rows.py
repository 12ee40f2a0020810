"""Gathering whole rows, as tables and the loader do."""

import itertools
from abc import ABC, abstractmethod

import numpy as np

from dosna_like._indexing.read import gather, thread_count
from dosna_like._indexing.selection import Selection
from dosna_like.base.grid import MIB, Array, grouped, whole
from dosna_like.base.spans import as_bytes
from dosna_like.base.threads import overlapped
from dosna_like.storage import Source

_STRETCH = MIB
_Span = tuple[int, int, int, int]
"""Where the rows of one chunk start and stop among all, and the first and last row to read for them."""


class RowTaking(ABC):
    """A capability of sources that are not in memory, but can read scattered rows faster than as regions."""

    @abstractmethod
    def take_rows(self, rows: Array, out: Array) -> bool:
        """False, with nothing read, if these rows do not suit it."""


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
    elif not (isinstance(reader := source.pinned(), RowTaking) and reader.take_rows(rows, out)):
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
        # Within a chunk the order ascends, so its ends tell whether the rows stand together in the result.
        if order is None or (
            low // step == high // step and order.item(stop - 1) - first == stop - 1 - start
        ):
            block.take(within, 0, out[first : first + stop - start], "clip")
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
