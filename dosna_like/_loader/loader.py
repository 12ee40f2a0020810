"""The loader: its arguments, its epochs and its place in them."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._comm import pytorch
from dosna_like._comm.choice import follows_workers
from dosna_like._dataset import arguments
from dosna_like._dataset.session import Context, alone
from dosna_like._execute.identity import values_crc
from dosna_like._execute.job import Job
from dosna_like._graph.chunked import ChunkCache
from dosna_like._loader import lightning
from dosna_like._loader.batch import EXTRAS, Batch, check_room_for_extras
from dosna_like._loader.devices import Placement
from dosna_like._loader.orders import LAST, Order, Position, step_count
from dosna_like._loader.passes import Pass, Settings
from dosna_like._table import Ragged, Table
from dosna_like._table.ragged import Values, compose
from dosna_like.base.errors import CollectiveError
from dosna_like.base.grid import MIB

_CHECKED_BYTES, _CHECKED_ROWS = 16 * MIB, 8
"""A state has checksums of all rows of a table up to that size, and else of so many."""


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
        samples: The number of such draws in an epoch; by default, that of the rows. Without `weights`, all
            rows are equally likely.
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

    A step's rows go to the ranks in contiguous runs, and the first ranks take the remainder. "pad" gives each
    rank `batch_size / ranks` rows, rounded up, and "short" pads only if there are fewer rows than ranks times
    steps. Ranks that differ in seed, length, epoch or any value of their arrays get an error, unless they
    pass `rank` and `world_size`. Torch's sampler objects are refused. A pass that is abandoned counts as an
    epoch. Errors of the transform surface in your loop. Put `state_dict()` into a checkpoint, and not the
    loader.

    Reading ahead and shuffling
    ---------------------------

    Beyond the `prefetch` batches, rows are read up to 8 steps or 8 MiB at a time, on as many more threads.
    With 0 there is no thread.

    `shuffle="chunks"` divides the batch into lanes, each of which streams through random chunks of its own,
    shuffled within. There are 16 lanes for each 128 rows of the batch, at least 16 and at most 128, or one
    for each row of a smaller batch. Ranks beyond the number of lanes decode the same chunks. This order also
    depends on `batch_size` and the chunks.

    Over a join, or more than four files or groups, the loader keeps the decoded rows side by side, so a
    shuffled epoch costs little more than a sequential one. For that, the chosen columns must fit into seven
    eighths of its cache of 256 MiB. Otherwise each batch visits every table that it has a row of.

    Worker processes
    ----------------

    - Each rank forks its workers at the first batch of a pass. So the transform may be any function, and sees
      your variables as they were then. What it changes stays in the worker.
    - The transform cannot use CUDA or make collective calls, and its result must pickle. Torch runs on one
      thread in it. `to` is applied afterwards, in your process.
    - The global generators of `random`, NumPy and torch are seeded for each step and rank. Only `Batch.seeds`
      gives the same numbers on threads, and on any number of ranks.
    - Each worker is up to three batches ahead, or 8 MiB further on compressed data. Batches pass through
      shared memory that has no name, so only a system without `memfd_create` needs room in `/dev/shm`.
    - Each worker has a cache of its own, so a shuffled epoch decodes each chunk in every worker. It also
      reads the metadata of a table's files again in each pass.
    - An error is raised in your loop at its own step, with the worker's traceback. A worker that dies raises
      `RuntimeError` there.
    - Workers end with the pass. If you leave it early, they have two seconds to finish their batch. If your
      process is killed, Linux kills them too.

    Devices
    -------

    Only `to` needs PyTorch. Uncompressed rows go from the file straight into the batch, and a CPU tensor
    shares that memory. With `to={"image": "cuda"}` only that column travels, through pinned memory and on a
    stream of its own. "cuda" without a number is the device that was current when the loader was made.

    A batch is safe to use on the stream that is current when the loop receives it. That stream waits for the
    copy, and torch does not reuse the batch's memory until it is done. To use a batch on a further stream,
    synchronise the two as torch's CUDA semantics describe.

    The same holds for the CUDA tensors that a transform returns, also inside lists, tuples and dicts, and
    also without `to`. On a thread, the transform runs on the default stream. Its current device is the one in
    `to` or, if that names none or several, the loop's at the start of the pass.

    Tables and datasets also serve as map-style datasets for torch's own `DataLoader`, with workers and
    batched reads. Ragged columns then need a `collate_fn` of your own.

    Lightning
    ---------

    Pass a loader to the Trainer, or return it from a hook such as `train_dataloader`. It follows the
    Trainer's epoch, and a run that resumes from a checkpoint continues with the next batch, on any number of
    devices. The Trainer moves numeric columns to its device, but a ragged column needs `to`.

    So that a logged mean counts each row once, the loader wraps two functions of Lightning's logging. They
    would round the ranks' counts of rows down, and take the length of a ragged row for that of the batch. The
    loader raises if the Trainer's devices are not its ranks, or if it would need padding that the step cannot
    see without `extras=True`.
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
        samples: int | None = None,
    ) -> None:
        if not isinstance(source, Table):
            is_column = hasattr(source, "shape") or isinstance(source, Ragged)
            source = Table({"data": source} if is_column else source)
        self._table: Table = source
        self._share_is_fixed = rank is not None
        if rank is None and world_size is None:
            self._context = source._context if comm is None else Context(comm)
            rank, world_size = self._context.group.rank, self._context.group.size
        elif rank is None or world_size is None or comm is not None:
            raise ValueError("give both rank= and world_size=, which replace comm=, or neither")
        elif not 0 <= arguments.integer(rank, "rank") < arguments.integer(world_size, "world_size", 1):
            raise ValueError(f"rank={rank} must be at least 0 and less than world_size={world_size}")
        else:
            self._context = alone()
        self._settings = settings = Settings(
            source,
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
            check_room_for_extras(source.columns)
        if settings.placement and not transform:
            settings.placement.check([*source.columns, *(EXTRAS if extras else ())])
        draws = None if samples is None else arguments.integer(samples, "samples", 1)
        self._order = Order(source, settings.batch_size, settings.seed, shuffle, sampler, weights, draws)
        self._begin_at(Position(0))

    def _begin_at(self, position: Position) -> None:
        self._next = self._position = position  # That of the next pass, and that of a saved state.
        self._pass = Pass(self._settings, Position(0), range(0))
        self._unstarted: Pass | None = None
        self._loaded: Position | None = None
        self._epoch_is_over = False
        self._checksums: dict[str, Any] | None = None

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        """An iterator cannot be pickled, so the copy's next pass continues from the saved position."""
        self._follow_ranks()
        local = dict.fromkeys(["_context", "_pass", "_unstarted"])
        return vars(self) | local, follows_workers(self._context.comm)

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, has_default_ranks = state
        vars(self).update(attributes, _context=Context() if has_default_ranks else alone())
        self._share_is_fixed = self._settings.ranks > 1
        self._begin_at(self._position)

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        count = self._order.length(self._position.epoch)
        return step_count(count, self._settings.batch_size, self._settings.last)

    def __iter__(self) -> Iterator[Batch]:
        """Start the next pass. Collective."""
        return self._start_pass(pytorch.trainer_of(sys._getframe(1)))

    def _start_pass(self, trainer: Any) -> Iterator[Batch]:
        """`trainer` is Lightning's, if that takes the batches."""
        settings, context, start = self._follow_ranks(), self._context_of_pass(), self._next
        if trainer:
            settings = lightning.adapted(settings, trainer, has_default_ranks=self._context.comm is None)
        call = "a pass of a Loader"
        with context.collective(call, self._order.facts(), start._asdict(), settings.last) as job:
            order = self._order.rows(start.epoch)
            if job.group.size > 1:
                with job.group.collective(call, {"table": self._table, "order": order}):
                    self._table._check_same(Job(call, job.group, 1), 'pass comm="self"')
            self._pass = current = Pass(settings, start, order, self._order.lanes)
        if trainer and current.steps:
            lightning.check_unpadded(current)
        self._next, self._checksums, self._unstarted = Position(start.epoch + 1), None, current
        self._position = start if current.steps else self._next
        return self._batches(current, trainer, may_grow=job.group.size == 1 and not self._share_is_fixed)

    def _follow_ranks(self) -> Settings:
        """Update the settings, since Lightning may have started its workers after the loader was made."""
        if not self._share_is_fixed:
            group = self._context.group
            self._settings = self._settings._replace(rank=group.rank, ranks=group.size)
        return self._settings

    def _context_of_pass(self) -> Context:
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

    def _batches(self, current: Pass, trainer: Any, may_grow: bool) -> Iterator[Batch]:
        if current.is_withdrawn:
            yield from () if self._epoch_is_over else self._start_pass(trainer)
            return
        before, self._unstarted, steps = current.start, None, current.steps
        with contextlib.closing(current.batches()) as batches:
            for step, batch in enumerate(batches, steps.start + 1):
                if may_grow and pytorch.default_group() and self._context.group.size > 1:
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
        settings, sampler = self._follow_ranks(), SimpleNamespace(set_epoch=self._announce_epoch)
        return SimpleNamespace(sampler=sampler, batch_size=-(-settings.batch_size // settings.ranks))

    def _announce_epoch(self, epoch: int) -> None:
        """Lightning makes its first iterator before it announces the epoch, so that one must start again."""
        if early := self._unstarted:
            early.is_withdrawn, self._next, self._unstarted = True, early.start, None
        loaded, self._loaded, self._epoch_is_over = self._loaded, None, False
        if trainer := pytorch.trainer_of(sys._getframe(1)):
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
        position = self._position
        state = self._order.facts() | self._order.digests(position) | position._asdict()
        if not position.step:
            return state
        if self._checksums is None:
            self._checksums = _steady_checksums(self._table)
        return state | self._checksums

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a result of `state_dict`, on any number of ranks. Independent.

        Raises ValueError if the state was saved with another batch size, seed, order or selection of rows,
        or within an epoch over other values.

        The skipped rows are not read. To compare values, a state from within an epoch has a checksum of each
        column. That covers every row of a table of up to 16 MiB, and eight rows of a larger one, which this
        call reads again.
        """
        facts = self._order.facts()
        if not isinstance(state, Mapping) or not {*facts, "epoch", "step"} <= state.keys():
            raise ValueError(
                f"this is not the state_dict() of a Loader with this kind of order: {state!r:.200}"
            )
        for name, value in facts.items():
            if (saved := state[name]) != value:
                raise ValueError(f"the state was saved with {name} {saved!r}, but this loader has {value!r}")
        position = Position(*(arguments.integer(state.get(name, 0), name, 0) for name in Position._fields))
        for name, value in self._order.digests(position).items():
            if state.get(name, value) != value:  # A state that version 1.0 saved has fewer digests.
                raise ValueError(f"the state was saved with other {name} than this loader has")
        if position.step and "columns" in state:
            for name, value in _checksums(self._table, state["checked_rows"]).items():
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
            f"<Loader: {len(self._table):,} rows in batches of {settings.batch_size}, order "
            f"{self._order.kind}, rank {settings.rank} of {settings.ranks}, epoch {self._position.epoch}>"
        )


def _steady_checksums(table: Table) -> dict[str, Any]:
    """Of the columns that give the same values twice, which one with random numbers does not."""
    try:
        is_small = len(table) * table._contents.cost(table.columns).row_bytes <= _CHECKED_BYTES
        count = len(table) if is_small else min(len(table), _CHECKED_ROWS)
        first, second = _checksums(table, count), _checksums(table, count)
    except Exception:  # The position is worth saving even if the store is closed, or a row is damaged.
        return {}
    steady = {name: first[name] for name in first if first[name] == second[name]}
    return {"checked_rows": count, "columns": steady}


def _checksums(table: Table, count: int) -> dict[str, int]:
    """Of each column's values in so many rows, which are spread evenly from the first to the last."""
    rows = range(count) if count == len(table) else np.linspace(0, len(table) - 1, count).astype(np.int64)
    columns = table._contents.read(table.columns, compose(table._rows, rows), 1, ChunkCache(0))
    return {name: _checksum(values) for name, values in columns.items()}


def _checksum(values: Values) -> int:
    if isinstance(values, Ragged):
        return values_crc(values.lengths.astype("<i8"), _checksum(values.values))
    missing = values_crc(np.ma.getmaskarray(values)) if np.ma.is_masked(values) else 0
    return values_crc(np.asarray(values), missing)
