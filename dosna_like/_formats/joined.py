"""The arrays of several files as one, along axis 0."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

from dosna_like._formats.layouts import found_layout
from dosna_like._grid import Array, Region
from dosna_like.storage import Source


class JoinedSource(Source):
    """With `stacked`, each part is one step along a new first axis."""

    def __init__(self, parts: Sequence[Source], names: Sequence[str], *, stacked: bool = False) -> None:
        self._parts, self._stacked = parts, stacked
        layouts = [part.layout for part in parts]
        first = next((layout for layout in layouts if layout.nbytes), layouts[0])
        skip = 0 if stacked else 1
        for layout, name in zip(layouts, names, strict=True):
            same_shape = len(layout.shape) == len(first.shape) and layout.shape[skip:] == first.shape[skip:]
            if not same_shape or layout.dtype.newbyteorder("=") != first.dtype.newbyteorder("="):
                raise ValueError(
                    f"{name} holds {layout.shape} {layout.dtype}, which cannot be joined to the "
                    f"{first.shape} {first.dtype} of {names[layouts.index(first)]}"
                )
        self._starts = list(
            itertools.accumulate((1 if stacked else each.shape[0] for each in layouts), initial=0)
        )
        shape, chunks = (self._starts[-1], *first.shape[skip:]), (1,) * stacked + first.chunks
        self.decodes = any(part.decodes for part in parts)
        self.layout = found_layout(
            names[0], shape, first.dtype, chunks, first.fillvalue, first.compression, first.compression_opts
        )

    def read_into(self, region: Region, out: Array) -> None:
        start, stop = region[0].start, region[0].stop
        for number in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            part, first = self._parts[number], self._starts[number]
            low, high = max(start, first), min(stop, self._starts[number + 1])
            if self._stacked:
                read_converted(part, region[1:], out[low - start, ...])
            elif low < high:
                read_converted(
                    part, (slice(low - first, high - first), *region[1:]), out[low - start : high - start]
                )

    def attrs(self) -> dict[str, Any]:
        return self._parts[0].attrs()

    def origin(self) -> str:
        return hashlib.sha256(ascii([part.origin() for part in self._parts]).encode()).hexdigest()

    def stamp(self) -> str | None:
        stamps = [part.stamp() for part in self._parts]
        return hashlib.sha256(ascii(stamps).encode()).hexdigest() if all(stamps) else None


def read_converted(source: Source, region: Region, out: Array) -> None:
    """`read_into` an array whose byte order may differ from the source's."""
    if source.layout.dtype == out.dtype:
        source.read_into(region, out)
    else:
        out[...] = source.peek(region)
