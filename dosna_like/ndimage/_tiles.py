"""A user's model, run on overlapping tiles: its objects are stitched, or its values blended."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._dataset import history
from dosna_like._dataset.arguments import ShapeLike, as_axes, function, integer, is_sequence, one_of, per_axis
from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.writing import Options, ResultOptions, check_unnamed, chosen_chunks
from dosna_like._execute.job import Job
from dosna_like._execute.target import check_size
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.shaping import Filled
from dosna_like._graph.views import rearranged
from dosna_like.base.grid import Array, Shape
from dosna_like.ndimage._blending import BLENDS, Blended, Model, Predictions
from dosna_like.ndimage._boxes import BoxReader
from dosna_like.ndimage._calls import check_array, in_scipys_order
from dosna_like.ndimage._collective import label_type
from dosna_like.storage import Layout, Source


@in_scipys_order
def label_tiles(
    x: Expression,
    func: Callable[[Array], Any],
    *,
    tile: ShapeLike,
    overlap: ShapeLike,
    axes: ShapeLike | None = None,
    iou: float = 0.5,
    **options: Unpack[ResultOptions],
) -> tuple[Expression, int]:
    """Label the objects of each tile with `func`, and join those that match across an overlap. Collective.

    Each cell takes its object from one tile: neighbours meet in the middle of their overlap.

    Args:
        x: A dataset or an expression.
        func: It is called once for each tile, perhaps on several threads at once, and returns integers in the
            shape `tile`. They are 0 for the background, and number the objects in any way.
        tile: The length of a tile along each of `axes`. The last tile of an axis moves back to end with it,
            and an axis that is shorter than a tile is padded by reflection.
        overlap: The cells that neighbours share: one number or one for each of `axes`, at least 1.
        axes: The axes to cut, by default the leading ones. `func` gets the others whole, and the labels
            do not have them.
        iou: Two objects match if, within the overlap, their intersection is at least this share of their
            union; or if that holds for connected parts of them that lie where the tiles meet.
        options: `name=`, which stores the result, and the options that `Expression` describes.

    Returns:
        The labels and their count, as from `label`.

    Example:
        nuclei, count = ndimage.label_tiles(slide, "nuclei", model.predict, tile=(512, 512), overlap=64)
    """
    check_array("label_tiles", x)
    model, count = _model("label_tiles", x.ndim, func, tile, overlap, axes), 0
    if not 0 < iou <= 1:
        raise ValueError(f"iou must be above 0 and at most 1, not {iou!r}")

    def make(job: Job) -> Source:
        from dosna_like.ndimage._matching import labels_of_tiles

        nonlocal count
        [source] = x._inputs(job)
        tiles = model.tiles(source.layout.shape)
        if any(not shared and n > 1 for shared, n in zip(model.overlap, tiles.boxes.counts, strict=True)):
            raise ValueError(
                f"overlap={overlap!r} must be at least 1 where tiles meet, or no objects could match"
            )
        layout = check_size(_layout(source, model.axes, (), label_type(options), options))
        if not layout.nbytes:
            return Filled(layout)

        def find(number: int, values: Array) -> Array:
            if (labels := model.run(values, tiles.boxes[number])).dtype.kind not in "biu":
                raise TypeError(f"label_tiles got {labels.dtype} from func, but labels must be integers")
            return labels

        painted, count = labels_of_tiles(job, BoxReader([source], tiles.boxes, model.axes), tiles, find, iou)
        return painted(_layout(source, model.axes, (), label_type(options, count), options))

    tiled = x._view("", functools.partial(rearranged, axes=model.axes)) if len(model.axes) < x.ndim else x
    rest = {key: value for key, value in options.items() if key != "name"}
    step = history.call("label_tiles", [x], _arguments(model, iou=iou))
    labels = x._stored("label_tiles", options.get("name"), rest, [model, iou], make, tiled._slot, step=step)
    return labels, count


@in_scipys_order
def blend_tiles(
    x: Expression,
    func: Callable[[Array], Any],
    *,
    tile: ShapeLike,
    overlap: ShapeLike,
    axes: ShapeLike | None = None,
    channels: int | None = None,
    blend: str = "gaussian",
    dtype: DTypeLike = "f4",
    **options: Any,
) -> Expression:
    """The weighted mean of `func` over overlapping tiles. Independent; with a name it is collective.

    Storing the result calls `func` once for each tile. The results of those calls are kept meanwhile, in the
    ranks' memory if they fit and else in scratch. A read by index computes the tiles that it touches.

    Args:
        x: A dataset or an expression.
        func: It gets one tile, perhaps on several threads at once, and returns values in the shape `tile`.
        tile, overlap, axes: As for `label_tiles`, but `overlap` may be 0. The result has only `axes`.
        channels: If it is given, `func` returns a leading axis of this length, and the result has it too.
        blend: "gaussian" weighs a cell by its distance from the tile's centre, with an eighth of the tile as
            sigma. "mean" weighs all alike. With "crop", neighbours meet in the middle of their overlap.
        dtype: The type of the result. Means are rounded to integers.
        options: `name=`, which stores the result, and the options that `Expression` describes.

    Returns:
        An expression, or with a name a dataset.

    Example:
        scores = ndimage.blend_tiles(rgb, predict, tile=(256, 256), overlap=32, channels=4)
        classes = scores.lazy.argmax(axis=0).copy("classes")
    """
    check_array("blend_tiles", x)
    leading = () if channels is None else (integer(channels, "channels", 1),)
    model = _model("blend_tiles", x.ndim, func, tile, overlap, axes)._replace(leading=leading)
    how, cell, name = one_of(blend, BLENDS, "blend"), np.dtype(dtype), options.pop("name", None)
    if cell.kind not in "biufc":
        raise TypeError(f"blend_tiles cannot give the type {cell}")

    def make(source: Source) -> Source:
        layout = _layout(source, model.axes, leading, cell, options)
        kept = cell if how == "crop" or cell.kind in "fc" else np.dtype(float)
        return Blended(Predictions(source, model, kept), layout, how) if layout.nbytes else Filled(layout)

    named = _arguments(model, channels=channels, blend=how, dtype=cell)
    if name is not None:
        given, step = [model, how, cell], history.call("blend_tiles", [x], named)
        return x._stored("blend_tiles", name, options, given, lambda job: make(x._source(job)), step=step)
    check_unnamed("blend_tiles", options, ["chunks"])
    return derived("blend_tiles({})", make, [x], named=named)


def _arguments(model: Model, **more: Any) -> Options:
    """Those that a history shows."""
    return dict(func=model.func, tile=model.tile, overlap=model.overlap, axes=model.axes, **more)


def _model(verb: str, ndim: int, func: Any, tile: Any, overlap: Any, axes: Any) -> Model:
    if axes is None:
        axes = range(len(tile) if is_sequence(tile) else ndim)
        if len(axes) > ndim:
            raise ValueError(f"tile={tile!r} has {len(axes)} entries, but there are {ndim} axes")
    if not (ascending := as_axes(axes, ndim)):
        raise ValueError(f"{verb} needs at least one axis to cut into tiles")
    order = np.argsort(np.atleast_1d(axes) % ndim)
    sizes, shared = (
        tuple(integer(per_axis(given, len(order), what)[n], f"each length in {what}", least) for n in order)
        for given, what, least in ((tile, "tile", 1), (overlap, "overlap", 0))
    )
    if any(a >= b for a, b in zip(shared, sizes, strict=True)):
        raise ValueError(f"overlap={overlap!r} must be less than tile={tile!r} along each axis")
    return Model(verb, function(func, "func"), ascending, sizes, shared)


def _layout(source: Source, axes: Shape, leading: Shape, dtype: np.dtype[Any], options: Options) -> Layout:
    like = source.layout
    shape, chunks = ((*leading, *(each[axis] for axis in axes)) for each in (like.shape, like.chunks))
    return derived_layout(like, shape, dtype, chosen_chunks(options, shape, chunks))
