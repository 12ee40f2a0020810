"""Who the ranks are: the meaning of `comm=`, and of its absence."""

import functools
import weakref
from typing import Any

from dosna_like._errors import CollectiveError, suggestion, warn
from dosna_like._ranks import launch, torch_groups
from dosna_like._ranks.group import Group
from dosna_like._ranks.guard import ALONE, mpi_group
from dosna_like._ranks.over_torch import TorchTransport
from dosna_like._system import launcher

_NOT_A_MEMBER = -100  # What torch's `new_group` returns to the ranks that it leaves out.

_by_process_group: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
_warned = False


def group_of(comm: Any = None, *, only_reading: bool = False) -> Group:
    """The group that a `comm=` argument means. Independent.

    With `only_reading`, a task that MPI cannot connect to its peers is on its own, and is not refused.
    """
    if comm is None:
        return _default(only_reading)
    if isinstance(comm, str):
        return _named(comm)
    if torch_groups.is_group(comm):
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


def _named(name: str) -> Group:
    if name == "self":
        return ALONE
    if name == "mpi":
        return mpi_group(launch.world(insist=True))
    if name != "torch":
        raise ValueError(f"comm={name!r} names no ranks{suggestion(name, launch.NAMES)}")
    if (group := torch_groups.default_group()) is not None:
        return _of_process_group(group)
    if launch.is_child() or (place := torch_groups.launch_place()) is None:
        raise ValueError(
            'comm="torch" or DOSNA_LIKE_COMM=torch asks for torch\'s ranks, but this process has no process '
            "group and is no worker of torchrun; call torch.distributed.init_process_group first (Lightning "
            'has done so in setup() and its dataloader hooks), or pass comm="self"'
        )
    return _of_launch(*place)


def _default(only_reading: bool) -> Group:
    setting = launch.setting()
    if setting == "torch" and _has_no_torch_peers():
        return ALONE
    if setting:
        return _named(setting)
    try:
        return mpi_group(launch.world())
    except CollectiveError:
        if only_reading or (launcher.by_srun() and torch_groups.is_worker()):
            return ALONE
        raise


def _has_no_torch_peers() -> bool:
    """Whether this is a rank's helper, such as a DataLoader's worker, or a program that runs by itself."""
    if torch_groups.default_group() is not None:
        return torch_groups.is_inherited()
    return launch.is_child() or max(torch_groups.worker_count(), launch.declared_size()) == 1


def _of_process_group(group: Any) -> Group:
    if group.size() == 1:
        return ALONE
    world = torch_groups.default_group()
    place = None if world is None else (world.rank(), world.size())
    torchruns = torch_groups.agent_has_store() and place == torch_groups.launch_place()
    if torchruns and group is world:  # The same ranks before `init_process_group`, and after it.
        return _of_launch(group.rank(), group.size())
    if group not in _by_process_group:
        members = torch_groups.distributed().get_process_group_ranks(group) if torchruns else ()
        store = group.get_group_store()
        transport = TorchTransport(group.rank(), group.size(), lambda: store, members)
        _by_process_group.setdefault(group, Group(transport))
    return _by_process_group[group]


@functools.cache
def _of_launch(rank: int, size: int) -> Group:
    members = range(size) if torch_groups.agent_has_store() else ()
    return ALONE if size == 1 else Group(TorchTransport(rank, size, torch_groups.launch_store, members))


def warn_of_unseen_workers(call: str) -> None:
    """Warn, once, if this process is on its own by default although it is one of several workers."""
    global _warned
    count = max(torch_groups.worker_count(), launch.declared_size())
    if _warned or count == 1 or launch.setting() in ("self", "mpi"):
        return
    _warned = True
    warn(
        f"this process is one of {count} workers but works on its own, so {call} gives each of them all the "
        'data; pass comm="torch" to divide it among torch\'s ranks, once they have started, give a Loader '
        'rank= and world_size=, or pass comm="self" if every worker should have all of it'
    )
