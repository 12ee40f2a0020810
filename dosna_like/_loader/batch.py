"""What a training step receives."""

import functools
from typing import Any

import numpy as np

from dosna_like._grid import Array
from dosna_like._loader.dealing import Hand
from dosna_like._loader.orders import row_seeds


class Batch(dict[str, Any]):
    """This rank's rows of one step, by column. The attributes are NumPy's, wherever the columns go."""

    index: Array
    """The entry number of each row."""
    global_count: int
    """The valid rows of this step on all ranks. Divide a sum by it for the global mean."""
    _hand: Hand
    _key: tuple[int, int]

    @functools.cached_property
    def mask(self) -> Array:
        """False for fillers, which repeat a real row."""
        return np.arange(len(self.index)) < len(self._hand.places)

    @functools.cached_property
    def seeds(self) -> Array:
        """An integer per row for augmentation: new in each epoch, and the same on any number of ranks."""
        return row_seeds(*self._key, places_of(self._hand))


def places_of(hand: Hand) -> Array:
    return np.concatenate(
        [np.arange(hand.places.start, hand.places.stop), np.full(hand.fillers, hand.repeated)]
    )


def new_batch(columns: dict[str, Any], index: Array, hand: Hand, seed: int, epoch: int) -> Batch:
    batch = Batch(columns)
    batch.index, batch.global_count, batch._hand, batch._key = index, hand.global_count, hand, (seed, epoch)
    return batch


def transformed(batch: Batch, result: object) -> Batch:
    """A transform's result as a batch. A plain dict gets the attributes of the batch it was made from."""
    if isinstance(result, Batch):
        return result
    if not isinstance(result, dict):
        raise TypeError(
            f"transform must return the batch, or a dict of columns, but returned {type(result).__name__}"
        )
    wrapped = Batch(result)
    vars(wrapped).update(vars(batch))
    return wrapped
