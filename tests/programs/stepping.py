"""A simulation that never ends, what each of its steps leaves, and ranks that are forked to run it."""

import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import queue
import signal
import sys
import traceback

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read zstd)
import numpy as np
import zarr

import dosna_like as dn
from dosna_like._comm import Group

FIELD = 12, 400
LAYOUTS = {  # Between them, they take every way into a dataset.
    "rho": dict(shape=(0, *FIELD), chunks=(1, 8, 300), compression="zstd"),
    "plain": dict(shape=(0, *FIELD), chunks=(2, 8, 400)),
    "id": dict(shape=(0,), chunks=7, compression="gzip"),
    "now": dict(shape=(0,), chunks=7),
    "ring": dict(shape=(3, *FIELD), chunks=(1, 8, 400)),
    "packed ring": dict(shape=(3, *FIELD), chunks=(2, 12, 300), compression="zstd"),
    "last": dict(shape=FIELD, chunks=(8, 400)),
}


def field(step):
    return np.random.default_rng(step).integers(1, 1000, FIELD, "i4") + 1000 * step


def ids(step):
    return np.arange(3 + 5 * step % 11, dtype="i4") + 100 * step


def create(place, backend, kind):
    with dn.Cluster(place, backend=backend) as cluster:
        pool = cluster.create_pool("p")
        for name, layout in LAYOUTS.items() if kind == "writer" else ():
            maxshape = None if layout["shape"][0] else (None, *layout["shape"][1:])
            pool.create_dataset(name, dtype="i4", maxshape=maxshape, **layout)


def step_of(pool, kind):
    if kind == "writer":
        return int(pool.attrs.get("step", 0))
    return int(pool["a"][0, 0]) // 1000 if "a" in pool else 0


def take_step(pool, kind, step, rank, size):
    if kind == "store":
        results = {
            "a": field(step),
            "b": (-field(step), {"compression": "zstd"}),
            f"new {step % 5}": ids(step),
        }
        pool.store(results, overwrite=True)
        return
    box, own = np.s_[:, 400 * rank // size : 400 * (rank + 1) // size], np.array_split(ids(step), size)[rank]
    with pool.writer() as w:
        for name in ("rho", "plain"):
            w[name].resize(step)
            w[name][-1, *box] = field(step)[box]
        w["ring"][step % 3, *box] = w["packed ring"][step % 3, *box] = w["last"][box] = field(step)[box]
        w["now"].resize(0)
        for name in ("id", "now"):
            w[name].append(own)
        w.attrs["step"] = w["id"].attrs["step"] = w["ring"].attrs["step"] = step


def state_after(kind, step):
    """Each dataset's values and attributes."""
    steps = range(1, step + 1)
    if kind == "store":
        named = {f"new {each % 5}": ids(each) for each in steps}
        return {name: (x, {}) for name, x in (named | {"a": field(step), "b": -field(step)}).items() if step}
    fields, ring = np.array(list(map(field, steps)), "i4").reshape(-1, *FIELD), np.zeros((3, *FIELD), "i4")
    for each in steps[-3:]:
        ring[each % 3] = field(each)
    attrs, none = {"step": step} if step else {}, np.empty(0, "i4")
    return {
        "rho": (fields, {}),
        "plain": (fields, {}),
        "id": (np.concatenate([none, *map(ids, steps)]), attrs),
        "now": (ids(step) if step else none, {}),
        "ring": (ring, attrs),
        "packed ring": (ring, {}),
        "last": (ring[step % 3], {}),
    }


def checked_step(place, kind, mode):
    """The step at which a new job finds everything. After one that may write, so do h5py and zarr."""
    with dn.Cluster(place, mode=mode, threads=1) as cluster:
        pool = cluster["p"]
        state = state_after(kind, step := step_of(pool, kind))
        assert list(pool) == sorted(state)
        for name, (data, attrs) in state.items():
            found, path = pool[name], f"{place}/p/{name}"
            np.testing.assert_array_equal(found[...], data, f"{name} in step {step}", strict=True)
            assert dict(found.attrs) == attrs, name
            if mode == "a":
                with contextlib.nullcontext() if found.url else h5py.File(f"{path}.h5") as file:
                    plain = (
                        zarr.open_array(found.url, mode="r") if file is None and found.url[0] == "/" else None
                    )
                    plain = file["data"] if file else plain or dn.open(path)
                    np.testing.assert_array_equal(plain[...], data, name, strict=True)
                    assert plain.attrs.get("step") == attrs.get("step")
        assert mode == "r" or pool.verify() == []
    return step


def simulate(place, kind, log, comm=None, steps=None, started=lambda: None):
    """Rank 0 logs each step that has returned, and first the one that it finds."""
    pool = dn.Cluster(place, comm=comm, threads=1)["p"]
    group = pool._session.group
    for count, step in enumerate(itertools.count(step_of(pool, kind))):
        if count:
            take_step(pool, kind, step, group.rank, group.size)
        if group.rank == 0:
            with open(log, "a") as file:
                file.write(f"{step}\n")
        if count == steps:
            return
        if not count:
            started()


class Pipes:
    """The transport of a forked rank. It spares the start of Python and MPI for each kill."""

    mpi = comm = None

    def __init__(self, rank, pipes):
        self.rank, self.size, self._pipes = rank, len(pipes), pipes

    def connect(self):
        return lambda: True

    meet = connect

    def send(self, payload, rank):
        self._pipes[self.rank][rank].put(bytes(payload))
        return lambda: True

    def receive(self, rank):
        while True:
            with contextlib.suppress(queue.Empty):
                return self._pipes[rank][self.rank].get(timeout=1)
            yield

    def post(self, rank, tag, note):
        pass

    def notes(self, tag):
        return ()


def fork_ranks(size, program):
    """The ids of processes that run `program(group)`. On a network file system, they are on other clients."""
    context, pids = multiprocessing.get_context("fork"), []
    pipes = [[context.Queue() for _ in range(size)] for _ in range(size)]
    for rank in range(size):
        if pid := os.fork():
            pids.append(pid)
            continue
        try:
            if shared := os.environ.get("SHARED"):
                work = os.path.dirname(shared)
                libc, client = (
                    ctypes.CDLL(None),
                    f"{work}/client{(1 + rank) % int(os.environ['CLIENTS'])}",
                )
                assert not libc.unshare(0x20000)  # CLONE_NEWNS.
                assert not libc.mount(b"", b"/", None, 1 << 18 | 1 << 14, None)  # MS_PRIVATE and MS_REC.
                assert not libc.mount(client.encode(), shared.encode(), None, 1 << 12, None)  # MS_BIND.
            program(Group(Pipes(rank, pipes)) if size > 1 else "self")
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
    return pids


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    simulate(*json.loads(sys.argv[1]))
