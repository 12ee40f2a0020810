"""What `map` hands a function does not depend on the size of the data."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.testing._examples import assert_same, values
from tests.support import given_on_all_ranks


def frames(shape, chunks=(1, -1, -1)):
    return dn.asdataset(np.broadcast_to(np.uint16(1), shape), chunks=chunks)


def block_of(source, **how):
    return source.map(np.copy, dtype="u2", **how)._slot.get()._blocking.blocks


@pytest.mark.parametrize("side", [64, 1024, 2048, 4096])
@pytest.mark.parametrize("halo", [0, (5, 0, 0), 3, (0, 40, 40)])
def test_frames_stay_whole_with_any_halo(side, halo):
    assert block_of(frames((300, side, side)), halo=halo)[1:] == (side, side)


def test_the_function_gets_whole_frames():
    seen = []
    result = frames((12, 2048, 2048)).map(lambda b: seen.append(b.shape) or b, halo=(5, 0, 0), dtype="u2")
    assert result[0, 0, 0] == 1 and {shape[1:] for shape in seen} == {(2048, 2048)}


STEPS = {
    "pad": lambda e: np.pad(e, ((0, 0), (8, 8), (8, 8))),
    "pad all": lambda e: np.pad(e, 8, "reflect") * 2,
    "pad and flatten": lambda e: np.pad(e, ((0, 0), (8, 8), (8, 8))).reshape(len(e), -1),
    "crop": lambda e: np.pad(e, 8).lazy[3:, 5:-5:2, ::-1],
    "stitch": lambda e: np.concatenate([e, frames(e.shape).expr], 2),
    "join": lambda e: np.concatenate([e, frames(e.shape).expr]),
    "stack": lambda e: np.stack([frames(e.shape[1:], -1).expr for _ in range(90)]),
    "zoom": lambda e: ndimage.zoom(e, zoom=(1, 1.5, 1.5), order=1),
    "rotate": lambda e: ndimage.rotate(e, angle=30, axes=(1, 2), order=1),
    "bin": lambda e: ndimage.downsample(e, factors=(1, 3, 3)),
    "filter": lambda e: ndimage.gaussian_filter(np.pad(e, 1), sigma=1),
    "array first": lambda e: np.broadcast_to(np.float32(2), e.shape) - e,
    "turn frames": lambda e: np.swapaxes(e, 1, 2),
    "map": lambda e: e.map(np.copy, dtype="f8", shape=(len(e), 4000, 4000)),
}


@pytest.mark.parametrize("step", STEPS)
def test_frames_stay_whole_after_a_lazy_step(step):
    lazy = STEPS[step](frames((90, 2048, 2048)).expr)
    blocks = block_of(lazy)
    assert blocks[1:] == lazy.shape[1:] and blocks[0] < 10


@pytest.mark.collective
def test_reduce_gets_whole_frames():
    padded = np.pad(frames((3, 30, 30)).expr, ((0, 0), (8, 8), (8, 8)))
    assert padded.reduce(lambda block: {block.shape}, set.union) == {(1, 46, 46)}


def test_sinograms_are_whole_or_the_error_names_axes():
    sinograms = frames((18010, 2160, 2560)).transpose(1, 0, 2)
    for how in ({}, {"shape": (2160, 2560, 2560)}):
        with pytest.raises(MemoryError, match=r"keeps the axes \(0, 1, 2\).*axes="):
            block_of(sinograms, **how)
        assert block_of(sinograms, axes=(1, 2), **how) == (1, 18010, 2560)
    assert block_of(sinograms, axes=()) == sinograms.chunks


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    first = draw(st.integers(0, len(shape) - 1))
    axes = tuple(range(first, draw(st.integers(first + 1, len(shape)))))
    new = tuple(draw(st.lists(st.integers(1, 6), max_size=3)))
    return tuple(shape), [draw(st.integers(1, n)) for n in shape], axes, new, draw(st.integers(0, 2))


@pytest.mark.collective
@given_on_all_ranks(cases())
def test_the_named_axes_may_change_in_length_and_number(pool, case):
    shape, chunks, axes, new, depth = case
    data, before, after = values(shape, "i4"), axes[0], len(shape) - axes[-1] - 1
    ramp = np.arange(np.prod(new, dtype=int)).reshape(new + (1,) * after)

    def func(block):
        total = block.sum(axes)
        return np.expand_dims(total, tuple(range(before, before + len(new)))) + ramp

    halo = [0 if axis in axes else depth for axis in range(len(shape))]
    x = pool.create_dataset("x", data=data, chunks=chunks, overwrite=True)
    how = dict(axes=axes, shape=func(data).shape, halo=halo)
    assert_same(x.map(func, "y", overwrite=True, **how)[...], np.asarray(func(data)))
    assert_same(x.map(func, dtype="i8", **how)[...], np.asarray(func(data)))


@pytest.mark.collective
def test_axes_that_lie_apart_and_their_geometry(pool):
    data = values((4, 5, 6), "i4")
    x = pool.create_dataset("x", data=data, chunks=2, geometry=dn.Geometry("zyx", scale=(3, 2, 1)))
    line = x.map(lambda block: block.max((0, 2)), "line", axes=(0, -1), shape=5)
    assert_same(line[...], data.max((0, 2)))
    assert (line.geometry.names, line.geometry.scale) == (("y",), (2,))
    x.apply(lambda block: block[::-1], axes=0)
    assert_same(x[...], data[::-1])
    for how, words in [
        (dict(axes=(0, 2), shape=(5, 1)), "must be neighbours"),
        (dict(axes=0, shape=(4, 5, 7)), r"axis 2 of \(4, 5, 6\), which is not among axes"),
        (dict(axes=0, blocks=2), "cuts axis 0"),
        (dict(axes=(1, 1)), "repeated axis"),
        (dict(axes=3), "out of bounds"),
    ]:
        with pytest.raises(ValueError, match=words):
            x.map(np.copy, "y", **how)
