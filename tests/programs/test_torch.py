"""Hand-offs to PyTorch. Without it these are skipped."""

import os
import pickle

import numpy as np
import pytest

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values
from tests.support import ROOT, TORCHRUN, run, script
from tests.table.test_tables import ragged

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


@pytest.fixture
def torchrun(tmp_path):
    """Runs Python with these arguments, or this script, on torchrun's workers. They cannot load MPI."""
    (tmp_path / "mpi4py.py").write_text("raise ImportError('there is no MPI')")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])

    def launch(code, workers=2, env=None, **options):
        if isinstance(code, str):
            (tmp_path / "job.py").write_text(script(code)[1])
            code = ["job.py"]
        arguments = [*TORCHRUN, f"--nproc-per-node={workers}", *code]
        return run(arguments, None, {"PYTHONPATH": path, **(env or {})}, cwd=tmp_path, **options)

    return launch


def test_workers_are_ranks_by_default(torchrun, tmp_path):
    code = """
        import pytest, subprocess, torch
        with dn.TableWriter("rows.h5", overwrite=True) as writer:
            for batch in dn.Loader(np.arange(100), 32):
                writer.append(batch, index=batch.index)
        table = dn.Table.open("rows.h5", "table")
        assert dn.mpi_comm() is None and len(dn.asdataset(np.arange(8), chunks=1).regions()) == 4
        assert len(dn.Table({"x": np.arange(9)}, comm="self").shard()) == 9

        def in_worker(_):
            with pytest.raises(dn.CollectiveError, match="this is a DataLoader's worker"):
                list(dn.Loader(np.arange(4), 2))
            return dn.mpi_size(), dn.open("rows.h5", "table/data").sum()

        if dn.mpi_is_root():
            assert list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_worker)) == [(1, 4950)]
            child = "import dosna_like as dn; print(dn.mpi_size()); dn.asdataset([1]).regions()"
            done = subprocess.run([sys.executable, "-c", child], capture_output=True, text=True)
            assert done.stdout == "1\\n" and "this is a child process" in done.stderr
        dn.pprint(dn.mpi_rank(), len(table.shard()), "mpi4py" in sys.modules)
    """
    done = torchrun(code, env={"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"})
    assert sorted(done.stdout.splitlines()) == ["0 50 False", "1 50 False"]
    assert_same(dn.Table.open(tmp_path / "rows.h5", "table")["data"], np.arange(100))


def test_collective_tests_pass_on_torchs_ranks(torchrun):
    """Without `-k`, and with more files, this runs every test for several ranks."""
    files = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in ("ranks", "loader", "reductions")]
    chosen = "helpers or disagree or second_failure or hdf5-writer or test_reduce_ or under_mpi"
    no_mpi_plugin = ["-p", "no:pytest_mpi", "-o", "markers=mpi\ncollective"]
    env = {"TEST_EXAMPLES": "1"}
    assert " passed" in torchrun(["-m", "pytest", *no_mpi_plugin, "-k", chosen, *files], env=env).stdout


def test_process_groups_beside_the_programs_own_collectives(torchrun):
    code = """
        import socket, pytest, torch, torch.distributed as dist
        rank, data = dn.mpi_rank("torch"), np.arange(60.0).reshape(20, 3)
        cluster = dn.Cluster("store", comm="torch")  # No process group is needed, and none is made.
        x = cluster.create_pool("p").create_dataset("x", data=data, chunks=(1, 3), compression="gzip")

        dist.init_process_group("cuda:gloo")  # Like NCCL's, this group takes no tensor of the CPU.
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))
        own, pair = dist.new_group(backend="gloo"), dist.new_group([0, 2])

        total = torch.tensor(rank)
        pending = dist.all_reduce(total, group=own, async_op=True) if rank == 0 else None
        assert (dn.asdataset(data, chunks=(1, 3), comm=own).sum(0) == data.sum(0)).all()
        (pending or dist.all_reduce(total, group=own, async_op=True)).wait()
        assert total == 3

        assert x.reduce(lambda block: [block[0, 0]], list.__add__) == data[:, 0].tolist()
        dn.Table({"x": x}).where("any(x > 29)").export("table.h5")
        assert len(dn.Table.open("table.h5", "table", comm=dist.group.WORLD).shard()) in (3, 4)
        with pytest.raises(dn.CollectiveError, match="rank 2 failed in map"):
            x.map(lambda block: block + 1 // int(block[0, 0] - 57), "y")

        os.environ["DOSNA_LIKE_WAIT_SECONDS"] = "0.1"
        time.sleep(1.5 * (rank == 1))
        x.max()
        del os.environ["DOSNA_LIKE_WAIT_SECONDS"]

        if rank == 1:
            with pytest.raises(ValueError, match="not part of that process group"):
                dn.mpi_rank(pair)
        else:
            pool = dn.Cluster("m", backend="memory", comm=pair).create_pool("p")
            assert (pool.create_dataset("x", data=data, chunks=(1, 3))[:] == data).all()
            assert len(pool["x"].regions()) == 10
        socket.gethostname = lambda: f"host{rank // 2}"
        with pytest.raises(RuntimeError, match="needs one host.* rank 2 on 'host1'"):
            dn.Cluster("m", backend="memory", comm="torch")

        dist.destroy_process_group()
        if rank != 1:
            with pytest.raises(dn.CollectiveError, match="cannot finish sum.*: ranks? .*1.* exited"):
                x.sum()
        dn.pprint("done")
    """
    done = torchrun(code, 3)
    assert done.stdout == "done\n" * 3 and "in max('x') for rank 1\n" in done.stderr


