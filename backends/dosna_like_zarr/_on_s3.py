"""A store on S3. Rank 0 makes each change to a pool's catalog, and holds the lease of each draft."""

import contextlib
import errno
import itertools
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from dosna_like.base.errors import AlreadyExistsError
from dosna_like.base.threads import in_order
from dosna_like.formats.json_attrs import exact_values
from dosna_like.formats.shared_store import Access, SharedStore, deleted
from dosna_like.formats.zarr.catalog import Catalog, Listing
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.stored import Metadata
from dosna_like.io.s3.objects import S3Blobs, Server
from dosna_like.io.syncing import Unflushed
from dosna_like.storage import Draft, Layout, Ranks, Transaction, Volume
from dosna_like_zarr._s3_drafts import S3Draft, S3Transaction, resumable, still_building
from dosna_like_zarr._s3_volume import S3Volume, complete_commits


class S3Store(SharedStore):
    grows, appends, keeps_scratch = True, False, False

    def __init__(self, name: str, ranks: Ranks, *, readonly: bool, sync: bool | None, server: Server) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._root, self.access = S3Blobs(name, server), Access(readonly, ranks, sync, Unflushed())
        self._catalogs: dict[str, Catalog] = {}
        if not ranks.first(self._root.entries) and readonly:
            raise FileNotFoundError(f"there is no store at {self._root.url}")

    def _catalog(self, pool: str) -> Catalog:
        """The command line calls the store's own prefix "."."""
        return self._catalogs.setdefault(pool, Catalog(self._root.at("" if pool == "." else pool)))

    def pools(self) -> list[str]:
        names = [entry[:-1] for entry in self._root.entries() if entry[-1] == "/" and entry[0] != "."]
        exists = in_order(lambda name: self._catalog(name).exists(), names, self._root.in_flight)
        return list(itertools.compress(names, exists))

    def create_pool(self, pool: str) -> None:
        def create(listing: Listing) -> None:
            if listing.exists:
                raise AlreadyExistsError(f"{self._catalog(pool).blobs.url} already exists")
            listing.exists = True

        self.ranks.first(lambda: self._catalog(pool).change(create, must_exist=False))

    def delete_pool(self, pool: str) -> None:
        def delete(listing: Listing) -> None:
            if listing.drafts:
                raise OSError(errno.EBUSY, f"pool {pool!r} was not deleted, as another job is writing to it")
            listing.exists, listing.datasets, listing.attrs = False, {}, {}

        self.cleanup(pool)
        self.ranks.first(lambda: self._catalog(pool).change(delete))

    def names(self, pool: str) -> list[str]:
        return list(self._catalog(pool).read().datasets)

    def contains(self, pool: str, name: str) -> bool:
        return name in self._catalog(pool).load()[1].datasets

    def open(self, pool: str, name: str) -> Volume:
        catalog = self._catalog(pool)
        while prefix := (listing := self._settled(catalog)).datasets.get(name):
            try:
                return S3Volume(self.access, catalog, name, prefix, listing)
            except FileNotFoundError:  # Another job may have replaced it since.
                if catalog.read().datasets.get(name) == prefix:
                    raise
        raise deleted(pool, name)

    def _settled(self, catalog: Catalog) -> Listing:
        """Where a killed job's commit cannot be completed, readers still see it."""
        listing = catalog.read()
        if listing.unfinished and not self.readonly:
            with contextlib.suppress(OSError):
                return complete_commits(catalog)
        return listing

    def transaction(self, pool: str) -> Transaction:
        return S3Transaction(self, pool, self._catalog(pool))

    def attrs(self, pool: str) -> dict[str, Any]:
        return exact_values(self._settled(self._catalog(pool)).attrs)

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        def delete(listing: Listing) -> None:
            if not listing.datasets.pop(name, None):
                raise deleted(pool, name)
            check()

        self.ranks.first(lambda: self._catalog(pool).change(delete))

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        def rename(listing: Listing) -> None:
            if old not in listing.datasets:
                raise deleted(pool, old)
            self._catalog(pool).give_name(listing, new, listing.datasets.pop(old), overwrite)

        self.ranks.first(lambda: self._catalog(pool).change(rename))

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        def new_prefix() -> str:
            """It hints at the dataset's first name. No other text of a user's becomes part of a key."""
            if plan is not None:
                catalog.abandon_dead(resumable(catalog.read(), name))
            return f"{re.sub(r'[^A-Za-z0-9-]', '_', name)[:40]}.{uuid.uuid4().hex}"

        def add(listing: Listing, owner: str) -> None:
            if plan is not None and resumable(listing, name):
                raise still_building(catalog, name)
            listing.drafts[prefix] = {"name": name, "owner": owner, "plan": plan}

        catalog, text = self._catalog(pool), Metadata.new(layout, attrs)
        prefix = self.ranks.first(new_prefix)
        return S3Draft(self.access, catalog, name, prefix, add, text)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        def find() -> list[tuple[str, str]]:
            listing = catalog.read()
            described = (each for each in resumable(listing, name) if catalog.blobs.at(each).get(DOCUMENT))
            return [(each, str(listing.drafts[each]["plan"])) for each in described]

        def take_over(listing: Listing, owner: str) -> None:
            if prefix not in listing.drafts:
                raise AlreadyExistsError(f"another job has just finished or removed {name!r}; try again")
            listing.drafts[prefix]["owner"] = owner

        catalog = self._catalog(pool)
        if not (found := self.ranks.first(find)):
            return None
        prefix, plan = found[0]
        return S3Draft(self.access, catalog, name, prefix, take_over, b""), plan

    def cleanup(self, pool: str) -> list[str]:
        def clean() -> list[str]:
            complete_commits(self._catalog(pool))
            return self._catalog(pool).cleanup()

        return self.ranks.first(clean)
