"""Zarr, in folders and on S3: users' arrays, our exports, and the arrays of the `zarr` backend."""
