"""The `zarr` backend, in a folder and on S3: what other readers see, and what kills and damage leave."""

import itertools
import json
import multiprocessing
import operator
import os
import pickle
import shutil

import numpy as np
import pytest
import zarr

import dosna_like as dn
from dosna_like._cli import main
from dosna_like.formats.zarr.s3_store import BucketStore
from dosna_like.io.s3.objects import Server, blobs_at
from dosna_like.testing._examples import COMPRESSIONS, assert_same, values
from tests.support import ROOT, on_root, run, script

collective = pytest.mark.collective
DATA = values((6, 5), "i4")


@pytest.mark.parametrize(("made", "opened"), [("zarr", "hdf5"), ("hdf5", "zarr")])
def test_a_dataset_of_the_other_backend_is_pointed_to(folder, made, opened):
    pool = dn.Cluster(folder, backend=made).create_pool("p")
    pool.create_dataset("x", data=DATA)
    with pytest.raises(dn.DatasetNotFoundError, match=f"backend='{made}'"):
        dn.Cluster(folder, backend=opened)["p"]["x"]
    zarr.create_array(folder / "p/y", data=DATA)
    with pytest.raises(dn.DatasetNotFoundError, match=r"p/y; dn\.open"):
        dn.Cluster(folder, backend="zarr")["p"]["y"]


@pytest.fixture(params=["folder", "s3"])
def place(request, folder):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(folder / "store")


@pytest.fixture
def pool(place):
    with dn.Cluster(place, backend="zarr", threads=2) as cluster:
        yield cluster.create_pool("pool")


def blobs(url):
    return blobs_at(url, Server())


def by_zarr(url):
    return zarr.open_array(BucketStore(blobs(url)) if url.startswith("s3:") else url, mode="r")


def by_tensorstore(url):
    kvstore = {"driver": "file", "path": url}
    if url.startswith("s3:"):
        kvstore = {"driver": "s3", "bucket": "test", "path": url.removeprefix("s3://test/") + "/"}
        kvstore |= {"endpoint": os.environ["AWS_ENDPOINT_URL"], "aws_region": "us-east-1"}
        kvstore |= {"aws_credentials": {"type": "environment"}}
    return pytest.importorskip("tensorstore").open({"driver": "zarr3", "kvstore": kvstore}).result()


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_other_readers_get_the_values(pool, compression):
    fills = {"?": True, "u1": 3, ">i2": -2, "u8": 2**64 - 1, "f2": -np.inf, ">f4": np.nan, "c16": np.nan + 1j}
    for (dtype, fill), shape in zip(fills.items(), itertools.cycle([(6, 5), (7,), (), (0, 2)])):
        data = values(shape, dtype)
        options = {"chunks": 4, "fillvalue": fill, "compression": compression, "overwrite": True}
        x = pool.create_dataset("x", data=data, **options)
        y = x.clone("y", overwrite=True)
        for read in (lambda url: by_zarr(url)[...], lambda url: by_tensorstore(url).read().result()):
            np.testing.assert_array_equal(read(x.url), data)
            np.testing.assert_array_equal(read(y.url), np.full(shape, fill, dtype))
        assert_same(dn.open(x.url)[...], data)


@pytest.mark.filterwarnings("ignore:The data type")
def test_types_without_a_standard_read_in_zarr_python(pool):
    plain = ["S3", [("a", "u1"), ("b", [("c", "<f4"), ("d", "S2")])]]
    raw = ["g", [("a", ">u2")], [("a", "f4", (2,))], np.dtype("u1,f8", align=True)]
    for dtype in [*plain, *raw]:
        data = values((5,), dtype)
        x = pool.create_dataset("x", data=data, chunks=2, compression="zstd", overwrite=True)
        found = by_zarr(x.url)[...]
        assert found.dtype == (dtype if any(dtype is each for each in plain) else f"V{data.itemsize}")
        assert_same(found.view(dtype), data)
        assert_same(x[...], data)


