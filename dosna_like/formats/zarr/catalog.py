"""A pool on S3: one object that names the version of each dataset, and changes only by compare-and-swap.

S3 has neither locks nor renames. Each version is a plain array under a prefix that is never used again, so
one swap of this object publishes, renames or deletes a dataset, or deletes the pool.
"""

import contextlib
import copy
import itertools
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dosna_like.base.errors import CorruptDataError, PoolNotFoundError
from dosna_like.base.threads import in_order
from dosna_like.formats.zarr.documents import DOCUMENT, as_text, group_document, has_attr
from dosna_like.formats.zarr.stored import check_format
from dosna_like.io.blobs import Blob
from dosna_like.io.s3.client import pause
from dosna_like.io.s3.leases import is_alive
from dosna_like.io.s3.objects import TRIAL, S3Blobs
from dosna_like.io.workspace import name_taken

_T = TypeVar("_T")
_FORMAT = 2
_SINCE_2 = "attrs", "revisions", "unfinished"
"""A catalog in which these fields are empty has version 1."""
_KEPT_CHANGES = 256
_ATTR = "dosna_like_pool"
_VERSION = re.compile(r"[\w-]{1,40}\.[0-9a-f]{32}", re.ASCII)


def is_catalog(blob: Blob | None) -> bool:
    return has_attr(blob, _ATTR)


@dataclass
class Listing:
    """The content of a catalog."""

    exists: bool = False
    """A deleted pool leaves its catalog, since MinIO lets a swap of a missing object succeed."""
    datasets: dict[str, str] = field(default_factory=dict)
    """The version of each name."""
    drafts: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """By version: its `name`, the `owner` who alone may publish it, and the `plan` if it can be resumed."""
    seals: dict[str, str] = field(default_factory=dict)
    """The versions that a job is about to replace, unless a write in place removes the seal first."""
    changes: list[str] = field(default_factory=list)
    """The ids of the latest swaps, by which a job recognises one of its own whose reply was lost."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """Those of the pool, as `json_attrs.changed` gives them."""
    revisions: dict[str, str] = field(default_factory=dict)
    """By version: the prefix under which the last commit that changed it was staged."""
    unfinished: list[str] = field(default_factory=list)
    """Those of these prefixes whose objects may not all have been copied into place."""

    def prefixes(self) -> set[str]:
        return {*self.datasets.values(), *self.drafts, *self.unfinished}

    def staged(self, version: str) -> str | None:
        """Where an unfinished commit has objects for a version."""
        prefix = self.revisions.get(version)
        return f"{prefix}/{version}" if prefix in self.unfinished else None

    def fields(self) -> dict[str, Any]:
        used = {name: value for name, value in vars(self).items() if value or name not in _SINCE_2}
        return {"format": _FORMAT if used.keys() & _SINCE_2 else 1, **used}


class Catalog:
    def __init__(self, blobs: S3Blobs) -> None:
        self.blobs = blobs
        self._known: Blob | None = None

    def load(self) -> tuple[Blob | None, Listing]:
        """The object, which may be another program's, and what it lists."""
        blob = self._known = self.blobs.get(DOCUMENT, known=self._known)
        return blob, self._parsed(blob) if blob and is_catalog(blob) else Listing()

    def _parsed(self, blob: Blob) -> Listing:
        try:
            fields = json.loads(blob.data)["attributes"][_ATTR]
            check_format(self.blobs.url, fields.pop("format"), _FORMAT)
            listing = Listing(**fields)
            if not all(map(_VERSION.fullmatch, listing.prefixes())):
                raise ValueError("it names a prefix that is not of the pool")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptDataError(f"{self.blobs.url}/{DOCUMENT} is damaged: {error}") from None
        return listing

    def exists(self) -> bool:
        return self.load()[1].exists

    def read(self) -> Listing:
        return self._of_a_pool(self.load()[1])

    def _of_a_pool(self, listing: Listing) -> Listing:
        if not listing.exists:
            raise PoolNotFoundError(f"the pool at {self.blobs.url} has been deleted")
        return listing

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
            result = edit(listing := copy.deepcopy(self._of_a_pool(found) if must_exist else found))
            dropped = found.prefixes() - listing.prefixes()
            listing.seals = {prefix: mark for prefix, mark in listing.seals.items() if prefix not in dropped}
            listing.revisions = {key: value for key, value in listing.revisions.items() if key not in dropped}
            if listing == found:
                break
            listing.changes = [*listing.changes, token][-_KEPT_CHANGES:]
            document = group_document({_ATTR: listing.fields()})
            if self.blobs.swap(DOCUMENT, blob, as_text(document)):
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
            raise name_taken(f"{self.blobs.url}/{name}")
        listing.datasets[name] = prefix

    def abandon_dead(self, prefixes: list[str]) -> list[str]:
        """Remove those of some drafts that no live job holds. One that is resumed has a new owner."""
        drafts = self.read().drafts if prefixes else {}
        dead = {each: drafts.get(each) for each in prefixes if not is_alive(self.blobs.at(each))}

        def abandon(listing: Listing) -> list[str]:
            found = [each for each, draft in dead.items() if listing.drafts.get(each) == draft]
            listing.drafts = {each: draft for each, draft in listing.drafts.items() if each not in found}
            return [each for each in found if each not in listing.prefixes()]

        self._remove(removed := self.change(abandon) if dead else [])
        return removed

    def cleanup(self) -> list[str]:
        """A prefix that the catalog lacks was left by a kill, or by a write that came too late."""
        entries, listing = self.blobs.entries(), self.read()
        strays = {entry[:-1] for entry in entries if _VERSION.fullmatch(entry[:-1])} - listing.prefixes()
        removed = self.abandon_dead([*listing.drafts, *strays])
        trials = [entry for entry in entries if entry.startswith(TRIAL) and not is_alive(self.blobs, entry)]
        self.blobs.delete(*trials)
        return [f"{self.blobs.url}/{prefix}" for prefix in sorted(removed + trials)]
