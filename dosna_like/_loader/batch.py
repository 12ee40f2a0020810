"""What a training step receives."""

import copy
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from dosna_like._loader.orders import Shard
from dosna_like._table.ragged import as_array, nbytes_of
from dosna_like.base.grid import Array

EXTRAS = ("index", "mask", "seeds", "global_count")


class Batch(dict[str, Any]):
    """This rank's rows of one step, as a dict of columns. A `Loader` makes it.

    The attributes are NumPy's, wherever the columns go. They survive copying and pickling, but not a
    framework that rebuilds the dict from its items, as Lightning does. There, `Loader(extras=True)` gives
    them as keys too, and the attributes of the rebuilt batch return those keys' values.

    Those keys are added after the transform and before `to`, and a column of one of their names is then an
    error. Missing values are masked. A batch that you keep, or any view of it, never changes. Up to 8 batches
    may be parts of one array, so copy the columns if you keep only a few.
    """

    index: Array
    """The entry number of each row."""
    global_count: int
    """The valid rows of this step on all ranks. Divide a sum by it for the global mean."""
    _shard: Shard
    _seed: int
    _epoch: int
    _bytes_read: int

    @functools.cached_property
    def mask(self) -> Array:
        """False for the rows of padding, which repeat a real row."""
        return np.arange(len(self.index)) < len(self._shard.valid)

    @functools.cached_property
    def seeds(self) -> Array:
        """An integer per row for augmentation: new in each epoch, and the same on any number of ranks."""
        mixed = as_array(self._shard.positions()).astype(np.uint32)
        for key in np.random.SeedSequence(self._seed, spawn_key=[self._epoch, 1]).generate_state(3):
            mixed = (mixed + key) * np.uint32(0x9E3779B1)  # Each step can be undone, so the seeds differ.
            mixed ^= mixed >> 15
        return mixed.astype(np.int64)

    def copy(self) -> "Batch":
        """Return a new batch with the same columns and attributes. The arrays are shared, as for a dict."""
        return copy.copy(self)

    if not TYPE_CHECKING:  # Type checkers would accept every misspelt attribute.

        def __getattr__(self, name: str) -> Any:
            if name not in EXTRAS:
                raise AttributeError(f"'Batch' object has no attribute {name!r}")
            if not self.keys() >= {*EXTRAS}:
                raise AttributeError(
                    f"this batch has no {name}, because it was rebuilt from its items, as Lightning does; "
                    f"make the Loader with extras=True, and use batch[{name!r}]"
                )
            return self[name]


def new_batch(columns: dict[str, Any], index: Array, shard: Shard, seed: int, epoch: int) -> Batch:
    batch = Batch(columns)
    batch.index, batch.global_count, batch._shard = index, shard.global_count, shard
    batch._seed, batch._epoch, batch._bytes_read = seed, epoch, sum(map(nbytes_of, columns.values()))
    return batch


def transformed(batch: Batch, result: object) -> Batch:
    """A transform's result as a batch. A new dict gets the attributes of the batch it was made from."""
    if not isinstance(result, dict):
        kind = type(result).__name__
        raise TypeError(f"transform must return the batch, or a dict of columns, but returned {kind}")
    wrapped, own = (result, vars(result)) if isinstance(result, Batch) else (Batch(result), {})
    vars(wrapped).update(vars(batch) | own)
    return wrapped


def check_room_for_extras(names: Collection[str]) -> None:
    for name in EXTRAS:
        if name in names:
            raise ValueError(
                f"extras=True adds the key {name!r}, but the batch has a column of that name; rename that"
            )
