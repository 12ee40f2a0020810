"""Decoders for the two encodings of LH5's waveforms.

Row i is `data[bounds[i]:bounds[i + 1]]`, and fills `out[starts[i]:starts[i + 1]]`. Both kernels return the
first row that is damaged, or -1. A row may hold more samples than are asked for.
"""

import numpy as np

from dosna_like._kernels.compiling import helper, kernel
from dosna_like.base.grid import Array

_DIFFERENCES = 32  # Added to the width of a section that holds differences.


@kernel
def uleb128_zigzag_diff(data: Array, bounds: Array, out: Array, starts: Array, shift: int) -> int:
    """Differences between samples, each with its sign in the lowest bit, and in groups of 7 bits."""
    for row in range(len(bounds) - 1):
        place, sample = bounds[row], 0
        for target in range(starts[row], starts[row + 1]):
            code, bits, byte = 0, 0, 128
            while byte > 127:
                if place == bounds[row + 1] or bits > 63:
                    return row
                byte = int(data[place])
                code |= (byte & 127) << bits
                place, bits = place + 1, bits + 7
            sample += (code & 0xFFFFFFFF) >> 1 ^ -(code & 1)
            out[target] = sample - shift
    return -1


@helper
def _word(data: Array, place: int) -> int:
    return int(data[place]) << 8 | int(data[place + 1])


@kernel
def radware_sigcompress(data: Array, bounds: Array, out: Array, starts: Array, shift: int) -> int:
    """Big-endian words of 16 bits: the number of samples, and then sections.

    A section has its length, its width in bits, its first sample if it holds differences, their minimum, and
    then what each exceeds that by, packed from the highest bit on.
    """
    for row in range(len(bounds) - 1):
        place, end, target, stop = bounds[row] + 2, bounds[row + 1], starts[row], starts[row + 1]
        if target < stop and (place > end or _word(data, place - 2) < stop - target):
            return row
        while target < stop:
            if place + 6 > end:
                return row
            count, width = _word(data, place), _word(data, place + 2)
            carried = int(width >= _DIFFERENCES)
            count, width, sample = count - carried, width - carried * _DIFFERENCES, _word(data, place + 4)
            place += 6 + 2 * carried
            following = place + (count * width + 15) // 16 * 2
            if count < 0 or width > 16 or following > end:
                return row
            if carried:
                out[target] = np.int16(sample) - shift
                target += 1
            least, held, bits = _word(data, place - 2), 0, 0
            for _ in range(min(count, stop - target)):
                if bits < width:
                    held, bits, place = held << 16 | _word(data, place), bits + 16, place + 2
                bits -= width
                sample = carried * sample + least + (held >> bits & (1 << width) - 1)
                out[target] = np.int16(sample) - shift
                target += 1
            place = following
    return -1
