"""The functions of `np.fft` that take an array."""

import functools
import operator
from typing import Any, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dosna_like._dataset.arguments import axes_or_all
from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.dispatch import FUNCTIONS, implements, refuse_out
from dosna_like._graph.elementwise import astype
from dosna_like._graph.fourier import Kind, shifted, transformed
from dosna_like.storage import Source

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _many(
    kind: Kind, a: Expression, s: Any = None, axes: Any = None, norm: Any = None, out: None = None
) -> Expression:
    refuse_out(out)
    listed = range(-(a.ndim if s is None else len(s)), 0) if axes is None else list(axes)
    if s is not None and len(s) != len(listed):
        raise ValueError(f"s={s!r} must have a length for each of the axes {tuple(listed)}")
    own = normalize_axis_tuple(listed, a.ndim, allow_duplicate=True)
    given = [None] * len(own) if s is None else [size if size is None else operator.index(size) for size in s]
    if not own and "r" not in kind:
        return a

    def transform(source: Source) -> Source:
        shape, sample = source.layout.shape, np.zeros((2,) * len(own), source.layout.dtype)
        dtype = getattr(np.fft, f"{kind}n")(sample, norm=norm).dtype  # It refuses what NumPy does.
        sizes = [shape[axis] if n in (None, -1) else n for axis, n in zip(own, given, strict=True)]
        if kind == "irfft" and given[-1] is None:
            sizes[-1] = 2 * (sizes[-1] - 1)
        if min(sizes) < 1:
            raise ValueError(f"a Fourier transform needs at least one point along each axis, not {sizes}")
        return astype(transformed(source, kind, own, sizes, norm or "backward"), dtype)

    return derived(
        kind + "({})", transform, [a], named=dict(s=given if any(given) else None, axes=own, norm=norm)
    )


def _two(
    kind: Kind, a: Expression, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: None = None
) -> Expression:
    return _many(kind, a, s, axes, norm, out)


def _one(
    kind: Kind, a: Expression, n: int | None = None, axis: int = -1, norm: Any = None, out: None = None
) -> Expression:
    if n is not None and n < 1:
        raise ValueError(f"a Fourier transform needs at least one point, not {n}")
    return _many(kind, a, [n], [axis], norm, out)


_BY_ENDING: dict[str, Any] = {"": _one, "2": _two, "n": _many}
for _kind in get_args(Kind):
    for _ending, _ours in _BY_ENDING.items():
        FUNCTIONS[getattr(np.fft, _kind + _ending)] = functools.partial(_ours, _kind)


@implements(np.fft.hfft)
def _hfft(a: Any, n: int | None = None, axis: int = -1, norm: Any = None, out: None = None) -> Expression:
    return _one("irfft", a.conj() if a.dtype.kind == "c" else a, n, axis, _OPPOSITE.get(norm, norm), out)


@implements(np.fft.ihfft)
def _ihfft(a: Any, n: int | None = None, axis: int = -1, norm: Any = None, out: None = None) -> Expression:
    return _one("rfft", a, n, axis, _OPPOSITE.get(norm, norm), out).conj()


def _shift(inverse: bool, x: Expression, axes: Any = None) -> Expression:
    own = axes_or_all(axes, x.ndim, repeats=True)
    step = functools.partial(shifted, axes=own, inverse=inverse)
    return derived("i" * inverse + "fftshift({})", step, [x], named=dict(axes=own))


FUNCTIONS[np.fft.fftshift] = functools.partial(_shift, False)
FUNCTIONS[np.fft.ifftshift] = functools.partial(_shift, True)
