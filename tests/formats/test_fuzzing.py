"""Seeded damage to the chunk index. An error is fine; wrong data, a crash or a huge allocation is not."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import settings

import dosna_like as dn
from dosna_like.base.grid import MIB
from dosna_like.formats.hdf5.structure import with_checksum

MUTATIONS = 5 * settings.default.max_examples


def structures(raw, count):
    """The (start, stop) of the index's header, and of its first block of entries, each with its checksum."""
    header, block = raw.index(b"FAHD"), raw.index(b"FADB")
    width = raw[header + 6]
    if count <= 1024:
        return [(header, header + 28), (block, block + 18 + count * width)]
    return [(header, header + 28), (block, block + 19), (block + 19, block + 23 + 1024 * width)]


@pytest.mark.parametrize("count", [6, 1100])
@pytest.mark.parametrize("resealed", [False, True])
def test_a_mutated_index(disk, folder, count, resealed):
    """With a matching checksum, the mutations reach the checks behind it."""
    array, path, random = np.arange(count * 4), folder / "store/pool/x.h5", np.random.default_rng(count)
    disk.create_dataset("x", data=array, chunks=4, compression="zstd")
    original, refused = path.read_bytes(), 0
    tracemalloc.start()
    for _ in range(MUTATIONS):
        raw, spans = bytearray(original), structures(original, count)
        start, stop = spans[random.integers(len(spans))]
        for place in random.integers(start, min(stop - 4, start + 90), random.integers(1, 4)):
            raw[place] = random.choice([0, 1, 0x7F, 0xFF, random.integers(256)])
        if resealed:
            raw[start:stop] = with_checksum(bytes(raw[start : stop - 4]))
        path.write_bytes(raw)
        try:
            found = disk["x"][:24]
            assert resealed or found.tolist() == array[:24].tolist()
        except dn.CorruptDataError:
            refused += 1
        with contextlib.suppress(dn.CorruptDataError, dn.ReadOnlyError):
            disk["x"][1] = 1
        assert path.stat().st_size < 2 * len(original)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > MUTATIONS // 3 and peak < 32 * MIB
