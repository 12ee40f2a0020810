"""Which rows a rank gets in a step: the order of an epoch, and each rank's part of it.

The order depends on the seed and the epoch, and never on the ranks.
"""

import functools
import zlib
from typing import Any, NamedTuple

import numpy as np

from dosna_like._table import Table
from dosna_like._table.ragged import Rows, as_array, select_rows
from dosna_like.base.grid import Array, portion

LAST = ("short", "pad", "drop")


class Position(NamedTuple):
    """A place between two steps."""

    epoch: int
    step: int = 0
    rows_moved: int = 0
    """The rows that the earlier steps have left to the later ones. It depends on the ranks that took them."""


class Shard(NamedTuple):
    """One rank's part of a global batch."""

    valid: range
    """The rank's valid rows, as positions in the epoch's order."""
    padding: int
    """How many masked rows follow them. They repeat the row before `valid.stop`."""
    global_count: int

    def positions(self) -> range | Array:
        """Those of the valid rows, and then those of the padding."""
        if not self.padding:
            return self.valid
        return np.append(as_array(self.valid), np.full(self.padding, self.valid.stop - 1))


def step_count(count: int, batch_size: int, last: str) -> int:
    return count // batch_size if last == "drop" else -(-count // batch_size)


def shard_of(
    count: int, batch_size: int, last: str, step: int, rank: int, ranks: int, start: Position
) -> Shard:
    """A step's rows go to the ranks in contiguous runs, and the first ranks take the remainder.

    With "short", the steps before the last give up rows until every rank has one in each step, if they can.
    """
    steps, moved = step_count(count, batch_size, last), start.rows_moved
    left = count - start.step * batch_size + moved
    least = ranks if last == "short" and left >= (steps - start.step) * ranks else 1
    first, end = (min(n * batch_size - moved, count - (steps - n) * least) for n in (step, step + 1))
    own = portion(rows := end - first, rank, ranks)
    wanted = -(-batch_size // ranks) if last == "pad" else max(1, len(own))
    return Shard(range(first + own.start, first + own.stop), wanted - len(own), rows)


class Order:
    """The rows of each epoch, as positions in the table. The arguments are those of a `Loader`."""

    def __init__(
        self,
        table: Table,
        batch_size: int,
        seed: int,
        shuffle: object,
        sampler: Any,
        weights: Any,
        draws: int | None,
    ) -> None:
        self._table, self._batch_size, self._seed = table, batch_size, seed
        self.kind = _kind(shuffle, sampler, weights is not None or draws is not None)
        if draws and not len(table):
            raise ValueError(f"cannot draw samples={draws} from a table without rows")
        self._draws = draws or len(table)
        self.kind = self.kind if draws is None else f"{draws} draws{'' if weights is None else ' by weights'}"
        self._is_drawn = draws is not None
        self.lanes = min(batch_size, 16 * min(max(1, batch_size // 128), 8)) if self.kind == "chunks" else 0
        self._sampler = sampler if sampler is None or callable(sampler) else _sampled(sampler, len(table))
        self._totals = None if weights is None else _running_totals(weights, len(table))
        self._latest: dict[int, Rows] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}

    def length(self, epoch: int) -> int:
        return self._draws if self._sampler is None else len(self.rows(epoch))

    def rows(self, epoch: int) -> Rows:
        if epoch not in self._latest:
            self._latest = {epoch: self._draw(epoch)}
        return self._latest[epoch]

    def _draw(self, epoch: int) -> Rows:
        count, seeds = len(self._table), np.random.SeedSequence(self._seed, spawn_key=[epoch])
        # NumPy keeps this class's draws the same in every version, so a saved state outlives an upgrade.
        random = np.random.RandomState(np.random.PCG64(seeds))
        if self._sampler is not None:
            return _sampled(self._sampler(epoch), count) if callable(self._sampler) else self._sampler
        if self._totals is not None:
            return self._totals.searchsorted(random.random_sample(self._draws) * self._totals[-1:], "right")
        if self._is_drawn:
            return random.randint(count, size=self._draws, dtype=np.int64)
        if self.kind == "chunks":
            return _by_chunks(self._chunks, self._batch_size, self.lanes, random)
        return random.permutation(count) if self.kind == "shuffled" else range(count)

    @functools.cached_property
    def _chunks(self) -> Array:
        return self._table._contents.chunk_numbers(self._table.columns, self._table._rows)

    def facts(self) -> dict[str, Any]:
        """What the order depends on, beside the arrays."""
        facts = dict(length=len(self._table), batch_size=self._batch_size, seed=self._seed, order=self.kind)
        return facts | ({"chunking": zlib.crc32(self._chunks.tobytes())} if self.kind == "chunks" else {})

    def digests(self, position: Position) -> dict[str, int]:
        """Of the arrays that the order depends on. Within an epoch, so is a sampler function's result."""
        if position.step and callable(self._sampler):
            return self._fixed_digests | {"samples": _checksum(self.rows(position.epoch))}
        return self._fixed_digests

    @functools.cached_property
    def _fixed_digests(self) -> dict[str, int]:
        samples = None if callable(self._sampler) else self._sampler
        arrays = {"rows": self._table._rows, "weights": self._totals, "samples": samples}
        return {name: _checksum(array) for name, array in arrays.items() if array is not None}


def _kind(shuffle: object, sampler: object, is_drawn: bool) -> str:
    if not isinstance(shuffle, bool | np.bool_) and shuffle != "chunks":
        raise ValueError(f"shuffle must be False, True or 'chunks', not {shuffle!r}")
    kinds = ["sampler"] * (sampler is not None) + ["weights"] * is_drawn
    if shuffle == "chunks" or (shuffle and not is_drawn):  # Draws are shuffled as it is.
        kinds.append("chunks" if shuffle == "chunks" else "shuffled")
    if len(kinds) > 1:
        raise ValueError("shuffle, sampler and weights or samples each set the order; give only one of them")
    is_sequence = hasattr(sampler, "__getitem__") or hasattr(sampler, "__next__")
    if not (sampler is None or callable(sampler) or is_sequence):
        raise TypeError(  # One of torch's samplers would be read once, and would differ between ranks.
            f"sampler must be a sequence of rows or a function of the epoch, not {type(sampler).__name__}; "
            "the loader shuffles and shards by itself, with shuffle= or weights="
        )
    return kinds[0] if kinds else "sequential"


def _sampled(rows: Any, count: int) -> Rows:
    return select_rows(rows if hasattr(rows, "shape") else list(rows), count)


def _running_totals(weights: Any, count: int) -> Array:
    values = np.ma.filled(np.ma.asarray(weights, np.float64), np.nan)
    if (shape := values.shape) != (count,):
        raise ValueError(f"weights must have one entry for each of the {count} rows, but has shape {shape}")
    if not np.isfinite(values).all() or (values < 0).any() or (count and not values.any()):
        raise ValueError("weights must be finite and not negative, and at least one must be positive")
    return np.cumsum(values / values.max(initial=0))


def _checksum(values: Rows) -> int:
    """A range and the array of its numbers give the same."""
    if not isinstance(values, range):
        steps, kind = np.diff(values), values.dtype.kind
        if not (kind == "i" and len(values) and steps.all() and (steps == steps[:1]).all()):
            return zlib.crc32(values.astype("<f8" if kind == "f" else "<i8").tobytes())
    return zlib.crc32(str([*map(int, values[:2]), len(values)]).encode())


def _by_chunks(chunks: Array, batch_size: int, lanes: int, random: np.random.RandomState) -> Array:
    """An order for rows that lie in these chunks, in which each lane of a batch streams through its own.

    A lane is a fixed run of slots, so it falls to the same rank, or two, in every step.
    """
    if not len(chunks):
        return np.empty(0, np.int64)
    mixed = random.permutation(len(chunks))
    places = random.permutation(int(chunks.max()) + 1).astype(np.min_scalar_type(int(chunks.max())))
    stream = mixed[places[chunks[mixed]].argsort(kind="stable")]
    steps, rest = divmod(len(chunks), batch_size)
    full, short = (np.arange(size) * lanes // max(1, size) for size in (batch_size if steps else 0, rest))
    order = np.empty_like(stream)
    order[np.concatenate([np.tile(full, steps), short]).astype(np.uint8).argsort(kind="stable")] = stream
    return order
