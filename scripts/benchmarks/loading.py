"""Epochs of the loader, and queries on tables."""

import functools
import glob
from pathlib import Path

import h5py
import numpy as np
from examples import select_events

import dosna_like as dn
from benchmarks.harness import OURS, Contender, Job, pool

ROWS, BATCH = 100_000, 256


@functools.cache
def images():
    """The first pixels of each image spell its row, which is also its label."""
    data = np.random.default_rng(0).integers(0, 64, (ROWS, 3, 32, 32), np.uint8)
    data[:, 0, 0, :4] = np.arange(ROWS, dtype="<u4").view(np.uint8).reshape(-1, 4)
    return data


def prepare_images():
    for folder, compression in (("store", None), ("packed", "zstd")):
        for name, data in (("image", images()), ("label", np.arange(ROWS))):
            pool(folder).create_dataset(name, data=data, compression=compression)
    with h5py.File("images.h5", "w") as file:  # Contiguous data is what h5py gathers fastest.
        file["image"], file["label"] = images(), np.arange(ROWS)


def epoch(batches):
    return [(np.asarray(batch["image"])[:, 0, 0, :4].copy(), np.array(batch["label"])) for batch in batches]


def check_epoch(seen):
    spelled, labels = map(np.concatenate, zip(*seen, strict=True))
    np.testing.assert_array_equal(spelled.view("<u4")[:, 0], labels)
    np.testing.assert_array_equal(np.sort(labels), np.arange(ROWS))


def ours(folder="store", **options):
    def begin():
        loader = dn.Loader(pool(folder), BATCH, **options)
        return lambda: epoch(loader)

    return Contender(begin)


class H5Batches:
    """One sorted read for each batch. Each worker opens the file for itself."""

    @functools.cached_property
    def columns(self):
        return dict(h5py.File("images.h5"))

    def __getitem__(self, rows):
        rows = np.sort(rows)
        return {name: column[rows] for name, column in self.columns.items()}


def by_torch(workers):
    def begin():
        from torch.utils.data import BatchSampler, DataLoader, RandomSampler

        sampler = BatchSampler(RandomSampler(range(ROWS)), BATCH, drop_last=False)
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(H5Batches(), batch_size=None, sampler=sampler, **options)
        return lambda: epoch(loader)

    return Contender(begin)


def from_ram():
    data, labels = images(), np.arange(ROWS)

    def work():
        steps = np.split(np.random.default_rng().permutation(ROWS), range(BATCH, ROWS, BATCH))
        return epoch({"image": data.take(rows, 0), "label": labels.take(rows)} for rows in steps)

    return work


def prepare_tables():
    for number in range(10):
        random = np.random.default_rng(number)
        with h5py.File(f"table{number}.h5", "w") as file:
            for name in ("energy", "classifier", "t0", "baseline"):
                data = random.exponential(20, 10**6).astype("f4")
                file.create_dataset(
                    f"hit/{name}", data=data, chunks=(1 << 16,), compression="gzip", shuffle=True
                )


def cut_by_hand():
    found = []
    for path in sorted(glob.glob("table*.h5")):
        with h5py.File(path) as file:
            found.append(file["hit/classifier"][:][file["hit/energy"][:] > 25])
    return np.concatenate(found)


def cut_by_us():
    return dn.Table.open("table*.h5", "hit").where("energy > 25")["classifier"]


def prepare_events():
    for run in range(8):
        select_events.generate(Path(), run, 500_000)


def query_by_hand():
    """It gives the hits in the order of the events, as ours does."""
    found = []
    for run in range(8):
        with h5py.File(f"tcm{run}.lh5") as events, h5py.File(f"hit{run}.lh5") as hits:
            keys, rows = (events[f"tcm/{name}/flattened_data"][:] for name in ("table_key", "row_in_table"))
            passed, values = np.zeros(len(keys), bool), np.empty(len(keys), "f4")
            for channel in select_events.DETECTORS:
                places = np.flatnonzero(keys == channel)
                places = places[hits[f"ch{channel}/hit/energy"][:][rows[places]] > 25]
                passed[places], values[places] = True, hits[f"ch{channel}/hit/classifier"][:][rows[places]]
            found.append(values[passed])
    return np.concatenate(found)


def query(name, work, least, prepare, by_us, by_hand):
    contenders = {OURS: Contender(lambda: by_us), "h5py and NumPy": Contender(lambda: by_hand)}
    return Job(
        name, work, least, prepare, lambda found: np.testing.assert_array_equal(found, by_hand()), contenders
    )


def loading(name, work, least, contenders):
    return Job(name, work, least, prepare_images, check_epoch, contenders)


JOBS = [
    loading(
        "loader",
        "a shuffled epoch of 100,000 3x32x32 uint8 images and labels, batches of 256",
        15,
        {OURS: ours(shuffle=True), "torch on h5py": by_torch(0), "torch on h5py, 2 workers": by_torch(2)},
    ),
    loading(
        "loader-limit",
        "the same",
        0.6,
        {OURS: ours(shuffle=True), "NumPy take from RAM": Contender(from_ram)},
    ),
    loading(
        "loader-chunks",
        "the same in zstd, shuffled by chunks",
        1 / 1.5,
        {OURS: ours("packed", shuffle="chunks"), "our sequential epoch": ours("packed")},
    ),
    query(
        "table",
        "open 10 gzip files of a million rows, cut on one column, read another",
        1.5,
        prepare_tables,
        cut_by_us,
        cut_by_hand,
    ),
    query(
        "events",
        "the query of select_events.py, on 8 runs of 500,000 events",
        1,
        prepare_events,
        lambda: select_events.select(Path())["classifier"],
        query_by_hand,
    ),
]
