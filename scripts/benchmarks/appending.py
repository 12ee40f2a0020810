"""Frames that come one at a time, rows that come in any order, and the steps of a simulation."""

import h5py
import numpy as np

import dosna_like as dn
from benchmarks.harness import OURS, OUT, Contender, Job, pool

FRAME, COUNT = (512, 640), 256
ROWS = 200_000, 10
STEPS, CUBE, FIELDS, STEP_CHUNKS = 40, (128,) * 3, ("rho", "u", "p"), (1, 8, 128, 128)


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


def _fields():
    """Waves under faint noise, so that only the high bytes of their values compress."""
    z, y, x = np.ogrid[tuple(slice(0, 6, 1j * length) for length in CUBE)]
    noise = np.random.default_rng(0).normal(0, 1e-4, CUBE)
    return {name: np.sin(n * x + y) * np.cos(z - y / n) + n + noise for n, name in enumerate(FIELDS, 1)}


def _own_box():
    """The ranks share the last axis, and so cut every chunk. Those are the default ones."""
    edges = np.linspace(0, CUBE[-1], dn.mpi_size() + 1).astype(int)
    box = np.s_[:, :, edges[dn.mpi_rank()] : edges[dn.mpi_rank() + 1]]
    return box, {name: field[box].copy() for name, field in _fields().items()}


def _steps():
    box, fields = _own_box()

    def work():
        own, layout = pool(OUT), dict(maxshape=(None, *CUBE), chunks=STEP_CHUNKS, compression="zstd")
        for name in FIELDS:
            own.create_dataset(name, (0, *CUBE), "f8", **layout)
        for step in range(STEPS):
            with own.writer() as writer:
                for name, field in fields.items():
                    writer[name].resize(step + 1)
                    writer[name][step, *box] = field
                writer.attrs["step"] = step
        return [own[name] for name in FIELDS]

    return work


def _steps_by_h5py():
    import hdf5plugin

    fields, comm = _own_box()[1], dn.mpi_comm()
    parts, whole = np.empty((comm.size, *fields["rho"].shape)), np.empty(CUBE)
    layout = dict(maxshape=(None, *CUBE), chunks=STEP_CHUNKS, shuffle=True, **hdf5plugin.Zstd(3))

    def work():
        file = h5py.File(OUT / "y.h5", "w", libver="latest") if comm.rank == 0 else None
        datasets = {name: file and file.create_dataset(name, (0, *CUBE), "f8", **layout) for name in FIELDS}
        for step in range(STEPS):
            for name, field in fields.items():
                comm.Gather(field, parts)
                if file:
                    datasets[name].resize(step + 1, axis=0)
                    datasets[name][step] = np.concatenate(parts, -1, out=whole)
            if file:
                file.attrs["step"] = step
                file.flush()
        if file:
            file.close()
            return [dn.open(OUT / "y.h5", name) for name in FIELDS]

    return work


def _check_steps(datasets):
    for dataset, field in zip(datasets, _fields().values(), strict=True):
        assert len(dataset) == STEPS and all(np.array_equal(step, field) for step in dataset)


JOBS = [
    Job(
        "steps",
        "40 steps of three 128³ float64 zstd fields, in boxes that cut chunks",
        1.5,
        dict,
        _check_steps,
        {OURS: Contender(_steps, ranks=2), "h5py, gathered on rank 0": Contender(_steps_by_h5py, ranks=2)},
    ),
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
