"""Absurd sizes and addresses are refused before any work, and leave nothing behind."""

import os
from pathlib import Path

import numpy as np
import pytest

import dosna_like as dn
from dosna_like import ndimage
from tests.support import run

collective = pytest.mark.collective


@collective
@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((10**9, 10**9), {}, "the limit is 512 PiB"),
        ((10**9, 10**9), {"compression": "zstd"}, "the limit is 512 PiB"),
        ((10**9, 10**9), {"dtype": "u1", "chunks": 60_000}, "the limit is 512 PiB"),
        ((10**30,), {}, "the limit is 512 PiB"),
        ((10**8, 10**8), {}, "the limit is 2,147,483,648; pass larger chunks="),
        ((2**31 + 1,), {"chunks": 1}, "2,147,483,649 chunks of"),
        ((2**28 + 1,), {"chunks": 1, "compression": "lz4"}, "compressed chunks.*the limit is 268,435,456"),
    ],
)
def test_datasets(pool, shape, options, words):
    with pytest.raises(ValueError, match=words):
        pool.create_dataset("x", shape, **options)
    with pytest.raises(ValueError, match=words):
        pool.generate("x", shape, func=np.zeros, **{"dtype": "f4", **options})
    assert not list(pool) and not pool.cleanup()


@collective
def test_a_huge_input(disk, folder):
    huge = dn.asdataset(np.broadcast_to(np.uint8(0), (10**9, 10**9)))
    with pytest.raises(ValueError, match="the limit is 512 PiB"):
        huge.copy("x", pool=disk)
    with pytest.raises(ValueError, match="the limit is 512 PiB"):
        huge.map(np.copy, "x", pool=disk)
    with pytest.raises(ValueError, match="the limit is 512 PiB"):
        huge.export(folder / "x.h5")


@collective
@pytest.mark.parametrize(
    ("name", "arguments", "error", "words"),
    [
        ("gaussian_filter", {"sigma": 1e6}, ValueError, r"sigma=1e\+06 .* radius of 2,097,152 cells"),
        ("gaussian_filter1d", {"sigma": 1e308}, ValueError, "radius of 2,097,152 cells"),
        ("gaussian_filter", {"sigma": 1, "truncate": 1e9}, ValueError, "truncate=1000000000.0 reaches"),
        ("gaussian_filter", {"sigma": 1, "radius": 2**21 + 1}, ValueError, "radius=2097153 reaches too far"),
        ("gaussian_filter", {"sigma": 1, "order": 10**9}, ValueError, "the limit is 1000"),
        ("uniform_filter", {"size": 10**10}, ValueError, "the limit is 33,554,432"),
        ("maximum_filter", {"size": (1, 10**30)}, ValueError, "the limit is 33,554,432"),
        ("maximum_filter", {"size": 10**7}, MemoryError, "for each block"),
        ("median_filter", {"size": 10**6}, MemoryError, "choose a smaller window"),
        (
            "convolve",
            {"weights": np.ones((2000, 2000)), "output": int},
            MemoryError,
            r"for a window of \(2000, 2000\)",
        ),
    ],
)
def test_filters(disk, name, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(dn.asdataset(np.ones((4, 4))), "y", pool=disk, **arguments)
    assert not list(disk)


@collective
def test_what_is_large_only_in_name_works(disk):
    ones = disk.create_dataset("x", data=np.ones(4))
    np.testing.assert_allclose(ndimage.gaussian_filter(ones, "a", 1e6, radius=2)[:], 1)
    assert ones.map(np.copy, "b", halo=2**24 + 1, boundary="none")[:].tolist() == [1] * 4
    assert ndimage.median_filter(ones, "c", 100_001, mode="constant")[:].tolist() == [0] * 4


@collective
def test_halos_and_bins(disk):
    ones = disk.create_dataset("x", data=np.ones(4))
    with pytest.raises(ValueError, match="too deep for boundary='reflect': the limit is 16,777,216"):
        ones.map(np.copy, "y", halo=[(0, 2**24 + 1)])
    with pytest.raises(MemoryError, match="a smaller halo"):
        ones.map(np.copy, "y", halo=10**14, boundary="constant")
    with pytest.raises(MemoryError, match="for 10,000,000,000,000 bins"):
        ones.histogram(10**13)


@collective
@pytest.mark.parametrize("url", ["gs://b/x", Path("s3://b/x"), "file:///x", "simplecache::gs://b", "a+b://x"])
def test_a_url_makes_no_folder(folder, monkeypatch, url):
    monkeypatch.chdir(folder)
    for mode in "ar":
        with pytest.raises(ValueError, match="is a URL, but only the files and folders"):
            dn.Cluster(url, mode=mode)
    with pytest.raises(ValueError, match="is a URL"):
        dn.asdataset(np.ones(3)).export(f"{url}/a.npy")
    with dn.Cluster(url, backend="memory"):  # Its name is only a label.
        assert not os.listdir()


def test_names_with_a_colon_stay_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("s3:")
    for name in ("run:1", "12:30/a", "./gs://b", "s3://b"):
        dn.Cluster(name).close()
        assert os.path.isdir(name)


def test_the_command_line_makes_no_folder_for_a_url(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    done = run(["-m", "dosna_like", "copy", "a.npy", "s3://bb/x.h5"], ok=False, cwd=tmp_path)
    assert "is a URL" in done.stderr and os.listdir(tmp_path) == ["a.npy"]


def test_the_index_of_many_compressed_chunks_takes_little_memory(tmp_path):
    """TEST_CHUNK_BITS=27 writes an index of 2 GiB."""
    code = """
        import tracemalloc
        pool = dn.Cluster("store", sync=False).create_pool("p")
        tracemalloc.start()
        count = 2 ** int(os.environ.get("TEST_CHUNK_BITS", 22))
        x = pool.create_dataset("x", count, "u1", chunks=1, compression="zstd")
        x[-1] = 7
        assert x[-2:].tolist() == [0, 7] and tracemalloc.get_traced_memory()[1] < 20e6
    """
    run(code, prefix=("sh", "-c", 'ulimit -v 3145728 && exec "$@"', "-"), cwd=tmp_path)


@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_DATA", "VmData:"), ("RLIMIT_AS", "VmSize:")])
def test_a_writer_holds_no_more_than_ulimit_allows(tmp_path, limit, field):
    code = f"""
        import resource
        pool = dn.Cluster("store", sync=False, threads=1).create_pool("p")
        x = pool.create_dataset("x", (100, 2**20), "i4", chunks=(1, -1), compression="lz4")
        status = open("/proc/self/status").read().split()
        room = 1024 * int(status[status.index("{field}") + 1]) + 300 * 2**20
        resource.setrlimit(resource.{limit}, (room, room))
        with x.writer() as writer:
            for row in range(100):
                writer[row] = np.full(2**20, row, "i4")
        assert x[:, -1].tolist() == list(range(100))
    """
    run(code, cwd=tmp_path)
