"""Reductions keep within `memory=`, and their bits do not depend on it."""

import itertools
import tracemalloc

import numpy as np
import pytest

import dosna_like as dn
from dosna_like._dataset.reducing import Reduction
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import shared_cache
from dosna_like.base.grid import KIB, MIB, whole
from dosna_like.testing._examples import assert_same


def with_peak(call, *arguments):
    shared_cache.reset()
    tracemalloc.start()
    try:
        return call(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.collective
def test_the_least_memory_gives_the_same_bits(disk, folder):
    array = np.random.default_rng(0).random((32, 256, 256), "f4")
    x = disk.create_dataset("x", data=array, chunks=(32, 64, 64))
    calls = [np.sum, np.std, np.argmax, np.median, lambda y: y.mean(axis=2), lambda y: y.histogram(9)[0]]
    with dn.Cluster(folder / "store", mode="r", memory="16MiB") as cluster:
        for call in calls:
            expected = call(x)
            found, peak = with_peak(call, cluster["pool"]["x"])
            assert_same(found, expected)
            assert peak < 16 * MIB
    assert_same(found, np.histogram(array, 9)[0])
    assert x.median() == np.median(array)


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "std", "max", "any", "argmin"])
def test_no_statistic_takes_more_than_its_plan_says(name):
    def two_blocks(method, block):
        return method.result(method.merge(*(method.of_block(block, whole(block.shape)) for _ in "ab")))

    for dtype, axis, skipna in itertools.product(["u1", ">f4", "c16"], [None, 0, 2], [False, True]):
        block = np.ones((2, 512, 300), dtype)[..., :256]
        node = Reduction(name, axis, skipna, True).of(ArraySource(block, block.shape))
        with np.errstate(all="ignore"):
            two_blocks(node.method(), block)  # It may compile a kernel.
            peak = with_peak(two_blocks, node.method(), block)[1]
        assert peak < node.leaf_bytes + 300 * KIB, (dtype, axis, skipna)  # NumPy has buffers of its own.
