"""The reductions of a dataset."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, Unpack

from numpy.typing import ArrayLike, DTypeLike

from dosna_like._engine import percentile, reductions
from dosna_like._engine.job import Job
from dosna_like._engine.scratch import Scratch
from dosna_like._geometry import Dimension, dimensions, from_dimensions
from dosna_like._grid import Array, Shape
from dosna_like._handles import arguments
from dosna_like._handles.arguments import ShapeLike
from dosna_like._handles.array import ReadableArray
from dosna_like._handles.mapping import default_blocks
from dosna_like._handles.writing import Options, OutputOptions, ResultOptions, check_unnamed
from dosna_like._indexing import read
from dosna_like._sources.blocks import no_halo
from dosna_like._sources.blockwise import Blocking
from dosna_like._sources.derived import whole_axes
from dosna_like._sources.locating import geometry_of
from dosna_like._sources.views import Relocated, rearranged
from dosna_like.storage import Source

Axis: TypeAlias = int | tuple[int, ...] | None


class ReducibleArray(ReadableArray):
    """Reductions are collective, and give the same bits on any number of ranks.

    Those along `axis` return NumPy's objects on every rank. With `name=` and the other output options they
    return a stored dataset instead, which may be of any size. `skipna` leaves out NaN, and `keepdims` keeps
    the reduced axes with length 1. They take `out=None` only so that `np.mean(ds)` works.
    """

    def sum(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the sum, which is exact for integers and in double precision for floats. Collective.

        Args:
            axis: One axis or several. The default is all.
            skipna: Leave NaN out.
            keepdims: Keep the reduced axes, with length 1.
            name: Store the result as a dataset, of any size, and return that. Without a name, every rank gets
                an array or a scalar, with the same bits for any number of ranks.
            dtype: The type of the result.
            out: It must be None, which is what NumPy's functions pass.
            output: With a name, the options that `Dataset` describes.
        """
        return self._statistic("sum", axis, skipna, keepdims, name, dict(output, dtype=dtype, out=out))

    def mean(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the mean, in double precision. The arguments are those of `sum`. Collective.

        Example:
            flat = frames.mean(axis=0, name="flat", dtype="f4")
        """
        return self._statistic("mean", axis, skipna, keepdims, name, dict(output, dtype=dtype, out=out))

    def var(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        ddof: float = 0,
        keepdims: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the variance, in double precision and in one pass. Collective.

        The divisor is the count less `ddof`. The other arguments are those of `sum`.
        """
        return self._statistic("var", axis, skipna, keepdims, name, dict(output, dtype=dtype, out=out), ddof)

    def std(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        ddof: float = 0,
        keepdims: bool = False,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the standard deviation, in double precision and in one pass. Collective.

        The divisor is the count less `ddof`. The other arguments are those of `sum`.
        """
        return self._statistic("std", axis, skipna, keepdims, name, dict(output, dtype=dtype, out=out), ddof)

    def min(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        out: None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """Return the minimum. The arguments are those of `sum`. Collective."""
        return self._statistic("min", axis, skipna, keepdims, name, dict(output, out=out))

    def max(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        out: None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """Return the maximum. The arguments are those of `sum`. Collective."""
        return self._statistic("max", axis, skipna, keepdims, name, dict(output, out=out))

    def percentile(
        self,
        q: ArrayLike,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """Return exact percentiles, as `np.percentile` does. Collective.

        `q` is a number from 0 to 100, or an array of them, whose axes come first in the result. The other
        arguments are those of `sum`.
        """

        def compute(job: Job, source: Source, axes: Shape) -> Source:
            if q is None:
                raise TypeError("q must be a number or an array of numbers, not None")
            return percentile.percentile(job, source, q, axes, skipna, name is not None)

        return self._along("percentile", axis, keepdims, name, output, (q, skipna), compute)

    def median(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """Return the exact median. The arguments are those of `sum`. Collective."""

        def compute(job: Job, source: Source, axes: Shape) -> Source:
            return percentile.percentile(job, source, None, axes, skipna, name is not None)

        return self._along("median", axis, keepdims, name, output, (skipna,), compute)

    def histogram(
        self, bins: ArrayLike = 10, range: tuple[float, float] | None = None, *, skipna: bool = False
    ) -> tuple[Array, Array]:
        """Return the counts and the edges, as `np.histogram` does. Collective.

        Args:
            bins: A number of bins, or their edges.
            range: The lowest and highest edge. Without it or edges, finding them takes one more pass.
            skipna: Leave NaN out of that range.
        """
        with self._reducing("histogram", bins, range, skipna) as job:
            return reductions.histogram(job, self._sources(job)[0], bins, range, skipna)

    def unique(self, return_counts: bool = False) -> Any:
        """The distinct values, ascending, as `np.unique` gives them. They must fit in memory. Collective."""
        with self._reducing("unique", return_counts) as job:
            found = reductions.unique(job, self._sources(job)[0])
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
            func: It may run on several threads at once. Its results go to rank 0, so keep them small.
            combine: It gets the total so far and the next result, and returns the new total.
            blocks, inputs, with_region: As in `map`.

        Example:
            bright = ds.reduce(lambda block: int((block > 200).sum()), operator.add)
        """
        with self._reducing("reduce", blocks, described(inputs), with_region) as job:
            func, combine = arguments.function(func, "func"), arguments.function(combine, "combine")
            sources = self._sources(job, inputs)
            halo, like = no_halo(self.shape), sources[0].layout
            tile = (
                default_blocks(job.call, like, whole_axes(sources[0]), halo)
                if blocks is None
                else self._blocks(blocks)
            )
            blocking = Blocking.of(sources, tile, halo, "none", None)
            return reductions.user_fold(job, sources, func, combine, blocking, with_region)

    def _statistic(
        self,
        verb: str,
        axis: Axis,
        skipna: bool,
        keepdims: bool,
        name: str | None,
        output: Options,
        ddof: float = 0,
    ) -> Any:
        def compute(job: Job, source: Source, axes: Shape) -> Source:
            if output.get("out") is not None or (name is None and output.get("dtype") is not None):
                raise TypeError(f"a dataset's {verb}() cannot honour dtype= or out=; convert its result")
            return reductions.statistic(job, source, verb, axes, skipna, ddof, name is not None)

        options = {
            key: value
            for key, value in output.items()
            if key != "out" and (key != "dtype" or (name and value is not None))
        }
        return self._along(verb, axis, keepdims, name, options, (skipna, ddof), compute)

    def _along(
        self,
        verb: str,
        axis: Axis,
        keepdims: bool,
        name: str | None,
        output: Options,
        given: Sequence[object],
        compute: Callable[[Job, Source, Shape], Source],
    ) -> Any:
        """`compute` gives the result with length 1 in the reduced axes, which are among its last."""

        def make(job: Job) -> Source:
            source = self._sources(job)[0]
            axes = reductions.as_axes(axis, source)
            result = compute(job, source, axes)
            ndim = len(result.layout.shape)
            if name is not None:
                own = dimensions(job.group.first(lambda: geometry_of(source)), self.ndim)
                own = [Dimension(each.name) if place in axes else each for place, each in enumerate(own)]
                result = Relocated(result, from_dimensions([Dimension()] * (ndim - self.ndim) + own))
            kept = [place for place in range(ndim) if place - ndim + self.ndim not in axes]
            return result if keepdims else rearranged(result, kept)

        if name is not None:
            return self._stored(verb, name, output, (axis, keepdims, *given), make)
        with self._reducing(verb, axis, keepdims, *given) as job:
            check_unnamed(verb, output, ())
            return read(make(job), (), 1)

    @contextlib.contextmanager
    def _reducing(self, verb: str, *given: object) -> Iterator[Job]:
        scratch = self._pool._scratch() if self._pool else Scratch()
        with self._context.collective(f"{verb}({self.name!r})", self, *given, scratch=scratch) as job:
            yield job

    @abstractmethod
    def _sources(self, job: Job, inputs: Sequence[Any] = ()) -> list[Source]:
        """Collective. This array's source and those of the inputs, once the ranks agree on them."""

    @abstractmethod
    def _stored(
        self, verb: str, name: str, output: Options, given: Sequence[object], make: Callable[[Job], Source]
    ) -> Any:
        """Collective. A new dataset from this one."""


def described(inputs: Any) -> object:
    """Arrays are compared between ranks later, by value."""
    listed = inputs if isinstance(inputs, tuple | list) else ()
    return [each if isinstance(each, ReadableArray) else "array" for each in listed]
