"""A store on S3. Rank 0 makes each change to a pool's catalog, and holds the lease of each draft."""

import contextlib
import errno
import itertools
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dosna_like._base.errors import AlreadyExistsError, DatasetNotFoundError, PoolNotFoundError
from dosna_like._base.grid import Array
from dosna_like._comm import Group
from dosna_like._system.threads import in_order
from dosna_like.formats.zarr.catalog import Catalog, Listing, is_version, new_version
from dosna_like.formats.zarr.documents import DOCUMENT, as_text
from dosna_like.formats.zarr.stored import new_document
from dosna_like.io.s3.leases import LEASE, Lease, is_alive
from dosna_like.io.s3.objects import TRIAL, S3Blobs, Server
from dosna_like.io.syncing import Unflushed
from dosna_like.storage import Draft, Layout, Store, Volume
from dosna_like_zarr._s3_volume import S3Volume
from dosna_like_zarr._zarr_volume import ZarrDraft


class S3Store(Store):
    whole_chunks, keeps_scratch = True, False
    ranks: Group

    def __init__(self, name: str, ranks: Group, *, readonly: bool, sync: bool | None, server: Server) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._root = S3Blobs(name, server)
        self._catalogs: dict[str, Catalog] = {}
        self._unflushed = Unflushed()
        if not ranks.first(self._root.entries) and readonly:
            raise FileNotFoundError(f"there is no store at {self._root.url}")

    def _catalog(self, pool: str) -> Catalog:
        """The command line calls the store's own prefix "."."""
        return self._catalogs.setdefault(pool, Catalog(self._root if pool == "." else self._root.at(pool)))

    def flush(self) -> None:
        self._unflushed.flush()

    def pools(self) -> list[str]:
        names = [entry[:-1] for entry in self._root.entries() if entry[-1] == "/" and entry[0] != "."]
        exists = in_order(lambda name: self._catalog(name).exists(), names, self._root.in_flight)
        return list(itertools.compress(names, exists))

    def create_pool(self, pool: str) -> None:
        catalog = self._catalog(pool)

        def create(listing: Listing) -> None:
            if listing.exists:
                raise AlreadyExistsError(f"{catalog.blobs.url} already exists")
            listing.exists = True

        self.ranks.first(lambda: catalog.change(create, must_exist=False))

    def delete_pool(self, pool: str) -> None:
        catalog = self._catalog(pool)

        def delete(listing: Listing) -> None:
            if listing.drafts:
                raise OSError(errno.EBUSY, f"pool {pool!r} was not deleted, as another job is writing to it")
            for name in list(listing.datasets):
                listing.drop(name)
            listing.exists = False

        def sweep_and_delete() -> None:
            self._cleanup(pool)
            _change_and_sweep(catalog, delete)

        self.ranks.first(sweep_and_delete)

    def names(self, pool: str) -> list[str]:
        return list(self._catalog(pool).read().datasets)

    def contains(self, pool: str, name: str) -> bool:
        with contextlib.suppress(PoolNotFoundError):
            return name in self.names(pool)
        return False

    def open(self, pool: str, name: str) -> Volume:
        catalog = self._catalog(pool)
        while prefix := catalog.read().datasets.get(name):
            try:
                return S3Volume(catalog, name, prefix, self.ranks, not self.readonly, self._unflushed)
            except FileNotFoundError:  # Another job may have replaced it since.
                if catalog.read().datasets.get(name) == prefix:
                    raise
        raise _deleted(pool, name)

    def delete(self, pool: str, name: str) -> None:
        self.delete_if(pool, name, lambda: None)

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        def delete(listing: Listing) -> None:
            if name not in listing.datasets:
                raise _deleted(pool, name)
            check()
            listing.drop(name)

        self.ranks.first(lambda: _change_and_sweep(self._catalog(pool), delete))

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        catalog = self._catalog(pool)

        def rename(listing: Listing) -> None:
            if old not in listing.datasets:
                raise _deleted(pool, old)
            _give_name(catalog, listing, new, listing.datasets.pop(old), overwrite)

        self.ranks.first(lambda: _change_and_sweep(catalog, rename))

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        catalog, text = self._catalog(pool), as_text(new_document(layout, attrs))
        prefix = self.ranks.first(lambda: new_version(name))

        def enter(lease: Lease) -> None:
            def add(listing: Listing) -> None:
                if plan is not None and _resumable(listing, name):
                    raise _still_building(catalog, name)
                listing.drafts[prefix] = {"name": name, "owner": lease.owner, "plan": plan}

            if plan is not None:
                _abandon_dead(catalog, _resumable(catalog.read(), name))
            catalog.change(add)
            catalog.blobs.at(prefix).put(DOCUMENT, text)

        return self._draft(catalog, name, prefix, enter)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        catalog = self._catalog(pool)

        def find() -> tuple[str, str | None] | None:
            listing = catalog.read()
            found = [each for each in _resumable(listing, name) if catalog.blobs.at(each).get(DOCUMENT)]
            return (found[0], listing.drafts[found[0]]["plan"]) if found else None

        def enter(lease: Lease) -> None:
            def take_over(listing: Listing) -> None:
                if prefix not in listing.drafts:
                    raise AlreadyExistsError(f"another job has just finished or removed {name!r}; try again")
                listing.drafts[prefix]["owner"] = lease.owner

            catalog.change(take_over)

        if not (found := self.ranks.first(find)):
            return None
        prefix = found[0]
        return self._draft(catalog, name, prefix, enter), str(found[1])

    def _draft(self, catalog: Catalog, name: str, prefix: str, enter: Callable[[Lease], None]) -> Draft:
        """Collective. Rank 0 takes the lease, and then enters the draft into the catalog as its own."""
        lease = None
        try:
            with self.ranks.together():
                if not self.ranks.rank:
                    if not (lease := Lease.take(catalog.blobs.at(prefix))):
                        raise _still_building(catalog, name)
                    enter(lease)
                self.ranks.share(None)
                return _S3Draft(catalog, name, prefix, self.ranks, lease, self._unflushed)
        except BaseException:
            with contextlib.suppress(OSError):
                if lease:
                    lease.release()
            raise

    def cleanup(self, pool: str) -> list[str]:
        return self.ranks.first(lambda: self._cleanup(pool))

    def _cleanup(self, pool: str) -> list[str]:
        """A prefix that the catalog lacks was left by a kill, or by a write that came too late."""
        catalog = self._catalog(pool)
        entries = catalog.blobs.entries()
        stored = [entry[:-1] for entry in entries if is_version(entry[:-1])]
        listing = catalog.read()
        strays = set(stored) - listing.prefixes()
        removed = _abandon_dead(catalog, [*listing.drafts, *strays])
        trials = [
            entry for entry in entries if entry.startswith(TRIAL) and not is_alive(catalog.blobs, entry)
        ]
        catalog.blobs.delete(*trials)
        return [f"{catalog.blobs.url}/{prefix}" for prefix in sorted(removed + trials)]


