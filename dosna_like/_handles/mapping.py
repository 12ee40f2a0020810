"""The arguments of `map` and `apply`, and the source that they describe."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._engine.target import check_dtype
from dosna_like._grid import MIB, Halo, Shape, clip, grow
from dosna_like._handles import arguments
from dosna_like._handles.arguments import HaloLike, ShapeLike
from dosna_like._handles.writing import Options, chosen_chunks
from dosna_like._sources.blocks import LARGEST, halo_blocks
from dosna_like._sources.blockwise import Blocking, Blockwise, Casting, changed_axes
from dosna_like._sources.halo import BOUNDARIES
from dosna_like.storage import Layout, Source


class MapCall(NamedTuple):
    func: Callable[..., Any]
    halo: HaloLike
    boundary: str
    cval: Any
    blocks: ShapeLike | None
    with_region: bool
    shape: ShapeLike | None
    output: Options

    def source(self, call: str, sources: Sequence[Source], keep_type: bool = False) -> Blockwise:
        like, asked = sources[0].layout, self.output.get("dtype")
        shape = like.shape if self.shape is None else arguments.as_shape(self.shape)
        boundary = arguments.one_of(self.boundary, BOUNDARIES, "boundary")
        halo = arguments.as_halo(self.halo, len(like.shape), boundary)
        if self.blocks is not None:
            blocks = arguments.as_tile(self.blocks, like.shape, "blocks")
        else:
            blocks = self._default_blocks(like, shape, halo)
        blocking = Blocking.of(sources, blocks, halo, boundary, self.cval)
        layout = blocking.layout(like, shape, like.dtype if asked is None else check_dtype(np.dtype(asked)))
        layout = dataclasses.replace(layout, chunks=chosen_chunks(self.output, shape, layout.chunks))
        casting: Casting = "fitting" if asked is not None else "same_kind" if keep_type else "open"
        func = arguments.function(self.func, "func")
        return Blockwise(call, func, sources, blocking, layout, casting, self.with_region)

    def _default_blocks(self, like: Layout, shape: Shape, halo: Halo) -> Shape:
        """The chunks, but whole along axes that change, and large enough to carry the halo."""
        blocks, itemsize = like.chunks, like.dtype.itemsize
        if changed := changed_axes(like.shape, shape):
            blocks = clip([n if a in changed else blocks[a] for a, n in enumerate(like.shape)], like.shape)
            if math.prod(blocks) * itemsize > LARGEST:
                least = [n if axis in changed else 1 for axis, n in enumerate(blocks)]
                blocks = grow(tuple(least), blocks, 8 * MIB // itemsize)
        if not any(map(any, halo)):
            return blocks
        unit = chosen_chunks(self.output, shape, blocks) if shape == like.shape else blocks
        found = halo_blocks(like.shape, unit, itemsize, halo)
        return tuple(blocks[axis] if axis in changed else length for axis, length in enumerate(found))
