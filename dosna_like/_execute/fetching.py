"""Hiding a server's delay: more blocks are started than there are cores, and they take turns to compute."""

import math
import threading
from collections.abc import Callable
from typing import TypeVar

from dosna_like._graph.chunked import Prefetching, shared_cache
from dosna_like._graph.derived import Demand, demands, graph
from dosna_like.base.grid import Region, Tiling
from dosna_like.storage import Source

_T = TypeVar("_T")


def fetching_ahead(
    task: Callable[[Region], _T], source: Source, blocks: Tiling, threads: int
) -> tuple[Callable[[Region], _T], int]:
    """A task that first brings its block's chunks into the cache, and the threads to run it on.

    No more than `threads` of them are ever inside `task`.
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
