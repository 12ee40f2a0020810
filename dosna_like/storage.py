"""The contract between the core and a backend.

A backend subclasses `Store`, `Draft` and `Volume`, and names its store in the entry-point group
`dosna_like.backends`. The core checks names, shapes, types and the mode before it calls any of them.
A method marked *collective* is called on every rank; any other may be called from any thread.

The abstract methods are enough. A dataset's geometry and history arrive as two more text attributes. The
other members are optional, and serve these ends:

- The core has already refused to overwrite unasked. A store that several jobs share checks `overwrite` again
  as it publishes, and implements `Volume.check_current`, `Draft.publish_if` and `Store.delete_if`.
- `Store.grows` provides `maxshape=`, which is otherwise refused.
- `Store.resume`, `Draft.suspend` and `Draft.written` together provide `resume=True`.
- With a `Transaction` of its own, and `Store.attrs`, writers and `pool.store` change all of their datasets or
  none, and pools have attributes. A `Revision` lets a writer change only the chunks that it touches.
- `Store.rename`, `Store.cleanup`, `Store.flush`, `Volume.url` and `Volume.check_stored` provide the calls
  `rename`, `cleanup`, `flush`, `url` and a more thorough `verify`.
- `Source.as_array` makes small reads, filters and the loader faster, and separable filters read
  `Source.as_tiles` in place. `Source.read_ahead` is called on a thread of its own, and its errors are
  ignored. `Store.scratch` is fastest if its source does not set `decodes`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from dosna_like.base.grid import Array, Region, Shape, at, extent, runs

__all__ = ["Draft", "Layout", "Ranks", "Replacement", "Revision", "Source", "Store", "Transaction", "Volume"]

_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything about an array but its values."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    fillvalue: Any
    """A NumPy scalar of `dtype`."""
    compression: str | None = None
    compression_opts: int | None = None
    growing: bool = False
    """True if axis 0 may grow. The chunks may then be deeper than that axis is long."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def zero_filled(self) -> bool:
        """Whether fresh, zeroed bytes already hold the fill value. (-0.0 does not count.)"""
        return not any(np.asarray(self.fillvalue, self.dtype).tobytes())


class Levels(NamedTuple):
    default: int
    allowed: range


LEVELS = {"gzip": Levels(4, range(10)), "zstd": Levels(3, range(1, 23)), "lz4": Levels(1, range(1, 13))}
"""The compressions that a dataset can have, whichever backend stores it."""


def writable(compression: str | None, level: int | None) -> tuple[str | None, int | None]:
    """The nearest compression and level that we write, to those that a file was found with."""
    if compression is None:
        return None, None
    name = compression if compression in LEVELS else "gzip"
    return name, level if name == compression and level in LEVELS[name].allowed else LEVELS[name].default


class Ranks(Protocol):
    """The ranks of a cluster. An exception on one of them, in a collective method, is raised on all."""

    rank: int
    size: int
    comm: Any
    """The library's own mpi4py communicator, or None on one rank and on torch's ranks."""
    mpi: Any
    """The module `mpi4py.MPI` if there is a `comm`, and else None."""

    def share(self, value: _T) -> list[_T]:
        """Collective. Every rank's value, in rank order; also a barrier."""

    def first(self, action: Callable[[], _T]) -> _T:
        """Collective. Run `action` on rank 0 once all ranks have come, and give its result to all."""

    def collect(self, value: _T, action: Callable[[list[_T]], _R]) -> _R:
        """Collective. As `first`, for an action that takes every rank's value."""

    def gather(self, value: _T) -> list[_T]:
        """Collective. Every rank's value on rank 0, and an empty list on the others."""

    def scatter(self, value: _T, action: Callable[[list[_T]], Sequence[_R]]) -> _R:
        """Collective. As `collect`, for an action that has a result of its own for each rank."""

    def together(self, wait: bool = True) -> AbstractContextManager[None]:
        """Collective. A block that all ranks leave in the same way: normally, or with one exception.

        Without `wait`, ranks that succeed go on, and raise that exception in their next collective method.
        """

    def at_exit(self, action: Callable[[], None]) -> None:
        """Under MPI, call this once at the end of the program, when all ranks are there and MPI works."""


def altered(original: _T, **changes: Any) -> _T:
    """A shallow copy with these changes. `copy.copy` would go through pickling, which opens a file again."""
    other = object.__new__(type(original))
    vars(other).update(vars(original), **changes)
    return other


