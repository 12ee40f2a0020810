"""What is particular to S3, on a real server. scripts/test-s3 starts one; without it these tests skip."""

import itertools
import json
import os
import pickle
import random
import shlex
import subprocess
import threading
import time
import uuid
from concurrent import futures

import numpy as np
import pytest
import scipy.ndimage
import zarr
from hypothesis import settings

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._cli import main
from dosna_like.formats.zarr.s3_store import BucketStore
from dosna_like.io.s3 import pace
from dosna_like.io.s3.objects import S3Blobs, Server
from dosna_like.testing._examples import assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from tests.io.faulty_proxy import FAULTS, faulty_proxy
from tests.support import on_root, run

collective = pytest.mark.collective
DATA = values((12, 10), "u2")


def blobs(url):
    return S3Blobs(url, Server())


def upload(folder, url):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        blobs(url).put(str(path.relative_to(folder)), path.read_bytes())


@pytest.fixture
def proxy(bucket, monkeypatch):
    monkeypatch.setenv("DOSNA_LIKE_S3_TIMEOUT", "1")
    with faulty_proxy() as proxy:
        yield proxy


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_change_no_result(bucket, proxy, monkeypatch, fault):
    """Each object's first, third and so on request fails; a stall takes longer, so it comes less often."""
    monkeypatch.setattr(pace, "_SLOWEST", 200)
    counts = {}

    def every_other(method, path, headers):
        count = next(counts.setdefault((method, path), itertools.count()))
        return (
            fault if count % 2 == 0 and (fault != "stall" or (path.endswith("c/0/0") and not count)) else None
        )

    proxy.fault = every_other
    with dn.Cluster(bucket, endpoint_url=proxy.url) as cluster:
        pool = cluster.create_pool("p")
        x = pool.create_dataset("x", data=DATA, chunks=(6, 10), compression="zstd")
        x.apply(lambda block: block + 1)
        x[3, 2:5], x.attrs["a"] = 0, 1
        pool.rename("x", "y")
        x.export(f"{bucket}/e.zarr", endpoint_url=proxy.url)
        expected = DATA + 1
        expected[3, 2:5] = 0
        assert_same(dn.open(f"{bucket}/e.zarr", endpoint_url=proxy.url)[...], expected)
        assert list(pool) == ["y"] and pool.cleanup() == []


@pytest.mark.parametrize("fault", ["500", "drop", "cut", "404"])
def test_a_lasting_fault_names_the_url_and_never_reads_as_the_fill_value(bucket, proxy, monkeypatch, fault):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    with dn.Cluster(bucket, endpoint_url=proxy.url) as cluster:
        pool = cluster.create_pool("p")
        x = pool.create_dataset("x", data=DATA, chunks=4)
        proxy.fault = lambda method, path, headers: fault if path.endswith("c/1/1") else None
        for read in (lambda: x[...], x.sum, lambda: dn.open(x.url, endpoint_url=proxy.url)[5]):
            with pytest.raises(OSError, match=f"{x.url}/c/1/1"):
                read()
        if fault != "cut":  # The reply to a write is empty.
            with pytest.raises(OSError, match="c/1/1"):
                x.load(DATA + 1)
        proxy.fault = lambda *_: None
        assert_same(x[...], DATA)
        assert pool.cleanup() == []


def write_in_every_way(url, **server):
    with dn.Cluster(url, **server) as cluster:
        x = cluster.create_pool("p").create_dataset("x", data=DATA, chunks=(6, 10))
        with futures.ThreadPoolExecutor(4) as threads:  # They race for one chunk.
            list(threads.map(lambda column: x.__setitem__((0, column), 7), range(10)))
        x.attrs["a"] = 1
        x.export(f"{url}/e.zarr", **server)
    assert_same(dn.open(f"{url}/e.zarr", **server)[...], np.where(np.arange(12)[:, None], DATA, 7))


@collective
def test_a_server_that_allows_50_requests_a_second_only_slows_a_job(bucket, proxy):
    taken, refused, lock = [], [], threading.Lock()

    def limited(*_):
        with lock:
            now = time.monotonic()
            is_over = len(taken) >= 10 and taken[-10] > now - 0.2
            (refused if is_over else taken).append(now)
        return "throttle" if is_over else None

    proxy.fault, data = limited, values((100, 4), "u2")
    with dn.Cluster(bucket, endpoint_url=from_all_ranks(proxy.url)[0]) as cluster:
        x = cluster.create_pool("p").create_dataset("x", data=data, chunks=(1, 4))
        assert x.sum() == data.sum()
    assert not dn.mpi_is_root() or 0 < len(refused) < len(taken)