def test_attributes_are_plain_json_and_come_back_exactly(pool):
    attrs = {
        "text": "µm",
        "half": np.float16(0.1),
        "odd": np.array([np.nan, -np.inf, -0.0], "f4"),
        "big": np.uint64(2**64 - 1),
        "complex": np.complex64(1j),
        "bytes": np.bytes_(b"\xff\0a"),
        "texts": np.array([["a", "é"]], object),
        "none": np.empty((0, 3), "i2"),
        "record": values((2,), [("a", "u1"), ("b", ">f4", (2,))]),
    }
    x = pool.create_dataset("x", data=DATA, geometry=dn.Geometry("yx", (2, 1)))
    x.attrs.update(attrs)
    for found in (pool["x"], dn.open(x.url), x.copy("y")):
        assert sorted(found.attrs) == sorted(attrs) and found.geometry == x.geometry
        for name, value in attrs.items():
            assert_same(found.attrs[name], value)
    other = by_zarr(x.url)
    assert other.metadata.dimension_names == ("y", "x") and other.attrs["texts"] == [["a", "é"]]
    with pytest.raises(ValueError, match="reserved"):
        x.attrs["dosna_like_store"] = 1


def test_zarr_python_may_change_a_dataset_in_a_folder(tmp_path):
    pool = dn.Cluster(tmp_path, backend="zarr").create_pool("p")
    x = pool.create_dataset("x", data=DATA, chunks=4, compression="lz4")
    x.attrs["n"] = 3
    assert x[0, 0] == DATA[0, 0] and x.url == str(tmp_path / "p/x")
    other = zarr.open_array(x.url, mode="r+")
    other[0], other.attrs["n"] = -1, 3.5
    x[1, 1] = -2
    assert (x[0, 0], other[1, 1], x.attrs["n"]) == (-1, -2, 3.5)


@collective
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_damage_is_found(pool, compression):
    x = pool.create_dataset("x", data=DATA, chunks=4, compression=compression)
    stored = blobs(x.url).get("c/1/0").data
    dn.mpi_barrier()
    on_root(
        lambda: blobs(x.url).put(
            "c/1/0", stored[:-9] + bytes([stored[-9] ^ 1]) + stored[-8:] * bool(compression)
        )
    )
    assert [each[:2] for each in pool.verify()] == [("x", (1, 0))]
    with pytest.raises(dn.CorruptDataError, match=r"chunk \(1, 0\)"):
        x[5]
    assert_same(x[:4], DATA[:4])


def test_a_version_that_has_gone_raises(pool, place):
    x = pool.create_dataset("x", (6, 5), "i4", chunks=2)
    x[0] = 1
    pickled, opened = pickle.dumps(x), dn.open(x.url)
    assert pickle.loads(pickled)[:2, 0].tolist() == [1, 0]
    other = dn.Cluster(place, backend="zarr")["pool"]
    other["x"].load(DATA)
    for use in (lambda: x[0], lambda: x[5], lambda: opened[5], lambda: pickle.loads(pickled)):
        with pytest.raises(OSError, match="has been replaced or deleted"):
            use()
    for write in (lambda: x.__setitem__(..., 1), lambda: x.__setitem__(0, 1), lambda: x.attrs.update(a=1)):
        with pytest.raises(dn.ReadOnlyError, match="another job has replaced"):
            write()
    assert_same(pool["x"][...], DATA)
    other.del_dataset("x")
    with pytest.raises(dn.DatasetNotFoundError):
        x[0] = 1


def test_forked_workers(pool):
    x = pool.create_dataset("x", data=DATA, chunks=2, compression="zstd")
    assert_same(x[...], DATA)
    with multiprocessing.get_context("fork").Pool(2) as workers:
        rows = workers.starmap_async(operator.getitem, [(x, n) for n in range(6)]).get(60)
    assert_same(np.array(rows), DATA)
    children = [
        multiprocessing.get_context("fork").Process(target=x.__setitem__, args=(n, -n)) for n in range(4)
    ]
    for step in (operator.methodcaller("start"), operator.methodcaller("join", 60)):
        list(map(step, children))
    assert x[:4, 0].tolist() == [0, -1, -2, -3]


