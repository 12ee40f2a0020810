"""Tables whose rows are windows of images or volumes: the arguments of `patches`, and their checks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from dosna_like._dataset import arguments
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.slots import Slot
from dosna_like._graph.halo import BOUNDARIES
from dosna_like._table.stored import column_slot
from dosna_like._table.table import Table, _context, as_mapping
from dosna_like._table.windows import Corners, GivenCorners, GridCorners, PatchWindow, Windows
from dosna_like.base.errors import listing, suggestion
from dosna_like.base.grid import Array, Shape


def patches(
    columns: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    shape: ShapeLike | Mapping[str, ShapeLike],
    stride: ShapeLike | None = None,
    *,
    boundary: str | None = None,
    origins: ArrayLike | None = None,
    axes: ShapeLike | Mapping[str, ShapeLike] | None = None,
) -> Table:
    """Return a table whose rows are aligned windows of images, cut when they are read. Independent.

    Args:
        columns: A pool, or a mapping of names to datasets or arrays that agree along the windowed axes. A
            list of those holds several images, which may differ in size.
        shape: The window, or a mapping of every column to its own. The windows are centred on each other.
        stride: The step of the grid of windows. The default is the smallest window.
        boundary: One of SciPy's modes. Windows are then padded beyond the edges, and the grid is extended
            until the smallest windows cover the whole image. Without it, every window lies inside.
        origins: The corners of the largest window, one per row, in place of a grid. With a list of images,
            each corner follows the number of its image.
        axes: The windowed axes, or a mapping of some columns to theirs. The default is the leading axes.

    Returns:
        A table with the given columns, `origin`, which is the corner of the largest window, and for a list
        of images `source`, which is the image's number. A grid is in C order, one image after another.

    Example:
        >>> columns = {"image": np.zeros((160, 240)), "label": np.zeros((160, 240))}
        >>> tiles = dn.patches(columns, {"image": (270, 270), "label": (80, 80)}, boundary="reflect")
        >>> len(tiles), tiles[0]["origin"].tolist()
        (6, [-95, -95])
    """
    numbered = isinstance(columns, list | tuple)
    given = [as_mapping(image) for image in (columns if numbered else [columns])]
    images = [{name: column_slot(data) for name, data in image.items()} for image in given]
    _check_names(images, numbered)
    boundary = arguments.one_of(boundary, (None, *BOUNDARIES[:-1]), "boundary")
    windows, largest, smallest = _windows(images[0], shape, axes)
    lengths = np.array([_lengths(number, images, windows) for number in range(len(images))], np.int64)
    if origins is None:
        steps = smallest if stride is None else arguments.per_axis(stride, len(largest), "stride")
        corners = _grid(lengths, largest, smallest, arguments.as_shape(steps, "stride", 1), boundary)
    elif stride is None:
        corners = _given(origins, lengths, largest, numbered, boundary)
    else:
        raise ValueError("stride and origins each place the windows; give only one of them")
    contents = Windows(images, windows, corners, boundary, numbered)
    return Table._of(contents, _context(given[0], None))


def _check_names(images: list[dict[str, Slot]], numbered: bool) -> None:
    taken = ["origin", *["source"] * numbered]
    if not images or not images[0] or images[0].keys() & taken:
        raise ValueError(f"patches need at least one column, and none named {' or '.join(map(repr, taken))}")
    for number, image in enumerate(images):
        if image.keys() != images[0].keys():
            raise ValueError(
                f"image {number} has the columns {listing(image)}, but image 0 has {listing(images[0])}"
            )


def _by_column(value: Any, names: Sequence[str], what: str) -> dict[str, Any]:
    """One value stands for all columns. Those that a mapping omits get None."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    for name in value.keys() - names:
        raise ValueError(f"{what} names {name!r}, which is no column{suggestion(name, names)}")
    return {name: value.get(name) for name in names}


