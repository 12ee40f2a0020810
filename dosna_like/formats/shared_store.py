"""What stores that several jobs may use at once have in common, in a folder or on S3."""

import errno
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from dosna_like._comm import ALONE
from dosna_like.base.errors import DatasetNotFoundError, ReadOnlyError
from dosna_like.base.grid import Array, Mask, Region
from dosna_like.io import coherence
from dosna_like.io.syncing import Unflushed, sync_path
from dosna_like.storage import Ranks, Store, Volume


class Access(NamedTuple):
    """How a cluster uses its datasets. The defaults are for a process that only reads one."""

    readonly: bool = True
    ranks: Ranks = ALONE
    sync: bool | None = False
    unflushed: Unflushed = Unflushed()
    unsafe: str = ""
    """Why the mount cannot make writes in place safe, if so."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self.readonly,)

    @property
    def durable(self) -> bool:
        """Whether a power cut must damage nothing."""
        return self.sync is not False

    def sync_names(self, folder: str) -> None:
        if self.durable:
            sync_path(folder)

    def check_in_place(self, path: str) -> None:
        if self.unsafe:
            raise ReadOnlyError(
                f"cannot write to {path} in place, since its file system would lose writes: {self.unsafe}, "
                "or use collective calls such as load(), apply() and generate(), which are safe there"
            )


class SharedStore(Store):
    """A subclass implements `delete_if`."""

    whole_chunks = True
    access: Access

    def delete(self, pool: str, name: str) -> None:
        self.delete_if(pool, name, lambda: None)

    def flush(self) -> None:
        self.access.unflushed.flush()


class SharedVolume(Volume):
    """One version of a dataset, which another job may replace or delete."""

    @abstractmethod
    def write(self, region: Region, data: Array, mask: Mask = None) -> None:
        """Store the part of `data` that the mask selects."""

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        self.write(region, data, mask)

    def write_fields(self, region: Region, data: Array, names: Sequence[str]) -> None:
        self.write(region, data, list(names))

    def _raise_explained(self, error: OSError, path: str) -> NoReturn:
        if error.errno in coherence.GONE:  # An NFS server frees a file that another host has replaced.
            self.check_current()
        if error.errno in (errno.EACCES, errno.EPERM):
            raise ReadOnlyError(f"cannot write {path}: {error.strerror}") from None
        raise error


def deleted(pool: str, name: str) -> DatasetNotFoundError:
    return DatasetNotFoundError(f"dataset {name!r} of pool {pool!r} has been deleted")


def replaced(path: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"another job has replaced {path}, and this handle shows the old version; "
        "take a new handle from the pool to write"
    )