def _deleted(pool: str, name: str) -> DatasetNotFoundError:
    return DatasetNotFoundError(f"dataset {name!r} of pool {pool!r} has been deleted")


def _still_building(catalog: Catalog, name: str) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"another job is still building {catalog.blobs.url}/{name}, so it cannot be resumed"
    )


def _resumable(listing: Listing, name: str) -> list[str]:
    return [prefix for prefix, draft in listing.drafts.items() if draft["name"] == name and draft["plan"]]


def _give_name(catalog: Catalog, listing: Listing, name: str, prefix: str, overwrite: bool) -> None:
    if name in listing.datasets and not overwrite:
        raise AlreadyExistsError(
            f"{catalog.blobs.url}/{name} already exists; pass overwrite=True to replace it"
        )
    listing.drop(name)
    listing.datasets[name] = prefix


def _change_and_sweep(catalog: Catalog, edit: Callable[[Listing], None]) -> list[str]:
    """Also removes the versions and drafts that the change has taken out of the catalog, and names them."""

    def dropped(listing: Listing) -> set[str]:
        before = listing.prefixes()
        edit(listing)
        return before - listing.prefixes()

    prefixes = sorted(catalog.change(dropped))
    with contextlib.suppress(OSError):  # The change stands, and `cleanup` removes the rest.
        for prefix in prefixes:
            _remove(catalog.blobs.at(prefix))
    return prefixes


