"""`show`, and the pictures that it and the demo draw."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dosna_like._cli import places, report
from dosna_like._engine.exporting import new_file
from dosna_like._errors import require
from dosna_like._grid import Array
from dosna_like._handles import Dataset
from dosna_like._ranks import group_of

_MOST_PIXELS = 1024  # Along a side. Longer axes are sampled.


def show(given: Namespace) -> None:
    dataset = places.open_dataset(given.source, given)
    if dataset.dtype.kind not in "biufc" or not dataset.size or not dataset.ndim:
        raise ValueError(f"there is nothing to draw in {given.source}: it is {report.summary(dataset)}")
    if given.range is not None and not (np.shape(given.range) == (2,) and given.range[0] < given.range[1]):
        raise ValueError("--range takes a low value and a higher one, such as 0,1000")
    stem = os.path.splitext(os.path.basename(os.path.normpath(places.split_key(given.source)[0])))[0]
    path = given.picture or (re.sub(r"[*?[\]]", "", stem).strip("_-. ") or "picture") + ".png"
    if not path.lower().endswith(".png"):
        raise ValueError(f"a picture's name must end in .png, unlike {path}")
    views = _chosen_slices(dataset.shape, given.axis, given.index)
    title = f"{given.source[-70:]}   {report.summary(dataset)}"
    save(path, title, {_label(fixed, dataset.ndim): (dataset, fixed) for fixed in views}, given)
    report.say(f"wrote {path}")


def _chosen_slices(shape: tuple[int, ...], axis: int | None, index: int | None) -> list[dict[int, int]]:
    """For each panel, the index on the axes that it does not show."""
    if axis is None and index is None:
        colour = len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) > 4
        if len(shape) < 3 or colour:
            return [{} if not colour else {2: channel} for channel in range(3 if colour else 1)]
        cuts = [middle_slice(shape, across) for across in range(len(shape) - 3, len(shape))]
        return [cut for cut in cuts if all(n > 1 for a, n in enumerate(shape) if a not in cut)] or cuts[:1]
    across = normalize_axis_index(axis or 0, len(shape))
    if len(shape) == 1:
        raise ValueError("a 1-D dataset has no slices; leave out --axis and --index")
    return [middle_slice(shape, across) | {across: shape[across] // 2 if index is None else index}]


def middle_slice(shape: tuple[int, ...], across: int = 0) -> dict[int, int]:
    """The middle of every axis but the last two, where `across` does not count among those."""
    shown = [axis for axis in range(len(shape)) if axis != across or len(shape) <= 2][-2:]
    return {axis: length // 2 for axis, length in enumerate(shape) if axis not in shown}


def _label(fixed: dict[int, int], ndim: int) -> str:
    return "[" + ", ".join(str(fixed.get(axis, ":")) for axis in range(ndim)) + "]"


def save(
    path: str, title: str, panels: Mapping[str, tuple[Dataset, dict[int, int]]], given: Namespace
) -> None:
    """Collective. Draw slices side by side, on one scale. `given` has `range` and `overwrite`."""
    group = group_of()
    with new_file(group, path, given.overwrite) as draft:
        group.first(lambda: _figure(title, panels, given.range).savefig(draft, dpi=110))


def _figure(title: str, panels: Mapping[str, tuple[Dataset, dict[int, int]]], limits: Any) -> Any:
    size = 4.2 * len(panels) + 1.4, 4.7
    figure = require("matplotlib.figure", "drawing a picture").Figure(size, layout="constrained")
    figure.suptitle(title, parse_math=False)
    planes = [_sampled(*panel) for panel in panels.values()]
    low, high = limits or _contrast(planes)
    frames, image = figure.subplots(1, len(panels), squeeze=False)[0], None
    for frame, plane, (label, (dataset, fixed)) in zip(frames, planes, panels.items(), strict=True):
        axes = [axis for axis in range(dataset.ndim) if axis not in fixed]
        lengths = [dataset.shape[axis] for axis in axes]
        frame.set(title=label, xlabel=f"axis {axes[-1]}")
        if plane.ndim == 1:
            frame.plot(np.arange(len(plane)) * math.ceil(lengths[0] / _MOST_PIXELS), plane)
            frame.set(ylim=limits)
            continue
        aspect = "equal" if max(lengths) <= 4 * min(lengths) else "auto"
        extent = -0.5, lengths[1] - 0.5, lengths[0] - 0.5, -0.5
        image = frame.imshow(plane, cmap="gray", vmin=low, vmax=high, aspect=aspect, extent=extent)
        image.set_cmap(image.get_cmap().with_extremes(bad="tab:red"))
        frame.set(ylabel=f"axis {axes[0]}")
        frame.locator_params(integer=True, nbins=6)
    if image:
        figure.colorbar(image, ax=frames, shrink=0.8)
    return figure


def _sampled(dataset: Dataset, fixed: dict[int, int]) -> Array:
    steps = (slice(None, None, math.ceil(length / _MOST_PIXELS)) for length in dataset.shape)
    plane = dataset[tuple(fixed.get(axis, step) for axis, step in enumerate(steps))]
    return np.asarray(abs(plane) if plane.dtype.kind == "c" else plane, np.float64)


def _contrast(planes: list[Array]) -> tuple[float, float]:
    """Leaves out the outer half percent, so that a few hot pixels do not turn the rest black."""
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    if not len(values):
        return 0, 1
    low, high = np.percentile(values, [0.5, 99.5])
    return (low, high) if low < high else (values.min(), values.max())
