import pytest
from hypothesis import settings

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
