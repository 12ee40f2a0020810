"""The loader: its arguments, its epochs and its place in them."""

import contextlib
import functools
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._engine.job import Job
from dosna_like._grid import Array
from dosna_like._handles import arguments
from dosna_like._handles.session import Context, alone
from dosna_like._loader import orders
from dosna_like._loader.batch import Batch
from dosna_like._loader.dealing import LAST, step_count
from dosna_like._loader.devices import Placement
from dosna_like._loader.passes import SMALLEST_CACHE, Pass, Settings
from dosna_like._ranks import ALONE
from dosna_like._table import Ragged, Table
from dosna_like._table.ragged import Rows, select_rows


class Loader:
    """Batches of a table, a pool, a mapping of columns, or one dataset (as the column "data").

    `batch_size` is that of all ranks together. Every rank takes `len(loader)` steps, and every row is
    valid exactly once. Each pass is the next epoch; under MPI, starting one is collective.

    `shuffle` is False, True, or "chunks", which decodes each chunk about once. `sampler` is a sequence of
    rows, or a function of the epoch that returns one. `weights` draws rows with replacement. `last` is
    "short", "pad" or "drop". `transform(batch)` runs on the `prefetch` threads. `to` is a torch device,
    or a mapping of columns to devices. `comm` is as for a Cluster, so "torch" serves under torchrun or
    Lightning; `rank` and `world_size` replace it, and need no communication.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        shuffle: bool | Literal["chunks"] = False,
        seed: int = 0,
        last: str = "short",
        sampler: ArrayLike | Callable[[int], ArrayLike] | None = None,
        weights: ArrayLike | None = None,
        transform: Callable[[Batch], Any] | None = None,
        to: Any = None,
        prefetch: int = 2,
        comm: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        table = _as_table(source)
        if rank is None and world_size is None:
            self._context = table._context if comm is None else Context(comm)
            self._group = self._context.group_for_sharing("a Loader")
            rank, world_size = self._group.rank, self._group.size
        elif rank is None or world_size is None or comm is not None:
            raise ValueError("give both rank= and world_size=, which replace comm=, or neither")
        elif not 0 <= arguments.integer(rank, "rank") < arguments.integer(world_size, "world_size", 1):
            raise ValueError(f"rank={rank} must be at least 0 and less than world_size={world_size}")
        else:
            self._context, self._group = alone(), ALONE
        self._settings = Settings(
            table,
            arguments.integer(batch_size, "batch_size", 1),
            arguments.one_of(last, LAST, "last"),
            arguments.integer(seed, "seed", 0),
            transform and arguments.function(transform, "transform"),
            None if to is None else Placement(to),
            int(rank),
            int(world_size),
        )
        if self._settings.placement and not transform:
            self._settings.placement.check(table.columns)
        self._kind = _order_kind(shuffle, sampler, weights)
        self._sampler = sampler if sampler is None or callable(sampler) else _sampled(sampler, len(table))
        self._totals = None if weights is None else _running_totals(weights, len(table))
        self._prefetch = arguments.integer(prefetch, "prefetch", 0)
        self._next = self._place = 0, 0  # The (epoch, step) of the next pass, and of a saved state.
        self._made: tuple[int, Rows] | None = None
        self._pass = Pass(self._settings, 0, range(0))

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        count = len(self._settings.table) if self._sampler is None else len(self._order(self._place[0]))
        return step_count(count, self._settings.batch_size, self._settings.last)

    def __iter__(self) -> Iterator[Batch]:
        settings, (epoch, first) = self._settings, self._next
        self._context.group_for_sharing("a Loader")  # Lightning may have started its workers since.
        with self._group.collective(
            "a pass of a Loader", self._facts(), {"epoch": epoch, "step": first, "last": settings.last}
        ):
            order = self._order(epoch)
            if self._group.size > 1:
                self._check_same(order)
            self._pass = Pass(settings, epoch, order, self._cache_size())
        steps = range(first, step_count(len(order), settings.batch_size, settings.last))
        self._next = epoch + 1, 0
        self._place = (epoch, first) if steps else self._next
        return self._batches(self._pass, epoch, steps)

    def _check_same(self, order: Rows) -> None:
        """Collective."""
        job, table = Job("a pass of a Loader", self._group, 1), self._settings.table
        with self._group.collective(job.call, {"table": table, "order": order}):
            table._contents.check_same(job, 'pass comm="self"')

    def _batches(self, current: Pass, epoch: int, steps: range) -> Iterator[Batch]:
        try:
            with contextlib.closing(current.batches(steps, self._prefetch)) as made:
                for step in steps:
                    asked = time.perf_counter()
                    batch, nbytes, handover = next(made)
                    handover.complete()
                    current.wait += time.perf_counter() - asked
                    current.rows += len(batch._hand.places)
                    current.bytes += nbytes
                    if self._place == (epoch, step):  # Otherwise the user has moved on to another place.
                        self._place = (epoch, step + 1) if step + 1 < steps.stop else (epoch + 1, 0)
                    yield batch
        finally:
            current.cache.reset()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A state loaded for that same epoch keeps its step."""
        epoch = arguments.integer(epoch, "epoch", 0)
        self._next = self._place = self._next if epoch == self._next[0] else (epoch, 0)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as small JSON. It is the same on every rank."""
        return {**self._facts(), **self._digests, "epoch": self._place[0], "step": self._place[1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved state, on any number of ranks."""
        facts = self._facts()
        if not isinstance(state, Mapping) or not {*facts, "epoch", "step"} <= state.keys():
            raise ValueError(
                f"this is not the state_dict() of a Loader with this kind of order: {state!r:.200}"
            )
        for name, value in facts.items():
            if state[name] != value:
                raise ValueError(
                    f"the state was saved with {name} {state[name]!r}, but this loader has {value!r}"
                )
        for name, value in self._digests.items():
            if state.get(name, value) != value:  # States of the first release have no digests.
                raise ValueError(f"the state was saved with other {name} than this loader has")
        self._next = self._place = (
            arguments.integer(state["epoch"], "epoch", 0),
            arguments.integer(state["step"], "step", 0),
        )

    @property
    def stats(self) -> dict[str, float]:
        """For this rank's current or last pass: valid `rows`, `bytes`, `chunks_decoded`, and seconds.

        `wait` is how long the training loop stood still; `read`, `transform` and `transfer` add up over
        the threads.
        """
        return self._pass.stats()

    def __repr__(self) -> str:
        settings = self._settings
        return (
            f"<Loader: {len(settings.table):,} rows in batches of {settings.batch_size}, order {self._kind}, "
            f"rank {settings.rank} of {settings.ranks}, epoch {self._place[0]}>"
        )

    def _facts(self) -> dict[str, Any]:
        """What the order depends on."""
        settings = self._settings
        facts = {
            "length": len(settings.table),
            "batch_size": settings.batch_size,
            "seed": settings.seed,
            "order": self._kind,
        }
        return facts | ({"chunking": zlib.crc32(self._chunks.tobytes())} if self._kind == "chunks" else {})

    @functools.cached_property
    def _digests(self) -> dict[str, int]:
        """Of the arrays that the order depends on."""
        table = self._settings.table
        arrays = {
            "rows": table._rows,
            "weights": self._totals,
            "samples": None if callable(self._sampler) else self._sampler,
        }
        return {name: _checksum(array) for name, array in arrays.items() if array is not None}

    @functools.cached_property
    def _chunks(self) -> Array:
        table = self._settings.table
        return table._contents.chunk_numbers(table._names, table._rows)

    def _cache_size(self) -> int:
        """Room for the chunks that this rank's lanes are in, and those they come to next."""
        settings = self._settings
        grain = settings.table._contents.grain(settings.table._names)
        lanes = orders.lane_count(settings.batch_size) / settings.ranks if self._kind == "chunks" else 0
        return max(SMALLEST_CACHE, int(2.5 * (lanes + 2) * grain.rows * grain.row_bytes))

    def _order(self, epoch: int) -> Rows:
        if self._made is None or self._made[0] != epoch:
            self._made = epoch, self._make_order(epoch)
        return self._made[1]

    def _make_order(self, epoch: int) -> Rows:
        count, random = len(self._settings.table), orders.generator(self._settings.seed, epoch)
        if self._sampler is not None:
            return _sampled(self._sampler(epoch), count) if callable(self._sampler) else self._sampler
        if self._totals is not None:
            return orders.weighted(self._totals, random)
        if self._kind == "chunks":
            return orders.by_chunks(self._chunks, self._settings.batch_size, random)
        return random.permutation(count) if self._kind == "shuffled" else range(count)