class Source(ABC):
    """An array that can be read by region: a tuple of in-bounds, non-empty slices without steps."""

    layout: Layout
    decodes: bool = False
    """True if reading any part of a chunk costs as much as reading all of it."""
    fetches: bool = False
    """True if a read moves every byte of its region. Scattered rows are then read one by one."""
    in_flight: int = 1
    """How many reads or writes to keep under way, however few the cores, if each waits for a server."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Graphs tell sources apart by identity, also those that are dataclasses."""
        super().__init_subclass__(**options)
        cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]

    @abstractmethod
    def read_into(self, region: Region, out: Array) -> None:
        """Fill `out`, which has the region's shape and the layout's type but any strides."""

    def read_ahead(self, region: Region) -> None:  # noqa: B027 (optional)
        """Have the disk start on a region that will soon be read. This is only advice."""

    def as_array(self) -> Array | None:
        """The whole array, if it is addressable memory. The core copies what it hands to users."""
        return None

    def as_tiles(self) -> tuple[Array | None, Shape]:
        """As `as_array`, but as full-size tiles that follow each other in C order; and the tiles' shape."""
        return self.as_array(), self.layout.shape

    def peek(self, region: Region) -> Array:
        """A region that the caller will not change or keep, so it may be a view."""
        if (array := self.as_array()) is not None:
            return at(array, region)
        out = np.empty(extent(region), self.layout.dtype)
        self.read_into(region, out)
        return out

    def pinned(self) -> "Source":
        """This source for one burst of reads, which may skip the checks that each read would repeat."""
        return self

    def attrs(self) -> dict[str, Any]:
        """The current attributes, as the caller's own dict."""
        return {}

    def attr(self, name: str) -> Any:
        """One current attribute, or KeyError. Override it where reading all of them is slow."""
        return self.attrs()[name]

    def current_length(self) -> int:
        """The length of axis 0 as it is now, with the rows that anyone has appended since it was opened."""
        return self.layout.shape[0]

    def at_length(self, length: int) -> Self:
        """The same array, showing so many rows. This source keeps its own layout."""
        raise NotImplementedError

    def origin(self) -> str:
        """Text that two ranks share only if they read one array. Without it, they compare all values.

        A volume that the ranks open through one cluster needs none.
        """
        return ""

    def stamp(self) -> str | None:
        """Text that changes when the values do. Without it, resuming compares all values."""
        return None


class Volume(Source):
    """A published dataset."""

    url: str | None = None
    """Where Zarr's own readers find it, if it is Zarr."""
    version: str | None = None
    """What tells it from the other datasets that have had its name, in a store that several jobs share."""

    @abstractmethod
    def write(self, region: Region, data: Array) -> None:
        """Store `data`, without disturbing writes to other elements from any rank or thread."""

    @abstractmethod
    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        """Collective. Set attributes, all or none; a value of None removes one."""

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        """Like `write`, for the masked elements only. The region lies within one chunk."""
        for index in np.ndindex(mask.shape[:-1]):
            for start, stop in runs(mask[index]):
                if mask[index][start]:
                    inner = (*(slice(i, i + 1) for i in index), slice(start, stop))
                    pairs = zip(region, inner, strict=True)
                    outer = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in pairs)
                    self.write(outer, data[inner])

    def write_fields(self, region: Region, data: Array, names: Sequence[str]) -> None:
        """Like `write`, for some fields of a structured type.

        This rewrites whole records. Override it if ranks may write other fields at the same time.
        """
        records = self.peek(region).copy()
        records[list(names)] = data[list(names)]
        self.write(region, records)

    def append_rows(self, rows: Array) -> int:
        """Add rows after the last, whoever wrote that, and return the first one's number.

        Other ranks, threads and jobs may append at the same time. The rows show only once all are written.
        """
        raise NotImplementedError

    def resize_rows(self, length: int) -> None:
        """Collective. New rows hold the fill value, whatever they held before the dataset last shrank.

        A store that several jobs share calls `check_resize` while it keeps appenders out.
        """
        raise NotImplementedError

    def check_resize(self, length: int) -> None:
        """Raise if this length would drop rows that were appended after those that this volume shows."""
        seen, present = self.layout.shape[0], self.current_length()
        if max(seen, length) < present:
            raise ValueError(
                f"resize({length}) would drop rows that were appended since this handle saw {seen}: there "
                f"are {present} now; call refresh(), and choose the length again"
            )

    def check_current(self) -> None:
        """Raise if another job has replaced or deleted this dataset."""

    def await_commit(self) -> None:
        """Before a handle is refreshed, wait for a commit that shows in some datasets and not yet in this."""

    def check_stored(self, region: Region) -> int | None:
        """Raise `CorruptDataError` for damage to these chunks that reading them does not show.

        It may return how many of them hold data that it has no checksum for.
        """
        return None


