"""Files that each format's own library wrote with random options read as they do in that library.

`TEST_FILES` sets how many there are in all. `pytest -rP` shows how many took each reader.
"""

import collections
import os
import random
import shutil
import warnings

import pytest

import dosna_like as dn
from dosna_like.formats.watched import FileSource
from dosna_like.testing._examples import assert_same
from tests.formats.generators import hdf5_files, other_files, tiff_files

FILES = int(os.environ.get("TEST_FILES", 600))
CHUNK_READERS = {"RawSource", "IndexedChunks", "ListedChunks", "LibrarySource"}
# Each with its percentage of the files, and the readers that they must reach.
GENERATORS = {
    "hdf5": (hdf5_files.plain, 35, CHUNK_READERS),
    "hdf5-swmr": (hdf5_files.swmr, 5, {"ListedChunks", "LibrarySource"}),
    "hdf5-virtual": (hdf5_files.virtual, 8, set()),
    "tiff": (tiff_files.single, 20, {"RawSource", "Segments", "WholePages"}),
    "tiff-appended": (tiff_files.appended, 4, {"Segments", "WholePages"}),
    "tiff-sets": (tiff_files.ome_set, 4, {"WholePages"}),
    "mrc": (other_files.mrc, 6, set()),
    "zarr": (other_files.zarr_array, 6, set()),
    "npy": (other_files.npy, 4, set()),
    "joins": (other_files.join, 8, set()),
}


def reader_name(dataset):
    source = dataset._slot.get()
    source = source.reader() if isinstance(source, FileSource) else source
    return type(getattr(source, "reader", source)).__name__


def some_indices(seeded, shape):
    """A box, a box with steps, a cell and some rows."""
    if shape and all(shape):
        box = [sorted([seeded.randrange(n), seeded.randrange(n)]) for n in shape]
        yield tuple(slice(low, high + 1) for low, high in box)
        yield tuple(slice(low, None, seeded.choice([1, 2, -1])) for low, _ in box)
        yield tuple(high for _, high in box)
        yield seeded.choices(range(shape[0]), k=3)


def compare(seeded, case):
    """Returns the name of the reader."""
    with warnings.catch_warnings(action="error", category=dn.DataWarning):
        if case.warning:
            with pytest.warns(dn.DataWarning, match=case.warning):
                dataset = dn.open(case.path, case.key, join=case.join)
        else:
            dataset = dn.open(case.path, case.key, join=case.join)
        for index in (*some_indices(seeded, case.expected.shape), ...):
            assert_same(dataset[index], case.expected[index])
    return reader_name(dataset)


@pytest.mark.parametrize("name", GENERATORS)
def test_files_read_as_in_their_library(tmp_path, name):
    generate, percent, needed = GENERATORS[name]
    readers = collections.Counter()
    for seed in range(max(FILES, 600) * percent // 100):
        seeded, folder = random.Random(f"{name} {seed}"), tmp_path / f"seed-{seed}"
        folder.mkdir()
        try:
            with generate(seeded, folder) as case:
                readers[compare(seeded, case)] += 1
        except Exception as error:
            error.add_note(f"The files are in {folder}.")
            raise
        shutil.rmtree(folder)
    print(f"{name}: {readers.total()} cases, {dict(readers)}")
    assert needed <= set(readers)
