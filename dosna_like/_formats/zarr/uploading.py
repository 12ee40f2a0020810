"""Giving an exported array its URL on S3, where nothing can be renamed.

The job holds a lease on the prefix, and writes the top `zarr.json` last. An array that replaces another is
first written beside it, so the old one stays whole until the new one is.
"""

import contextlib

from dosna_like._errors import AlreadyExistsError
from dosna_like._formats.zarr.documents import DOCUMENT
from dosna_like._formats.zarr.nodes import DESCRIPTIONS
from dosna_like._ranks import Group
from dosna_like._system.leases import LEASE, Lease
from dosna_like._system.s3 import TRIAL, S3Blobs
from dosna_like._system.threads import overlapped

_STAGED = ".draft-"


def _other_entries(target: S3Blobs) -> list[str]:
    return [entry for entry in target.entries() if not entry.startswith((TRIAL, LEASE))]


def check_prefix(target: S3Blobs, overwrite: bool) -> bool:
    """Whether there is an array to replace. What has a lease and no description is a dead export's."""
    entries = _other_entries(target)
    described = not set(DESCRIPTIONS).isdisjoint(entries)
    if described and not overwrite:
        raise AlreadyExistsError(f"{target.url} already exists; pass overwrite=True to replace it")
    if entries and not described and not target.get(LEASE) and _other_entries(target) == entries:
        raise IsADirectoryError(f"{target.url} holds other objects, so it is not replaced")
    return described


class Upload:
    """Each method is collective. Rank 0 holds the lease."""

    def __init__(self, group: Group, target: S3Blobs, overwrite: bool) -> None:
        self._group, self._target, self._overwrite = group, target, overwrite
        self._lease: Lease | None = None
        self._staged = ""
        """The prefix that is written to, under the target."""
        self._discards = False
        """Whether what has been written is to go if the export ends here."""

    def begin(self) -> S3Blobs:
        """Where to write."""
        return self._target.at(self._group.first(self._claim))

    def _claim(self) -> str:
        check_prefix(self._target, self._overwrite)
        self._lease = Lease.take(self._target)
        if not self._lease:
            raise AlreadyExistsError(f"another job is writing {self._target.url}")
        if check_prefix(self._target, self._overwrite):
            self._staged = _STAGED + self._lease.owner
        else:
            self._clear()
        self._discards = True
        return self._staged

    def _clear(self) -> None:
        """Remove all but the lease and what this job has staged. The descriptions go first."""
        kept = f"{self._staged}/", TRIAL
        keys = [key for key in self._target.keys() if key != LEASE and not key.startswith(kept)]  # noqa: SIM118
        self._target.delete(*(key for key in keys if key in DESCRIPTIONS))
        self._target.delete(*(key for key in keys if key not in DESCRIPTIONS))

    def publish(self, document: bytes) -> None:
        self._group.first(lambda: self._publish(document))

    def _publish(self, document: bytes) -> None:
        assert self._lease
        target, staged = self._target, self._target.at(self._staged)
        self._lease.check_held()
        self._discards = False
        if self._staged:
            keys = staged.keys()
            staged.put(DOCUMENT, document)  # Should the job end before the copy does, it can be read here.
            self._clear()
            overlapped(lambda key: target.copy(f"{self._staged}/{key}", key), keys, target.in_flight)
        target.put(DOCUMENT, document)
        self._discards = bool(self._staged)

    def close(self) -> None:
        """What cannot be removed now is removed by the next export to this URL."""
        if not (lease := self._lease):
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(lease.stop)
            lease.check_held()
            if self._discards:
                staged = self._target.at(self._staged)
                staged.delete(*(key for key in staged.keys() if key != LEASE))  # noqa: SIM118
            lease.release()
            if self._target.get(DOCUMENT) or not _other_entries(self._target):
                self._target.delete(LEASE)
