"""LH5's encoded waveforms. They decode to int32, as in LEGEND's own package."""

from typing import NamedTuple

import numpy as np

from dosna_like._table.ragged import Ragged, offsets_of, unchecked
from dosna_like.base.errors import CorruptDataError, listing
from dosna_like.base.grid import Array

DATA, SIZES = "encoded_data", "decoded_size"
SAMPLE = np.dtype(np.int32)
_MOST_PER_BYTE = {"radware_sigcompress": 1 << 15, "uleb128_zigzag_diff": 1}


class Encoding(NamedTuple):
    """The attributes of the encoded column at `place`."""

    place: str
    codec: str
    shift: int

    def decoded(self, encoded: Ragged, sizes: Array) -> Ragged:
        """Rows of so many samples."""
        if self.codec not in _MOST_PER_BYTE:
            raise ValueError(
                f"cannot read {self.place}: it is encoded with {self.codec!r}, and only "
                f"{listing(_MOST_PER_BYTE)} are known"
            )
        most = encoded.lengths * _MOST_PER_BYTE[self.codec]
        if encoded.values.dtype.itemsize != 1 or ((sizes < 0) | (sizes > most)).any():
            raise CorruptDataError(f"{self.place} is damaged: its {DATA} cannot hold its {SIZES}")
        offsets = offsets_of(sizes)
        if len(samples := np.empty(offsets[-1], SAMPLE)):
            from dosna_like._kernels import waveforms

            data, decode = encoded.values.view(np.uint8), getattr(waveforms, self.codec)
            if decode(data, encoded.offsets, samples, offsets, self.shift) >= 0:
                raise CorruptDataError(f"{self.place} is damaged: a waveform does not decode as {self.codec}")
        return unchecked(samples, offsets)
