"""The reductions along axes: `sum` and its kin."""

import operator
from abc import abstractmethod
from typing import Any, NamedTuple, TypeAlias, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from dosna_like._dataset.writing import Options, ResultOptions
from dosna_like._graph.reduced import Percentiles, Reduced, check_numeric
from dosna_like._graph.statistics import Quantiles
from dosna_like._graph.views import converted, rearranged
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base.grid import Shape
from dosna_like.storage import Source

Axis: TypeAlias = int | tuple[int, ...] | None


class Reduction(NamedTuple):
    """The arguments of `sum` and its kin."""

    name: str
    axis: Axis
    skipna: bool
    keepdims: bool
    ddof: float = 0
    q: Any = None

    def of(self, source: Source) -> Source:
        name, shape = self.name, source.layout.shape
        axis: Any = self.axis
        axis = operator.index(axis) if name.startswith("arg") and axis is not None else axis
        axes = tuple(range(len(shape)) if axis is None else sorted(normalize_axis_tuple(axis, len(shape))))
        if name in ("median", "percentile"):
            result: Source = self._percentiles(source, axes)
        else:
            check_numeric(source, f"{name}()")
            if name in ("min", "max", "argmin", "argmax") and any(shape[axis] == 0 for axis in axes):
                raise ValueError(f"{name}() has no value along an empty axis; the shape is {shape}")
            result = Reduced(source, name, axes, self.skipna, self.ddof, scan_blocks(source, axes))
        ndim = len(result.layout.shape)
        kept = [place for place in range(ndim) if place - ndim + len(shape) not in axes]
        return result if self.keepdims else rearranged(result, kept)

    def _percentiles(self, source: Source, axes: Shape) -> Source:
        q, median = self.q, self.name == "median"
        if q is None and not median:
            raise TypeError("q must be a number or an array of numbers, not None")
        if median and source.layout.dtype.kind == "b":
            source = converted(source, np.dtype(np.uint8))
        if (dtype := check_numeric(source, f"{self.name}()", "iuf")).itemsize > 8:
            raise TypeError(f"{self.name}() is not defined for the type {dtype}")
        fractions = np.asarray(np.true_divide(50 if median else q, 100, dtype=np.float64))
        if not ((fractions >= 0) & (fractions <= 1)).all():
            raise ValueError(f"percentiles must lie between 0 and 100, not {q}")
        # NumPy keeps a float type for a plain number, and gives float64 otherwise.
        keeps_type = dtype.kind == "f" and (median or type(q) in (int, float))
        wanted = Quantiles(fractions, dtype if keeps_type else np.dtype(np.float64), median)
        return Percentiles(source, axes, wanted, self.skipna)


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

    @abstractmethod
    def _reduced(self, reduction: Reduction, output: Options) -> Any: ...
