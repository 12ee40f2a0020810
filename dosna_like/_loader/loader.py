"""The loader: its arguments, its epochs and its place in them."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._engine.job import Job
from dosna_like._grid import Array
from dosna_like._handles import arguments
from dosna_like._handles.session import Context, alone
from dosna_like._loader import orders
from dosna_like._loader.batch import EXTRAS, Batch, check_room_for_extras
from dosna_like._loader.devices import Placement
from dosna_like._loader.passes import Pass, Settings
from dosna_like._loader.sharding import LAST, step_count
from dosna_like._ranks import ALONE
from dosna_like._table import Ragged, Table
from dosna_like._table.ragged import Rows, select_rows
from dosna_like._table.row_reader import RowReader


@dataclass
class _Start:
    """Where an iterator begins. One that is withdrawn before its first batch begins the next pass instead."""

    epoch: int
    step: int
    withdrawn: bool = False


class Loader:
    """Batches for data-parallel training.

    Every rank takes `len(loader)` steps, every row is valid exactly once, and the order does not depend on
    the number of ranks. Each pass is the next epoch. Making a loader is independent, and starting a pass is
    collective. A pickled loader keeps its rank's share and its position, and does not communicate.

    Args:
        source: A table, anything that `Table` accepts, or one dataset, which becomes the column "data".
        batch_size: The rows of one step on all ranks together.
        shuffle: False, True, or "chunks", which decodes each compressed chunk about once.
        seed: With the epoch, it determines the order and `Batch.seeds`.
        last: "short" leaves the last batch short, "pad" fills every batch with masked rows to one size, and
            "drop" omits a short last batch.
        sampler: A sequence of rows, or a function of the epoch that returns one.
        weights: One number per row. Rows are then drawn with replacement.
        transform: A function that takes a `Batch` and returns it, or a dict of columns.
        to: A torch device for every numeric column, or a mapping of columns to devices.
        prefetch: The number of threads that read and transform ahead of the loop. `workers` replaces them.
        workers: The number of processes that read and transform, for a transform that holds Python's
            interpreter lock. They are forked for each pass, and give the same batches in the same order.
        extras: Whether `index`, `mask`, `seeds` and `global_count` are keys of each batch as well as
            attributes. Lightning needs that, since it rebuilds dicts.
        comm: The ranks, as for a `Cluster`; "torch" serves under torchrun or Lightning. The default is the
            source's ranks.
        rank: With `world_size`, it replaces `comm`, and the loader does not communicate.
        world_size: The number of ranks that share each batch.

    Example:
        >>> loader = dn.Loader({"x": np.arange(5)}, batch_size=2)
        >>> [batch["x"].tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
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
        workers: int = 0,
        extras: bool = False,
    ) -> None:
        self._reader = reader = RowReader(_as_table(source))
        if rank is None and world_size is None:
            self._context = reader.context if comm is None else Context(comm)
            self._group = self._context.group_for_sharing("a Loader")
            rank, world_size = self._group.rank, self._group.size
        elif rank is None or world_size is None or comm is not None:
            raise ValueError("give both rank= and world_size=, which replace comm=, or neither")
        elif not 0 <= arguments.integer(rank, "rank") < arguments.integer(world_size, "world_size", 1):
            raise ValueError(f"rank={rank} must be at least 0 and less than world_size={world_size}")
        else:
            self._context, self._group = alone(), ALONE
        self._settings = Settings(
            reader,
            arguments.integer(batch_size, "batch_size", 1),
            arguments.one_of(last, LAST, "last"),
            arguments.integer(seed, "seed", 0),
            transform and arguments.function(transform, "transform"),
            None if to is None else Placement(to),
            arguments.integer(prefetch, "prefetch", 0),
            arguments.integer(workers, "workers", 0),
            bool(extras),
            int(rank),
            int(world_size),
        )
        if extras and not transform:
            check_room_for_extras(reader.names)
        if self._settings.placement and not transform:
            self._settings.placement.check([*reader.names, *(EXTRAS if extras else ())])
        self._kind = _order_kind(shuffle, sampler, weights)
        self._sampler = sampler if sampler is None or callable(sampler) else _sampled(sampler, len(reader))
        self._totals = None if weights is None else _running_totals(weights, len(reader))
        self._next = self._position = 0, 0  # The (epoch, step) of the next pass, and of a saved state.
        self._forget_passes()

    def _forget_passes(self) -> None:
        self._made: tuple[int, Rows] | None = None
        self._unstarted: _Start | None = None
        self._pass = Pass(self._settings, 0, range(0))

    def __getstate__(self) -> dict[str, Any]:
        """An iterator cannot be pickled, so the copy's next pass continues from the saved position."""
        local = "_context", "_group", "_made", "_unstarted", "_pass"
        kept = {name: value for name, value in vars(self).items() if name not in local}
        return {"kept": kept, "has_default_ranks": not self._context._chosen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["kept"])
        self._context, self._group = Context() if state["has_default_ranks"] else alone(), ALONE
        self._next = self._position
        self._forget_passes()

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        count = len(self._reader) if self._sampler is None else len(self._order(self._position[0]))
        return step_count(count, self._settings.batch_size, self._settings.last)

    def __iter__(self) -> Iterator[Batch]:
        """Start the next pass. Collective."""
        settings, (epoch, first) = self._settings, self._next
        self._check_ranks()
        with self._group.collective(
            "a pass of a Loader", self._facts(), {"epoch": epoch, "step": first, "last": settings.last}
        ):
            order = self._order(epoch)
            if self._group.size > 1:
                self._check_same(order)
            lanes = orders.lane_count(settings.batch_size) if self._kind == "chunks" else 0
            self._pass = Pass(settings, epoch, order, lanes / settings.ranks)
        steps = range(first, step_count(len(order), settings.batch_size, settings.last))
        self._next = epoch + 1, 0
        self._position = (epoch, first) if steps else self._next
        self._unstarted = start = _Start(epoch, first)
        return self._batches(self._pass, start, steps)

    def _check_ranks(self) -> None:
        """Lightning may have started its workers since the loader was made, or a pickle may have moved it."""
        group, settings = self._context.group_for_sharing("a Loader"), self._settings
        if group.size > 1 and (group.rank, group.size) != (settings.rank, settings.ranks):
            raise ValueError(
                f"this Loader was made for rank {settings.rank} of {settings.ranks}, but runs on rank "
                f"{group.rank} of {group.size}; make one on each rank, and pass its state_dict() between them"
            )

    def _check_same(self, order: Rows) -> None:
        """Collective."""
        job = Job("a pass of a Loader", self._group, 1)
        with self._group.collective(job.call, {"table": self._reader.table, "order": order}):
            self._reader.check_same(job)

    def _batches(self, current: Pass, start: _Start, steps: range) -> Iterator[Batch]:
        if start.withdrawn:
            yield from self
            return
        epoch, self._unstarted = start.epoch, None
        with contextlib.closing(current.batches(steps)) as batches:
            for step, batch in enumerate(batches, steps.start):
                if self._position == (epoch, step):  # Otherwise the user has moved on to another position.
                    self._position = (epoch, step + 1) if step + 1 < steps.stop else (epoch + 1, 0)
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Independent, but all ranks must choose the same.

        A state that was loaded for that same epoch keeps its step.
        """
        epoch = arguments.integer(epoch, "epoch", 0)
        self._next = self._position = self._next if epoch == self._next[0] else (epoch, 0)

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """What Lightning asks of a loader: `sampler.set_epoch`, and the `batch_size` of one rank."""
        return SimpleNamespace(
            sampler=SimpleNamespace(set_epoch=self._announce_epoch),
            batch_size=-(-self._settings.batch_size // self._settings.ranks),
        )

    def _announce_epoch(self, epoch: int) -> None:
        """Lightning makes its first iterator before it announces the epoch, so that one must start again."""
        if start := self._unstarted:
            start.withdrawn, self._next, self._unstarted = True, (start.epoch, start.step), None
        self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered. Independent.

        The result is a small dict that JSON can hold, and it is the same on every rank.
        """
        return {**self._facts(), **self._digests, "epoch": self._position[0], "step": self._position[1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a result of `state_dict`, on any number of ranks. Independent.

        Raises ValueError if the state was saved with another batch size, seed, order or selection of rows.
        """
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
        self._next = self._position = (
            arguments.integer(state["epoch"], "epoch", 0),
            arguments.integer(state["step"], "step", 0),
        )

    @property
    def stats(self) -> dict[str, float]:
        """Figures of this rank's current or last pass. Independent.

        The counts are `rows` (the valid ones), `bytes` and `chunks_decoded`. `wait` is the seconds for which
        the training loop stood still. `read`, `transform` and `transfer` are seconds too, and add up over the
        threads and workers.
        """
        return self._pass.stats()

    def __repr__(self) -> str:
        settings = self._settings
        return (
            f"<Loader: {len(self._reader):,} rows in batches of {settings.batch_size}, order {self._kind}, "
            f"rank {settings.rank} of {settings.ranks}, epoch {self._position[0]}>"
        )

    def _facts(self) -> dict[str, Any]:
        """What the order depends on."""
        settings = self._settings
        facts = {
            "length": len(self._reader),
            "batch_size": settings.batch_size,
            "seed": settings.seed,
            "order": self._kind,
        }
        return facts | ({"chunking": zlib.crc32(self._chunks.tobytes())} if self._kind == "chunks" else {})

    @functools.cached_property
    def _digests(self) -> dict[str, int]:
        """Of the arrays that the order depends on."""
        arrays = {
            "rows": self._reader.entries,
            "weights": self._totals,
            "samples": None if callable(self._sampler) else self._sampler,
        }
        return {name: _checksum(array) for name, array in arrays.items() if array is not None}

    @functools.cached_property
    def _chunks(self) -> Array:
        return self._reader.chunk_numbers()

    def _order(self, epoch: int) -> Rows:
        if self._made is None or self._made[0] != epoch:
            self._made = epoch, self._make_order(epoch)
        return self._made[1]

    def _make_order(self, epoch: int) -> Rows:
        count, random = len(self._reader), orders.generator(self._settings.seed, epoch)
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
