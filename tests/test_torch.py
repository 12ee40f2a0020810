"""Hand-offs to PyTorch. Without it these are skipped."""

import numpy as np
import pytest

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values
from support import finish, start
from test_tables import ragged

torch = pytest.importorskip("torch")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
COLUMNS = {
    "img": values((6, 4, 4), "f4"),
    "label": np.arange(6, dtype=">i4"),
    "name": np.array([b"a"] * 6),
    "hits": ragged([[n] * n for n in range(6)]),
}


def test_a_cpu_tensor_shares_the_memory_that_was_read():
    read = []
    batch = next(iter(dn.Loader(COLUMNS, 6, to="cpu", transform=lambda b: (read.append(b["img"]), b)[1])))
    assert batch["img"].data_ptr() == read[0].ctypes.data and batch["label"].tolist() == [*range(6)]
    assert torch.is_tensor(batch["hits"].values) and batch["hits"].tolist() == COLUMNS["hits"].tolist()
    assert isinstance(batch["name"], np.ndarray) and isinstance(batch.mask, np.ndarray)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_only_the_named_columns_travel_and_each_once(monkeypatch, device):
    moves, move = [], torch.Tensor.to

    def watched(tensor, *args, **options):
        moves.append((tensor.shape, device == "cuda" and tensor.is_pinned() and options["non_blocking"]))
        return move(tensor, *args, **options)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    batches = list(dn.Loader(COLUMNS, 3, to={"img": device}))
    assert moves == [((3, 4, 4), device == "cuda")] * 2
    assert all(b["img"].device.type == device and isinstance(b["label"], np.ndarray) for b in batches)
    if device == "cuda":
        assert_same(torch.cat([batch["img"] for batch in batches]).cpu().numpy(), COLUMNS["img"])


def test_mistakes_in_placement():
    with pytest.raises(ValueError, match="did you mean 'img'"):
        dn.Loader(COLUMNS, 2, to={"imgs": "cpu"})
    with pytest.raises(ValueError, match="'gpu' is not a torch device"):
        dn.Loader(COLUMNS, 2, to="gpu")
    with pytest.raises(TypeError, match="'name' cannot become a tensor"):
        list(dn.Loader(COLUMNS, 2, to={"name": "cpu"}))


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_torchs_own_loader(disk, workers, method):
    images = values((30, 4), "f4")
    disk.create_dataset("img", data=images, chunks=(4, 4), compression="gzip")[0]
    disk.create_dataset("label", data=np.arange(30))
    options = {"num_workers": workers, "multiprocessing_context": method}
    batches = list(torch.utils.data.DataLoader(dn.Table(disk), 8, shuffle=True, **options))
    labels = torch.cat([batch["label"] for batch in batches]).numpy()
    assert sorted(labels) == [*range(30)]
    assert_same(torch.cat([batch["img"] for batch in batches]).numpy(), images[labels])
    if method != "spawn":
        assert_same(torch.cat(list(torch.utils.data.DataLoader(disk["img"], 7, **options))).numpy(), images)


def test_under_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys, numpy as np, dosna_like as dn\n"
        "rank, size = int(os.environ['RANK']), int(os.environ['WORLD_SIZE'])\n"
        "rows = [b['data'][b.mask] for b in dn.Loader(np.arange(9), 4, rank=rank, world_size=size)]\n"
        "dn.pprint(rank, np.concatenate(rows).tolist(), {'mpi4py', 'torch'} & set(sys.modules))\n"
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = finish(start([*launcher, *local, tmp_path / "job.py"]))
    assert sorted(done.stdout.splitlines()) == ["0 [0, 1, 4, 5, 8] set()", "1 [2, 3, 6, 7] set()"], (
        done.stderr
    )
