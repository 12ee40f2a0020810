"""Tests marked `collective` run on one rank under plain pytest, and on every rank under mpiexec."""

import os
import shutil
import signal
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

import dosna_like as dn
from dosna_like._ranks.guard import abort
from dosna_like.testing._lockstep import SEEDED
from dosna_like.testing._suite import from_all_ranks

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has background jobs ignore it.
settings.register_profile("seeded", SEEDED, max_examples=int(os.environ.get("TEST_EXAMPLES", 30)))
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if not dn.mpi_is_root():
        config.get_terminal_writer().write = lambda *args, **markup: None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if dn.mpi_size() > 1:
        for item in items:
            if item.get_closest_marker("collective") and not item.get_closest_marker("mpi"):
                item.add_marker(pytest.mark.mpi)
        items[:] = [item for item in items if item.get_closest_marker("mpi")]
        if share := os.environ.get("TEST_SHARE"):
            part, count = map(int, share.split("/"))
            items[:] = items[part - 1 :: count]


def pytest_runtest_logreport(report):
    """A failure on one rank would leave the others waiting in the test."""
    if report.failed and dn.mpi_size() > 1:
        print(f"\nFAILED {report.nodeid} on rank {dn.mpi_rank()}\n{report.longrepr}", file=sys.stderr)
        abort()


@pytest.fixture
def folder(tmp_path):
    """An empty folder, the same on every rank."""
    path = tmp_path / uuid.uuid4().hex[:8]
    if dn.mpi_is_root():  # A client that loses a race to make it can go on believing that it is absent.
        path.mkdir()
    path = Path(from_all_ranks(path)[0])
    yield path
    dn.mpi_barrier()
    if dn.mpi_is_root():
        shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(params=["hdf5", "memory"])
def pool(request, folder):
    with dn.Cluster(folder / "store", backend=request.param, threads=2) as cluster:
        yield cluster.create_pool("pool")


@pytest.fixture
def disk(folder):
    """A pool of the hdf5 backend, in folder/store/pool."""
    with dn.Cluster(folder / "store", threads=2) as cluster:
        yield cluster.create_pool("pool")


@pytest.fixture
def samples():
    """Public files that other programs wrote. They are not part of this repository."""
    beside = Path(__file__).parents[2] / "shared" / "files"
    path = Path(os.environ.get("DOSNA_LIKE_SAMPLES", beside))
    if not path.is_dir():
        pytest.skip("the sample files are absent")
    return path
