"""The room of rewritten compressed chunks is used again, and no reader is misled by that."""

import contextlib
import os
from random import Random

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like.formats.hdf5.fixed_array import Entry
from dosna_like.formats.hdf5.reader import StoredChunks
from dosna_like.testing._examples import assert_same
from dosna_like_hdf5._space import Space
from tests.support import finish, script, start

ROWS = np.arange(1, 7).repeat(99).reshape(6, 99)
"""All compress to one size, whatever multiple of ten is added."""


random = Random(0)


def shuffle_places(x, count):
    for _ in range(count):
        row = random.randrange(6)
        x[row] = row + 1 + 10 * random.randrange(20)


@pytest.mark.parametrize("how", ["writes", "new handles", "appends", "whole chunks"])
def test_small_compressed_writes_stay_within_twice_a_fresh_copy(disk, folder, how):
    data = np.random.default_rng(0).random((40000, 10), "f4")
    shape = (0 if how == "appends" else len(data), 10)
    maxshape = (None, 10) if how == "appends" else None
    x = disk.create_dataset("x", shape, compression="zstd", chunks=(5000, 10), maxshape=maxshape)
    for first in range(0, len(data), 256):
        if how == "appends":
            x.append(data[first : first + 256])
        elif how == "whole chunks":
            chunk = slice(first - first % 5000, first - first % 5000 + 5000)
            x[chunk] = data[chunk]
        else:
            (x if how == "writes" else disk["x"])[first : first + 256] = data[first : first + 256]
    assert_same(x[...], data)
    assert disk.verify() == []
    sizes = [(folder / f"store/pool/{each.name}.h5").stat().st_size for each in (x, x.copy("y"))]
    assert sizes[0] < 2 * sizes[1]


def test_no_address_starts_two_chunks(disk, folder):
    """Not even where two clusters take over each other's places."""
    disk.create_dataset("x", data=ROWS, chunks=(1, 99), compression="lz4")
    with dn.Cluster(folder / "store") as other:
        handles, seen = [disk["x"], other["pool"]["x"]], []
        for step in range(300):
            handles[random.randrange(2)][step % 6, : random.choice([9, 99])] = step
            seen.append(handles[0]._slot.get().reader().find(step % 6)[0])
    assert len(set(seen)) == len(seen) and seen != sorted(seen)


def test_a_chunk_that_moves_while_it_is_read(disk, monkeypatch):
    x = disk.create_dataset("x", data=ROWS, chunks=(1, 99), compression="lz4")
    decoded, moves = StoredChunks._decode_into, []

    def late(*given):
        if moves:
            shuffle_places(x, moves.pop())
        return decoded(*given)

    monkeypatch.setattr(StoredChunks, "_decode_into", late)
    for index in [..., 0, 3, np.s_[1:3]] * 5:
        x[...] = ROWS
        moves.append(30)
        assert_same(x[index] % 10, ROWS[index])


def test_h5py_with_an_outdated_index_gets_no_other_chunk(disk, folder):
    x = disk.create_dataset("x", data=ROWS, chunks=(1, 99), compression="gzip")
    with h5py.File(folder / "store/pool/x.h5", rdcc_nbytes=0) as file:
        outdated = file["data"]
        assert_same(outdated[...], ROWS)
        for step in range(100):
            shuffle_places(x, 1)
            with contextlib.suppress(OSError):
                assert_same(outdated[step % 6] % 10, ROWS[step % 6])


def test_a_forked_child_leaves_the_room_to_its_parent(disk):
    x = disk.create_dataset("x", data=ROWS, chunks=(1, 99), compression="lz4")
    shuffle_places(x, 20)
    if not (child := os.fork()):
        try:
            x[0] = 91
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    x[1:] = ROWS[1:]
    assert x[:, 0].tolist() == [91, 2, 3, 4, 5, 6]


