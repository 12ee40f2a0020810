"""Sources that call a user's function for each block."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dosna_like._graph.conversions import as_type, exact_scalar
from dosna_like._graph.derived import Need, Parts, derived_layout
from dosna_like._graph.halo import core, inside, read_broadcast, regions_with_halo
from dosna_like._graph.piecewise import TileByTile
from dosna_like.base.errors import BlockError
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import (
    MIB,
    Array,
    Halo,
    Region,
    Shape,
    at,
    cells,
    clip,
    cut,
    default_chunks,
    extent,
    padded,
    region_text,
    whole,
    with_axis,
)
from dosna_like.storage import Layout, Source

Casting: TypeAlias = Literal["open", "any", "fitting", "same_kind"]
"""How results come to the source's type. With "fitting", integers must fit, and "same_kind" also refuses
floats for integers. With "open" they stay as they are, and the type is a guess: only storing can use that."""
Follows: TypeAlias = tuple[int | None, ...]
"""For each axis of a result, the axis of the input that it is; None if it is new, or has another length."""
GROUP = MIB // 2
"""The bytes of tiny blocks that are read and written at once."""


class Blocking(NamedTuple):
    """How an array is cut into the arguments of a function."""

    shape: Shape
    blocks: Shape
    halo: Halo
    boundary: str = "none"
    cvals: Sequence[Any] = ()
    """One for each input."""

    @classmethod
    def of(cls, sources: Sequence[Source], blocks: Shape, halo: Halo, boundary: str, cval: Any) -> "Blocking":
        """The first source gives the shape; the others are broadcast to it."""
        shape = sources[0].layout.shape
        for number, own in enumerate(source.layout.shape for source in sources[1:]):
            pairs = zip(own[::-1], shape[::-1], strict=False)
            if len(own) > len(shape) or any(a not in (1, b) for a, b in pairs):
                raise ValueError(f"inputs[{number}] has shape {own}, which cannot be broadcast to {shape}")
        pads = boundary == "constant" and any(map(any, halo))
        cvals = [exact_scalar(cval, source.layout.dtype, "cval") if pads else None for source in sources]
        return cls(shape, blocks, halo, boundary, cvals)

    def depth(self, region: Region) -> Halo:
        return inside(region, self.halo, self.shape) if self.boundary == "none" else self.halo

    def read(self, sources: Sequence[Source], region: Region) -> list[Array]:
        """Arrays that the function may change."""
        return [
            read_broadcast(source, self.shape, region, self.depth(region), self.boundary, cval)
            for source, cval in zip(sources, self.cvals, strict=True)
        ]

    def layout(self, like: Layout, shape: Shape, dtype: np.dtype[Any], follows: Follows) -> Layout:
        """Of a result. Raises unless each axis that it changes or drops is whole in every block."""
        blocks = self.result_blocks(shape, follows)
        if follows == tuple(range(len(self.shape))) and not self.crosses(like.chunks):
            return derived_layout(like, shape, dtype, like.chunks)
        for axis in sorted(set(range(len(self.shape))) - set(follows)):
            if self.blocks[axis] < self.shape[axis] or any(self.halo[axis]):
                raise ValueError(
                    f"shape={shape} changes or drops axis {axis} of {self.shape}, so each block must hold "
                    "all of that axis, with no halo; pass -1 for it in blocks=, and 0 in halo="
                )
        fits = math.prod(blocks) * dtype.itemsize <= 16 * MIB
        return derived_layout(like, shape, dtype, blocks if fits else default_chunks(blocks, dtype.itemsize))

    def crosses(self, chunks: Shape) -> bool:
        """Whether the blocks and the chunks each hold an axis whole that the others cut."""
        in_blocks, in_chunks = (
            {axis for axis, length in enumerate(self.shape) if tile[axis] >= length}
            for tile in (self.blocks, chunks)
        )
        return bool(in_blocks - in_chunks and in_chunks - in_blocks)

    def result_blocks(self, shape: Shape, follows: Follows) -> Shape:
        return clip([n if a is None else self.blocks[a] for a, n in zip(follows, shape, strict=True)], shape)


def followed_axes(old: Shape, new: Shape, axes: Sequence[int] | None = None) -> Follows:
    """With `axes`, which ascend, only those may change, also in number. Else axes correspond by position."""
    places: list[int | None] = [*range(len(old)), *[None] * (len(new) - len(old))][: len(new)]
    if axes and len(new) != len(old):
        count, others = len(axes) + len(new) - len(old), [a for a in range(len(old)) if a not in axes]
        if count > 0 and axes[-1] - axes[0] >= len(axes):
            raise ValueError(
                f"shape={new} changes the number of axes={tuple(axes)}, so they must be neighbours"
            )
        places = [*others[: axes[0]], *[None] * count, *others[axes[0] :]][: len(new)]
    follows = tuple(a if a is not None and old[a] == n else None for a, n in zip(places, new, strict=True))
    if axes is not None and (lost := sorted(set(range(len(old))) - {*axes, *follows})):
        raise ValueError(
            f"shape={new} changes or drops axis {lost[0]} of {old}, which is not among axes={tuple(axes)}"
        )
    return follows


def called(func: Callable[..., Any], region: Region, /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function for a block."""
    try:
        return func(*args, **kwargs)
    except Exception as error:
        raise BlockError(f"block {region_text(region)}") from error


