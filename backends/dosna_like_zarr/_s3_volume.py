"""A dataset on S3, and putting in place the objects that a commit has staged for it."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator

from dosna_like.base.errors import DatasetNotFoundError, PoolNotFoundError
from dosna_like.base.grid import Array, Mask, Region
from dosna_like.base.threads import overlapped
from dosna_like.formats.shared_store import Access, replaced
from dosna_like.formats.zarr.catalog import Catalog, Listing
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.stored import Metadata
from dosna_like.io import coherence
from dosna_like.io.s3.client import pause
from dosna_like.io.s3.leases import is_alive
from dosna_like.io.s3.objects import S3Blobs
from dosna_like_zarr._zarr_volume import Edit, ZarrVolume

_SILENCE = 1 / 3  # Of a lease's term. By then a live job has renewed it twice.


class _Revised(Exception):
    """A commit has come during a write in place, and may have put its own chunks over that."""


class S3Volume(ZarrVolume):
    """A part of a chunk is written by compare-and-swap, again and again until it holds."""

    blobs: S3Blobs

    def __init__(self, access: Access, catalog: Catalog, name: str, prefix: str, listing: Listing) -> None:
        staged = listing.staged(prefix)
        blobs = catalog.blobs
        super().__init__(blobs.at(prefix), access, blobs.in_flight, blobs.at(staged) if staged else None)
        self._catalog, self._name, self._prefix = catalog, name, prefix
        self.revision = [None if staged else listing.revisions.get(prefix)]
        """The last commit that is known to be in place. This volume at other lengths shares the list."""

    def await_commit(self) -> None:
        if staged := self._catalog.load()[1].staged(self._prefix):
            with contextlib.suppress(OSError):
                if not self._access.readonly:
                    complete_commits(self._catalog)
            self.show_staged(self._catalog.blobs.at(staged))

    def write(self, region: Region, data: Array, mask: Mask = None) -> None:
        self._until_confirmed(functools.partial(super().write, region, data, mask))

    def _describe(self, edit: Callable[[Metadata], bytes]) -> None:
        self._until_confirmed(functools.partial(super()._describe, edit))

    def _until_confirmed(self, change: Callable[[], None]) -> None:
        for attempt in itertools.count():
            if attempt or self._staged:
                self.revision[0] = complete_commits(self._catalog).revisions.get(self._prefix)
                self._staged = None
            with contextlib.suppress(_Revised):
                return change()

    def check_current(self) -> None:
        if not (prefix := self._catalog.load()[1].datasets.get(self._name)):
            url = f"{self._catalog.blobs.url}/{self._name}"
            raise DatasetNotFoundError(f"{url} has been deleted, so it cannot be written") from None
        if prefix != self._prefix:
            raise replaced(self.blobs.url) from None

    @contextlib.contextmanager
    def _changing(self, chunks: range | None = None) -> Iterator[None]:
        """A write counts only if the version is still current afterwards, and is not about to be replaced.

        A job that replaces a version by a result of its own marks it, and then checks that nothing was
        written. Removing the mark makes that job check again.
        """

        known = self.revision[0]

        def confirm(listing: Listing) -> None:
            if self._prefix not in listing.datasets.values():  # A rename loses no write.
                raise FileNotFoundError(self.url)
            if listing.revisions.get(self._prefix) != known:
                raise _Revised
            listing.seals.pop(self._prefix, None)

        self._catalog.blobs.check_conditions()  # `cleanup` finds a killed trial only there.
        try:
            yield
            self._catalog.change(confirm)
        except (FileNotFoundError, PoolNotFoundError):
            # MinIO lets a swap bring back the description of a version that has just been removed.
            if not chunks and self._prefix not in self._catalog.load()[1].prefixes():
                self.blobs.delete(DOCUMENT)
            self.check_current()
            raise
        finally:
            coherence.new_write()

    def _replace(self, key: str, data: bytes) -> None:
        self.blobs.put(key, data)

    def _edit(self, key: str, edit: Edit) -> None:
        for attempt in itertools.count(-3):
            old = self.blobs.get(key)
            if (new := edit(old)) == (old and old.data) or self.blobs.swap(key, old, new):
                return
            pause(min(attempt, 4))


def complete_commits(catalog: Catalog) -> Listing:
    """Wait for the commits of live jobs, and complete those of others. Gives a listing that has none."""
    while (listing := catalog.read()).unfinished:
        prefix = listing.unfinished[0]
        if is_alive(catalog.blobs.at(prefix), share=_SILENCE):
            time.sleep(0.05)
            continue
        for version in (version for version, last in listing.revisions.items() if last == prefix):
            staged, array = catalog.blobs.at(f"{prefix}/{version}"), catalog.blobs.at(version)
            chunks = [key for key in staged.keys() if key != DOCUMENT]  # noqa: SIM118
            overlapped(functools.partial(put_in_place, staged, array), chunks, array.in_flight)
            put_in_place(staged, array, DOCUMENT)
            staged.clear(first=DOCUMENT)
        end_commit(catalog, prefix)
    return listing


def put_in_place(staged: S3Blobs, array: S3Blobs, key: str) -> None:
    """However late it comes, it undoes no later write: that comes only once the staged object has gone."""
    for attempt in itertools.count(-3):
        old, new = array.get(key), staged.get(key)
        if not new or (old.data == new.data if old else key == DOCUMENT) or array.swap(key, old, new.data):
            return
        pause(min(attempt, 4))


def end_commit(catalog: Catalog, prefix: str) -> None:
    """Once its objects are in place, and the staged ones are deleted."""

    def end(listing: Listing) -> None:
        listing.unfinished = [each for each in listing.unfinished if each != prefix]

    catalog.change(end)
