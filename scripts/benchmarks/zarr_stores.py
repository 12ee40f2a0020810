"""Writing and reading Zarr, in a folder and on S3. All use Blosc with zstd and shuffle, and CRC-32C."""

import atexit
import functools
import os
import subprocess
import sys
import uuid

import numpy as np

import dosna_like as dn
from benchmarks.harness import OURS, OUT, Contender, Job
from benchmarks.storing import CHUNKS, SHAPE, volume

BLOSC = {"cname": "zstd", "clevel": 2, "shuffle": "shuffle", "typesize": 2, "blocksize": 1 << 19}


def ours(place, data):
    with dn.Cluster(place, backend="zarr", sync=False) as cluster:
        cluster.create_pool("p").create_dataset("x", data=data, chunks=CHUNKS, compression="zstd")
    return dn.Cluster(place, backend="zarr", mode="r")["p"]["x"][...]


def by_tensorstore(place, data):
    import tensorstore

    kvstore = {"driver": "file", "path": os.path.abspath(place)}
    if place.startswith("s3://"):
        kvstore = {"driver": "s3", "bucket": "test", "path": place.removeprefix("s3://test/") + "/"}
        kvstore |= {"endpoint": os.environ["AWS_ENDPOINT_URL"], "aws_region": "us-east-1"}
        kvstore |= {"aws_credentials": {"type": "environment"}}
    grid = {"name": "regular", "configuration": {"chunk_shape": CHUNKS}}
    codecs = [{"name": "bytes"}, {"name": "blosc", "configuration": BLOSC}, {"name": "crc32c"}]
    metadata = {"shape": SHAPE, "data_type": "uint16", "chunk_grid": grid, "codecs": codecs}
    spec = {"driver": "zarr3", "kvstore": kvstore, "context": {"file_io_sync": False}}
    array = tensorstore.open(spec | {"metadata": metadata}, create=True).result()
    array.write(data, can_reference_source_data_indefinitely=True).result()
    return tensorstore.open(spec).result().read().result()


def by_zarr(place, data, settings=(("async.concurrency", 32),)):
    import zarr

    options = {"storage_options": {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}} if "://" in place else {}
    with zarr.config.set(dict(settings)):
        codecs = [zarr.codecs.BloscCodec(**BLOSC), zarr.codecs.Crc32cCodec()]
        zarr.create_array(place, shape=SHAPE, dtype="u2", chunks=CHUNKS, compressors=codecs, **options)[:] = (
            data
        )
        return zarr.open_array(place, mode="r", **options)[...]


def by_zarrs(place, data):
    return by_zarr(place, data, {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def in_a_folder(work):
    return Contender(lambda: functools.partial(work, f"{OUT}/x", volume(True)))


def on_s3(work, delay):
    def begin():
        if delay:
            port = os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]
            command = [sys.executable, "-m", "benchmarks.delaying", port, str(delay)]
            relay = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            atexit.register(relay.kill)
            os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{int(relay.stdout.readline())}"
        data = volume(True)
        return lambda: work(f"s3://test/{uuid.uuid4().hex}", data)

    return Contender(begin, beside=("on-s3",))


def _job(name, work, least, contenders):
    return Job(
        name, work, least, dict, lambda found: np.testing.assert_array_equal(found, volume(True)), contenders
    )


JOBS = [
    _job(
        "zarr",
        "write and read 384³ uint16 in 64³ chunks, in a folder",
        1,
        {OURS: in_a_folder(ours), "TensorStore": in_a_folder(by_tensorstore), "zarrs": in_a_folder(by_zarrs)},
    ),
    *(
        _job(
            f"s3{late}{suffix}",
            f"the same on MinIO{words}",
            least,
            {OURS: on_s3(ours, delay), peer: on_s3(work, delay)},
        )
        for late, words, delay in [("", "", 0), ("-20ms", ", with 20 ms of delay", 0.02)]
        for suffix, peer, work, least in [
            ("", "zarr-python", by_zarr, 1),
            ("-tensorstore", "TensorStore", by_tensorstore, 0.8),
        ]
    ),
]