def check_one_type(call: str, found: np.dtype[Any], other: np.dtype[Any], block: Region) -> None:
    """For results whose type was left to the first of them."""
    if found.newbyteorder("=") != other.newbyteorder("="):
        raise TypeError(
            f"{call} gave {found} for block {region_text(block)}, but {other} for another; "
            "return one type, or pass dtype="
        )


class Blockwise(TileByTile):
    """`func(*blocks)`, with `region=` if `with_region`. Without inputs, it is `func(region)`."""

    local, rereads, tolerated = True, True, 2.0

    def __init__(
        self,
        call: str,
        func: Callable[..., Any],
        inputs: Sequence[Source],
        blocking: Blocking,
        layout: Layout,
        casting: Casting = "any",
        with_region: bool = False,
        follows: Follows | None = None,
    ) -> None:
        self._call, self._func, self._blocking = call, func, blocking
        self.casting, self._with_region = casting, with_region
        unchanged = tuple(range(len(blocking.shape)))
        self._follows = unchanged if follows is None else follows
        self.reshapes = self._follows != unchanged
        settings = blocking, layout.shape, self._follows, with_region, casting == "open"
        super().__init__(inputs, layout, blocking.result_blocks(layout.shape, self._follows), settings)
        self.decodes, self.overlaps = True, any(map(any, blocking.halo))

    def work_bytes(self, region: Region) -> int:
        """One block's arguments."""
        blocking = self._blocking
        itemsize = sum(each.layout.dtype.itemsize for each in self.inputs)
        return math.prod(padded(blocking.blocks, blocking.halo)) * itemsize

    def _block_of(self, region: Region) -> Region:
        """The part of the inputs from which whole blocks of the result come."""
        parts = dict(zip(self._follows, region, strict=True))
        return tuple(parts.get(axis, part) for axis, part in enumerate(whole(self._blocking.shape)))

    def reads(self, tiles: Region) -> Iterator[Need]:
        shape, _, halo, boundary, _ = self._blocking
        block = self._block_of(tiles)
        for number, source in enumerate(self.inputs if cells(block) else ()):
            for part in regions_with_halo(source.layout.shape, block, halo, [boundary] * len(shape)):
                yield number, part

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        out[...] = self.tile_values(tile, inputs)

    def tile_values(self, tile: Region, inputs: Sequence[Source]) -> Array:
        block = self._block_of(tile)
        return self._result(self._blocking.read(inputs, block), block, extent(tile))

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        """One block goes to the sink as the function gave it, though the function may reuse that array."""
        if (found := self.tiles.locate(region)) and self.tiles[found[0]] == region:
            return [(region, self.tile_values(region, inputs))]
        if cells(region) <= GROUP and not self.reshapes and self.tiles.aligned(region):
            return [(region, self._group(region, inputs))]
        return super().parts(region, inputs, chunks)

    def _group(self, region: Region, inputs: Sequence[Source]) -> Array:
        """Whole blocks, from one read of each input."""
        blocking, depths = self._blocking, self._blocking.depth(region)
        arrays, out = blocking.read(inputs, region), None
        axes = []
        for axis, (part, (lead, _)) in enumerate(zip(region, depths, strict=True)):
            sides = []
            for (own,) in cut((part,), blocking.blocks[axis : axis + 1]):
                before, after = blocking.depth(with_axis(region, axis, own))[axis]
                start, stop = own.start - part.start, own.stop - part.start
                with_halo = slice(lead + start - before, lead + stop + after)
                sides.append((own, slice(start, stop), with_halo, stop - start))
            axes.append(sides)
        for sides_of_block in itertools.product(*axes):
            block, place, held, sizes = zip(*sides_of_block, strict=True)
            values = self._result([array[held].copy() for array in arrays], block, sizes)
            out = np.empty(extent(region), values.dtype) if out is None else out
            if values.dtype != out.dtype:
                check_one_type(self._call, values.dtype, out.dtype, block)
            out[place] = values
        assert out is not None
        return out

    def _result(self, arrays: list[Array], block: Region, sizes: Shape) -> Array:
        more = {"region": block} if self._with_region else {}
        arguments: Sequence[object] = arrays if arrays else [block]
        values = called(self._func, block, *arguments, **more)
        if type(values) is not np.ndarray or values.shape != sizes:
            around = self._blocking.depth(block)
            depth = tuple((0, 0) if axis is None else around[axis] for axis in self._follows)
            values = self._checked(values, block, [sizes, padded(sizes, depth)])
            values = values if values.shape == sizes else at(values, core(whole(sizes), depth))
        return self._converted(values, block)

    def _checked(self, result: Any, block: Region, shapes: list[Shape]) -> Array:
        got, where = f"{self._call} got", f"for block {region_text(block)}"
        if result is None:
            raise TypeError(f"{got} None {where}; the function must return the block")
        if isinstance(result, np.ma.MaskedArray):
            raise TypeError(f"{got} a masked array, which would lose its mask; return its .filled(value)")
        if (values := np.asarray(result)).shape not in shapes:
            wanted = f"{shapes[0]}" + (f", or {shapes[1]} with its halo" if shapes[1] != shapes[0] else "")
            raise ValueError(f"{got} shape {values.shape} {where}; expected {wanted}")
        return values

    def _converted(self, values: Array, block: Region) -> Array:
        dtype = self.layout.dtype
        if values.dtype == dtype or self.casting == "open":
            return values
        found = f"{self._call} gave {values.dtype} for block {region_text(block)}"
        # NumPy counts cutting text short as a cast within one kind.
        rule: Any = "safe" if dtype.kind == "S" else "same_kind"
        if self.casting != "any" and values.dtype.kind in "iu" and dtype.kind in "iub":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if int(values.min()) < low or int(values.max()) > high:
                raise ValueError(
                    f"{found} with values from {values.min()} to {values.max()}, which do not fit {dtype}; "
                    "clip them, or pass a wider dtype="
                )
        elif self.casting == "same_kind" and not np.can_cast(values.dtype, dtype, rule):
            raise TypeError(f"{found}, which {dtype} cannot hold; convert the result, or pass dtype=")
        return as_type(values, dtype)

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [Dimension() if axis is None else inputs[0][axis] for axis in self._follows]

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        whole = inputs[0] if inputs and not self._blocking.crosses(self.inputs[0].layout.chunks) else set()
        return {place for place, axis in enumerate(self._follows) if axis is None or axis in whole}

    def functions(self) -> Sequence[Callable[..., Any]]:
        return [self._func]
