"""A short tour of the library. Run it alone, or with: mpiexec -n 4 python tour.py"""

import numpy as np

import dosna_like as dn
from dosna_like import ndimage

with dn.Cluster("tour-store") as cluster, cluster.create_pool("tour") as pool:
    # Creating a dataset is collective: every rank makes the call. This one is tour-store/tour/waves.h5.
    waves = pool.create_dataset("waves", (96, 128, 128), "f4", chunks=32, compression="zstd")
    waves.attrs["unit"] = "counts"

    # By hand: each rank writes slabs of its own, whenever it likes. After a barrier, all see them.
    for region in waves.regions(blocks=(8, -1, -1)):
        z, y, x = np.ogrid[region]
        waves[region] = np.sin(z / 9) + np.cos(y / 7) * np.sin(x / 5)
    dn.mpi_barrier()

    # Any rank may then read any part, such as the plane before each of its slabs.
    steps = waves.clone("steps")
    for slab, *_ in waves.regions(blocks=(8, -1, -1)):
        steps[slab] = np.diff(waves[slab], axis=0, prepend=waves[[max(slab.start - 1, 0)]])
    dn.mpi_barrier()

    # The same in one call: the library deals out the blocks and fetches the halo.
    halo = [(1, 0), 0, 0]
    again = waves.map(lambda block: np.diff(block, axis=0), "again", halo=halo, boundary="nearest")
    difference = again.map(lambda a, b: abs(a - b), "difference", inputs=[steps])
    dn.pprint("by hand and by map differ by", difference.max(), rank=0)

    # Filters give SciPy's result for the whole array, and reductions give NumPy's, on every rank.
    with dn.MpiTimer("smoothing") as timer:
        smooth = ndimage.gaussian_filter(waves, "smooth", sigma=2)
    dn.pprint(smooth, f"took {timer.time:.2f} s on {dn.mpi_size()} ranks", rank=0)
    dn.pprint(f"std {waves.std():.4f} -> {smooth.std():.4f}; median {smooth.percentile(50):.4f}", rank=0)

    # Indexing is NumPy's. A lazy view reads nothing until it is used.
    dn.pprint(smooth[10, [0, 5, -1], ::64], rank=0)
    smooth.lazy[::2, 64].export("tour-slice.npy", overwrite=True)

    cluster.del_pool("tour")
