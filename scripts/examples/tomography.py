"""Correct a scan with its darks and flats, filter it, reslice it to sinograms, and export those.

mpiexec -n 4 python tomography.py [SCAN.nxs]
"""

import argparse
from pathlib import Path

import numpy as np

import dosna_like as dn
from dosna_like import ndimage

PROJECTION, FLAT, DARK = 0, 1, 2  # The values of NeXus's image_key.


def generated_scan(pool):
    """Noisy frames of three spheres that turn in an uneven beam, and the key of each frame."""
    keys = np.repeat([DARK, FLAT, PROJECTION], [10, 10, 180])
    y, x = np.ogrid[-1:1:96j, -1:1:128j]

    def frame(region):
        number, thickness = region[0].start, 0
        for distance, phase, height, radius in [(0.1, 0, 0, 0.6), (0.5, 2, 0.1, 0.25), (0.7, 4, -0.05, 0.12)]:
            centre = distance * np.cos(np.radians(2 * number) + phase)
            thickness = thickness + np.sqrt(np.maximum(0, radius**2 - (x - centre) ** 2 - (y - height) ** 2))
        beam = 3000 * np.exp(-(x**2 + y**2) / 3) * (1 + 0.1 * np.sin(40 * x))
        light = {PROJECTION: beam * np.exp(-2 * thickness), FLAT: beam, DARK: 0 * beam}[keys[number]]
        return np.random.default_rng(number).poisson(100 + light)[None]

    return pool.generate(
        "frames", (len(keys), 96, 128), "u2", frame, chunks=(1, -1, -1), overwrite=True
    ), keys


def draw(path, pictures):
    from matplotlib.figure import Figure

    figure = Figure((13, 4), layout="constrained")
    for frame, (title, picture) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        figure.colorbar(frame.imshow(picture, cmap="gray", aspect="auto"))
        frame.set_title(title)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scan", nargs="?", help="a NeXus file (default: generated data)")
    parser.add_argument("--frames", default="entry/imaging/data")
    parser.add_argument("--keys", default="entry/instrument/imaging/image_key")
    parser.add_argument("--output", type=Path, default="tomography-output")
    given = parser.parse_args()

    with dn.Cluster(given.output) as cluster, cluster.create_pool("scan", exist_ok=True) as pool:
        if given.scan:
            frames, keys = dn.open(given.scan, given.frames), dn.open(given.scan, given.keys)[:]
        else:
            frames, keys = generated_scan(pool)
        dark, flat = (frames.lazy[keys == kind].mean(axis=0) for kind in (DARK, FLAT))

        # One expression, which reads nothing until it is stored, reduced or indexed.
        projections = frames.lazy[keys == PROJECTION]
        corrected = ((projections - dark) / (flat - dark)).astype("f4")
        filtered = ndimage.median_filter(corrected, size=(1, 3, 3))
        sinograms = filtered.transpose(1, 0, 2).copy(
            "sinograms", pool=pool, chunks=(1, -1, -1), overwrite=True
        )

        mean, low, high = corrected.mean(), corrected.min(), corrected.max()
        dn.pprint(
            f"corrected: shape {corrected.shape}, mean {mean:.7f}, min {low:.7f}, max {high:.7f}", rank=0
        )
        dn.pprint("sinograms: 1st, 50th and 99th percentile", sinograms.percentile([1, 50, 99]), rank=0)
        sinograms.export(given.output / "sinograms.nxs", overwrite=True)

        if dn.mpi_is_root():
            pictures = {"raw projection": projections[0], "corrected and filtered": filtered[0]}
            draw(given.output / "scan.png", pictures | {"sinogram": sinograms[len(sinograms) // 2]})
            print(f"wrote sinograms.nxs and scan.png in {given.output}")


if __name__ == "__main__":
    main()
