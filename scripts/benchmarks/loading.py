"""Epochs of the loader."""

import functools

import h5py
import numpy as np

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


def in_python(batch):
    """A checksum of one line of each channel of each image, which holds the interpreter lock throughout."""
    sums = []
    for pixels in batch["image"][:, :, 16].reshape(-1, 96).tolist():
        total = 0
        for pixel in pixels:
            total = (31 * total + pixel) % 65521
        sums.append(total)
    return {**batch, "checksum": np.array(sums)}


class TransformedBatches:
    """Torch at its best: the images are already in memory, and each batch is one gather."""

    def __init__(self):
        self.images = images()

    def __getitem__(self, rows):
        rows = np.array(rows)
        return in_python({"image": self.images.take(rows, 0), "label": rows})


def by_torch(workers, batches=H5Batches):
    def begin():
        from torch.utils.data import BatchSampler, DataLoader, RandomSampler

        sampler = BatchSampler(RandomSampler(range(ROWS)), BATCH, drop_last=False)
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(batches(), batch_size=None, sampler=sampler, **options)
        return lambda: epoch(loader)

    return Contender(begin)


def from_ram():
    data, labels = images(), np.arange(ROWS)

    def work():
        steps = np.split(np.random.default_rng().permutation(ROWS), range(BATCH, ROWS, BATCH))
        return epoch({"image": data.take(rows, 0), "label": labels.take(rows)} for rows in steps)

    return work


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
    loading(
        "loader-workers",
        "the shuffled epoch through a pure-Python transform, on 2 worker processes",
        1,
        {
            OURS: ours(shuffle=True, transform=in_python, workers=2),
            "torch from RAM, 2 workers": by_torch(2, TransformedBatches),
        },
    ),
]