def test_a_worker_that_exits_before_its_first_call(torchrun):
    code = "if os.environ['RANK'] == '1': dn.Cluster('store')"
    done = torchrun(code, ok=False)
    assert "rank 1 cannot finish Cluster('store'): rank 0 exited" in done.stderr
    assert "Exception ignored" not in done.stderr


def test_a_worker_without_torchrun_that_exits_before_its_first_call(tmp_path):
    """As Lightning's do, when a call follows `if trainer.is_global_zero`."""
    code = """
        import socket, pytest, torch.distributed as dist
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
        rank = int(not os.fork())
        dist.init_process_group("gloo", rank=rank, world_size=2)
        if rank == 0:
            with pytest.raises(dn.CollectiveError, match="rank 1 exited"):
                dn.Cluster("store")
            assert os.wait()[1] == 0
    """
    run(code, env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path)


def test_the_command_under_torchrun(torchrun, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(24).reshape(4, 6))
    torchrun(["-m", "dosna_like", "copy", "x.npy", "x.h5"])
    assert_same(dn.open(tmp_path / "x.h5")[:], np.load(tmp_path / "x.npy"))


def test_workers_that_the_program_starts_itself(tmp_path):
    """A DataLoader's worker is no rank. A rank that is killed, or interrupted in a wait, hangs nobody."""
    code = """
        import multiprocessing, signal, pytest, torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=4)
            assert dn.asdataset(np.arange(9), chunks=1).histogram(3)[0].tolist() == [3, 3, 3]
            with multiprocessing.get_context("fork").Pool(1) as helpers:
                assert (dn.mpi_size(), helpers.apply(dn.mpi_size)) == (4, 1)
            dn.mpi_barrier()
            if rank == 2:
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
            if rank == 3:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt if rank == 3 else dn.CollectiveError):
                dn.mpi_barrier()
            dn.pprint("done")

        assert dn.mpi_size() == dn.mpi_size("torch") == 1
        for rank in range(4):
            if not os.fork():
                sys.exit(work(rank))
        assert sorted(os.wait()[1] for _ in range(4)) == [0, 0, 0, signal.SIGKILL]
    """
    assert run(code, cwd=tmp_path).stdout == "done\n" * 3


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_workers_return_tensors_and_draw_their_own_numbers():
    def transform(batch):
        image = torch.from_numpy(batch["img"])
        return {
            "turned": image.mT[:, ::2],
            "half": image.bfloat16(),
            "hits": batch["hits"],
            "noise": torch.rand(()),
        }

    torch.ones(500, 500) @ torch.ones(500, 500)  # Torch's threads have started before the fork.
    options = {"transform": transform, "to": "cpu", "extras": True}
    found, expected = (list(dn.Loader(COLUMNS, 2, workers=workers, **options)) for workers in (2, 0))
    assert len({float(batch["noise"]) for batch in found}) == 3
    for batch, other in zip(found, expected, strict=True):
        assert all(torch.equal(batch[name], other[name]) for name in ("turned", "half", "mask", "seeds"))
        assert torch.equal(batch["hits"].values, other["hits"].values)


def test_a_loader_with_a_device_pickles():
    loader = pickle.loads(pickle.dumps(dn.Loader(COLUMNS, 6, to={"img": "cpu"})))
    assert torch.equal(next(iter(loader))["img"], torch.from_numpy(COLUMNS["img"]))
