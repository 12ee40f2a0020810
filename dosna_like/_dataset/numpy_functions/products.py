"""NumPy's products of arrays, each as labels for the axes of a contraction."""

import string
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.dispatch import implements, refuse_out
from dosna_like._graph.products import Labels, contracted
from dosna_like.storage import Source


def _product(
    name: str,
    operands: Sequence[Any],
    labels: Sequence[Labels],
    result: Labels,
    dtype: Any = None,
    exact: Labels = (),
) -> Expression:
    """Along the `exact` labels, a length of 1 is not broadcast."""

    def product(*sources: Source) -> Source:
        shapes = [each.layout.shape for each in sources]
        pairs = {
            pair for own, shape in zip(labels, shapes, strict=True) for pair in zip(own, shape, strict=True)
        }
        if any(count > 1 for count in Counter(label for label, _ in pairs if label in exact).values()):
            raise ValueError(
                f"np.{name} cannot sum over axes of different lengths, in {shapes[0]} and {shapes[1]}"
            )
        wanted = (
            np.result_type(*(each.layout.dtype for each in sources)) if dtype is None else np.dtype(dtype)
        )
        return contracted(sources, labels, result, wanted)

    return derived(f"{name}({', '.join(['{}'] * len(operands))})", product, operands)


def _stack_of(count: int) -> list[Hashable]:
    """Labels for axes that are broadcast, which are counted from the end."""
    return list(range(-count, 0))


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any, /, *, dtype: Any = None) -> Expression:
    if not np.ndim(x1) or not np.ndim(x2):
        raise ValueError("the operands of @ need at least one axis; multiply by a number with *")
    first, second = "ik"[-np.ndim(x1) :], "kj"[: np.ndim(x2)]
    stacks = _stack_of(np.ndim(x1) - 2), _stack_of(np.ndim(x2) - 2)
    labels = [*stacks[0], *first], [*stacks[1], *second]
    result = [*max(stacks, key=len), *first[:-1], *second[1:]]
    return _product("matmul", [x1, x2], labels, result, dtype, exact=["k"])


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1, dtype: Any = None) -> Expression:
    labels = [_stack_of(np.ndim(each) - 1) for each in (x1, x2)]
    result = max(labels, key=len).copy()
    for own, each in zip(labels, (x1, x2), strict=True):
        own.insert(normalize_axis_index(axis, np.ndim(each)), "k")
    return _product(
        "vecdot", [np.conj(x1) if np.iscomplexobj(x1) else x1, x2], labels, result, dtype, exact=["k"]
    )


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Expression:
    given = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    summed = [normalize_axis_tuple(own, np.ndim(each)) for own, each in zip(given, (a, b), strict=True)]
    if len(summed[0]) != len(summed[1]):
        raise ValueError(f"axes={axes!r} must name equally many axes of both operands")
    labels: list[list[Hashable]] = [
        [own.index(axis) if axis in own else (side, axis) for axis in range(np.ndim(each))]
        for side, (own, each) in enumerate(zip(summed, (a, b), strict=True))
    ]
    result = [label for own in labels for label in own if isinstance(label, tuple)]
    return _product("tensordot", [a, b], labels, result, exact=range(len(summed[0])))


@implements(np.dot)
def _dot(a: Any, b: Any, out: None = None) -> Expression:
    refuse_out(out)
    return _tensordot(a, b, (-1, -min(2, np.ndim(b))) if np.ndim(a) and np.ndim(b) else 0)


@implements(np.outer)
def _outer(a: Any, b: Any, out: None = None) -> Expression:
    refuse_out(out)
    return _tensordot(np.ravel(a), np.ravel(b), 0)


@implements(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any, /) -> Expression:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError(f"np.linalg.outer takes vectors, not the shapes {np.shape(x1)} and {np.shape(x2)}")
    return _outer(x1, x2)


@implements(np.einsum)
def _einsum(
    *given: Any, out: None = None, dtype: Any = None, optimize: Any = False, **options: Any
) -> Expression:
    refuse_out(out)
    subscripts, *operands = given if isinstance(given[0], str) else _in_letters(given)
    if len(operands) > 2:
        raise TypeError("np.einsum of an expression takes one or two operands; multiply them in pairs")
    samples = (
        np.ones((1,) * np.ndim(x), x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype) for x in operands
    )
    dtype = np.einsum(subscripts, *samples, dtype=dtype, **options).dtype  # It checks the subscripts.
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    counts = [
        np.ndim(each) - len(term.replace("...", "")) for term, each in zip(terms, operands, strict=True)
    ]
    if not arrow:
        output = "..." + "".join(sorted(x for x in set(inputs) if x.isalpha() and inputs.count(x) == 1))
    *labels, result = map(_labels_of, [*terms, output], [*counts, max(counts)])
    for own, each in zip(labels, operands, strict=True):
        if len(set(zip(own, np.shape(each), strict=True))) > len(set(own)):
            raise ValueError(
                f"{subscripts!r} takes a diagonal of axes of different lengths, in {np.shape(each)}"
            )
    return _product("einsum", operands, labels, result, dtype)


def _labels_of(term: str, broadcast: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *_stack_of(broadcast * bool(dots)), *after]


def _in_letters(given: Sequence[Any]) -> list[Any]:
    """The subscripts and the operands, from operands that are each followed by a list of numbers."""
    letters = string.ascii_uppercase + string.ascii_lowercase
    terms = [
        "".join("..." if x is ... else letters[x] for x in own)
        for own in (*given[1::2], *given[len(given) // 2 * 2 :])
    ]
    count = len(given) // 2
    return ["->".join([",".join(terms[:count]), *terms[count:]]), *given[: 2 * count : 2]]
