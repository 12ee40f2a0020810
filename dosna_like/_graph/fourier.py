"""Fourier transforms, as steps along groups of axes between which the plan shuffles."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dosna_like._graph.derived import Derived
from dosna_like._graph.elementwise import Elementwise, applied, astype
from dosna_like._graph.lines import Kept, Lines, largest_slab, longest_line
from dosna_like._graph.locating import Located, geometry_of
from dosna_like._graph.reduced import AlongAxes
from dosna_like._graph.shaping import concatenated, counting, reshaped, resized, rolled
from dosna_like._graph.views import Cast, View, sliced, transposed
from dosna_like.base.geometry import Dimension, Geometry, dimensions, from_dimensions
from dosna_like.base.grid import Array
from dosna_like.storage import Source

Kind: TypeAlias = Literal["fft", "ifft", "rfft", "irfft"]


class _Step(NamedTuple):
    """One call of SciPy's `kind` + "n". A real axis is the last."""

    kind: Kind
    axes: Sequence[int]
    sizes: Sequence[int]
    norm: str

    def apply(self, block: Array) -> Array:
        import scipy.fft

        return np.asarray(getattr(scipy.fft, f"{self.kind}n")(block, self.sizes, self.axes, self.norm))

    def of(self, source: Source, dtype: np.dtype[Any]) -> Source:
        """`dtype` is the complex type to work in."""
        if len(self.axes) == 1 and self.sizes[0] * dtype.itemsize > longest_line():
            return _long(source, self, dtype)
        lengths = dict(zip(self.axes, self.sizes, strict=True))
        for axis, size in lengths.items():
            needed = size // 2 + 1 if self.kind == "irfft" and axis == self.axes[-1] else size
            source = sliced(source, axis, 0, needed) if source.layout.shape[axis] > needed else source
        if self.kind == "rfft":
            lengths[self.axes[-1]] = self.sizes[-1] // 2 + 1
        return Lines(
            [source], lengths, np.finfo(dtype).dtype if self.kind == "irfft" else dtype, self.apply, self
        )


def transformed(source: Source, kind: Kind, axes: Sequence[int], sizes: Sequence[int], norm: str) -> Source:
    """As NumPy's function of that kind for many axes. There is at least one."""
    own, result = source.layout.dtype, source
    dtype = np.result_type(own if own.kind in "fc" else np.float64, np.complex64)
    groups = _groups(source, kind, list(zip(axes, sizes, strict=True)), dtype.itemsize)
    for number, group in enumerate(groups):
        is_real = number == {"rfft": 0, "irfft": len(groups) - 1}.get(kind)
        step: Any = kind if is_real else kind.replace("r", "")
        result = _Step(step, [axis for axis, _ in group], [size for _, size in group], norm).of(result, dtype)
    periods = {axis: size * (axes.count(axis) == 1) for axis, size in zip(axes, sizes, strict=True)}
    return _Spectrum(result, source, periods | ({axes[-1]: 0} if "r" in kind else {}))


def _groups(source: Source, kind: Kind, pairs: list[tuple[int, int]], itemsize: int) -> list[list[Any]]:
    """The pairs of an axis and its size that each step takes, in the order of the steps.

    A group is as large as leaves many blocks, and the last axes are grouped first: planes, and then lines.
    """
    layout = source.layout
    if len(dict(pairs)) < len(pairs):  # With an axis that repeats, NumPy's order matters.
        return [[pair] for pair in (pairs if kind == "irfft" else pairs[::-1])]
    total = math.prod(dict(pairs).get(axis, n) for axis, n in enumerate(layout.shape)) * itemsize
    most, groups = largest_slab(total), list[list[Any]]()
    for axis, size in sorted(pairs, reverse=True):
        if not groups or size * math.prod(n for _, n in groups[-1]) * itemsize > most:
            groups.append([])
        groups[-1].append((axis, size))
    groups.sort(key=lambda group: any(layout.chunks[axis] < layout.shape[axis] for axis, _ in group))
    if "r" in kind:
        groups.sort(key=lambda group: (pairs[-1] in group) == (kind == "irfft"))
    return [sorted(group, key=pairs.index) for group in groups]


def _long(source: Source, step: _Step, dtype: np.dtype[Any]) -> Source:
    """Along one axis whose lines do not fit in a block."""
    (axis,), (n,) = step.axes, step.sizes
    sign, half = (1 if step.kind in ("ifft", "irfft") else -1), n // 2 + 1
    source = astype(resized(source, axis, half if step.kind == "irfft" else n), dtype)
    if step.kind == "irfft":
        mirrored = applied(np.conj, sliced(source, axis, n - half, 0, -1))
        source = concatenated([source, mirrored], axis)
    result = _summed(source, axis, sign)
    if step.norm == "ortho" or (step.norm == "backward") == (sign > 0):
        result = applied(np.divide, result, math.sqrt(n) if step.norm == "ortho" else float(n))
    if step.kind == "irfft":
        return applied(np.real, result)
    return sliced(result, axis, 0, half) if step.kind == "rfft" else result