class Draft(ABC):
    """A dataset being built, which no reader can see. Each element is written at most once."""

    layout: Layout
    prefilled: bool = False
    """True if what is never written reads as the fill value."""
    needs_barriers: bool = True
    """False if the ranks need not wait for each other after they have begun, finished or published it."""

    @abstractmethod
    def write(self, region: Region, data: Array) -> None:
        """Store `data`. The region consists of whole chunks if the store sets `whole_chunks`."""

    def write_chunks(self, chunks: Sequence[tuple[Region, Array]]) -> None:
        """Like `write` for each of several chunks, which come in C order. A store may write them together."""
        for region, data in chunks:
            self.write(region, data)

    @abstractmethod
    def finish(self) -> Source:
        """Collective. Return what the ranks wrote; all have finished writing."""

    @abstractmethod
    def publish(self, overwrite: bool) -> Volume:
        """Collective. Give the finished draft its name in one step, or raise `AlreadyExistsError`."""

    def publish_if(self, check: Callable[[], None]) -> Volume:
        """Collective. Replace a version that the draft was derived from; `check` raises if that has changed.

        The core has just called `check`, but another job may come between. A store that several jobs share
        calls it again on rank 0, and keeps other jobs out from then until the draft has its name.
        """
        return self.publish(True)

    @abstractmethod
    def discard(self) -> None:
        """Collective. Remove the draft, finished or not."""

    def suspend(self) -> None:
        """Collective. Keep a draft that was staged with a plan, for `Store.resume`."""
        raise NotImplementedError

    def written(self) -> Array:
        """Collective. The C-order numbers of the chunks that a resumed draft already holds."""
        raise NotImplementedError


class Revision(ABC):
    """New values for some chunks of a dataset, which no reader sees until their transaction commits."""

    @abstractmethod
    def read_into(self, region: Region, out: Array) -> None:
        """The old values of a region within one chunk, with all that other jobs have written."""

    @abstractmethod
    def write(self, region: Region, data: Array) -> None:
        """Take one whole chunk, and keep `data` if that is of use. No chunk comes twice."""

    def flush(self) -> None:  # noqa: B027 (optional)
        """Collective, after every few megabytes and after the last chunk."""

    def drain(self) -> None:  # noqa: B027 (optional)
        """After each `flush`, the part of it in which a rank waits for no other."""


class Replacement(NamedTuple):
    """A finished draft, with the arguments of `Draft.publish` or, if there is a `check`, of `publish_if`."""

    draft: Draft
    overwrite: bool
    check: Callable[[], None] | None


class Transaction:
    """Changes to several datasets of a pool, and to its attributes, that show all at once.

    This one serves a store that has none of its own. It revises nothing, so that changed datasets are written
    anew, and it publishes them one after another.
    """

    def __init__(self, store: "Store", pool: str) -> None:
        self.store, self.pool = store, pool
        self.published: set[Draft] = set()
        """The drafts that `commit` has used up, even if it then raised. The core discards the others."""

    def hold(self, volumes: Mapping[str, Volume]) -> dict[str, int]:
        """Collective. From now on, other jobs' writes to these datasets wait, or make `commit` raise.

        It gives the names that `revise` takes. With each comes a number of rows, up to which growth could
        show old values, so that the core writes those chunks.
        """
        self.store.ranks.first(lambda: self.check_current(volumes))
        return {}

    @staticmethod
    def check_current(volumes: Mapping[str, Volume]) -> None:
        for volume in volumes.values():
            volume.check_current()

    def revise(self, name: str, volume: Any, rows: int | None, attrs: Mapping[str, Any]) -> Revision:
        """Collective. If the dataset grows, `volume` shows its present length, and `rows` is the new one.

        `attrs` is as in `Volume.update_attrs`.
        """
        raise NotImplementedError

    def commit(self, drafts: Mapping[str, Replacement], attrs: Mapping[str, Any]) -> dict[str, Volume]:
        """Collective. Show the revisions, the drafts and the changes to the pool's attributes, or none.

        It gives the drafts' volumes.
        """
        store, volumes = self.store, {}
        if attrs:
            raise NotImplementedError(f"{type(store).__name__} keeps no attributes of a pool")

        def look() -> set[str]:
            for check in filter(None, (each.check for each in drafts.values())):
                check()
            return {name for name in drafts if store.contains(self.pool, name)}

        taken = store.ranks.first(look)
        with ExitStack() as undoing, store.ranks.together():
            # New names come first, since another job may take one, and they can be given up again.
            for name in sorted(drafts, key=lambda name: name in taken and drafts[name].overwrite):
                draft, overwrite, check = drafts[name]
                volumes[name] = draft.publish_if(check) if check else draft.publish(overwrite)
                if name not in taken:
                    undoing.callback(store.delete, self.pool, name)
                self.published.add(draft)
            undoing.pop_all()
        return volumes

    def close(self) -> None:
        """Collective. Let go of the datasets, and drop the revisions unless they are committed."""


