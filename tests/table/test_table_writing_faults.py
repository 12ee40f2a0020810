"""Writing a table on a disk that fills up, or from a forked child, never publishes a wrong file."""

import contextlib
import errno
import gc
import os
import resource
import subprocess

import numpy as np
import pytest

import dosna_like as dn
from dosna_like._table.formats import lh5_writer
from dosna_like.io.descriptor import Descriptor
from tests.support import ROOT, run

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
RANK, SIZE = dn.mpi_rank(), dn.mpi_size()
FORMATS = [(name, compression) for name in ("t.lh5", "t.parquet") for compression in (None, "gzip")]
NOISE = np.random.default_rng(0).random(20_000)
BATCH = {"x": NOISE, "hits": dn.Ragged(NOISE, np.arange(len(NOISE) + 1))}


@contextlib.contextmanager
def full_disk(room, ranks=range(SIZE)):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if RANK in ranks:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def refused(path):
    """The block raises for lack of room, and leaves the old table and nothing else."""
    dn.Table({"old": [1, 2]}).export(path, overwrite=True)
    with pytest.raises(OSError, match=path.name) as caught:
        yield
    assert caught.value.errno in (errno.EFBIG, errno.ENOSPC) and ".draft" not in str(caught.value)
    del caught
    gc.collect()
    dn.mpi_barrier()
    assert dn.Table.open(path, "table")["old"].tolist() == [1, 2]
    assert os.listdir(path.parent) == [path.name]
    dn.mpi_barrier()


@pytest.mark.collective
@pytest.mark.parametrize(("name", "compression"), FORMATS)
def test_a_disk_that_stays_full(folder, name, compression):
    path, options = folder / name, dict(compression=compression, overwrite=True)
    dn.Table(BATCH).export(path, **options)
    size = path.stat().st_size
    for room in (0, size // 2, size - 1):
        with refused(path), full_disk(room):
            dn.Table(BATCH).export(path, **options)
        with refused(path), full_disk(room), dn.TableWriter(path, **options) as writer:
            writer.append(BATCH)
            writer.append(BATCH)


@pytest.mark.collective
@pytest.mark.parametrize(("name", "compression"), FORMATS)
def test_a_disk_that_is_full_for_one_batch_whose_error_is_caught(folder, name, compression):
    path, failures = folder / name, []
    with refused(path), dn.TableWriter(path, compression=compression, overwrite=True) as writer:
        for ranks in ([], [SIZE - 1], []):
            try:
                with full_disk(1000, ranks):
                    writer.append(BATCH)
            except OSError as error:
                failures.append(name in str(error))
    assert failures == [True, True] * (RANK == SIZE - 1)


@pytest.mark.collective
@pytest.mark.parametrize(("name", "compression"), FORMATS)
def test_a_disk_that_is_full_for_one_write_of_an_export(folder, monkeypatch, memory, name, compression):
    def write(file, offset, *buffers):
        with full_disk(0, [SIZE - 1] * (offset > 20_000 and not failed)):
            failed.extend([offset] * (offset > 20_000))
            original(file, offset, *buffers)

    failed, original = [], Descriptor.write
    memory(1 << 20, 8000)
    monkeypatch.setattr(lh5_writer, "_LARGEST_CHUNK", 4096)
    with refused(folder / name), monkeypatch.context() as patch:
        patch.setattr(Descriptor, "write", write)
        dn.Table(BATCH).export(folder / name, compression=compression, overwrite=True)


@pytest.mark.skipif(SIZE > 1, reason="it starts a job of its own")
def test_a_small_file_system_that_is_really_full(tmp_path):
    mounted = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size=2m none {tmp_path} && "$@"', "-"]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    code = f"""
        import contextlib, pathlib
        sys.path.insert(0, {str(ROOT)!r})
        from tests.table.test_table_writing_faults import BATCH, FORMATS, RANK, refused
        for name, compression in FORMATS:
            path = pathlib.Path({str(tmp_path)!r}, name)
            options = dict(compression=compression, overwrite=True)
            with refused(path):
                dn.Table({{"x": np.random.default_rng(0).random(400_000)}}).export(path, **options)
            with refused(path), dn.TableWriter(path, **options) as writer:
                if RANK == 1:
                    with contextlib.suppress(OSError):
                        path.with_name("other").write_bytes(bytes(3 << 20))
                    with contextlib.suppress(OSError):
                        writer.append(BATCH)
                    path.with_name("other").unlink()
            if RANK == 0:
                path.unlink()
    """
    assert run(code, 2, prefix=mounted).stderr == ""


def test_a_forked_child_cannot_append(tmp_path):
    code = """
        import multiprocessing
        def append(value):
            writer.append({"a": [value]})
        with dn.TableWriter("t.h5") as writer:
            append(1)
            with multiprocessing.get_context("fork").Pool(1) as workers:
                try:
                    workers.apply(append, [2])
                except RuntimeError as error:
                    print(error)
            if not (child := os.fork()):
                append(4)  # Its error passes through the end of the block.
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
            append(3)
    """
    assert "a forked worker cannot append to t.h5" in run(code, cwd=tmp_path).stdout
    assert dn.Table.open(tmp_path / "t.h5", "table")["a"].tolist() == [1, 3]
