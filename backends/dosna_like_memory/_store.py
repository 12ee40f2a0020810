"""Pools and names, as dicts that every rank keeps in step."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like.base.errors import AlreadyExistsError, PoolNotFoundError
from dosna_like.base.grid import Array, Region, Tiling
from dosna_like.storage import Draft, Layout, Ranks, Replacement, Revision, Store, Transaction, Volume
from dosna_like_memory._volumes import ArrayVolume, GrowingVolume, MemoryVolume, TiledVolume, zeros
from dosna_like_memory._windows import WindowVolume, free_windows, ranks_on_host


class MemoryStore(Store):
    """`name` is only a label: each cluster has a store of its own. Nothing is compressed."""

    def __init__(self, name: str, ranks: Ranks, *, readonly: bool, sync: bool | None) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._pools: dict[str, dict[str, MemoryVolume]] = {}
        self.pool_attrs: dict[str, dict[str, Any]] = {}
        self.suspended: dict[tuple[str, str], MemoryDraft] = {}
        self._local_ranks = ranks_on_host(ranks)
        self.grows = self._local_ranks == ranks.size

    def volumes(self, pool: str) -> dict[str, MemoryVolume]:
        if pool not in self._pools:
            raise PoolNotFoundError(f"pool {pool!r} has been deleted")
        return self._pools[pool]

    def pools(self) -> list[str]:
        return list(self._pools)

    def create_pool(self, pool: str) -> None:
        self._pools[pool], self.pool_attrs[pool] = {}, {}

    def delete_pool(self, pool: str) -> None:
        self.cleanup(pool)
        for volume in self._pools.pop(pool).values():
            volume.free()

    def names(self, pool: str) -> list[str]:
        return list(self.volumes(pool))

    def contains(self, pool: str, name: str) -> bool:
        return name in self.volumes(pool)

    def open(self, pool: str, name: str) -> Volume:
        volume = self.volumes(pool)[name]
        return volume.at_length(volume.current_length()) if volume.layout.growing else volume

    def delete(self, pool: str, name: str) -> None:
        self.volumes(pool).pop(name).free()

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        self.put(pool, new, self.volumes(pool)[old], overwrite)
        del self.volumes(pool)[old]

    def put(self, pool: str, name: str, volume: MemoryVolume, overwrite: bool) -> None:
        volumes = self.volumes(pool)
        if name in volumes:
            if not overwrite:
                raise AlreadyExistsError(f"pool {pool!r} already has a dataset {name!r}")
            volumes[name].free()
        volumes[name] = volume

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        if self._local_ranks < self.ranks.size:
            volume: MemoryVolume = WindowVolume(layout, self, self._local_ranks)
        elif layout.growing or TiledVolume.suits(layout):
            volume = (GrowingVolume if layout.growing else TiledVolume)(layout, self.ranks)
        else:
            volume = ArrayVolume(layout, zeros(layout.shape, layout.dtype, self.ranks))
        volume.update_attrs(attrs)
        return MemoryDraft(self, pool, name, volume, plan)

    def transaction(self, pool: str) -> Transaction:
        return MemoryTransaction(self, pool)

    def attrs(self, pool: str) -> dict[str, Any]:
        self.volumes(pool)
        return copy.deepcopy(self.pool_attrs[pool])

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        draft = self.suspended.pop((pool, name), None)
        return (draft, str(draft.plan)) if draft else None

    def cleanup(self, pool: str) -> list[str]:
        names = [name for owner, name in self.suspended if owner == pool]
        for name in names:
            self.suspended.pop((pool, name)).discard()
        return names

    def close(self, together: bool) -> None:
        if together:  # Otherwise other ranks may still read our windows, which go at the end.
            free_windows(self)
        self._pools.clear()
        self.suspended.clear()


class MemoryDraft(Draft):
    """A volume that has no name yet."""

    needs_barriers = False

    def __init__(
        self, store: MemoryStore, pool: str, name: str, volume: MemoryVolume, plan: str | None
    ) -> None:
        self._store, self._pool, self._name, self._volume, self.plan = store, pool, name, volume, plan
        self.layout, self.prefilled = volume.layout, volume.layout.zero_filled
        self._written = [np.empty(0, np.int64)]

    def write(self, region: Region, data: Array) -> None:
        self._volume.write(region, data)
        if self.plan is not None:
            self._written.append(Tiling(self.layout.shape, self.layout.chunks).numbers(region))

    def written(self) -> Array:
        return np.concatenate(self._store.ranks.share(np.concatenate(self._written)))

    def finish(self) -> Volume:
        return self._volume

    def publish(self, overwrite: bool) -> Volume:
        self._store.put(self._pool, self._name, self._volume, overwrite)
        if superseded := self._store.suspended.pop((self._pool, self._name), None):
            superseded.discard()
        return self._volume

    def discard(self) -> None:
        self._volume.free()

    def suspend(self) -> None:
        self._store.suspended[self._pool, self._name] = self


class MemoryRevision(Revision):
    """Chunks beyond the last row are written at once, and the others wait for the commit."""

    def __init__(self, volume: MemoryVolume, rows: int | None, attrs: Mapping[str, Any]) -> None:
        self._old, self.rows, self.attrs = volume, rows, attrs
        self.volume = volume if rows is None else volume.at_length(rows)
        self.chunks: list[tuple[Region, Array]] = []

    def read_into(self, region: Region, out: Array) -> None:
        self._old.read_into(region, out)

    def write(self, region: Region, data: Array) -> None:
        if self.rows is not None and region[0].start >= self._old.layout.shape[0]:
            self.volume.write(region, data)
        else:
            self.chunks.append((region, data))


class MemoryTransaction(Transaction):
    """No other job has the store, and nothing can fail once the room has been found."""

    store: MemoryStore

    def __init__(self, store: MemoryStore, pool: str) -> None:
        super().__init__(store, pool)
        self._held = contextlib.ExitStack()
        self._revisions: list[MemoryRevision] = []

    def hold(self, volumes: Mapping[str, Volume]) -> dict[str, int]:
        def hold() -> None:
            for volume in (each for each in volumes.values() if isinstance(each, GrowingVolume)):
                self._held.enter_context(volume.alone())

        self.store.ranks.first(hold)
        return dict.fromkeys(volumes, 0)

    def revise(self, name: str, volume: Any, rows: int | None, attrs: Mapping[str, Any]) -> Revision:
        if rows is not None:
            self.store.ranks.first(lambda: volume.fill_up_to(rows))
        self._revisions.append(MemoryRevision(volume, rows, attrs))
        return self._revisions[-1]

    def commit(self, drafts: Mapping[str, Replacement], attrs: Mapping[str, Any]) -> dict[str, Volume]:
        def show_lengths() -> None:
            for revision in self._revisions:
                if isinstance(revision.volume, GrowingVolume):
                    revision.volume.show_rows()

        self.store.volumes(self.pool)  # It raises if the pool has gone.
        volumes = super().commit(drafts, {})
        for revision in self._revisions:
            revision.volume.update_attrs(revision.attrs)
            for region, data in revision.chunks:
                revision.volume.write(region, data)
        merged = self.store.pool_attrs[self.pool] | dict(attrs)
        self.store.pool_attrs[self.pool] = {name: x for name, x in merged.items() if x is not None}
        if self._revisions:
            self.store.ranks.first(show_lengths)
        return volumes

    def close(self) -> None:
        self._held.close()
