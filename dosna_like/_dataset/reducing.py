"""The reductions: `sum` and its kin along axes, and those of a whole array."""

import contextlib
import functools
import inspect
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, Unpack, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from dosna_like._dataset import arguments
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.mapping import default_blocks
from dosna_like._dataset.readable import ReadableArray, source_of
from dosna_like._dataset.writing import Options, ResultOptions
from dosna_like._execute import reductions
from dosna_like._execute.identity import check_same
from dosna_like._execute.job import Job
from dosna_like._execute.resolving import resolved
from dosna_like._execute.scratch import Scratch
from dosna_like._graph.blockwise import Blocking
from dosna_like._graph.derived import whole_axes
from dosna_like._graph.elementwise import applied
from dosna_like._graph.halo import no_halo
from dosna_like._graph.reduced import Percentiles, Reduced, check_numeric
from dosna_like._graph.statistics import Quantiles, widened
from dosna_like._graph.views import converted, rearranged
from dosna_like._graph.windows import Windows
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base.grid import Array, Shape
from dosna_like.storage import Source

Axis: TypeAlias = int | tuple[int, ...] | None
_F = TypeVar("_F", bound=Callable[..., Any])

_MOVING: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_PROD = "Return the product, in the type that `sum` has, and with its arguments. Collective."
_QUANTILE = "As `percentile`, for `q` from 0 to 1. Collective."
_MEAN = """Return the mean, in double precision. The arguments are those of `sum`. Collective.

Example:
    flat = frames.mean(axis=0, name="flat", dtype="f4")"""
_STD = """Return the standard deviation, in double precision and in one pass. Collective.

The divisor is the count less `ddof`. The other arguments are those of `sum`."""
_ALL = "Return whether every value is true. The arguments are those of `sum`. Collective."
_ARGMAX = "Return the place of the first maximum: along an axis, or in C order. Collective."


class Reduction(NamedTuple):
    """The arguments of `sum` and its kin."""

    name: str
    axis: Axis = None
    skipna: bool = False
    keepdims: bool = False
    ddof: float = 0
    q: Any = None

    def of(self, source: Source) -> Source:
        name, shape = self.name, source.layout.shape
        axis: Any = self.axis
        axis = operator.index(axis) if name.startswith("arg") and axis is not None else axis
        axes = tuple(range(len(shape)) if axis is None else sorted(normalize_axis_tuple(axis, len(shape))))
        if windows := self._of_windows(source, axes):
            return rearranged(windows, [*range(axes[0]), *[None] * len(axes)]) if self.keepdims else windows
        if name in ("median", "percentile", "quantile"):
            result: Source = self._percentiles(source, axes)
        else:
            check_numeric(source, f"{name}()")
            if name in ("min", "max", "argmin", "argmax") and any(shape[axis] == 0 for axis in axes):
                raise ValueError(f"{name}() has no value along an empty axis; the shape is {shape}")
            result = Reduced(source, name, axes, self.skipna, self.ddof, scan_blocks(source, axes))
        ndim = len(result.layout.shape)
        kept = [place for place in range(ndim) if place - ndim + len(shape) not in axes]
        return result if self.keepdims else rearranged(result, kept)

    def _of_windows(self, source: Source, axes: Shape) -> Source | None:
        """A moving sum or extreme shares its work between neighbouring windows."""
        if (
            not isinstance(source, Windows)
            or self.name not in _MOVING
            or self.skipna
            or not source.layout.nbytes
        ):
            return None
        ndim, dtype = len(source.layout.shape), check_numeric(source, f"{self.name}()")
        if not axes or axes != tuple(range(ndim - len(source.axes), ndim)):
            return None
        if self.name in ("min", "max"):
            return source.reduced(_MOVING[self.name], dtype)
        total = source.reduced(np.add, widened(dtype) if self.name == "sum" else np.result_type(dtype, float))
        return total if self.name == "sum" else applied(np.divide, total, math.prod(source.sizes))

    def _percentiles(self, source: Source, axes: Shape) -> Source:
        q, median = self.q, self.name == "median"
        if q is None and not median:
            raise TypeError("q must be a number or an array of numbers, not None")
        if median and source.layout.dtype.kind == "b":
            source = converted(source, np.dtype(np.uint8))
        if (dtype := check_numeric(source, f"{self.name}()", "iuf")).itemsize > 8:
            raise TypeError(f"{self.name}() is not defined for the type {dtype}")
        top = 1 if self.name == "quantile" else 100
        fractions = np.asarray(np.true_divide(50 if median else q, top, dtype=np.float64))
        if not ((fractions >= 0) & (fractions <= 1)).all():
            raise ValueError(f"{self.name}s must lie between 0 and {top}, not {q}")
        # NumPy keeps a float type for a plain number, and gives float64 otherwise.
        keeps_type = dtype.kind == "f" and (median or type(q) in (int, float))
        wanted = Quantiles(fractions, dtype if keeps_type else np.dtype(np.float64), median)
        return Percentiles(source, axes, wanted, self.skipna)


def _like(model: _F, name: str, doc: str) -> _F:
    """The method for another reduction, which has the parameters of `model`."""
    signature = inspect.signature(model)

    @functools.wraps(model)
    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        array, output = given.pop("self"), given.pop("output", {})
        return array._reduced(Reduction(name, **given), output)

    method.__name__, method.__qualname__, method.__doc__ = name, f"Statistics.{name}", doc
    return cast("_F", method)


