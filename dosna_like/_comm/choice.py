"""Who the ranks are: the meaning of `comm=`, and of its absence."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from dosna_like._comm import launch, pytorch
from dosna_like._comm.group import Group
from dosna_like._comm.guard import ALONE, mpi_group
from dosna_like._comm.over_torch import TorchTransport
from dosna_like.base import launcher
from dosna_like.base.errors import CollectiveError, suggestion

_NOT_A_MEMBER = -100  # What torch's `new_group` returns to the ranks that it leaves out.

_by_process_group: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


class _BeforeWorkers(Group):
    """This process alone, by default, until Lightning or the program starts torch's workers."""

    @contextlib.contextmanager
    def around_users_code(self) -> Iterator[None]:
        yield
        if (size := _of_torch().size) > 1:
            raise CollectiveError(
                f"this writer's with block began before the {size} workers had started, so each would store "
                "only its own rows; begin it once they run, as in on_predict_start() or after fit()"
            )


_BEFORE_WORKERS = _BeforeWorkers()


def group_of(comm: Any = None, *, only_reading: bool = False) -> Group:
    """The group that a `comm=` argument means. Independent.

    With `only_reading`, a task that MPI cannot connect to its peers is on its own, and is not refused.
    """
    if follows_workers(comm) and pytorch.runs_on_one_rank():
        return ALONE
    if comm is None:
        return _default(only_reading)
    if isinstance(comm, str):
        return _named(comm)
    if pytorch.is_group(comm):
        return _of_process_group(comm)
    if isinstance(comm, int) and comm == _NOT_A_MEMBER:
        raise ValueError("comm is NON_GROUP_MEMBER: this rank is not part of that process group")
    if not hasattr(comm, "Idup"):
        raise TypeError(
            'comm must be an mpi4py communicator, a torch process group, "self", "torch" or "mpi", '
            f"not {type(comm).__name__}"
        )
    if not comm:
        raise ValueError("comm is COMM_NULL: this rank is not part of that communicator")
    if (mpi := launch.running_mpi()) and comm != mpi.COMM_SELF:
        launch.load_mpi()  # Checks the launcher.
    return mpi_group(comm)


def follows_workers(comm: Any) -> bool:
    """Whether the ranks that `comm` means change when torch's workers start."""
    return comm is None or (isinstance(comm, str) and comm == "torch")


def current_group(comm: Any, known: Group) -> Group:
    """What `comm` means now, if it has meant `known`. Ranks that have been found stay, whatever ends."""
    started = follows_workers(comm) and pytorch.default_group() is not None
    return group_of(comm) if started and (known.size == 1 or pytorch.runs_on_one_rank()) else known


def _named(name: str) -> Group:
    if name == "self":
        return ALONE
    if name == "mpi":
        return mpi_group(launch.world(insist=True))
    if name != "torch":
        raise ValueError(f"comm={name!r} names no ranks{suggestion(name, launch.NAMES)}")
    if (world := pytorch.default_group()) is not None:
        return _of_process_group(world)
    if (group := _of_torch()).size == 1 and (count := _process_count()) > 1 and not pytorch.uses_lightning():
        raise ValueError(
            f'comm="torch" or DOSNA_LIKE_COMM=torch asks for torch\'s ranks, but this is one of {count} '
            "processes that have no process group, and is no worker of torchrun; call "
            'torch.distributed.init_process_group first, or pass comm="self"'
        )
    return group


def _default(only_reading: bool) -> Group:
    setting = launch.setting()
    if setting == "torch" and (launch.is_child() or pytorch.is_helper()):
        return _of_torch()
    if setting:
        return _named(setting)
    if launcher.by_torchrun():
        return _of_torch()
    try:
        group = mpi_group(launch.world())
    except CollectiveError:
        if not (only_reading or (launcher.by_srun() and pytorch.is_worker())):
            raise
        group = ALONE
    return group if group.size > 1 else _of_torch()


def _of_torch() -> Group:
    """Torch's ranks, as far as they have started."""
    if pytorch.is_helper():
        return ALONE
    if (world := pytorch.default_group()) is not None:
        return _of_process_group(world)
    # Lightning may start workers of its own on each node, which inherit the node's RANK.
    final = launcher.by_torchrun() or not pytorch.uses_lightning()
    if final and not launch.is_child() and (place := pytorch.launch_place()):
        return _of_launch(*place)
    return _BEFORE_WORKERS


def _of_process_group(group: Any) -> Group:
    if group.size() == 1:
        return ALONE
    if group is pytorch.default_group() and pytorch.agent_serves_ranks():
        return _of_launch(group.rank(), group.size())  # The same before `init_process_group`, and after it.
    if group not in _by_process_group:
        members = pytorch.distributed().get_process_group_ranks(group)
        store = group.get_group_store()
        transport = TorchTransport(group.rank(), group.size(), lambda: store, members)
        _by_process_group.setdefault(group, Group(transport))
    return _by_process_group[group]


@functools.cache
def _of_launch(rank: int, size: int) -> Group:
    return ALONE if size == 1 else Group(TorchTransport(rank, size, pytorch.launch_store, range(size)))


def _process_count() -> int:
    return max(pytorch.worker_count(), launch.declared_size())


def check_can_divide(call: str, *, may_precede_workers: bool = False) -> None:
    """Raise if this process, which is on its own by default, is one of several that would each get all data.

    With `may_precede_workers`, a program of Lightning may have all of it until its workers have started.
    """
    if launch.setting() in ("self", "mpi") or pytorch.runs_on_one_rank():
        return
    count = _process_count()
    if pytorch.in_data_loader():
        count = max(count, launcher.size())
        reason, remedy = "this is a DataLoader's worker", "make the call in the rank's own process"
    elif launch.is_child():
        reason, remedy = "this is a child process without a process group", "make the call in a rank"
    elif may_precede_workers and pytorch.uses_lightning():
        return
    elif pytorch.is_worker():
        reason, remedy = "they have no process group yet", "make the call later, as in Lightning's setup()"
    else:
        reason, remedy = "MPI cannot connect them", "launch them so that it can"
    if count > 1:
        raise CollectiveError(
            f"{call} cannot divide the data among the {count} ranks, since {reason}; {remedy}, give a Loader "
            'rank= and world_size=, or pass comm="self" if every rank should have all of it'
        )
