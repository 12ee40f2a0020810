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
from dosna_like._comm import group_of
from dosna_like._dataset import Expression
from dosna_like._execute.exporting import new_file
from dosna_like.base.errors import escaped, require
from dosna_like.base.geometry import dimensions
from dosna_like.base.grid import Array

_MOST_PIXELS = 1024  # Along a side. Longer axes are sampled.
_ByAxis = dict[int, int]
_Panels = Mapping[str, tuple[Expression, _ByAxis]]
"""By caption: a dataset, and the index on the axes that are not shown."""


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
    lengths = {axis: length for axis, length in enumerate(dataset.shape) if axis != _samples_axis(dataset)}
    axes = dimensions(dataset.geometry, dataset.ndim)
    channels = {number for number, axis in enumerate(axes) if axis.kind == "channel"}
    panels = {
        "[" + ", ".join(str(fixed.get(axis, ":")) for axis in range(dataset.ndim)) + "]": (dataset, fixed)
        for fixed in _chosen_slices(lengths, channels, given.axis, given.index)
    }
    title = f"{given.source[-70:]}   {report.summary(dataset)}"
    save(path, title, panels, given.range, given.labels, given.overwrite)
    report.say(f"wrote {path}")


def _samples_axis(dataset: Expression) -> int | None:
    """The axis of red, green and blue, if there is one."""
    names, shape = [axis.name for axis in dimensions(dataset.geometry, dataset.ndim)], dataset.shape
    if "s" in names and dataset.ndim > 2:
        return names.index("s") if shape[names.index("s")] in (3, 4) else None
    return 2 if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) > 4 and not names[2] else None


def _chosen_slices(
    lengths: _ByAxis, channels: set[int], axis: int | None, index: tuple[Any, ...] | None
) -> list[_ByAxis]:
    """For each panel, the index on the axes that it does not show. It shows channels only if it must."""
    axes, shape = list(lengths), tuple(lengths.values())
    if index is not None and (len(index) > 1 or not isinstance(index[0], int)):
        fixed = {each: entry for each, entry in zip(axes, index, strict=False) if isinstance(entry, int)}
        free = {each: length for each, length in lengths.items() if each not in fixed}
        whole = all(isinstance(entry, int) or entry == slice(None) for entry in index)
        if axis is not None or not whole or len(index) > len(axes) or not free:
            raise ValueError(f"--index takes a number or : for the first axes of {shape}, and then no --axis")
        return [fixed | cut for cut in _chosen_slices(free, channels, None, None)]
    channels_first = {each: lengths[each] for each in sorted(axes, key=lambda each: each not in channels)}
    if axis is None and index is None:
        others = [each for each in axes if each not in channels]
        cuts = [middle_slice(channels_first, each) for each in (others[-3:] if len(others) > 2 else [None])]
        return [cut for cut in cuts if all(lengths[each] > 1 for each in axes if each not in cut)] or cuts[:1]
    across = axes[normalize_axis_index(axis or 0, len(axes))]
    if len(axes) == 1:
        raise ValueError("a 1-D dataset has no slices; leave out --axis and --index")
    place = lengths[across] // 2 if index is None else index[0]
    return [middle_slice(channels_first, across) | {across: place}]


