"""One group per MPI communicator, and the end of the job: a rank that leaves never strands the others."""

import atexit
import functools
import io
import os
import sys
import threading
import time
import weakref
from typing import Any, NoReturn

from dosna_like._comm import launch, over_torch
from dosna_like._comm.group import Group, exit_actions, flush_output, patience, poll, say
from dosna_like._comm.over_mpi import MpiTransport
from dosna_like.base import launcher
from dosna_like.base.errors import CollectiveError

ALONE = Group()
_groups: list[Group] = []
_lock = threading.Lock()
_left = False


def mpi_group(comm: Any) -> Group:
    """The group of an mpi4py communicator, or of this process alone for None. Independent."""
    if comm is None or comm.size == 1:
        return ALONE
    with _lock:
        group: Group | None = comm.Get_attr(_key())
        if group is None:
            group = Group(MpiTransport(launch.load_mpi(), comm))
            comm.Set_attr(_key(), group)
            _groups.append(group)
    return group


@functools.cache
def _key() -> int:
    mpi = launch.load_mpi()
    # MPI deletes this attribute first thing, should the program call Finalize itself.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave()), None)
    return int(mpi.Comm.Create_keyval(delete_fn=_forget))


def _forget(comm: Any, key: int, group: Group) -> None:
    """The user has freed a communicator. Our duplicate goes when no cluster uses it any more."""
    _groups.remove(group)
    if group.comm:
        weakref.finalize(group, _free, group.comm).atexit = False


def _free(comm: Any) -> None:
    if launch.running_mpi() and not _left:
        comm.Free()


def abort() -> None:
    """End every rank of the job, with status 1. Does nothing to a process on its own."""
    world = _running_world()
    if not world and not over_torch.is_connected():
        return
    if isinstance(sys.stderr, io.StringIO):  # Torch's hook for uncaught exceptions holds their report back.
        print(sys.stderr.getvalue(), end="", file=sys.__stderr__, flush=True)
    flush_output()
    time.sleep(0.2)  # The launcher drops output that it has not forwarded yet.
    if world:
        world.Abort(1)
    os._exit(1)  # Torch's other ranks lose their connections to this one, and raise.


def _running_world() -> Any:
    """The world communicator, if MPI is running on several ranks."""
    return mpi.COMM_WORLD if (mpi := launch.running_mpi()) and mpi.COMM_WORLD.size > 1 else None


def _leave() -> None:
    global _left
    launch.start_if_awaited()
    if _left or (world := mpi_group(_running_world())) is ALONE:
        return
    _left = True
    # A rank may be awaited in any of its groups, so it answers in all at once.
    farewells = [group.leave() for group in _groups if group.comm or group is world]

    def all_met() -> bool:
        farewells[:] = [steps for steps in farewells if next(steps, True) is None]
        return not farewells

    def give_up(waited: float) -> None:
        if _Exit.failure and waited > min(patience(), 10):  # The others may be in an MPI call of their own.
            raise CollectiveError(f"rank {world.rank} exited with {_Exit.failure}; ending the job")

    try:
        poll(all_met, give_up)
    except BaseException as error:
        say(str(error) or repr(error))
        abort()
    for action in exit_actions:
        action()


class _Exit:
    """Travels with a SystemExit, to learn whether it ends the program: `atexit` is not told the status."""

    failure = ""

    def __init__(self, status: object) -> None:
        self._text = f"status {status!r}"

    def __del__(self) -> None:
        if sys._getframe().f_back is None:  # It was the interpreter that caught it.
            _Exit.failure = self._text

    @classmethod
    def watch(cls) -> None:
        plain_exit = sys.exit

        @functools.wraps(plain_exit)
        def watched_exit(status: Any = None, /) -> NoReturn:
            try:
                plain_exit(status)
            except SystemExit as leaving:
                vars(leaving)["_watcher"] = cls(status) if leaving.code not in (None, 0) else None
                raise

        sys.exit = watched_exit


def guard_job() -> None:
    """Install the hooks. They do nothing unless this process is one of several ranks."""
    report = sys.excepthook

    def report_and_abort(kind: type[BaseException], *details: Any) -> None:
        report(kind, *details)
        launch.start_after_crash(patience())
        if world := _running_world():
            say(f"uncaught {kind.__name__} on rank {world.rank}; ending the job")
            abort()

    launch.prepare_environment()
    sys.excepthook = report_and_abort
    over_torch.guard_exit()
    atexit.register(_leave)
    if launcher.may_have_peers() and launch.expects_mpi():
        _Exit.watch()
