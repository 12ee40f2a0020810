"""Norms, and the decompositions of a matrix that is long on one side."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np
from threadpoolctl import threadpool_limits

from dosna_like._dataset import arguments
from dosna_like._dataset.array import Expression, compute, derived
from dosna_like._dataset.dispatch import implements
from dosna_like._dataset.slots import Slot
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.lines import longest_line
from dosna_like.base import host
from dosna_like.base.grid import Array, rounded_up

_Times: TypeAlias = Callable[[Any], Expression]
"""Gives Q times a square matrix."""
_SQUARES = 32  # The memory for a block, in squares of the shorter side.


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Expression:
    """It is summed in double precision."""
    if isinstance(ord, str):
        raise ValueError(f"a vector has no norm of order {ord!r}")
    dtype = np.linalg.norm(np.zeros(1, x.dtype)).dtype
    sizes = abs(x.astype(np.result_type(x.dtype, np.float64)))
    if ord == math.inf and not x.size:
        result = sizes.lazy.sum(axis, keepdims=keepdims)
    elif ord in (math.inf, -math.inf):
        result = (sizes.lazy.max if ord > 0 else sizes.lazy.min)(axis, keepdims=keepdims)
    else:
        result = (sizes**ord if ord else sizes != 0).lazy.sum(axis, keepdims=keepdims) ** (1 / (ord or 1))
    return result.astype(dtype)  # type: ignore[no-any-return]


@implements(np.linalg.norm)
def _norm(x: Expression, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = arguments.axes_or_all(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError(f"a norm takes one axis or two, not {len(axes)}")
    if ord is None or len(axes) == 1 or ord in ("fro", "f"):
        order = ord if len(axes) == 1 and ord is not None else 2
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=order)
    if ord in (2, -2, "nuc"):
        raise TypeError(f"the norm of order {ord!r} needs the singular values; take np.linalg.svdvals")
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f"a matrix has no norm of order {ord!r}")
    sums = _vector_norm(x, axis=axes[abs(ord) > 1], keepdims=True, ord=1)
    return _vector_norm(sums, axis=axes, keepdims=keepdims, ord=math.copysign(math.inf, ord))


implements(np.linalg.matrix_norm)(
    lambda x, /, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims)
)


@implements(np.linalg.qr)
def _qr(a: Expression, mode: str = "reduced") -> Any:
    if arguments.one_of(mode, ["reduced", "r", "complete", "raw"], "mode") not in ("reduced", "r"):
        raise TypeError(f"np.linalg.qr of an expression has the modes 'reduced' and 'r', not {mode!r}")
    dtype = _checked(a, "qr")
    pair: Any = type(np.linalg.qr(np.ones((1, 1))))
    if len(a) < a.shape[1]:
        q = _on_rank_0(a, np.linalg.qr, compute(a.lazy[:, : len(a)].astype(dtype))[0]).Q
        r: Any = cast(Expression, np.triu(q.conj().T @ a.astype(dtype))).persist().expr
        return r if mode == "r" else pair(q, r)
    times, r = _tall_qr(a.astype(dtype), with_q=mode != "r")
    return r if mode == "r" else pair(times(np.eye(len(r), dtype=dtype)), r)


@implements(np.linalg.svd)
def _svd(a: Expression, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if hermitian:
        raise TypeError("np.linalg.svd of an expression cannot honour hermitian=")
    if compute_uv and full_matrices and a.ndim == 2 and len(a) != a.shape[1]:
        raise TypeError(
            "np.linalg.svd of an expression needs full_matrices=False, since one factor would be huge"
        )
    dtype, is_wide = _checked(a, "svd"), len(a) < a.shape[1]
    tall = (a.T if is_wide else a).astype(dtype)
    svd = functools.partial(np.linalg.svd, full_matrices=False, compute_uv=compute_uv)
    if len(tall) <= _block_rows(tall):
        times, r = functools.partial(_beside, a), compute(tall)[0]
    else:
        times, r = _tall_qr(tall, with_q=compute_uv)  # type: ignore[assignment]
    found = _on_rank_0(a, svd, r.T if is_wide else r)
    if not compute_uv:
        return found
    return found._replace(Vh=times(found.Vh.T).T) if is_wide else found._replace(U=times(found.U))


implements(np.linalg.svdvals)(lambda x, /: _svd(x, compute_uv=False))


def _checked(a: Expression, verb: str) -> np.dtype[Any]:
    """Collective. The type to work in."""
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"np.linalg.{verb} takes a matrix, but the shape is {a.shape}")
    if a.ndim > 2:
        raise TypeError(
            f"np.linalg.{verb} of an expression takes one matrix; for a stack, use map(..., axes=)"
        )
    dtype, side = np.linalg.qr(np.ones((1, 1), a.dtype)).R.dtype, min(a.shape)
    with a._reducing(verb):
        call, purpose = f"np.linalg.{verb} of shape {a.shape}", "several squares of its shorter side"
        host.check_memory(call, _SQUARES * side**2 * dtype.itemsize, purpose, "allow a larger memory=")
    return dtype


def _on_rank_0(a: Expression, func: Callable[[Array], Any], matrix: Array) -> Any:
    """Collective. Another processor could round otherwise, and so choose other signs."""
    with a._reducing("a decomposition") as job, threadpool_limits(1, "blas"):
        return job.group.first(lambda: func(matrix))


def _beside(a: Expression, factor: Array) -> Expression:
    """A small factor, with the matrix's ranks and pool."""
    return Expression(Slot("factor", ArraySource(factor)), a._context, a._pool)


