import json

import h5py
import numpy as np
import pytest

from support import ROOT, run

EXAMPLES = ROOT / "scripts/examples"


def test_the_tour(tmp_path):
    assert "by hand and by map differ by 0.0\n" in run([EXAMPLES / "tour.py"], 3, cwd=tmp_path).stdout
    assert np.load(tmp_path / "tour-slice.npy").shape == (48, 128)


def test_tomography_on_generated_data(tmp_path):
    run([EXAMPLES / "tomography.py"], 2, cwd=tmp_path)
    assert (tmp_path / "tomography-output/scan.png").read_bytes().startswith(b"\x89PNG")
    with h5py.File(tmp_path / "tomography-output/sinograms.nxs") as file:
        sinograms = file["entry/data/data"]
        assert sinograms.shape == (96, 180, 128) and sinograms[0].mean() == pytest.approx(1, 0.01)


def test_select_events(tmp_path):
    run([EXAMPLES / "select_events.py", tmp_path], 2)
    expected = []
    for path in tmp_path.glob("hit*.lh5"):
        with h5py.File(path) as file:
            tables = [file[f"ch{channel}/hit"] for channel in range(1000, 1020, 2)]
            expected += [table["classifier"][:][table["energy"][:] > 25] for table in tables]
    with h5py.File(tmp_path / "selected.lh5") as file:
        np.testing.assert_array_equal(np.sort(file["table/classifier"]), np.sort(np.concatenate(expected)))


def test_training_agrees_on_any_number_of_ranks_and_across_a_resume(tmp_path):
    def train(name, ranks, *options):
        run([EXAMPLES / "train.py", "--output", tmp_path / name, *options], ranks)
        return np.array(json.loads((tmp_path / name / "checkpoint.json").read_text())["weights"])

    alone, unfinished = train("1", None), train("resumed", 3, "--steps", "40")
    assert abs(unfinished - alone).max() > 0.01
    for weights in (train("2", 2), train("3", 3), train("resumed", 2)):
        np.testing.assert_allclose(weights, alone, atol=1e-12)


def test_acquire(tmp_path):
    done = run([EXAMPLES / "acquire.py", "--frames", "20"], cwd=tmp_path)
    assert done.stdout == "in 20 frames, the spot went from x = 28 to 218\n"
