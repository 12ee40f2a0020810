"""The collective calls that give every rank values of an array."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import ArrayLike

from dosna_like._dataset import arguments
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.mapping import default_blocks
from dosna_like._dataset.readable import ReadableArray, source_of
from dosna_like._dataset.statistics import Reduction, Statistics
from dosna_like._dataset.writing import Options, check_unnamed
from dosna_like._execute import reductions
from dosna_like._execute.identity import check_same
from dosna_like._execute.job import Job
from dosna_like._execute.resolving import resolved, values_of
from dosna_like._execute.scratch import Scratch
from dosna_like._graph.blockwise import Blocking
from dosna_like._graph.derived import whole_axes
from dosna_like._graph.halo import no_halo
from dosna_like.base.grid import Array
from dosna_like.storage import Source


class ReducibleArray(ReadableArray, Statistics):
    """Reductions are collective, and give the same bits on any number of ranks."""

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
        if name is not None:
            return self._stored(verb, name, options, reduction, lambda job: reduction.of(self._source(job)))
        with self._reducing(verb, *reduction) as job:
            if options.keys() & {"dtype", "out"}:
                raise TypeError(f"a dataset's {verb}() cannot honour dtype= or out=; convert its result")
            check_unnamed(verb, options, ())
            return values_of(job, [reduction.of(self._source(job))])[0]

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

    @contextlib.contextmanager
    def _reducing(self, verb: str, *given: object) -> Iterator[Job]:
        scratch = self._pool._scratch() if self._pool else Scratch()
        with self._context.collective(f"{verb}({self.name!r})", self, *given, scratch=scratch) as job:
            yield job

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


def listed(inputs: Any) -> Sequence[Any]:
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs must be a list or tuple, such as inputs=[dark], not {type(inputs).__name__}")
    return inputs


def described(inputs: Any) -> object:
    """Arrays are compared between ranks later, by value."""
    given = inputs if isinstance(inputs, tuple | list) else ()
    return [each if isinstance(each, ReadableArray) else "array" for each in given]
