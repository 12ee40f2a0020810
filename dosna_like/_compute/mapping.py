"""Recipes that call a user's function for each block."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dosna_like._compute.engine import Recipe
from dosna_like._compute.halo import core, inside, read_broadcast
from dosna_like._compute.job import Job
from dosna_like._compute.output import exact_scalar
from dosna_like._grid import Array, Halo, Region, Shape, at, extent, padded, region_text
from dosna_like.storage import Source


def generating(job: Job, func: Callable[[Region], Any], blocks: Shape) -> Recipe:
    def compute(region: Region, inputs: Sequence[Source]) -> Array:
        return _as_block(job, job.user(func, region, region), region, [extent(region)])

    return Recipe(blocks, compute)


def mapping(
    job: Job,
    func: Callable[..., Any],
    sources: Sequence[Source],
    blocks: Shape,
    halo: Halo,
    boundary: str,
    cval: Any,
    with_region: bool,
) -> Recipe:
    """The first source gives the shape; the others are broadcast to it."""
    shape = sources[0].layout.shape
    for number, source in enumerate(sources[1:]):
        own = source.layout.shape
        if len(own) > len(shape) or any(
            a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(f"inputs[{number}] has shape {own}, which cannot be broadcast to {shape}")
    pads = boundary == "constant" and any(map(any, halo))
    cvals = [exact_scalar(cval, source.layout.dtype, "cval") if pads else None for source in sources]

    def compute(region: Region, inputs: Sequence[Source]) -> Array:
        depth = inside(region, halo, shape) if boundary == "none" else halo
        arrays = [
            read_broadcast(source, shape, region, depth, boundary, fill)
            for source, fill in zip(inputs, cvals, strict=True)
        ]
        sizes = extent(region)
        result = job.user(func, region, *arrays, **({"region": region} if with_region else {}))
        block = _as_block(job, result, region, [sizes, padded(sizes, depth)])
        return block if block.shape == sizes else at(block, core(region, depth))

    return Recipe(blocks, compute, sources, halo, repr((boundary, cvals, with_region)))


def _as_block(job: Job, result: Any, region: Region, shapes: list[Shape]) -> Array:
    if result is None:
        raise TypeError(
            f"{job.call} got None for block {region_text(region)}; the function must return the block"
        )
    if isinstance(result, np.ma.MaskedArray):
        raise TypeError(
            f"{job.call} got a masked array, which would lose its mask; return its .filled(value)"
        )
    block = np.asarray(result)
    if block.shape not in shapes:
        wanted = f"{shapes[0]}" + (f", or {shapes[-1]} with its halo" if shapes[-1] != shapes[0] else "")
        raise ValueError(
            f"{job.call} got shape {block.shape} for block {region_text(region)}; expected {wanted}"
        )
    return block
