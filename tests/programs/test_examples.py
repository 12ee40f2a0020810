import runpy

import h5py
import numpy as np
import pytest

import dosna_like as dn
from tests.support import ROOT, TORCHRUN, run

EXAMPLES = ROOT / "scripts/examples"


def test_the_tour(tmp_path):
    assert "by hand and by map differ by 0.0\n" in run([EXAMPLES / "tour.py"], 3, cwd=tmp_path).stdout
    assert np.load(tmp_path / "tour-slice.npy").shape == (48, 128)


def test_select_events(tmp_path):
    run([EXAMPLES / "select_events.py", tmp_path], 2)
    expected = []
    for path in tmp_path.glob("hit*.lh5"):
        with h5py.File(path) as file:
            tables = [file[f"ch{channel}/hit"] for channel in range(1000, 1020, 2)]
            expected += [table["classifier"][:][table["energy"][:] > 25] for table in tables]
    with h5py.File(tmp_path / "selected.lh5") as file:
        np.testing.assert_array_equal(np.sort(file["table/classifier"]), np.sort(np.concatenate(expected)))


def test_training_predicts_the_same_under_mpiexec_and_torchrun_and_across_a_resume(tmp_path):
    pytest.importorskip("torch")
    train, env = EXAMPLES / "train.py", {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    options = ["--workers", "1", "--output", "torch"]
    report = run([*TORCHRUN, "--nproc-per-node=2", train, *options], env=env, cwd=tmp_path).stdout
    in_two_parts = f"""
        import runpy
        for options in (["--steps", "30"], ["--workers", "1"]):
            sys.argv[1:] = [*options, "--output", "mpi"]
            runpy.run_path({str(train)!r}, run_name="__main__")
    """
    assert run(in_two_parts, 2, env, cwd=tmp_path).stdout.count("epoch 1:") == 2
    whole, resumed = (dn.open(tmp_path / name / "train/prediction.h5")[:] for name in ("torch", "mpi"))
    np.testing.assert_array_equal(resumed, whole)
    labels, shares = dn.open(tmp_path / "torch/train/label.h5")[1601:], whole[1601:]
    loss, accuracy = -np.log(shares[range(399), labels]).mean(), (shares.argmax(1) == labels).mean()
    assert f"epoch 2: validation loss {loss:.4f}, accuracy {accuracy:.4f}" in report and accuracy > 0.9


def test_tiled_inference_has_no_seams(tmp_path):
    pytest.importorskip("torch")
    run([EXAMPLES / "tiled_inference.py", "--side", "300", "--output", tmp_path], 2)
    example = runpy.run_path(EXAMPLES / "tiled_inference.py")
    image = np.pad(dn.open(tmp_path / "slide/image.h5")[:], [(7, 7), (7, 7), (0, 0)], "symmetric")
    expected = example["predict"](example["new_network"](), image)
    np.testing.assert_allclose(dn.open(tmp_path / "slide/scores.h5")[:], expected, atol=1e-6)


def test_acquire(tmp_path):
    done = run([EXAMPLES / "acquire.py", "--frames", "20"], cwd=tmp_path)
    assert done.stdout == "in 20 frames, the spot went from x = 28 to 218\n"
