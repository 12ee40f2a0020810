"""TIFF files over strips, tiles, samples, codecs and kinds of series, and sets of OME files."""

import contextlib
import json
import math

import numpy as np
import tifffile

from tests.formats.generators import Case, some_shape, some_values

TYPES = ["u1", "u1", "u2", "u2", "i1", "i2", "u4", "i4", "i8", "f2", "f4", "f8", "c8", "?"]
OME_TYPES = ["u1", "u2", "i2", "u4", "f4", "f8"]


def some_page(random, dtype, *, bands=True, depth=True):
    """The shape of a page, and the options that make tifffile store it as one."""
    shape = random.choice([some_shape(random, 2, 40), some_shape(random, 2, 6), (32, 16)])
    options = {"photometric": random.choice(["minisblack"] * 4 + ["miniswhite"])}
    if depth and dtype != "?" and random.random() < 0.08:
        shape, options["volumetric"] = tuple(n + 1 for n in (random.randint(1, 4), *shape)), True
    if bands and dtype != "?" and random.random() < 0.35:
        samples, planar = random.randint(2, 5), random.choice(["contig", "separate"])
        options["planarconfig"] = planar
        if samples in (3, 4) and random.random() < 0.6:
            options["photometric"] = "rgb"
        shape = (*shape, samples) if planar == "contig" else (samples, *shape)
    return shape, options


def some_coding(random, dtype, page):
    """How pages are cut and compressed."""
    options, cut = {}, random.choice(["whole", "strips", "strips", "tiles", "tiles"])
    if cut == "tiles":
        depth = [random.randint(1, 3)] if page.get("volumetric") else []
        options["tile"] = (*depth, *random.choices([16, 16, 32, 48, 128], k=2))
    elif cut == "strips":
        options["rowsperstrip"] = random.randint(1, 20)
    if random.random() < 0.6:
        codecs = ["zlib", "lzw", "zstd", "packbits", "lzma"]
        if dtype == "u1" and page == {"photometric": "minisblack"}:
            codecs += ["jpeg", "png"] * 3
        options["compression"] = codec = random.choice(codecs)
        if codec in ("zlib", "lzw", "zstd") and dtype[0] in "uif" and dtype != "i8":
            options["predictor"] = random.random() < 0.4
    return options


def some_file_options(random):
    return {"byteorder": random.choice("<<>"), "bigtiff": random.random() < 0.2}


def some_frames(random, most_axes=2):
    return some_shape(random, random.randint(0, most_axes), 4)


def omit_segments(random, path):
    """Make the file sparse, as GDAL does: an omitted strip or tile has offset and size 0."""
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages:
            kept = [random.random() < 0.6 for _ in page.dataoffsets]
            for code in (324, 325) if page.is_tiled else (273, 279):
                tag = page.tags[code]
                tag.overwrite([value * keep for value, keep in zip(tag.value, kept, strict=True)])


def write_series(random, path):
    """One or more series, each with its shape in its description, or with none."""
    described, count = random.random() < 0.7, random.choice([1, 1, 2, 3])
    with tifffile.TiffWriter(path, **some_file_options(random)) as file:
        for _ in range(count if described else 1):
            dtype = random.choice(TYPES)
            shape, page = some_page(random, dtype)
            array = some_values(random, some_frames(random) + shape, dtype)
            options = some_coding(random, dtype, page)
            if described and count == 1 and not options and dtype != "?":
                options["truncate"] = random.random() < 0.4
            file.write(array, metadata={} if described else None, **page, **options)


def write_sparse(random, path):
    dtype = random.choice(["u1", "u2", "i4", "f4", "f8"])
    shape, page = some_page(random, dtype)
    nodata = random.choice([None, "7", "255", *(["nan", "-9999.5"] if dtype[0] == "f" else [])])
    tags = [(42113, "s", 0, nodata, False)] if nodata else []
    options = {"compression": "zlib"} | some_coding(random, dtype, page)
    array = some_values(random, some_frames(random, 1) + shape, dtype)
    tifffile.imwrite(path, array, extratags=tags, **page, **options, **some_file_options(random))
    omit_segments(random, path)


def write_imagej(random, path):
    dtype, page = random.choice(["u1", "u2", "f4"]), {"photometric": "minisblack"}
    shape = some_frames(random, 3) + some_shape(random, 2, 30)
    if dtype == "u1" and random.random() < 0.3:
        shape, page = (*shape, 3), {"photometric": "rgb"}
    options = random.choice([{}, {"truncate": True}, some_coding(random, dtype, page)])
    array = some_values(random, shape, dtype)
    tifffile.imwrite(path, array, imagej=True, byteorder=random.choice("<>"), **page, **options)


def write_ome(random, path):
    with tifffile.TiffWriter(path, ome=True, **some_file_options(random)) as file:
        for _ in range(random.choice([1, 1, 2])):
            dtype, page, image = random.choice(OME_TYPES), {"photometric": "minisblack"}, "YX"
            frames = some_frames(random, 3)
            shape = frames + tuple(n + 1 for n in some_shape(random, 2, 30))
            if random.random() < 0.3:
                shape, page, image = (*shape, 3), {"photometric": "rgb", "planarconfig": "contig"}, "YXS"
            axes = "".join(random.sample("TZC", len(frames))) + image
            options = some_coding(random, dtype, page)
            file.write(some_values(random, shape, dtype), metadata={"axes": axes}, **page, **options)


