"""SciPy's median, minimum and maximum of a block, kept clear of the cases that SciPy gets wrong."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like._grid import Array
from dosna_like._handles.arguments import per_axis
from dosna_like.ndimage._parameters import as_axes

RANKING = ("median_filter", "minimum_filter", "maximum_filter")


def ranked(name: str, arguments: Mapping[str, Any], block: Array, dtype: Any) -> Array:
    """The filter `name`, with NaN for each window that holds one."""
    from scipy import ndimage

    median = name == "median_filter"
    if median:
        arguments = _over_all_axes(arguments, block.ndim)
    missing, border = np.isnan(block) if block.dtype.kind == "f" else np.False_, np.isnan(arguments["cval"])
    # A NaN would upset the order that SciPy keeps along a line, and so spoil other windows too.
    clean = np.where(missing, 0, block) if missing.any() else block
    finite = {**arguments, "cval": 0} if border else arguments
    if median and block.ndim == 1:
        result = _median_of_line(clean, block.dtype if dtype is None else dtype, **finite)
    else:
        result = np.asarray(getattr(ndimage, name)(clean, output=dtype, **finite))
    if result.dtype.kind in "fc" and (border or clean is not block):
        missing = np.broadcast_to(missing, block.shape)
        result[ndimage.maximum_filter(missing, **{**arguments, "cval": int(border)})] = np.nan
    return result


def _over_all_axes(arguments: Mapping[str, Any], ndim: int) -> dict[str, Any]:
    """A median's arguments without `axes` and `size`, which SciPy's maximum pairs in another way."""
    axes, footprint = as_axes(arguments["axes"], ndim), arguments["footprint"]
    if footprint is None:
        footprint = np.ones(per_axis(arguments["size"], len(axes), "size"), bool)
    others = tuple(axis for axis in range(ndim) if axis not in axes)
    origins = per_axis(arguments["origin"], len(axes), "origin")
    shifts = dict(zip(axes if others else range(ndim), origins, strict=True))
    return {
        "footprint": np.expand_dims(np.asarray(footprint, bool), others),
        "origin": [shifts.get(axis, 0) for axis in range(ndim)],
        "mode": arguments["mode"],
        "cval": arguments["cval"],
    }


def _median_of_line(
    line: Array, dtype: Any, footprint: Array, origin: list[int], mode: str, cval: float
) -> Array:
    """SciPy's fast median for one axis is right only for a solid window on a longer line, in a signed type
    that holds `cval` and is the result's too. Anything else goes to its general median, as a single row."""
    from scipy import ndimage

    if not footprint.all():
        row = line.astype(np.float64)[None]
        return np.asarray(
            ndimage.median_filter(row, None, footprint[None], dtype, mode, cval, [0, *origin])[0]
        )
    whole = line.dtype.kind != "f" and abs(cval) < 1 << 63 and cval == int(cval) and int(line.max()) < 1 << 63
    # The line has its halo already, unless its border is the constant.
    reach = len(footprint) // 2 + abs(origin[0])
    padded = np.pad(line.astype(np.int64 if whole else np.float64), reach, constant_values=cval)
    medians = ndimage.median_filter(padded, footprint=footprint, mode=mode, origin=origin)
    return np.asarray(medians[reach : reach + len(line)], dtype)
