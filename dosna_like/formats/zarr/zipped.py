"""The entries of a zip archive as blobs. They are read by position, so threads and forks do not collide."""

import os
import struct
import zipfile
import zlib
from typing import Any, Self

from dosna_like.base.errors import CorruptDataError, ReadOnlyError
from dosna_like.formats.paths import Candidate
from dosna_like.formats.zarr.documents import DESCRIPTIONS
from dosna_like.io.blobs import Blob, Blobs
from dosna_like.io.files import File
from dosna_like.storage import altered

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Signature, and the lengths of the name and of the extra field.
_SIGNATURE = b"PK\3\4"


def is_zip(found: Candidate) -> bool:
    return found.head.startswith(_SIGNATURE)


class ZipBlobs(Blobs):
    """Those under `prefix`. Of entries with one name, the last counts."""

    remote = False

    def __init__(self, file: File, prefix: str = "") -> None:
        self._file, self._prefix, self._signature = file, prefix, file.signature()
        self.url = f"{file.path}/{prefix}".rstrip("/")
        try:
            with zipfile.ZipFile(file.path) as archive:
                self._entries = {each.filename: each for each in archive.infolist() if not each.is_dir()}
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
            raise CorruptDataError(
                f"{file.path} is truncated or damaged, or is still open: {error}"
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipBlobs, (self._file, self._prefix)

    def top(self) -> Self:
        """The Zarr in the archive, which may have been zipped with its folder."""
        tops = {folder for folder, name in map(os.path.split, self._entries) if name in DESCRIPTIONS}
        top = min(tops, key=len, default=None)
        if top is None or not all(f"{each}/".startswith(f"{top}/".lstrip("/")) for each in tops):
            raise ValueError(f"{self.url} is a zip archive, but not of one Zarr array or group; unpack it")
        return self.at(top)

    def at(self, key: str) -> Self:
        return self._under(f"{self._prefix}{key}/") if key else self

    def parent(self) -> Self | None:
        return self._under(f"{os.path.dirname(self._prefix[:-1])}/".lstrip("/")) if self._prefix else None

    def _under(self, prefix: str) -> Self:
        return altered(self, _prefix=prefix, url=f"{self._file.path}/{prefix}".rstrip("/"))

    def origin(self) -> str:
        return f"{self._file.origin}/{self._prefix}"

    def stamp(self) -> str:
        return f"{self.url}:{self._signature}"

    def keys(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in self._entries if name.startswith(self._prefix)]

    def entries(self, whole: bool = True) -> list[str]:
        """The names directly under the prefix. That of a folder ends in a slash."""
        return list(dict.fromkeys("".join(key.partition("/")[:2]) for key in self.keys()))

    def put(self, key: str, data: bytes) -> None:
        raise ReadOnlyError(f"{self.url} is in a zip archive, which is only read")

    def get(self, key: str, start: int = 0, count: int | None = None) -> Blob | None:
        if self._file.signature() != self._signature:
            raise OSError(f"{self._file.path} has changed since it was opened; open it again")
        if (entry := self._entries.get(self._prefix + key)) is None:
            return None
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
            raise OSError(f"{self.url}/{key} is encrypted, or compressed other than by deflate; unpack it")
        span = range(entry.file_size)[start:][:count]
        try:
            if entry.compress_type == zipfile.ZIP_STORED and len(span) < entry.file_size:
                return Blob(self._stored(entry, span.start, len(span)), "")
            data = self._stored(entry, 0, entry.compress_size)
            if entry.compress_type == zipfile.ZIP_DEFLATED:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, entry.file_size + 1)
            if zlib.crc32(data) != entry.CRC:
                raise ValueError("its checksum is wrong")
        except (ValueError, OverflowError, struct.error, zlib.error) as error:
            raise CorruptDataError(f"cannot read {self.url}/{key}: {error}") from None
        return Blob(data[span.start : span.stop], "")

    def _stored(self, entry: zipfile.ZipInfo, start: int, count: int) -> bytes:
        file, header = self._file.open(), entry.header_offset
        signature, *lengths = _LOCAL_HEADER.unpack(file.read(max(0, header), _LOCAL_HEADER.size))
        first = header + _LOCAL_HEADER.size + sum(lengths) + start
        if signature != _SIGNATURE or first + count > self._signature[0]:
            raise ValueError("the archive's directory does not lead to it")
        return file.read(first, count)