def write_reshaped(random, path):
    """A description whose last axes are not those of a page."""
    frames, rows, columns = random.randint(1, 4), 2 * random.randint(1, 9), random.randint(2, 9)
    shape = random.choice([(frames, rows // 2, 2, columns), (frames, rows * columns)])
    array, page = some_values(random, (frames, rows, columns), "u2"), {"photometric": "minisblack"}
    text = json.dumps({"shape": shape})
    tifffile.imwrite(path, array, description=text, metadata=None, **page, **some_coding(random, "u2", page))


def write_uncounted(random, path):
    """Uncompressed pages whose writer did not fill in their sizes."""
    shape, dtype = some_shape(random, 2, 20), random.choice(OME_TYPES)
    with tifffile.TiffWriter(path, **some_file_options(random)) as file:
        for _ in range(random.randint(2, 9)):
            file.write(some_values(random, shape, dtype), metadata=None, photometric="minisblack")
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages:
            page.tags["StripByteCounts"].overwrite(0)


@contextlib.contextmanager
def single(random, folder):
    path = folder / "a.tif"
    writers = (
        [write_series] * 5 + [write_sparse, write_imagej, write_ome] * 2 + [write_reshaped, write_uncounted]
    )
    random.choice(writers)(random, path)
    with tifffile.TiffFile(path) as file:
        number = random.randrange(len(file.series))
        key, expected = str(number) if len(file.series) > 1 else None, file.asarray(series=number)
        ignored = file.is_shaped and tuple(file.shaped_metadata[number]["shape"]) != expected.shape
    if ignored:  # tifffile gives up such a description too, but then may keep only the first page.
        yield Case(path, tifffile.imread(path, is_shaped=False), warning="does not fit")
    else:
        yield Case(path, expected, key)


@contextlib.contextmanager
def appended(random, folder):
    """Pages that were written one by one, each perhaps cut and compressed in its own way."""
    path, dtype = folder / "a.tif", random.choice(TYPES)
    shape, page = some_page(random, dtype)
    coding, count, varies = some_coding(random, dtype, page), random.randint(2, 9), random.random() < 0.5
    with tifffile.TiffWriter(path, **some_file_options(random)) as file:
        for _ in range(count):
            options = some_coding(random, dtype, page) if varies else coding
            file.write(some_values(random, shape, dtype), **page, **options)
    with tifffile.TiffFile(path) as file:
        if file.series[0].shape != file.pages.first.shape:  # Axes of length 1 leave it open what a page is.
            yield Case(path, file.asarray(series=1), "1")
        else:
            yield Case(path, np.stack([each.asarray() for each in file.series]))


def write_ome_set(folder, images, per_file, **options):
    """Write (Z, Y, X) images, `per_file` planes to a file. Returns the path and planes of each file."""
    planes = [plane for image in images for plane in image]
    names, xml, place = [f"part{n}.ome.tif" for n in range(math.ceil(len(planes) / per_file))], "", 0
    for number, image in enumerate(images):
        z, y, x = image.shape
        xml += (
            f'<Image ID="Image:{number}" Name="image {number}"><Pixels DimensionOrder="XYZCT" '
            f'SizeX="{x}" SizeY="{y}" SizeZ="{z}" SizeC="1" SizeT="1">'
        )
        for plane in range(z):
            part, page = divmod(place + plane, per_file)
            xml += (
                f'<TiffData FirstZ="{plane}" IFD="{page}" PlaneCount="1">'
                f'<UUID FileName="{names[part]}">urn:uuid:{part}</UUID></TiffData>'
            )
        xml, place = f"{xml}</Pixels></Image>", place + z
    parts = {folder / name: np.stack(planes[n * per_file :][:per_file]) for n, name in enumerate(names)}
    for number, (path, array) in enumerate(parts.items()):
        text = f'<?xml version="1.0"?><OME UUID="urn:uuid:{number}">{xml}</OME>'
        tifffile.imwrite(path, array, description=text, metadata=None, photometric="minisblack", **options)
    return parts


@contextlib.contextmanager
def ome_set(random, folder):
    """One file of a set, a series of the set by its key, or all files joined."""
    dtype, plane = random.choice(OME_TYPES), tuple(n + 1 for n in some_shape(random, 2, 20))
    count, depth = random.randint(1, 3), random.randint(2, 4)
    images = [some_values(random, (depth, *plane), dtype) for _ in range(count)]
    coding = some_coding(random, dtype, {}) | some_file_options(random)
    parts = write_ome_set(folder, images, random.randint(1, depth - (count == 1)), **coding)
    path, number = random.choice(list(parts)), random.randrange(count)
    own = tifffile.imread(path, is_ome=False)
    yield random.choice(
        [
            Case(path, own, warning="one file of a set"),
            # tifffile itself reads from the wrong file if a series lies in one block of another.
            Case(path, images[number], random.choice(["", "image "]) + str(number)),
            Case(folder / "part*.tif", np.concatenate(images)),
        ]
    )
