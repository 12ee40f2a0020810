"""Connected components, found a block at a time. Importing it loads Numba.

The part of a component that is connected within one block is a *piece*. There are four phases:

1. Find each block's pieces. Its cells, as bits, and the pieces on its faces go to scratch.
2. Unite the pieces that touch across a face.
3. Number the components by their first cells in C order, as SciPy does.
4. Find each block's pieces again from its bits, and paint them.

Each rank holds a few numbers for every piece, and nothing for a cell beyond the blocks in work.
"""

import math
import operator
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._base.grid import MIB, Array, Region, Shape, Tiling, cells, cut, extent, relative, whole
from dosna_like._base.spans import c_strides
from dosna_like._execute.job import Job
from dosna_like._execute.runner import run
from dosna_like._execute.sinks import Sink
from dosna_like._graph.derived import Derived, Need, Parts
from dosna_like._graph.losses import Losses
from dosna_like._plan.blocks import halo_blocks
from dosna_like.ndimage import _bits
from dosna_like.ndimage._interim import Interim
from dosna_like.storage import Draft, Layout, Source

_CELL_BYTES = 20  # Where every other cell is a piece.
_OUTSIDE = -1  # In place of a first cell.


def component_blocks(shape: Shape, chunks: Shape) -> Shape:
    """Thick blocks cut few components, so they are chosen as if for a halo."""
    smallest = min(max(math.prod(shape) // 16, 4 * MIB), 32 * MIB)
    return halo_blocks(shape, chunks, 4, ((8, 8),) * len(shape), smallest)


class Lattice:
    """The blocks of an array, and how cells connect. `offsets` has a row for each neighbour of a cell.

    A block is one string of bits, with a spare cell at the end of each axis to keep its lines apart.
    Its record in scratch has that string, and then a low and a high face for each axis with seams.
    """

    def __init__(self, shape: Shape, blocks: Shape, offsets: Array) -> None:
        self.tiling, self.offsets = Tiling(shape, blocks), offsets
        inner = offsets[(abs(offsets) < blocks).all(1)]
        self.padded = (blocks[0], *(np.add(blocks, inner.any(0))[1:].tolist()))
        self.strides = c_strides(self.padded, 1)
        steps = inner @ self.strides
        self.joined, self.steps = bool((steps == 1).any()), steps[steps > 1]
        self.detours = _detours(inner, steps)
        self.bits = slice(0, 2 * (math.prod(self.padded) // 64 + 2))
        self.seams = [
            axis for axis, count in enumerate(self.tiling.grid) if count > 1 and offsets[:, axis].any()
        ]
        self.faces: dict[tuple[int, bool], slice] = {}
        self.record = self.bits.stop
        """Its length, in 32-bit numbers."""
        for axis in self.seams:
            for high in (False, True):
                self.faces[axis, high] = slice(self.record, self.record + math.prod(blocks) // blocks[axis])
                self.record = self.faces[axis, high].stop


def _detours(offsets: Array, steps: Array) -> Array:
    """Ways around a step, as `_bits.connect` takes them. Each uses only simpler or earlier links."""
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
    return (*region[:axis], slice(start, start + 1), *region[axis + 1 :])


class _Pieces:
    """Those of one block, numbered by their first cells."""

    def __init__(self, lattice: Lattice, words: Array) -> None:
        starts, before = np.empty_like(words), np.empty(len(words), np.int64)
        self._lattice, self._runs = lattice, (words, lattice.joined, starts, before)
        self.of_run = np.arange(_bits.find_runs(*self._runs))
        _bits.connect(words, starts, before, lattice.steps, lattice.detours, self.of_run)
        self._first_runs = _bits.number_trees(self.of_run)

    def first_cells(self) -> tuple[Array, ...]:
        return np.unravel_index(_bits.places(self._runs[2])[self._first_runs], self._lattice.padded)

    def painted(self, region: Region, colours: Array, background: Any) -> Array:
        """A region of the block, with a colour for each run."""
        out, rows = np.full(extent(region), background, colours.dtype), np.array([region[-1].start])
        for part, stride in zip(region[:-1], self._lattice.strides, strict=False):
            rows = np.add.outer(rows, np.arange(part.start, part.stop) * stride).ravel()
        raw = f"u{colours.itemsize}"
        _bits.paint(*self._runs, colours.view(raw), rows, out.view(raw).reshape(len(rows), -1))
        return out


class _Survey(Sink):
    """Phase 1. `firsts` has the first cell of each piece, for each of this rank's blocks."""

    cell_bytes = _CELL_BYTES

    def __init__(self, lattice: Lattice, records: Draft, holes: bool) -> None:
        self._lattice, self._records, self._holes = lattice, records, holes
        self.firsts: list[tuple[int, Array]] = []

    def write(self, region: Region, values: Array) -> None:
        lattice, own, shape = self._lattice, whole(values.shape), self._lattice.tiling.shape
        number, flags = int(lattice.tiling.numbers(region)[0]), np.zeros(lattice.padded, bool)
        if values.dtype == bool:
            values = values.view(np.uint8)  # NumPy would compare it as 64-bit numbers.
        (np.equal if self._holes else np.not_equal)(values, 0, out=flags[own])
        words = _bits.packed(flags)
        pieces, record = _Pieces(lattice, words), np.zeros(lattice.record, np.int32)
        corner = [part.start for part in region]
        firsts = np.ravel_multi_index(tuple(map(np.add, pieces.first_cells(), corner)), shape)
        colours, record[lattice.bits] = pieces.of_run.astype(np.int32), words.view(np.int32)
        for (axis, high), place in lattice.faces.items():
            face = pieces.painted(_face(own, axis, high), colours, -1)
            record[place][: face.size] = face.ravel()
        for axis in np.flatnonzero(lattice.offsets.any(0)).tolist() if self._holes else ():
            for high in (False, True):
                if _face(region, axis, high)[axis] == _face(whole(shape), axis, high)[axis]:
                    face = pieces.painted(_face(own, axis, high), colours, -1)
                    firsts[face[face >= 0]] = _OUTSIDE
        self._records.write((slice(number, number + 1), slice(0, len(record))), record[None])
        self.firsts.append((number, firsts))


def _united(job: Job, lattice: Lattice, records: Source, starts: Array) -> Array:
    """Phase 2. Collective. A forest of all pieces, of which block n has those from `starts[n]` on."""
    tiling, forest, lock = lattice.tiling, np.arange(starts[-1]), threading.Lock()

    def face_of(number: int, axis: int, high: bool) -> Array:
        face, start = _face(tiling[number], axis, high), lattice.faces[axis, high].start
        found = records.peek((slice(number, number + 1), slice(start, start + cells(face))))
        return found.reshape(extent(face))

    def join(number: int) -> None:
        for axis in lattice.seams:
            face, own = _face(tiling[number], axis, True), face_of(number, axis, True)
            for offset in lattice.offsets[lattice.offsets[:, axis] == 1].tolist():
                moved = tuple(slice(a.start + n, a.stop + n) for a, n in zip(face, offset, strict=True))
                sides = zip(moved, tiling.shape, strict=True)
                reached = tuple(slice(max(part.start, 0), min(part.stop, length)) for part, length in sides)
                for other, theirs, ours in tiling.pieces(reached) if cells(reached) else ():
                    here, there = own[relative(reached, moved)][ours], face_of(other, axis, False)[theirs]
                    touch = (here | there) >= 0
                    pairs = (
                        starts[n] + x[touch].astype(np.int64) for n, x in ((number, here), (other, there))
                    )
                    with lock:
                        _bits.unite(forest, *pairs)

    def merge(forest: Array, other: Array) -> Array:
        forest, children = np.require(forest, None, "W"), np.flatnonzero(forest != other)
        _bits.unite(forest, children, other[children])
        return forest

    if not lattice.seams:
        return forest
    job.deal(join, range(len(tiling)), job.threads)
    return np.require(job.group.fold(forest, merge), None, "W")


class Components(NamedTuple):
    """All that phase 4 needs, the same on every rank."""

    lattice: Lattice
    records: Source
    starts: Array
    """The first piece of each block."""
    of_piece: Array
    firsts: Array
    """The first cell of each component."""

    def labels(self, dtype: np.dtype[Any]) -> Array:
        """Phase 3. SciPy's number for each piece."""
        numbers = np.empty(len(self.firsts), dtype)
        numbers[np.argsort(self.firsts, kind="stable")] = np.arange(1, len(numbers) + 1, dtype=dtype)
        return numbers[self.of_piece]

    def enclosed(self) -> Array:
        """Whether each piece belongs to a hole."""
        return np.asarray((self.firsts != _OUTSIDE)[self.of_piece])


def find_components(job: Job, source: Source, chunks: Shape, offsets: Array, holes: bool) -> Components:
    """Collective. Those of the nonzero cells; or with `holes`, those of the zeros."""
    shape, blocks = source.layout.shape, component_blocks(source.layout.shape, chunks)
    lattice = Lattice(shape, blocks, offsets)
    size, dtype = (len(lattice.tiling), lattice.record), np.dtype(np.int32)
    draft = job.scratch.draft(job.group, Layout(size, dtype, (1, lattice.record), dtype.type(0)))
    survey = _Survey(lattice, draft, holes)
    with job.with_scratch(job.scratch.nested()) as inner:
        run(inner, source, blocks, survey)
    records, by_block = Interim(draft), dict(job.group.fold(survey.firsts, operator.add))
    survey.firsts.clear()
    starts = np.cumsum([0, *(len(by_block[number]) for number in range(size[0]))])
    cells_first = np.concatenate([by_block.pop(number) for number in range(size[0])])
    forest = _united(job, lattice, records, starts)
    firsts = cells_first[_bits.number_trees(forest)]
    np.minimum.at(firsts, forest, cells_first)
    return Components(lattice, records, starts, forest, firsts)


class Painted(Derived):
    """Phase 4. `colours` has a value for each piece, and all other cells are `background`."""

    cell_bytes = _CELL_BYTES

    def __init__(self, found: Components, layout: Layout, colours: Array, background: int) -> None:
        super().__init__([found.records], layout)
        self._lattice, self._starts = found.lattice, found.starts
        self._colours, self._background = colours, background

    def blocks(self, chunks: Shape) -> Shape:
        return self._lattice.tiling.tile

    def needs(self, region: Region) -> list[Need]:
        numbers = self._lattice.tiling.numbers(region).tolist()
        return [(0, (slice(number, number + 1), self._lattice.bits)) for number in numbers]

    def _paint(self, number: int, regions: Sequence[Region], records: Source) -> list[Array]:
        words = np.empty(self._lattice.bits.stop // 2, np.uint64)
        records.read_into((slice(number, number + 1), self._lattice.bits), words.view(np.int32)[None])
        pieces = _Pieces(self._lattice, words)
        colours = self._colours[self._starts[number] :].take(pieces.of_run)
        return [pieces.painted(region, colours, self._background) for region in regions]

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        out = self._room(region, out)
        for number, inner, outer in self._lattice.tiling.pieces(region):
            out[outer] = self._paint(number, [inner], inputs[0])[0]
        return out

    def parts(self, region: Region, inputs: Sequence[Source], losses: Losses, chunks: Shape | None) -> Parts:
        """Painting large chunks one by one saves the sink a copy."""
        if not (found := self._lattice.tiling.locate(region)):
            return super().parts(region, inputs, losses, chunks)
        block = self._lattice.tiling[found[0]]
        regions = list(cut(region, chunks)) if chunks and math.prod(chunks) >= 1 << 16 else [region]
        painted = self._paint(found[0], [relative(each, block) for each in regions], inputs[0])
        return list(zip(regions, painted, strict=True))

    def settings(self) -> object:
        return self._lattice.offsets.tolist(), self._background
