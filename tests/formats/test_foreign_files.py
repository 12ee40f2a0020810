"""Users' files are read by position: any index, while they shrink, and by the thousand."""

import functools
import os
import shutil
import uuid

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.formats import unmapped
from dosna_like.io.files import File
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, values
from tests.support import run

ARRAY = values((12, 40, 50), "u2")


def hdf5(libver="earliest", holes=False, **options):
    def write(path, array):
        with h5py.File(path, "w", libver=libver) as file:
            dataset = file.create_dataset("x", array.shape, array.dtype, **options)
            for number, row in enumerate(array):
                if not holes or row.any():
                    dataset[number] = row
                    file.attrs[f"note{number}"] = np.zeros(number + 1, "u1")

    return write


def unlike_pages(path, array):
    for number, page in enumerate(array):
        tifffile.imwrite(path, page, append=True, rowsperstrip=3 + number % 2)


def stored(chunks):
    def write(path, array):
        with dn.Cluster(path.parent / "store") as cluster:
            cluster.create_pool("p").create_dataset("x", data=array, chunks=chunks)
        shutil.copy(path.parent / "store/p/x.h5", path)

    return write


WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "a.mrc": mrcfile.write,
    "a.tif": tifffile.imwrite,
    "swapped.tif": lambda path, array: tifffile.imwrite(path, array, byteorder=">"),
    "tiles.tif": lambda path, array: tifffile.imwrite(path, array, tile=(16, 16), metadata=None),
    "pages.tif": unlike_pages,
    "a.h5": hdf5(),
    "rows.h5": hdf5(chunks=(2, 40, 50), maxshape=(None, 40, 50)),
    "holes.h5": hdf5(holes=True, chunks=(1, 40, 25)),
    "boxes.h5": hdf5("latest", chunks=(5, 7, 32)),
    "gzip.h5": hdf5(chunks=(5, 7, 32), compression="gzip"),
    "stored-rows.h5": stored((5, 40, 50)),
    "stored-boxes.h5": stored((5, 16, 16)),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    array = ARRAY * (np.arange(12, dtype="u2") != 4)[:, None, None]
    paths = [tmp_path_factory.mktemp("files") / name for name in WRITERS]
    for path in paths:
        WRITERS[path.name](path, array)
    return array, list(map(dn.open, paths))


@pytest.mark.parametrize(("gap", "buffer"), [(16384, 1 << 19), (0, 64), (150, 1000), (5000, 300)])
@given(index=_examples.indices(ARRAY.shape), seed=st.integers(0, 1000))
def test_any_index_with_any_gaps_and_buffers(opened, gap, buffer, index, seed):
    (array, datasets), random = opened, np.random.default_rng(seed)
    a, b, c = (random.integers(0, length, 200) for length in array.shape)
    more = [
        (a, b, c),
        (np.sort(a), 3, 4),
        np.s_[a[:9], ::-7, 1::3],
        np.s_[::5, b[:9]],
        np.s_[..., c[:3]],
        a[:5],
    ]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in dict(CHEAP_GAP=gap, _BUFFER=buffer, _UNSORTED_BUFFER=4 * buffer).items():
            patch.setattr(unmapped, name, value)
        for each in (index, more[seed % len(more)]):
            for dataset in datasets:
                assert_same(*(outcome(functools.partial(x.__getitem__, each)) for x in (dataset, array)))


def test_scattered_rows_cost_no_more_than_their_own_bytes(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", column := np.arange(1 << 20))
    dataset, preadv, counts = dn.open(tmp_path / "a.npy"), os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *given: counts.append(preadv(*given)) or counts[-1])
    rows = np.random.default_rng(0).permutation(np.add.outer(column[::50_000], np.arange(10)).ravel())
    assert_same(dataset[rows], rows)
    assert counts == [80] * 21
    counts.clear()
    loader = dn.Loader(dn.Table({"x": dataset})[::64], 64, shuffle=True, comm="self")
    assert_same(np.sort(np.concatenate([batch["x"] for batch in loader])), column[::64])
    assert len(counts) < 10  # The loader has room for the whole column.


USES = {
    "sum": lambda x: x.sum(),
    "copy": lambda x: x.copy("x", pool=dn.Cluster(uuid.uuid4().hex, backend="memory").create_pool("p")),
    "filter": lambda x: ndimage.maximum_filter(x, size=2)[...],
    "loader": lambda x: list(dn.Loader(x, 2, shuffle=True)),
    "box": lambda x: x[10:, 30:, 45:],
    "cell": lambda x: x[11, 39, 49],
    "steps": lambda x: x[1::2, ::3, ::7],
    "points": lambda x: x[[11, 0], [39, 0], [49, 0]],
}


def shrink_unnoticed(monkeypatch, path, size):
    """As if it happened just after each check of the file's length."""
    signature = File(str(path)).signature()
    monkeypatch.setattr(File, "signature", lambda file: signature)
    os.truncate(path, size)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("noticed", [True, False])
def test_a_file_that_is_truncated_while_it_is_open(tmp_path, monkeypatch, name, kept, noticed):
    WRITERS[name](path := tmp_path / name, ARRAY)
    dataset, size = dn.open(path), int(path.stat().st_size * kept)
    assert_same(dataset[:1], ARRAY[:1])
    assert name not in open("/proc/self/maps").read()  # noqa: SIM115
    os.truncate(path, size) if noticed else shrink_unnoticed(monkeypatch, path, size)
    for use in USES.values():
        with pytest.raises(dn.CorruptDataError, match=name):
            use(dataset)


@pytest.mark.parametrize("name", ["t.lh5", "t.parquet"])
@pytest.mark.parametrize("noticed", [True, False])
def test_a_table_that_is_truncated_while_it_is_open(tmp_path, monkeypatch, name, noticed):
    dn.Table({"x": np.random.default_rng(0).random(100_000)}).export(path := tmp_path / name)
    table, size = dn.Table.open(path, "table"), path.stat().st_size - 50_000 * 8
    assert table[:0]["x"].size == 0
    os.truncate(path, size) if noticed else shrink_unnoticed(monkeypatch, path, size)
    for use in (table.read, table[[0, 99_999]].read, lambda: table.where("x > 0")):
        with pytest.raises(dn.CorruptDataError, match=name):
            use()


def test_thousands_of_tiny_files_in_a_small_address_space(tmp_path):
    """A gigabyte is left, and each of these once took two megabytes of it."""
    for name in ("a.npy", "a.mrc", "a.tif", "a.h5"):
        WRITERS[name](tmp_path / name, np.ones((1, 5, 6), "u2"))
    code = """
        import resource, shutil
        pool = dn.Cluster("store", threads=2).create_pool("p")
        memory = dn.Cluster("m", backend="memory").create_pool("p")
        pool.create_dataset("x", data=[1, 2])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        for name, count in {"a.npy": 5000, "a.mrc": 600, "a.tif": 600, "a.h5": 600}.items():
            joined = dn.open([name] * count)
            assert joined.sum() == joined.copy("y", pool=pool, overwrite=True).sum() == 30 * count
        held = [memory.create_dataset(f"m{number}", data=[1, 2]) for number in range(200)]
        for number in range(600):
            shutil.copy("store/p/x.h5", f"store/p/x{number}.h5")
            held.append(pool[f"x{number}"])
        assert all(each[:].tolist() == [1, 2] for each in held)
        assert open("/proc/self/maps").read().count("store/p/x") <= 256
        np.ones(300 << 20, "u1")
    """
    run(code, cwd=tmp_path, prefix=["sh", "-c", 'ulimit -n 1024 && exec "$@"', "-"])
