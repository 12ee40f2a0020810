"""The calls that change a dataset, in place or by replacing it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self, Unpack

from numpy.typing import ArrayLike

from dosna_like import _indexing
from dosna_like._dataset import arguments, attributes, history, slots, transaction
from dosna_like._dataset.arguments import HaloLike, ShapeLike
from dosna_like._dataset.mapping import MapCall
from dosna_like._dataset.reducing import ReducibleArray, described
from dosna_like._dataset.transaction import DatasetWriter
from dosna_like._dataset.writing import Make, Options, OutputOptions, Result, data_of
from dosna_like._execute.job import Job
from dosna_like._execute.target import check_size
from dosna_like._graph import locating, views
from dosna_like._graph.shaping import Filled
from dosna_like.base.errors import ReadOnlyError
from dosna_like.base.geometry import GEOMETRY_ATTR, Geometry, check_fits, to_text
from dosna_like.storage import Source, Volume


class WritableArray(ReducibleArray):
    _named = True
    """False if it only belongs to its pool as an expression does."""

    def __iadd__(self, other: object) -> NoReturn:
        raise TypeError(
            "a dataset has no operators that work in place; change it with apply, as in "
            "ds.apply(lambda block: block + 1), or make an expression with e = ds + 1"
        )

    __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __iadd__
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __iadd__

    def __setitem__(self, index: Any, value: Any) -> None:
        """Write as NumPy would. Independent; every rank sees the values after any barrier."""
        _indexing.write(self._volume(), index, value, self._context.threads)

    @property
    def geometry(self) -> Geometry | None:
        """The names, spacing, offsets and units of the axes, if any are known. Assigning is collective."""
        return super().geometry

    @geometry.setter
    def geometry(self, geometry: Geometry | None) -> None:
        with self._context.collective(f"a change to the geometry of {self.name!r}", geometry) as job:
            volume, geometry = self._volume(), check_fits(geometry, self.shape)
            text = to_text(geometry, self.shape, volume.layout.growing) if geometry else None
            attrs = job.group.first(volume.attrs)
            stale = locating.stale_among(attrs, locating.EVERY_PART - locating.COUNTS)
            anew = locating.adjusted(attrs, stale, geometry)
            volume.update_attrs({name: anew.get(name) for name in stale} | {GEOMETRY_ATTR: text})

    @property
    def url(self) -> str | None:
        """Where other Zarr readers find a dataset of the `zarr` backend: a path or a URL. Else None.

        On S3 it changes with each collective write.
        """
        source = self._slot.get()
        return source.url if isinstance(source, Volume) else None

    def append(self, rows: ArrayLike) -> int:
        """Add rows, or one row, and return the first one's number. It needs `maxshape`. Independent.

        Any rank, thread or job may append at any time. The rows stay together, and show only once written.

        A handle's shape changes only in its own `append`, in `refresh`, and at the start of a collective
        call, where the ranks agree on one length. Its views and expressions follow it. A compressed chunk
        that the rows fill only in part is rewritten. Once another job has replaced the dataset, this raises;
        take a new handle.
        """
        volume = self._volume()
        data = transaction.as_rows(self.name, volume.layout, rows)
        assert self._pool
        if not self._pool._session.store.appends:
            raise NotImplementedError(
                f"in this store, {self.name!r} grows only in a writer: with ds.writer() as w: w.append(rows)"
            )
        first = volume.append_rows(data)
        self._slot.show_length(first + len(data), only_longer=True)
        return first

    def resize(self, length: int) -> None:
        """Change the number of rows. New ones hold the fill value. It needs `maxshape`. Collective.

        It refuses to drop rows that were appended since the ranks last saw the length.
        """
        seen = self.shape[:1]  # The call begins by showing the present length.
        with self._context.collective(f"resize({self.name!r})", self, length) as job:
            volume, length = self._growing(), arguments.integer(length, "length", 0)
            check_size(dataclasses.replace(volume.layout, shape=(length, *self.shape[1:])))
            shown = volume.at_length(*max(job.group.share(seen)))
            job.group.first(lambda: shown.check_resize(length))
            assert self._pool
            if not self._pool._session.store.appends:
                with self.writer() as writer:
                    return writer.resize(length)
            shown.resize_rows(length)
            if length < volume.layout.shape[0]:
                slots.note_shrink(job.group, volume, length)
            self._pool._session.track(self._pool._name, self.name, volume.at_length(length))

    def load(self, data: Any, *, root: int | None = None) -> None:
        """Replace the contents, wholly or not at all. Collective.

        Args:
            data: An array-like of the dataset's shape, which is converted to its type.
            root: The one rank that holds `data`. Without it, all ranks must pass the same.

        The attributes stay, and so does `maxshape`.
        """

        def make(job: Job) -> Source:
            source = data_of(job, data, self.dtype)
            if (shape := source.layout.shape) != self.shape:
                raise ValueError(f"data has shape {shape}, but {self.name!r} has shape {self.shape}")
            return views.Cast(source, self._slot.get().layout)

        self._replace("load", {}, [root], make, history.call("load", [data]), root)

    def apply(
        self,
        func: Callable[..., Any],
        *,
        inputs: Sequence[Any] = (),
        halo: HaloLike = 0,
        boundary: str = "reflect",
        cval: Any = 0,
        blocks: ShapeLike | None = None,
        with_region: bool = False,
        axes: ShapeLike | None = None,
        **output: Unpack[OutputOptions],
    ) -> Self:
        """Replace this dataset by the result of `map`, whose arguments it takes, and return it. Collective.

        Halos see the old values. If another job writes to the dataset meanwhile, the call raises and changes
        nothing. The chunks and all attributes stay, so correct the units if `func` changes them.

        The type stays too, and results that it cannot hold raise, as do floats for an integer dataset. With
        `dtype=`, values are converted as by `astype`, with a warning if any do not fit.
        """
        call = MapCall(func, halo, boundary, cval, blocks, with_region, None, axes, output)

        def make(job: Job) -> Source:
            return call.source(job.call, self._sources(job, inputs), in_place=True)

        self._replace(
            "apply", output, [described(inputs), *call[1:-1]], make, call.step("apply", self, inputs=inputs)
        )
        return self

    @contextlib.contextmanager
    def writer(self) -> Iterator[DatasetWriter]:
        """Take writes from any rank, in any order, and show them all at once when the block ends. Collective.

        After an error on any rank, nothing is written. Collective calls may be made inside. Where writes
        meet in a cell, they count in the order of the ranks and then of their calls. The cost follows the
        chunks that are touched. `Pool.writer` does the same for several datasets.

        `w.add` adds repeated indices up, as `np.add.at` does. Calls inside the block see the old values. A
        rank that fails waits up to DOSNA_LIKE_WAIT_SECONDS to tell the others.

        Example:
            with ds.writer() as w:
                w[rows] = predictions
                w.add(window, tile)
        """
        self._volume()  # It raises unless this is a dataset that may be written.
        assert self._pool
        with transaction.writing(self._pool, lambda _: self._slot, f"writer({self.name!r})", self) as writer:
            yield writer[self.name]

    def clear(self) -> None:
        """Set every element back to the fill value. Collective."""
        self._replace("clear", {}, (), lambda job: Filled(self._slot.get().layout), history.call("clear", []))

    def delete(self) -> None:
        """Remove the dataset from its pool. Collective."""
        with self._context.collective(f"delete({self.name!r})", self) as job:
            check = self._volume().check_current
            job.group.first(check)
            assert self._pool
            self._pool._delete(self.name, check)

    def _volume(self) -> Volume:
        source = self._slot.get()
        if self._pool is None or not self._named or not isinstance(source, Volume):
            raise ReadOnlyError(
                f"{self.name!r} is read-only, as it is not in a pool; copy it into a pool to change it"
            )
        self._pool._session.writable_store()
        return source

    def _growing(self) -> Volume:
        transaction.check_grows(self.name, (volume := self._volume()).layout)
        return volume

    def _replace(
        self,
        verb: str,
        output: Options,
        given: Sequence[object],
        make: Make,
        step: slots.Step,
        root: int | None = None,
    ) -> None:
        self._volume()  # It raises unless this is a dataset that may be written.
        options = {**output, "overwrite": True}
        if "pool" in output:
            raise TypeError(f"{verb}() works in place, so it takes no pool=; map() does")
        result = Result(verb, options, make, step, self._slot, keeps_attrs=True, replaces=self._slot)
        result.write(self._pool, self.name, [self, *given], root)

    def _change_attrs(self, changes: dict[Any, Any], removed: list[Any]) -> None:
        with self._context.collective(f"a change to the attrs of {self.name!r}", changes, removed) as job:
            volume = self._volume()
            names = functools.partial(job.group.first, lambda: set(locating.visible(volume.attrs())))
            volume.update_attrs(attributes.checked(changes, removed, names))
