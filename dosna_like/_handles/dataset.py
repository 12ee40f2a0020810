"""Datasets: arrays that are written in place, or replaced and derived by all ranks together."""

import contextlib
import copy
import dataclasses
import html
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from dosna_like import _indexing
from dosna_like._compute import blocks as planning
from dosna_like._compute import engine, exporting, views
from dosna_like._compute.halo import BOUNDARIES
from dosna_like._compute.identity import check_same
from dosna_like._compute.losses import from_python
from dosna_like._compute.mapping import mapping
from dosna_like._compute.output import Output, check_size
from dosna_like._errors import ReadOnlyError
from dosna_like._formats.arrays import wrap_array
from dosna_like._formats.export import attrs_keeper
from dosna_like._grid import size_text
from dosna_like._handles import arguments, attributes
from dosna_like._handles.arguments import HaloLike, ShapeLike
from dosna_like._handles.array import ReadableArray
from dosna_like._handles.session import Context, Home, Slot, ViewSlot
from dosna_like._handles.writing import OutputOptions, Writing, unchanged, writing
from dosna_like._system.urls import check_local
from dosna_like.storage import Source, Volume


class Dataset(ReadableArray):
    """An array that is split into chunks. Get one from a `Pool`, `dn.open` or `dn.asdataset`.

    In the calls that build one, `**output` stands for `pool`, `dtype`, `chunks`, `fillvalue`,
    `compression`, `compression_opts`, `overwrite` and `resume`. What is left out takes after this dataset.
    """

    def __init__(self, name: str, slot: Slot, context: Context, home: Home | None = None) -> None:
        super().__init__(name, slot, context)
        self._home = home

    def __setitem__(self, index: Any, value: Any) -> None:
        """Write as NumPy would. Independent; every rank sees the values after any barrier."""
        _indexing.write(self._volume(), index, value, self._context.threads)

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The attributes. Changing them is collective."""
        return attributes.Attributes(self._slot.get, self._change_attrs)

    @property
    def lazy(self) -> "_LazyIndexer":
        """`ds.lazy[index]` is a read-only dataset that reads nothing yet. Independent."""
        return _LazyIndexer(self)

    def transpose(self, *axes: Any) -> "Dataset":
        """A read-only dataset with the axes reordered, by default reversed. Independent."""
        order = (
            axes[0]
            if len(axes) == 1 and (axes[0] is None or arguments.is_sequence(axes[0]))
            else axes or None
        )
        order = copy.copy(order)
        return self._view(lambda source: views.transposed(source, order))

    def load(self, data: Any, *, root: int | None = None) -> None:
        """Replace the contents with an array-like, which with `root` only that rank needs. Collective."""
        with self._replacing("load", {}, root) as write:
            write, source = write.loading(lambda: source_of(data, self.dtype), root)
            if source.layout.shape != self.shape:
                raise ValueError(
                    f"data has shape {source.layout.shape}, but {self.name!r} has shape {self.shape}"
                )
            self._replace(write, self._like(write), engine.copying(source, self.chunks))

    def clone(self, name: str, **output: Unpack[OutputOptions]) -> "Dataset":
        """A dataset of the same layout that holds only the fill value. Collective."""
        with writing(self._home, "clone", name, output, self) as write:
            wanted = self._like(write)
            return built(write, wanted, engine.filling(wanted))

    def copy(self, name: str, **output: Unpack[OutputOptions]) -> "Dataset":
        """The data and attributes under a new name, rechunked, recompressed or converted. Collective."""
        with writing(self._home, "copy", name, output, self) as write:
            source, wanted = self._input(write), self._like(write)
            return built(write, wanted, engine.copying(source, wanted.chunks), self._shared_attrs(write))

    def map(
        self,
        func: Callable[..., Any],
        name: str,
        *,
        inputs: Sequence[Any] = (),
        halo: HaloLike = 0,
        boundary: str = "reflect",
        cval: Any = 0,
        blocks: ShapeLike | None = None,
        with_region: bool = False,
        **output: Unpack[OutputOptions],
    ) -> "Dataset":
        """A new dataset from `func(block, *input_blocks)`, called once per block. Collective.

        `func` may run on several threads, may change its block, and returns it with or without the halo.
        `inputs` are broadcast against this dataset. `halo` is a depth, or one depth or (before, after) per
        axis; beyond the edges it is padded as SciPy's mode `boundary` pads, or with "none" left out.
        With `with_region`, `func` also gets `region=`, the block's slices without the halo.
        """
        how = inputs, halo, boundary, cval, blocks, with_region
        with writing(self._home, "map", name, output, self, _described(inputs), *how[1:]) as write:
            wanted = write.like(self._slot.get().layout, None)
            wanted = dataclasses.replace(wanted, casting="fitting" if "dtype" in output else "any")
            return built(write, wanted, self._mapping(write, wanted, func, *how))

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
        **output: Unpack[OutputOptions],
    ) -> "Dataset":
        """`map` under this dataset's own name, which it returns. Halos see the old values. Collective.

        The type stays unless `dtype=` is given, and results that it cannot hold raise.
        """
        how = inputs, halo, boundary, cval, blocks, with_region
        with self._replacing("apply", output, _described(inputs), *how[1:]) as write:
            converts = output.get("dtype") is not None
            wanted = dataclasses.replace(self._like(write), casting="fitting" if converts else "same_kind")
            self._replace(write, wanted, self._mapping(write, wanted, func, *how))
        return self

    def clear(self) -> None:
        """Set every element back to the fill value. Collective."""
        with self._replacing("clear", {}) as write:
            wanted = self._like(write)
            self._replace(write, wanted, engine.filling(wanted))

    def delete(self) -> None:
        """Remove the dataset from its pool. Collective."""
        with self._context.collective(f"delete({self.name!r})", self) as job:
            check = self._volume().check_current
            job.group.first(check)
            assert self._home
            self._home.delete(self.name, check)

    def export(self, path: str | os.PathLike[str], key: str = "data", *, overwrite: bool = False) -> None:
        """Write one `.h5`, `.nxs`, `.npy`, `.tif`, `.mrc` or `.zarr` output, by extension. Collective."""
        with self._context.collective(f"export({self.name!r})", self, path, key, overwrite) as job:
            source = self._slot.get()
            check_same(job, "data", {"": source}, "wrap the same array on every rank")
            check_size(source.layout)
            path = check_local(os.fspath(path))
            attrs = attributes.carried(job, source, attrs_keeper(path) or attributes.portable)
            exporting.export(job, source, path, key, attrs, overwrite)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.name, self._slot, self._context)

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
            return f"<Dataset {self.name!r}: {error}>"
        return f"<Dataset {self.name!r}: {facts}, {size_text(self.nbytes)}>"

    def _repr_html_(self) -> str:
        try:
            facts = self._facts() | {"size": f"{size_text(self.nbytes)} in {self.total_chunks:,} chunks"}
        except (KeyError, ValueError):
            return f"<pre>{html.escape(repr(self))}</pre>"
        return html_table(f"Dataset {self.name!r}", facts)

    def _view(self, derive: Callable[[Source], Source]) -> "Dataset":
        return Dataset(self.name, ViewSlot(self._slot, derive), self._context, self._home)

    def _volume(self) -> Volume:
        source = self._slot.get()
        if self._home is None or not isinstance(source, Volume):
            kind = "a lazy view" if self._home else "not in a pool"
            raise ReadOnlyError(
                f"{self.name!r} is read-only, as it is {kind}; copy it into a pool to change it"
            )
        self._home.session.writable_store()
        return source

    def _input(self, write: Writing) -> Source:
        source = self._slot.get()
        check_same(write.job, "data", {"": source}, "use the same on all, or create_dataset(..., root=)")
        return source

    def _like(self, write: Writing) -> Output:
        layout = self._slot.get().layout
        return write.like(layout, layout.dtype)

    def _shared_attrs(self, write: Writing) -> dict[str, Any]:
        return attributes.carried(write.job, self._slot.get())

    @contextlib.contextmanager
    def _replacing(self, verb: str, options: Mapping[str, Any], *given: object) -> Iterator[Writing]:
        volume = self._volume()
        if "pool" in options:
            raise TypeError(f"{verb}() works in place, so it takes no pool=; map() does")
        with writing(self._home, verb, self.name, {**options, "overwrite": True}, self, *given) as write:
            write.job.group.first(volume.check_current)
            yield write._replace(replaces=unchanged(volume, write.job.call))

    def _replace(self, write: Writing, output: Output, recipe: engine.Recipe) -> None:
        write.build(output, recipe, self._shared_attrs(write))

    def _mapping(
        self,
        write: Writing,
        output: Output,
        func: Callable[..., Any],
        inputs: Sequence[Any],
        halo: HaloLike,
        boundary: str,
        cval: Any,
        blocks: ShapeLike | None,
        with_region: bool,
    ) -> engine.Recipe:
        if not isinstance(inputs, tuple | list):
            raise TypeError(
                f"inputs must be a list or tuple, such as inputs=[dark], not {type(inputs).__name__}"
            )
        sources = [self._input(write), *(source_of(each) for each in inputs)]
        if others := {f"inputs[{number}]": source for number, source in enumerate(sources[1:])}:
            check_same(write.job, "inputs", others, "share it first, with create_dataset(..., root=)")
        boundary = arguments.one_of(boundary, BOUNDARIES, "boundary")
        depths, tile = arguments.as_halo(halo, self.ndim, boundary), self._blocks(blocks)
        if blocks is None and any(any(depth) for depth in depths):
            tile = planning.halo_blocks(self.shape, output.chunks, self.dtype.itemsize, depths)
        return mapping(
            write.job, arguments.function(func, "func"), sources, tile, depths, boundary, cval, with_region
        )

    def _change_attrs(self, changes: dict[Any, Any], removed: list[Any]) -> None:
        with self._context.collective(f"a change to the attrs of {self.name!r}", changes, removed) as job:
            volume = self._volume()
            values = {name: attributes.storable(name, value) for name, value in changes.items()}
            present = job.group.first(lambda: dict.fromkeys(volume.attrs())) if removed else {}
            for name in removed:
                if name not in present:
                    raise attributes.missing(name, present)
            volume.update_attrs(values | dict.fromkeys(removed))


class _LazyIndexer:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Dataset:
        entries = index if isinstance(index, tuple) else (index,)
        kept = tuple(np.array(each) if isinstance(each, Dataset) else copy.deepcopy(each) for each in entries)
        return self._dataset._view(lambda source: views.indexed(source, kept))


def built(
    write: Writing, output: Output, recipe: engine.Recipe, attrs: Mapping[str, Any] | None = None
) -> Dataset:
    return Dataset(write.name, write.build(output, recipe, attrs), write.home.session, write.home)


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


def _described(inputs: Any) -> object:
    """Arrays are compared between ranks later, by value."""
    listed = inputs if isinstance(inputs, tuple | list) else ()
    return [each if isinstance(each, Dataset) else "array" for each in listed]
