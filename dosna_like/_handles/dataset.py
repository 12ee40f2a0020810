"""Datasets: arrays that are written in place, or replaced and derived by all ranks together."""

import contextlib
import copy
import dataclasses
import html
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like import _indexing
from dosna_like._engine import exporting
from dosna_like._engine.identity import check_same
from dosna_like._engine.job import Job
from dosna_like._engine.target import check_size
from dosna_like._errors import ReadOnlyError, escaped
from dosna_like._formats.export import attrs_keeper
from dosna_like._geometry import GEOMETRY_ATTR, Geometry, check_fits, to_text
from dosna_like._grid import size_text
from dosna_like._handles import arguments, attributes, growth
from dosna_like._handles.arguments import HaloLike, ShapeLike
from dosna_like._handles.mapping import MapCall
from dosna_like._handles.reducing import ReducibleArray, described
from dosna_like._handles.slots import DerivedSlot, Slot
from dosna_like._handles.transaction import DatasetWriter
from dosna_like._handles.writing import Options, OutputOptions, check_unnamed, data_of, write
from dosna_like._sources import locating, views
from dosna_like._sources.arrays import wrap_array
from dosna_like._sources.derived import derived_layout
from dosna_like._sources.downsampling import METHODS
from dosna_like._sources.losses import converted_with_warning, from_python
from dosna_like._sources.shaping import Filled
from dosna_like._system.s3 import Server, blobs_at
from dosna_like._system.urls import refuse_keys
from dosna_like.storage import Source, Volume

if TYPE_CHECKING:
    from dosna_like._handles.expression import Expression

_D = TypeVar("_D", bound="Dataset")


