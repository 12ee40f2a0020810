"""The order of an epoch. It depends on the seed and the epoch, and never on the ranks."""

import numpy as np

from dosna_like._base.grid import Array


def generator(seed: int, epoch: int) -> np.random.RandomState:
    """NumPy keeps this class's draws the same in every version, so a saved state outlives an upgrade."""
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=[epoch])))


def weighted(totals: Array, random: np.random.RandomState) -> Array:
    """Draws with replacement, from the running totals of the weights."""
    return totals.searchsorted(random.random_sample(len(totals)) * totals[-1:], "right")


def lane_count(batch_size: int) -> int:
    return min(batch_size, 16 * min(max(1, batch_size // 128), 8))


def by_chunks(chunks: Array, batch_size: int, random: np.random.RandomState) -> Array:
    """An order for rows that lie in these chunks, in which each lane of a batch streams through its own.

    A lane is a fixed run of slots, so it falls to the same rank, or two, in every step.
    """
    if not len(chunks):
        return np.empty(0, np.int64)
    mixed = random.permutation(len(chunks))
    turns = random.permutation(int(chunks.max()) + 1).astype(np.min_scalar_type(int(chunks.max())))
    stream = mixed[turns[chunks[mixed]].argsort(kind="stable")]
    lanes, (steps, rest) = lane_count(batch_size), divmod(len(chunks), batch_size)
    full, short = (np.arange(size) * lanes // max(1, size) for size in (batch_size if steps else 0, rest))
    order = np.empty_like(stream)
    order[np.concatenate([np.tile(full, steps), short]).astype(np.uint8).argsort(kind="stable")] = stream
    return order


def row_seeds(seed: int, epoch: int, positions: Array) -> Array:
    """A number below 2**32 for each position in the order. Positions below that all get different ones."""
    mixed = positions.astype(np.uint32)
    for key in np.random.SeedSequence(seed, spawn_key=[epoch, 1]).generate_state(3):
        mixed = (mixed + key) * np.uint32(0x9E3779B1)  # Each of these steps can be undone.
        mixed ^= mixed >> 15
    return mixed.astype(np.int64)