def _checksum(values: Rows) -> int:
    """A range and the array of its numbers give the same."""
    if not isinstance(values, range) and values.dtype.kind == "i" and len(values):
        first, last = int(values[0]), int(values[-1])
        step = int(values[1]) - first if len(values) > 1 else 1
        if step and (np.diff(values) == step).all():
            values = range(first, last + step, step)
    if isinstance(values, range):
        return zlib.crc32(str([*values[:2], len(values)]).encode())
    return zlib.crc32(values.astype("<f8" if values.dtype.kind == "f" else "<i8").tobytes())


def _as_table(source: Any) -> Table:
    if isinstance(source, Table):
        return source
    return Table({"data": source} if hasattr(source, "shape") or isinstance(source, Ragged) else source)


def _order_kind(shuffle: object, sampler: object, weights: object) -> str:
    if not isinstance(shuffle, bool | np.bool_) and shuffle != "chunks":
        raise ValueError(f"shuffle must be False, True or 'chunks', not {shuffle!r}")
    if not (
        sampler is None
        or callable(sampler)
        or hasattr(sampler, "__getitem__")
        or isinstance(sampler, Iterator)
    ):
        raise TypeError(  # One of torch's samplers would be read once, and would differ between ranks.
            f"sampler must be a sequence of rows or a function of the epoch, not {type(sampler).__name__}; "
            "the loader shuffles and shards by itself, with shuffle= or weights="
        )
    kinds = ["sampler"] * (sampler is not None) + ["weights"] * (weights is not None)
    if shuffle == "chunks" or (shuffle and weights is None):  # Weighted draws are shuffled as it is.
        kinds.append("chunks" if shuffle == "chunks" else "shuffled")
    if len(kinds) > 1:
        raise ValueError("shuffle, sampler and weights each set the order; give only one of them")
    return kinds[0] if kinds else "sequential"


def _sampled(rows: Any, count: int) -> Rows:
    return select_rows(rows if hasattr(rows, "shape") else list(rows), count)


def _running_totals(weights: ArrayLike, count: int) -> Array:
    values = np.asarray(weights, np.float64)
    if values.shape != (count,):
        raise ValueError(
            f"weights must have one entry for each of the {count} rows, but has shape {values.shape}"
        )
    if not np.isfinite(values).all() or (values < 0).any() or (count and not values.any()):
        raise ValueError("weights must be finite and not negative, and at least one must be positive")
    return np.cumsum(values / values.max(initial=0))
