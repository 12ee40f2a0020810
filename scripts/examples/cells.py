"""Split the touching cells of a raw volume, measure them, and export their labels as OME-Zarr.

mpiexec -n 4 python cells.py [FILE [KEY]]
"""

import argparse
from pathlib import Path

import numpy as np

import dosna_like as dn
from dosna_like import ndimage

SHAPE, SPACING = (80, 200, 200), 20


def cell_centres():
    """Near the points of a grid, of which some stay empty."""
    random = np.random.default_rng(0)
    grid = SPACING * (1 + np.argwhere(random.random(np.array(SHAPE) // SPACING - 1) < 0.85))
    return grid + random.uniform(-2.5, 2.5, grid.shape)


def generated_tissue(pool):
    """Bright, noisy balls that press into their neighbours."""
    centres = cell_centres()
    radii = np.random.default_rng(1).uniform(9, 12, len(centres))

    def slab(region):
        z, y, x = np.ogrid[region]
        inside = np.zeros((z.size, y.size, x.size), bool)
        for centre, radius in zip(centres, radii, strict=True):
            if abs(z - centre[0]).min() < radius:
                inside |= (z - centre[0]) ** 2 + (y - centre[1]) ** 2 + (x - centre[2]) ** 2 < radius**2
        return np.random.default_rng(region[0].start).normal(1000 + 400 * inside, 150, inside.shape).clip(0)

    geometry = dn.Geometry(("z", "y", "x"), (0.5, 0.5, 0.5), units="micrometer")
    return pool.generate("tissue", SHAPE, "u2", slab, chunks=(16, -1, -1), geometry=geometry, overwrite=True)


def draw(path, raw, clumps, cells):
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure((13, 4.6), layout="constrained")
    left, *others = figure.subplots(1, 3)
    left.imshow(raw, cmap="gray")
    left.set(title="the middle slice")
    for frame, labels, title in zip(others, (clumps, cells), ("label", "watershed"), strict=True):
        colours = colormaps["hsv"](labels * 0.618 % 1)
        colours[labels == 0] = 0, 0, 0, 1
        frame.imshow(colours, interpolation="nearest")
        frame.set(title=f"by {title}")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="with a 3-D array (default: generated data)")
    parser.add_argument("key", nargs="?", help="of the array in the file")
    parser.add_argument("--apart", type=int, default=7, help="the least distance of two centres (default: 7)")
    parser.add_argument("--output", type=Path, default="cells-output")
    given = parser.parse_args()

    with dn.Cluster(given.output) as cluster, cluster.create_pool("sample", exist_ok=True) as pool:
        raw = dn.open(given.file, given.key) if given.file else generated_tissue(pool)
        smooth = ndimage.gaussian_filter(raw, 1).persist()
        mask = ndimage.binary_fill_holes(smooth > ndimage.threshold_otsu(smooth))
        clumps, count = ndimage.label(mask)

        depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), 1).persist()
        centres = ndimage.peak_local_max(depth, given.apart, threshold_abs=2, exclude_border=False)
        cells = ndimage.watershed(-depth, "cells", centres, mask=mask, pool=pool, overwrite=True)

        table = ndimage.measure(cells, raw, extra={"median": lambda mask, box: np.median(box[mask])})
        table.export(given.output / "cells.h5", overwrite=True)
        cells.export(given.output / "cells.ome.zarr", method="mode", overwrite=True)
        if dn.mpi_is_root():
            print(f"split {count} clumps into {len(table)} cells")
            draw(given.output / "cells.png", *(each[len(raw) // 2] for each in (raw, clumps, cells)))
            print(f"wrote cells.h5, cells.ome.zarr and cells.png in {given.output}")


if __name__ == "__main__":
    main()
