"""Recognising a user's file by its content, and opening it."""

import contextlib
import functools
import os

from dosna_like._base.errors import listing, warn
from dosna_like.formats import dosna, mrc, npy, paths
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.source import open_hdf5
from dosna_like.formats.hdf5.structure import find_superblock
from dosna_like.formats.joined import Join, JoinedSource, Member
from dosna_like.formats.tiff.image import MAGIC as TIFF_MAGIC
from dosna_like.formats.tiff.image import TiffSource
from dosna_like.formats.watched import FileSource, ParsedFile
from dosna_like.formats.zarr.nodes import is_zarr
from dosna_like.formats.zarr.users import open_zarr
from dosna_like.io.blobs import FolderBlobs
from dosna_like.io.files import File, Folder
from dosna_like.io.s3.objects import S3Blobs, Server
from dosna_like.io.urls import is_s3
from dosna_like.storage import Source

_UNPACKERS = {
    b"\x1f\x8b\x08": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ\0": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
}


def open_source(given: paths.Paths, key: str | None, join: Join = None, server: Server = Server()) -> Source:  # noqa: B008
    """The array of one file, or the join of several. With `join`, one file is a join too."""
    files = paths.expand(given)
    if not any(map(is_s3, files)):
        server.check_unused(files[0])
    if not paths.is_single(given):
        return _open_many(files, key, join, server)
    if images := _images_in(files[0]):
        return _open_many(images, key, join, server)
    if join:
        return _open_many(files, key, join, server)
    if is_s3(files[0]):
        return open_zarr(S3Blobs(files[0], server), key)
    source = (
        _open_folder(files[0], key) if os.path.isdir(files[0]) else _open_file(_file(files[0]), key, True)
    )
    _name_siblings(files, [source])
    return source


def _open_many(files: list[str], key: str | None, join: Join, server: Server) -> Source:
    members = [_member(path, key, server) for path in files]
    _name_siblings(files, [member.source for member in members])
    return JoinedSource(members, join)


def _member(path: str, key: str | None, server: Server) -> Member:
    with contextlib.ExitStack() as stack:
        if is_s3(path):
            source = open_source(path, key, None, server)
        elif os.path.isdir(path):
            source = open_source(path, key)
        else:
            stack.enter_context(metadata.kept_open(file := _file(path)))
            source = _open_file(file, key, False)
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


def _file(path: str) -> File:
    if not os.path.isfile(path):
        hint = "; give the key as a second argument" if "::" in path else ""
        raise FileNotFoundError(f"there is no file {path}{hint}")
    return File(path)


def _open_file(file: File, key: str | None, alone: bool) -> Source:
    descriptor, path = file.open(), file.path
    head = descriptor.read(0, 1024)
    if head.startswith(TIFF_MAGIC):
        return ParsedFile(file, functools.partial(TiffSource, key=key, alone=alone))
    if head.startswith(npy.MAGIC):
        return _keyless(ParsedFile(file, npy.parse), path, key)
    if find_superblock(descriptor.read, descriptor.size()) is not None:
        return open_hdf5(file, key)
    for magic, command in _UNPACKERS.items():
        if head.startswith(magic):
            raise ValueError(
                f"{path} is compressed as a whole, and cannot be read in parts; decompress it with {command}"
            )
    if mrc.is_mrc(head, path):
        return _keyless(ParsedFile(file, mrc.MrcSource), path, key)
    found = f"starts with {head[:8]!r}" if head else "is empty"
    raise ValueError(f"{path} is not an HDF5, .npy, TIFF or MRC file: it {found}")


def _images_in(path: str) -> list[str]:
    """The TIFF files of a folder that is no dataset itself."""
    if not os.path.isdir(path) or is_zarr(path) or dosna.is_dosna(path):
        return []
    names = (name for name in os.listdir(path) if name.lower().endswith((".tif", ".tiff")) and name[0] != ".")
    return paths.natural(os.path.join(path, name) for name in names)


def _open_folder(path: str, key: str | None) -> Source:
    if is_zarr(path):
        return open_zarr(FolderBlobs(path), key)
    if dosna.is_dosna(path):
        return _keyless(dosna.DosnaSource(Folder(path)), path, key)
    raise ValueError(
        f"the folder {path} holds no Zarr array, DosNa dataset or TIFF images; name a file in it, or a glob"
    )


def _keyless(source: Source, path: str, key: str | None) -> Source:
    if key is not None:
        raise ValueError(f"{path} holds one array and has no keys; leave out the key {key!r}")
    return source
