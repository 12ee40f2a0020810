"""What Lightning is doing in this process. It publishes none of that, so the call stack must tell."""

import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def is_loaded() -> bool:
    """Whether this is a program of Lightning, whose workers may be yet to start."""
    return "lightning" in sys.modules or "lightning_fabric" in sys.modules


def runs_on_one_rank() -> bool:
    """Whether this is within `prepare_data` or a function marked `rank_zero_only`, which other ranks skip."""
    if not is_loaded():
        return False
    own, main = sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)
    return any(
        any(_calls(frame, f"{package}.trainer.connectors.data_connector", "prepare_data"))
        for package in PACKAGES
        for frame in {own, main or own}  # The hook may hand its work to threads.
    ) or any(_calls(own, "lightning_utilities.core.rank_zero", "wrapped_fn"))


def trainer_of(caller: FrameType) -> Any:
    """The running Trainer if `caller` is Lightning's own code, and else None."""
    if _module(caller).partition(".")[0] in ("lightning", "lightning_fabric", "pytorch_lightning"):
        for package in PACKAGES:
            for frame in _calls(caller, f"{package}.trainer.trainer", "_run"):
                return frame.f_locals["self"]
    return None


def _calls(innermost: FrameType, module: str, function: str) -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return (frame for frame in frames if frame.f_code.co_name == function and _module(frame) == module)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
