"""SciPy's own filters along one axis, for results that depend on where a line starts."""

import functools
from typing import Any

import numpy as np

from dosna_like._dataset.mapping import MapCall
from dosna_like._dataset.writing import Options
from dosna_like._graph.conversions import note_losses
from dosna_like.base.grid import Array
from dosna_like.ndimage._block_filter import supported
from dosna_like.storage import Source


def by_scipys_lines(verb: str, source: Source, axis: int, options: Options, arguments: Options) -> Source:
    """SciPy's function of this name, on blocks of whole lines. `options` has the type."""
    lines = functools.partial(_each_line, verb, supported(options["dtype"]), dict(arguments))
    return MapCall(lines, 0, "none", 0, None, False, None, axis, options).source(verb, [source])


def _each_line(verb: str, dtype: np.dtype[Any], arguments: Options, block: Array) -> Array:
    from scipy import ndimage

    block = block.astype(supported(block.dtype), copy=False)
    run = functools.partial(getattr(ndimage, verb), block, **arguments)
    if dtype.kind in "iu" and not note_losses(doubles := run(output=float), dtype):
        return np.asarray(doubles, dtype)  # SciPy would only truncate them. What does not fit is left to it.
    return np.asarray(run(output=dtype))
