"""Recognising a user's file by its content, and opening it."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from dosna_like.base.errors import listing, warn
from dosna_like.formats import mrc, netcdf3, npy, paths
from dosna_like.formats.dosna import DosnaSource, is_dosna
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.source import open_hdf5
from dosna_like.formats.hdf5.structure import find_superblock
from dosna_like.formats.joined import Join, JoinedSource, Member
from dosna_like.formats.paths import Candidate
from dosna_like.formats.tiff.image import TiffSource, is_tiff
from dosna_like.formats.watched import FileSource, ParsedFile
from dosna_like.formats.zarr.nodes import is_zarr, open_zarr
from dosna_like.formats.zarr.zipped import ZipBlobs, is_zip
from dosna_like.io.blobs import FolderBlobs, is_s3
from dosna_like.io.files import Folder
from dosna_like.io.s3.objects import S3Blobs, Server
from dosna_like.storage import Source

_UNPACKERS = {
    b"\x1f\x8b\x08": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ\0": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
}


def _is_hdf5(found: Candidate) -> bool:
    return bool(found.head) and find_superblock((file := found.file.open()).read, file.size()) is not None


class _Format(NamedTuple):
    can_open: Callable[[Candidate], bool]
    open: Callable[[Candidate], Source]
    has_keys: bool = True


_FORMATS = [
    _Format(is_tiff, lambda it: ParsedFile(it.file, partial(TiffSource, key=it.key, alone=it.alone))),
    _Format(npy.is_npy, lambda it: ParsedFile(it.file, npy.parse), has_keys=False),
    _Format(_is_hdf5, lambda it: open_hdf5(it.file, it.key, it.decode)),
    _Format(netcdf3.is_classic, lambda it: netcdf3.ClassicSource(it.file, it.key, it.decode)),
    _Format(is_zip, lambda it: open_zarr(ZipBlobs(it.file).top(), it.key, it.decode)),
    _Format(mrc.is_mrc, lambda it: ParsedFile(it.file, mrc.MrcSource), has_keys=False),
    _Format(lambda it: is_zarr(it.path), lambda it: open_zarr(FolderBlobs(it.path), it.key, it.decode)),
    _Format(lambda it: is_dosna(it.path), lambda it: DosnaSource(Folder(it.path)), has_keys=False),
]
"""The first that can open a file or a folder is taken."""


def open_source(given: paths.Paths, key: str | None, join: Join, server: Server, decode: bool) -> Source:
    """The array of one file, or the join of several. With `join`, one file is a join too."""
    files, is_single = paths.expand(given), paths.is_single(given)
    if not any(map(is_s3, files)):
        server.check_unused(files[0])
    images = _images_in(files[0]) if is_single else []
    if images or join or not is_single:
        members = [
            _member(path, key, server if is_s3(path) else Server(), decode) for path in images or files
        ]
        _name_siblings(images or files, [member.source for member in members])
        return JoinedSource(members, join)
    if is_s3(files[0]):
        return open_zarr(S3Blobs(files[0], server), key, decode)
    _name_siblings(files, [source := _open(Candidate(files[0], key, decode))])
    return source


def _open(found: Candidate) -> Source:
    path, head = found.path, found.head
    for magic, command in _UNPACKERS.items():  # An old MRC file is known by its name alone.
        if head.startswith(magic) and not _is_hdf5(found):
            raise ValueError(
                f"{path} is compressed as a whole, and cannot be read in parts; decompress it with {command}"
            )
    if form := next((each for each in _FORMATS if each.can_open(found)), None):
        if found.key is not None and not form.has_keys:
            raise ValueError(f"{path} holds one array and has no keys; leave out the key {found.key!r}")
        return form.open(found)
    if os.path.isdir(path):
        contents = "Zarr array, DosNa dataset or TIFF images"
        raise ValueError(f"the folder {path} holds no {contents}; name a file in it, or a glob")
    if head.startswith(b"\x0e\x03\x13\x01"):
        raise ValueError(f"{path} is an HDF4 file; convert it with h4toh5 or nccopy")
    sign = f"starts with {head[:8]!r}" if head else "is empty"
    raise ValueError(f"{path} is not an HDF5, netCDF, .npy, TIFF, MRC or zipped Zarr file: it {sign}")


def _member(path: str, key: str | None, server: Server, decode: bool) -> Member:
    found = None if is_s3(path) or os.path.isdir(path) else Candidate(path, key, decode, alone=False)
    with metadata.kept_open(found.file) if found else contextlib.nullcontext():
        source = _open(found) if found else open_source(path, key, None, server, decode)
        attrs, reader = source.attrs(), _reader(source)
    is_image = len(source.layout.shape) == 2 or (isinstance(reader, TiffSource) and reader.is_image)
    return Member(path, source, attrs, is_image, isinstance(reader, TiffSource | mrc.MrcSource))


def _reader(source: Source) -> Source:
    return source.reader() if isinstance(source, FileSource) else source


def _name_siblings(files: list[str], sources: list[Source]) -> None:
    """Warn if the files belong to a set of TIFF files, and others of that set are left out."""
    readers = zip(files, map(_reader, sources), strict=True)
    sets = [(path, reader) for path, reader in readers if isinstance(reader, TiffSource) and reader.siblings]
    opened = set(map(os.path.realpath, files)) if sets else set()
    for path, reader in sets:
        if absent := sorted(map(os.path.basename, reader.siblings - opened)):
            by_key = ", or give a series of the set as the key, such as '0'" if reader.is_ome_set else ""
            warn(
                f"{path} is one file of a set, and only its own pages are read, without those of "
                f"{listing(absent, 4)}; join them with a glob{by_key}"
            )
            return


def _images_in(path: str) -> list[str]:
    """The TIFF files of a folder that is no dataset itself."""
    if not os.path.isdir(path) or is_zarr(path) or is_dosna(path):
        return []
    names = (name for name in os.listdir(path) if name.lower().endswith((".tif", ".tiff")) and name[0] != ".")
    return paths.natural(os.path.join(path, name) for name in names)
