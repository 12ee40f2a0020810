"""The shortest scripts are right under each launcher: each row once, exact means, and resuming."""

import json
import runpy

import numpy as np
import pytest

import dosna_like as dn
from tests.support import ROOT, TORCHRUN, run

pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
LOOP, LIGHTNING = (ROOT / f"tests/programs/with_{name}.py" for name in ("a_loop", "lightning"))
ENV = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def launch(launcher, arguments, folder):
    """On two ranks, or as a plain program."""
    prefix = [*TORCHRUN, "--nproc-per-node=2"] if launcher == "torchrun" else []
    return run([*prefix, *arguments], 2 if launcher == "mpiexec" else None, ENV, cwd=folder)


def epoch_order(epoch):
    loader = dn.Loader(np.arange(97), 97, shuffle=True)
    loader.set_epoch(epoch)
    return next(iter(loader))["data"].tolist()


def test_a_loop_gives_each_row_once_across_launchers(tmp_path):
    rows = []
    for launcher, steps, ranks in (("mpiexec", 1, 2), ("torchrun", 2, 2), ("python", 9, 1)):
        assert launch(launcher, [LOOP, launcher, steps], tmp_path).stdout == f"{ranks} 48.0\n"
        rows.append(dn.Table.open(tmp_path / f"{launcher}.h5", "table").read())
    assert [len(each["x"]) for each in rows] == [32, 63, 2]
    assert sorted(np.concatenate([each["x"] for each in rows])) == [*range(97)]
    assert sum(each["share"].sum() for each in rows) == pytest.approx(48)


def joined(ranks, name):
    """The epoch and the row of each sample, step by step and rank by rank."""
    steps = zip(*(rank[name] for rank in ranks), strict=True)
    return [(epoch, row) for step in steps for epoch, rows in step for row in rows]


@pytest.mark.parametrize(
    ("launcher", "strategy", "devices"),
    [
        ("python", "auto", 1),
        ("python", "ddp", 2),
        ("torchrun", "ddp", 2),
        ("mpiexec", "ddp", 2),
        ("python", "ddp_spawn", 2),
        ("python", "ddp_fork", 2),
    ],
)
def test_lightning(tmp_path, monkeypatch, launcher, strategy, devices):
    pytest.importorskip("lightning")
    launch(launcher, [LIGHTNING, strategy, devices], tmp_path)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(devices)]
    expected = [(epoch, row) for epoch in range(2) for row in epoch_order(epoch)]
    assert joined(ranks, "whole") == expected
    assert [(rank["size"], rank["whole_mean"]) for rank in ranks] == [(devices, pytest.approx(48))] * devices

    monkeypatch.chdir(tmp_path)
    program = runpy.run_path(LIGHTNING)  # On one device, from the step that has left a row to the last.
    model, loaders = program["Model"](), program["loaders"]({"x": np.arange(97, dtype="f4")})
    program["new_trainer"]().fit(model, *loaders, ckpt_path="step=3.ckpt")
    assert joined([{"steps": model.steps}], "steps") == expected[97 - devices :]

    pool = dn.Cluster("store")["train"]
    if strategy == "ddp_spawn":
        assert "open it again in this process" in ranks[1]["early_pool"]
    else:
        assert pool["copied"][:].tolist() == [*range(97)]
    if strategy not in ("auto", "ddp"):
        return
    assert joined(ranks, "resumed") == expected[97 - devices :]
    assert sorted(dn.Table.open("predictions.h5", "table")["x"]) == [*range(97)]
    assert pool["y"][:].tolist() == np.load("x.npy").tolist() == [*range(97)]
    assert np.sum([rank["shares"] for rank in ranks], 0).tolist() == [97, 10, devices**2]
    assert sum(rank["memory_rows"] for rank in ranks) == 97

    late = launcher == "python" and devices > 1  # The workers start after the top of the script has run.
    refusals = {
        "early_shard": late and "no process group yet",
        "early_writer": late and "began before the 2 workers had started",
        "early_pass": late and "began before torch's workers had started",
        "memory_write": late and "can only be read",
        "one_device": launcher == "torchrun" and "finds 2 ranks, but the Trainer's world_size is 1",
        "tiny_batches": devices > 1 and "too few rows",
    }
    for name, words in refusals.items():
        assert words in ranks[-1][name] if words else not ranks[-1][name], name
    assert (tmp_path / "early.h5").exists() != late
    if devices > 1 and launcher != "mpiexec":
        assert 'one rank alone needs comm="self"' in ranks[0]["after_exit"]