def middle_slice(lengths: _ByAxis, across: int | None = 0) -> _ByAxis:
    """The middle of every axis but the last two, where `across` does not count among those."""
    shown = [axis for axis in lengths if axis != across or len(lengths) <= 2][-2:]
    return {axis: length // 2 for axis, length in lengths.items() if axis not in shown}


def save(path: str, title: str, panels: _Panels, limits: Any, labels: bool | None, overwrite: bool) -> None:
    """Collective. Draw slices side by side, on one scale."""
    with new_file(group_of(), path, overwrite) as draft:
        group_of().first(lambda: _figure(title, panels, limits, labels).savefig(draft, dpi=110))


def _figure(title: str, panels: _Panels, limits: Any, labels: bool | None) -> Any:
    size = 4.2 * len(panels) + 1.4, 4.7
    figure = require("matplotlib.figure", "drawing a picture").Figure(size, layout="constrained")
    figure.suptitle(escaped(title), parse_math=False)
    planes = [_sampled(*panel) for panel in panels.values()]
    first = next(iter(panels.values()))[0]
    labels = _look_like_labels(planes) if labels is None and not limits else labels
    low, high = limits or ((0, 255) if planes[0].ndim == 3 and first.dtype == np.uint8 else _contrast(planes))
    frames, image = figure.subplots(1, len(panels), squeeze=False)[0], None
    for frame, plane, (label, (dataset, fixed)) in zip(frames, planes, panels.items(), strict=True):
        shown = [axis for axis in range(dataset.ndim) if axis not in fixed and axis != _samples_axis(dataset)]
        axes = [_DrawnAxis(dataset, axis) for axis in shown]
        frame.set_title(label)
        frame.set_xlabel(escaped(axes[-1].label), parse_math=False)
        if plane.ndim == 1:
            step = math.ceil(dataset.shape[shown[0]] / _MOST_PIXELS) * axes[0].scale
            frame.plot(axes[0].edges[0] + axes[0].scale / 2 + np.arange(len(plane)) * step, plane)
            frame.set(ylim=limits)
            continue
        sizes = [abs(end - start) for start, end in (axis.edges for axis in axes)]
        true = axes[0].unit == axes[1].unit and max(sizes) <= (50 if axes[0].unit else 4) * min(sizes)
        how = {"aspect": "equal" if true else "auto", "extent": (*axes[1].edges, *axes[0].edges[::-1])}
        if plane.ndim == 3:
            frame.imshow(np.clip((plane[..., :3].astype(float) - low) / ((high - low) or 1), 0, 1), **how)
        elif labels:
            frame.imshow(_label_colours(plane), interpolation="nearest", **how)
        else:
            image = frame.imshow(plane.astype(float), cmap="gray", vmin=low, vmax=high, **how)
            image.set_cmap(image.get_cmap().with_extremes(bad="tab:red"))
        frame.set_ylabel(escaped(axes[0].label), parse_math=False)
        frame.locator_params(integer=not any(axis.unit for axis in axes), nbins=6)
    if image:
        figure.colorbar(image, ax=frames, shrink=0.8)
    return figure


class _DrawnAxis:
    """In its own units if it has a scale, and otherwise in cells."""

    def __init__(self, dataset: Expression, number: int) -> None:
        axis = dimensions(dataset.geometry, dataset.ndim)[number]
        self.scale = axis.scale or 1
        start, self.unit = (axis.offset or 0, axis.unit) if axis.scale else (0, None)
        self.edges = start - self.scale / 2, start + (dataset.shape[number] - 0.5) * self.scale
        self.label = (axis.name or f"axis {number}") + (f" ({self.unit})" if self.unit else "")


def _look_like_labels(planes: list[Array]) -> bool:
    """Wide integers, in patches of one value on a background of zero."""
    if not all(plane.dtype.kind in "iu" and plane.itemsize > 2 and plane.ndim == 2 for plane in planes):
        return False
    inside = np.concatenate([(p[:, 1:] == p[:, :-1])[(p[:, 1:] > 0) & (p[:, :-1] > 0)] for p in planes])
    return any(plane.min() == 0 for plane in planes) and bool(len(inside)) and inside.mean() > 0.7


def _label_colours(labels: Array) -> Array:
    """Black for 0. The hues of neighbouring numbers lie far apart."""
    numbers = labels.astype(np.uint64) % 100_003
    hue, saturation, value = numbers * 0.618034 % 1, 0.55 + numbers % 3 * 0.2, 1 - numbers % 2 * 0.2
    hsv = np.stack([hue, saturation, value * (labels != 0)], -1)
    return np.asarray(require("matplotlib.colors", "drawing a picture").hsv_to_rgb(hsv))


def _sampled(dataset: Expression, fixed: _ByAxis) -> Array:
    """With any samples of colour last."""
    steps = (slice(None, None, math.ceil(length / _MOST_PIXELS)) for length in dataset.shape)
    plane = dataset[tuple(fixed.get(axis, step) for axis, step in enumerate(steps))]
    if (samples := _samples_axis(dataset)) is not None and samples not in fixed:
        plane = np.moveaxis(plane, samples - sum(axis < samples for axis in fixed), -1)
    kind = plane.dtype.kind
    return np.asarray(plane if kind in "iu" else abs(plane) if kind == "c" else plane.astype(float))


def _contrast(planes: list[Array]) -> tuple[float, float]:
    """Leaves out the outer half percent, so that a few hot pixels do not turn the rest black."""
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    if not len(values):
        return 0, 1
    low, high = np.percentile(values, [0.5, 99.5])
    return (low, high) if low < high else (values.min(), values.max())
