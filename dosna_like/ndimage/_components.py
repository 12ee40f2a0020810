"""Connected components, found a tile at a time. Importing it loads Numba.

The part of a component that is connected within one tile is a *piece*. There are three passes:

1. `_Survey` finds each tile's pieces, and the plan keeps a record of them.
2. A fold of the records finds the pieces that touch across a face. Every rank then unites those.
3. `Painted` finds each tile's pieces again from its record, and gives each its value.

Each rank holds a few numbers for every piece, and nothing for a cell beyond the tiles in work.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.reductions import Folding, fold_along
from dosna_like._execute.resolving import computed_once
from dosna_like._graph.derived import Need, Parts, Together, derived_layout
from dosna_like._graph.piecewise import TileByTile
from dosna_like._kernels import bits
from dosna_like._plan.blocks import label_blocks
from dosna_like.base.grid import Array, Region, Shape, Tiling, cells, cut, extent, relative, whole, with_axis
from dosna_like.base.spans import c_strides
from dosna_like.storage import Layout, Source

_Contacts: TypeAlias = dict[int, tuple[Array, dict[int, Array]]]
"""For some tiles: the first cell of each piece, and for each neighbour the pairs of pieces that touch."""
_CELL_BYTES = 20  # Where every other cell is a piece.
_OUTSIDE = -1  # In place of a first cell.


class _Format:
    """How the tiles of an array are recorded. `offsets` has a row for each neighbour of a cell.

    A tile is one string of bits, with a spare cell at the end of each axis to keep its lines apart. Its
    record, of 32-bit numbers, has that string, another that marks the pieces' first cells, and the pieces on
    each face that a component can cross. With `holes`, it is the zeros that connect, also to the outside.
    """

    def __init__(self, tiles: Tiling, offsets: Array, holes: bool) -> None:
        self.tiles, self.offsets, self.holes, tile = tiles, offsets, holes, tiles.tile
        inner = offsets[(abs(offsets) < tile).all(1)]
        self.padded = (tile[0], *(np.add(tile, inner.any(0))[1:].tolist()))
        self.strides = c_strides(self.padded, 1)
        steps = inner @ self.strides
        self.joined, self.steps = bool((steps == 1).any()), steps[steps > 1]
        self.detours = _detours(inner, steps)
        length = 2 * (math.prod(self.padded) // 64 + 2)
        self.cells, self.firsts, length = slice(0, length), slice(length, 2 * length), 2 * length
        self.faces: dict[tuple[int, bool], int] = {}
        """Where the low and the high face of an axis start."""
        for axis, count in enumerate(tiles.grid):
            for high in (False, True) if (count > 1 or holes) and offsets[:, axis].any() else ():
                self.faces[axis, high], length = length, length + math.prod(tile) // tile[axis]
        self.layout = Layout((len(tiles), length), np.dtype(np.int32), (1, length), np.int32(0))
        """Of the records: a row for each tile."""

    def read(self, records: Source, number: int, part: slice) -> Array:
        return records.peek((slice(number, number + 1), part)).flatten()

    def face(self, records: Source, number: int, axis: int, high: bool) -> Array:
        """The piece of each cell on a face of a tile, or -1."""
        face, start = _face(self.tiles[number], axis, high), self.faces[axis, high]
        return self.read(records, number, slice(start, start + cells(face))).reshape(extent(face))


def _detours(offsets: Array, steps: Array) -> Array:
    """Ways around a step, as `bits.connect` takes them. Each uses only simpler or earlier links."""
    lengths, rows = abs(offsets).sum(1), []
    for offset, step, length in zip(offsets[steps > 1], steps[steps > 1], lengths[steps > 1], strict=True):
        # Three sides of a square.
        rows += [(step, side, side + step) for side in steps[(lengths == 1) & (steps > 0) & (steps < step)]]
        # Two sides of a triangle.
        parts = steps[((offsets == 0) | (offsets == offset)).all(1) & (lengths < length)]
        rows += [(step, part, part) for part in parts[np.isin(step - parts, parts)]]
    return np.array(rows, np.int64).reshape(-1, 3)


def _face(region: Region, axis: int, high: bool) -> Region:
    start = region[axis].stop - 1 if high else region[axis].start
    return with_axis(region, axis, slice(start, start + 1))


class _Pieces:
    """Those of one tile, numbered by their first cells."""

    def __init__(self, form: _Format, words: Array) -> None:
        starts, before = np.empty_like(words), np.empty(len(words), np.int64)
        self._form, self._runs = form, (words, form.joined, starts, before)
        self.of_run = np.arange(bits.find_runs(*self._runs))
        bits.connect(words, starts, before, form.steps, form.detours, self.of_run)
        self._first_runs = bits.number_trees(self.of_run)

    def mark_first_cells(self, words: Array) -> None:
        bits.mark_runs(*self._runs[2:], self._first_runs, words)

    def painted(self, region: Region, colours: Array, background: Any) -> Array:
        """A region of the tile, with a colour for each run."""
        out, rows = np.full(extent(region), background, colours.dtype), np.array([region[-1].start])
        for part, stride in zip(region[:-1], self._form.strides, strict=False):
            rows = np.add.outer(rows, np.arange(part.start, part.stop) * stride).ravel()
        raw = f"u{colours.itemsize}"
        bits.paint(*self._runs, colours.view(raw), rows, out.view(raw).reshape(len(rows), -1))
        return out


class _Survey(Together):
    """For each tile of its input, it gives the tile's record. It is planned as the input itself would be."""

    cell_bytes = _CELL_BYTES

    def __init__(self, source: Source, form: _Format) -> None:
        super().__init__([source])
        self._form, self.tile = form, form.tiles.tile

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        form, values, own = self._form, inputs[0].peek(region), whole(extent(region))
        flags, record = np.zeros(form.padded, bool), np.zeros(form.layout.shape[1], np.int32)
        if values.dtype == bool:
            values = values.view(np.uint8)  # NumPy would compare it as 64-bit numbers.
        (np.equal if form.holes else np.not_equal)(values, 0, out=flags[own])
        pieces = _Pieces(form, words := bits.packed(flags))
        colours, record[form.cells] = pieces.of_run.astype(np.int32), words.view(np.int32)
        pieces.mark_first_cells(record[form.firsts].view(np.uint64))
        for (axis, high), start in form.faces.items():
            face = pieces.painted(_face(own, axis, high), colours, -1)
            record[start : start + face.size] = face.ravel()
        number = int(form.tiles.numbers(region)[0])
        return [((slice(number, number + 1), slice(0, len(record))), record[None])]


