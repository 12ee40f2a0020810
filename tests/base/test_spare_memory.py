"""Memory is given out again only when nothing can see it, and is freed when the run ends."""

import tracemalloc

import numpy as np
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._graph import blocks
from dosna_like.base import host
from dosna_like.ndimage._separable import Separable

FLOAT = np.dtype("f4")


def test_memory_is_reused_only_after_its_last_view():
    with host.reusing_memory():
        view = host.spare_array(1000, FLOAT)[10:].reshape(-1, 2).view("i4").T
        view[...] = 7
        other = host.spare_array(1000, FLOAT)
        other[...] = 0
        assert (view == 7).all()
        del view
        decoy = np.zeros(1000, FLOAT)  # It would get that memory, had it been freed.
        again = host.spare_array(1000, FLOAT)
        assert (again[10:].view("i4") == 7).all()
        assert not np.shares_memory(again, decoy)


def test_other_sizes_do_not_pile_up_and_nothing_outlasts_the_run():
    tracemalloc.start()
    try:
        with host.reusing_memory():
            for count in range(1_000_000, 1_000_020):
                assert host.spare_array(count, FLOAT).shape == (count,)
            assert 4_000_000 < tracemalloc.get_traced_memory()[0] < 8_000_000
        host.spare_array(1_000_000, FLOAT)
        assert tracemalloc.get_traced_memory()[0] < 4_000_000
    finally:
        tracemalloc.stop()


def test_filters_whose_results_are_alive_at_once_equal_scipys(monkeypatch):
    monkeypatch.setattr(blocks, "SMALLEST", 1)
    monkeypatch.setattr(Separable, "smallest_block", 1)
    a, b = np.random.default_rng(0).random((2, 200, 20, 70))
    x, y = (ndimage.gaussian_filter(dn.asdataset(each, chunks=(20, 20, 70)).expr, sigma=1) for each in (a, b))
    expected = scipy.ndimage.gaussian_filter(a, 1) - scipy.ndimage.gaussian_filter(b, 1)
    np.testing.assert_allclose((x - y).max(axis=2)[...], expected.max(axis=2), atol=1e-12)
    np.testing.assert_allclose(abs(x - y).sum(), abs(expected).sum())
