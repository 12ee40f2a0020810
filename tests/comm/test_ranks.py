"""The helpers, sub-communicators, and ranks that disagree."""

import errno
import itertools
import time

import h5py
import numpy as np
import pytest

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._comm import group_of
from dosna_like.testing._lockstep import from_all_ranks
from dosna_like_hdf5._store import HDF5Draft

several = pytest.mark.mpi(min_size=2)


@pytest.mark.collective
def test_helpers(capsys):
    rank, size = dn.mpi_rank(), dn.mpi_size()
    assert from_all_ranks(rank) == [*range(size)] and dn.mpi_is_root() == dn.mpi_root() == (rank == 0)
    dn.pprint("all", rank)
    dn.pprint("last", rank=size - 1)
    assert capsys.readouterr().out == f"all {rank}\n" + "last\n" * (rank == size - 1)
    with dn.MpiTimer("nap") as timer:
        time.sleep(0.05 * (rank == size - 1))
    assert timer.time >= 0.05 and set(from_all_ranks(timer.time)) == {timer.time}


@several
@pytest.mark.parametrize("backend", ["hdf5", "memory"])
def test_sub_communicators_work_apart(folder, backend):
    half = dn.mpi_rank() % 2
    comm = dn.mpi_comm().Split(half)
    with dn.Cluster(folder / str(half), backend=backend, comm=comm) as cluster:
        dataset = cluster.create_pool("p").create_dataset("x", data=np.full(9, half + 1.0), chunks=2)
        for _ in range(half + 1):
            dataset = ndimage.uniform_filter(dataset, "x", 3, overwrite=True)
        assert dataset.sum() == pytest.approx(9 * (half + 1))
        assert comm.allreduce(len(dataset.regions())) == 5 and dn.mpi_size(comm) == comm.size
    assert sum(comm.allgather(next(iter(dn.Loader(np.ones(7), 7, comm=comm)))["data"].sum())) == 7
    comm.Free()


@several
def test_ranks_that_disagree_all_raise_and_can_go_on(pool):
    dataset, root = pool.create_dataset("x", data=np.arange(4)), dn.mpi_is_root()
    for call, words in [
        (
            lambda: dataset.sum() if root else dataset.max(),
            r"rank 0 called sum\('x'\).*ranks? 1.* called max",
        ),
        (lambda: pool.create_dataset("y", 3 if root else 4), r"rank 0 called create_dataset\('y'\) with \(3"),
        (lambda: dataset.lazy[dn.mpi_rank() :].copy("y"), "same collective calls"),
        (lambda: ndimage.gaussian_filter(dataset, "y", 1 + root), "sigma=2"),
        (lambda: dataset.attrs.update(rank=dn.mpi_rank()), "rank=0"),
        (lambda: dn.Table(pool).where(f"x > {dn.mpi_rank()}"), "x > 0"),
    ]:
        with pytest.raises(dn.CollectiveError, match=words):
            call()
    assert dataset.sum() == 6 and list(pool) == ["x"]


@several
def test_a_second_failure_during_cleanup_leaves_the_ranks_in_step(disk, monkeypatch):
    if dn.mpi_rank() == 1:
        monkeypatch.setattr(HDF5Draft, "discard", lambda draft: 1 / 0)
    with pytest.raises((dn.CollectiveError, ZeroDivisionError)):
        disk.generate("x", 8, "f4", lambda region: [][0], chunks=2)
    monkeypatch.undo()
    assert disk.create_dataset("x", data=[1, 2]).sum() == 3


@several
@pytest.mark.parametrize("kind", ["array", "npy", "view", "glob", "h5py"])
def test_ranks_that_read_different_data_are_refused(disk, folder, kind):
    def own(name, value):
        path, array = folder / f"{name}{dn.mpi_rank()}", np.full((40, 3), value)
        path.mkdir()
        np.save(path / "x.npy", array)
        h5py.File(path / "x.h5", "w").create_dataset("x", data=array).file.close()
        return {
            "array": lambda: dn.asdataset(array),
            "npy": lambda: dn.open(path / "x.npy"),
            "view": lambda: dn.open(path / "x.h5").lazy[::2],
            "glob": lambda: dn.open(path / "*.npy"),
            "h5py": lambda: dn.asdataset(h5py.File(path / "x.h5")["x"]),
        }[kind]()

    assert own("copy", 7).mean() == 7
    mixed = own("mixed", dn.mpi_rank())
    for call in (
        mixed.mean,
        mixed.histogram,
        lambda: mixed.copy("x", pool=disk),
        lambda: disk.create_dataset("x", data=mixed),
        lambda: dn.Table({"x": mixed}).where("any(x > 0)"),
    ):
        with pytest.raises(ValueError, match=r"got different \w+ on rank 0 and rank 1"):
            call()


@several
@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (type("Own", (KeyError,), {})("lost"), KeyError, "'lost'"),
        (OSError(errno.ENOSPC, "full", "x.h5"), OSError, r"\[Errno 28\] full: 'x.h5'"),
        (UnicodeDecodeError("ascii", b"x", 0, 1, "odd"), ValueError, "can't decode"),
        (ExceptionGroup("both", [TypeError()]), (ExceptionGroup, dn.CollectiveError), "both"),
    ],
)
def test_an_error_on_one_rank_reaches_all_as_the_nearest_known_type(error, kind, words):
    with pytest.raises(kind, match=words), group_of().collective("failing"):
        if dn.mpi_rank() == 1:
            raise error


@several
@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
def test_a_map_takes_at_most_eight_exchanges(folder, backend):
    pool = dn.Cluster(folder, backend=backend, threads=1).create_pool("pool")
    dataset, before = pool.create_dataset("x", data=np.arange(64), chunks=2), group_of().exchanges
    dataset.map(np.negative, "y", blocks=2)
    assert group_of().exchanges - before <= 8


def add_through_a_writer(dataset):
    with dataset.writer() as writer:
        writer.add(..., int(dn.mpi_is_root()))


@several
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda dataset: dataset.map(np.negative, "x", overwrite=True), [-1, 0, -1, -1]),
        (lambda dataset: ndimage.label(dataset, "x", overwrite=True), [1, 0, 2, 2]),
        (add_through_a_writer, [2, 1, 2, 2]),
    ],
    ids=["map", "label", "writer"],
)
def test_a_failure_before_any_exchange_reaches_all_ranks(pool, monkeypatch, call, expected):
    """The dataset then has its old values or its new ones."""
    group, exchange, old = group_of(), group_of()._exchange, [1, 0, 1, 1]

    def failing(error=None):
        if next(countdown) == 0 and group.rank == step % group.size:
            raise OSError("no luck")
        exchange(error)

    for step in itertools.count(1):
        dataset = pool.create_dataset("x", data=old, chunks=1, overwrite=True)
        countdown, raised = itertools.count(step, -1), False
        with monkeypatch.context() as patch:
            patch.setattr(group, "_exchange", failing)
            try:
                call(dataset)
            except OSError as error:
                raised = "no luck" in str(error)
        assert from_all_ranks(raised) == [next(countdown) < 0] * group.size
        found = from_all_ranks(pool["x"][...].tolist())
        assert list(pool) == ["x"] and found in ([old] * group.size, [expected] * group.size)
        if not raised:
            break
    assert step > 7 and found[0] == expected