def _tall_qr(a: Expression, with_q: bool) -> tuple[_Times, Array]:
    """Collective. Q as a function, and R, with the signs that LAPACK gives for the whole matrix."""
    times, r, top = _in_blocks(a, with_q)
    if len(a) <= _block_rows(a):
        return times, r
    own = np.where(r.diagonal().real < 0, -1, 1).astype(r.dtype)
    signs = (own * _on_rank_0(a, _signs, top * own))[:, None]
    return lambda square: times(signs * square), signs * r


def _block_rows(a: Expression) -> int:
    """Whole chunks, if those are small."""
    width = a.shape[1]
    rows = max(3 * width, longest_line() // (2 * width * a.dtype.itemsize)) if width else len(a)
    return rounded_up(rows, a.chunks[0]) if a.chunks[0] <= rows else rows


def _in_blocks(a: Expression, with_q: bool) -> tuple[_Times, Array, Array]:
    """Collective. Q, R, and the first square of Q. Each block is decomposed, and then the stack of their R.

    Q keeps the blocks' reflectors, as by `persist`, and so does not change if the matrix does.
    """
    from dosna_like._graph.householder import Factored, Reflected, reflected

    width, rows = a.shape[1], _block_rows(a)
    if len(a) <= rows:
        q, r = _on_rank_0(a, np.linalg.qr, compute(a)[0])
        return lambda square: _beside(a, q) @ square, r, q[:width]
    blocks = derived("qr({})", lambda source: Factored(source, rows), [a])
    blocks = (blocks if with_q else blocks.lazy[..., : 2 * width]).persist()
    stack: Any = np.triu(np.matrix_transpose(blocks.lazy[..., width : 2 * width]))
    times, r, top = _in_blocks(stack.reshape(-1, width), with_q)
    step = functools.partial(Reflected, like=a._slot.get().layout)
    top = reflected(blocks[0, :, : 2 * width], top, np.empty_like(top))
    return lambda square: derived("qr({})", step, [blocks, times(square)]), r, top


def _signs(top: Array) -> Array:
    """Of R's diagonal. It is the same for all matrices with orthonormal columns that start so."""
    noise = 8 * np.finfo(top.dtype).eps * abs(top).max()
    top = np.where(abs(top) < noise, 0, top)  # LAPACK takes 0 for positive.
    overlaps = top.conj().T @ top.astype(np.result_type(top, float))
    squares, vectors = np.linalg.eigh(np.eye(len(top)) - overlaps)
    rest = np.sqrt(np.maximum(squares, 0))[:, None] * vectors.conj().T
    return np.asarray(np.sign(np.linalg.qr(np.concatenate([top, rest])).R.diagonal().real), top.dtype)
