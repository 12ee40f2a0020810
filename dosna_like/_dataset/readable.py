"""The part of an array that needs no other rank: its properties, and reading by index."""

import functools
import math
import uuid
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dosna_like import _indexing
from dosna_like._dataset import arguments, attributes, history, slots
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.session import Context, PoolBase
from dosna_like._dataset.slots import DerivedSlot, Slot
from dosna_like._execute.buffers import ready_for_index
from dosna_like._graph import locating
from dosna_like._graph.arrays import wrap_array
from dosna_like._graph.conversions import from_python
from dosna_like._graph.derived import computes, outline
from dosna_like._plan.blocks import for_reading
from dosna_like.base import host
from dosna_like.base.errors import ReadOnlyError
from dosna_like.base.geometry import Geometry
from dosna_like.base.grid import MIB, Array, Region, Shape, Tiling, grid_shape, portion, size_text
from dosna_like.io.coherence import new_read
from dosna_like.storage import Source, Volume

_LARGE_LOAD = 64 * MIB


def _of_layout(name: str, doc: str) -> Any:
    """A read-only property that shows a member of the current layout."""
    return property(lambda self: getattr(self._slot.get().layout, name), doc=doc)


class ReadableArray:
    shape: Shape = _of_layout("shape", "The length of each axis.")
    dtype: np.dtype[Any] = _of_layout("dtype", "The NumPy type of the cells.")
    nbytes: int = _of_layout("nbytes", "The size of the values in memory, whatever they take when stored.")
    fillvalue: Any = _of_layout("fillvalue", "What a cell holds until it is written.")
    compression: str | None = _of_layout(
        "compression", '"gzip", "zstd", "lz4" or None; for a user\'s file, the name of whatever it has.'
    )
    compression_opts: int | None = _of_layout("compression_opts", "The level of the compression, or None.")
    chunks: Shape = _of_layout(
        "chunks",
        "The shape of a chunk, the unit of storage and of work. `chunks` and `chunk_size` are the same.",
    )
    chunk_size = chunks

    def __init__(self, slot: Slot, context: Context, pool: PoolBase | None = None, text: str = "") -> None:
        """`text` is the formula by which an expression shows itself."""
        self._slot, self._context, self._pool, self._text = slot, context, pool, text

    @functools.cached_property
    def _reading(self) -> Slot:
        """The slot to read from by index."""
        return DerivedSlot([self._slot], for_reading) if isinstance(self._slot, DerivedSlot) else self._slot

    @property
    def name(self) -> str:
        """Its name in its pool. A view has that of its dataset, and a file that of its key or path."""
        return self._slot.base.name

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def chunk_grid(self) -> Shape:
        """The number of chunks along each axis."""
        return grid_shape(self.shape, self.chunks)

    @property
    def total_chunks(self) -> int:
        """The number of chunks."""
        return math.prod(self.chunk_grid)

    @property
    def maxshape(self) -> tuple[int | None, ...]:
        """The shape, with None for a first axis that may grow."""
        source = self._slot.get()
        grows = isinstance(source, Volume) and source.layout.growing
        return (None, *self.shape[1:]) if grows else self.shape

    def refresh(self) -> None:
        """Show the rows that others have appended, to a dataset or to a user's file. Independent."""
        self._slot.refresh()

    def follow(self, start: int = 0, *, timeout: float | None = None) -> Iterator[slice]:
        """Yield a slice for each run of new rows. Independent.

        It raises `OSError` if another job replaces or deletes the dataset, or if rows that it has passed go.

        Args:
            start: The first row to yield.
            timeout: The seconds without new rows after which it ends. By default it never does.

        Example:
            for rows in frames.follow(timeout=60):
                total += frames[rows].sum(axis=0)
        """
        len(self)  # It raises for a dataset without rows.
        return slots.follow(self._slot, arguments.integer(start, "start", 0), timeout)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d dataset has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """What NumPy would give for this index, as the caller's own array. Independent."""
        return self.read(index)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        """Several rows in one read; torch's DataLoader asks for its batches this way."""
        return list(self[np.asarray(rows, np.intp)])

    def __iter__(self) -> Iterator[Any]:
        count = len(self)
        step = max(1, 4 * MIB * count // max(1, self.nbytes))
        return (row for start in range(0, count, step) for row in self[start : start + step])

    def read(self, index: Any = ..., out: Array | None = None) -> Any:
        """Return `ds[index]`. Independent.

        Args:
            index: Any NumPy index.
            out: An array of the result's shape, to fill and return. Its type may be wider than the dataset's.
        """
        new_read()
        return _indexing.read(self._ready_for(index), index, self._context.threads, out)

    def _ready_for(self, index: Any) -> Source:
        """The source to read from, which holds what that read would compute again and again."""
        source = self._reading.get()
        if self._reading is self._slot or not computes(source):
            return source
        return ready_for_index(source, index, self._context.threads, self._context.memory)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a dataset cannot become an array without a copy")
        if self.nbytes > _LARGE_LOAD and self.nbytes > (free := host.host_memory()):
            raise MemoryError(
                f"loading {self.name!r} takes {size_text(self.nbytes)}, but this host has {size_text(free)} "
                "of memory; index a part of it, or use map, the reductions or NumPy's lazy functions"
            )
        return np.asarray(self[...], dtype)

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex  # The values may change at any time, so no two graphs may share results.

    def regions(self, blocks: ShapeLike | None = None) -> list[Region]:
        """Return this rank's share of the chunks, as a list of tuples of slices. Independent.

        Args:
            blocks: A shape to deal out in place of the chunks; -1 is a whole axis.

        Example:
            for region in ds.regions():
                ds[region] = simulate(region)
        """
        tile = self.chunks if blocks is None else arguments.as_tile(blocks, self.shape, "blocks")
        tiling, group = Tiling(self.shape, tile), self._context.group_for_sharing("regions()")
        return [tiling[number] for number in portion(len(tiling), group.rank, group.size)]

    def _identity(self) -> str:
        """What must be equal on ranks that pass this dataset to one collective call."""
        try:
            source = self._slot.get()
        except (KeyError, ValueError):  # The call itself will say that it is gone.
            return repr(self.name)
        layout, steps = source.layout, outline(source)
        shown = f"{self.name!r} {layout.shape} {layout.dtype} in chunks of {layout.chunks}"
        return shown + (f" (a view or an expression, with the digest {steps[:12]})" if steps else "")

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The attributes. Changing those of a dataset is collective.

        They are text, numbers and arrays of either, and every read shows the current value. A copy or an
        export names those that it cannot keep in a `DataWarning`.
        """
        if not self._slot.step:
            return attributes.Attributes(self._slot.get, self._change_attrs)
        return attributes.Attributes(lambda: history.WithUnits(self._slot), self._change_attrs)

    @property
    def history(self) -> list[dict[str, Any]]:
        """How it was made, as plain records, oldest first. An expression has those of its datasets.

        Each call that stored it or an input left a record: the `time` in UTC, the library's `version`, the
        result's `name`, the `steps` with their arguments as text, and the names of the `inputs`. Beyond
        16 kB, the oldest records but the first give way, and the next one counts them as `omitted`.

        Writers in a row share one record, and writes in place leave none. A function shows only its name, and
        a file no folder. The history travels with copies, and with exports to HDF5, Zarr and TIFF.
        """
        return history.of([self._slot])

    @property
    def geometry(self) -> Geometry | None:
        """The names, spacing, offsets and units of the axes, if any are known."""
        return locating.geometry_of(self._slot.get())

    def _change_attrs(self, changes: dict[Any, Any], removed: list[Any]) -> None:
        raise ReadOnlyError("an expression is read-only; store it with copy(name) to change it")


def slot_of(data: Any) -> Slot:
    """A dataset's own slot, so that what is made from it follows it when it is replaced."""
    return data._slot if isinstance(data, ReadableArray) else Slot("array", source_of(data))


def source_of(data: Any, dtype: DTypeLike | None = None) -> Source:
    """A source over a dataset or an array-like. `dtype` applies to Python's own numbers and lists."""
    if isinstance(data, ReadableArray):
        return data._slot.get()
    if data is None:
        raise TypeError("the data is None on this rank; if only one rank holds it, name that rank with root=")
    return wrap_array(data if hasattr(data, "shape") else from_python(data, dtype))
