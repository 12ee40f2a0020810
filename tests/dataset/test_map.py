"""map, apply and generate."""

import threading

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._plan.blocks import blocks_for
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from tests.support import given_on_all_ranks

pytestmark = pytest.mark.collective
PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


@st.composite
def stencils(draw):
    shape = draw(_examples.shapes(1, 6).filter(lambda shape: len(shape) < 4))
    other = tuple(draw(st.sampled_from([length, 1])) for length in shape)[draw(st.integers(0, len(shape))) :]
    depth = st.sampled_from([1, 0, 2, 3, 13])
    options = {
        "halo": [draw(st.tuples(depth, depth)) for _ in shape],
        "boundary": draw(st.sampled_from([*PADDING, "constant", "none"])),
        "blocks": draw(st.none() | _examples.tiles(shape)),
        "chunks": draw(_examples.tiles(shape)),
        "compression": draw(st.sampled_from([None, "lz4"])),
    }
    return shape, draw(_examples.tiles(shape)), other, draw(_examples.tiles(other)), options


@given_on_all_ranks(stencils(), 0.6)
def test_blocks_arrive_once_with_their_halos_and_inputs(pool, example):
    shape, chunks, other_shape, other_chunks, options = example
    array, other, seen = values(shape, "i4"), values(other_shape, "f8", 1), []
    dataset = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    second = pool.create_dataset("y", data=other, chunks=other_chunks, compression="gzip", overwrite=True)

    def expected(full, region):
        halo, boundary = options["halo"], options["boundary"]
        if boundary == "none":
            return full[
                tuple(slice(max(0, s.start - a), s.stop + b) for s, (a, b) in zip(region, halo, strict=True))
            ]
        how = {"constant_values": 5} if boundary == "constant" else {"mode": PADDING[boundary]}
        places = tuple(slice(s.start, s.stop + sum(depth)) for s, depth in zip(region, halo, strict=True))
        return np.pad(full, halo, **how)[places]

    def check(block, from_dataset, from_array, *, region):
        assert_same(block, expected(array, region))
        assert_same(from_dataset, expected(np.broadcast_to(other, shape), region))
        assert_same(from_array, from_dataset)
        seen.append(region)
        block *= 2
        return block + from_dataset

    result = dataset.map(
        check, "z", inputs=[second, other], cval=5, with_region=True, overwrite=True, **options
    )
    assert_same(result[...], 2 * array + other)
    assert_same(dataset[...], array)
    assert result.chunks == tuple(map(min, options["chunks"], shape))
    counts = np.zeros(shape, int)
    for region in seen:
        counts[region] += 1
    assert (sum(from_all_ranks(counts)) == 1).all()


def test_edge_blocks_have_their_true_size(pool):
    fives = pool.create_dataset("x", data=np.full((7, 5), 5.0), chunks=4)
    assert not fives.map(lambda block: block - block.mean(), "y")[...].any()
    assert fives.map(lambda block: np.full_like(block, block.size), "z")[::6, ::4].tolist() == [
        [16, 4],
        [12, 3],
    ]


