"""Writing and reading in one process, beside h5py and TensorStore."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np

import dosna_like as dn
from benchmarks.harness import OURS, OUT, Contender, Job, cores, pool, with_fsync

SHAPE, CHUNKS = (384,) * 3, (64,) * 3
_random = np.random.default_rng(0)
BOXES = [tuple(slice(n, n + 32) for n in corner) for corner in _random.integers(0, 353, (500, 3)).tolist()]
PLANES = [np.s_[:, n] for n in range(0, 384, 4)]
ELEMENTS = list(map(tuple, _random.integers(0, 384, (5000, 3)).tolist()))
ROWS = [element[:2] for element in ELEMENTS[:2000]]
WHOLE_CHUNKS = [tuple(slice(n - n % 64, n - n % 64 + 64) for n in element) for element in ELEMENTS[:200]]


@functools.cache
def volume(compressed):
    random = np.random.default_rng(0)
    if not compressed:
        return random.random(SHAPE, "f4")
    z, y, x = (np.sin(axis / 30).astype("f4") for axis in np.ogrid[:384, :384, :384])
    return (2000 + 1000 * z * y + 500 * x + 20 * random.standard_normal(SHAPE, "f4")).astype("u2")


def _tensorstore(folder, cache=0, sync=False, **options):
    import tensorstore

    context = {"file_io_sync": sync, "cache_pool": {"total_bytes_limit": cache}}
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": os.path.abspath(f"{folder}/x.zarr")}}
    return tensorstore.open({**spec, "context": context, "recheck_cached_data": "open", **options}).result()


def write_ours(folder, data, compressed, sync=False):
    return pool(folder, sync).create_dataset(
        "x", data=data, chunks=CHUNKS, compression="gzip" if compressed else None
    )


def write_h5py(folder, data, compressed):
    options = {"compression": "gzip", "compression_opts": 4, "shuffle": True} if compressed else {}
    with h5py.File(f"{folder}/x.h5", "w", libver="latest") as file:
        file.create_dataset("data", data=data, chunks=CHUNKS, fill_time="never", **options)


def write_tensorstore(folder, data, compressed, sync=False):
    grid = {"name": "regular", "configuration": {"chunk_shape": CHUNKS}}
    codecs = [{"name": "bytes"}, *[{"name": "gzip", "configuration": {"level": 4}}] * compressed]
    metadata = {"shape": SHAPE, "data_type": data.dtype.name, "chunk_grid": grid, "codecs": codecs}
    array = _tensorstore(folder, sync=sync, metadata=metadata, create=True)
    array.write(data, can_reference_source_data_indefinitely=True).result()
    return array


def _on_all_cores(func, items):
    with ThreadPoolExecutor(cores()) as threads:
        return list(threads.map(func, items))


def writing(name, work, least, compressed, synced=False):
    def contender(write, view, **options):
        plain = Contender(
            lambda: functools.partial(write, OUT, volume(compressed), compressed, **options), view=view
        )
        return with_fsync(plain) if synced and not options else plain

    def raw(folder, data, compressed):
        _on_all_cores(lambda n: np.array_split(data, cores())[n].tofile(folder / str(n)), range(cores()))

    contenders = {
        OURS: contender(write_ours, np.asarray, sync=None if synced else False),
        "h5py": contender(write_h5py, lambda _: dn.open(OUT / "x.h5")[...]),
        "TensorStore": contender(write_tensorstore, lambda array: array.read().result(), sync=synced),
        "raw copy": contender(raw, None)._replace(peer=False),
    }
    return Job(
        name,
        work,
        least,
        dict,
        lambda found: np.testing.assert_array_equal(found, volume(compressed)),
        contenders,
    )


@functools.cache
def prepared(compressed):
    def prepare():
        for write in (write_ours, write_h5py, write_tensorstore):
            write("store", volume(compressed), compressed)

    return prepare


def sampled(results):
    """Like a user's loop, it lets go of each result; one in twenty is kept for the check."""
    return [result for number, result in enumerate(results) if number % 20 == 0]


def reading(name, work, least, indices, compressed=False, with_tensorstore=True):
    """Each run opens the data anew, so that no contender starts with chunks in a cache of its own."""

    def ours(memory=None):
        dataset = dn.Cluster("store", mode="r", memory=memory)["pool"]["x"]
        return sampled(dataset[index] for index in indices)

    def by_h5py(cache):
        with h5py.File("store/x.h5", rdcc_nbytes=cache, rdcc_nslots=10007) as file:
            dataset = file["data"]
            return sampled(dataset[index] for index in indices)

    def by_tensorstore(cache):
        array = _tensorstore("store", cache)
        return sampled(array[index].read().result() for index in indices)

    def all_in_flight():
        """Not the same work: it must know every index beforehand, and holds every result."""
        array = _tensorstore("store")
        return sampled(future.result() for future in [array[index].read() for index in indices])

    def raw():
        data = volume(compressed)
        count = sum(data[index].size for index in indices)
        parts = np.array_split(data.reshape(-1)[:count], cores())
        return lambda: _on_all_cores(np.copy, parts)

    def check(found):
        for index, part in zip(sampled(indices), found, strict=True):
            np.testing.assert_array_equal(part, volume(compressed)[index])

    contenders = {OURS: Contender(lambda: ours)}
    for peer, read in {"h5py": by_h5py, "TensorStore": by_tensorstore}.items():
        if peer == "h5py" or with_tensorstore:
            contenders[peer] = Contender(functools.partial(functools.partial, read, 0))
            contenders[f"{peer}, 1 GiB cache"] = Contender(
                functools.partial(functools.partial, read, 1 << 30)
            )
    if with_tensorstore and len(indices) > 1:
        contenders["TensorStore, all in flight"] = Contender(lambda: all_in_flight, peer=False)
    if with_tensorstore:
        contenders["raw copy"] = Contender(raw, peer=False, view=None)
    return Job(name, work, least, prepared(compressed), check, contenders)


def million_chunks(compression):
    def work():
        pool(OUT).create_dataset("x", (1600,) * 3, chunks=16, compression=compression)
        return pool(OUT)["x"][1599, 800, 3]

    return Contender(lambda: work, peer=False)


JOBS = [
    writing("write", "384³ float32 in 64³ chunks, one process", 1.1, False),
    writing("synced-write", "the same, until it is on the disk", 1, False, synced=True),
    reading("read", "all of it", 1.3, [...]),
    reading("boxes", "500 random 32³ boxes of it", 1.8, BOXES),
    reading("planes", "ds[:, i] for every fourth i", 2.5, PLANES),
    reading("one-element", "5,000 reads of one element", 1, ELEMENTS, with_tensorstore=False),
    reading("one-row", "2,000 reads of one row", 1, ROWS, with_tensorstore=False),
    reading("one-chunk", "200 reads of one chunk", 1, WHOLE_CHUNKS, with_tensorstore=False),
    writing("gzip-write", "384³ uint16, a smooth signal under noise, level 4", 1.5, True),
    reading("gzip-read", "all of it", 1.2, [...], True),
    Job(
        "million-chunks",
        "create, open again and read one element",
        None,
        dict,
        lambda found: np.testing.assert_equal(found, 0),
        {OURS: million_chunks(None), "with gzip": million_chunks("gzip")},
    ),
]