class Store(ABC):
    """Pools of named datasets. Creating it is collective; `Cluster`'s extra options arrive as keywords."""

    whole_chunks: bool = False
    """True if drafts must be written in whole chunks."""
    takes_strips: bool = False
    """True if a draft without compression, growth or a plan takes long runs of a chunk even so."""
    grows: bool = False
    """True if it takes a `growing` layout, for which its volumes implement `current_length`, `at_length`,
    `append_rows` and `resize_rows`."""
    appends: bool = True
    """False if its datasets grow only in a transaction, so that volumes need neither of the last two."""
    keeps_scratch: bool = True
    """False if its place is too slow or costly for scratch, which then goes to a folder."""

    def __init__(self, name: str, ranks: Ranks, *, readonly: bool, sync: bool | None) -> None:
        """`sync` is as in `Cluster`: every write, those of collective calls and `flush`, or none."""
        self.name, self.ranks, self.readonly, self.sync = name, ranks, readonly, sync

    @abstractmethod
    def pools(self) -> list[str]:
        """The names of the pools."""

    @abstractmethod
    def create_pool(self, pool: str) -> None:
        """Collective."""

    @abstractmethod
    def delete_pool(self, pool: str) -> None:
        """Collective. Remove the pool with its datasets."""

    @abstractmethod
    def names(self, pool: str) -> list[str]:
        """The names of a pool's datasets."""

    @abstractmethod
    def open(self, pool: str, name: str) -> Volume:
        """The current version of a dataset that exists."""

    @abstractmethod
    def delete(self, pool: str, name: str) -> None:
        """Collective."""

    @abstractmethod
    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        """Collective. Begin a dataset. `plan` is None unless the store implements `resume`."""

    def contains(self, pool: str, name: str) -> bool:
        return name in self.names(pool)

    def transaction(self, pool: str) -> Transaction:
        """It is made on every rank, and sends nothing yet."""
        return Transaction(self, pool)

    def attrs(self, pool: str) -> dict[str, Any]:
        """The current attributes of a pool, as the caller's own dict. A transaction changes them."""
        return {}

    def scratch(self, pool: str, layout: Layout) -> Draft:
        """Collective. A draft that is read back and discarded within one call, and never published."""
        return self.stage(pool, "scratch", layout, {}, None)

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        """Collective. Give a dataset that exists another name in one step, or raise `AlreadyExistsError`."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot rename; copy the dataset, and delete the old one"
        )

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        """Collective. Delete one version and no later one, with `check` as in `Draft.publish_if`."""
        self.delete(pool, name)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        """Collective. The unpublished draft that was staged under this name with a plan, and that plan."""
        raise NotImplementedError(f"{type(self).__name__} cannot resume; leave out resume=True")

    def cleanup(self, pool: str) -> list[str]:
        """Collective. Remove the drafts of jobs that have ended, and name what went."""
        return []

    def flush(self) -> None:  # noqa: B027 (optional)
        """Make this process's writes in place outlast a power cut. Each collective call begins with it."""

    def close(self, together: bool) -> None:  # noqa: B027 (optional)
        """Release resources. Collective only if `together`; otherwise an exception is on its way out."""
