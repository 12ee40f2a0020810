import runpy

import h5py
import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from tests.support import ROOT, run

EXAMPLES = ROOT / "scripts/examples"


def test_tomography_finds_the_spheres_that_were_scanned(tmp_path):
    assert "at column 66.5" in run([EXAMPLES / "tomography.py"], 2, cwd=tmp_path).stdout
    assert (tmp_path / "tomography-output/scan.png").read_bytes().startswith(b"\x89PNG")
    with h5py.File(tmp_path / "tomography-output/slices.nxs") as file:
        middle = file["entry/data/data"][48] * 127 / 2  # A sphere attenuates by 1 per unit of length.
    assert [middle[45:65, 60:90].mean(), middle[80:90, 47:57].mean()] == pytest.approx([1, 2], 0.05)
    assert abs(middle[105:120, 50:80]).mean() < 0.05


def test_tomography_of_a_large_scan_takes_one_shuffle(disk):
    example = runpy.run_path(EXAMPLES / "tomography.py")
    frames = disk.create_dataset("x", (1801, 2160, 2560), "u2", chunks=(1, -1, -1), compression="zstd")
    absorption = -np.log(example["paganin"](frames / np.float32(3), 2))
    sinograms = example["without_rings"](absorption.transpose(1, 0, 2), 11)
    plan = example["reconstructed"](sinograms, np.arange(1801) / 10, 1280).explain(ranks=4, memory="2GiB")
    assert len(plan.passes) == 2 and not plan.bytes_exchanged, plan
    assert plan.bytes_scratch < 1.02 * absorption.nbytes, plan


def test_tomography_of_a_real_scan_equals_the_same_steps_in_numpy(samples, tmp_path):
    run([EXAMPLES / "tomography.py", samples / "k11-18014.nxs"], 3, cwd=tmp_path)
    with h5py.File(samples / "k11-18014.nxs") as file:
        frames, keys = file["entry/imaging/data"][:, :, :], file["entry/instrument/imaging/image_key"][:]
    flat, dark = (frames[keys == kind].mean(axis=0) for kind in (1, 2))
    wide = np.pad((frames[keys == 0] - dark) / (flat - dark), ((0, 0), (3, 3), (3, 3)), "edge")
    squares = np.fft.fftfreq(28)[:, None] ** 2 + np.fft.fftfreq(32) ** 2
    sinogram = -np.log(np.fft.ifft2(np.fft.fft2(wide) / (1 + np.pi**2 * squares)).real[:, 3 + 11, 3:-3])
    order = np.argsort(sinogram, 0)
    np.put_along_axis(sinogram, order, scipy.ndimage.median_filter(np.sort(sinogram, 0), (1, 11)), 0)
    with h5py.File(samples / "k11-18014.nxs") as file:
        degrees = file["entry/imaging/gts_theta_value"][:][keys == 0]
    expected = runpy.run_path(EXAMPLES / "tomography.py")["reconstructed"](
        dn.asdataset(sinogram[None]), degrees, 12.5
    )
    np.testing.assert_allclose(dn.open(tmp_path / "tomography-output/slices.nxs")[11], expected[0], 0, 1e-5)


def test_deconvolution_sharpens_and_keeps_the_light(tmp_path):
    run([EXAMPLES / "deconvolution.py", "--steps", "5", "--output", tmp_path], 2)
    image, sharp = (dn.open(tmp_path / f"cells/{name}.h5")[5:-5] for name in ("image", "sharp"))
    assert sharp.max() > 1.3 * image.max() and sharp.sum() == pytest.approx(image.sum(), 0.03)
