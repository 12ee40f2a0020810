"""HDF5 datasets over index kinds, filters, types and file options, and virtual datasets over those."""

import contextlib
import ctypes

import h5py
import hdf5plugin
import numpy as np
from h5py import h5d, h5f, h5p, h5s, h5t, h5z

from tests.formats.generators import Case, some_shape, some_values

NUMBERS = ["u1", "i1", "u2", ">i2", "i4", ">u4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8"]
PADDED = np.dtype({"names": ["a", "b"], "formats": ["u1", ">f8"], "offsets": [0, 8], "itemsize": 24})
OTHERS = ["?", "c8", "S3", "g", PADDED, [("p", [("x", "f4", 2)]), ("s", "S4")], ("i2", (3,))]
VERSIONS = [h5f.LIBVER_EARLIEST, h5f.LIBVER_V18, h5f.LIBVER_V110, h5f.LIBVER_V112, h5f.LIBVER_LATEST]


def leave_edges_unfiltered(plist):
    """h5py does not wrap this call."""
    assert ctypes.CDLL(h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) >= 0


def new_file(random, path, version):
    creation, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    access.set_libver_bounds(version, h5f.LIBVER_LATEST)
    creation.set_userblock(random.choice([0, 0, 0, 512, 2048]))
    if random.random() < 0.05:
        creation.set_sizes(4, 8)
    if random.random() < 0.1:
        access.set_alignment(1, 64)
    return h5py.File(h5f.create(bytes(path), fcpl=creation, fapl=access))


def some_compression(random):
    """The number and values of a filter."""
    plugin = random.choice(
        [
            hdf5plugin.Zstd(random.randint(1, 9)),
            hdf5plugin.LZ4(random.choice([0, 16, 4096])),
            hdf5plugin.Blosc(
                random.choice(["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"]),
                random.randint(0, 9),
                random.randint(0, 2),
            ),
            hdf5plugin.Bitshuffle(random.choice([0, 8, 64]), random.choice(["none", "lz4", "zstd"])),
            hdf5plugin.BZip2(),
        ]
    )
    choices = [(plugin.filter_id, plugin.filter_options)] * 4 + [(h5z.FILTER_LZF, ())]
    return random.choice([*choices, *[(h5z.FILTER_DEFLATE, (random.randint(0, 9),))] * 3])


def add_filters(random, plist, dtype):
    stages = [(h5z.FILTER_SHUFFLE, ())] * (random.random() < 0.5)
    stages += [some_compression(random)] * (random.random() < 0.9)
    stages += [(h5z.FILTER_FLETCHER32, ())] * (random.random() < 0.3)
    # The other compressors expect whole elements, and so cannot follow a checksum.
    if all(number in (1, 2, 3, hdf5plugin.ZSTD_ID) for number, _ in stages):
        stages += [(h5z.FILTER_DEFLATE, (1,))] * (random.random() < 0.1)
        if random.random() < 0.3:
            random.shuffle(stages)
    if dtype.kind in "iu" and random.random() < 0.03:
        plist.set_scaleoffset(h5z.SO_INT, h5z.SO_INT_MINBITS_DEFAULT)
        return
    for number, values in stages:
        plist.set_filter(number, h5z.FLAG_OPTIONAL, values)


def stored_type(random, dtype):
    """Now and then, an integer whose stored bits are not NumPy's."""
    kind = h5t.py_create(dtype, logical=True).copy()
    if dtype.kind in "iu" and random.random() < 0.05:
        kind.set_precision(8 * dtype.itemsize - 3)
        kind.set_offset(random.randint(0, 3))
    return kind


def new_dataset(random, file, shape, dtype, *, growing=False):
    """An empty dataset named "data". A growing one is chunked, and may be resized."""
    plist, largest = h5p.create(h5p.DATASET_CREATE), list(shape)
    form = random.choice(["chunked"] * 12 + ["contiguous"] * 2 + ["compact", "external"])
    if growing or (form == "chunked" and shape and all(shape)):
        if growing or random.random() < 0.6:
            largest = [random.choice([n, n, n + random.randint(1, 7), h5s.UNLIMITED]) for n in shape]
        if growing and random.random() < 0.5:
            largest[random.randrange(len(shape))] = h5s.UNLIMITED
        style = random.choice(["any"] * 5 * int(np.prod(shape) < 100_000) + ["whole", "rows"])
        chunks = [min(random.randint(1, 5), most) for most in largest] if style == "any" else list(shape)
        chunks[0] = 1 if style == "rows" else chunks[0]
        plist.set_chunk(tuple(chunks))
        if random.random() < 0.65:
            add_filters(random, plist, dtype)
            if not growing and random.random() < 0.2:  # HDF5 can hang in resizing such a dataset.
                leave_edges_unfiltered(plist)
        if random.random() < 0.25:
            plist.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        elif not plist.get_nfilters() and random.random() < 0.15:
            plist.set_fill_time(h5d.FILL_TIME_NEVER)
    elif form == "compact" and np.prod(shape) * dtype.itemsize < 60_000:
        plist.set_layout(h5d.COMPACT)
    elif form == "external" and all(shape):
        with open(f"{file.filename}.raw", "wb") as raw:
            plist.set_external(raw.name.encode(), 16, h5f.UNLIMITED)
    if dtype.kind in "iuf" and random.random() < 0.5:
        plist.set_fill_value(np.array(random.randint(1, 9), dtype))
    if random.random() < 0.2:
        plist.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)
    space = h5s.create_simple(shape, tuple(largest)) if shape else h5s.create(h5s.SCALAR)
    dataset = h5py.Dataset(h5d.create(file.id, b"data", stored_type(random, dtype), space, plist))
    for number in range(random.choice([0, 0, 12])):  # These spread the header over several blocks.
        dataset.attrs[f"note {number}"] = np.arange(30)
    return dataset


