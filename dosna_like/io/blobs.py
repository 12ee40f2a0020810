"""Named runs of bytes that are read and written whole: the files under a folder, or a bucket's objects."""

import contextlib
import errno
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import Folder

PART = ".part-"
"""What the name of a file starts with until it is whole."""
_TRIES = 30


class Blob(NamedTuple):
    data: bytes
    tag: str
    """It differs once the blob has been written again."""


class Blobs(ABC):
    """Those under one path or URL. A key is a relative path."""

    url: str
    remote: bool
    """Whether asking again is costly, so that an answer holds for a `coherence.Moment`."""
    in_flight = 1
    """How many requests to keep under way."""

    @abstractmethod
    def at(self, key: str) -> Self:
        """Those under a key."""

    @abstractmethod
    def parent(self) -> "Blobs | None":
        """None at the top."""

    @abstractmethod
    def origin(self) -> str:
        """Text that two processes share only if they mean the same blobs."""

    @abstractmethod
    def get(self, key: str, start: int = 0, count: int | None = None) -> Blob | None:
        """None only if there is no such blob. A negative `start` counts from the end."""

    def first_of(self, keys: Sequence[str]) -> tuple[str, Blob] | None:
        """The first of some keys that has a blob, where it is costly or not allowed to prove one absent."""
        return next(((key, blob) for key in keys if (blob := self.get(key))), None)

    def read_ahead(self, key: str) -> None:  # noqa: B027 (optional)
        """Have the disk start on a blob that will soon be read."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write a blob that nobody reads yet."""

    def put_new(self, key: str, data: bytes) -> None:
        """The same, for a chunk of a draft."""
        self.put(key, data)

    @abstractmethod
    def keys(self) -> list[str]:
        """All, at any depth."""

    @abstractmethod
    def stamp(self) -> str:
        """Text that changes when any blob does."""


class FolderBlobs(Blobs):
    """With `eager`, other hosts may replace files between any two reads.

    With `write_behind`, the files will be synced, so the disk starts on each as it is written.
    """

    def __init__(self, path: str, eager: bool = False, write_behind: bool = False) -> None:
        self.url, self._eager, self.write_behind = os.path.abspath(path), eager, write_behind
        self.remote = coherence.is_remote(self.url)
        self._reader = coherence.FolderReader(self.url, eager) if self.remote else None

    def __reduce__(self) -> tuple[object, ...]:
        return FolderBlobs, (self.url, self._eager)

    def at(self, key: str) -> Self:
        return type(self)(os.path.join(self.url, key), self._eager, self.write_behind)

    def parent(self) -> "FolderBlobs | None":
        return None if self.url == "/" else FolderBlobs(os.path.dirname(self.url))

    def origin(self) -> str:
        return Folder(self.url).origin

    def get(self, key: str, start: int = 0, count: int | None = None) -> Blob | None:
        return self._get(key, start, count, listed=False)

    def read_ahead(self, key: str) -> None:
        """A server's files are read past the cache, and each open is a request."""
        if not self.remote:
            with contextlib.suppress(FileNotFoundError), Descriptor(f"{self.url}/{key}") as file:
                file.read_ahead([(0, file.size())])

    def get_listed(self, key: str) -> Blob | None:
        """After a listing of its folder, which is the surest way to what other hosts have written."""
        return self._get(key, 0, None, listed=True)

    def _get(self, key: str, start: int, count: int | None, listed: bool) -> Blob | None:
        path, reader = f"{self.url}/{key}", self._reader
        for attempt in range(_TRIES):
            opener = Descriptor if not reader else reader.open_listed if listed or attempt else reader.open
            try:
                file = opener(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
            try:
                with file:
                    status = os.fstat(file.fd)
                    first = max(0, status.st_size + start) if start < 0 else min(start, status.st_size)
                    size = status.st_size - first if count is None else min(count, status.st_size - first)
                    return Blob(file.read(first, size), f"{status.st_ino} {status.st_ctime_ns}")
            except OSError as error:  # Another host has replaced the file, or there are no direct reads.
                if error.errno not in (*coherence.GONE, errno.EINVAL) or attempt == _TRIES - 1:
                    raise file.named(error) from None
        raise AssertionError

    def first_of(self, keys: Sequence[str]) -> tuple[str, Blob] | None:
        return super().first_of(sorted(keys, key=lambda key: not os.path.isfile(f"{self.url}/{key}")))

    def put(self, key: str, data: bytes, sync: bool = False) -> None:
        path, flags = f"{self.url}/{key}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if self.remote and not os.path.isdir(os.path.dirname(path)):  # An open would be retried for a while.
            self.make_folder(os.path.dirname(key))
        try:
            file = coherence.open_current(path, flags)
        except FileNotFoundError:
            self.make_folder(os.path.dirname(key))
            file = coherence.open_current(path, flags)
        with file:
            file.write(0, data)
            (file.sync if sync else file.flush)()
            if self.write_behind:
                file.start_sync()

    def replace(self, key: str, data: bytes, sync: bool) -> None:
        """In one step. With `sync`, a power cut leaves the old content or the new."""
        name, path = PART + uuid.uuid4().hex, f"{self.url}/{key}"
        try:
            self.put(name, data, sync)
            if not coherence.is_folder(os.path.dirname(path)):
                self.make_folder(os.path.dirname(key))
                coherence.renew_names(os.path.dirname(path))
            os.replace(f"{self.url}/{name}", path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(f"{self.url}/{name}")
            raise

    def make_folder(self, key: str) -> None:
        """Other hosts may be making it too. The top folder must exist, so that none comes back to life."""
        coherence.make_folders(f"{self.url}/{key}", below=self.url)

    def keys(self) -> list[str]:
        found = (os.path.join(folder, name) for folder, _, names in os.walk(self.url) for name in names)
        return [path[len(self.url) + 1 :] for path in found]

    def stamp(self) -> str:
        return Folder(self.url).stamp()


def check_local(path: str) -> str:
    """Refuse a URL, also as `pathlib` shortens it, unless a folder such as `s3:` shows that it is a path."""
    scheme = re.match(r"[A-Za-z][\w+.:-]*:(?=/)", path)
    if scheme and not os.path.isdir(scheme[0]):
        raise ValueError(
            f"{path!r} is a URL, but only the files and folders of a mounted file system can be used, and "
            "Zarr at s3:// as text; pass a path, and copy the data from or to that address with another tool"
        )
    return path


def is_s3(path: object) -> bool:
    """A folder named `s3:` makes it a path."""
    return isinstance(path, str) and path.startswith("s3://") and not os.path.isdir("s3:")


def refuse_keys(*paths: object, endpoint_url: object = None) -> None:
    """Before a URL can become part of a message."""
    urls = (path for path in paths if isinstance(path, str))
    if "@" in str(endpoint_url) or any(re.match(r"(?i)(s3|https?)://[^/]*(@|:.*@)", url) for url in urls):
        raise ValueError("a URL cannot hold keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead")
