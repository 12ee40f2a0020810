"""A pool on S3: one object that names the version of each dataset, and changes only by compare-and-swap.

S3 has neither locks nor renames. Each version is a plain array under a prefix that is never used again, so
one swap of this object publishes, renames or deletes a dataset, or deletes the pool.
"""

import dataclasses
import itertools
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from dosna_like._base.errors import CorruptDataError, PoolNotFoundError
from dosna_like._system.threads import in_order
from dosna_like.formats.zarr.documents import DOCUMENT, as_text, group_document, has_attr
from dosna_like.formats.zarr.stored import check_format
from dosna_like.io.blobs import Blob
from dosna_like.io.s3.client import pause
from dosna_like.io.s3.objects import S3Blobs

_T = TypeVar("_T")
_FORMAT = 1
_ATTR = "dosna_like_pool"
_VERSION = re.compile(r"[\w-]{1,40}\.[0-9a-f]{32}", re.ASCII)
_KEPT_CHANGES = 256


def new_version(name: str) -> str:
    """A prefix that hints at the dataset's first name. No other text of a user's becomes part of a key."""
    return f"{re.sub(r'[^A-Za-z0-9-]', '_', name)[:40]}.{uuid.uuid4().hex}"


def is_catalog(blob: Blob | None) -> bool:
    return has_attr(blob, _ATTR)


def is_version(prefix: str) -> bool:
    return bool(_VERSION.fullmatch(prefix))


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

    def drop(self, name: str) -> None:
        self.seals.pop(self.datasets.pop(name, ""), None)

    def prefixes(self) -> set[str]:
        return {*self.datasets.values(), *self.drafts}


class Catalog:
    def __init__(self, blobs: S3Blobs) -> None:
        self.blobs = blobs
        self._known: Blob | None = None

    def _load(self) -> tuple[Blob | None, Listing | None]:
        """The listing is None if the object is another program's."""
        blob = self._known = self.blobs.get_again(DOCUMENT, self._known)
        if blob is None or not is_catalog(blob):
            return blob, None if blob else Listing()
        try:
            fields = json.loads(blob.data)["attributes"][_ATTR]
            check_format(self.blobs.url, fields.pop("format"), _FORMAT)
            listing = Listing(**fields)
            if not all(map(is_version, listing.prefixes())):
                raise ValueError("it names a prefix that is not of the pool")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptDataError(f"{self.blobs.url}/{DOCUMENT} is damaged: {error}") from None
        return blob, listing

    def exists(self) -> bool:
        listing = self._load()[1]
        return bool(listing and listing.exists)

    def read(self) -> Listing:
        return self._of_a_pool(self._load()[1])

    def _of_a_pool(self, listing: Listing | None) -> Listing:
        if not listing or not listing.exists:
            raise PoolNotFoundError(f"the pool at {self.blobs.url} has been deleted")
        return listing

    def change(self, edit: Callable[[Listing], _T], *, must_exist: bool = True) -> _T:
        """Apply `edit` to the present listing, once, whatever other jobs do meanwhile."""
        token, results = uuid.uuid4().hex[:12], list[_T]()
        for attempt in itertools.count():
            blob, listing = self._load()
            if listing is None or (blob is None and any(in_order(self.blobs.get, (".zarray", ".zgroup"), 2))):
                raise FileExistsError(f"{self.blobs.url} holds another program's Zarr data")
            if token in listing.changes:
                break
            before = dataclasses.asdict(listing)
            results.append(edit(self._of_a_pool(listing) if must_exist else listing))
            if dataclasses.asdict(listing) == before:
                break
            listing.changes = [*listing.changes, token][-_KEPT_CHANGES:]
            text = as_text(group_document({_ATTR: {"format": _FORMAT, **vars(listing)}}))
            if self.blobs.swap(DOCUMENT, blob, text):
                break
            pause(min(attempt, 6))
        return results[-1]