class Dataset(ReducibleArray):
    """An array that is split into chunks. Get one from a `Pool`, `dn.open` or `dn.asdataset`.

    `ds[index]` and `ds[index] = values` work as in NumPy, on any one rank. A call that builds a dataset takes
    these options as `**output`. Those that you omit, but for `maxshape`, default to the input's.

    Options:
        pool: Where to store the result. An input that is in no pool needs it.
        dtype, chunks, fillvalue, compression, compression_opts, geometry, maxshape: As in `create_dataset`.
        overwrite: Replace a dataset of that name, in one step.
        resume: Keep the finished blocks if the call fails or is killed, and use those of an earlier one.
            It refuses if the inputs, arguments or functions have changed; "trust" lets the functions change.
    """

    def __setitem__(self, index: Any, value: Any) -> None:
        """Write as NumPy would. Independent; every rank sees the values after any barrier."""
        _indexing.write(self._volume(), index, value, self._context.threads)

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The attributes. Changing them is collective."""
        return attributes.Attributes(self._slot.get, self._change_attrs)

    @property
    def geometry(self) -> Geometry | None:
        """The names, spacing, offsets and units of the axes, if any are known. Assigning is collective."""
        return locating.geometry_of(self._slot.get())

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

    @property
    def expr(self) -> "Expression":
        """This dataset as an `Expression`, on which NumPy's operators and functions are lazy."""
        from dosna_like._handles.expression import Expression  # It is a subclass.

        return Expression(self._slot, self._context, self._pool, self.name)

    @property
    def lazy(self) -> "_LazyIndexer[Self]":
        """`ds.lazy[index]` is a read-only dataset that reads nothing yet. Independent."""
        return _LazyIndexer(self)

    def transpose(self, *axes: Any) -> Self:
        """A read-only dataset with the axes reordered, by default reversed. Independent."""
        packed = len(axes) == 1 and (axes[0] is None or arguments.is_sequence(axes[0]))
        order = copy.copy(axes[0] if packed else axes or None)
        text = ".T" if order is None else f".transpose{tuple(order)}"
        return self._view(text, lambda source: views.transposed(source, order))

    def append(self, rows: ArrayLike) -> int:
        """Add rows, or one row, and return the first one's number. It needs `maxshape`. Independent.

        Any rank, thread or job may append at any time. The rows stay together, and show only once written.
        """
        volume, rest = self._growing(), self.shape[1:]
        data = converted_with_warning(rows, self.dtype, f"append({self.name!r})")
        data = data[None] if data.shape == rest else data
        if data.shape[1:] != rest or not data.ndim:
            raise ValueError(f"cannot append shape {np.shape(rows)} to {self.name!r}, whose rows are {rest}")
        first = volume.append_rows(data)
        growth.show_length(self._slot, first + len(data), only_longer=True)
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
            shown.resize_rows(length)
            if length < volume.layout.shape[0]:
                growth.note_shrink(job.group, volume, length)
            assert self._pool
            self._pool._session.track(self._pool._name, self.name, volume.at_length(length))

    def load(self, data: Any, *, root: int | None = None) -> None:
        """Replace the contents, wholly or not at all. Collective.

        Args:
            data: An array-like of the dataset's shape, which is converted to its type.
            root: The one rank that holds `data`. Without it, all ranks must pass the same.
        """

        def make(job: Job) -> Source:
            source = data_of(job, lambda: source_of(data, self.dtype))
            if source.layout.shape != self.shape:
                raise ValueError(
                    f"data has shape {source.layout.shape}, but {self.name!r} has shape {self.shape}"
                )
            return views.Cast(source, self._slot.get().layout)

        self._replace("load", {}, [root], make, root)

    def clone(self, name: str, **output: Unpack[OutputOptions]) -> "Dataset":
        """Store and return a dataset of the same layout that holds only the fill value. Collective."""

        def make(job: Job) -> Source:
            layout, dtype = self._slot.get().layout, output.get("dtype")
            dtype = layout.dtype if dtype is None else np.dtype(dtype)
            return Filled(derived_layout(layout, layout.shape, dtype, layout.chunks))

        return self._stored("clone", name, output, (), make, like=self._slot)

    def copy(self, name: str, **output: Unpack[OutputOptions]) -> "Dataset":
        """Store the data and attributes under a new name, and return that dataset. Collective.

        With `**output`, it rechunks, recompresses, converts, or moves the data to another pool or backend.

        Example:
            sinograms = frames.copy("sinograms", chunks=(-1, 1, -1), compression="zstd")
        """
        return self._stored("copy", name, output, (), lambda job: self._sources(job)[0], keeps_attrs=True)

    def map(
        self,
        func: Callable[..., Any],
        name: str | None = None,
        *,
        inputs: Sequence[Any] = (),
        halo: HaloLike = 0,
        boundary: str = "reflect",
        cval: Any = 0,
        blocks: ShapeLike | None = None,
        with_region: bool = False,
        shape: ShapeLike | None = None,
        axes: ShapeLike | None = None,
        **output: Unpack[OutputOptions],
    ) -> "Dataset":
        """Make a new dataset from `func(block, *input_blocks)`, which is called once per block. Collective.

        Args:
            func: It may change its block, and returns the result with or without the halo. It may run on
                several threads at once.
            name: Where to store the result. Without one, the call is independent, needs `dtype=`, and returns
                an `Expression`, which may call `func` more than once for a block.
            inputs: More datasets or arrays, of any chunking, which are broadcast against this one.
            halo: The cells to add around each block: a depth, or for each axis a depth or (before, after).
            boundary: How the halo goes on beyond the edges: one of SciPy's modes, or "none" to leave it out.
            cval: The value for the boundary "constant".
            blocks: The shape of the blocks; -1 is a whole axis. The default is that of the chunks, or with a
                halo larger. It never cuts an axis that the chunks hold whole, even after lazy steps.
            with_region: Also pass `region=`, the block's slices without the halo.
            shape: That of the result. An axis that blocks hold whole may change its length or, at the end, be
                dropped, and new axes may follow. With `axes`, those may change in length and in number.
            axes: Those that `func` needs whole. It treats each index of the others on its own, apart from its
                halo, so they may be cut anywhere.
            output: The options that `Dataset` describes. The type defaults to that of `func`'s results.

        Example:
            classes = rgb.map(predict, "classes", shape=(*rgb.shape[:2], 5))
        """
        call = MapCall(func, halo, boundary, cval, blocks, with_region, shape, axes, output)
        if name is not None:
            given = described(inputs), *call[1:-1]
            return self._stored(
                "map", name, output, given, lambda job: call.source(job.call, self._sources(job, inputs))
            )
        from dosna_like._handles.expression import derived

        check_unnamed("map", output)
        if output.get("dtype") is None:
            raise TypeError("map() needs a name, or else dtype=, since an expression computes nothing yet")
        call = MapCall(func, *copy.deepcopy(call[1:]))
        form = "map(" + ", ".join(["{}"] * (1 + len(_listed(inputs)))) + ")"
        return derived(form, lambda *sources: call.source("map()", sources), [self, *inputs])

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
    ) -> "Dataset":
        """Replace this dataset by the result of `map`, whose arguments it takes, and return it. Collective.

        Halos see the old values. The type stays unless `dtype=` is given, and results that it cannot hold
        raise. If another job writes to the dataset meanwhile, the call raises and changes nothing.
        """
        call = MapCall(func, halo, boundary, cval, blocks, with_region, None, axes, output)

        def make(job: Job) -> Source:
            return call.source(job.call, self._sources(job, inputs), keep_type=True)

        self._replace("apply", output, [described(inputs), *call[1:-1]], make)
        return self

    @contextlib.contextmanager
    def writer(self) -> Iterator[DatasetWriter]:
        """Take writes from any rank, in any order, and show them all at once when the block ends. Collective.

        After an error on any rank, nothing is written. Collective calls may be made inside. Where writes
        meet in a cell, they count in the order of the ranks and then of their calls.

        Example:
            with ds.writer() as w:
                w[rows] = predictions
                w.add(window, tile)
        """
        with (
            self._context.collective(f"writer({self.name!r})", self) as job,
            contextlib.ExitStack() as stack,
        ):
            writer = DatasetWriter(self._volume().layout)
            stack.callback(writer._close)
            with job.group.around_users_code():
                yield writer
            self._replace("writer", {}, (), lambda job: writer._applied_to(job, self._slot.get()))

    def clear(self) -> None:
        """Set every element back to the fill value. Collective."""
        self._replace("clear", {}, (), lambda job: Filled(self._slot.get().layout))

    def delete(self) -> None:
        """Remove the dataset from its pool. Collective."""
        with self._context.collective(f"delete({self.name!r})", self) as job:
            check = self._volume().check_current
            job.group.first(check)
            assert self._pool
            self._pool._delete(self.name, check)

    def export(
        self,
        path: str | os.PathLike[str],
        key: str = "data",
        *,
        overwrite: bool = False,
        levels: int | None = None,
        method: str = "mean",
        slices: bool = False,
        sync: bool | None = None,
        endpoint_url: str | None = None,
        anonymous: bool = False,
    ) -> None:
        """Write the data, attributes and geometry for other programs, whole or not at all. Collective.

        Args:
            path: Its ending chooses the format: `.h5`, `.nxs`, `.npy`, `.tif`, `.ome.tif`, `.mrc`, `.zarr`,
                or `.ome.zarr` for a pyramid. Zarr may go to an `s3://` URL.
            key: The array's name inside an HDF5, NeXus or Zarr file.
            overwrite: Replace all that the file holds.
            levels: The number of a pyramid's levels. By default it halves until one chunk is left.
            method: How a level is made from the one before, as in `ndimage.downsample`.
            slices: Write a TIFF for each index of axis 0, so "rec/a.tif" gives rec/a_0000.tif and so on.
            sync: By default the file is on the disk when the call returns. False does not wait for that.
            endpoint_url, anonymous: For S3, as in `Cluster`.

        Example:
            labels.export("labels.ome.zarr", levels=4, method="mode")
        """
        refuse_keys(path, endpoint_url=endpoint_url)
        given = path, key, overwrite, levels, method, slices, sync
        with self._context.collective(f"export({self.name!r})", self, *given) as job:
            levels = None if levels is None else arguments.integer(levels, "levels", 1)
            arguments.one_of(method, METHODS, "method")
            source = self._sources(job)[0]
            check_size(source.layout)
            target = blobs_at(os.fspath(path), Server(endpoint_url, anonymous))
            attrs = attributes.carried(job, source, attrs_keeper(target.url) or attributes.portable)
            geometry = attributes.carried_geometry(job, source)
            exporting.export(
                job,
                source,
                target,
                key,
                attrs,
                geometry,
                overwrite,
                levels=levels,
                method=method,
                slices=slices,
                sync=sync is None or bool(sync),
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._slot, self._context)

    def __deepcopy__(self, memo: object) -> "Dataset":
        return self  # A handle, like an open file. xarray copies what it wraps.

    def __copy__(self) -> "Dataset":
        return self

    def _facts(self) -> dict[str, str]:
        layout = self._slot.get().layout
        facts = {"shape": layout.shape, "dtype": layout.dtype, "chunks": layout.chunks}
        shown = {name: str(value) for name, value in facts.items()}
        return shown | ({"compression": layout.compression} if layout.compression else {})

    def __repr__(self) -> str:
        try:
            facts = ", ".join(f"{name} {value}" for name, value in self._facts().items())
        except (KeyError, ValueError) as error:
            return escaped(f"<{self._title()}: {error}>")
        return escaped(f"<{self._title()}: {facts}, {size_text(self.nbytes)}>")

    def _repr_html_(self) -> str:
        try:
            facts = self._facts() | {"size": f"{size_text(self.nbytes)} in {self.total_chunks:,} chunks"}
        except (KeyError, ValueError):
            return f"<pre>{html.escape(repr(self))}</pre>"
        return html_table(self._title(), facts)

    def _title(self) -> str:
        return f"Dataset {self.name!r}"

    def _view(self, text: str, derive: Callable[[Source], Source]) -> Self:
        return type(self)(DerivedSlot([self._slot], derive), self._context, self._pool)

    def _volume(self) -> Volume:
        source = self._slot.get()
        if self._pool is None or not isinstance(source, Volume):
            kind = "a lazy view" if self._pool else "not in a pool"
            raise ReadOnlyError(
                f"{self.name!r} is read-only, as it is {kind}; copy it into a pool to change it"
            )
        self._pool._session.writable_store()
        return source

    def _growing(self) -> Volume:
        if not (volume := self._volume()).layout.growing:
            raise ValueError(
                f"{self.name!r} has a fixed shape; make one that grows with "
                f"copy(name, maxshape={(None, *self.shape[1:])})"
            )
        return volume

    def _sources(self, job: Job, inputs: Sequence[Any] = ()) -> list[Source]:
        source, others = self._slot.get(), [source_of(each) for each in _listed(inputs)]
        remedy = 'use the same on all, share it with create_dataset(..., root=), or pass comm="self"'
        check_same(job, "data", {"": source}, remedy)
        if others:
            check_same(job, "inputs", {f"inputs[{n}]": each for n, each in enumerate(others)}, remedy)
        return [source, *others]

    def _stored(
        self,
        verb: str,
        name: str,
        output: Options,
        given: Sequence[object],
        make: Callable[[Job], Source],
        like: Slot | None = None,
        keeps_attrs: bool = False,
    ) -> "Dataset":
        slot, pool = write(
            self._pool, verb, name, output, [self, *given], make, like=like, keeps_attrs=keeps_attrs
        )
        return Dataset(slot, pool._session, pool)

    def _replace(
        self,
        verb: str,
        output: Options,
        given: Sequence[object],
        make: Callable[[Job], Source],
        root: int | None = None,
    ) -> None:
        self._volume()  # It raises unless this is a dataset that may be written.
        options = {**output, "overwrite": True}
        if "pool" in output:
            raise TypeError(f"{verb}() works in place, so it takes no pool=; map() does")
        write(
            self._pool,
            verb,
            self.name,
            options,
            [self, *given],
            make,
            like=self._slot,
            keeps_attrs=True,
            replaces=self._slot,
            root=root,
        )

    def _change_attrs(self, changes: dict[Any, Any], removed: list[Any]) -> None:
        with self._context.collective(f"a change to the attrs of {self.name!r}", changes, removed) as job:
            volume = self._volume()
            values = {name: attributes.storable(name, value) for name, value in changes.items()}
            present = (
                job.group.first(lambda: dict.fromkeys(locating.visible(volume.attrs()))) if removed else {}
            )
            for name in removed:
                if name not in present:
                    raise attributes.missing(name, present)
            volume.update_attrs(values | dict.fromkeys(removed))


