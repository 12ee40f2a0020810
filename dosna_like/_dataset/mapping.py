"""The arguments of `map` and `apply`, and the source that they describe."""

import dataclasses
import math
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from dosna_like._dataset import arguments, history
from dosna_like._dataset.arguments import HaloLike, ShapeLike
from dosna_like._dataset.slots import Step
from dosna_like._dataset.writing import Options, chosen_chunks
from dosna_like._execute.target import check_dtype
from dosna_like._graph.blocks import LARGEST
from dosna_like._graph.blockwise import Blocking, Blockwise, Casting, followed_axes
from dosna_like._graph.derived import whole_axes
from dosna_like._graph.halo import BOUNDARIES
from dosna_like._plan.blocks import in_groups, map_blocks
from dosna_like.base import host
from dosna_like.base.grid import Halo, Shape, padded, size_text
from dosna_like.storage import Layout, Source


class MapCall(NamedTuple):
    func: Callable[..., Any]
    halo: HaloLike
    boundary: str
    cval: Any
    blocks: ShapeLike | None
    with_region: bool
    shape: ShapeLike | None
    axes: ShapeLike | None
    output: Options

    def step(self, verb: str, *arrays: object, inputs: object = ()) -> Step:
        """For a history. It shows the arguments that do not have their default."""
        defaults = dict(halo=0, boundary="reflect", cval=0, with_region=False, output=self.output)
        others = inputs if isinstance(inputs, tuple | list) else ()
        return history.call(verb, [*arrays, *others], history.changed(self._asdict(), defaults))

    def source(self, call: str, sources: Sequence[Source], in_place: bool = False) -> Blockwise:
        like, asked = sources[0].layout, self.output.get("dtype")
        shape = like.shape if self.shape is None else arguments.as_shape(self.shape)
        boundary = arguments.one_of(self.boundary, BOUNDARIES, "boundary")
        halo = arguments.as_halo(self.halo, len(like.shape), boundary)
        axes = None if self.axes is None else arguments.as_axes(self.axes, len(like.shape))
        follows = followed_axes(like.shape, shape, axes)
        if self.blocks is None:
            changed = set(range(len(like.shape))) - set(follows)
            whole = changed.union(whole_axes(sources[0]) if axes is None else axes)
            chunks = chosen_chunks(self.output, shape, ()) if shape == like.shape else ()
            blocks = default_blocks(call, like, whole, halo, chunks)
        else:
            blocks = arguments.as_tile(self.blocks, like.shape, "blocks")
            for axis in (axis for axis in axes or () if blocks[axis] < like.shape[axis]):
                raise ValueError(f"blocks={self.blocks} cuts axis {axis}, which axes={self.axes} needs whole")
        blocking = Blocking.of(sources, blocks, halo, boundary, self.cval)
        dtype = like.dtype if asked is None else check_dtype(np.dtype(asked))
        layout = blocking.layout(like, shape, dtype, follows)
        casting: Casting = "fitting" if asked is not None else "same_kind" if in_place else "open"
        func = arguments.function(self.func, "func")
        source = Blockwise(call, func, sources, blocking, layout, casting, self.with_region, follows)
        chunks = like.chunks if in_place else layout.chunks
        if chunks != like.chunks and not source.reshapes:  # The blocks turn the data.
            chunks = in_groups(chunks, source)
        source.layout = dataclasses.replace(layout, chunks=chosen_chunks(self.output, shape, chunks))
        return source


def default_blocks(call: str, like: Layout, whole: Set[int], halo: Halo, output_chunks: Shape = ()) -> Shape:
    """Raises if the whole axes make them too large."""
    blocks = map_blocks(like, whole, halo, output_chunks)
    nbytes = math.prod(padded(blocks, halo)) * like.dtype.itemsize
    if whole and nbytes > LARGEST and 2 * nbytes > (free := host.rank_memory()):
        raise MemoryError(
            f"{call} keeps the axes {tuple(sorted(whole))} of {like.shape} whole, so a block takes "
            f"{size_text(nbytes)}, and its result as much; this rank has {size_text(free)} of memory. "
            "Pass blocks= or a smaller halo, or in a map name in axes= only the axes that must be whole"
        )
    return blocks