def _remove(blobs: S3Blobs) -> None:
    """The description goes first, so that no reader takes a chunk that has gone for the fill value."""
    blobs.delete(DOCUMENT)
    blobs.delete(*blobs.keys())


def _abandon_dead(catalog: Catalog, prefixes: list[str]) -> list[str]:
    """Remove those of some drafts that no live job holds. One that is resumed meanwhile has a new owner."""
    drafts = catalog.read().drafts if prefixes else {}
    dead = {each: drafts.get(each) for each in prefixes if not is_alive(catalog.blobs.at(each))}

    def abandon(listing: Listing) -> list[str]:
        found = [each for each, draft in dead.items() if listing.drafts.get(each) == draft]
        for each in found:
            listing.drafts.pop(each, None)
        return [each for each in found if each not in listing.datasets.values()]

    removed = catalog.change(abandon) if dead else []
    for prefix in removed:
        _remove(catalog.blobs.at(prefix))
    return removed


class _S3Draft(ZarrDraft):
    def __init__(
        self,
        catalog: Catalog,
        name: str,
        prefix: str,
        group: Group,
        lease: Lease | None,
        unflushed: Unflushed,
    ) -> None:
        super().__init__(catalog.blobs.at(prefix), group)
        self._unflushed = unflushed
        self._catalog, self._name, self._prefix, self._lease = catalog, name, prefix, lease
        self._outdated: list[str] = []
        """The resumable drafts of its name that there were when it was published."""

    def written(self) -> Array:
        numbers = self._group.first(lambda: self._numbers(self._array.blobs.keys()))
        return self._note(np.array(numbers, np.int64))

    def _describe(self, text: bytes) -> None:
        self._array.blobs.put(DOCUMENT, text)

    def _is_ours(self, listing: Listing) -> bool:
        return bool(self._lease and listing.drafts.get(self._prefix, {}).get("owner") == self._lease.owner)

    def publish(self, overwrite: bool) -> Volume:
        return self._published(lambda: self._swap(overwrite, None))

    def publish_if(self, check: Callable[[], None]) -> Volume:
        def sealed_and_checked() -> None:
            while True:
                seal = self._catalog.change(self._seal)
                check()
                with contextlib.suppress(_Unsealed):
                    return self._swap(True, seal)

        return self._published(sealed_and_checked)

    def _seal(self, listing: Listing) -> str:
        """Jobs that replace one version share its seal, and the first to publish wins."""
        prefix = listing.datasets.get(self._name)
        return listing.seals.setdefault(prefix, uuid.uuid4().hex) if prefix else ""

    def _swap(self, overwrite: bool, seal: str | None) -> None:
        def publish(listing: Listing) -> None:
            if not self._is_ours(listing):
                raise FileNotFoundError(
                    f"another job has removed the unfinished work in {self._array.blobs.url}"
                )
            if seal is not None and listing.seals.get(listing.datasets.get(self._name, "")) != seal:
                raise _Unsealed
            del listing.drafts[self._prefix]
            self._outdated = _resumable(listing, self._name)
            _give_name(self._catalog, listing, self._name, self._prefix, overwrite)

        _change_and_sweep(self._catalog, publish)

    def _published(self, publish: Callable[[], None]) -> Volume:
        volume = S3Volume(self._catalog, self._name, self._prefix, self._group, True, self._unflushed)
        self._group.share(None)
        self._group.first(publish)
        if self._lease:
            self._lease.stop()
            with contextlib.suppress(OSError, PoolNotFoundError):
                volume.blobs.delete(LEASE)
                _abandon_dead(self._catalog, self._outdated)
        return volume

    def discard(self) -> None:
        def abandon(listing: Listing) -> None:
            if self._is_ours(listing):
                del listing.drafts[self._prefix]

        self._end(lambda lease: _change_and_sweep(self._catalog, abandon))

    def suspend(self) -> None:
        self._end(Lease.release)

    def _end(self, last: Callable[[Lease], object]) -> None:
        """If the server cannot be reached, the lease runs out, and the first error is the one to show."""
        self._filler.close()
        if self._lease:
            self._lease.stop()
        self._group.share(None)
        with contextlib.suppress(OSError, PoolNotFoundError):
            if self._lease:
                last(self._lease)
        self._group.share(None)


class _Unsealed(Exception):
    """A write in place, or another job's result, has come since the check."""
