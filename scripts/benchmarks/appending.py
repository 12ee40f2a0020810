"""Frames that come one at a time, and rows that come in any order."""

import h5py
import numpy as np

import dosna_like as dn
from benchmarks.harness import OURS, OUT, Contender, Job, pool

FRAME, COUNT = (512, 640), 256
ROWS = 200_000, 10


def _frames():
    return np.random.default_rng(0).integers(900, 1100, (COUNT, *FRAME), "u2")


def _append():
    frames = _frames()

    def work():
        dataset = pool(OUT).create_dataset("y", (0, *FRAME), "u2", maxshape=(None, *FRAME))
        for frame in frames:
            dataset.append(frame)
        return OUT / "pool/y.h5"

    return work


def _append_by_h5py():
    frames = _frames()

    def work():
        with h5py.File(OUT / "y.h5", "w", libver="latest") as file:
            dataset = file.create_dataset(
                "data", (0, *FRAME), "u2", maxshape=(None, *FRAME), chunks=(1, *FRAME), fill_time="never"
            )
            file.swmr_mode = True
            for number, frame in enumerate(frames):
                dataset.resize(number + 1, axis=0)
                dataset[number] = frame
                dataset.flush()
        return OUT / "y.h5"

    return work


def _batches():
    """h5py needs the rows of each batch in ascending order."""
    random = np.random.default_rng(0)
    values, order = random.random(ROWS, "f4"), random.permutation(ROWS[0])
    return values, [
        (rows := np.sort(order[start : start + 256]), values[rows]) for start in range(0, ROWS[0], 256)
    ]


def _write_back():
    batches = _batches()[1]

    def work():
        with pool(OUT).create_dataset("y", ROWS, "f4", compression="zstd").writer() as writer:
            for rows, values in batches:
                writer[rows] = values
        return OUT / "pool/y.h5"

    return work


def _write_back_by_h5py():
    import hdf5plugin

    batches = _batches()[1]

    def work():
        with h5py.File(OUT / "y.h5", "w", rdcc_nbytes=1 << 28) as file:
            dataset = file.create_dataset(
                "data", ROWS, "f4", chunks=(25_000, 10), shuffle=True, **hdf5plugin.Zstd(3)
            )
            for rows, values in batches:
                dataset[rows] = values
        return OUT / "y.h5"

    return work


JOBS = [
    Job(
        "append",
        "256 frames of 512x640 uint16, one at a time, each visible to a reader",
        1.2,
        dict,
        lambda path: np.testing.assert_array_equal(dn.open(path)[...], _frames()),
        {OURS: Contender(_append), "h5py with SWMR and flush": Contender(_append_by_h5py)},
    ),
    Job(
        "write-back",
        "200,000 x 10 float32, zstd, in shuffled batches of 256",
        1,
        dict,
        lambda path: np.testing.assert_array_equal(dn.open(path)[...], _batches()[0]),
        {OURS: Contender(_write_back), "h5py, its cache holding all": Contender(_write_back_by_h5py)},
    ),
]