KILLED = """
    import itertools
    from dosna_like.io.s3.client import Client
    from dosna_like.io.s3.objects import Server, blobs_at

    os.environ["DOSNA_LIKE_S3_LEASE"] = "-1"  # A job is dead as soon as it is looked at.
    from dosna_like.io.s3.leases import Lease
    Lease._keep = lambda self: None
    A, left = np.arange(8).reshape(4, 2), None

    def watched(call):
        def stepped(*args, **options):
            if left and next(left) <= 0:
                os.kill(os.getpid(), 9)
            return call(*args, **options)
        return stepped

    for name in "link unlink replace rename mkdir rmdir pwritev".split():
        setattr(os, name, watched(getattr(os, name)))
    Client.request = watched(Client.request)
    place, action = sys.argv[1:]

    def state(mode):
        pool = dn.Cluster(store, backend="zarr", mode=mode)["p"]
        found = {name: (x[...].tolist(), dict(x.attrs)) for name, x in pool.items()}
        if "export" in action:
            try:
                found["e"] = dn.open(f"{store}/e.zarr")[...].tolist()
            except (FileNotFoundError, ValueError):
                pass
        return found

    def begin(number):
        global store, pool, x
        store = f"{place}/{number}"
        pool = dn.Cluster(store, backend="zarr", threads=1).create_pool("p")
        options = {"chunks": 2, "compression": "zstd", "maxshape": None if "s3:" in place else (None, 2)}
        x = pool.create_dataset("x", data=A, **options)
        pool.create_dataset("y", data=[7])

    begin("whole")
    before = state("r")
    exec(action)
    after = state("r")
    assert before != after
    for step in itertools.count(1, int(os.environ.get("TEST_STRIDE", 2))):
        begin(step)
        if not (child := os.fork()):
            left = itertools.count(step - 1, -1)
            exec(action)
            os._exit(0)
        if not (status := os.waitpid(child, 0)[1]):
            break
        assert status == 9 and (found := state("r")) in (before, after) and state("a") == found, step
        if found == before:
            x = pool["x"]
            exec(action)
        pool.cleanup()
        assert state("r") == after and pool.cleanup() == [], step
        urls = tuple(f"{each.url}/" for each in pool.values())
        keys = [f"{store}/p/{key}" for key in blobs_at(f"{store}/p", Server()).keys()]
        strays = [key for key in keys if not key.startswith(urls) or ".part-" in key]
        assert all(key.endswith(("p/zarr.json", "x.lock", "y.lock", "z.lock")) for key in strays), strays
        dn.pprint("killed")
"""
ACTIONS = {
    "create": "pool.create_dataset('z', data=A, chunks=1)",
    "replace": "pool.create_dataset('x', data=-A, chunks=1, overwrite=True)",
    "apply": "x.apply(lambda block: block + 1)",
    "resume": "x.map(np.negative, 'y', overwrite=True, resume=True, dtype='i8')",
    "write": "x[2:, 1] = -1",
    "attrs": "x.attrs.update(a=1, b='c')",
    "rename": "pool.rename('x', 'y', overwrite=True)",
    "delete": "x.delete()",
    "export": "x.export(f'{store}/e.zarr')",
    "append": "x.append([[8, 9]] * 3)",
}


@pytest.mark.parametrize("action", ACTIONS)
def test_a_kill_before_any_step_leaves_the_old_or_the_new(place, action):
    if action == "append" and place.startswith("s3:"):
        pytest.skip("datasets do not grow on S3")
    done = run([*script(KILLED), place, ACTIONS[action]])
    print(done.stdout.count("killed"), "kills")
    assert "killed" in done.stdout


def test_a_killed_job_resumes_on_other_ranks(place, tmp_path):
    code = f"""
        from dosna_like.io.s3.objects import Server, blobs_at
        pool = dn.Cluster({place!r}, backend="zarr", threads=1).create_pool("p", exist_ok=True)
        def stored():
            return sum(key.rpartition("/c/")[2].isdigit() for key in blobs_at({place!r}, Server()).keys())
        def block(region):
            if dn.mpi_size() == 2 and region[0].start == 16:
                while stored() < 12:  # So some are the other rank's.
                    time.sleep(0.01)
                os.kill(os.getpid(), 9)
            print(region[0].start, file=open(f"log{{dn.mpi_size()}}", "a"), flush=True)
            return np.arange(40)[region]
        x = pool.generate("x", 40, "i8", block, chunks=2, compression="zstd", resume=True)
        assert x[...].tolist() == list(range(40)) and pool.cleanup() == []
    """
    for ranks in (2, 3):
        run(code, ranks, {"DOSNA_LIKE_S3_LEASE": "2"}, cwd=tmp_path, ok=ranks == 3)
    assert 0 < len((tmp_path / "log3").read_text().split()) <= 8


