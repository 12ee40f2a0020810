"""The `hdf5` backend: a pool is a folder, and a dataset is one plain HDF5 file."""

from dosna_like_hdf5._store import HDF5Scratch, HDF5Store

__all__ = ["HDF5Scratch", "HDF5Store"]
