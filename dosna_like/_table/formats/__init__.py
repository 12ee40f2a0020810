"""Tables in files, and in the types of other libraries.

Tables come from and go to HDF5, Parquet, pandas, Arrow and Awkward. The packages pandas, pyarrow and awkward
are optional, and each is imported only when it is used.

Tables in HDF5
--------------

What lies under `group` decides the columns:

- Each dataset is a column, and so is each field of a compound dataset. Numbers of variable length are a
  ragged column.
- An LH5 table has flat, ragged, Boolean and text columns. Waveforms in `radware_sigcompress` or
  `uleb128_zigzag_diff` decode to int32.
- A PyTables table has a column for each field, with its Booleans. What pandas' `to_hdf` wrote is refused,
  since it needs unpickling.
- A larcv3 sparse tensor has `id` and `value`, which are ragged by event and projection, and
  `number_of_voxels`. Sparse clusters are ragged by cluster too. Particles have a column for each field, such
  as `pdg` and `vtx.x`, which is ragged by event.

Text reads as `bytes`, also if it was `str` when it was exported. The cut language compares either kind with
the other, but NumPy does not, so a function must ask `rows["name"] == b"a"`.

Files of many small tables open quickly, because h5py interprets only the first dataset of each type and
compression. It lists only groups that are newer than its default format. It does open each dataset, which
takes about a millisecond, in these cases:

- The file has a user block, is open for writing, or has changed since the table was opened.
- The dataset is behind a soft or external link, has a committed type, or has no fast path.
- It has more than 4,096 chunks, or it is in HDF5's 1.10 format and can grow along a later axis.

An export has the LH5 layout, which the LEGEND packages read; for zstd and lz4 they need `hdf5plugin`.
Waveforms are written decoded. Text is UTF-8 of one width. If a few strings of more than 64 bytes would make a
column over four times as large, its strings have variable lengths instead, and read as an array of `bytes`
objects. `.csv` and `.tsv` are refused, since text loses types and ragged columns.

Parquet
-------

`Table.open` knows a Parquet file by its content, and decodes only the row groups and columns that a read
needs. An export to `.parquet` or `.pq` has row groups of up to 131,072 rows, and no `group`.

A folder may be as Spark, Hive and Arrow write it; their names that begin with `_` or `.` are skipped. For a
folder, a glob or a list, the folders like `run=1` that lie directly above the files become columns: of
integers if all are, and else of text. Where the files differ in a column's type, as those of pandas do around
missing values, it gets the type that Arrow promotes them to. The folder of a Delta Lake or Hudi table is
refused, since its files also hold deleted rows.

pandas, Arrow and Awkward
-------------------------

`Table(x)` takes a DataFrame, an Arrow table or record batch, or an Awkward record array. Their single columns
serve as values in a mapping and in `with_columns`. Numbers may share memory with their source. Lists in
pandas, and text or missing values in Awkward, need pyarrow. Their types arrive as follows:

- A struct or a record gives nested columns, also within a list. A map gives the ragged columns `key` and
  `value` under its name.
- A tensor gives further axes, in their logical order, and a category gives its values.
- A decimal becomes int64 if it is whole and has up to 18 digits, and else the nearest float64.
- A time with a zone becomes UTC, and Arrow and Parquet get the zone back. A time of day becomes a duration.
- A null is a missing value, which all these libraries get back.
- An index of pandas becomes a column if it has a name.
- A type that has no form in NumPy, such as a union, raises `TypeError`.

On the way out, Arrow, Parquet and pandas get a `Ragged` as one of Arrow's lists, and further axes as lists of
a fixed size. Arrow's lists, strings and binaries are the large ones, and the units are a field's metadata
`units`. Awkward gets `var * ...`, regular axes, and the parameter `units`.
"""
