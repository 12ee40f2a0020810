"""SciPy's ranks, extremes and grey morphology of a block, kept clear of the cases that SciPy gets wrong."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like._base.grid import Array
from dosna_like._dataset.arguments import per_axis
from dosna_like.ndimage._parameters import as_axes

RANKING = ("rank_filter", "minimum_filter", "maximum_filter", "grey_erosion", "grey_dilation")


def ranked(name: str, arguments: Mapping[str, Any], block: Array, dtype: Any) -> Array:
    """The filter `name`, with NaN for each window that holds one."""
    from scipy import ndimage

    if name == "rank_filter":
        arguments = _over_all_axes(arguments, block.ndim)
    missing, border = np.isnan(block) if block.dtype.kind == "f" else np.False_, np.isnan(arguments["cval"])
    # A NaN would upset the order that SciPy keeps along a line, and so spoil other windows too.
    clean = np.where(missing, 0, block) if missing.any() else block
    finite = {**arguments, "cval": 0} if border else arguments
    if name == "rank_filter" and block.ndim == 1:
        result = _rank_in_line(clean, block.dtype if dtype is None else dtype, **finite)
    else:
        result = np.asarray(getattr(ndimage, name)(clean, output=dtype, **finite))
    if result.dtype.kind in "fc" and (border or clean is not block):
        result[_windows_with(np.broadcast_to(missing, block.shape), border, name, arguments)] = np.nan
    return result


def _windows_with(marks: Array, border: bool, name: str, arguments: Mapping[str, Any]) -> Array:
    """Where the window of the filter `name` holds a marked cell."""
    from scipy import ndimage

    own = {key: value for key, value in arguments.items() if key != "rank"} | {"cval": int(border)}
    if "structure" in own:
        own["structure"] = np.zeros_like(own["structure"])
    if name == "grey_erosion":
        return ~np.asarray(ndimage.grey_erosion(~marks, **own | {"cval": int(not border)}))
    return np.asarray(
        (ndimage.grey_dilation if name == "grey_dilation" else ndimage.maximum_filter)(marks, **own)
    )


def _over_all_axes(arguments: Mapping[str, Any], ndim: int) -> dict[str, Any]:
    """A rank filter's arguments without `axes` and `size`, which SciPy's maximum pairs in another way."""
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
        "rank": arguments["rank"],
    }


def _rank_in_line(
    line: Array, dtype: Any, rank: int, footprint: Array, origin: list[int], mode: str, cval: float
) -> Array:
    """SciPy's fast filter for one axis is right only for a solid window on a longer line, in a signed type
    that holds `cval` and is the result's too. Anything else goes to its general one, as a single row."""
    from scipy import ndimage

    if not footprint.all():
        row = line.astype(np.float64)[None]
        return np.asarray(
            ndimage.rank_filter(row, rank, None, footprint[None], dtype, mode, cval, [0, *origin])[0]
        )
    whole = line.dtype.kind != "f" and abs(cval) < 1 << 63 and cval == int(cval) and int(line.max()) < 1 << 63
    # The line has its halo already, unless its border is the constant.
    reach = len(footprint) // 2 + abs(origin[0])
    padded = np.pad(line.astype(np.int64 if whole else np.float64), reach, constant_values=cval)
    found = ndimage.rank_filter(padded, rank, footprint=footprint, mode=mode, origin=origin)
    return np.asarray(found[reach : reach + len(line)], dtype)
