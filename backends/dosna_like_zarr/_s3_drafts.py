"""Work on S3 that no reader sees yet, and the one swap of the catalog that shows it.

Rank 0 holds a lease on the prefix under which the ranks write.

A writer's swap commits its chunks unless a write in place has removed a seal. The server then copies them
into the arrays. Another job takes that over only after a third of a lease of silence, and with conditional
writes. The staged objects are deleted before any later write counts, so a late copy finds no source.
"""

import contextlib
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from dosna_like.base.errors import AlreadyExistsError, PoolNotFoundError, ReadOnlyError
from dosna_like.base.threads import overlapped
from dosna_like.formats import json_attrs
from dosna_like.formats.shared_store import Access
from dosna_like.formats.zarr.catalog import Catalog, Listing
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.io.commits import unfinished
from dosna_like.io.s3.leases import LEASE, Lease
from dosna_like.storage import Replacement, Revision, Store, Transaction, Volume
from dosna_like_zarr._s3_volume import S3Volume, complete_commits, end_commit, put_in_place
from dosna_like_zarr._zarr_volume import ZarrDraft, ZarrRevision

_Enter: TypeAlias = Callable[[Listing, str], None]
"""Lists a draft under an owner."""


def still_building(catalog: Catalog, name: str) -> AlreadyExistsError:
    url = f"{catalog.blobs.url}/{name}"
    return AlreadyExistsError(f"another job is still building {url}, so it cannot be resumed")


def resumable(listing: Listing, name: str) -> list[str]:
    return [prefix for prefix, draft in listing.drafts.items() if draft["name"] == name and draft["plan"]]


class S3Draft(ZarrDraft):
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
                raise still_building(catalog, name)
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

    def publish_if(self, check: Callable[[], None]) -> Volume:
        return self.publish(True, check)

    def publish(self, overwrite: bool, check: Callable[[], None] | None = None) -> Volume:
        volume, drafts = self.opened(), {self._name: Replacement(self, overwrite, check)}
        self.let_go(self._ranks.first(lambda: _swap(self._catalog, drafts, lambda _: None)))
        return volume

    def opened(self) -> Volume:
        """Before it is published, since its name may then soon go to another job's."""
        return S3Volume(self._access, self._catalog, self._name, self._prefix, Listing())

    def let_go(self, outdated: list[str]) -> None:
        """Once it is published. The drafts that are `outdated` go, unless a live job has them."""

        def tidy(lease: Lease) -> None:
            lease.stop()
            self._blobs.delete(LEASE)  # type: ignore[union-attr]
            self._catalog.abandon_dead(outdated)

        self._let_go(tidy)

    def discard(self) -> None:
        self._end(lambda lease: self._catalog.change(lambda listing: _take_out(listing, self._prefix, lease)))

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


def _take_out(listing: Listing, prefix: str, lease: Lease | None) -> bool:
    """Remove a draft from the listing. False if it is no longer this job's."""
    is_ours = lease and listing.drafts.get(prefix, {}).get("owner") == lease.owner
    return bool(is_ours and listing.drafts.pop(prefix))


def _removed(catalog: Catalog, prefix: str) -> FileNotFoundError:
    return FileNotFoundError(f"another job has removed the unfinished work in {catalog.blobs.url}/{prefix}")


def _sealed(catalog: Catalog, names: Collection[str], more: Callable[[Listing], None]) -> dict[str, str]:
    """Seal the versions of some names, once no commit is on its way into them. Gives the marks by name.

    Jobs that change one version share its mark, and the first to commit wins.
    """

    def seal(listing: Listing) -> dict[str, str] | None:
        versions = {name: listing.datasets[name] for name in names if name in listing.datasets}
        if any(map(listing.staged, versions.values())):
            return None
        more(listing)
        return {name: listing.seals.setdefault(each, uuid.uuid4().hex) for name, each in versions.items()}

    while (marks := catalog.change(seal)) is None:
        complete_commits(catalog)
    return marks


def _swap(catalog: Catalog, drafts: Mapping[str, Replacement], more: Callable[[Listing], None]) -> list[str]:
    """On rank 0, name drafts, and change `more`. Gives the other resumable drafts of those names."""
    checks = {name: each.check for name, each in drafts.items() if each.check}

    def publish(listing: Listing) -> list[str] | None:
        if any(
            listing.seals.get(listing.datasets.get(name, "")) != marks.get(name, "gone") for name in checks
        ):
            return None  # A write in place, or another job's result, has come since the check.
        for name, (draft, overwrite, _) in drafts.items():
            assert isinstance(draft, S3Draft)
            if not _take_out(listing, draft._prefix, draft._lease):
                raise _removed(catalog, draft._prefix)
            catalog.give_name(listing, name, draft._prefix, overwrite)
        more(listing)
        return [prefix for name in drafts for prefix in resumable(listing, name)]

    while True:
        marks = _sealed(catalog, checks, lambda _: None) if checks else {}
        for check in checks.values():
            check()
        if (outdated := catalog.change(publish)) is not None:
            return outdated


