"""Handing a batch to the training loop as tensors on its devices. PyTorch is imported only when asked for."""

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from dosna_like._table.ragged import Ragged, innermost, unchecked
from dosna_like.base.errors import require, suggestion

_TORCHS_TYPES = "?" + np.typecodes["AllInteger"] + "efdFD"


def _cuda_in_use() -> Any:
    """The module `torch.cuda`, if the program has started CUDA, and else None. It imports nothing."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None  # A thread may be importing it.


def current_device() -> int | None:
    """This thread's CUDA device. Each thread has its own, and a new one starts on the first device."""
    return cuda.current_device() if (cuda := _cuda_in_use()) else None


def on_device(index: int | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if index is None else sys.modules["torch.cuda"].device(index)


@functools.cache
def _copy_stream(device: Any) -> Any:
    """Copies on it overlap the loop's work. It is kept, as torch caches memory for each stream."""
    return sys.modules["torch.cuda"].Stream(device)


class StreamSync:
    """The CUDA tensors of one batch, each with an event after which it holds its values.

    A call returns before its work on a CUDA stream is done. So the loop's stream must wait for each tensor,
    and torch's allocator must learn of that stream, or it would give the memory to the next batch too early.
    """

    def __init__(self) -> None:
        self._pending: dict[int, tuple[Any, Any]] = {}

    def upload(self, tensor: Any, device: Any) -> Any:
        """Start to copy a CPU tensor to a CUDA device."""
        with sys.modules["torch.cuda"].stream(_copy_stream(device)):
            moved = tensor.pin_memory().to(device, non_blocking=True)
            self.include(moved)
        return moved

    def include(self, value: Any) -> None:
        """Add the CUDA tensors in a value that are new here. This thread's current stream is making them."""
        if cuda := _cuda_in_use():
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


class Placement:
    """`to` is a device for every numeric column, or a mapping of columns to devices.

    With `only_arrays`, the tensors that a transform has made stay where they are.
    """

    def __init__(self, to: Any, *, only_arrays: bool = False) -> None:
        self._only_arrays = only_arrays
        named = to if isinstance(to, Mapping) else {}
        self._named = {name: self._device(device) for name, device in named.items()}
        self._all = None if isinstance(to, Mapping) else self._device(to)
        indices = {each.index for each in (self._all, *self._named.values()) if each and each.type == "cuda"}
        self.cuda_index: int | None = indices.pop() if len(indices) == 1 else None
        """The CUDA device that the batches go to, if there is exactly one."""

    @property
    def _torch(self) -> Any:
        """It is looked up each time, since a module cannot be pickled."""
        return require("torch", "a Loader with to=", extra=None)

    def _device(self, name: Any) -> Any:
        torch = self._torch
        try:
            device = torch.device(name)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{name!r} is not a torch device: {str(error).splitlines()[0]}") from None
        if device.type != "cuda":
            return device
        if not torch.cuda.is_available():
            raise ValueError(f"cannot move batches to {name!r}: this PyTorch sees no CUDA device")
        # Each thread has a current device of its own, so the caller's is noted now.
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def check(self, names: Collection[str]) -> None:
        for name in self._named:
            if name not in names:
                hint = suggestion(name, names)
                raise ValueError(f"to= names {name!r}, which is no column of the batch{hint}")

    def move(self, batch: dict[str, Any], sync: StreamSync) -> None:
        self.check(batch)
        for name, values in batch.items():
            flat, device = innermost(values), self._named.get(name, self._all)
            numeric = isinstance(flat, np.ndarray) and flat.dtype.char in _TORCHS_TYPES
            if numeric and device is not None and np.ma.is_masked(flat):
                raise ValueError(
                    f"column {name!r} has missing values, which a tensor cannot hold; replace them with "
                    f"with_columns and fill_null({name}, value), or in a transform"
                )
            if numeric or (self._torch.is_tensor(flat) and not self._only_arrays):
                batch[name] = values if device is None else self._moved(values, device, sync)
            elif name in self._named:
                kind = getattr(flat, "dtype", type(flat))
                raise TypeError(f"column {name!r} cannot become a tensor: it holds {kind}")

    def _moved(self, values: Any, device: Any, sync: StreamSync) -> Any:
        if isinstance(values, Ragged):
            return unchecked(*(self._moved(part, device, sync) for part in (values.values, values.offsets)))
        if isinstance(values, np.ndarray):
            if not (values.dtype.isnative and values.flags.writeable) or min(values.strides, default=0) < 0:
                values = values.astype(values.dtype.newbyteorder("="), order="C")  # Torch cannot share these.
            values = self._torch.from_numpy(np.asarray(values))
        if device.type == "cuda" and values.device.type == "cpu":
            return sync.upload(values, device)
        return values.to(device)
