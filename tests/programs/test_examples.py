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
    pytest.importorskip("pyarrow")
    run([EXAMPLES / "select_events.py", tmp_path], 2)
    ak, events = pytest.importorskip("awkward"), []
    for number in range(2):
        with (
            h5py.File(tmp_path / f"tcm{number}.lh5") as tcm,
            h5py.File(tmp_path / f"hit{number}.lh5") as hits,
        ):
            keys, rows = (tcm[f"tcm/{name}/flattened_data"][:] for name in ("table_key", "row_in_table"))
            energies = np.full(len(keys), np.nan, "f4")
            for channel in range(1000, 1040):
                energies[keys == channel] = hits[f"ch{channel}/hit/energy"][:][rows[keys == channel]]
            counts = np.diff(tcm["tcm/table_key/cumulative_length"], prepend=0)
            events.append(ak.unflatten(energies, counts)[ak.unflatten(keys, counts) != 999])
    energies = ak.values_astype(ak.concatenate(events), float)
    energies = energies[(ak.sum(energies > 5, axis=1) == 2) & (ak.sum(energies, axis=1) > 60)]
    skim = dn.Table.open(tmp_path / "skim.lh5", "table")
    assert skim["geds.energy"].tolist() == energies[ak.argsort(-ak.sum(energies, axis=1))].tolist()
    assert len(skim) > 1000 and skim.units == {"geds.energy": "keV"}
    spectra, expected = dn.Table.open(tmp_path / "spectra.lh5", "table"), np.zeros((40, 200))
    for path in tmp_path.glob("hit*.lh5"):
        with h5py.File(path) as file:
            for row, group in zip(expected, spectra["group"], strict=True):
                weights = (1 / file[group]["efficiency"][:]).astype(float)
                row += np.histogram(file[group]["energy"], 200, (0, 100), weights=weights)[0]
    np.testing.assert_allclose(spectra["counts"], expected)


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
    image = dn.open(tmp_path / "torch/train/label.h5")[:]
    shares = whole[-len(labels := image[480:][image[480:] > 0]) :]
    loss, accuracy = -np.log(shares[range(len(labels)), labels]).mean(), (shares.argmax(1) == labels).mean()
    assert f"epoch 2: validation loss {loss:.4f}, accuracy {accuracy:.4f}" in report and accuracy > 0.9


def test_acquire(tmp_path):
    done = run([EXAMPLES / "acquire.py", "--frames", "20"], cwd=tmp_path)
    assert done.stdout == "in 20 frames, the spot went from x = 28 to 218\n"
