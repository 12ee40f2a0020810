"""Each collective operation on ten times the data, in ranks whose heap the system caps."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys

import numpy as np

import dosna_like as dn
from benchmarks.computing import copy_of_the_bytes
from benchmarks.harness import OUT, HeapWatch, pool
from dosna_like import ndimage

CAP = 768 << 20
"""On a rank's private memory, with its libraries and its threads' stacks. The large volume has 1.1 GiB."""
LENGTHS = {"small": 384, "large": 3840}


def _texture(region):
    """Smooth blobs under a little noise, so that there are objects to find."""
    z, y, x = (
        np.sin(axis / step).astype("f4") for axis, step in zip(np.ogrid[region], (7, 9, 11), strict=True)
    )
    noise = np.random.default_rng([part.start for part in region]).integers(
        0, 20, (z.size, y.size, x.size), "u2"
    )
    return 1000 + 900 * z * y * x + noise


def _through_a_writer(x, labels, out):
    with x.clone("y", pool=out).writer() as writer:
        for region in x.regions()[::-1]:
            writer.add(region, x[region])


def _tilted(x, labels, out):
    ndimage.affine_transform(x, "y", [[1, 0, 0], [0, 0.98, -0.17], [0, 0.17, 0.98]], order=1, pool=out)


OPERATIONS = {
    "raw copy": lambda x, labels, out: copy_of_the_bytes().begin()(),
    "map": lambda x, labels, out: x.map(np.invert, "y", pool=out),
    "gaussian": lambda x, labels, out: ndimage.gaussian_filter(x, "y", 1.5, pool=out),
    "expression": lambda x, labels, out: (-np.log(x / np.float32(2000))).copy("y", pool=out),
    "pipeline": lambda x, labels, out: (ndimage.gaussian_filter(np.log(x), sigma=1.5) > 7).copy(
        "y", pool=out
    ),
    "reslice": lambda x, labels, out: x.copy("y", chunks=(-1, 1, -1), pool=out),
    "std(axis=0)": lambda x, labels, out: x.std(axis=0),
    "median": lambda x, labels, out: ndimage.median_filter(x, "y", 3, pool=out),
    "maximum": lambda x, labels, out: ndimage.maximum_filter(x, "y", 7, pool=out),
    "label": lambda x, labels, out: ndimage.label(x > 1200, "y", pool=out),
    "measure": lambda x, labels, out: ndimage.measure(labels, x),
    "distance": lambda x, labels, out: ndimage.distance_transform_edt(x < 1200, "y", pool=out),
    "affine": _tilted,
    "pyramid": lambda x, labels, out: x.export(OUT / "y.ome.zarr", levels=4, sync=False),
    "writer": _through_a_writer,
    "zarr": lambda x, labels, out: x.copy("y", compression="zstd", pool=pool(OUT / "z", backend="zarr")),
}


def ten_times():
    print(f"scaling: 384³ uint16 and 3840x384x384 on 2 ranks, each capped at {CAP >> 20} MiB; best of three")
    print(
        "| Operation | Seconds | On ten times the data | Times as long | Heap (MiB) |\n|---|---|---|---|---|"
    )
    for folder, length in LENGTHS.items():
        x = pool(f"{folder}/store").generate("x", (length, 384, 384), "u2", _texture, chunks=64)
        ndimage.label(x > 1200, "labels")
    for name in OPERATIONS:
        command = ["mpiexec", "-n", "2", sys.executable, "-m", "benchmarks.scaling", name]
        subprocess.run(command, check=True, env=os.environ | {"MPIEXEC_TIMEOUT": "600"})


def _timed(operation, folder):
    with contextlib.chdir(folder):
        inputs, out = pool(), pool(OUT)
        with dn.MpiTimer() as timer:
            operation(inputs["x"], inputs["labels"], out)
        if dn.mpi_is_root():
            shutil.rmtree(OUT)
        dn.mpi_barrier()
    return timer.time


def _report(name):
    """Watching the heap costs time, so it has a run of its own. The sizes take turns, since speeds drift."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    watch = HeapWatch()
    _timed(OPERATIONS[name], "large")
    heap = max(dn.mpi_comm().allgather(watch.stop()))
    small, large = np.min([[_timed(OPERATIONS[name], size) for size in LENGTHS] for _ in range(3)], axis=0)
    dn.pprint(f"| {name} | {small:.3f} | {large:.2f} | {large / small:.1f} | {heap >> 20} |", rank=0)


if __name__ == "__main__":
    _report(sys.argv[1])
