"""A dataset on S3. A part of a chunk is written by compare-and-swap, again and again until it holds."""

import itertools
from collections.abc import Callable

from dosna_like._base.errors import DatasetNotFoundError, PoolNotFoundError, ReadOnlyError
from dosna_like._comm import Group
from dosna_like.formats.zarr.catalog import Catalog, Listing
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.encoding import Document
from dosna_like.io import coherence
from dosna_like.io.s3.client import pause
from dosna_like.io.s3.objects import S3Blobs
from dosna_like.io.syncing import Unflushed
from dosna_like_zarr._zarr_volume import Edit, ZarrVolume


class S3Volume(ZarrVolume):
    blobs: S3Blobs

    def __init__(
        self, catalog: Catalog, name: str, prefix: str, group: Group, eager: bool, unflushed: Unflushed
    ) -> None:
        super().__init__(catalog.blobs.at(prefix), group, eager, unflushed)
        self._catalog, self._name, self._prefix = catalog, name, prefix

    def _check_listed(self, listing: Listing) -> None:
        if self._name not in listing.datasets:
            raise self._deleted()
        if listing.datasets[self._name] != self._prefix:
            raise self._replaced()

    def _deleted(self) -> DatasetNotFoundError:
        return DatasetNotFoundError(
            f"{self._catalog.blobs.url}/{self._name} has been deleted, so it cannot be written"
        )

    def check_current(self) -> None:
        try:
            self._check_listed(self._catalog.read())
        except PoolNotFoundError:
            raise self._deleted() from None

    def _changing(self, chunks: range | None, change: Callable[[], None]) -> None:
        """A write counts only if the version is still current afterwards, and is not about to be replaced.

        A job that replaces a version by a result of its own seals it, and then checks that nothing was
        written. Removing the seal makes that job check again.
        """

        def confirm(listing: Listing) -> None:
            if self._prefix not in listing.datasets.values():  # A rename loses no write.
                self._check_listed(listing)
            listing.seals.pop(self._prefix, None)

        self._catalog.blobs.check_conditions()
        try:
            change()
            self._catalog.change(confirm)
        except (FileNotFoundError, PoolNotFoundError):
            self.check_current()
            raise
        finally:
            coherence.new_write()

    def _changing_description(self, edit: Callable[[Document], Document]) -> None:
        try:
            super()._changing_description(edit)
        except (DatasetNotFoundError, ReadOnlyError):
            # MinIO lets the swap bring back the description of a version that has just been removed.
            if self._prefix not in self._catalog.read().prefixes():
                self.blobs.delete(DOCUMENT)
            raise

    def _replace(self, key: str, data: bytes) -> None:
        self.blobs.put(key, data)

    def _edit(self, key: str, edit: Edit) -> None:
        for attempt in itertools.count(-3):
            old = self.blobs.get(key)
            if (new := edit(old)) == (old and old.data) or self.blobs.swap(key, old, new):
                return
            pause(min(attempt, 4))
