"""Handing CUDA tensors from the thread that made them to the training loop, which may use another stream.

A call returns before its work on a CUDA stream is done. So the loop's stream must wait for each tensor, and
torch's allocator must learn of that stream, or it would give the memory to the next batch too early.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from dosna_like._table.ragged import Ragged


def cuda_in_use() -> Any:
    """The module `torch.cuda`, if the program has started CUDA, and else None. It imports nothing."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None  # A thread may be importing it.


def current_device() -> int | None:
    """This thread's CUDA device. Each thread has its own, and a new one starts on the first device."""
    return cuda.current_device() if (cuda := cuda_in_use()) else None


def on_device(index: int | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if index is None else sys.modules["torch.cuda"].device(index)


@functools.cache
def copy_stream(device: Any) -> Any:
    """Copies on it overlap the loop's work. It is kept, as torch caches memory for each stream."""
    return sys.modules["torch.cuda"].Stream(device)


class StreamSync:
    """The CUDA tensors of one batch, each with an event after which it holds its values."""

    def __init__(self) -> None:
        self._pending: dict[int, tuple[Any, Any]] = {}

    def upload(self, tensor: Any, device: Any) -> Any:
        """Start to copy a CPU tensor to a CUDA device."""
        with sys.modules["torch.cuda"].stream(copy_stream(device)):
            moved = tensor.pin_memory().to(device, non_blocking=True)
            self.include(moved)
        return moved

    def include(self, value: Any) -> None:
        """Add the CUDA tensors in a value that are new here. This thread's current stream is making them."""
        if cuda := cuda_in_use():
            for tensor in _cuda_tensors(value):
                if id(tensor) not in self._pending:
                    self._pending[id(tensor)] = tensor, cuda.current_stream(tensor.device).record_event()

    def complete(self) -> None:
        """Make the tensors safe to use on this thread's current stream. Only the device waits."""
        while self._pending:
            torch, (tensor, event) = sys.modules["torch"], self._pending.popitem()[1]
            stream = torch.cuda.current_stream(tensor.device)
            stream.wait_event(event)
            if tensor.layout == torch.strided:  # Torch cannot record a stream for a sparse tensor.
                tensor.record_stream(stream)


def _cuda_tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, Ragged):
        yield from _cuda_tensors([value.values, value.offsets])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _cuda_tensors(item)
    elif sys.modules["torch"].is_tensor(value) and value.is_cuda:
        yield value