def test_a_server_that_answers_503_for_15_seconds_only_slows_a_job(bucket, proxy, monkeypatch):
    monkeypatch.delenv("DOSNA_LIKE_S3_TIMEOUT")
    refused, data = [], values((100, 4), "u2")

    def down(method, path, headers):
        if time.monotonic() < refused[0] + 15 if refused else "/c/" in path:
            refused.append(time.monotonic())
            return "503"
        return None

    proxy.fault = down
    with dn.Cluster(bucket, endpoint_url=proxy.url) as cluster:
        assert_same(cluster.create_pool("p").create_dataset("x", data=data, chunks=(1, 4))[...], data)
    assert 0 < len(refused) < 100  # 24 senders that each backed off alone would send over 200.


def test_cephs_conditional_writes(bucket, proxy):
    def ceph(method, path, headers):
        if method == "PUT" and '"' in headers.get("If-Match", ""):
            return "412"
        if method == "PUT" and path.endswith("c/1/0") and path not in raced:  # Neither writer has won.
            raced.add(path)
            return "409" if "If-None-Match" in headers else None
        return "409 for 412" if method == "PUT" else None

    proxy.fault, raced = ceph, set()
    write_in_every_way(bucket, endpoint_url=proxy.url)


def new_bucket(**options):
    from botocore import session

    client, name = session.Session().create_client("s3"), uuid.uuid4().hex
    client.create_bucket(Bucket=name, **options)
    return client, name


def test_a_bucket_with_object_lock(proxy):
    """MinIO keeps the versions and checks the sums, but only AWS insists on them."""
    client, name = new_bucket(ObjectLockEnabledForBucket=True)
    rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    client.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=rule)
    proxy.fault = lambda method, path, headers: (
        method == "PUT" and not (headers["Content-MD5"] or headers["x-amz-copy-source"]) and "no checksum"
    )
    write_in_every_way(f"s3://{name}/store", endpoint_url=proxy.url)