def test_the_command_line_knows_a_store_in_a_folder(tmp_path, capsys):
    dn.Cluster(tmp_path, backend="zarr").create_pool("p").create_dataset("x", data=DATA, compression="gzip")
    for command, words in {"ls": "`-- x  6x5", "verify": "1 dataset read", "cleanup": "nothing"}.items():
        assert main([command, str(tmp_path)]) == 0 and words in capsys.readouterr().out


def test_other_folders_are_never_replaced_or_deleted(tmp_path):
    cluster = dn.Cluster(tmp_path, backend="zarr")
    pool = cluster.create_pool("p")
    zarr.create_array(tmp_path / "p/mine", data=DATA)
    with pytest.raises(dn.AlreadyExistsError, match="not a dataset of this store"):
        pool.create_dataset("mine", 3, overwrite=True)
    with pytest.raises(OSError, match="holds files that are not its datasets"):
        cluster.del_pool("p")
    assert list(pool) == [] and (dn.open(tmp_path / "p/mine")[...] == DATA).all()


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_store_of_format_1(request, tmp_path, kind):
    place = shutil.copytree(ROOT / "tests/data/zarr-format-1" / kind, tmp_path / "store")
    if kind == "s3":
        local, place = blobs(str(place)), request.getfixturevalue("bucket")
        for key in local.keys():  # noqa: SIM118
            blobs(place).put(key, local.get(key).data)
    with dn.Cluster(place, backend="zarr") as cluster:
        assert list(cluster["pool"]) == ["gzip", "lz4", "plain", "zstd"]
        for x in cluster["pool"].values():
            x[0, 0] = 0
            assert_same(x[...], np.array([[0, 1, 2], [3, 4, 5], [9, 9, 9]], ">i2"))
            assert x.geometry.names == ("y", "x") and x.attrs["size"] == np.float32(0.1)
        document = json.loads(blobs(x.url).get("zarr.json").data)
        document["attributes"]["dosna_like_store"]["format"] = 3
        blobs(x.url).put("zarr.json", json.dumps(document).encode())
        with pytest.raises(OSError, match=r"format version 3.*upgrade"):
            cluster["pool"]["zstd"]


def test_blosc_shuffles_by_the_size_of_a_cell(tmp_path):
    x = (
        dn.Cluster(tmp_path, backend="zarr")
        .create_pool("p")
        .create_dataset("x", data=DATA, compression="zstd")
    )
    x.export(tmp_path / "a.ome.zarr")
    assert {blobs(url).get("c/0/0").data[3] for url in (x.url, f"{tmp_path}/a.ome.zarr/0")} == {4}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_our_attribute_misleads_nobody(tmp_path):
    pool = dn.Cluster(tmp_path, backend="zarr").create_pool("p")
    x = pool.create_dataset("x.zarr", data=DATA, compression="zstd")
    for codec in (zarr.codecs.BloscCodec(), zarr.codecs.ZstdCodec()):
        how = {"attributes": dict(by_zarr(x.url).attrs), "compressors": codec, "overwrite": True}
        zarr.create_array(tmp_path / "mine", data=DATA.astype("f4") / 2, **how)
        assert_same(dn.open(tmp_path / "mine")[...], DATA.astype("f4") / 2)
        assert not dn.open(tmp_path / "mine").attrs
    with pytest.raises(IsADirectoryError, match="is a pool or a dataset"):
        x.export(x.url, overwrite=True)
    zarr.open_group(tmp_path / "p", mode="a")
    with pytest.warns(match="not recognized"):
        zarr.consolidate_metadata(tmp_path / "p")
    x.apply(lambda block: block / 2, dtype="f4")
    assert_same(dn.open(tmp_path / "p")[...], x[...])


def test_a_users_chunk_that_is_written_again_is_read_again(tmp_path):
    """Each of these chunks ends in a checksum of itself."""
    for codec in (zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()):
        array = zarr.create_array(tmp_path, shape=(32, 32), dtype="u1", compressors=codec, overwrite=True)
        opened = dn.open(tmp_path)
        for seed in range(3):
            array[...] = data = np.random.default_rng(seed).integers(0, 256, (32, 32), "u1")
            dn.mpi_barrier()  # On a network file system, a chunk may otherwise be a second old.
            assert_same(opened[0, :4], data[0, :4])
