"""Giving an exported array its URL on S3, where nothing can be renamed.

A job holds a lease on the prefix, and writes under a hidden one of its own. So the old array stays whole
until the new one is, and a job that was taken for dead disturbs nobody when it wakes. The server then copies
the chunks into place, and the top `zarr.json` comes last.
"""

import contextlib
from collections.abc import Callable, Sequence

from dosna_like.base.errors import AlreadyExistsError
from dosna_like.base.threads import overlapped
from dosna_like.formats.zarr.catalog import is_catalog
from dosna_like.formats.zarr.documents import DESCRIPTIONS, DOCUMENT, Document, as_text
from dosna_like.formats.zarr.stored import is_stored
from dosna_like.io.blobs import Blobs
from dosna_like.io.s3.leases import LEASE, Lease
from dosna_like.io.s3.objects import TRIAL, S3Blobs
from dosna_like.io.workspace import name_taken

_DRAFT = ".draft-"
_BATCH = 128  # Of objects that are copied or deleted, between two looks at the lease.


def check_not_of_a_store(target: Blobs) -> None:
    if is_stored(blob := target.get(DOCUMENT)) or is_catalog(blob):
        raise IsADirectoryError(f"{target.url} is a pool or a dataset of a store, so no export replaces it")


def _other_entries(target: S3Blobs) -> list[str]:
    return [entry for entry in target.entries() if not entry.startswith((TRIAL, LEASE))]


def _drafts(target: S3Blobs, entries: list[str], whole: bool) -> list[S3Blobs]:
    drafts = [target.at(entry[:-1]) for entry in entries if entry.startswith(_DRAFT) and entry[-1] == "/"]
    return [draft for draft in drafts if bool(draft.get(DOCUMENT)) == whole]


def whole_draft(target: S3Blobs) -> S3Blobs | None:
    """The array, for as long as a job replaces it or after one was killed in that."""
    return next(iter(_drafts(target, target.entries(), whole=True)), None)


def check_prefix(target: S3Blobs, overwrite: bool) -> bool:
    """Whether there is an array to replace. What has a lease and no description is a dead export's."""
    check_not_of_a_store(target)
    entries = _other_entries(target)
    found = [target] if set(DESCRIPTIONS) & set(entries) else _drafts(target, entries, whole=True)
    if found and not overwrite:
        raise name_taken(found[0].url)
    if entries and not found and not target.get(LEASE) and _other_entries(target) == entries:
        raise IsADirectoryError(f"{target.url} holds other objects, so it is not replaced")
    return bool(found)


class Upload:
    """One rank holds the lease, and calls these methods."""

    def __init__(self, target: S3Blobs, overwrite: bool) -> None:
        self._target, self._overwrite = target, overwrite
        self._lease: Lease | None = None
        self._draft, self._replaces = "", False
        self._only_copy = False
        """Whether the old array has given way to the draft, which is not yet in its place."""

    def begin(self) -> str:
        """The key under which to write."""
        target = self._target
        check_prefix(target, self._overwrite)
        self._lease = Lease.take(target)
        if not self._lease:
            raise AlreadyExistsError(f"another job is writing {target.url}")
        self._draft, self._replaces = _DRAFT + self._lease.owner, check_prefix(target, self._overwrite)
        for draft in _drafts(target, target.entries(), whole=False):
            self._for_each(draft.delete, draft.keys())
        return self._draft

    def _for_each(self, action: Callable[[str], object], keys: Sequence[str]) -> None:
        assert self._lease
        for first in range(0, len(keys), _BATCH):
            self._lease.check_held()
            overlapped(action, keys[first : first + _BATCH], self._target.in_flight)

    def publish(self, document: Document) -> None:
        target, own, text = self._target, f"{self._draft}/", as_text(document)
        keys = [key for key in target.keys() if not key.startswith((LEASE, TRIAL))]  # noqa: SIM118
        new = [key.removeprefix(own) for key in keys if key.startswith(own)]
        old = [key for key in keys if not key.startswith(own)]
        if self._replaces:
            self._for_each(lambda key: target.put(key, text), [own + DOCUMENT])
            self._only_copy = True
        try:
            self._for_each(target.delete, [key for key in old if key.endswith(DESCRIPTIONS)])
            self._for_each(target.delete, [key for key in old if not key.endswith(DESCRIPTIONS)])
            self._for_each(lambda key: target.copy(own + key, key), new)
            self._for_each(lambda key: target.put(key, text), [DOCUMENT])
        except OSError as error:
            if self._only_copy:
                raise OSError(f"{error}; the new array is whole at {target.url}/{self._draft}") from None
            raise
        self._only_copy = False

    def close(self) -> None:
        """What cannot be removed now is removed by the next export to this URL."""
        if not (lease := self._lease):
            return
        lease.stop()
        with contextlib.suppress(OSError):
            if self._draft and not self._only_copy:
                self._target.at(self._draft).clear(first=DOCUMENT)
            if lease.release() and (self._target.get(DOCUMENT) or not _other_entries(self._target)):
                self._target.delete(LEASE)
