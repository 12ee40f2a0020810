"""The manual's own batch script, as it is printed, on two nodes with a client each."""

import os
import subprocess
import sys
import time

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read zstd)
import numpy as np
import pytest
import scipy.ndimage

from dosna_like.io import coherence
from tests.programs.test_docs import blocks

pytestmark = pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="there is no Slurm")


@pytest.fixture(params=["generated", "public"])
def scan(request, tmp_path):
    if request.param == "public":
        return request.getfixturevalue("samples") / "k11-18014.nxs", "entry/imaging/data"
    with h5py.File(tmp_path / "scan.nxs", "w") as file:
        noise = np.random.default_rng(0).integers(4096, size=(192, 384, 384), dtype="u2")
        file.create_dataset("entry/data", data=noise, chunks=(16, 128, 128))
    coherence.flush_path(str(tmp_path / "scan.nxs"))
    return tmp_path / "scan.nxs", "entry/data"


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_script_survives_scancel_and_a_second_and_third_submission(tmp_path, scan):
    (tmp_path / "venv").symlink_to(sys.prefix)
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "smooth.sh").write_text(blocks("clusters.md", "sh")[0])
    env = {**os.environ, "HOME": str(tmp_path), "SCRATCH": str(scratch)}

    def slurm(*command):
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        return done.returncode, done.stdout.strip()

    def submit():
        job = slurm("sbatch", "--parsable", "smooth.sh", "::".join(map(str, scan)))[1]
        return job, lambda: not slurm("squeue", "--noheader", "--jobs", job)[1]

    def output():
        job, ended = submit()
        until(ended)
        coherence.renew_names(str(tmp_path))
        text = (tmp_path / f"slurm-{job}.out").read_text()
        assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)[1], text
        return text

    def journals():
        return [path.stat().st_size for path in scratch.glob(".resume-*/journal-*")]

    job, ended = submit()
    generated = scan[1] == "entry/data"  # The public scan is done too soon to be stopped after some blocks.
    until(lambda: any(journals()) if generated else list(scratch.glob(".resume-*")))
    slurm("scancel", job)
    until(ended)
    finished = coherence.exists(str(scratch / "smooth.h5"))
    assert not (generated and finished) and "CANCELLED" in slurm("scontrol", "show", "job", job)[1]

    text = output()
    assert text.count(" ok ") >= 8 and "between 2 hosts" in text and (finished or "wrote" in text), text
    assert "is done already" in output()
    coherence.renew_names(str(scratch))
    with h5py.File(scan[0]) as source, h5py.File(scratch / "smooth.h5") as result:
        expected = scipy.ndimage.gaussian_filter(source[scan[1]][...], 1.5, output="f4")
        np.testing.assert_allclose(result["data"][...], expected, rtol=2e-6)
        assert result["data"].id.get_create_plist().get_filter(1)[0] == 32015
