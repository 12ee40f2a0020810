"""The reductions of a dataset."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

from numpy.typing import ArrayLike

from dosna_like._base.grid import Array
from dosna_like._dataset import arguments
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.array import ReadableArray
from dosna_like._dataset.mapping import default_blocks
from dosna_like._dataset.writing import Options, ResultOptions, check_unnamed
from dosna_like._execute import reductions
from dosna_like._execute.job import Job
from dosna_like._execute.resolving import resolved, values_of
from dosna_like._execute.scratch import Scratch
from dosna_like._graph.blocks import no_halo
from dosna_like._graph.blockwise import Blocking
from dosna_like._graph.derived import whole_axes
from dosna_like._graph.reduced import Axis, Reduction
from dosna_like.storage import Source


class ReducibleArray(ReadableArray):
    """Reductions are collective, and give the same bits on any number of ranks.

    Those along `axis` return NumPy's objects on every rank. With `name=` and the other output options they
    return a stored dataset instead, which may be of any size. Their lazy forms are those of `x.lazy`.
    """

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

    def mean(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the mean, in double precision. The arguments are those of `sum`. Collective.

        Example:
            flat = frames.mean(axis=0, name="flat", dtype="f4")
        """
        return self._reduced(Reduction("mean", axis, skipna, keepdims), output)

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

    def std(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        ddof: float = 0,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the standard deviation, in double precision and in one pass. Collective.

        The divisor is the count less `ddof`. The other arguments are those of `sum`.
        """
        return self._reduced(Reduction("std", axis, skipna, keepdims, ddof), output)

    def min(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the minimum. The arguments are those of `sum`. Collective."""
        return self._reduced(Reduction("min", axis, skipna, keepdims), output)

    def max(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the maximum. The arguments are those of `sum`. Collective."""
        return self._reduced(Reduction("max", axis, skipna, keepdims), output)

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
        """
        return self._reduced(Reduction("percentile", axis, skipna, keepdims, q=q), output)

    def median(
        self,
        axis: Axis = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the exact median. The arguments are those of `sum`. Collective."""
        return self._reduced(Reduction("median", axis, skipna, keepdims), output)

    def any(self, axis: Axis = None, *, keepdims: bool = False, **output: Unpack[ResultOptions]) -> Any:
        """Return whether any value is true. The arguments are those of `sum`. Collective."""
        return self._reduced(Reduction("any", axis, False, keepdims), output)

    def all(self, axis: Axis = None, *, keepdims: bool = False, **output: Unpack[ResultOptions]) -> Any:
        """Return whether every value is true. The arguments are those of `sum`. Collective."""
        return self._reduced(Reduction("all", axis, False, keepdims), output)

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

    def argmax(
        self,
        axis: int | None = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        **output: Unpack[ResultOptions],
    ) -> Any:
        """Return the place of the first maximum: along an axis, or in C order. Collective."""
        return self._reduced(Reduction("argmax", axis, skipna, keepdims), output)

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
            func: It may run on several threads at once. Its results go to rank 0, so keep them small.
            combine: It gets the total so far and the next result, and returns the new total.
            blocks, inputs, with_region: As in `map`.

        Example:
            bright = ds.reduce(lambda block: int((block > 200).sum()), operator.add)
        """
        with self._reducing("reduce", blocks, described(inputs), with_region) as job:
            func, combine = arguments.function(func, "func"), arguments.function(combine, "combine")
            sources = self._inputs(job, inputs)
            halo, like = no_halo(self.shape), sources[0].layout
            tile = (
                default_blocks(job.call, like, whole_axes(sources[0]), halo)
                if blocks is None
                else self._blocks(blocks)
            )
            blocking = Blocking.of(sources, tile, halo, "none", None)
            return reductions.user_fold(job, sources, func, combine, blocking, with_region)

    def _reduced(self, reduction: Reduction, output: Options) -> Any:
        # Libraries pass NumPy's defaults on, as in sum(dtype=None, out=None).
        options = {key: x for key, x in output.items() if x is not None or key not in ("dtype", "out")}
        verb, name = reduction.name, options.pop("name", None)

        def make(job: Job) -> Source:
            return reduction.of(self._sources(job)[0])

        if name is not None:
            return self._stored(verb, name, options, reduction, make)
        with self._reducing(verb, *reduction) as job:
            if options.keys() & {"dtype", "out"}:
                raise TypeError(f"a dataset's {verb}() cannot honour dtype= or out=; convert its result")
            check_unnamed(verb, options, ())
            return values_of(job, [make(job)])[0]

    def _inputs(self, job: Job, others: Sequence[Any] = ()) -> list[Source]:
        """Collective. As `_sources`, for a call that reads them itself."""
        return resolved(job, self._sources(job, others))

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
        self,
        verb: str,
        name: str | None,
        output: Options,
        given: Sequence[object],
        make: Callable[[Job], Source],
    ) -> Any:
        """Collective. A new dataset from this one."""


def described(inputs: Any) -> object:
    """Arrays are compared between ranks later, by value."""
    listed = inputs if isinstance(inputs, tuple | list) else ()
    return [each if isinstance(each, ReadableArray) else "array" for each in listed]