@pytest.mark.parametrize("version", [2, 3])
def test_a_bucket_that_may_be_read_but_not_listed(proxy, tmp_path, version):
    """MinIO refuses the listing, but only AWS hides that an object is absent."""
    proxy.fault, server = lambda *_: "403 for 404", {"endpoint_url": proxy.url, "anonymous": True}
    client, name = new_bucket()
    right = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{name}/*",
    }
    client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [right]}))
    array = zarr.create_array(
        tmp_path, name="a", shape=(24, 10), dtype="u2", chunks=(6, 10), zarr_format=version
    )
    array[:12] = DATA
    (tmp_path / "a/.zattrs").unlink(missing_ok=True)
    upload(tmp_path, url := f"s3://{name}/g.zarr")
    for x in (dn.open(f"{url}/a", **server), dn.open(url, "a", **server)):
        assert_same(x[:12], DATA)
        assert not x.attrs and x.geometry is None
        with pytest.raises(PermissionError, match=r"denied.*may be absent.*s3:ListBucket"):
            x[12]


def test_a_listing_tells_an_absent_chunk_from_one_that_is_denied(bucket, proxy):
    x = dn.Cluster(bucket).create_pool("p").create_dataset("x", 4, "i4", chunks=2, fillvalue=5)
    x[:2] = 1
    proxy.fault = lambda method, path, headers: "403" if "/c/" in path.partition("?")[0] else None
    reader = dn.open(x.url, endpoint_url=proxy.url)
    assert reader[3] == 5
    with pytest.raises(PermissionError, match=r"c/0 .* is denied"):
        reader[0]


def test_https(bucket, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out trusted -subj /CN=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    (tmp_path / "both").write_text((tmp_path / "key").read_text() + (tmp_path / "trusted").read_text())
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    with faulty_proxy(tmp_path / "both") as proxy:
        with pytest.raises(OSError, match=r"cannot trust .*signed certificate\).*AWS_CA_BUNDLE"):
            dn.Cluster(bucket, endpoint_url=proxy.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "trusted"))
        with dn.Cluster(bucket, endpoint_url=proxy.url) as cluster:
            x, faults = cluster.create_pool("p").create_dataset("x", data=DATA, chunks=4), ["garble"] * 5
            proxy.fault = lambda method, path, headers: faults.pop() if faults and "c/1/1" in path else None
            with pytest.raises(OSError, match=f"3 times on {x.url}/c/1/1.*SSLError"):
                x[...]
            assert_same(x[...], DATA)
            assert not faults


@pytest.mark.parametrize(("fault", "verb"), [("no conditions", "ignores"), ("412", "refuses")])
def test_a_server_without_conditions_is_only_read(bucket, proxy, fault, verb):
    dn.Cluster(bucket).create_pool("p").create_dataset("x", data=DATA)
    proxy.fault = lambda method, path, headers: (
        fault if method == "PUT" and ("If-Match" in headers or "If-None-Match" in headers) else None
    )
    with dn.Cluster(bucket, endpoint_url=proxy.url) as cluster:
        x = cluster["p"]["x"]
        for write in (
            lambda: cluster.create_pool("q"),
            lambda: x.copy("y"),
            lambda: x.__setitem__(..., 0),
            lambda: x.export(f"{bucket}/e.zarr", endpoint_url=proxy.url),
        ):
            with pytest.raises(OSError, match=f"{verb} conditional writes"):
                write()
        assert_same(x[...], DATA)


def test_many_requests_are_under_way_whatever_the_threads(bucket, proxy, monkeypatch):
    monkeypatch.delenv("DOSNA_LIKE_S3_TIMEOUT")  # A request that is sent again would count twice.
    many, held, running = threading.Event(), [], []

    def slow(method, path, headers):
        if "/c/" in path:
            held.append(path)
            if len(held) >= 8:
                many.set()
            many.wait(2)
            held.remove(path)

    def alone(block):
        running.append(block)
        time.sleep(0.001)
        assert len(running) == 1
        return running.pop()

    with dn.Cluster(bucket, endpoint_url=proxy.url, threads=1) as cluster:
        proxy.fault, data = slow, values((32, 50), "f4")
        pool = cluster.create_pool("p")
        for call in (
            lambda: pool.create_dataset("x", data=data, chunks=(1, 50)),
            lambda: pool["x"][...],
            lambda: pool["x"][::2, 3],
            lambda: pool["x"].lazy[1:, ::2][...],
            lambda: pool["x"].__setitem__(np.s_[:, 0], 1),
            lambda: pool["x"].reduce(alone, lambda a, b: a),
            lambda: list(dn.Loader(pool["x"], 16, shuffle=True)),
        ):
            many.clear()
            call()
            assert many.is_set()


def test_mistakes_are_named_and_no_key_shows(bucket, monkeypatch, tmp_path):
    x = dn.Cluster(bucket).create_pool("p").create_dataset("x", data=DATA)
    shown = [repr(x), repr(vars(x._slot.get())), str(pickle.dumps(x))]
    shown += [str(blobs(bucket).get(key).data) for key in blobs(bucket).keys()]  # noqa: SIM118

    def refused(error, words, call, *arguments, **options):
        with pytest.raises(error, match=words) as caught:
            call(*arguments, **options)
        shown.append(f"{caught.value!r} {caught.value.__cause__!r}")

    for call in (dn.Cluster, dn.open, x.export):
        refused(FileNotFoundError, "there is no bucket for s3://absent", call, "s3://absent/a.zarr")
        refused(PermissionError, "access to .* is denied", call, f"{bucket}/a.zarr", anonymous=True)
        refused(ValueError, "cannot hold keys", call, "s3://testkey:test/testsecret@test/a.zarr")
        refused(
            ValueError,
            "cannot hold keys",
            call,
            "s3://test/a.zarr",
            endpoint_url="http://testkey:x@127.0.0.1",
        )
        refused(ValueError, "cannot hold keys", call, "S3://testkey:testsecret@test/a.zarr")
        refused(ValueError, "cannot hold keys", call, f"{bucket}/a.zarr", endpoint_url="testkey:x@127.0.0.1")
        refused(ValueError, "which S3 does not resolve", call, f"{bucket}/../a.zarr")
    refused(ValueError, "are for s3:// URLs", x.export, tmp_path / "a.zarr", anonymous=True)
    refused(ValueError, "only .zarr and .ome.zarr", x.export, f"{bucket}/a.h5")
    refused(FileNotFoundError, "no store at", dn.Cluster, f"{bucket}/absent", mode="r")
    refused(FileNotFoundError, "no Zarr array or group", dn.open, f"{bucket}/absent/a.h5")
    refused(KeyError, "did you mean 'x'", dn.open, f"{bucket}/p/xx")
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
        monkeypatch.setenv(name, os.environ[name] + "2")
        refused(PermissionError, "keys for .* are wrong", dn.Cluster, bucket)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    refused(PermissionError, "there are no keys", dn.Cluster, bucket)
    assert not [text for text in shown if "testkey" in text or "testsecret" in text]


def test_names_stay_within_the_prefix(bucket):
    before = set(blobs("s3://test").entries())
    with dn.Cluster(f"{bucket}/store") as cluster:
        for name in ["%2e%2e", "a?b#c", "a+b c&", "zarr.json", "é\t*"]:
            cluster.create_pool(name).create_dataset(name, data=[len(name)])
            assert name in cluster and cluster[name][name][0] == len(name)
        for name in ["..", "../x", "/x", ""]:
            with pytest.raises(ValueError, match="cannot name"):
                cluster.create_pool(name)
        assert blobs(bucket).entries() == ["store/"] and len(set(blobs("s3://test").entries()) - before) <= 2
        pool = blobs(f"{bucket}/store/%2e%2e")
        catalog = json.loads(pool.get("zarr.json").data)
        catalog["attributes"]["dosna_like_pool"]["datasets"]["x"] = "../zarr.json"
        pool.put("zarr.json", json.dumps(catalog).encode())
        with pytest.raises(dn.CorruptDataError, match="not of the pool"):
            cluster["%2e%2e"].del_dataset("x")


def test_listings_of_more_than_a_page(bucket):
    pool, done = dn.Cluster(bucket).create_pool("p"), []

    def run(failing):
        def block(region):
            done.append(1 // (region[0].start != failing))
            return np.arange(region[0].start, region[0].stop)

        return pool.generate("x", 1050, "i2", block, chunks=1, blocks=10, resume="trust")

    with pytest.raises(dn.CollectiveError):
        run(1040)
    x = run(-1)
    assert len(done) == 105 and len(blobs(x.url).keys()) == 1051 and x[1000:].tolist() == [*range(1000, 1050)]
    x.delete()
    assert blobs(bucket).keys() == ["p/zarr.json"]


def test_a_live_draft_is_kept_and_a_silent_one_cannot_publish(bucket, monkeypatch):
    pool = dn.Cluster(bucket).create_pool("p")

    def block(code):
        return lambda region: [len(run(f"pool = dn.Cluster({bucket!r})['p']\n{code}").stdout)]

    monkeypatch.setenv("DOSNA_LIKE_S3_LEASE", "3")
    rival = """
try:
    pool.generate("x", 1, "i4", len, resume=True)
except dn.AlreadyExistsError:
    print(end="refused" + "".join(pool.cleanup()))
"""
    assert pool.generate("x", 1, "i4", block(rival), resume=True)[0] == len("refused")
    with pytest.raises(FileNotFoundError, match="has been replaced or deleted"):
        pool.generate("y", 1, "i4", block("os.environ['DOSNA_LIKE_S3_LEASE'] = '-1'; pool.cleanup()"))
    assert list(pool) == ["x"]


def test_a_write_in_place_tries_conditions_where_cleanup_looks(bucket, monkeypatch):
    with dn.Cluster(bucket) as cluster:
        dataset, tried = cluster.create_pool("p").create_dataset("x", data=DATA), []
        monkeypatch.setattr(S3Blobs, "check_conditions", lambda self: tried.append(self.url))
        dataset[0] = 1
    assert tried[0].endswith("/p")


@collective
def test_work_on_s3_keeps_its_scratch_elsewhere(bucket, monkeypatch, folder):
    data, puts, put = values((20, 18, 16), "f4"), [], S3Blobs.put
    monkeypatch.setattr(S3Blobs, "put", lambda self, *given: puts.append(self.url) or put(self, *given))
    monkeypatch.setenv("DOSNA_LIKE_SCRATCH", str(folder))
    with dn.Cluster(bucket) as cluster:
        x = cluster.create_pool("p").create_dataset("x", data=data, chunks=10, geometry=dn.Geometry("zyx"))
        labels, count = ndimage.label(ndimage.median_filter(x, size=3) > 55, "labels")
        expected = scipy.ndimage.label(scipy.ndimage.median_filter(data, 3) > 55)
        assert count == expected[1] and (labels[...] == expected[0]).all() and labels.geometry == x.geometry
        dn.mpi_barrier()
        with x.writer() as w:
            w.add(np.s_[3:12], 1)
        data[3:12] += dn.mpi_size()
        assert_same(x.map(np.negative, "y", blocks=7)[...], -data)
        assert not [url for url in puts if "scratch" in url]
        with pytest.raises(NotImplementedError, match="grows only in a writer"):
            x.copy("z", maxshape=(None, 18, 16)).append(data)


@collective
def test_exports_appear_whole_and_replace_only_zarr(bucket):
    url, data = f"{bucket}/a.ome.zarr", values((20, 24), "u2")
    dn.asdataset(data, chunks=8, geometry=dn.Geometry("yx", (2, 3))).export(url, levels=3)
    assert zarr.open_group(BucketStore(blobs(url)), mode="r")["2"].shape == (5, 6)
    assert dn.open(url, "1").geometry.scale == (4, 6)
    with pytest.raises(dn.AlreadyExistsError):
        dn.open(url).export(url)
    for target in (url, f"{bucket}/b.zarr"):
        with pytest.raises(dn.CollectiveError):
            dn.open(url).map(lambda block: 1 // 0, dtype="u2").export(target, overwrite=True)
    (dn.open(url).expr + 1).export(url, overwrite=True, levels=1)
    assert_same(dn.open(url)[...], data + 1)
    assert blobs(bucket).entries() == ["a.ome.zarr/"] and blobs(url).entries() == ["0/", "zarr.json"]
    on_root(lambda: blobs(bucket).put("c.zarr/notes.txt", b"mine"))
    with pytest.raises(IsADirectoryError, match="holds other objects"):
        dn.open(url).export(f"{bucket}/c.zarr", overwrite=True)


def test_a_kill_while_an_export_is_replaced_leaves_the_old_or_the_new(bucket):
    code = f"""
        import itertools
        from dosna_like.io.s3.objects import S3Blobs

        url, seen = {bucket!r} + "/a.zarr", set()
        for stop in itertools.count():
            dn.asdataset(np.ones(4), chunks=2).export(url, overwrite=True)
            if not (child := os.fork()):
                count = itertools.count()
                def dying(call):
                    return lambda *given: os._exit(9) if next(count) == stop else call(*given)
                for name in ("put", "copy", "delete"):
                    setattr(S3Blobs, name, dying(getattr(S3Blobs, name)))
                dn.asdataset(np.full(6, 2), chunks=2).export(url, overwrite=True)
                os._exit(0)
            killed = os.waitpid(child, 0)[1]
            seen.add(tuple(dn.open(url)[...].tolist()))
            if not killed:
                break
        assert seen == {{(1,) * 4, (2,) * 6}} and stop > 8
    """
    run(code, env={"DOSNA_LIKE_S3_LEASE": "1"})


@pytest.mark.parametrize("seed", range(settings.default.max_examples))
def test_users_arrays_read_as_in_zarr(bucket, tmp_path, seed):
    from tests.formats.generators.other_files import zarr_array

    with zarr_array(random.Random(seed), tmp_path) as case:
        upload(case.path, bucket)
        found = dn.open(bucket, case.key)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(found))[...], case.expected, strict=True)


def test_the_command_line(bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", DATA)
    server = f"--endpoint-url {os.environ['AWS_ENDPOINT_URL']}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    for line, words in [
        ("copy a.npy {}/store/p/x --chunks 5 --compression zstd --resume", "wrote"),
        ("copy a.npy {}/store/p/x --chunks 5 --compression zstd --resume", "done already"),
        ("filter maximum {}/store/p/x {}/m.zarr", "wrote"),
        ("copy {}/m.zarr m.npy", "wrote"),
        ("ls {}/store", "`-- x  12x10"),
        ("ls {}/store/p", "zstd"),
        ("ls {}/m.zarr", "12x10"),
        ("info {}/store/p::x", "5x5"),
        ("stats {}/store/p/x", str(DATA.max())),
        ("verify {}/store", "1 dataset read, no damage"),
        ("cleanup {}/store", "nothing to remove"),
    ]:
        assert main(shlex.split(f"{line.replace('{}', bucket)} {server}")) == 0, line
        assert words in capsys.readouterr().out, line
    assert_same(np.load("m.npy"), scipy.ndimage.maximum_filter(DATA, 3))


def test_the_demo(bucket, tmp_path):
    done = run(
        ["-m", "dosna_like", "demo", "--size", "48", "--chunks", "24", "--output", bucket], 2, cwd=tmp_path
    )
    assert "Both equal SciPy's" in done.stdout and "smooth" in dn.Cluster(f"{bucket}/store")["demo"]


@pytest.mark.parametrize("resumed", [False, True])
def test_a_job_that_wakes_after_another_took_over_changes_nothing(bucket, resumed):
    pool, url = dn.Cluster(bucket).create_pool("p"), f"{bucket}/p/x" if resumed else f"{bucket}/e.zarr"
    make = "pool.generate('x', 4, 'i8', func, chunks=1, resume='trust')"
    make = make if resumed else f"dn.asdataset(np.ones(4), chunks=1).map(func, dtype='i8').export({url!r})"
    other = f"pool, func = dn.Cluster({bucket!r})['p'], lambda _: [2]\nx = {make}\nif x: x[:] = 2"
    turns = iter([other])
    impatient = "from dosna_like.io.s3 import leases\nleases._term, leases.Lease._keep = lambda: -1, id\n"

    def func(_):
        for code in turns:
            run(impatient + code)
        return [1]

    with pytest.raises(FileNotFoundError, match="another job has"):
        eval(make, {"pool": dn.Cluster(bucket, threads=1)["p"], "func": func, "dn": dn, "np": np})
    assert dn.open(url)[:].tolist() == [2] * 4 and pool.cleanup() == []


def test_an_overwrite_that_fails_late_leaves_the_new_array(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    dn.asdataset(DATA).export(url := f"{bucket}/a.zarr")
    proxy.fault = lambda method, path, headers: "500" if "x-amz-copy-source" in headers else None
    with pytest.raises(OSError, match="the new array is whole at") as caught:
        dn.asdataset(DATA + 1).export(url, overwrite=True, endpoint_url=proxy.url)
    with pytest.raises(dn.AlreadyExistsError):
        dn.asdataset(DATA).export(url)
    dn.open(str(caught.value).split()[-1]).export(url, overwrite=True)
    assert_same(dn.open(url)[...], DATA + 1)
    assert blobs(url).entries() == ["c/", "zarr.json"]


def test_writes_to_a_pool_that_is_then_deleted_leave_nothing_to_flush(bucket):
    with dn.Cluster(bucket) as cluster:
        x = cluster.create_pool("p").create_dataset("x", (4,), "i4", chunks=2)
        x[0] = 1
        run(f"dn.Cluster({bucket!r}).del_pool('p')")
    assert blobs(bucket).keys() == ["p/zarr.json"]


def test_a_pool_is_deleted_although_the_reply_is_lost(bucket, monkeypatch):
    cluster, swap = dn.Cluster(bucket), S3Blobs.swap
    cluster.create_pool("p").create_dataset("x", data=DATA)
    monkeypatch.setattr(S3Blobs, "swap", lambda *given: swap(*given) and False)
    cluster.del_pool("p")
    assert blobs(bucket).keys() == ["p/zarr.json"]


def test_pools_and_users_groups_do_not_replace_each_other(bucket, tmp_path):
    cluster = dn.Cluster(bucket)
    x = cluster.create_pool("p.zarr").create_dataset("x", data=DATA)
    with pytest.raises(IsADirectoryError, match="is a pool or a dataset"):
        x.export(f"{bucket}/p.zarr", overwrite=True)
    zarr.create_array(tmp_path, name="a", data=DATA, zarr_format=2)
    upload(tmp_path, f"{bucket}/mine")
    with pytest.raises(FileExistsError, match="another program's Zarr"):
        cluster.create_pool("mine")
    assert_same(dn.open(f"{bucket}/mine")[...], x[...])
