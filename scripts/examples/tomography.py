"""From a scan to its slices in one expression: correction, Paganin's filter, ring removal, back-projection.

mpiexec -n 4 python tomography.py [SCAN.nxs]
"""

import argparse
from pathlib import Path

import numpy as np

import dosna_like as dn
from dosna_like import ndimage

PROJECTION, FLAT, DARK = 0, 1, 2  # The values of NeXus's image_key.


def generated_scan(pool):
    """Noisy frames of three spheres that turn in an uneven beam, and the key and the angle of each frame.

    Some columns of the detector change their gain after the flats, which makes rings.
    """
    keys = np.repeat([DARK, FLAT, PROJECTION], [10, 10, 181])
    degrees = np.arange(len(keys)) - 20.0
    y, x = np.ogrid[-0.75:0.75:96j, -1.05:0.95:128j]  # The axis of rotation is not in the middle.
    gain = 1 - 0.08 * np.isin(range(128), [30, 52, 95])

    def frame(region):
        number, thickness = region[0].start, 0
        for distance, phase, height, radius in [(0.1, 0, 0, 0.6), (0.4, 2, 0.1, 0.25), (0.7, 4, -0.05, 0.12)]:
            centre = distance * np.cos(np.radians(degrees[number]) + phase)
            thickness = thickness + np.sqrt(np.maximum(0, radius**2 - (x - centre) ** 2 - (y - height) ** 2))
        beam = 3000 * np.exp(-(x**2 + y**2) / 3) * (1 + 0.1 * np.sin(40 * x))
        light = {PROJECTION: gain * beam * np.exp(-2 * thickness), FLAT: beam, DARK: 0 * beam}[keys[number]]
        return np.random.default_rng(number).poisson(100 + light)[None]

    shape = len(keys), 96, 128
    return pool.generate("frames", shape, "u2", frame, chunks=(1, -1, -1), overwrite=True), keys, degrees


def axis_of_rotation(first, opposite):
    """The column about which two projections that are 180° apart mirror each other."""
    width = first.shape[1]

    def mismatch(twice):
        columns = slice(max(0, twice - width + 1), min(width, twice + 1))
        return np.mean((first[:, columns] - opposite[:, columns][:, ::-1]) ** 2)

    return min(range(width // 2, 3 * width // 2), key=mismatch) / 2


def paganin(frames, length):
    """Phase retrieval. `length` is the root of the distance times δ/μ, in pixels."""
    margin = int(4 * length) + 1
    wide = np.pad(frames, ((0, 0), (margin, margin), (margin, margin)), "edge")
    height, width = wide.shape[1:]
    squares = np.fft.fftfreq(height)[:, None] ** 2 + np.fft.rfftfreq(width) ** 2
    damping = (1 + (2 * np.pi * length) ** 2 * squares).astype("f4")
    return np.fft.irfft2(np.fft.rfft2(wide) / damping, (height, width)).lazy[
        :, margin:-margin, margin:-margin
    ]


def without_rings(sinograms, size):
    """Once each column is sorted, a stripe stands out from its neighbours, and a median removes it."""
    order = np.argsort(sinograms, axis=1)
    smooth = ndimage.median_filter(np.take_along_axis(sinograms, order, 1), (1, 1, size))
    return np.take_along_axis(smooth, np.argsort(order, axis=1), 1)


def reconstructed(sinograms, degrees, centre):
    """Filtered back-projection, in attenuation per pixel."""
    rows, _, width = sinograms.shape
    steps = np.fft.fftfreq(2 * width, 1 / (2 * width))
    ramp = np.fft.rfft(np.where(steps == 0, 0.25, -(steps % 2) / (np.pi * np.maximum(abs(steps), 1)) ** 2))
    wide = np.pad(sinograms, ((0, 0), (0, 0), (width // 2, width - width // 2)), "edge")
    filtered = np.fft.irfft(np.fft.rfft(wide) * ramp.real.astype("f4"))
    y, x = np.ogrid[:width, :width]
    y, x = y - (width - 1) / 2, x - (width - 1) / 2

    def back_project(block):
        slices = np.zeros((len(block), width, width), "f4")
        for number, angle in enumerate(np.radians(degrees)):
            places = np.clip(width // 2 + centre + x * np.cos(angle) - y * np.sin(angle), 0, 2 * width - 2)
            left, share = places.astype(int), (places % 1).astype("f4")
            slices += (1 - share) * block[:, number, left] + share * block[:, number, left + 1]
        return slices * np.float32(np.pi / len(degrees))

    return filtered.map(back_project, axes=(1, 2), shape=(rows, width, width), dtype="f4")


def draw(path, pictures):
    from matplotlib.figure import Figure

    figure = Figure((13, 4), layout="constrained")
    for frame, (title, picture) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        figure.colorbar(frame.imshow(picture, cmap="gray"))
        frame.set_title(title)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scan", nargs="?", help="a NeXus file (default: generated data)")
    parser.add_argument("--frames", default="entry/imaging/data")
    parser.add_argument("--keys", default="entry/instrument/imaging/image_key")
    parser.add_argument("--angles", default="entry/imaging/gts_theta_value", help="in degrees, over 180")
    parser.add_argument("--centre", type=float, help="the column of the axis of rotation (default: found)")
    parser.add_argument("--paganin", type=float, default=0.5, help="the filter's length, in pixels")
    parser.add_argument("--rings", type=int, default=11, help="the width of the median that removes rings")
    parser.add_argument("--output", type=Path, default="tomography-output")
    given = parser.parse_args()

    with dn.Cluster(given.output) as cluster, cluster.create_pool("scan", exist_ok=True) as pool:
        if given.scan:
            frames = dn.open(given.scan, given.frames)
            keys, degrees = (dn.open(given.scan, key)[:] for key in (given.keys, given.angles))
        else:
            frames, keys, degrees = generated_scan(pool)
        dark, flat = (frames.lazy[keys == kind].mean(axis=0).astype("f4") for kind in (DARK, FLAT))
        projections, degrees = frames.lazy[keys == PROJECTION], degrees[keys == PROJECTION]

        # One expression, which reads nothing until it is stored, reduced or indexed.
        corrected = (projections - dark) / (flat - dark)
        absorption = -np.log(paganin(corrected, given.paganin).clip(1e-6))
        centre = given.centre or axis_of_rotation(*absorption[[0, -1]])
        sinograms = without_rings(absorption.transpose(1, 0, 2), given.rings)
        volume = reconstructed(sinograms, degrees, centre)

        dn.pprint(f"the axis of rotation is at column {centre}\n{volume.explain(pool=pool)}", rank=0)
        slices = volume.copy("slices", pool=pool, overwrite=True)
        slices.export(given.output / "slices.nxs", overwrite=True)

        if dn.mpi_is_root():
            row = len(slices) // 2
            pictures = {"raw projection": projections[0], "absorption": absorption[0], "slice": slices[row]}
            draw(given.output / "scan.png", pictures)
            print(f"wrote slices.nxs and scan.png in {given.output}")


if __name__ == "__main__":
    main()
