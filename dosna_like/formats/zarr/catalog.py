"""A pool on S3: one object that names the version of each dataset, and changes only by compare-and-swap.

S3 has neither locks nor renames. Each version is a plain array under a prefix that is never used again, so
one swap of this object publishes, renames or deletes a dataset, or deletes the pool.
"""

import json
import re
from dataclasses import dataclass, field

from dosna_like.base.errors import CorruptDataError, PoolNotFoundError
from dosna_like.formats.zarr.documents import DOCUMENT, as_text, group_document, has_attr
from dosna_like.formats.zarr.stored import check_format
from dosna_like.io.blobs import Blob
from dosna_like.io.s3.objects import S3Blobs

_FORMAT = 1
_ATTR = "dosna_like_pool"
_VERSION = re.compile(r"[\w-]{1,40}\.[0-9a-f]{32}", re.ASCII)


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

    def prefixes(self) -> set[str]:
        return {*self.datasets.values(), *self.drafts}

    def as_text(self) -> bytes:
        return as_text(group_document({_ATTR: {"format": _FORMAT, **vars(self)}}))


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
            if not all(map(is_version, listing.prefixes())):
                raise ValueError("it names a prefix that is not of the pool")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptDataError(f"{self.blobs.url}/{DOCUMENT} is damaged: {error}") from None
        return listing

    def exists(self) -> bool:
        return self.load()[1].exists

    def read(self) -> Listing:
        return self.of_a_pool(self.load()[1])

    def of_a_pool(self, listing: Listing) -> Listing:
        if not listing.exists:
            raise PoolNotFoundError(f"the pool at {self.blobs.url} has been deleted")
        return listing
