"""What PyTorch, Lightning and their launchers know of this process.

Lightning does not publish what it is doing, so the call stack must tell.
"""

import functools
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from dosna_like.base import launcher
from dosna_like.base.errors import require

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_DATA_CONNECTORS = [f"{package}.trainer.connectors.data_connector" for package in LIGHTNING_PACKAGES]
_TRAINERS = [f"{package}.trainer.trainer" for package in LIGHTNING_PACKAGES]

_inherited: list[Any] = []
"""Default groups that came through a fork. They belong to the parent."""
os.register_at_fork(after_in_child=lambda: _inherited.append(default_group()))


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
    return ((group := default_group()) is not None and group in _inherited) or in_data_loader()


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
    return worker_count() > 1 or uses_lightning()


def uses_lightning() -> bool:
    """Whether this is a program of Lightning, whose workers may be yet to start."""
    return "lightning" in sys.modules or "lightning_fabric" in sys.modules


def runs_on_one_rank() -> bool:
    """Whether this is within `prepare_data` or a function marked `rank_zero_only`, which other ranks skip."""
    if not uses_lightning():
        return False
    own, main = sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)
    stacks = {own, main or own}  # The hook may hand its work to threads.
    preparing = any(_running(stack, "prepare_data", _DATA_CONNECTORS) for stack in stacks)
    return preparing or bool(_running(own, "wrapped_fn", ["lightning_utilities.core.rank_zero"]))


def trainer_of(caller: FrameType) -> Any:
    """The running Trainer if `caller` is Lightning's own code, and else None."""
    package = str(caller.f_globals.get("__name__")).partition(".")[0]
    is_own_code = package in ("lightning", "lightning_fabric", "pytorch_lightning")
    return frame.f_locals["self"] if is_own_code and (frame := _running(caller, "_run", _TRAINERS)) else None


def _running(innermost: FrameType, function: str, modules: list[str]) -> FrameType | None:
    """The frame in this stack that runs a function of one of these modules."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost) if frame.f_code.co_name == function)
    return next((frame for frame in frames if frame.f_globals.get("__name__") in modules), None)
