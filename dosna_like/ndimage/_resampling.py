"""The functions that put a dataset on another grid."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from dosna_like._engine.target import check_dtype
from dosna_like._grid import grid_shape
from dosna_like._handles.arguments import integer, one_of, per_axis
from dosna_like._handles.dataset import Dataset
from dosna_like._handles.writing import OutputOptions, chosen_chunks
from dosna_like._sources.downsampling import METHODS, Downsampled
from dosna_like._sources.views import converted
from dosna_like.ndimage._running import REQUIRED, result_of
from dosna_like.storage import Source


def downsample(
    ds: Dataset,
    name: str | None = None,
    factors: int | Sequence[int] = REQUIRED,
    method: str = "mean",
    **output: Unpack[OutputOptions],
) -> Dataset:
    """Make one cell of each window of `factors` cells. Collective with a name, and lazy without.

    `factors` is a positive integer, or one for each axis. `method` is "mean", "sum", "min", "max", "mode"
    (the most frequent value, or the smallest of several) or "first".

    The result's shape is rounded up, and a window at an edge uses the cells that it has. A sum has NumPy's
    type, and the other methods keep the input's. The mean of integers is rounded half to even, unless
    `dtype=` is a float type.
    """

    def make(source: Source) -> Source:
        like = source.layout
        steps = tuple(
            integer(each, "each factor", 1) for each in per_axis(factors, len(like.shape), "factors")
        )
        chunks = chosen_chunks(output, grid_shape(like.shape, steps), ())
        dtype = None if output.get("dtype") is None else check_dtype(np.dtype(output["dtype"]))
        adds = one_of(method, METHODS, "method") in ("mean", "sum") and like.dtype.kind in "biufc"
        if adds and dtype is not None and dtype.kind in "fc":
            source = converted(source, np.promote_types(like.dtype, dtype))
        result = Downsampled(source, steps, method, chunks)
        return result if dtype is None else converted(result, dtype)

    return result_of("downsample", ds, name, output, dict(factors=factors, method=method), make)
