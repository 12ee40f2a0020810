"""Heat spreads through a periodic cube, and particles drift away from it. Each snapshot is one commit.

mpiexec -n 4 python heat.py [--cells N] [--snapshots N] [--output FOLDER]

Kill it at any moment, and start it again on any number of ranks. It goes on from its last snapshot, and ends
with the same bits as an unbroken run.
"""

import argparse

import numpy as np
from mpi4py import MPI

import dosna_like as dn

PARTICLES, STEPS, DIFFUSION, DRIFT = 500, 10, 0.125, 0.05
INSIDE = (slice(1, -1),) * 3


def create(pool, cells):
    """Empty datasets. All of them appear, or none."""
    axes = dn.Geometry(("time", "z", "y", "x"), scale=(STEPS, 1, 1, 1), units=("s", "mm", "mm", "mm"))
    shapes = {"temperature": (cells,) * 3, "position": (3,), "id": ()}
    options = {
        "temperature": dict(chunks=(1, 16, 16, 16), geometry=axes),
        "position": dict(chunks=(1024, 3)),
        "id": dict(chunks=1024, dtype="i8"),
    }
    empty = {x: (np.empty((0, *row)), options[x] | {"maxshape": (None, *row)}) for x, row in shapes.items()}
    pool.store(empty, compression="zstd")


def initial_state(cells, indices):
    """A hot ball, at these indices of each axis; and all particles."""
    z, y, x = np.ix_(*indices)
    is_hot = (z - cells // 3) ** 2 + (y - cells // 2) ** 2 + (x - cells // 2) ** 2 < (cells // 5) ** 2
    return np.where(is_hot, 400.0, 300.0), np.random.default_rng(0).uniform(0, cells, (PARTICLES, 3))


def shifted(u, axis, by):
    """The neighbours of the inner cells."""
    return np.roll(u, -by, axis)[INSIDE]


def exchange_ghosts(grid, u):
    for axis in range(3):
        planes = np.moveaxis(u, axis, 0)
        for direction, edge, ghost in ((1, -2, 0), (-1, 1, -1)):
            source, target = grid.Shift(axis, direction)
            planes[ghost] = grid.sendrecv(planes[edge], target, source=source)


def migrate(grid, edges, positions, ids):
    """Each particle goes to the rank whose box it is in."""
    places = [edges[axis].searchsorted(positions[:, axis], "right") - 1 for axis in range(3)]
    ranks = np.ravel_multi_index(places, grid.dims)
    arrived = grid.alltoall([(positions[ranks == rank], ids[ranks == rank]) for rank in range(grid.size)])
    return map(np.concatenate, zip(*arrived, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=48)
    parser.add_argument("--snapshots", type=int, default=20)
    parser.add_argument("--output", default="heat-output")
    given = parser.parse_args()

    world, cells = MPI.COMM_WORLD, given.cells
    grid = world.Create_cart(MPI.Compute_dims(world.size, 3), periods=[True] * 3)
    edges = [np.arange(count + 1) * cells // count for count in grid.dims]
    box = [slice(*own[place : place + 2].tolist()) for own, place in zip(edges, grid.coords, strict=True)]
    corner = np.array([side.start for side in box])
    with_ghosts = [np.arange(side.start - 1, side.stop + 1) % cells for side in box]

    pool = dn.Cluster(given.output, comm=grid).create_pool("run", exist_ok=True)
    if "temperature" not in pool:
        create(pool, cells)
    if (done := int(pool.attrs.get("snapshots", 0))) == 0:
        (u, positions), ids = initial_state(cells, with_ghosts), np.arange(PARTICLES)
    else:
        u = pool["temperature"][done - 1, *np.ix_(*with_ghosts)]
        positions, ids = pool["position"][-PARTICLES:], pool["id"][-PARTICLES:]
        dn.pprint(f"going on from snapshot {done} on {grid.size} ranks", rank=0)
    share = slice(grid.rank, None, grid.size)
    positions, ids = migrate(grid, edges, positions[share], ids[share])

    for snapshot in range(done, given.snapshots):
        for _ in range(STEPS if snapshot else 0):
            slopes = np.stack([shifted(u, axis, 1) - shifted(u, axis, -1) for axis in range(3)], -1)
            positions = (positions - DRIFT * slopes[*(positions.astype(int) - corner).T] + cells) % cells
            positions, ids = migrate(grid, edges, positions, ids)
            around = sum(shifted(u, axis, by) for axis in range(3) for by in (1, -1))
            u[INSIDE] += DIFFUSION * (around - 6 * u[INSIDE])
            exchange_ghosts(grid, u)
        with pool.writer() as w:
            w["temperature"].resize(snapshot + 1)
            w["temperature"][snapshot, *box] = u[INSIDE]
            w["position"].append(positions)
            w["id"].append(ids)
            w.attrs["snapshots"] = snapshot + 1
            if snapshot == 0:
                w["temperature"].attrs["units"], w["position"].attrs["units"] = "K", "mm"
        dn.pprint(f"snapshot {snapshot + 1} of {given.snapshots}", rank=0)

    dn.pprint(f"the hottest cell ends at {pool['temperature'].lazy[-1].max():.6f} K", rank=0)


if __name__ == "__main__":
    main()