def fill_in(random, dataset):
    """Write all of it, or a few boxes."""
    boxes = [tuple(slice(0, n) for n in dataset.shape)] * (random.random() < 0.6)
    for _ in range(random.randint(0, 3)):
        boxes.append(
            tuple(slice(*sorted([random.randint(0, n), random.randint(0, n)])) for n in dataset.shape)
        )
    for box in boxes:
        if all(shape := [part.stop - part.start for part in box]):
            dataset[box] = some_values(random, shape, dataset.dtype)


def resize(random, dataset, least):
    most = [
        n + 6 if limit is None else limit for n, limit in zip(dataset.shape, dataset.maxshape, strict=True)
    ]
    dataset.resize([random.randint(a, b) for a, b in zip(least, most, strict=True)])


@contextlib.contextmanager
def plain(random, folder):
    path, dtype = folder / "a.h5", np.dtype(random.choice(NUMBERS * 2 + OTHERS))
    shape = some_shape(random, random.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4]), 7)
    if random.random() < 0.02:  # Indexes of many chunks have pages and several levels.
        shape = random.choice([(random.randint(3000, 9000),), (random.randint(60, 130), 120)])
    elif random.random() < 0.01:  # Long runs are read in another way than short ones.
        shape = (random.randint(2, 4), random.randint(200, 400), 300)
    elif shape and random.random() < 0.02:
        shape = (0, *shape[1:])
    with new_file(random, path, random.choice(VERSIONS)) as file:
        growing = bool(shape) and all(shape) and random.random() < 0.2
        dataset = new_dataset(random, file, shape, dtype, growing=growing)
        fill_in(random, dataset)
        if growing:
            resize(random, dataset, [1] * len(shape))
            fill_in(random, dataset)
    if random.random() < 0.05 and path.read_bytes().startswith(b"\x89HDF"):  # A user block, added later.
        path.write_bytes(bytes(512) + path.read_bytes())
    with h5py.File(path) as file:
        expected = file["data"][...]
    yield Case(path, expected, "data")


@contextlib.contextmanager
def swmr(random, folder):
    """A file that its writer still holds open, of which only the dataset has been flushed."""
    path, shape = folder / "a.h5", some_shape(random, random.randint(1, 3), 5)
    with new_file(random, path, random.choice(VERSIONS[2:])) as file:
        dataset = new_dataset(random, file, shape, np.dtype(random.choice(NUMBERS)), growing=True)
        file.swmr_mode = True
        for _ in range(random.randint(1, 3)):
            resize(random, dataset, dataset.shape)
            fill_in(random, dataset)
            dataset.flush()
        yield Case(path, dataset[...], "data")


def some_slab(random, space, sizes):
    """Select so many elements on each axis, in blocks with gaps where they fit."""
    axes = []
    for size, length in zip(sizes, space.shape, strict=True):
        block = random.choice([n for n in range(1, size + 1) if size % n == 0])
        count = size // block
        stride = block + random.randint(0, (length - size) // max(1, count - 1))
        axes.append((random.randint(0, length - (count - 1) * stride - block), count, stride, block))
    space.select_hyperslab(*zip(*axes, strict=True))
    return space


@contextlib.contextmanager
def virtual(random, folder):
    """Each source fills part of its own band of rows, and may have another type and rank."""
    records = [
        [("a", "i4"), ("b", "f4")],
        [("b", "f8"), ("a", "u1")],
        [("b", "i2"), ("c", "u2"), ("a", "i8")],
    ]
    types = random.choice([NUMBERS] * 6 + [["S2", "S5"], ["c8", "c16"], records, [("i2", (3,))]])
    dtype, band, count = np.dtype(random.choice(types)), some_shape(random, random.randint(1, 3), 6), 3
    shape, plist = (count * band[0], *band[1:]), h5p.create(h5p.DATASET_CREATE)
    if dtype.kind in "iuf":
        plist.set_fill_value(np.array(random.randint(0, 9), dtype))
    for number in random.sample(range(count), random.randint(1, count)):
        sizes = [random.randint(1, n) for n in band]
        start, stride, blocks, block = some_slab(
            random, h5s.create_simple(band), sizes
        ).get_regular_hyperslab()
        place = h5s.create_simple(shape)
        place.select_hyperslab((start[0] + number * band[0], *start[1:]), blocks, stride, block)
        sizes = random.choice([sizes, sizes, sizes[::-1], [1, *sizes], [int(np.prod(sizes))]])
        whole = random.random() < 0.3
        origin = h5s.create_simple(tuple(n + (0 if whole else random.randint(0, 4)) for n in sizes))
        with new_file(random, folder / f"{number}%.h5", random.choice(VERSIONS)) as file:
            own = dtype if random.random() < 0.4 else np.dtype(random.choice(types))
            fill_in(random, new_dataset(random, file, origin.shape, own))
        name = f"{number}%%.h5".encode()
        plist.set_virtual(place, name, b"data", origin if whole else some_slab(random, origin, sizes))
    with h5py.File(folder / "a.h5", "w") as file:
        h5d.create(file.id, b"data", h5t.py_create(dtype, logical=True), h5s.create_simple(shape), plist)
    with h5py.File(folder / "a.h5") as file:
        expected = file["data"][...]
    yield Case(folder / "a.h5", expected, "data")
