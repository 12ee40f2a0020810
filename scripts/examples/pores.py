"""Find the pores of a volume, drop the smallest, measure the others, and draw them.

mpiexec -n 4 python pores.py [FILE [KEY]]
"""

import argparse
from pathlib import Path

import numpy as np

import dosna_like as dn
from dosna_like import ndimage


def generated_rock(pool):
    """A bright, noisy solid with dark, round pores of many sizes."""
    shape, random = (96, 160, 160), np.random.default_rng(0)
    pores = list(zip(random.random((400, 3)) * shape, random.lognormal(1.3, 0.4, 400), strict=True))

    def slab(region):
        z, y, x = np.ogrid[region]
        solid = np.ones((z.size, y.size, x.size), bool)
        for centre, radius in pores:
            if abs(z - centre[0]).min() < radius:
                solid &= (z - centre[0]) ** 2 + (y - centre[1]) ** 2 + (x - centre[2]) ** 2 > radius**2
        return np.random.default_rng(region[0].start).normal(1000 + 400 * solid, 180, solid.shape).clip(0)

    return pool.generate("rock", shape, "u2", slab, chunks=(16, -1, -1), overwrite=True)


def draw(path, raw, pores, sizes, smallest):
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure((13, 4.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    colours = colormaps["hsv"](pores * 0.618 % 1)
    colours[pores == 0] = 0, 0, 0, 1
    aspect = "equal" if max(raw.shape) < 4 * min(raw.shape) else "auto"
    left.imshow(raw, cmap="gray", aspect=aspect)
    middle.imshow(colours, aspect=aspect, interpolation="nearest")
    bins = smallest * 2.0 ** np.arange(
        -np.ceil(np.log2(smallest)), np.log2(sizes.max(initial=1) / smallest) + 2
    )
    right.hist([sizes[sizes < smallest], sizes[sizes >= smallest]], bins, stacked=True, color=["0.7", "C0"])
    right.legend(["dropped", "kept"])
    left.set(title="the middle slice")
    middle.set(title="its pores, by label")
    right.set(title="sizes of all pores", xscale="log", xlabel="cells", ylabel="pores")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="with a 3-D array (default: generated data)")
    parser.add_argument("key", nargs="?", help="of the array in the file")
    parser.add_argument("--darkest", type=float, default=7, help="the percentage that is pores (default: 7)")
    parser.add_argument("--smallest", type=int, default=30, help="the least size to keep (default: 30 cells)")
    parser.add_argument("--output", type=Path, default="pores-output")
    given = parser.parse_args()

    with dn.Cluster(given.output) as cluster, cluster.create_pool("sample", exist_ok=True) as pool:
        raw = dn.open(given.file, given.key) if given.file else generated_rock(pool)
        smooth = ndimage.gaussian_filter(raw, "smooth", sigma=1, pool=pool, overwrite=True)
        threshold = smooth.percentile(given.darkest)
        labels, count = ndimage.label(smooth < threshold, "labels", overwrite=True)

        sizes = ndimage.measure(labels)["size"]
        kept = sizes >= given.smallest
        numbers = np.concatenate([[0], np.cumsum(kept) * kept]).astype(labels.dtype)
        pores = np.take(dn.asdataset(numbers), labels).copy("pores", pool=pool, overwrite=True)

        table = ndimage.measure(pores, raw)
        table.export(given.output / "pores.lh5", overwrite=True)
        if dn.mpi_is_root():
            print(f"{count} pores lie below {threshold:.6g}")
            print(f"kept {len(table)}, which fill {table['size'].sum() / raw.size:.2%} of the volume")
            middle = (slice(None),) * int(np.argmin(raw.shape)) + (min(raw.shape) // 2,)
            draw(given.output / "pores.png", raw[middle], pores[middle], sizes, given.smallest)
            print(f"wrote pores.lh5 and pores.png in {given.output}")


if __name__ == "__main__":
    main()
