"""The shuffle of a writer: which rank encodes each chunk, and in which round the writes to it go there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dosna_like.base.grid import Array


class Share(NamedTuple):
    """What one rank does."""

    rounds: int
    load: int
    """About the most bytes that any rank handles in one."""
    moves: bool
    """Whether any rank sends anything."""
    sends: Array
    """For each of the rank's runs of writes, its owner and its round."""
    owns: Array
    """For each of its chunks, the number and the round in which the last write to it comes."""


def shares(
    everyone: Sequence[Array], chunks: Array, chunk_nbytes: int, room: int, turn: int = 0
) -> list[Share]:
    """Ranks get equal numbers of chunks, and where they can those to which they have written most.

    Args:
        everyone: For each rank, the chunk and the bytes of each run. A run of no chunk gets the round -1.
        chunks: The ascending numbers of the chunks to write.
        room: The bytes that a rank should take in, or give out, in one round.
        turn: The rank that is the first to get a chunk that is left over.
    """
    size, count = len(everyone), len(chunks)
    numbers, nbytes = np.concatenate(everyone).T
    senders = np.repeat(np.arange(size), list(map(len, everyone)))
    used = np.isin(numbers, chunks)
    places, nbytes, own_senders = chunks.searchsorted(numbers[used]), nbytes[used], senders[used]
    owners = _owners(count, places, own_senders, nbytes, size, turn)

    # An owner takes its chunks in order. After the runs of each comes the chunk itself, to be encoded.
    every = np.concatenate([places, np.arange(count)])
    costs, takers = np.concatenate([nbytes, np.full(count, chunk_nbytes)]), owners[every]
    order = np.lexsort((every, takers))
    totals = np.bincount(takers, costs, size)
    before = np.cumsum(costs[order]) - costs[order] - (np.cumsum(totals) - totals)[takers[order]]
    most = max(totals.max(), np.bincount(own_senders, nbytes, size).max())
    rounds = np.empty(len(every), np.int64)
    rounds[order] = before * np.ceil(most / room) // np.maximum(1, totals[takers[order]])

    sends = np.full((len(numbers), 2), -1)
    sends[used] = np.stack([takers, rounds], 1)[: len(places)]
    by_owner = np.stack([chunks, rounds[len(places) :]], 1)[owners.argsort(kind="stable")]
    total = int(rounds.max(initial=-1)) + 1
    common = total, int(most) // max(1, total), bool((owners[places] != own_senders).any())
    parts = (
        np.split(rows, np.cumsum(np.bincount(ranks, minlength=size))[:-1])
        for rows, ranks in ((sends, senders), (by_owner, owners))
    )
    return [Share(*common, *own) for own in zip(*parts, strict=True)]


def _owners(count: int, places: Array, senders: Array, nbytes: Array, size: int, turn: int) -> Array:
    pairs, pair_of = np.unique(places * size + senders, return_inverse=True)
    (chunk, rank), written = np.divmod(pairs, size), np.bincount(pair_of, nbytes, len(pairs))
    order = np.lexsort((pairs * 2654435761 % 65521, written, chunk))  # Ties go to any rank alike.
    best = order[np.diff(chunk[order], append=count) != 0]

    # A rank with too many gives up those to which it has written least.
    quota = -(-count // size)
    best = best[np.lexsort((-written[best], rank[best]))]
    best = best[np.arange(len(best)) - rank[best].searchsorted(rank[best]) < quota]
    owners = np.full(count, -1)
    owners[chunk[best]] = rank[best]
    ranks = np.roll(np.arange(size), -turn)
    free = np.repeat(ranks, quota - np.bincount(rank[best], minlength=size)[ranks])
    owners[owners < 0] = free[: count - len(best)]
    return owners
