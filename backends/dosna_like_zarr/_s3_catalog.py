"""Changing the catalog of a pool on S3, and removing what it no longer lists."""

import contextlib
import copy
import itertools
import uuid
from collections.abc import Callable
from typing import TypeVar

from dosna_like.base.errors import AlreadyExistsError
from dosna_like.base.threads import in_order
from dosna_like.formats.zarr.catalog import Catalog, Listing, is_catalog, is_version
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.io.s3.client import pause
from dosna_like.io.s3.leases import is_alive
from dosna_like.io.s3.objects import TRIAL

_T = TypeVar("_T")
_KEPT_CHANGES = 256


class PoolCatalog(Catalog):
    def change(self, edit: Callable[[Listing], _T], *, must_exist: bool = True) -> _T:
        """Apply `edit` to the present listing, once, whatever other jobs do meanwhile.

        The versions and drafts that it takes out of the listing are then removed.
        """
        token = uuid.uuid4().hex[:12]
        for attempt in itertools.count():
            blob, found = self.load()
            if not found.exists and (not is_catalog(blob) if blob else self._holds_version_2()):
                raise FileExistsError(f"{self.blobs.url} holds another program's Zarr data")
            if token in found.changes:
                break
            result = edit(listing := copy.deepcopy(self.of_a_pool(found) if must_exist else found))
            dropped = found.prefixes() - listing.prefixes()
            listing.seals = {prefix: mark for prefix, mark in listing.seals.items() if prefix not in dropped}
            if listing == found:
                break
            listing.changes = [*listing.changes, token][-_KEPT_CHANGES:]
            if self.blobs.swap(DOCUMENT, blob, listing.as_text()):
                break
            pause(min(attempt, 6))
        with contextlib.suppress(OSError):  # The change stands, and `cleanup` removes the rest.
            self._remove(sorted(dropped))
        return result

    def _holds_version_2(self) -> bool:
        return any(in_order(self.blobs.get, (".zarray", ".zgroup"), 2))

    def _remove(self, prefixes: list[str]) -> None:
        """A description goes first, so that no reader takes a chunk that has gone for the fill value."""
        for prefix in prefixes:
            self.blobs.at(prefix).clear(first=DOCUMENT)

    def give_name(self, listing: Listing, name: str, prefix: str, overwrite: bool) -> None:
        if listing.datasets.pop(name, None) and not overwrite:
            url = f"{self.blobs.url}/{name}"
            raise AlreadyExistsError(f"{url} already exists; pass overwrite=True to replace it")
        listing.datasets[name] = prefix

    def abandon_dead(self, prefixes: list[str]) -> list[str]:
        """Remove those of some drafts that no live job holds. One that is resumed has a new owner."""
        drafts = self.read().drafts if prefixes else {}
        dead = {each: drafts.get(each) for each in prefixes if not is_alive(self.blobs.at(each))}

        def abandon(listing: Listing) -> list[str]:
            found = [each for each, draft in dead.items() if listing.drafts.get(each) == draft]
            listing.drafts = {each: draft for each, draft in listing.drafts.items() if each not in found}
            return [each for each in found if each not in listing.datasets.values()]

        self._remove(removed := self.change(abandon) if dead else [])
        return removed

    def cleanup(self) -> list[str]:
        """A prefix that the catalog lacks was left by a kill, or by a write that came too late."""
        entries, listing = self.blobs.entries(), self.read()
        strays = {entry[:-1] for entry in entries if is_version(entry[:-1])} - listing.prefixes()
        removed = self.abandon_dead([*listing.drafts, *strays])
        trials = [entry for entry in entries if entry.startswith(TRIAL) and not is_alive(self.blobs, entry)]
        self.blobs.delete(*trials)
        return [f"{self.blobs.url}/{prefix}" for prefix in sorted(removed + trials)]
