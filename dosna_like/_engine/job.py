"""One collective call, and the dealing of its tasks over ranks and threads."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from dosna_like._engine.progress import Progress, display_for
from dosna_like._engine.scratch import Scratch
from dosna_like._engine.stealing import Queue
from dosna_like._errors import BlockError
from dosna_like._grid import Shape, portion, size_text
from dosna_like._ranks import Group
from dosna_like._ranks.wire import user_failure
from dosna_like._sources.losses import Losses
from dosna_like._system import host


@dataclass(frozen=True)
class Job:
    """One collective call, as this rank sees it."""

    call: str
    group: Group
    threads: int
    progress: bool | None = None
    only_rank: int | None = None
    """The rank that does all the work, because it alone holds the input."""
    losses: Losses = field(default_factory=Losses)
    scratch: Scratch = field(default_factory=Scratch)

    @contextlib.contextmanager
    def with_scratch(self, scratch: Scratch) -> Iterator["Job"]:
        """Collective. This job with a place for scratch, which is emptied at the end."""
        with contextlib.closing(scratch), self.group.together():
            yield dataclasses.replace(self, scratch=scratch)

    def report_losses(self) -> None:
        """Collective."""
        self.losses.warn(self.call, self.group.share)

    def threads_for(self, blocks: Shape, nbytes: int) -> int:
        """How many blocks that need `nbytes` each may be in work at once. Raises if not even one fits."""
        free = host.rank_memory() if nbytes > 1 << 22 else 1 << 40
        if nbytes > free:
            raise MemoryError(
                f"{self.call} needs about {size_text(nbytes)} for each block of {blocks}, but this rank has "
                f"{size_text(free)} of memory; choose smaller blocks or chunks, a smaller halo, "
                "fewer axes= in a map, or fewer ranks per host"
            )
        return max(1, min(self.threads, free // max(1, 2 * nbytes)))

    def deal(self, task: Callable[[int], object], numbers: Sequence[int], threads: int) -> None:
        """Collective. Do each task once, on some rank and thread.

        Ranks start on contiguous portions, and one that runs out takes tasks from slower ones.
        """
        group, count = self.group, len(numbers)
        if self.only_rank is None:
            mine = portion(count, group.rank, group.size)
        else:
            mine = range(count if group.rank == self.only_rank else 0)
        with self.tracked(count) as progress:
            queue = Queue(group, mine, lambda place: task(numbers[place]), threads, progress)
            if self.only_rank is None and 1 < group.size < count:
                queue.work_with_others(count)
            else:
                queue.work()

    @contextlib.contextmanager
    def tracked(self, total: int) -> Iterator[Progress]:
        """Collective. A failure on one rank makes the others stop early, and is raised on all."""
        group = self.group
        host.recycle_buffers()
        display = group.first(lambda: display_for(self.progress, total, group.size))
        progress = Progress(group, self.call, total, display)
        with contextlib.closing(progress), group.waiting(progress.report):
            with group.together():
                try:
                    with self.naming_blocks():
                        yield progress
                except BaseException:
                    progress.stop_others()
                    raise
                progress.report(now=True)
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
