"""Writing a selection, touching no element outside it."""

from typing import Any

import numpy as np

from dosna_like._indexing.read import in_parts, split, thread_count
from dosna_like._indexing.selection import Piece, Selection, field_names, pieces, select, simple_box
from dosna_like.base.grid import Array, at, extent, whole
from dosna_like.base.threads import overlapped
from dosna_like.io.coherence import new_read
from dosna_like.storage import Layout, Volume


def write(volume: Volume, index: Any, value: Any, threads: int) -> None:
    """What `array[index] = value` would do. A bad index or value raises before anything is written."""
    layout = volume.layout
    box = simple_box(index, layout.shape)
    if box and type(value) is np.ndarray and value.shape == box[2] and value.dtype == layout.dtype:
        in_parts(volume.write, volume, box[0], value.reshape(box[1]), threads)
        return
    if field_names(index, layout.dtype):
        _write_fields(volume, index, value)
        return

    selection, data = arranged(layout, index, value)
    if not data.size:
        return
    if (region := selection.box()) is not None:
        in_parts(volume.write, volume, region, data[0, ...], threads)
        return

    def scatter(piece: Piece) -> None:
        values, mask = np.empty(extent(piece.region), layout.dtype), np.zeros(extent(piece.region), bool)
        selection.points_first(values)[piece.key] = data[piece.target]
        selection.points_first(mask)[piece.key] = True
        if mask.all():
            volume.write(piece.region, values)
        else:
            volume.write_where(piece.region, values, mask)

    found = list(pieces(selection, layout.chunks))
    overlapped(scatter, found, thread_count(volume, data.nbytes, threads))


def arranged(layout: Layout, index: Any, value: Any) -> tuple[Selection, Array]:
    """What an assignment selects, and its values as `Selection.arrange` gives them, unless there are none."""
    selection = select(index, layout.shape)
    if _is_lone_mask(index, len(layout.shape)) and (ndim := np.asarray(value, layout.dtype).ndim) > 1:
        raise TypeError(f"a mask is assigned one value or a 1-D array, not a {ndim}-D array")
    data = _convert(value, selection, layout.dtype)
    return selection, selection.arrange(data) if data.size else data


def _is_lone_mask(index: Any, ndim: int) -> bool:
    entry = index[0] if isinstance(index, tuple) and len(index) == 1 else index
    if not isinstance(entry, np.ndarray | list | bool | np.bool_):
        return False
    mask = np.asarray(entry)
    return mask.dtype.kind == "b" and mask.ndim == ndim


def _convert(value: Any, selection: Selection, dtype: np.dtype[Any]) -> Array:
    """The value in the dataset's type, broadcast to the selection."""
    if selection.scalar or (isinstance(value, np.generic) and not selection.points):
        cell = np.zeros(1, dtype)
        cell[0] = value  # NumPy is stricter with one element than in a conversion.
        data = cell.reshape(())
    else:
        data = np.asarray(value, dtype)
    extra = data.ndim - len(selection.shape)
    if extra > 0 and set(data.shape[:extra]) == {1} and (selection.points or not isinstance(value, list)):
        data = data.reshape(data.shape[extra:])
    try:
        return np.broadcast_to(data, selection.shape)
    except ValueError:
        raise ValueError(
            f"could not broadcast a value of shape {data.shape} into a selection of shape {selection.shape}"
        ) from None


def _write_fields(volume: Volume, names: Any, value: Any) -> None:
    layout = volume.layout
    model = np.empty(0, layout.dtype)[names]
    data = _convert(value, Selection(layout.shape + model.shape[1:], {}, {}), model.dtype)
    new_read()
    for region in split(volume, whole(layout.shape)):
        records = np.zeros(extent(region), layout.dtype)
        records[names] = at(data, region)
        volume.write_fields(region, records, [names] if isinstance(names, str) else names)
