"""The loader: its arguments, its epochs and its place in them."""

import contextlib
import dataclasses
import functools
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._base.errors import CollectiveError
from dosna_like._base.grid import MIB, Array
from dosna_like._comm import Group, lightning, torch_groups
from dosna_like._comm.choice import follows_workers
from dosna_like._dataset import arguments
from dosna_like._dataset.session import Context, alone
from dosna_like._execute.job import Job
from dosna_like._loader import orders
from dosna_like._loader.batch import EXTRAS, Batch, check_room_for_extras
from dosna_like._loader.devices import Placement
from dosna_like._loader.logged_means import correct_means
from dosna_like._loader.passes import Pass, Settings
from dosna_like._loader.sharding import LAST, Position, step_count
from dosna_like._table import Ragged, Table
from dosna_like._table.ragged import Rows, select_rows
from dosna_like._table.row_reader import RowReader

_CHECKED_BYTES, _CHECKED_ROWS = 16 * MIB, 8
"""A state has checksums of all rows of a table up to that size, and else of so many."""


@dataclass
class _Start:
    """Where an iterator begins. One that is withdrawn before its first batch begins the next pass instead."""

    position: Position
    trainer: Any
    withdrawn: bool = False


class Loader:
    """Batches for data-parallel training.

    Every rank takes `len(loader)` steps, every row is valid exactly once, and the order does not depend on
    the number of ranks. Each pass is the next epoch. Making a loader is independent, and starting a pass is
    collective. A loader that is made before torch's workers start finds them at its first pass. One that is
    pickled on one of several ranks keeps that rank's share and its position, and does not communicate.

    Args:
        source: A table, anything that `Table` accepts, or one dataset, which becomes the column "data".
        batch_size: The rows of one step on all ranks together.
        shuffle: False, True, or "chunks", which decodes each compressed chunk about once.
        seed: With the epoch, it determines the order and `Batch.seeds`.
        last: "short" leaves the last batch short, and moves rows there from the steps before if a rank would
            get none. "pad" fills every batch with masked rows to one size, and "drop" omits a short last
            batch.
        sampler: A sequence of rows, or a function of the epoch that returns one.
        weights: One number per row. Rows are then drawn with replacement.
        transform: A function that takes a `Batch` and returns it, or a dict of columns.
        to: A torch device for every numeric column, or a mapping of columns to devices. Lightning gets
            tensors without it.
        prefetch: The number of threads that read and transform ahead of the loop. `workers` replaces them.
        workers: The number of processes that read and transform, for a transform that holds Python's
            interpreter lock. They are forked for each pass, and give the same batches in the same order.
        extras: Whether `index`, `mask`, `seeds` and `global_count` are keys of each batch as well as
            attributes. Under Lightning only the keys arrive, since it rebuilds dicts.
        comm: The ranks, as for a `Cluster`. The default is the source's ranks.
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
        self._share_is_fixed = rank is not None
        if rank is None and world_size is None:
            self._context = reader.context if comm is None else Context(comm)
            group = self._context.group
            rank, world_size = group.rank, group.size
        elif rank is None or world_size is None or comm is not None:
            raise ValueError("give both rank= and world_size=, which replace comm=, or neither")
        elif not 0 <= arguments.integer(rank, "rank") < arguments.integer(world_size, "world_size", 1):
            raise ValueError(f"rank={rank} must be at least 0 and less than world_size={world_size}")
        else:
            self._context = alone()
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
        self._next = self._position = Position(0)  # That of the next pass, and that of a saved state.
        self._forget_passes()

    def _forget_passes(self) -> None:
        self._made: tuple[int, Rows] | None = None
        self._unstarted: _Start | None = None
        self._loaded: Position | None = None
        self._epoch_is_over = False
        self._checksums: dict[str, Any] | None = None
        self._pass = Pass(self._settings, Position(0), range(0))

    def __getstate__(self) -> dict[str, Any]:
        """An iterator cannot be pickled, so the copy's next pass continues from the saved position."""
        self._follow_ranks()
        local = "_context", "_made", "_unstarted", "_loaded", "_checksums", "_pass"
        kept = {name: value for name, value in vars(self).items() if name not in local}
        return {"kept": kept, "has_default_ranks": follows_workers(self._context.comm)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["kept"])
        self._context = Context() if state["has_default_ranks"] else alone()
        self._share_is_fixed, self._next = self._settings.ranks > 1, self._position
        self._forget_passes()

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        count = len(self._reader) if self._sampler is None else len(self._order(self._position.epoch))
        return step_count(count, self._settings.batch_size, self._settings.last)

    def __iter__(self) -> Iterator[Batch]:
        """Start the next pass. Collective."""
        return self._start_pass(lightning.trainer_of(sys._getframe(1)))

    def _start_pass(self, trainer: Any) -> Iterator[Batch]:
        """`trainer` is Lightning's, if that takes the batches."""
        context, settings, start = self._context_of_pass(), self._settings, self._next
        if trainer:
            self._check_devices(trainer)
            correct_means()
            placement = settings.placement or Placement("cpu", only_arrays=True)
            settings = dataclasses.replace(settings, placement=placement)
        with context.collective("a pass of a Loader", self._facts(), start._asdict(), settings.last) as job:
            order = self._order(start.epoch)
            if job.group.size > 1:
                self._check_same(job.group, order)
            lanes = orders.lane_count(settings.batch_size) if self._kind == "chunks" else 0
            self._pass = Pass(settings, start, order, lanes / settings.ranks)
        steps = range(start.step, step_count(len(order), settings.batch_size, settings.last))
        if trainer and steps:
            self._check_unpadded(steps[-1])
        self._next, self._checksums = Position(start.epoch + 1), None
        self._position = start if steps else self._next
        self._unstarted = _Start(start, trainer)
        return self._batches(self._pass, self._unstarted, steps, job.group)

    def _follow_ranks(self) -> None:
        """Lightning may have started its workers since the loader was made."""
        if not self._share_is_fixed:
            group = self._context.group
            self._settings = dataclasses.replace(self._settings, rank=group.rank, ranks=group.size)

    def _context_of_pass(self) -> Context:
        self._follow_ranks()
        group, settings = self._context.group, self._settings
        if not self._share_is_fixed:
            self._context.group_for_sharing("a Loader", may_precede_workers=True)
            return self._context
        if group.size > 1 and (group.rank, group.size) != (settings.rank, settings.ranks):
            raise ValueError(
                f"this Loader was made for rank {settings.rank} of {settings.ranks}, but runs on rank "
                f"{group.rank} of {group.size}; make one on each rank, and pass its state_dict() between them"
            )
        return alone()

    def _check_devices(self, trainer: Any) -> None:
        """Ranks that the Trainer does not join would each train, or take a mean, on a part of the rows."""
        ranks, devices = self._settings.ranks, trainer.world_size
        if self._context.comm is None and (ranks < devices if trainer.predicting else ranks != devices):
            raise CollectiveError(
                f"this Loader finds {ranks} ranks, but the Trainer's world_size is {devices}; give the "
                'Trainer a device for each rank, or the Loader either comm="self" or rank= and world_size='
            )

    def _check_unpadded(self, last_step: int) -> None:
        """Lightning drops the mask unless it is a key, and padding would then pass for rows."""
        settings = self._settings
        padded = self._pass.shard(last_step, settings.ranks - 1).padding
        if padded and settings.last == "short" and not settings.extras:
            raise ValueError(
                f"this Loader has too few rows for one on each of {settings.ranks} ranks in every step, with "
                f"batch_size={settings.batch_size} for all ranks together; choose a larger batch_size or "
                "fewer devices, or pass extras=True and leave out the rows where batch['mask'] is False"
            )

    def _check_same(self, group: Group, order: Rows) -> None:
        """Collective."""
        job = Job("a pass of a Loader", group, 1)
        with group.collective(job.call, {"table": self._reader.table, "order": order}):
            self._reader.check_same(job)

    def _batches(self, current: Pass, start: _Start, steps: range, group: Group) -> Iterator[Batch]:
        if start.withdrawn:
            yield from () if self._epoch_is_over else self._start_pass(start.trainer)
            return
        before, self._unstarted = start.position, None
        may_grow = group.size == 1 and not self._share_is_fixed
        with contextlib.closing(current.batches(steps)) as batches:
            for step, batch in enumerate(batches, steps.start + 1):
                if may_grow and torch_groups.default_group() and self._context.group.size > 1:
                    raise CollectiveError(
                        "this pass of a Loader began before torch's workers had started, so each of them "
                        "would get all its rows; call iter() on the Loader once they run"
                    )
                moved = before.rows_moved + self._settings.batch_size - batch._shard.global_count
                after = Position(before.epoch, step, moved) if step in steps else Position(before.epoch + 1)
                if self._position == before:  # Otherwise the user has moved on to another position.
                    self._position = after
                before = after
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Independent, but all ranks must choose the same.

        A state that was loaded for that same epoch keeps its step.
        """
        epoch = arguments.integer(epoch, "epoch", 0)
        self._next = self._position = self._next if epoch == self._next.epoch else Position(epoch)

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """What Lightning asks of a loader: `sampler.set_epoch`, and the `batch_size` of one rank."""
        self._follow_ranks()
        return SimpleNamespace(
            sampler=SimpleNamespace(set_epoch=self._announce_epoch),
            batch_size=-(-self._settings.batch_size // self._settings.ranks),
        )

    def _announce_epoch(self, epoch: int) -> None:
        """Lightning makes its first iterator before it announces the epoch, so that one must start again."""
        if start := self._unstarted:
            start.withdrawn, self._next, self._unstarted = True, start.position, None
        loaded, self._loaded, self._epoch_is_over = self._loaded, None, False
        if trainer := lightning.trainer_of(sys._getframe(1)):
            # With max_steps, Lightning resumes by entering the epoch that has ended once more. It asks for a
            # batch there, and from then on announces a number that is too high.
            epoch = trainer.current_epoch
            if loaded and trainer.ckpt_path and trainer.training:
                self._epoch_is_over = loaded[:2] >= (epoch, trainer.num_training_batches)
        if not self._epoch_is_over:
            self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered. Independent.

        The result is a small dict that JSON can hold, and it is the same on every rank.
        """
        state = {**self._facts(), **self._digests, **self._position._asdict()}
        if self._position.step:
            if self._checksums is None:
                self._checksums = self._steady_checksums()
            state |= self._drawn(self._position.epoch) | self._checksums
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a result of `state_dict`, on any number of ranks. Independent.

        Raises ValueError if the state was saved with another batch size, seed, order or selection of rows,
        or within an epoch over other values.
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
        position = Position(*(arguments.integer(state.get(name, 0), name, 0) for name in Position._fields))
        for name, value in (self._digests | (self._drawn(position.epoch) if position.step else {})).items():
            if state.get(name, value) != value:  # A state that version 1.0 saved has fewer digests.
                raise ValueError(f"the state was saved with other {name} than this loader has")
        if position.step and "columns" in state:
            for name, value in self._reader.checksums(state["checked_rows"]).items():
                if state["columns"].get(name, value) != value:
                    raise ValueError(
                        f"the state was saved within epoch {position.epoch}, when column {name!r} held other "
                        "values; use the same data, or a state from the end of an epoch"
                    )
        self._next = self._position = self._loaded = position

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
            f"rank {settings.rank} of {settings.ranks}, epoch {self._position.epoch}>"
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

    def _drawn(self, epoch: int) -> dict[str, int]:
        """The digest of what a sampler that is a function gives for the epoch."""
        return {"samples": _checksum(self._order(epoch))} if callable(self._sampler) else {}

    def _steady_checksums(self) -> dict[str, Any]:
        """Of the columns that give the same values twice, which one with random numbers does not."""
        reader = self._reader
        try:
            is_small = len(reader) * reader.grain().row_bytes <= _CHECKED_BYTES
            count = len(reader) if is_small else min(len(reader), _CHECKED_ROWS)
            first, second = reader.checksums(count), reader.checksums(count)
        except Exception:  # The position is worth saving even if the store is closed, or a row is damaged.
            return {}
        return {
            "checked_rows": count,
            "columns": {key: first[key] for key in first if first[key] == second[key]},
        }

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
