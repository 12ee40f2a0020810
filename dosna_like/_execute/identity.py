"""Whether two arrays are the same: on two ranks, or in a run and the one that resumes it.

A source shows it by its `origin` between ranks, and by its `stamp` between runs. Where those prove nothing,
every value is checksummed. Nothing is taken for the same on a sample. Another library's array may be slow to
read, so once the ranks have compared all of one, they only look for changes, each in its own share.
"""

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence

import imagecodecs
import numpy as np

from dosna_like._comm.group import Group
from dosna_like._execute.job import Job
from dosna_like._execute.target import check_size
from dosna_like._graph.arrays import ArraySource, SlicedSource
from dosna_like._graph.derived import graph, operands, outline
from dosna_like._graph.origins import digest, origin_of
from dosna_like.base.grid import MIB, Array, Tiling, clip, grow, portion
from dosna_like.base.threads import in_order
from dosna_like.storage import Source, Volume

_TILE = 4 * MIB
_compared: weakref.WeakKeyDictionary[Source, tuple[Group, list[int]]] = weakref.WeakKeyDictionary()
"""The ranks that found a source to be the same, and the checksums of its tiles."""


def identity_of(sources: Sequence[Source]) -> str | None:
    """Text that ranks share only if they have the same arrays; or None if only their values can tell."""
    origins = [[(_form(each), origin_of(each)) for each in operands(source)] for source in sources]
    known = all(origin for own in origins for _, origin in own)
    return digest((list(map(_form, sources)), origins)) if known else None


def check_same(job: Job, what: str, inputs: Mapping[str, Source], remedy: str) -> None:
    """Collective. Each rank reads only its share, so differing arrays would be silently mixed."""
    group = job.group
    if group.size == 1 or job.same >= set(inputs.values()):
        return

    def compare(label: str, seen: Sequence[object]) -> None:
        for rank in (rank for rank, facts in enumerate(seen) if facts != seen[0]):
            where = f", first in {label}" if label else ""
            raise ValueError(f"{job.call} got different {what} on rank 0 and rank {rank}{where}; {remedy}")

    mine = {label: (_form(source), "steps") for label, source in inputs.items()}
    inputs = {
        f"{label} (its operand {number + 1})".lstrip() if each is not source else label: each
        for label, source in inputs.items()
        for number, each in enumerate(operands(source))
    }
    mine |= {label: (_form(each), origin_of(each)) for label, each in inputs.items()}
    agree = len(set(group.share(digest(mine)))) == 1
    everyones = [mine] * group.size if agree else group.share(mine)
    compare("", [] if agree else [list(facts) for facts in everyones])
    for label in (label for label in mine if not agree or not mine[label][1]):
        forms, origins = zip(*(facts[label] for facts in everyones), strict=True)
        compare(label, forms)
        # Each host may have its own copy of a file.
        if (len(set(origins)) > 1 or not origins[0]) and not _unchanged(job, source := inputs[label]):
            _compared.pop(source, None)
            sums, own = _checksums(job, source, [origin or rank for rank, origin in enumerate(origins)])
            compare(label, sums)
            kinds = set(map(type, graph(source)))
            if not any(origins) and SlicedSource in kinds and ArraySource not in kinds:
                _compared[source] = group, own


def _unchanged(job: Job, source: Source) -> bool:
    """Collective. Whether the ranks have compared all of a source before, and its tiles are as they were."""
    group, before = _compared.get(source, (None, []))
    share = portion(len(before), job.group.rank, job.group.size)
    own = before[share.start : share.stop]
    return all(job.group.share(group is job.group and tile_checksums(source, share, job.threads) == own))


def _form(source: Source) -> str:
    """What the division of work depends on."""
    layout = source.layout
    return f"{layout.shape} {layout.dtype} {layout.chunks if source.decodes else ''} {outline(source)}"


def state_of(job: Job, source: Source) -> str:
    """Collective. Text that two runs share only if the values are the same. The ranks have compared them."""
    holder = job.only_rank or 0
    # A volume may know only of its own rank's writes. Other stamps may list a folder, so one rank asks.
    all_ask = job.only_rank is None and any(isinstance(x, Volume) for x in graph(source))
    stamps = job.group.share(source.stamp() if all_ask or job.group.rank == holder else None)
    if stamps[holder]:
        values = sorted({stamp for stamp in stamps if stamp})
    else:
        teams = [job.only_rank in (None, rank) or None for rank in range(job.group.size)]
        values = [_checksums(job, source, teams)[0][holder]]
    return digest((source.layout.shape, str(source.layout.dtype), values))


def _checksums(job: Job, source: Source, teams: Sequence[object]) -> tuple[list[str], list[int]]:
    """Collective. Each rank's checksum, and those of the tiles that this one has read.

    Ranks of one team hold one array, and read a part of it each.
    """
    layout, rank, tiles = source.layout, job.group.rank, _tiles(source)
    check_size(dataclasses.replace(layout, chunks=clip(layout.shape, layout.shape)))  # It would never end.
    team = [other for other, each in enumerate(teams) if each == teams[rank]]
    numbers = range(0) if teams[rank] is None else portion(len(tiles), team.index(rank), len(team))
    with job.group.together():
        origin = origin_of(source)
        stamp = origin and numbers and source.stamp()
        found = _memory(origin, stamp, tiles.tile, numbers) if stamp else []
        if not found:
            found += tile_checksums(source, numbers, job.threads)
    sums: dict[object, list[int]] = {}
    for each, part in zip(teams, job.group.share(found), strict=True):
        sums.setdefault(each, []).extend(part)
    digests = {each: digest(parts) for each, parts in sums.items()}
    return [digests[each] for each in teams], found


def _tiles(source: Source) -> Tiling:
    layout = source.layout
    unit = layout.chunks if source.decodes else (1,) * len(layout.shape)
    return Tiling(layout.shape, grow(unit, layout.shape, _TILE // layout.dtype.itemsize))


def tile_checksums(source: Source, numbers: range | None = None, threads: int = 1) -> list[int]:
    tiles = _tiles(source)
    numbers = range(len(tiles)) if numbers is None else numbers
    return list(in_order(lambda number: values_crc(source.peek(tiles[number])), numbers, threads))


@functools.lru_cache(4096)
def _memory(*key: object) -> list[int]:
    """A list in which to keep checksums, so that a file's copies are compared only once."""
    return []


def values_crc(array: Array, total: int = 0) -> int:
    """Of the values alone: the padding of structured types and long doubles is arbitrary."""
    if array.dtype.names:
        return functools.reduce(lambda total, name: values_crc(array[name], total), array.dtype.names, total)
    if array.dtype.kind in "OT":
        array = np.frombuffer(ascii(array.tolist()).encode(), np.uint8)
    elif array.dtype.char == "G":
        return values_crc(array.imag, values_crc(array.real, total))
    elif array.dtype.char == "g":
        with np.errstate(invalid="ignore"):
            fraction, exponent = np.frexp(array)
            high = fraction.astype(float)
            array = np.stack([high, (fraction - high).astype(float), exponent])
    return int(imagecodecs.deflate_crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8), total))
