"""Every writer of arrays, on a disk that is full for a moment and for good."""

import os
import shutil
import subprocess

import pytest

from tests.support import finish, script, start

PROGRAM = """
    import contextlib, errno, gc, itertools, resource, shutil
    from dosna_like import ndimage
    from dosna_like._cli import main
    from dosna_like.io.descriptor import Descriptor

    how, rank = sys.argv[1], dn.mpi_rank()
    OLD, NEW = np.random.default_rng(0).integers(1, 2**14, (2, 6, 100, 100), "i2")
    source = dn.asdataset(NEW, chunks=(2, 50, -1))
    gc.freeze()

    @contextlib.contextmanager
    def full(room):
        '''It has room for so many more pages, or fails once at the write of that number.'''
        write, count, limits = os.pwritev, itertools.count(), resource.getrlimit(resource.RLIMIT_FSIZE)

        def refusing(fd, buffers, offset):
            if next(count) == room and rank == dn.mpi_size() - 1:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(fd, buffers, offset)

        gc.collect()  # An earlier error may still hold a removed file open, and so its room.
        dn.mpi_barrier()
        if how == "moment":
            os.pwritev = refusing
        elif how == "limit":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096 * room + 100, limits[1]))
        elif not rank:
            with open("ballast", "wb") as file:
                if size := max(0, shutil.disk_usage(".").free - 4096 * room):
                    os.posix_fallocate(file.fileno(), 0, size)
        dn.mpi_barrier()
        try:
            yield
        finally:
            os.pwritev = write
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            dn.mpi_barrier()
            if how == "disk" and not rank:
                os.unlink("ballast")

    def attempts(name, write, check):
        '''With more and more room, until there is enough. `check` is told whether the write has failed.'''
        for failures, room in enumerate([0, 1, 2, 3, 5, 9, 20, 60, 200, 10**4]):
            failed = False
            with full(room):
                try:
                    write()
                except OSError as error:
                    assert error.errno in (errno.ENOSPC, errno.EFBIG), (name, room, repr(error))
                    assert os.getcwd() in str(error), (name, room, str(error))
                    failed = True
            failed = any(dn.mpi_comm().allgather(failed)) if dn.mpi_size() > 1 else failed
            assert check(failed), (name, room, failed)
            dn.mpi_barrier()
            if not failed:
                return dn.pprint(name, failures, rank=0)
        raise AssertionError(f"{name} never had room")

    def by_last(action):
        return lambda: rank == dn.mpi_size() - 1 and action()

    def through_a_writer():
        with x.writer() as writer:
            writer[rank :: dn.mpi_size()] = NEW[rank :: dn.mpi_size()]

    def holds(new, old=OLD):
        return lambda failed: not pool.verify() and np.array_equal(pool["x"][...], old if failed else new)

    def annotated(failed):
        return holds(OLD)(failed) and failed != ("a" in pool["x"].attrs)

    def partly(failed):
        found = pool["x"][...]
        rest = np.array_equal(found[:, :20], OLD[:, :20]) and not pool.verify()
        return rest and ((found == NEW) | failed & (found == OLD))[:, 20:].all()

    for backend, compression in itertools.product(["hdf5", "zarr"], [None, "zstd"]):
        pool = dn.Cluster(backend, backend=backend, threads=1).create_pool("p", exist_ok=True)
        layout = dict(chunks=(2, 50, -1), compression=compression, overwrite=True, maxshape=(None, 100, 100))
        for name, write, check in [
            ("create", lambda: pool.create_dataset("x", data=NEW, **layout), holds(NEW)),
            ("resume", lambda: source.copy("x", pool=pool, resume=True, **layout), holds(NEW)),
            ("apply", lambda: x.apply(np.negative, blocks=(-1, 30, -1)), holds(-OLD)),
            ("label", lambda: ndimage.label(source, "x", pool=pool, overwrite=True), holds(NEW * 0 + 1)),
            ("writer", through_a_writer, holds(NEW)),
            ("assign", by_last(lambda: x.__setitem__(np.s_[:, 20:], NEW[:, 20:])), partly),
            ("append", by_last(lambda: x.append(NEW[:3])), holds(np.concatenate([OLD, NEW[:3]]))),
            ("resize", lambda: x.resize(40), holds(np.pad(OLD, ((0, 34), (0, 0), (0, 0))))),
            ("attrs", lambda: x.attrs.update(a=NEW[0]), annotated),
        ]:
            x = pool.create_dataset("x", data=OLD, **layout)
            attempts(f"{backend}-{compression}-{name}", write, check)
        assert not [name for name in os.listdir(f"{backend}/p") if name.startswith(".draft")]

    for name in "a.h5 a.nxs a.npy a.tif a.ome.tif a.mrc a.zarr a.ome.zarr slices/a.tif".split():
        slices = "slices" in name
        dn.asdataset(OLD).export(f"out/{name}", slices=slices)
        attempts(
            name,
            lambda: source.export(f"out/{name}", overwrite=True, slices=slices),
            lambda failed: np.array_equal(dn.open(f"out/{name.split('/')[0]}")[...], OLD if failed else NEW),
        )
    assert not [name for name in os.listdir("out") if name.startswith(".")]
"""


@pytest.mark.parametrize(("how", "ranks"), [("moment", None), ("limit", None), ("disk", None), ("disk", 2)])
def test_every_writer_says_so_and_keeps_the_old_data(tmp_path, how, ranks):
    prefix = ()
    if how == "disk":
        if os.getuid() or not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
            pytest.skip("needs root and namespaces")
        mount = 'mount -t tmpfs -o size=8m none "$PWD" && cd "$PWD" && exec "$@"'
        prefix = ("unshare", "--mount", "sh", "-c", mount, "-")
    done = finish(start([*script(PROGRAM), how], ranks, prefix=prefix, cwd=tmp_path))
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    failures = dict(line.split() for line in done.stdout.splitlines())
    unharmed = {name.rpartition("-")[2] for name, count in failures.items() if count == "0"}
    assert len(failures) == 45 and unharmed <= {"assign", "resize"}, sorted(failures.items())
