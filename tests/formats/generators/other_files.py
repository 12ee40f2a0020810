"""MRC, Zarr and .npy files, and joins of files of every format."""

import contextlib
import struct
import warnings

import h5py
import mrcfile
import numcodecs
import numpy as np
import tifffile
import zarr

from tests.formats.generators import Case, some_shape, some_values
from tests.formats.generators.tiff_files import some_coding

MRC_TYPES = ["i1", "i2", "u2", "f2", "f4", "c8"]
TYPES = ["?", "u1", "i2", ">u2", "i4", "u8", "f2", "f4", ">f8", "c8"]


def mark_as_imod(path, flags, order="<"):
    with open(path, "r+b") as file:
        file.seek(152)
        file.write(struct.pack(f"{order}2i", 1146047817, flags))


@contextlib.contextmanager
def mrc(random, folder):
    path, order = folder / "a.mrc", random.choice("<<>")
    array = some_values(random, some_shape(random, random.randint(2, 4)), order + random.choice(MRC_TYPES))
    with mrcfile.new(path) as file, warnings.catch_warnings(action="ignore"):  # Its statistics can overflow.
        file.set_data(array)
        if array.ndim == 3 and random.random() < 0.5:
            file.set_image_stack()
        if random.random() < 0.3:
            file.set_extended_header(np.ones(random.randint(1, 300), "u1"))
        order = file.header.mode.dtype.str[0]
    expected = mrcfile.read(path)
    if random.random() < 0.3:
        mark_as_imod(path, flags := random.randrange(16), order)
        expected = expected.view("u1") if expected.dtype == "i1" and not flags & 1 else expected
    if random.random() < 0.2:  # Old files have neither the mark nor a machine stamp.
        raw = path.read_bytes()
        path.write_bytes(raw[:208] + bytes(8) + raw[216:])
    yield Case(path, expected)


def some_zarr_options(random, shape, dtype):
    chunks = some_shape(random, len(shape), 6)
    options = {"chunks": chunks, "zarr_format": random.choice([2, 3])}
    if options["zarr_format"] == 2:
        codecs = [None, numcodecs.Zlib(), numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.LZ4()]
        options |= {"order": random.choice("CF"), "compressors": random.choice(codecs)}
        options["chunk_key_encoding"] = {"name": "v2", "separator": random.choice("./")}
        if dtype.kind in "iu" and dtype.isnative and shape and random.random() < 0.2:
            options["filters"] = [numcodecs.Delta(dtype)]
        return options
    codecs = [zarr.codecs.GzipCodec(), zarr.codecs.BloscCodec(), zarr.codecs.ZstdCodec()]
    options["compressors"] = random.sample([*codecs, zarr.codecs.Crc32cCodec()], random.randint(0, 2))
    if shape and random.random() < 0.3:
        options["shards"] = tuple(n * random.randint(1, 3) for n in chunks)
    if shape and random.random() < 0.2:
        options["filters"] = [zarr.codecs.TransposeCodec(order=random.sample(range(len(shape)), len(shape)))]
    return options


@contextlib.contextmanager
def zarr_array(random, folder):
    path, name = folder / "a.zarr", random.choice([None, None, "a", "group/a"])
    shape, dtype = some_shape(random, random.choice([0, 1, 2, 2, 3]), 7), np.dtype(random.choice(TYPES))
    fill = random.choice([None, 0, 1, *([np.nan] if dtype.kind == "f" else [])])
    options = some_zarr_options(random, shape, dtype)
    array = zarr.create_array(path, name=name, shape=shape, dtype=dtype, fill_value=fill, **options)
    box = tuple(slice(random.choice([0, random.randrange(n)]), n) for n in shape)
    array[box] = some_values(random, [part.stop - part.start for part in box], dtype)
    stored = zarr.open_array(path, path=name or "", mode="r")
    yield Case(path, np.asarray(stored[...], stored.dtype), random.choice([name, None]))


@contextlib.contextmanager
def npy(random, folder):
    dtype = random.choice([*TYPES, "S3", "U2", "g", "M8[s]", [("é", "u1"), ("b", ">f4", (2,))]])
    shape = tuple(random.choice([n] * 20 + [0]) for n in some_shape(random, random.randint(0, 4)))
    if random.random() < 0.05:  # Long runs are read in another way than short ones.
        shape = (random.randint(1, 3), random.randint(300, 600), 300)
    array = np.asarray(some_values(random, shape, dtype), order=random.choice("CF"))
    with open(folder / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array, random.choice([(1, 0), (2, 0), (3, 0)]))
    yield Case(folder / "a.npy", np.load(folder / "a.npy"))


def write_member(random, path, array, bands=None):
    """Write one file of a join, in the format that its name gives."""
    if path.suffix == ".tif":
        page = {"photometric": "minisblack", "planarconfig": bands}
        tifffile.imwrite(path, array, metadata=None, **page, **some_coding(random, array.dtype.str[1:], page))
    elif path.suffix == ".mrcs":
        with mrcfile.new(path, array) as file:
            if array.ndim == 3:
                file.set_image_stack()
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=array, compression=random.choice([None, "gzip"]))
    elif path.suffix == ".zarr":
        zarr.create_array(path, data=array)
    else:
        np.save(path, array)


@contextlib.contextmanager
def join(random, folder):
    """Images, images of several bands, or stacks of frames, of which some may have only one."""
    kind, count = random.choice(["images", "bands", "stacks", "stacks", "lines"]), random.randint(1, 5)
    formats = {"bands": [".tif"], "lines": [".npy", ".h5"]}.get(
        kind, [".tif", ".mrcs", ".npy", ".h5", ".zarr"]
    )
    suffix, dtype = random.choice(formats), random.choice(["i2", "u2", "f4"])
    image, how = tuple(n + 1 for n in some_shape(random, 2)), random.choice([None, None, "stack", "rows"])
    bands = random.choice(["contig", "separate"]) if kind == "bands" else None
    model = {
        "images": image,
        "bands": (*image, 5) if bands == "contig" else (5, *image),
        "stacks": (random.randint(2, 5), *image),
        "lines": image[:1],
    }[kind]
    stacked = how == "stack" or (how is None and kind in ("images", "bands"))
    least = 2 if kind in ("images", "bands") else 0 if suffix in (".npy", ".h5") else 1
    shapes = [model] + [
        model if stacked else (random.randint(least, 5), *model[1:]) for _ in range(count - 1)
    ]
    random.shuffle(shapes)
    arrays = [some_values(random, shape, dtype) for shape in shapes]
    paths = [folder / f"part{number}{suffix}" for number in sorted(random.sample(range(120), count))]
    for path, array in zip(paths, arrays, strict=True):
        write_member(random, path, array, bands)
    given = random.choice([paths, folder / "part*", *[folder] * (suffix == ".tif")])
    yield Case(given, np.stack(arrays) if stacked else np.concatenate(arrays), join=how)
