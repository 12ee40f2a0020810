"""A store on S3. Rank 0 makes each change to a pool's catalog, and holds the lease of each draft."""

import contextlib
import errno
import itertools
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from dosna_like.base.errors import AlreadyExistsError, DatasetNotFoundError, PoolNotFoundError
from dosna_like.base.threads import in_order
from dosna_like.formats.shared_store import Access, SharedStore, deleted, replaced
from dosna_like.formats.zarr.catalog import Catalog, Listing
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.stored import Metadata
from dosna_like.io import coherence
from dosna_like.io.s3.client import pause
from dosna_like.io.s3.leases import LEASE, Lease
from dosna_like.io.s3.objects import S3Blobs, Server
from dosna_like.io.syncing import Unflushed
from dosna_like.storage import Draft, Layout, Ranks, Volume
from dosna_like_zarr._zarr_volume import Edit, ZarrDraft, ZarrVolume

_Enter: TypeAlias = Callable[[Listing, str], None]
"""Lists a draft under an owner."""


class S3Store(SharedStore):
    keeps_scratch = False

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
            listing.exists, listing.datasets = False, {}

        self.cleanup(pool)
        self.ranks.first(lambda: self._catalog(pool).change(delete))

    def names(self, pool: str) -> list[str]:
        return list(self._catalog(pool).read().datasets)

    def contains(self, pool: str, name: str) -> bool:
        return name in self._catalog(pool).load()[1].datasets

    def open(self, pool: str, name: str) -> Volume:
        catalog = self._catalog(pool)
        while prefix := catalog.read().datasets.get(name):
            try:
                return _S3Volume(self.access, catalog, name, prefix)
            except FileNotFoundError:  # Another job may have replaced it since.
                if catalog.read().datasets.get(name) == prefix:
                    raise
        raise deleted(pool, name)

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
                catalog.abandon_dead(_resumable(catalog.read(), name))
            return f"{re.sub(r'[^A-Za-z0-9-]', '_', name)[:40]}.{uuid.uuid4().hex}"

        def add(listing: Listing, owner: str) -> None:
            if plan is not None and _resumable(listing, name):
                raise _still_building(catalog, name)
            listing.drafts[prefix] = {"name": name, "owner": owner, "plan": plan}

        catalog, text = self._catalog(pool), Metadata.new(layout, attrs)
        prefix = self.ranks.first(new_prefix)
        return _S3Draft(self.access, catalog, name, prefix, add, text)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        def find() -> list[tuple[str, str]]:
            listing = catalog.read()
            described = (each for each in _resumable(listing, name) if catalog.blobs.at(each).get(DOCUMENT))
            return [(each, str(listing.drafts[each]["plan"])) for each in described]

        def take_over(listing: Listing, owner: str) -> None:
            if prefix not in listing.drafts:
                raise AlreadyExistsError(f"another job has just finished or removed {name!r}; try again")
            listing.drafts[prefix]["owner"] = owner

        catalog = self._catalog(pool)
        if not (found := self.ranks.first(find)):
            return None
        prefix, plan = found[0]
        return _S3Draft(self.access, catalog, name, prefix, take_over, b""), plan

    def cleanup(self, pool: str) -> list[str]:
        return self.ranks.first(self._catalog(pool).cleanup)


def _still_building(catalog: Catalog, name: str) -> AlreadyExistsError:
    url = f"{catalog.blobs.url}/{name}"
    return AlreadyExistsError(f"another job is still building {url}, so it cannot be resumed")


def _resumable(listing: Listing, name: str) -> list[str]:
    return [prefix for prefix, draft in listing.drafts.items() if draft["name"] == name and draft["plan"]]


class _S3Volume(ZarrVolume):
    """A part of a chunk is written by compare-and-swap, again and again until it holds."""

    blobs: S3Blobs

    def __init__(self, access: Access, catalog: Catalog, name: str, prefix: str) -> None:
        super().__init__(catalog.blobs.at(prefix), access, catalog.blobs.in_flight)
        self._catalog, self._name, self._prefix = catalog, name, prefix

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

        def confirm(listing: Listing) -> None:
            if self._prefix not in listing.datasets.values():  # A rename loses no write.
                raise FileNotFoundError(self.url)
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


class _S3Draft(ZarrDraft):
    def __init__(
        self, access: Access, catalog: Catalog, name: str, prefix: str, enter: _Enter, text: bytes
    ) -> None:
        """Collective. Rank 0 takes the lease, enters the draft as its own, and describes a new one."""
        self._catalog, self._name, self._prefix = catalog, name, prefix
        self._lease: Lease | None = None
        blobs = catalog.blobs.at(prefix)

        def claim() -> None:
            self._lease = lease = Lease.take(blobs)
            if not lease:
                raise _still_building(catalog, name)
            catalog.change(lambda listing: enter(listing, lease.owner))
            if text:
                blobs.put(DOCUMENT, text)

        try:
            with access.ranks.together():
                access.ranks.first(claim)
                super().__init__(blobs, access)
        except BaseException:
            self._let_go(Lease.release)
            raise

    def _take_out(self, listing: Listing) -> bool:
        """Remove the draft from the listing. False if it is no longer this job's."""
        is_ours = self._lease and listing.drafts.get(self._prefix, {}).get("owner") == self._lease.owner
        return bool(is_ours and listing.drafts.pop(self._prefix))

    def publish_if(self, check: Callable[[], None]) -> Volume:
        return self.publish(True, check)

    def publish(self, overwrite: bool, check: Callable[[], None] | None = None) -> Volume:
        def tidy(lease: Lease) -> None:
            lease.stop()
            volume.blobs.delete(LEASE)
            self._catalog.abandon_dead(outdated)

        volume = _S3Volume(self._access, self._catalog, self._name, self._prefix)
        self._ranks.share(None)
        outdated = self._ranks.first(lambda: self._swap(overwrite, check))
        self._let_go(tidy)
        return volume

    def _swap(self, overwrite: bool, check: Callable[[], None] | None) -> list[str]:
        """Gives the other resumable drafts that the name had then."""

        def marked(listing: Listing) -> str:
            """Jobs that replace one version share its mark, and the first to publish wins."""
            prefix = listing.datasets.get(self._name)
            return listing.seals.setdefault(prefix, uuid.uuid4().hex) if prefix else ""

        def publish(listing: Listing) -> list[str] | None:
            if check and listing.seals.get(listing.datasets.get(self._name, "")) != mark:
                return None  # A write in place, or another job's result, has come since the check.
            if not self._take_out(listing):
                raise FileNotFoundError(f"another job has removed the unfinished work in {self._blobs.url}")
            self._catalog.give_name(listing, self._name, self._prefix, overwrite)
            return _resumable(listing, self._name)

        while True:
            if check:
                mark = self._catalog.change(marked)
                check()
            if (outdated := self._catalog.change(publish)) is not None:
                return outdated

    def discard(self) -> None:
        self._end(lambda lease: self._catalog.change(self._take_out))

    def suspend(self) -> None:
        self._end(Lease.release)

    def _end(self, last: Callable[[Lease], object]) -> None:
        self._writer.close()
        if self._lease:
            self._lease.stop()
        self._ranks.share(None)
        self._let_go(last)
        self._ranks.share(None)

    def _let_go(self, last: Callable[[Lease], object]) -> None:
        """If the server cannot be reached, the lease runs out, and an earlier error is the one to show."""
        with contextlib.suppress(OSError, PoolNotFoundError):
            if self._lease:
                last(self._lease)