def _contacts(form: _Format, records: Source, record: Array, region: Region) -> _Contacts:
    """Of one tile, with the tiles beyond its high faces."""
    tiles, number, pairs = form.tiles, region[0].start, dict[int, list[Array]]()
    tile, marks = tiles[number], record[0, form.firsts].copy().view(np.uint64)
    places = map(np.add, np.unravel_index(bits.places(marks), form.padded), [part.start for part in tile])
    firsts = np.ravel_multi_index(tuple(places), tiles.shape)
    for axis, high in form.faces:
        face, own = _face(tile, axis, high), form.face(records, number, axis, high)
        if form.holes and face[axis] == _face(whole(tiles.shape), axis, high)[axis]:
            firsts[own[own >= 0]] = _OUTSIDE
        for offset in form.offsets[form.offsets[:, axis] == 1].tolist() if high else ():
            moved = tuple(slice(a.start + n, a.stop + n) for a, n in zip(face, offset, strict=True))
            sides = zip(moved, tiles.shape, strict=True)
            reached = tuple(slice(max(part.start, 0), min(part.stop, length)) for part, length in sides)
            for other, theirs, ours in tiles.pieces(reached) if cells(reached) else ():
                here, there = own[relative(reached, moved)], form.face(records, other, axis, False)
                pairs.setdefault(other, []).append(bits.pairs(here[ours].ravel(), there[theirs].ravel()))
    return {number: (firsts, {other: np.unique(np.concatenate(each)) for other, each in pairs.items()})}


class Components:
    """Those of the nonzero cells; or with `holes`, those of the zeros. They are the same on every rank."""

    def __init__(self, job: Job, source: Source, chunks: Shape, offsets: Array, holes: bool) -> None:
        """Collective."""
        shape = source.layout.shape
        self.form = form = _Format(Tiling(shape, label_blocks(shape, chunks)), offsets, holes)
        self.records = computed_once(job, _Survey(source, form), form.tiles.tile, form.layout)
        folding = Folding(self.records, functools.partial(_contacts, form, self.records), operator.ior)
        [[(_, found)]] = fold_along(job, [folding], (0, 1), form.layout.chunks)
        self.starts = starts = np.cumsum([0, *(len(found[number][0]) for number in range(len(found)))])
        """The first piece of each tile."""
        forest, first_cells = np.arange(starts[-1]), np.empty(starts[-1], np.int64)
        for number in range(len(found)):
            first_cells[starts[number] : starts[number + 1]], neighbours = found.pop(number)
            for other, pairs in neighbours.items():
                bits.unite(forest, starts[number] + (pairs >> 32), starts[other] + (pairs & 0xFFFFFFFF))
        self._firsts, self._of_piece = first_cells[bits.number_trees(forest)], forest
        np.minimum.at(self._firsts, forest, first_cells)
        self.count = len(self._firsts)

    def labels(self, dtype: np.dtype[Any]) -> Array:
        """SciPy's number for each piece: the components count in the order of their first cells."""
        numbers = np.empty(self.count, dtype)
        numbers[np.argsort(self._firsts, kind="stable")] = np.arange(1, self.count + 1)
        return numbers[self._of_piece]

    def enclosed(self) -> Array:
        """Whether each piece belongs to a hole."""
        return np.asarray((self._firsts != _OUTSIDE)[self._of_piece])


class Painted(TileByTile):
    """`colours` has a value for each piece, and all other cells are `background`."""

    cell_bytes = _CELL_BYTES

    def __init__(self, found: Components, layout: Layout, colours: Array, background: int) -> None:
        layout = derived_layout(layout, layout.shape, colours.dtype, layout.chunks)
        settings = found.form.offsets.tolist(), background
        super().__init__([found.records], layout, found.form.tiles.tile, settings)
        self._form, self._starts = found.form, found.starts
        self._colours, self._background = colours, background

    def reads(self, tiles: Region) -> list[Need]:
        return [(0, (slice(n, n + 1), self._form.cells)) for n in self.tiles.numbers(tiles).tolist()]

    def _painted(self, tile: Region, regions: Sequence[Region], records: Source) -> Parts:
        number = int(self.tiles.numbers(tile)[0])
        pieces = _Pieces(self._form, self._form.read(records, number, self._form.cells).view(np.uint64))
        colours = self._colours[self._starts[number] :].take(pieces.of_run)
        return [(each, pieces.painted(relative(each, tile), colours, self._background)) for each in regions]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        out[...] = self._painted(tile, [tile], inputs[0])[0][1]

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        """Painting large chunks one by one saves the sink a copy."""
        if not (found := self.tiles.locate(region)):
            return super().parts(region, inputs, chunks)
        regions = list(cut(region, chunks)) if chunks and math.prod(chunks) >= 1 << 16 else [region]
        return self._painted(self.tiles[found[0]], regions, inputs[0])