class S3Transaction(Transaction):
    """Revisions are staged under one prefix. After the swap, the server copies them into their arrays."""

    def __init__(self, store: Store, pool: str, catalog: Catalog) -> None:
        super().__init__(store, pool)
        self._catalog, self._prefix = catalog, ""
        self._lease: Lease | None = None
        self._volumes: Mapping[str, Any] = {}
        self._marks: dict[str, str] = {}
        self._revisions: dict[str, ZarrRevision] = {}
        self._is_done = False

    def hold(self, volumes: Mapping[str, Any]) -> dict[str, int]:
        """A shrink deletes no chunk, since a job that was taken for dead could do that too late."""

        def enter(listing: Listing) -> None:
            assert self._lease
            listing.drafts[self._prefix] = {"name": "", "owner": self._lease.owner, "plan": None}

        def hold() -> tuple[str, dict[str, int]]:
            self._prefix = f"commit.{uuid.uuid4().hex}"
            self._lease = Lease.take(self._catalog.blobs.at(self._prefix))
            self._marks = _sealed(self._catalog, volumes, enter)
            self.check_current(volumes)
            notes = {name: volume.metadata().note for name, volume in volumes.items()}
            return self._prefix, {name: note.get("most_rows", 0) for name, note in notes.items()}

        self._volumes = volumes
        self._prefix, found = self.store.ranks.first(hold)
        return found

    def revise(self, name: str, volume: Any, rows: int | None, attrs: Mapping[str, Any]) -> Revision:
        staged = self._catalog.blobs.at(f"{self._prefix}/{volume._prefix}")
        revision = self._revisions[name] = ZarrRevision(volume, staged, rows, attrs)
        if self.store.ranks.rank == 0:
            revision.begin()
        return revision

    def commit(self, drafts: Mapping[str, Replacement], attrs: Mapping[str, Any]) -> dict[str, Volume]:
        def enter(listing: Listing) -> None:
            for name in self._revisions:
                if listing.seals.pop(version := self._volumes[name]._prefix, None) != self._marks[name]:
                    raise ReadOnlyError(
                        f"another job has written to {name!r}, or replaced it, while this one committed its "
                        "writer; nothing has changed, so make the call again"
                    )
                listing.revisions[version] = self._prefix
            if self._lease and not _take_out(listing, self._prefix, self._lease) and self._revisions:
                raise _removed(self._catalog, self._prefix)
            listing.unfinished += [self._prefix] * bool(self._revisions)
            listing.attrs = json_attrs.changed(listing.attrs, attrs) if attrs else listing.attrs

        def swap() -> list[str]:
            if self._lease and not self._revisions:  # Its prefix goes with the swap.
                self._lease.stop()
            return _swap(self._catalog, drafts, enter)

        for revision in self._revisions.values():
            revision.finish()
        own: dict[str, Any] = {name: each.draft for name, each in drafts.items()}
        volumes = {name: draft.opened() for name, draft in own.items()}
        outdated = self.store.ranks.first(swap)
        self.published.update(own.values())
        for draft in own.values():
            draft.let_go(outdated)
        if self._revisions:
            try:
                self._put_in_place()
            except OSError as error:
                raise unfinished(error) from None
        self._is_done = True
        return volumes

    def _put_in_place(self) -> None:
        """Collective. Each rank has the server copy the chunks that it wrote."""

        def copy(each: tuple[Any, str]) -> None:
            revision, key = each
            version = revision.volume._prefix
            try:
                pool.copy(f"{self._prefix}/{version}/{key}", f"{version}/{key}")
            except FileNotFoundError:  # Another job has completed the commit, if it has left no description.
                if revision.staged.get(DOCUMENT):
                    raise

        def describe(revision: Any) -> None:
            put_in_place(revision.staged, revision.volume.blobs, DOCUMENT)
            revision.staged.delete(DOCUMENT)

        def end() -> None:
            assert self._lease
            self._lease.stop()
            end_commit(self._catalog, self._prefix)

        pool, ranks, revisions = self._catalog.blobs, self.store.ranks, list(self._revisions.values())
        chunks: list[Any] = [(revision, key) for revision in revisions for key in revision.keys()]  # noqa: SIM118
        overlapped(copy, chunks, pool.in_flight)
        ranks.first(lambda: overlapped(describe, revisions, pool.in_flight))
        overlapped(lambda each: each[0].staged.delete(each[1]), chunks, pool.in_flight)
        ranks.first(end)
        for name in self._revisions:
            self._volumes[name].revision[0] = self._prefix

    def close(self) -> None:
        """If the server cannot be reached, the lease runs out, and an earlier error is the one to show."""
        for revision in self._revisions.values():
            revision.close()
        if self._is_done or not self._volumes:
            return
        if lease := self._lease:
            lease.stop()
        self.store.ranks.share(None)
        with contextlib.suppress(OSError, PoolNotFoundError):
            if lease and not self._catalog.change(lambda listing: _take_out(listing, self._prefix, lease)):
                self._catalog.blobs.at(self._prefix).delete(LEASE)  # Others may then complete it at once.
