"""Operations on the objects of a volume, in which a cell may depend on any other."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._dataset.arguments import per_axis
from dosna_like._dataset.array import Expression
from dosna_like._dataset.reducing import described
from dosna_like._dataset.writing import Options, ResultOptions
from dosna_like._execute.job import Job
from dosna_like._execute.target import check_size
from dosna_like._graph.shaping import Filled
from dosna_like._table import Table
from dosna_like.base.grid import Array, Shape
from dosna_like.ndimage._calls import Input, check_array, in_scipys_order
from dosna_like.storage import Layout, Source

_NARROW_LABELS = np.int32


@in_scipys_order
def label(
    input: Expression,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    **options: Unpack[ResultOptions],
) -> tuple[Expression, int]:
    """Number the connected components of the nonzero cells, with SciPy's numbers. Collective.

    `structure` says which neighbours connect. It is symmetric, has length 3 on every axis, and defaults
    to the neighbours that share a face. Returns the labels and their count.
    They are int32, or int64 if the count needs that, unless `dtype=` gives another integer type.

        labels, count = ndimage.label(smooth > 0.5, "labels")
    """
    count = 0

    def make(job: Job, input: Input, layout: Layout) -> Source:
        from dosna_like.ndimage._components import Components, Painted

        nonlocal count
        dtype = layout.dtype
        if dtype.kind not in "iu":
            raise TypeError(f"labels are integers, so dtype= cannot be {dtype}")
        offsets = _offsets(input.verb, structure, input.ndim, (3,))
        if not layout.nbytes:
            return Filled(layout)
        found = Components(job, input.source, layout, offsets, holes=False)
        labels, count = found.labels()
        if count > np.iinfo(dtype).max:
            if options.get("dtype") is not None:
                raise ValueError(f"there are {count:,} components, too many for {dtype}; pass a wider dtype=")
            dtype = np.dtype(np.int64)
        return Painted(found, layout, labels, dtype)

    return _stored("label", input, options, dict(structure=structure), _NARROW_LABELS, make), count


@in_scipys_order
def binary_fill_holes(
    input: Expression,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    origin: int | Sequence[int] = 0,
    *,
    axes: Sequence[int] | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The nonzero cells, and the zeros that no path of zeros connects to the outside. Collective.

    `structure` says which neighbours connect. It is symmetric, includes its centre, and has length 1 or 3
    on each of `axes`; `origin` must be 0. With `axes=(1, 2)`, each plane is filled on its own.
    Returns a dataset of bool.
    """

    def make(job: Job, input: Input, layout: Layout) -> Source:
        from dosna_like.ndimage._components import Components, Painted

        chosen = sorted(input.axes)  # SciPy does not reorder the structure.
        if not chosen:
            raise ValueError("binary_fill_holes needs at least one axis in axes=")
        if any(input.each("origin")):
            raise ValueError(f"{input.verb} needs a centred structure, so origin must be 0, not {origin}")
        along = _offsets(input.verb, structure, len(chosen), (1, 3))
        if structure is not None and not np.asarray(structure, bool).flat[np.size(structure) // 2]:
            raise ValueError("the structure of binary_fill_holes must include its centre")
        offsets = np.zeros((len(along), input.ndim), np.int64)
        offsets[:, chosen] = along
        if not layout.nbytes:
            return Filled(layout)
        found = Components(job, input.source, layout, offsets, holes=True)
        return Painted(found, layout, found.enclosed(), np.dtype(bool))

    given = dict(structure=structure, origin=origin, axes=axes)
    return _stored("binary_fill_holes", input, options, given, bool, make)


@in_scipys_order
def distance_transform_edt(
    input: Expression, sampling: float | Sequence[float] | None = None, **options: Unpack[ResultOptions]
) -> Expression:
    """The exact Euclidean distance from each cell to the nearest zero. Collective.

    `sampling` is the spacing of the cells: one positive number, or one for each axis. Returns a dataset
    of float32 unless `dtype=` is given. If there is no zero, all of it is infinite.
    """

    def make(job: Job, input: Input, layout: Layout) -> Source:
        from dosna_like.ndimage._distance import distances

        spacing = np.asarray(per_axis(1 if sampling is None else sampling, input.ndim, "sampling"))
        if spacing.ndim > 1 or spacing.dtype.kind not in "iuf":
            raise TypeError(f"sampling must be a number, or one for each axis, not {sampling!r}")
        if not all(1e-100 <= step <= 1e100 for step in spacing.tolist()):
            raise ValueError(f"sampling must lie between 1e-100 and 1e100, not {sampling!r}")
        steps = spacing.astype(float).tolist()
        return distances(job, input.source, layout, steps) if layout.nbytes else Filled(layout)

    return _stored("distance_transform_edt", input, options, dict(sampling=sampling), np.float32, make)


def measure(labels: Expression, intensity: Any = None) -> Table:
    """A table with a row for each nonzero label that occurs, in ascending order. Collective.

    The columns are `label` and `size`, and `centroid`, `start` and `stop` with an entry for each axis; all
    are in cells. `intensity` is a dataset or an array of the same shape, and adds its `sum`, `mean`, `std`,
    `min` and `max` over each label. Labels may be any integers. Every rank gets the whole table.

        table = ndimage.measure(labels, raw)
        large = table.where("size > 100")
    """
    from dosna_like.ndimage._measuring import measured

    check_array("measure", labels)
    others = [] if intensity is None else [intensity]
    with labels._reducing("measure", described(others)) as job:
        sources = labels._inputs(job, others)
        shape, dtype = sources[0].layout.shape, sources[0].layout.dtype
        if dtype.kind == "f":
            raise TypeError(f"labels must be integers, not {dtype}; convert them with astype(int)")
        for each in sources:
            if each.layout.shape != shape:
                raise ValueError(f"intensity has shape {each.layout.shape}, but the labels have {shape}")
            _check_input("measure", each)
        return Table(measured(job, sources), comm=job.group)


def _stored(
    verb: str, ds: Expression, options: Options, given: Options, natural: Any, make: Callable[..., Source]
) -> Expression:
    """`make` gets the job, the input and the layout that is asked for, to which its result is converted."""
    check_array(verb, ds)
    rest = {key: value for key, value in options.items() if key != "name"}

    def checked(job: Job) -> Source:
        input = Input(ds._inputs(job)[0], verb, given, options)
        _check_input(verb, input.source)
        if not _is_real(dtype := input.result_type(np.dtype(natural))):
            raise TypeError(f"{verb} cannot give the type {dtype}")
        return make(job, input, check_size(input.result_layout(dtype)))

    return ds._stored(verb, options.get("name"), rest, list(given.values()), checked, like=ds._slot)


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.char != "g"


def _check_input(verb: str, source: Source) -> None:
    if not _is_real(source.layout.dtype):
        raise TypeError(f"{verb} is not defined for the type {source.layout.dtype}")
    if not source.layout.shape:
        raise ValueError(f"{verb} needs at least one axis, but the dataset has none")


def _offsets(verb: str, structure: ArrayLike | None, ndim: int, lengths: Shape) -> Array:
    """A row for each neighbour of a cell."""
    if structure is None:
        return np.concatenate([np.eye(ndim, dtype=np.int64), -np.eye(ndim, dtype=np.int64)])
    flags = np.asarray(structure, bool)
    if flags.ndim != ndim or not set(flags.shape) <= set(lengths):
        allowed = " or ".join(map(str, lengths))
        raise ValueError(
            f"the structure of {verb} must have {ndim} axes of length {allowed}, but has shape {flags.shape}"
        )
    if (flags != np.flip(flags)).any():
        raise ValueError(f"the structure of {verb} must be symmetric about its centre")
    offsets = np.argwhere(flags) - np.array(flags.shape) // 2
    return np.asarray(offsets[offsets.any(1)])
