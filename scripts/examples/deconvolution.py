"""Richardson-Lucy deconvolution of a volume, with `persist` between its steps.

mpiexec -n 4 python deconvolution.py [VOLUME PSF]
"""

import argparse
from pathlib import Path

import numpy as np

import dosna_like as dn
from dosna_like import ndimage


def generated_volume(pool):
    """Beads and a hollow cell, as a microscope sees them, and its point-spread function."""
    z, y, x = np.ogrid[-10:11, -10:11, -10:11]
    psf = np.exp(-(z**2 / 32 + (y**2 + x**2) / 8))
    z, y, x = np.ogrid[-24:24, -48:48, -48:48]
    truth = 200.0 * (abs(np.sqrt(4 * z**2 + y**2 + (x + 12) ** 2) - 24) < 1)
    truth[24, 20:80:8, 76] = truth[20, 48, 20:50:10] = 20_000
    blurred = ndimage.convolve(dn.asdataset(truth + 5, chunks=48), psf / psf.sum())

    def photons(block, region):
        return np.random.default_rng([part.start for part in region]).poisson(block)

    return blurred.map(photons, "image", with_region=True, dtype="u2", pool=pool, overwrite=True), psf


def deconvolved(image, psf, steps):
    """Each step is computed once and kept, in memory if it fits. The one before it is then freed."""
    psf = (psf / psf.sum()).astype("f4")
    estimate = np.full_like(image, image.mean(), "f4")
    seen = ndimage.fftconvolve(np.ones_like(estimate), np.flip(psf), "same").persist()  # Less at the edges.
    for _ in range(steps):
        ratio = image / ndimage.fftconvolve(estimate, psf, "same").clip(1e-6)
        estimate = (estimate * ndimage.fftconvolve(ratio, np.flip(psf), "same") / seen).persist()
    return estimate


def draw(path, volumes):
    from matplotlib.figure import Figure

    figure = Figure((9, 7), layout="constrained")
    frames = figure.subplots(2, 2, height_ratios=(2, 1))
    for (above, below), (title, volume) in zip(frames.T, volumes.items(), strict=True):
        planes = volume[len(volume) // 2], volume[:, volume.shape[1] // 2]
        for frame, plane, view in zip((above, below), planes, ("from above", "from the side"), strict=True):
            frame.imshow(plane, cmap="magma", vmin=0, vmax=np.percentile(planes[0], 99.5))
            frame.set_title(f"{title}, {view}")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", metavar="VOLUME PSF", help="(default: generated data)")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", type=Path, default="deconvolution-output")
    given = parser.parse_args()
    if len(given.files) not in (0, 2):
        parser.error("name both a volume and its point-spread function, or neither")

    with dn.Cluster(given.output) as cluster, cluster.create_pool("cells", exist_ok=True) as pool:
        image, psf = map(dn.open, given.files) if given.files else generated_volume(pool)
        sharp = deconvolved(image, psf[...], given.steps).copy("sharp", pool=pool, overwrite=True)
        if dn.mpi_is_root():
            draw(given.output / "planes.png", {"measured": image, "deconvolved": sharp})
            print(f"wrote cells/sharp.h5 and planes.png in {given.output}")


if __name__ == "__main__":
    main()
