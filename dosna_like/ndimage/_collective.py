"""The frame of the calls in which a cell may depend on any other, so that they are always collective."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._dataset import history
from dosna_like._dataset.array import Expression
from dosna_like._dataset.reducing import described
from dosna_like._dataset.slots import Step
from dosna_like._dataset.writing import Options
from dosna_like._execute.job import Job
from dosna_like._execute.target import check_size
from dosna_like.base.grid import Array
from dosna_like.ndimage._calls import Input, check_array
from dosna_like.storage import Source


def stored(
    verb: str,
    ds: Expression,
    options: Options,
    given: Options,
    natural: Any,
    make: Callable[..., Source],
    others: Sequence[Any] = (),
    step: Step | None = None,
) -> Expression:
    """`make` gets the job, the input, the layout that its result is converted to, and the other arrays.

    A call with such arrays needs a `step` that has them, for its history.
    """
    check_array(verb, ds)
    rest = {key: value for key, value in options.items() if key != "name"}

    def checked(job: Job) -> Source:
        first, *more = ds._inputs(job, others)
        check_input(verb, first, *more)
        input = Input(first, verb, given, options)
        if not _is_real(dtype := input.result_type(np.dtype(natural))):
            raise TypeError(f"{verb} cannot give the type {dtype}")
        return make(job, input, check_size(input.result_layout(dtype)), *more)

    compared, step = [*given.values(), described(others)], step or history.call(verb, [ds], given)
    return ds._stored(verb, options.get("name"), rest, compared, checked, like=ds._slot, step=step)


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.char != "g"


def check_input(verb: str, source: Source, *others: Source) -> None:
    for each in (source, *others):
        if not _is_real(each.layout.dtype):
            raise TypeError(f"{verb} is not defined for the type {each.layout.dtype}")
    if not source.layout.shape:
        raise ValueError(f"{verb} needs at least one axis, but the dataset has none")


def neighbour_offsets(verb: str, structure: ArrayLike | None, ndim: int) -> Array:
    """A row for each neighbour of a cell. By default, those are the ones that share a face with it."""
    if structure is None:
        return np.concatenate([np.eye(ndim, dtype=np.int64), -np.eye(ndim, dtype=np.int64)])
    flags = np.asarray(structure, bool)
    if flags.shape != (3,) * ndim:
        raise ValueError(
            f"the structure of {verb} must have {ndim} axes of length 3, but has shape {flags.shape}"
        )
    if (flags != np.flip(flags)).any():
        raise ValueError(f"the structure of {verb} must be symmetric about its centre")
    offsets = np.argwhere(flags) - 1
    return np.asarray(offsets[offsets.any(1)])


_NARROW_LABELS = np.int32


def label_type(options: Options, count: int = 0) -> np.dtype[Any]:
    """For so many labels: the type that is asked for, or else int32, or int64 if the count needs that."""
    if options.get("dtype") is None:
        return np.dtype(_NARROW_LABELS if count <= np.iinfo(_NARROW_LABELS).max else np.int64)
    dtype: np.dtype[Any] = np.dtype(options["dtype"])
    if dtype.kind not in "iu":
        raise TypeError(f"labels are integers, so dtype= cannot be {dtype}")
    if count > np.iinfo(dtype).max:
        raise ValueError(f"there are {count:,} labels, too many for {dtype}; pass a wider dtype=")
    return dtype