def test_another_job_reads_while_chunks_take_each_others_room(disk, folder):
    x = disk.create_dataset("x", data=ROWS, chunks=(1, 99), compression="lz4")
    reader = start(
        script(f"""
            from dosna_like.formats.hdf5.reader import StoredChunks
            pool, decoded = dn.Cluster("store", mode="r")["pool"], StoredChunks._decode_into
            StoredChunks._decode_into = lambda *given: time.sleep(0.001) or decoded(*given)
            print(flush=True)
            for _ in range({settings.default.max_examples}):
                assert (pool["x"][...] % 10 == np.arange(1, 7)[:, None]).all() and not pool.verify()
        """),
        cwd=folder,
        client=1,
    )
    reader.stdout.readline()
    while reader.poll() is None:
        shuffle_places(x, 1)
    assert finish(reader).stderr == ""


def assert_little_is_dead(x, folder):
    copy = x.copy("copy", maxshape=x.maxshape)
    size, live = ((folder / f"store/pool/{each.name}.h5").stat().st_size for each in (x, copy))
    assert size < 3 * live + 8192 and x._pool.verify() == []


@pytest.mark.parametrize(
    ("how", "chunks"),
    [("in turn", (1000, 25)), ("reopening", (1000, 25)), ("in turn", (300, 25)), ("in turn", (1000, 9))],
)
def test_appenders_take_over_each_others_room(folder, how, chunks):
    def opened():
        return dn.Cluster(folder / "store", sync=False).create_pool("pool", exist_ok=True)

    data = np.random.default_rng(0).random((1000 if how == "in turn" and chunks[1] == 25 else 300, 25), "f4")
    x = opened().create_dataset("x", (0, 25), maxshape=(None, 25), chunks=chunks, compression="gzip")
    handles = [x, opened()["x"]]
    for number, row in enumerate(data):
        (handles[number % 2] if how == "in turn" else opened()["x"]).append(row)
        if number % 50 == 0:
            x.attrs["rows"] = number
    assert_little_is_dead(x, folder)
    assert_same(x[...], data)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("refilled", [False, True])
def test_shrinking_leaves_its_room_to_later_rows(disk, folder, compression, refilled):
    data = np.random.default_rng(0).random((2000, 25), "f4")
    x = disk.create_dataset("x", data=data, maxshape=(None, 25), chunks=(23, 25), compression=compression)
    for step in range(50):
        x.resize(300 if refilled else 1999 - step)
        if refilled:
            x.append(data[300:])
    assert_same(x[...], data[: len(x)])
    assert_little_is_dead(x, folder)


@pytest.mark.collective
def test_ranks_that_take_turns_in_one_chunk(disk, folder):
    data = np.random.default_rng(0).random((120, 250), "f4")
    x = disk.create_dataset("x", data.shape, chunks=-1, compression="gzip")
    for row in range(len(data)):
        if row % dn.mpi_size() == dn.mpi_rank():
            x[row] = data[row]
        dn.mpi_barrier()
    assert_same(x[...], data)
    assert_little_is_dead(x, folder)


def test_the_places_of_a_later_state_are_not_used_in_a_restored_file(disk, folder):
    x, path = (
        disk.create_dataset("x", data=ROWS, chunks=(1, 99), compression="lz4"),
        folder / "store/pool/x.h5",
    )
    backup = path.read_bytes()
    shuffle_places(x, 30)
    path.write_bytes(backup)
    disk["x"][5] = 16
    assert_same(disk["x"][...] % 10, ROWS)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 300), st.booleans()), min_size=50, max_size=300))
def test_places_never_overlap_and_no_address_comes_twice(writes):
    space, end, live, starts = Space(), 1000, {}, set()
    for number, size, complete in writes:
        old = live.get(number)
        if size > 20:
            address, end = space.take(size, old, complete, end, True)
            assert address not in starts and 1000 <= address <= end - size
            assert all(address + size <= at or at + length <= address for at, length, _ in live.values())
            starts.add(address)
            live[number] = Entry(address, size)
        else:
            live.pop(number, None)
        space.free([old] if old else [])
        space = Space(space.kept())
