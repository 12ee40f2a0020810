"""HDF5 undoes our shuffle, for each way in which it is made."""

import h5py
import numpy as np
import pytest

import dosna_like as dn


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
@pytest.mark.parametrize("length", [4095, 4096, (1 << 17) + 3])
def test_h5py_reads_a_shuffled_chunk(tmp_path, dtype, length):
    data = np.frombuffer(np.random.default_rng(0).bytes(length * np.dtype(dtype).itemsize), dtype)
    pool = dn.Cluster(tmp_path, sync=False).create_pool("p")
    pool.create_dataset("x", data=data, chunks=length, compression="gzip")
    with h5py.File(tmp_path / "p/x.h5") as file:
        np.testing.assert_array_equal(file["data"][...], data)