def _windows(image: dict[str, Slot], shape: Any, axes: Any) -> tuple[dict[str, PatchWindow], Shape, Shape]:
    """Each column's window, and the largest and the smallest size along each axis."""
    shapes = {}
    for name, own in _by_column(shape, list(image), "shape").items():
        if own is None:
            raise ValueError(f"shape gives no window for column {name!r}")
        shapes[name] = arguments.as_shape(own, least=1)
    if len({len(own) for own in shapes.values()}) > 1 or not all(shapes.values()):
        raise ValueError(f"all windows need the same number of axes, and at least one: {shapes}")
    largest, smallest = (tuple(map(extreme, zip(*shapes.values(), strict=True))) for extreme in (max, min))
    windows = {}
    for name, chosen in _by_column(axes, list(image), "axes").items():
        margins = [outer - size for outer, size in zip(largest, shapes[name], strict=True)]
        if any(margin % 2 for margin in margins):
            raise ValueError(
                f"the window {shapes[name]} of {name!r} cannot be centred in {largest}: "
                "their sizes must differ by even numbers"
            )
        own_axes = _axes(name, chosen, len(largest), len(image[name].get().layout.shape))
        windows[name] = PatchWindow(shapes[name], own_axes, tuple(margin // 2 for margin in margins))
    return windows, largest, smallest


def _axes(name: str, chosen: Any, count: int, ndim: int) -> Shape:
    if chosen is None:
        return tuple(range(count))
    axes = normalize_axis_tuple(chosen, ndim, f"axes[{name!r}]")
    if len(axes) != count:
        raise ValueError(f"axes gives {name!r} the axes {chosen!r}, but the windows have {count} axes")
    return axes


def _lengths(number: int, images: list[dict[str, Slot]], windows: dict[str, PatchWindow]) -> Shape:
    """An image's size along the windowed axes. Raises unless its patches are like those of the first."""
    shapes = {name: slot.get().layout.shape for name, slot in images[number].items()}
    found = {
        window.along(shapes[name]) if max(window.axes) < len(shapes[name]) else ()
        for name, window in windows.items()
    }
    if len(found) > 1 or not all(found):
        count = len(next(iter(windows.values())).axes)
        leading = all(window.axes == tuple(range(count)) for window in windows.values())
        raise ValueError(
            f"windows need columns that agree in their {f'first {count}' if leading else 'windowed'} axes, "
            f"but image {number} has {shapes}; axes= chooses the axes of each column"
        )
    for name, window in windows.items():
        layouts = (images[each][name].get().layout for each in (number, 0))
        own, first = (f"{window.patch_shape(each.shape)} {each.dtype.newbyteorder('=')}" for each in layouts)
        if own != first:
            raise ValueError(f"the patches of {name!r} are {own} in image {number}, but {first} in image 0")
    return found.pop()


def _grid(lengths: Array, largest: Shape, smallest: Shape, stride: Shape, boundary: str | None) -> Corners:
    if boundary is not None:
        counts = np.minimum(-(-np.maximum(0, lengths - smallest) // stride) + 1, -(-lengths // stride))
        first = tuple((inner - outer) // 2 for inner, outer in zip(smallest, largest, strict=True))
        return GridCorners(counts, first, stride)
    for number in np.flatnonzero(((lengths > 0) & (lengths < largest)).any(axis=1)):
        raise ValueError(
            f"windows of {largest} do not fit into {tuple(lengths[number].tolist())}, the size of image "
            f"{number}; give a boundary to pad them"
        )
    return GridCorners(np.maximum(0, (lengths - largest) // stride + 1), (0,) * len(stride), stride)


def _given(origins: Any, lengths: Array, largest: Shape, numbered: bool, boundary: str | None) -> Corners:
    images, corners = _split_origins(np.asarray(origins), len(largest), len(lengths), numbered)
    sizes = lengths[images]
    if boundary is None:
        wrong, fault = (corners < 0) | (corners > sizes - largest), "needs a boundary, as it reaches past"
    else:
        wrong, fault = (corners <= np.negative(largest)) | (corners >= sizes) | (sizes == 0), "lies outside"
    for row in np.flatnonzero(wrong.any(axis=1)):
        raise ValueError(
            f"the window of {largest} at {corners[row].tolist()}, in row {row} of origins, {fault} image "
            f"{images[row]}, of size {tuple(sizes[row].tolist())}"
        )
    return GivenCorners(images, corners, sum(map(math.prod, lengths.tolist())))


def _split_origins(origins: Array, ndim: int, count: int, numbered: bool) -> tuple[Array, Array]:
    """The number of each row's image, and its corner. A list of one image needs no numbers."""
    widths = [ndim + 1] * numbered + [ndim] * (count == 1)
    if origins.ndim == 1:
        origins = origins.reshape(-1, 1 if origins.size else widths[0])
    if origins.ndim != 2 or origins.shape[1] not in widths:
        wanted = f"{'the number of an image and then ' * numbered}a corner of {ndim} axes"
        raise ValueError(f"each row of origins must have {wanted}, but its shape is {origins.shape}")
    if origins.size and origins.dtype.kind not in "iu":
        raise TypeError(f"origins must be integers, not {origins.dtype}")
    origins = origins.astype(np.int64)
    images = origins[:, 0] if origins.shape[1] > ndim else np.zeros(len(origins), np.int64)
    for row in np.flatnonzero((images < 0) | (images >= count)):
        raise ValueError(
            f"row {row} of origins names image {images[row]}, but they run from 0 to {count - 1}"
        )
    return images, origins[:, -ndim:]
