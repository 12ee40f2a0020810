"""A job of seeded steps that never ends, and what each step leaves. Its arguments are those of `work`."""

import itertools
import json
import sys

import numpy as np

import dosna_like as dn

SHAPE, CHUNKS, ROW = (60, 1500), (7, 40), 700
"""The index of these chunks has several pages on the disk, and a chunk's row has less than one."""
COMPRESSIONS = {"plain": None, "zstd": "zstd"}
EXPORTS = ["a.h5", "a.npy", "a.tif", "a.zarr", "a.ome.zarr", "table.h5", "table.parquet"]
KINDS = {
    "collective": ["store", "store", "resume", "apply", "writer", "delete", "rename"],
    "exports": ["export"],
    "appends": [*["append"] * 8, "flush", "resize", "attrs"],
    "in place": [*["write"] * 8, "flush", "attrs"],
}
DEFERRED = ("write", "append")


def values(number, shape=SHAPE):
    return np.random.default_rng(number).integers(1, 1000, shape, "i4") + 1000 * number


def steps(seed, kind):
    """Each step's number, verb, dataset and argument, with all values after it."""
    random, state = np.random.default_rng(seed), {}
    for name in COMPRESSIONS:
        state |= {name: values(0), f"{name}-rows": values(0, (5, ROW)), f"{name}@": np.array(0)}
    yield 0, "begin", None, None, state
    for number in itertools.count(1):
        verb, name, given = random.choice(KINDS[kind]), str(random.choice(list(COMPRESSIONS))), None
        state, rows = dict(state), state[f"{name}-rows"]
        if verb == "write":
            name = name if random.random() < 0.7 else f"{name}-rows"
            given = tuple(slice(*sorted(random.integers(n + 1, size=2))) for n in state[name].shape)
            state[name] = state[name].copy()
            state[name][given] = number
        elif verb == "append":
            given = values(number, (random.integers(1, 9), ROW))
            state[name := f"{name}-rows"] = np.concatenate([rows, given])
        elif verb == "resize":
            given = int(random.integers(len(rows) + 9))
            state[name := f"{name}-rows"] = np.concatenate([rows, np.zeros((9, ROW), "i4")])[:given]
        elif verb == "attrs":
            state[f"{name}@"] = np.array(number)
        elif verb in ("apply", "writer"):
            state[name] = state[name] + 1
        elif verb in ("store", "resume", "export"):
            state[name := str(random.choice(EXPORTS)) if verb == "export" else f"{name}-new"] = values(number)
        elif (name := f"{name}-new") not in state:
            verb = "flush"
        elif verb == "rename":
            state[f"{name}-renamed"] = state.pop(name)
        else:
            del state[name]
        yield number, str(verb), name, given, state


def generate(pool, name, number):
    layout = dict(chunks=(7, 500), compression=COMPRESSIONS[name.split("-")[0]], overwrite=True, resume=True)
    return pool.generate(name, SHAPE, "i4", values(number).__getitem__, **layout)


def work(folder, log, backend, seed, kind, sync):
    """Rank 0 logs each step that has returned on all ranks."""
    cluster = dn.Cluster(f"{folder}/store", backend=backend, sync=sync)
    pool = cluster.create_pool("p")
    for number, verb, name, given, state in steps(seed, kind):
        own = dn.mpi_rank() == number % dn.mpi_size()
        compression = name and COMPRESSIONS.get(name.split("-")[0])
        if verb == "begin":
            for name, compression in COMPRESSIONS.items():
                pool.create_dataset(name, data=state[name], chunks=CHUNKS, compression=compression)
                layout = dict(chunks=(3, 300), compression=compression, maxshape=(None, ROW))
                pool.create_dataset(f"{name}-rows", data=state[f"{name}-rows"], **layout)
        elif verb == "write" and own:
            pool[name][given] = number
        elif verb == "append" and own:
            pool[name].append(given)
        elif verb == "flush":
            cluster.flush()
        elif verb == "resize":
            pool[name].resize(given)
        elif verb == "attrs":
            pool[name].attrs.update({"step": number, f"text{number % 9}": str(number) * 700})
        elif verb == "apply":
            pool[name].apply(lambda block: block + 1, blocks=(14, -1))
        elif verb == "writer":
            with pool[name].writer() as writer:
                writer.add(np.s_[dn.mpi_rank() :: dn.mpi_size()], 1)
        elif verb == "store":
            pool.create_dataset(
                name, data=state[name], chunks=(7, 500), compression=compression, overwrite=True
            )
        elif verb == "resume":
            generate(pool, name, number)
        elif verb == "export":
            source = (
                dn.Table({"x": state[name]})
                if "table" in name
                else dn.asdataset(state[name], chunks=(20, 500))
            )
            source.export(f"{folder}/out/{name}", overwrite=True)
        elif verb == "rename":
            pool.rename(name, f"{name}-renamed", overwrite=True)
        elif verb == "delete":
            pool.del_dataset(name)
        dn.mpi_barrier()
        if dn.mpi_is_root():
            with open(log, "a") as file:
                file.write(f"{number}\n")


if __name__ == "__main__":
    work(*json.loads(sys.argv[1]))
