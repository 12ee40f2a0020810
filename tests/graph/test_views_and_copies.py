"""Lazy views, and rechunking."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._graph import blocks
from dosna_like.base.grid import MIB
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, values
from tests.indexing.test_indexing import Sliceable
from tests.support import counting_decodes


@given(st.data())
def test_views_compose_like_numpy(data):
    array = values(data.draw(_examples.shapes(1)), "i4")
    view = dn.asdataset(Sliceable(array), chunks=data.draw(_examples.tiles(array.shape)))
    for _ in range(3):
        index = data.draw(_examples.indices(array.shape))
        expected = outcome(lambda: array[index])  # noqa: B023
        if isinstance(expected, type):
            with pytest.raises(IndexError):
                view.lazy[index]
            continue
        axes = data.draw(st.permutations(range(expected.ndim)))
        array, view = np.asarray(expected).transpose(axes), view.lazy[index].transpose(*axes)
        assert_same(view[...], array)
    index = data.draw(_examples.indices(array.shape))
    assert_same(outcome(lambda: view[index]), outcome(lambda: array[index]))


@pytest.mark.collective
def test_a_view_reads_nothing_yet_and_feeds_any_operation(pool):
    array, keys = values((9, 4, 5), "u2"), np.array([2, 1, 0, 0, 0, 1, 0, 0, 2])
    dataset = pool.create_dataset("x", data=array, chunks=(1, -1, -1), compression="gzip")
    with counting_decodes() as decoded:
        view = dataset.lazy[keys == 0].transpose(1, 0, 2)
    expected = array[keys == 0].transpose(1, 0, 2)
    assert decoded == [0] and view.shape == expected.shape
    assert_same(view.copy("y", chunks=(1, -1, -1))[...], expected)
    assert_same(view.map(np.add, "z", inputs=[view.lazy[0]])[...], expected + expected[0])
    assert_same(view.max(1), expected.max(1))
    with pytest.raises(TypeError, match="cannot be assigned to"):
        view[0] = 1


@pytest.mark.collective
def test_a_copy_moves_between_backends_and_converts(disk):
    array = values((6, 5), "u2")
    with dn.Cluster("m", backend="memory") as cluster:
        source = disk.create_dataset("x", data=array, chunks=2, compression="gzip", compression_opts=9)
        source.attrs["unit"] = "mm"
        held = source.copy("x", pool=cluster.create_pool("p"), dtype="f4", chunks=(1, 5))
        back = held.copy("y", pool=disk)
    assert_same(back[...], array.astype("f4"))
    assert (back.chunks, back.compression, back.compression_opts) == ((1, 5), "gzip", 9)
    assert dict(back.attrs) == {"unit": "mm"} and back.copy("z", compression=None).compression is None


@pytest.mark.collective
@pytest.mark.parametrize("transposed", [False, True])
def test_reslicing_decodes_each_chunk_a_few_times_in_bounded_memory(disk, monkeypatch, transposed):
    monkeypatch.setenv("DOSNA_LIKE_MEMORY", "24MiB")
    monkeypatch.setattr(blocks, "LARGEST", MIB)
    array = np.broadcast_to(values((64, 256, 1), "u2"), (64, 256, 2048))
    frames = disk.create_dataset("frames", data=array, chunks=(1, -1, -1), compression="lz4")
    source, chunks = (frames.transpose(1, 0, 2), (1, -1, -1)) if transposed else (frames, (-1, 1, -1))
    tracemalloc.start()
    with counting_decodes() as decoded:
        sinograms = source.copy("sinograms", chunks=chunks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert decoded == [64] and peak < 24 * MIB < array.nbytes
    assert_same(sinograms[..., 77], array[..., 77].T if transposed else array[..., 77])
    assert list(disk) == ["frames", "sinograms"] and disk.cleanup() == []