class _LazyIndexer(Generic[_D]):
    def __init__(self, dataset: _D) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> _D:
        entries = index if isinstance(index, tuple) else (index,)
        kept = tuple(np.array(each) if isinstance(each, Dataset) else copy.deepcopy(each) for each in entries)
        text = f"[{', '.join(map(_entry_text, kept))}]"
        return self._dataset._view(text, lambda source: views.indexed(source, kept))


def _entry_text(entry: Any) -> str:
    if isinstance(entry, slice):
        ends = ("" if end is None else str(end) for end in (entry.start, entry.stop, entry.step))
        return ":".join(ends).removesuffix(":")
    return "..." if entry is ... else "array" if isinstance(entry, np.ndarray | list) else str(entry)


def _listed(inputs: Any) -> Sequence[Any]:
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs must be a list or tuple, such as inputs=[dark], not {type(inputs).__name__}")
    return inputs


def slot_of(data: Any) -> Slot:
    """A dataset's own slot, so that what is made from it follows it when it is replaced."""
    return data._slot if isinstance(data, Dataset) else Slot("array", source_of(data))


def source_of(data: Any, dtype: DTypeLike | None = None) -> Source:
    """A source over a dataset or an array-like. `dtype` applies to Python's own numbers and lists."""
    if isinstance(data, Dataset):
        return data._slot.get()
    if data is None:
        raise TypeError("the data is None on this rank; if only one rank holds it, name that rank with root=")
    return wrap_array(data if hasattr(data, "shape") else from_python(data, dtype))


def html_table(title: str, rows: Mapping[str, str]) -> str:
    cells = (
        f"<tr><th>{html.escape(name)}</th><td>{html.escape(text)}</td></tr>" for name, text in rows.items()
    )
    return f"<table><caption>{html.escape(title)}</caption>{''.join(cells)}</table>"
