"""Turning a batch's columns into torch tensors. PyTorch is imported only here, and only when asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dosna_like._base.errors import require, suggestion
from dosna_like._loader.streams import StreamSync
from dosna_like._table.ragged import Ragged, innermost, unchecked

_TORCHS_TYPES = "?" + np.typecodes["AllInteger"] + "efdFD"


class Placement:
    """`to` is a device for every numeric column, or a mapping of columns to devices.

    With `only_arrays`, the tensors that a transform has made stay where they are.
    """

    def __init__(self, to: Any, *, only_arrays: bool = False) -> None:
        self._only_arrays = only_arrays
        self._named = (
            {name: self._device(device) for name, device in to.items()} if isinstance(to, Mapping) else {}
        )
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

    def check(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in self._named:
            if name not in names:
                raise ValueError(
                    f"to= names {name!r}, which is no column of the batch{suggestion(name, names)}"
                )

    def move(self, batch: dict[str, Any], sync: StreamSync) -> None:
        self.check(batch)
        for name, values in batch.items():
            flat, device = innermost(values), self._named.get(name, self._all)
            numeric = isinstance(flat, np.ndarray) and flat.dtype.char in _TORCHS_TYPES
            if numeric or (self._torch.is_tensor(flat) and not self._only_arrays):
                batch[name] = values if device is None else self._moved(values, device, sync)
            elif name in self._named:
                raise TypeError(
                    f"column {name!r} cannot become a tensor: it holds {getattr(flat, 'dtype', type(flat))}"
                )

    def _moved(self, values: Any, device: Any, sync: StreamSync) -> Any:
        if isinstance(values, Ragged):
            return unchecked(*(self._moved(part, device, sync) for part in (values.values, values.offsets)))
        if isinstance(values, np.ndarray):
            if not (values.dtype.isnative and values.flags.writeable) or min(values.strides, default=0) < 0:
                values = values.astype(values.dtype.newbyteorder("="), order="C")  # Torch cannot share these.
            values = self._torch.from_numpy(values)
        if device.type == "cuda" and values.device.type == "cpu":
            return sync.upload(values, device)
        return values.to(device)
