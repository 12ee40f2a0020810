"""Keeping the disk, or a server, busy with the blocks that come next.

Once a pass has had to read from the disk, the next blocks are followed down the graph, and what they need is
joined into long runs, which the kernel reads. That stays 16 to 256 MiB ahead. For a server, a source says how
many requests to keep `in_flight`. Each of so many blocks then fetches its chunks into the cache, and waits
for a turn to compute. A draft sends its chunks from threads of its own.
"""

import bisect
import contextlib
import contextvars
import functools
import math
import resource
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dosna_like._graph.arrays import Windowed
from dosna_like._graph.chunked import Prefetching, shared_cache
from dosna_like._graph.derived import Demand, Derived, demands, graph
from dosna_like._graph.piecewise import Piecewise
from dosna_like.base import host
from dosna_like.base.grid import KIB, MIB, Region, Tiling, clip, cut, extent, joined_boxes
from dosna_like.base.spans import c_strides, span
from dosna_like.storage import Source

_T = TypeVar("_T")
_LEAST_BYTES, _MOST_BYTES, _MOST_REGIONS = 16 * MIB, 128 * MIB, 256  # In a batch.
_LONG_RUN = 256 * KIB
_adviser = contextvars.ContextVar[ThreadPoolExecutor]("adviser")


@contextlib.contextmanager
def reading_ahead() -> Iterator[None]:
    """Around the use of `ReadAhead`. Advice has a thread of its own, as it waits while the disk is busy."""
    token = _adviser.set(thread := ThreadPoolExecutor(1, "dosna_like"))
    try:
        yield
    finally:
        _adviser.reset(token)
        thread.shutdown(cancel_futures=True)


class ReadAhead:
    """Has the kernel read the inputs of regions that are about to be computed, a batch of them at a time.

    That takes time too, so it begins only once this process has read from a disk or reads from a server.
    """

    def __init__(self, source: Source) -> None:
        self._source, self._before, self._lock = source, _disk_reads(), threading.Lock()
        self._inputs = [node for node in graph(source) if not isinstance(node, Derived | Windowed)]
        self._remote = any(node.fetches for node in self._inputs)

    def follow(self, region_at: Callable[[int], Region], ends: Sequence[int]) -> None:
        """Name the regions by their place. It never reads on past one of `ends`, where other ranks begin."""
        self._region_at, self._ends, self._started, self._latest = region_at, ends, range(0), 0

    def reach(self, place: int) -> None:
        """Before the region at this place. The next batch is started when the latest one is begun."""
        if not self._is_needed():
            return
        with self._lock:
            if place not in self._started:
                self._started, self._latest = range(place, place), place
            end = self._ends[bisect.bisect_right(self._ends, place)]
            while self._latest <= place:
                first = self._latest = self._started.stop
                count = self._start(map(self._region_at, range(first, min(end, first + _MOST_REGIONS))))
                self._started = range(self._started.start, first + count)

    def _is_needed(self) -> bool:
        return self._remote or (bool(self._inputs) and _disk_reads() > self._before)

    @functools.cached_property
    def _room(self) -> int:
        """A larger batch could leave the page cache before it is used."""
        return min(_MOST_BYTES, host.host_memory() // host.local_ranks() // 8)

    def _start(self, regions: Iterable[Region]) -> int:
        """Take regions until they make a batch, and return their number.

        Their reads are joined, so that the disk gets long runs where each region has only short ones.
        """
        count, nbytes, wanted = 0, 0, {node: list[Region]() for node in self._inputs}
        for region in regions:
            found, count = self._demands(region), count + 1
            nbytes += (own := sum(each.effort() * each.node.layout.dtype.itemsize for each in found))
            for node, boxes, _ in found if own <= 2 * self._room else ():
                for box in boxes:
                    wanted[node][-1:] = joined_boxes([*wanted[node][-1:], box])
            is_enough = nbytes >= _LEAST_BYTES and all(_has_long_runs(*each) for each in wanted.items())
            if is_enough or nbytes + own > self._room:
                break
        with contextlib.suppress(RuntimeError):  # There is no thread to be had.
            _adviser.get().submit(_advise, wanted)
        return count

    def _demands(self, region: Region) -> list[Demand]:
        source = self._source
        parts = cut(region, source.piece) if isinstance(source, Piecewise) else [region]
        return [x for part in parts for x in demands(source, part) if x.node in self._inputs]


def _has_long_runs(node: Source, boxes: Sequence[Region]) -> bool:
    """Whether the latest box takes its chunks whole, or in long runs."""
    chunks, itemsize = node.layout.chunks, node.layout.dtype.itemsize
    if node.decodes or not boxes:
        return True
    _, length = span(clip(extent(boxes[-1]), chunks), c_strides(chunks, itemsize), itemsize, 0)
    return length >= min(_LONG_RUN, node.layout.chunk_nbytes)


def _advise(wanted: Mapping[Source, Sequence[Region]]) -> None:
    """An error is left for the read itself to raise."""
    for node, boxes in wanted.items():
        for box in boxes:
            node.read_ahead(box)


def _disk_reads() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def fetching_ahead(
    task: Callable[[Region], _T], source: Source, blocks: Tiling, threads: int
) -> tuple[Callable[[Region], _T], int]:
    """A task that first brings its block's chunks into the cache, and the threads to run it on.

    To hide a server's delay, more blocks are started than `threads`, but no more are ever inside `task`.
    """
    if all(node.in_flight == 1 for node in graph(source)) or not (first := _distant(source, blocks[0])):
        return task, threads
    cores = threading.Semaphore(threads)

    def fetch_first(region: Region) -> _T:
        for node, boxes, _ in _distant(source, region):
            assert isinstance(node, Prefetching)
            for box in boxes:
                node.prefetch(box)
        with cores:
            return task(region)

    nbytes = sum(each.effort() * each.node.layout.dtype.itemsize for each in first)
    chunks = sum(each.effort() / math.prod(each.node.layout.chunks) for each in first)
    wanted = math.ceil(max(each.node.in_flight for each in first) / max(1, chunks))
    ahead = min(wanted, shared_cache.capacity // 4 // max(1, nbytes))
    return (fetch_first if ahead else task), threads + ahead


def _distant(source: Source, region: Region) -> list[Demand]:
    found = demands(source, region)
    return [each for each in found if each.node.in_flight > 1 and isinstance(each.node, Prefetching)]
