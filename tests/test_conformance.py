import pytest

from dosna_like.testing import BackendSuite

pytestmark = pytest.mark.collective


class TestHDF5(BackendSuite):
    backend, resumable = "hdf5", True


class TestMemory(BackendSuite):
    backend, resumable, persistent = "memory", True, False


class TestZarr(BackendSuite):
    backend, resumable = "zarr", True


class TestS3(BackendSuite):
    backend, resumable = "zarr", True

    @pytest.fixture
    def location(self, bucket):
        return bucket
