"""Recognising a user's file by its content, and opening it."""

import functools
import os

from dosna_like._formats import dosna, mrc, npy, paths, tiff, zarr
from dosna_like._formats.hdf5.source import open_hdf5
from dosna_like._formats.hdf5.structure import find_superblock
from dosna_like._formats.joined import JoinedSource
from dosna_like._formats.watched import FileSource, ParsedFile
from dosna_like._system.files import File
from dosna_like.storage import Source


def open_source(given: paths.Paths, key: str | None) -> Source:
    files = paths.expand(given)
    return _open_one(files[0], key) if paths.is_single(given) else _open_many(files, key)


def _open_many(files: list[str], key: str | None) -> Source:
    parts = [_open_one(path, key) for path in files]
    first = parts[0].reader() if isinstance(parts[0], FileSource) else parts[0]
    images = len(first.layout.shape) in (0, 2) or (isinstance(first, tiff.TiffSource) and first.is_image)
    return JoinedSource(parts, files, stacked=images)


def _open_one(path: str, key: str | None) -> Source:
    if os.path.isdir(path):
        return _open_folder(path, key)
    if not os.path.isfile(path):
        hint = "; give the key as a second argument" if "::" in path else ""
        raise FileNotFoundError(f"there is no file {path}{hint}")
    file = File(path)
    descriptor = file.open()
    head = descriptor.read(0, 1024)
    if head.startswith(tiff.MAGIC):
        return ParsedFile(file, functools.partial(tiff.TiffSource, key=key))
    if head.startswith(npy.MAGIC):
        return _keyless(ParsedFile(file, npy.parse), path, key)
    if find_superblock(descriptor.read, descriptor.size()) is not None:
        return open_hdf5(file, key)
    if mrc.is_mrc(head, path):
        return _keyless(ParsedFile(file, mrc.MrcSource), path, key)
    found = f"starts with {head[:8]!r}" if head else "is empty"
    raise ValueError(f"{path} is not an HDF5, .npy, TIFF or MRC file: it {found}")


def _open_folder(path: str, key: str | None) -> Source:
    if zarr.is_zarr(path):
        return zarr.ZarrSource(path, key)
    if dosna.is_dosna(path):
        return _keyless(dosna.DosnaSource(path), path, key)
    names = (name for name in os.listdir(path) if name.lower().endswith((".tif", ".tiff")) and name[0] != ".")
    if images := paths.natural(os.path.join(path, name) for name in names):
        return _open_many(images, key)
    raise ValueError(
        f"the folder {path} holds no Zarr array, DosNa dataset or TIFF images; name a file in it, or a glob"
    )


def _keyless(source: Source, path: str, key: str | None) -> Source:
    if key is not None:
        raise ValueError(f"{path} holds one array and has no keys; leave out the key {key!r}")
    return source