def _summed(source: Source, axis: int, sign: int) -> Source:
    """The transform with no factor. A long line is folded into a matrix: Bailey's four steps."""
    shape, dtype = source.layout.shape, source.layout.dtype
    if (n := shape[axis]) * dtype.itemsize <= longest_line() or n <= 16:
        step = _Step("ifft", [axis], [n], "forward") if sign > 0 else _Step("fft", [axis], [n], "backward")
        return Lines([source], {axis: n}, dtype, step.apply, step)
    rows = next(count for count in range(math.isqrt(n), 0, -1) if not n % count)
    if rows == 1:
        return _of_prime_length(source, axis, sign)
    folded = (*shape[:axis], rows, n // rows, *shape[axis + 1 :])
    columns = _summed(Kept(reshaped(source, folded)), axis, sign)
    factors = _roots(counting(folded, axis), counting(folded, axis + 1), sign * n, dtype)
    matrix = _summed(applied(np.multiply, columns, factors), axis + 1, sign)
    order = [*range(axis), axis + 1, axis, *range(axis + 2, len(folded))]
    return reshaped(Kept(transposed(matrix, order)), shape)


def _of_prime_length(source: Source, axis: int, sign: int) -> Source:
    """As a convolution with a chirp, of a length that has small factors: Bluestein's algorithm."""
    import scipy.fft

    shape, dtype = source.layout.shape, source.layout.dtype
    n, places = shape[axis], counting(shape, axis)
    size, chirp = scipy.fft.next_fast_len(2 * n - 1), _roots(places, places, 2 * sign * n, dtype)
    back = applied(np.conj, chirp)
    kernel = concatenated([resized(back, axis, size - n + 1), sliced(back, axis, n - 1, 0, -1)], axis)
    spectra = (
        _summed(x, axis, -1) for x in (resized(applied(np.multiply, source, chirp), axis, size), kernel)
    )
    convolved = sliced(_summed(applied(np.multiply, *spectra), axis, 1), axis, 0, n)
    return applied(np.multiply, convolved, applied(np.divide, chirp, float(size)))


def _roots(a: Source, b: Source, period: int, dtype: np.dtype[Any]) -> Source:
    return applied(functools.partial(_root_of_unity, period=period, dtype=dtype), a, b)


def _root_of_unity(a: Array, b: Array, period: int, dtype: np.dtype[Any]) -> Array:
    """exp(2πi a b / period). The product is taken in two parts, so that it cannot overflow."""
    steps = ((a * (b >> 20) % abs(period) << 20) + a * (b & 0xFFFFF)) % abs(period)
    wide = np.result_type(np.finfo(dtype).dtype, np.float64).type
    return np.asarray(np.exp(steps * (2j * np.arccos(wide(-1)) / period)), dtype)


class _Spectrum(Cast, Located):
    """A finished transform. `periods` has the size for each of its axes, or 0 for a real or repeated one."""

    def __init__(self, result: Source, original: Source, periods: dict[int, int]) -> None:
        super().__init__(result, result.layout)
        self._original, self.periods = original, periods  # Only its geometry is used.

    def before(self) -> list[Dimension]:
        return dimensions(geometry_of(self._original), len(self.layout.shape))

    def geometry(self) -> Geometry | None:
        axes = enumerate(self.before())
        return from_dimensions([each.transformed() if axis in self.periods else each for axis, each in axes])


class _Shifted(Cast, Located):
    """Of its `axes`, those with the zero frequency in the middle can have a scale."""

    def __init__(self, result: Source, original: Source, axes: Sequence[int], centred: Sequence[int]) -> None:
        super().__init__(result, result.layout)
        self._original, self._axes, self._centred = original, axes, centred

    def geometry(self) -> Geometry | None:
        found = dimensions(geometry_of(self.inputs[0]), len(self.layout.shape))
        for axis in self._axes:
            before, n = _before_transform(self._original, axis), self.layout.shape[axis]
            found[axis] = found[axis].transformed()
            if before and before.scale and axis in self._centred:
                scale, unit = 1 / (n * before.scale), before.unit and before.unit.partition(" since ")[0]
                unit = unit and (f"1/{unit}" if unit.isalpha() else f"1/({unit})")
                found[axis] = Dimension(before.name, scale, -(n // 2) * scale, unit)
        return from_dimensions(found)


def _before_transform(source: Source, axis: int) -> Dimension | None:
    """What an axis was, if it holds all the frequencies of a transform in their first order."""
    shape = source.layout.shape
    match source:
        case _Spectrum() if axis in source.periods:
            return source.before()[axis] if source.periods[axis] == shape[axis] else None
        case _Spectrum() | _Shifted():
            moved = isinstance(source, _Shifted) and axis in source._axes
            return None if moved else _before_transform(source._original, axis)
        case View() if (own := source.axes[axis]) is not None:
            pick, whole = source.picks[own], range(source.inputs[0].layout.shape[own])
            return (
                _before_transform(source.inputs[0], own)
                if isinstance(pick, range) and pick == whole
                else None
            )
        case Elementwise() | Cast() | AlongAxes():
            assert isinstance(source, Derived)
            places = ((each, axis - len(shape) + len(each.layout.shape)) for each in source.inputs)
            found = (
                _before_transform(x, own)
                for x, own in places
                if own >= 0 and x.layout.shape[own] == shape[axis]
            )
            return next(filter(None, found), None)
    return None


def shifted(source: Source, axes: Sequence[int], inverse: bool) -> Source:
    """As `fftshift`, or its inverse."""
    shape, result = source.layout.shape, source
    for axis in axes:
        result = rolled(result, axis, -(shape[axis] // 2) if inverse else shape[axis] // 2)
    centred = [axis for axis in axes if axes.count(axis) == 1 and not (inverse and shape[axis] % 2)]
    return _Shifted(result, source, axes, centred)
