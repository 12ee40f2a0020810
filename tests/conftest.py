"""Tests marked `collective` run on one rank under plain pytest, and on every rank under mpiexec."""

import gc
import os
import re
import shutil
import signal
import sys
import uuid
import zlib
from pathlib import Path

import pytest
from hypothesis import settings

import dosna_like as dn
from dosna_like._comm.guard import abort
from dosna_like.testing._lockstep import SEEDED, from_all_ranks

ON_S3 = os.environ.get("AWS_ACCESS_KEY_ID") == "testkey" and "//127.0.0.1:" in os.environ.get(
    "AWS_ENDPOINT_URL", ""
)
if not ON_S3:  # No test may reach a real server, or use the keys of whoever runs it.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle threads would spin in each job that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has background jobs ignore it.
settings.register_profile("seeded", SEEDED, max_examples=int(os.environ.get("TEST_EXAMPLES", 15)))
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if not dn.mpi_is_root():
        config.get_terminal_writer().write = lambda *args, **markup: None


def pytest_ignore_collect(collection_path):
    """Ranks skip the files that have no test for them, since some take seconds to import."""
    if dn.mpi_size() > 1 and collection_path.match("test_*.py"):
        return not re.search(r"mark\.(collective|mpi)\b", collection_path.read_text()) or None
    return None


def pytest_collection_finish():
    gc.freeze()  # The collector would walk all of the imported packages again and again.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if dn.mpi_size() > 1:
        for item in items:
            if item.get_closest_marker("collective") and not item.get_closest_marker("mpi"):
                item.add_marker(pytest.mark.mpi)
        items[:] = [item for item in items if item.get_closest_marker("mpi")]
    if share := os.environ.get("TEST_SHARE"):
        part, count = map(int, share.split("/"))
        # By name, so that a new test does not move the others into another part.
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == part - 1]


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


@pytest.fixture(params=["hdf5", "memory", *os.environ.get("TEST_BACKENDS", "").split()])
def pool(request, folder):
    """Also on the backends in TEST_BACKENDS, which may name "zarr" and "s3"."""
    place = request.getfixturevalue("bucket") if request.param == "s3" else folder / "store"
    with dn.Cluster(place, backend=request.param.replace("s3", "zarr"), threads=2) as cluster:
        yield cluster.create_pool("pool")


@pytest.fixture
def disk(folder):
    """A pool of the hdf5 backend, in folder/store/pool."""
    with dn.Cluster(folder / "store", threads=2) as cluster:
        yield cluster.create_pool("pool")


@pytest.fixture
def bucket():
    """A new prefix on the server of scripts/testbeds/on-s3, the same on every rank."""
    if not ON_S3:
        pytest.skip("needs the S3 server of scripts/test-s3")
    return from_all_ranks(f"s3://test/{uuid.uuid4().hex[:8]}")[0]


@pytest.fixture
def samples():
    """Public files that other programs wrote. They are not part of this repository."""
    beside = Path(__file__).parents[2] / "shared" / "files"
    path = Path(os.environ.get("DOSNA_LIKE_SAMPLES", beside))
    if not path.is_dir():
        pytest.skip("the sample files are absent")
    return path
