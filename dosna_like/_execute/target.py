"""Where a result is stored: in which backend and layout, and within which limits."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from dosna_like._graph.arrays import LARGEST_CHUNK
from dosna_like._graph.conversions import exact_scalar, fill_in
from dosna_like._plan.resources import Resources
from dosna_like._plan.stages import Stage, stages_to_store
from dosna_like.base.errors import suggestion
from dosna_like.base.grid import Shape, grid_shape, size_text
from dosna_like.storage import Layout, Source, Store

_LARGEST_DATASET = 1 << 59  # Bytes.
_MOST_CHUNKS = 1 << 31
_MOST_COMPRESSED_CHUNKS = 1 << 28  # Their index takes about 16 bytes on the disk for each.


class Target(NamedTuple):
    """A name in a store, and all about the dataset to come but its shape and type."""

    store: Store
    pool: str
    name: str
    chunks: Shape
    fillvalue: Any
    """None stands for that of the source."""
    compression: str | None
    compression_opts: int | None
    growing: bool
    overwrite: bool
    resume: bool | Literal["trust"]
    attrs: Mapping[str, Any] = {}
    check: Callable[[], None] | None = None
    """For a result that is derived from the version that it replaces: it raises if that has changed."""

    def layout(self, like: Layout, dtype: np.dtype[Any]) -> Layout:
        check_dtype(dtype)
        nbytes = math.prod(self.chunks) * dtype.itemsize
        if nbytes > LARGEST_CHUNK // (2 if self.compression else 1):
            raise ValueError(f"chunks of {self.chunks} take {size_text(nbytes)}; choose ones under 2 GiB")
        asked = self.fillvalue
        fill = fill_in(like.fillvalue, dtype) if asked is None else exact_scalar(asked, dtype, "fillvalue")
        compression = self.compression, self.compression_opts
        return check_size(Layout(like.shape, dtype, self.chunks, fill, *compression, self.growing))

    def stages(self, source: Source, resources: Resources) -> list[Stage]:
        """Those that store a source here."""
        store, resumes = self.store, bool(self.resume)
        strips = store.takes_strips and not self.compression and not self.growing
        return stages_to_store(source, self.chunks, store.whole_chunks, resumes, resources, strips)


def check_size(layout: Layout) -> Layout:
    """Refuse at once a dataset whose mere creation would take hours, or all the memory."""
    found = f"a dataset of shape {layout.shape} and type {layout.dtype}"
    if layout.nbytes > _LARGEST_DATASET:
        raise ValueError(
            f"{found} is too large to address: it takes {size_text(layout.nbytes)}, and the limit is "
            f"{size_text(_LARGEST_DATASET)}; check the shape"
        )
    count = math.prod(grid_shape(layout.shape, layout.chunks))
    if count > (limit := _MOST_COMPRESSED_CHUNKS if layout.compression else _MOST_CHUNKS):
        kind = "compressed chunks" if layout.compression else "chunks"
        raise ValueError(
            f"{found} would have {count:,} {kind} of {layout.chunks}, but the limit is {limit:,}; "
            "pass larger chunks="
        )
    return layout


def check_dtype(dtype: np.dtype[Any], field: bool = False) -> np.dtype[Any]:
    if dtype.names:
        for name in dtype.names:
            check_dtype(dtype[name].base, field=True)
    elif dtype.kind not in "biufcSV" or not dtype.itemsize or dtype.shape:
        hint = "; encode text as bytes, such as 'S16'" if dtype.kind in "UOT" else ""
        raise TypeError(
            f"cannot store {'a field of' if field else 'the'} type {dtype}: a dataset holds bool, integers, "
            f"floats, complex, fixed-size bytes, or structures of these{hint}"
        )
    return dtype


@functools.cache
def store_type(backend: str) -> Callable[..., Store]:
    """A subclass of `Store`, or a function that takes the same arguments and chooses one."""
    from importlib.metadata import entry_points  # It is slow to import.

    installed = entry_points(group="dosna_like.backends")
    if backend not in installed.names:
        hint = suggestion(backend, sorted(installed.names))
        hint = hint or "; install dosna_like with pip to register its own"
        raise ValueError(f"there is no backend {backend!r}{hint}")
    store: Callable[..., Store] = installed[backend].load()
    return store
