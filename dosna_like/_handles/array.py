"""The half of a dataset that only reads: its properties, indexing and reductions."""

import contextlib
import math
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like import _indexing
from dosna_like._compute import percentile, reductions
from dosna_like._compute.identity import check_same
from dosna_like._compute.job import Job
from dosna_like._compute.views import View
from dosna_like._grid import MIB, Array, Region, Shape, Tiling, grid_shape, share
from dosna_like._handles import arguments
from dosna_like._handles.arguments import ShapeLike
from dosna_like._handles.session import Context, Slot
from dosna_like._system.coherence import new_read

Axis: TypeAlias = int | tuple[int, ...] | None


class ReadableArray:
    """Reductions are collective. They take `dtype=None` and `out=None` only so that `np.mean(ds)` works."""

    def __init__(self, name: str, slot: Slot, context: Context) -> None:
        self._name, self._slot, self._context = name, slot, context

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> Shape:
        return self._slot.get().layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the values in memory, whatever they take when stored."""
        return self._slot.get().layout.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._slot.get().layout.dtype

    @property
    def fillvalue(self) -> Any:
        return self._slot.get().layout.fillvalue

    @property
    def compression(self) -> str | None:
        return self._slot.get().layout.compression

    @property
    def compression_opts(self) -> int | None:
        return self._slot.get().layout.compression_opts

    @property
    def chunks(self) -> Shape:
        return self._slot.get().layout.chunks

    chunk_size = chunks

    @property
    def chunk_grid(self) -> Shape:
        """The number of chunks along each axis."""
        return grid_shape(self.shape, self.chunks)

    @property
    def total_chunks(self) -> int:
        return math.prod(self.chunk_grid)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d dataset has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex | np.generic):  # False would pass for a mask.
            raise TypeError("a dataset is not compared by element; use ds[...] == value, or ds.map")
        return NotImplemented

    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Any:
        """What NumPy would give for this index, as the caller's own array. Independent."""
        new_read()
        return _indexing.read(self._slot.get(), index, self._context.threads)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        """Several rows in one read; torch's DataLoader asks for its batches this way."""
        return list(self[np.asarray(rows, np.intp)])

    def __iter__(self) -> Iterator[Any]:
        count = len(self)
        step = max(1, 4 * MIB * count // max(1, self.nbytes))
        return (row for start in range(0, count, step) for row in self[start : start + step])

    def read(self, index: Any = ..., out: Array | None = None) -> Any:
        """`ds[index]`, into `out` if that is given. Independent."""
        new_read()
        return _indexing.read(self._slot.get(), index, self._context.threads, out)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a dataset cannot become an array without a copy")
        return np.asarray(self[...], dtype)

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex  # The values may change at any time, so no two graphs may share results.

    def regions(self, blocks: ShapeLike | None = None) -> list[Region]:
        """This rank's share of the chunks, or of `blocks`, as tuples of slices. Independent."""
        tiling, group = Tiling(self.shape, self._blocks(blocks)), self._context.group_for_sharing("regions()")
        return [tiling[number] for number in share(len(tiling), group.rank, group.size)]

    def sum(self, axis: Axis = None, *, skipna: bool = False, dtype: None = None, out: None = None) -> Any:
        """The sum: exact for integers, in double precision for floats. Collective."""
        return self._statistic("sum", axis, skipna, dtype, out)

    def mean(self, axis: Axis = None, *, skipna: bool = False, dtype: None = None, out: None = None) -> Any:
        """The mean, in double precision. Collective."""
        return self._statistic("mean", axis, skipna, dtype, out)

    def var(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        ddof: float = 0,
        dtype: None = None,
        out: None = None,
    ) -> Any:
        """The variance, in double precision and in one pass. Collective."""
        return self._statistic("var", axis, skipna, dtype, out, ddof)

    def std(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        ddof: float = 0,
        dtype: None = None,
        out: None = None,
    ) -> Any:
        """The standard deviation, in double precision and in one pass. Collective."""
        return self._statistic("std", axis, skipna, dtype, out, ddof)

    def min(self, axis: Axis = None, *, skipna: bool = False, out: None = None) -> Any:
        """The minimum. Collective."""
        return self._statistic("min", axis, skipna, None, out)

    def max(self, axis: Axis = None, *, skipna: bool = False, out: None = None) -> Any:
        """The maximum. Collective."""
        return self._statistic("max", axis, skipna, None, out)

    def histogram(
        self, bins: ArrayLike = 10, range: tuple[float, float] | None = None, *, skipna: bool = False
    ) -> tuple[Array, Array]:
        """The counts and the edges, as `np.histogram` gives them. Collective."""
        with self._reducing("histogram", bins, range, skipna) as job:
            return reductions.histogram(job, self._slot.get(), bins, range, skipna)

    def percentile(self, q: ArrayLike, *, skipna: bool = False) -> Any:
        """Exact percentiles of all values, as `np.percentile` gives them. Collective."""
        with self._reducing("percentile", q, skipna) as job:
            return percentile.percentile(job, self._slot.get(), q, skipna)

    def reduce(
        self,
        func: Callable[[Array], Any],
        combine: Callable[[Any, Any], Any],
        *,
        blocks: ShapeLike | None = None,
    ) -> Any:
        """Fold `func(block)` with `combine(a, b)`, in block order. Collective."""
        with self._reducing("reduce", blocks) as job:
            func, combine = arguments.function(func, "func"), arguments.function(combine, "combine")
            return reductions.user_fold(job, self._slot.get(), func, combine, self._blocks(blocks))

    def _statistic(self, name: str, axis: Axis, skipna: bool, dtype: None, out: None, ddof: float = 0) -> Any:
        with self._reducing(name, axis, skipna, ddof) as job:
            if dtype is not None or out is not None:
                raise TypeError(f"a dataset's {name}() cannot honour dtype= or out=; convert its result")
            return reductions.statistic(job, self._slot.get(), name, axis, skipna, ddof)

    @contextlib.contextmanager
    def _reducing(self, verb: str, *given: object) -> Iterator[Job]:
        with self._context.collective(f"{verb}({self.name!r})", self, *given) as job:
            remedy = 'open the same on all, or one each with comm="self"'
            check_same(job, "data", {"": self._slot.get()}, remedy)
            yield job

    def _blocks(self, blocks: ShapeLike | None) -> Shape:
        return self.chunks if blocks is None else arguments.as_tile(blocks, self.shape, "blocks")

    def _identity(self) -> str:
        """What must be equal on ranks that pass this dataset to one collective call."""
        try:
            source = self._slot.get()
        except (KeyError, ValueError):  # The call itself will say that it is gone.
            return repr(self.name)
        layout, view = source.layout, source.signature() if isinstance(source, View) else ""
        return f"{self.name!r}{view} {layout.shape} {layout.dtype} in chunks of {layout.chunks}"
