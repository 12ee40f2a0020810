"""What torch.distributed, and the launchers that serve it, know of this process."""

import functools
import os
import sys
from typing import Any

from dosna_like._comm import lightning
from dosna_like.base import launcher
from dosna_like.base.errors import require

_inherited: list[Any] = []
"""Default groups that came through a fork. They belong to the parent."""


def distributed() -> Any:
    return require("torch.distributed", 'comm="torch"', None)


def is_group(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ()))


def default_group() -> Any:
    """Torch's default process group, or None if the program has made none. This never imports torch."""
    groups = getattr(sys.modules.get("torch.distributed"), "group", None)
    return groups and groups.WORLD


def in_data_loader() -> bool:
    """Whether this is a worker of torch's DataLoader."""
    ask = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return ask is not None and ask() is not None


def is_helper() -> bool:
    """Whether the default group, or the launcher's variables, belong to the parent of this process."""
    return default_group() in _inherited or in_data_loader()


def launch_place() -> tuple[int, int] | None:
    """The rank and size that the environment gives, if it also says where the ranks meet."""
    rank, size = launcher.number("RANK"), launcher.number("WORLD_SIZE")
    if rank is None or size is None or not os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT"}:
        return None
    return rank, size


@functools.cache
def launch_store() -> Any:
    """The key-value store at that place. The program stays free to make its default group, of any kind."""
    return next(distributed().rendezvous("env://"))[0]


def agent_has_store() -> bool:
    """Whether torchrun itself serves that store, which then outlives every rank."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and launch_place() is not None


def agent_serves_ranks() -> bool:
    """Whether it does, and the default group, if there is one, consists of torchrun's workers."""
    group = default_group()
    return agent_has_store() and (group is None or (group.rank(), group.size()) == launch_place())


def worker_count() -> int:
    """How many workers torch has, or will have once the program makes its default group."""
    if (group := default_group()) is not None:
        return int(group.size())
    return 1 if launcher.number("RANK", "LOCAL_RANK") is None else launcher.number("WORLD_SIZE") or 1


def is_worker() -> bool:
    """Whether this is one of torch's workers, or a program of Lightning, which makes `srun`'s tasks such."""
    return worker_count() > 1 or lightning.is_loaded()


def _note_fork() -> None:
    if (group := default_group()) is not None:
        _inherited.append(group)


os.register_at_fork(after_in_child=_note_fork)
