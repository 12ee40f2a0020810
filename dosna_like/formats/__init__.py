"""File formats: read-only sources over users' files, and the writers behind export.

`dn.open` gives the values that the format's own library gives, except where this text says otherwise.
Whatever a reader or an export leaves out is named in a `DataWarning`. TIFF needs `tifffile`, MRC `mrcfile`,
Zarr `zarr`, and rare filters of HDF5 `hdf5plugin`.

- A truncated file, or a header that claims absurd sizes, raises `CorruptDataError` and allocates nothing.
- A filter, codec or extension of Zarr that is not installed raises an `OSError` that names it, or
  `ImportError` if `hdf5plugin` is absent.
- A file that is compressed as a whole, as `.map.gz` is, raises `ValueError`. Decompress it first.
- Pickled objects in `.npy` or Zarr raise `TypeError`, and are never loaded.

Joining files
-------------

Three files of shape (8, 9) give (3, 8, 9) with `join="stack"`, and (24, 9) with `join="rows"`. By default,
2-D arrays, scalars and single TIFF images of any number of bands are stacked, and all else is joined by rows.
Among TIFF or MRC stacks, a file that holds a single frame is one row.

A list keeps its order. In a glob's natural order each run of digits counts as a whole number, which puts
`z1.5` before `z1.25`; a warning says when decimals or minus signs give another order. A file of another shape
or type, or with other `units`, is named in an error. Tens of thousands of files work within the usual limit
of 1,024 open files, and under `ulimit -v`.

Reading HDF5
------------

MATLAB's axes are reversed, as in h5py. A virtual dataset converts its sources as HDF5 does, so numbers that
do not fit are clamped. One of unlimited extent raises `ValueError`; open its source files. Linked files are
also sought under HDF5_EXT_PREFIX, and virtual sources under HDF5_VDS_PREFIX. A missing one raises an
`OSError` that names it, where h5py may give zeros.

A field NAME of an NXdata group reads as `(stored + NAME_offset) * NAME_scaling_factor`. The older `offset`
and `scaling_factor` count for the signal alone. Each may be a number, or an array for each frame or pixel.
The result is at least float32, but an offset of 0 with a factor of 1 keeps the stored type. The field of a
signal's errors is scaled only by fields of its own.

Reading netCDF and xarray's Zarr
--------------------------------

netCDF may be of version 4, or classic, also with 64-bit offsets or data. Without a key, it gives the only
variable that is not the coordinates or the bounds of another. A key that names a dimension without a variable
raises `DatasetNotFoundError`. Records that were never written hold the fill value.

A variable has the values and the type that xarray gives with `decode_times=False`. So `scale_factor`,
`add_offset` and `_Unsigned` are applied, and cells that equal `_FillValue` or `missing_value` become NaN.
Those attributes are then gone, and `valid_range`, `valid_min` and `valid_max` are unpacked. Each file of a
join is decoded by its own. For a Zarr 2 array in a group that has `_ARRAY_DIMENSIONS`, the `fill_value`
counts as missing too. Such attributes are not applied in plain HDF5, in OME-Zarr or in a store.

Reading TIFF and MRC
--------------------

- The key of a TIFF is the number or the name of a series.
- Strips or tiles that a sparse TIFF omits read as `GDAL_NODATA`, or else as 0.
- If the pages are whole, but the description calls for another number of them, they are read without the
  description, with a warning. ImageJ's smaller count stands for one uncompressed block.
- One file of an OME, Micro-Manager or NDTiff set gives its own pages, with a warning, and a glob joins the
  pages of all. With a key, one file of an OME set gives that series of the whole set.
- Mode 0 of an MRC file that has IMOD's stamp, without the flag for signed bytes, reads as uint8, where
  mrcfile gives int8.

Files that change
-----------------

- What an HDF5 writer in SWMR mode has flushed is read. With h5py 3.12, some layouts raise `OSError` instead.
- If this process has an HDF5 file open for writing, it is read through that handle, with what is not yet
  flushed.
- If another process has it open for writing without SWMR, reading compressed data raises `OSError`, since the
  index on disk can lead to other chunks. Other data is read as the file holds it. If that process takes no
  locks, or was killed, compressed data is read too, with a warning.
- A file that is truncated, even during a read, raises `CorruptDataError`.
- After a file is overwritten in place, as by `np.save`, reads give the new values or raise. A read that is
  under way can mix old and new.

Fast paths
----------

Only these layouts are read directly, on all threads. Every other goes through the format's library on one
thread at a time: h5py opens the file for each read, and tifffile decodes whole pages.

- Contiguous HDF5 whose bytes are NumPy's, and lie in the file itself.
- Chunked HDF5 of such bytes, with at most one each of shuffle, Fletcher-32 and a compression: gzip, zstd,
  LZ4, LZF, bitshuffle, or Blosc without Snappy. Edge chunks must be filtered like the rest, and the file must
  have no image of the metadata cache. Any index will do, except an extensible array whose unlimited axis is
  not the first, and an implicit one whose later axes can grow.
- TIFF that is one uncompressed block, or whose pages are in one file and all cut into the same strips or
  tiles.
- Zarr of numbers in either byte order and any order of axes, with at most one of Blosc without Snappy, zstd,
  gzip, zlib and LZ4, then perhaps CRC-32C, and no other filters. It may have shards.
- All of `.npy`, MRC and classic netCDF.

Files are read with `pread`, and are never mapped into memory. Runs of bytes that lie within 16 KiB of each
other share a call, and each further call takes a microsecond or two. A loader that takes patches or short,
scattered rows keeps an uncompressed array whole in its cache, if it fits there.

What exports keep
-----------------

- `.h5` and `.hdf5` keep all attributes but nested ones, the chunks and the compression. A compression that we
  do not write becomes gzip. They also keep float16 and long doubles, on which the netCDF4 package crashes.
- `.nxs` does the same, as the default NXdata signal. A short key goes under `/entry/data`.
- `.nc` keeps attributes of text and real numbers. Any compression becomes gzip, float16 becomes float32, and
  a mask becomes bytes that xarray reads as a mask. Text, structures and long doubles are refused.
- `.npy` keeps no attributes and no geometry.
- `.tif`, `.tiff`, `.ome.tif` and `.ome.tiff` are uncompressed, and BigTIFF when needed. A mask becomes uint8,
  with 0 and 1.
- `.mrc` keeps the attributes `voxel_size` and `origin`. It takes int8, int16, uint16, float16, float32 and
  complex64. uint8 is widened to uint16, and a mask becomes int8. The header has the statistics of real,
  finite data.
- `.zarr` is of version 3, with Blosc, zstd and CRC-32C. Long doubles and array fields are refused. A key
  other than "data" puts the array in a group.
- `.ome.zarr` has the dataset's chunks, with Blosc and zstd, and reads the input once for all levels. A mask
  becomes uint8.

TIFF and Zarr keep attributes as JSON, also nested ones. That turns complex numbers and raw bytes into text,
and in Zarr NaN and the infinities become "NaN", "Infinity" and "-Infinity".

Geometry in files
-----------------

Where a format needs names that are missing, the last axes become x, y, z, c and t, in that order. Image
formats give units by their long names, such as "micrometer", and understand the usual symbols. Metadata that
cannot be read gives no geometry and a warning, and the data still opens.

- MRC has the voxel size in angstrom, the order of the axes, and the origin, or else the start. Axes that are
  not in their file's order are written as x, y and z by position. The skewed cell of a crystallographic map
  survives until its axes are reordered, flipped or dropped, which warns.
- OME-TIFF has the axes, the physical sizes, the time increment, the planes' positions and times, and the
  names of channels. It is written with axes that end in y, x and s, and a size needs a unit.
- Other TIFF gives the axes, the spacing, the origin and the resolution tags. An export is an ImageJ
  hyperstack if ImageJ has the type and the order `tzcyxs`, no axis has length 1, and the file is under 4 GiB.
  Otherwise it has plain pages, with the resolution. Three or four samples are RGB.
- OME-Zarr is read in versions 0.1 to 0.6, at every level, with the types of axes and the names of channels;
  in 0.6, the image's own coordinate system counts. It is written in version 0.5, with time first, then
  channels, then space. That has no place for uneven positions, or for units other than of length and time.
- netCDF, HDF5 and Zarr have dimensions, dimension scales or `dimension_names`, with their coordinate
  variables. Even steps give a scale and an offset. A Zarr array that is in no group gets only the names.
- NeXus gives the axes of NXdata in each of their forms, also behind links, for every signal and its errors.
  An export has a field for each axis whose positions are known.

Exports other than MRC and OME-Zarr also hold the whole geometry as JSON, so it comes back exactly. That JSON
only adds to the format's own metadata, and is ignored once another program has made the two disagree. Viewers
have no place for the negative scale of a flipped axis, so they get its size, with a warning.
"""