def test_the_result_has_the_type_that_the_function_returns(pool):
    counts = pool.create_dataset(
        "x", data=np.arange(7, dtype="u2"), chunks=2, fillvalue=3, compression="zstd"
    )
    halves = counts.map(lambda block: block / 2, "halves")
    assert_same(halves[:], np.arange(7) / 2)
    assert (halves.chunks, halves.fillvalue, halves.compression) == ((2,), 3, "zstd")
    assert_same(counts.map(lambda block: block > 2, "mask")[:], np.arange(7) > 2)
    assert_same(counts.map(lambda block: block / 2, "cut", dtype="u1")[:], np.arange(7, dtype="u1") // 2)
    with pytest.raises(TypeError, match="return one type, or pass dtype="):
        counts.map(lambda block: block / 2 if block[0] == 6 else block, "mixed")
    assert "mixed" not in pool


def test_apply_keeps_the_type_or_raises(pool):
    dataset = pool.create_dataset("x", data=np.arange(6, dtype="u1"), chunks=2)
    with pytest.raises(TypeError, match=r"float64 .* which uint8 cannot hold"):
        dataset.apply(lambda block: block / 2)
    with pytest.raises(ValueError, match="do not fit uint8"):
        dataset.apply(lambda block: block.astype(int) * 52)
    dataset.apply(lambda block: block.astype(int) * 51)
    assert_same(dataset[:], np.arange(6, dtype="u1") * 51)
    dataset.apply(lambda block: block / 2, dtype="f4")
    assert_same(dataset[:], np.arange(6, dtype="f4") * 25.5)


def test_the_halos_of_apply_see_the_old_values(pool):
    dataset = pool.create_dataset("x", data=np.arange(9), chunks=1)
    dataset.apply(lambda block: block[:-2] + block[2:], halo=1, boundary="constant", blocks=1)
    assert dataset[:].tolist() == [1, 2, 4, 6, 8, 10, 12, 14, 7]


def test_a_failure_names_rank_block_and_cause_on_every_rank(pool):
    class Unpicklable(Exception):
        def __init__(self, text, lock):
            super().__init__(text)
            self.lock = lock

    def fail(block, region):
        if region[0].start == 10:
            raise Unpicklable("bad frame", threading.Lock())
        return block

    with pytest.raises(dn.CollectiveError) as caught:
        pool.create_dataset("x", (12, 3), chunks=2).map(fail, "flat", blocks=(2, -1), with_region=True)
    last, text = dn.mpi_size() - 1, str(caught.value)
    assert text.startswith(f"rank {last} failed in map('flat') on block [10:12, 0:3]: ")
    assert "Unpicklable: bad frame" in text and ", in fail\n" in text
    assert isinstance(caught.value.__cause__, Unpicklable) == (dn.mpi_rank() == last)
    assert set(from_all_ranks(text)) == {text} and list(pool) == ["x"]


@pytest.mark.parametrize(
    ("func", "options", "error", "words"),
    [
        (lambda block: None, {}, TypeError, "must return the block"),
        (np.sum, {}, ValueError, r"got shape \(\) for block"),
        (3, {}, TypeError, "func must be a function"),
        (abs, {"halo": -1}, ValueError, "at least 0"),
        (abs, {"halo": (1, 1)}, ValueError, "2 entries, but there are 1 axes"),
        (abs, {"boundary": "edge"}, ValueError, "boundary must be one of"),
        (
            abs,
            {"halo": 1, "boundary": "constant", "cval": -1},
            ValueError,
            "cval=-1 is not a value of type uint8",
        ),
        (abs, {"chunk": 2}, TypeError, "did you mean 'chunks'"),
        (np.add, {"inputs": [np.ones(3)]}, ValueError, "cannot be broadcast"),
        (np.add, {"inputs": np.ones(4)}, TypeError, "inputs must be a list"),
        (lambda block: dn.mpi_barrier(), {}, dn.CollectiveError, "is collective, so it cannot be called"),
    ],
)
def test_mistakes_are_named(pool, func, options, error, words):
    with pytest.raises(error, match=words):
        pool.create_dataset("x", 4, "u1", chunks=2).map(func, "y", **options)
    assert list(pool) == ["x"]


def test_blocks_that_cannot_fit_are_refused_before_any_work(disk):
    huge = disk.create_dataset("huge", (1 << 18, 1 << 18), chunks=1 << 13, compression="lz4")
    with pytest.raises(
        MemoryError, match=r"GiB for each block of \(262144, 262144\).* choose smaller blocks"
    ):
        huge.map(pytest.fail, "x", blocks=-1)
    assert list(disk) == ["huge"] and disk.cleanup() == []


def test_a_dataset_without_a_pool_needs_one(pool):
    loose = dn.asdataset(np.arange(4))
    with pytest.raises(ValueError, match="needs pool="):
        loose.map(abs, "x")
    with pytest.raises(dn.ReadOnlyError, match="not in a pool"):
        loose.apply(abs)
    assert loose.map(np.negative, "x", pool=pool)[:].tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("blocks", [None, (3, -1), (5, 2)])
def test_generate_bins_another_dataset(pool, blocks):
    array = values((14, 8), "f8")
    source = pool.create_dataset("x", data=array, chunks=3)

    def binned(region):
        block = source[tuple(slice(2 * part.start, 2 * part.stop) for part in region)]
        return block.reshape(len(block) // 2, 2, -1, 2).mean((1, 3))

    result = pool.generate("y", (7, 4), "f4", binned, blocks=blocks, chunks=2, compression="gzip")
    assert_same(result[...], array.reshape(7, 2, 4, 2).mean((1, 3)).astype("f4"))
    assert result.chunks == (2, 2)


def test_one_bar_from_rank_0_counts_the_whole_job(folder, capsys):
    for progress in (None, False, True):
        with dn.Cluster(folder / str(progress), progress=progress) as cluster:
            cluster.create_pool("p").generate("x", 24, "f4", lambda region: [0.0], chunks=1)
        shown = capsys.readouterr().err
        assert (
            "generate('x'): 100%" in shown and "24/24" in shown
            if progress and dn.mpi_is_root()
            else not shown
        )


@pytest.mark.parametrize("change", ["input", "blocks", "shape"])
def test_resuming_refuses_a_changed_job(pool, change):
    dataset = pool.create_dataset("x", data=np.arange(12), chunks=2)
    with pytest.raises(dn.CollectiveError):
        dataset.map(lambda block: block + 1 // int(block[0] - 10), "y", resume=True)
    if change == "input" and dn.mpi_is_root():
        dataset[5] = -1
    source = dataset.lazy[:10] if change == "shape" else dataset
    with pytest.raises(ValueError, match=f"cannot resume map\\('y'\\): the .*{change}.* changed"):
        source.map(abs, "y", blocks=4 if change == "blocks" else None, resume=True)
    assert len(pool.cleanup()) == 1
    assert_same(source.map(abs, "y", resume=True)[:], abs(source[:]))


@pytest.mark.collective
@pytest.mark.parametrize("boundary", ["none", "wrap", "constant"])
def test_tiny_blocks_go_in_groups_and_keep_their_meaning(pool, monkeypatch, boundary):
    x = pool.create_dataset("x", data=np.arange(23 * 17).reshape(23, 17), chunks=(2, 3))

    def func(block, row, region):
        assert block.flags.c_contiguous
        result = block * 0.5 + block.sum() + row + 1000 * region[0].start + region[1].stop
        block[...] = -1
        return result

    how = {"inputs": [np.arange(17)], "halo": [(1, 3), (2, 0)], "boundary": boundary, "with_region": True}
    expected = x.map(func, "single", **how)[...]
    monkeypatch.setattr("dosna_like._plan.blocks._FEWEST_GROUPS", 4)
    assert blocks_for(x.map(np.negative, dtype="i8")._slot.get(), x.chunks) == (6, 17)
    assert_same(x.map(func, "grouped", **how)[...], expected)
    with pytest.raises(TypeError, match="return one type"):
        x.map(lambda block: block * (1.0 if block[0, 0] == 3 else 1), "mixed")


@pytest.mark.collective
def test_blocks_that_turn_the_data_become_its_chunks(pool, monkeypatch):
    data = np.arange(6 * 8 * 10.0).reshape(6, 8, 10)
    frames = pool.create_dataset("frames", data=data, chunks=(1, -1, -1))
    stored = frames.map(np.negative, "stored", blocks=(-1, 1, -1))
    lazy = frames.map(np.negative, blocks=(-1, 1, -1), dtype=float)
    for turned in (stored, lazy):
        assert turned.chunks == (6, 1, 10) and (turned[...] == -data).all()
        assert turned.reduce(lambda block: {block.shape}, set.union) == {(6, 1, 10)}
    assert frames.map(np.negative, "asked", blocks=(-1, 1, -1), chunks=frames.chunks).chunks == (1, 8, 10)
    assert frames.map(np.negative, "cut", blocks=(2, 4, -1)).chunks == (1, 8, 10)
    assert frames.apply(np.negative, blocks=(-1, 1, -1)).chunks == (1, 8, 10)
    monkeypatch.setattr("dosna_like._plan.blocks._FEWEST_GROUPS", 16)
    lines = frames.map(np.negative, "lines", blocks=(-1, 1, 1))
    assert lines.chunks == (6, 1, 5) and (lines[...] == data).all()
