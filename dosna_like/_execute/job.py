"""One collective call, and the dealing of its tasks over ranks and threads."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field

from dosna_like._comm import Group
from dosna_like._comm.wire import user_failure
from dosna_like._execute.progress import Progress, display_for
from dosna_like._execute.scratch import Scratch, held_in_memory
from dosna_like._execute.stealing import Queue
from dosna_like._graph.conversions import warn_of_losses
from dosna_like._plan.resources import Resources
from dosna_like._plan.stages import is_small
from dosna_like.base import host
from dosna_like.base.errors import BlockError
from dosna_like.base.grid import MIB, Shape, portion
from dosna_like.storage import Source


@dataclass(frozen=True)
class Job:
    """One collective call, as this rank sees it."""

    call: str
    group: Group
    threads: int
    progress: bool | None = None
    only_rank: int | None = None
    """The rank that does all the work, because it alone holds the input."""
    scratch: Scratch = field(default_factory=Scratch)
    terminal: bool = False
    """Whether rank 0 writes its errors to one. `progress` is rank 0's too."""
    same: Set[Source] = frozenset()
    """Sources that the ranks have found to be the same."""
    independent: bool = False
    """True if `deal` is not collective: each rank does all of the tasks that it names."""
    _measured: list[Callable[[], tuple[int, ...]]] = field(default_factory=list)

    @contextlib.contextmanager
    def with_scratch(self, scratch: Scratch) -> Iterator["Job"]:
        """Collective. This job with a place for scratch, which is emptied at the end."""
        with contextlib.closing(scratch), self.group.together(wait=False):
            yield dataclasses.replace(self, scratch=scratch)
            if scratch.used:
                self.group.barrier()

    def report_losses(self) -> None:
        """Collective."""
        with self.reporting_losses():
            pass

    @contextlib.contextmanager
    def reporting_losses(self) -> Iterator[None]:
        """Collective. Those so far travel with the block's first exchange, and the warning follows it."""
        asked = []

        def ask(own: dict[str, str]) -> list[dict[str, str]]:
            asked.append(self.group.later(dict(own), lambda lower, higher: higher | lower))
            return []

        warn_of_losses(self.call, ask)
        yield
        if lost := asked[0]():
            with self.group.together():  # Some ranks may take warnings for errors.
                warn_of_losses(self.call, lambda _: [lost])

    def measure_resources(self) -> None:
        """Collective. What the ranks have travels with the next exchange, and serves the next plan."""
        memory = host.planning_memory()
        mine: tuple[int, ...] = self.threads, memory, host.pooled_memory(memory, self.group.size)
        self._measured[:] = [self.group.later(mine, lambda a, b: tuple(map(min, a, b)))]

    def resources(self, sources: Sequence[Source] | None = None) -> Resources:
        """Collective. The ranks are spared the question if these graphs are too small for it to matter."""
        group = self.group
        nominal = Resources(group.size, 1, 1024 * MIB, 0)
        if sources is not None and not host.memory_setting() and all(is_small(x, nominal) for x in sources):
            return nominal
        if not self._measured:
            self.measure_resources()
        threads, memory, pooled = self._measured.pop()()
        held = held_in_memory[group]
        return Resources(group.size, threads, memory, pooled - held, held=held // group.size)

    def check_memory(self, nbytes: int, purpose: str, remedy: str, free: int | None = None) -> None:
        host.check_memory(self.call, nbytes, purpose, remedy, free)

    def threads_for(self, blocks: Shape, nbytes: int, shared: int = 0) -> int:
        """How many blocks that need `nbytes` each may be in work at once, beside `shared` bytes for all.

        Raises if not even one fits.
        """
        if host.memory_setting():
            free = host.rank_memory() - shared - held_in_memory[self.group] // self.group.size
        else:  # What is held no longer counts as free.
            free = host.rank_memory() - shared if nbytes > 1 << 22 else 1 << 40
        remedy = "choose smaller blocks or chunks, a smaller halo, fewer axes= in a map, fewer ranks per host"
        self.check_memory(nbytes, f"each block of {blocks}", f"{remedy}, or a larger memory=", free)
        return max(1, min(self.threads, free // max(1, 2 * nbytes)))

    def deal(
        self, task: Callable[[int], object], numbers: Sequence[int], threads: int, least: int = 1
    ) -> None:
        """Collective. Do each task once, on some rank and thread.

        Ranks start on contiguous portions, and one that runs out takes tasks from slower ones, at least
        `least` at a time.
        """
        group, count = self.group, len(numbers)

        def queue(mine: range, progress: Progress) -> Queue:
            return Queue(mine, lambda place: task(numbers[place]), threads, progress, least)

        if self.independent:
            with self.naming_blocks():
                return queue(range(count), Progress(group, self.call, count, None)).work()
        if self.only_rank is None:
            mine = portion(count, group.rank, group.size)
        else:
            mine = range(count if group.rank == self.only_rank else 0)
        with self.tracked(count) as progress:
            if self.only_rank is None and 1 < group.size < count:
                queue(mine, progress).work_with_others(count)
            else:
                queue(mine, progress).work()
                group.barrier()

    @contextlib.contextmanager
    def tracked(self, total: int) -> Iterator[Progress]:
        """Collective, for a block that ends with an exchange. A failure stops all ranks early."""
        group = self.group
        group.catch_up()
        host.recycle_buffers()
        progress = Progress(
            group, self.call, total, display_for(self.progress, self.terminal, total, group.size)
        )
        with contextlib.closing(progress), group.waiting(progress.report):
            with group.together(wait=False), self.naming_blocks():
                yield progress
            progress.complete()

    @contextlib.contextmanager
    def naming_blocks(self) -> Iterator[None]:
        """An error in a user's function gets the rank, the call and the block."""
        try:
            yield
        except BlockError as error:
            cause = error.__cause__
            assert isinstance(cause, Exception)
            raise user_failure(cause, self.group.rank, self.call, str(error)) from cause
