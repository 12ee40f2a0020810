import dataclasses

import numpy as np
import pytest
from hypothesis import settings

import dosna_like as dn
from dosna_like._dataset.session import Context
from dosna_like._dataset.slots import Slot
from dosna_like.storage import Layout, Source
from dosna_like.testing import BackendSuite

pytestmark = pytest.mark.collective


class TestHDF5(BackendSuite):
    backend, resumable, examples = "hdf5", True, settings.default.max_examples


class TestMemory(BackendSuite):
    backend, resumable, persistent, examples = "memory", True, False, TestHDF5.examples


class TestZarr(BackendSuite):
    backend, resumable, examples = "zarr", True, TestHDF5.examples // 2


class TestS3(TestZarr):
    examples = TestZarr.examples // 2

    @pytest.fixture
    def location(self, bucket):
        return bucket


def test_a_source_may_be_a_dataclass():
    @dataclasses.dataclass
    class Constant(Source):
        layout: Layout

        def read_into(self, region, out):
            out[...] = self.layout.fillvalue

    layout = Layout((4, 5), np.dtype(int), (2, 5), np.int64(3))
    a, b = (dn.Dataset(Slot("x", Constant(layout)), Context()) for _ in range(2))
    assert (a + b).sum() == 120