class Statistics:
    """An array computes these at once, and `x.lazy` gives an expression for each."""

    def sum(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the sum, which is exact for integers and in double precision for floats. Collective.

        Args:
            axis: One axis or several. The default is all.
            skipna: Leave NaN out.
            keepdims: Keep the reduced axes, with length 1.
            output: With `name=`, the result is stored as a dataset of any size, with the options that
                `Expression` describes. Without, every rank gets an array or a scalar.
        """
        return self._reduced(Reduction("sum", axis, skipna, keepdims), output)

    def var(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        ddof: float = 0,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the variance, in double precision and in one pass. Collective.

        The divisor is the count less `ddof`. The other arguments are those of `sum`.
        """
        return self._reduced(Reduction("var", axis, skipna, keepdims, ddof), output)

    def percentile(
        self,
        q: ArrayLike,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return exact percentiles, as `np.percentile` does. Collective.

        `q` is a number from 0 to 100, or an array of them, whose axes come first in the result. The other
        arguments are those of `sum`.

        Up to 128 MiB of values behind each cell of the result are sorted. More, and all values together, take
        a few passes and little memory.
        """
        return self._reduced(Reduction("percentile", axis, skipna, keepdims, q=q), output)

    def any(self, axis: Axis = None, *, keepdims: bool = False, **output: Unpack[ResultOptions]) -> Any:
        """Return whether any value is true. The arguments are those of `sum`. Collective."""
        return self._reduced(Reduction("any", axis, False, keepdims), output)

    def argmin(
        self,
        axis: int | None = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the place of the first minimum: along an axis, or in C order. Collective."""
        return self._reduced(Reduction("argmin", axis, skipna, keepdims), output)

    prod = _like(sum, "prod", _PROD)
    quantile = _like(percentile, "quantile", _QUANTILE)
    mean = _like(sum, "mean", _MEAN)
    std = _like(var, "std", _STD)
    min = _like(sum, "min", "Return the minimum. The arguments are those of `sum`. Collective.")
    max = _like(sum, "max", "Return the maximum. The arguments are those of `sum`. Collective.")
    median = _like(sum, "median", "Return the exact median. The arguments are those of `sum`. Collective.")
    all = _like(any, "all", _ALL)
    argmax = _like(argmin, "argmax", _ARGMAX)

    @abstractmethod
    def _reduced(self, reduction: Reduction, output: Options) -> Any: ...


class ReducibleArray(ReadableArray):
    """Reductions are collective, and give the same bits on any number of ranks."""

    def histogram(
        self, bins: ArrayLike = 10, range: tuple[float, float] | None = None, *, skipna: bool = False
    ) -> tuple[Array, Array]:
        """Return the counts and the edges, as `np.histogram` does. Collective.

        Args:
            bins: A number of bins, or their edges.
            range: The lowest and highest edge. Without it or edges, finding them takes one more pass.
            skipna: Leave NaN out of that range.

        Each bin takes 40 bytes of a rank's memory.
        """
        with self._reducing("histogram", bins, range, skipna) as job:
            return reductions.histogram(job, self._inputs(job)[0], bins, range, skipna)

    def unique(self, return_counts: bool = False) -> Any:
        """The distinct values, ascending, as `np.unique` gives them. They must fit in memory. Collective."""
        with self._reducing("unique", return_counts) as job:
            found = reductions.unique(job, self._inputs(job)[0])
            return found if return_counts else found[0]

    def reduce(
        self,
        func: Callable[..., Any],
        combine: Callable[[Any, Any], Any],
        *,
        blocks: ShapeLike | None = None,
        inputs: Sequence[Any] = (),
        with_region: bool = False,
    ) -> Any:
        """Fold the results of `func(block, *input_blocks)` in block order, and return the total. Collective.

        Args:
            func: It may run on several threads at once. Its results must pickle.
            combine: It gets the total so far and the next result, and returns the new total. That passes
                from rank to rank, so keep it small.
            blocks, inputs, with_region: As in `map`.

        Example:
            bright = ds.reduce(lambda block: int((block > 200).sum()), operator.add)
        """
        with self._reducing("reduce", blocks, described(inputs), with_region) as job:
            func, combine = arguments.function(func, "func"), arguments.function(combine, "combine")
            sources = self._inputs(job, inputs)
            halo = no_halo(self.shape)
            if blocks is None:
                blocks = default_blocks(job.call, sources[0].layout, whole_axes(sources[0]), halo)
            tile = arguments.as_tile(blocks, self.shape, "blocks")
            blocking = Blocking.of(sources, tile, halo, "none", None)
            return reductions.user_fold(job, sources, func, combine, blocking, with_region)

    def _sources(self, job: Job, inputs: Sequence[Any] = ()) -> list[Source]:
        """Collective. This array's source and those of the inputs, once the ranks agree on them."""
        source, others = self._slot.get(), [source_of(each) for each in listed(inputs)]
        remedy = 'use the same on all, share it with create_dataset(..., root=), or pass comm="self"'
        check_same(job, "data", {"": source}, remedy)
        if others:
            check_same(job, "inputs", {f"inputs[{n}]": each for n, each in enumerate(others)}, remedy)
        return [source, *others]

    def _source(self, job: Job) -> Source:
        return self._sources(job)[0]

    def _inputs(self, job: Job, others: Sequence[Any] = ()) -> list[Source]:
        """Collective. As `_sources`, for a call that reads them itself."""
        return resolved(job, self._sources(job, others))

    def _reducing(self, verb: str, *given: object) -> contextlib.AbstractContextManager[Job]:
        scratch = self._pool._scratch() if self._pool else Scratch()
        return self._context.collective(f"{verb}({self.name!r})", self, *given, scratch=scratch)


def listed(inputs: Any) -> Sequence[Any]:
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs must be a list or tuple, such as inputs=[dark], not {type(inputs).__name__}")
    return inputs


def described(inputs: Any) -> object:
    """Arrays are compared between ranks later, by value."""
    given = inputs if isinstance(inputs, tuple | list) else ()
    return [each if isinstance(each, ReadableArray) else "array" for each in given]
