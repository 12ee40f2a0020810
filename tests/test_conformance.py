import os

import pytest

from dosna_like.testing import BackendSuite

pytestmark = pytest.mark.collective


class TestHDF5(BackendSuite):
    backend, resumable = "hdf5", True


class TestMemory(BackendSuite):
    backend, resumable, persistent = "memory", True, False


class TestZarr(BackendSuite):
    backend, resumable, examples = "zarr", True, int(os.environ.get("TEST_EXAMPLES", 30)) // 2


class TestS3(TestZarr):
    examples = TestZarr.examples // 2

    @pytest.fixture
    def location(self, bucket):
        return bucket
