"""Filters and maps without a name, how their graphs are planned, and how ranks share the blocks."""

import collections
import functools
import os
import pickle
import time

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._execute import runner
from dosna_like._execute.job import Job
from dosna_like._plan import resources
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from tests.support import from_all_ranks, given_on_all_ranks, warned

SHAPE = (9, 8, 7)


class Counted:
    """An array that counts how often each cell is read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads = np.zeros(array.shape, int)

    def __getitem__(self, region):
        self.reads[region] += 1
        return self.array[region]


@pytest.fixture
def small_budgets(monkeypatch, small_blocks):
    """So that a small array takes many blocks, and its steps go through scratch."""
    monkeypatch.setattr(resources, "SMALL", 1000)
    monkeypatch.setattr(
        Job, "resources", lambda job, _=None: resources.Resources(job.group.size, 1, 1 << 30, 0, sweeps=False)
    )


@pytest.fixture
def copies(monkeypatch):
    """The kinds of steps that the planner has had copied."""
    found, keep = [], runner.keep
    monkeypatch.setattr(runner, "keep", lambda job, x: found.append(type(x.source).__name__) or keep(job, x))
    return found


def rolled(block):
    return np.roll(block, 1, 0) - block


def filtered(name, **arguments):
    return lambda a, mode: getattr(ndimage if isinstance(a, dn.Expression) else scipy.ndimage, name)(
        a, mode=mode, **arguments
    )


def mapped(a, mode):
    if isinstance(a, dn.Expression):
        return a.map(rolled, halo=(1, 0, 0), boundary=mode, blocks=(2, 3, -1), dtype=a.dtype)
    return scipy.ndimage.correlate1d(a, [1, -1, 0], 0, mode=mode)


STEPS = [
    filtered("gaussian_filter", sigma=0.6),
    filtered("median_filter", size=(3, 1, 2)),
    filtered("sobel"),
    mapped,
    lambda a, mode: a - filtered("uniform_filter", size=2)(a, mode),
    lambda a, mode: np.flip(a, 1) * 0.5 + a,
    lambda a, mode: np.swapaxes(a, 0, 2),
    lambda a, mode: np.take(a, [0, 2, 2, 1, 0], 0),
]
chains = st.lists(
    st.tuples(st.sampled_from(range(len(STEPS))), st.sampled_from(["reflect", "wrap", "constant"])),
    min_size=1,
    max_size=5,
)


@pytest.mark.collective
@given_on_all_ranks(st.tuples(chains, _examples.tiles(SHAPE)), 0.4)
def test_chains_equal_scipys(pool, small_budgets, example):
    array = np.random.default_rng(0).random(SHAPE)
    lazy = pool.create_dataset("x", data=array, chunks=example[1], overwrite=True).expr
    for step, mode in example[0]:
        array, lazy = STEPS[step](array, mode), STEPS[step](lazy, mode)
    for found, expected in [(lazy[1:, ::3, 2], array[1:, ::3, 2]), (lazy.sum(1), array.sum(1))]:
        np.testing.assert_allclose(found, expected, atol=1e-8)
    np.testing.assert_allclose(lazy.copy("y", overwrite=True)[...], array, atol=1e-8)
    assert list(pool) == ["x", "y"] and pool.cleanup() == []


def test_one_plane_of_ten_steps_reads_only_what_it_needs():
    source = Counted(np.random.default_rng(0).random((100, 12, 12)))
    lazy, array = dn.asdataset(source).expr, source.array
    for _ in range(5):
        lazy = np.sqrt(abs(lazy - ndimage.uniform_filter(lazy, size=3, mode="wrap")) + 1)
        array = np.sqrt(abs(array - scipy.ndimage.uniform_filter(array, 3, mode="wrap")) + 1)
    assert not source.reads.any()
    for plane, planes in [(50, range(45, 56)), (1, [*range(7), *range(96, 100)])]:
        source.reads[...] = 0
        np.testing.assert_allclose(lazy[plane], array[plane])
        assert np.flatnonzero(source.reads.any((1, 2))).tolist() == list(planes) and source.reads.max() == 1


def test_an_operand_that_occurs_twice_is_read_once():
    source = Counted(np.arange(24.0).reshape(4, 6))
    x = dn.asdataset(source).expr
    assert_same((x * x + x.lazy[::-1])[...], source.array**2 + source.array[::-1])
    assert (source.reads == 1).all()


@pytest.mark.collective
@pytest.mark.parametrize("pool", ["hdf5", "memory"], indirect=True)  # An input that decodes is copied too.
def test_deep_halos_go_through_scratch_and_shallow_ones_do_not(pool, small_budgets, copies):
    array = np.random.default_rng(0).random((130, 130))
    lazy = pool.create_dataset("x", data=array, chunks=6).expr
    (ndimage.uniform_filter(lazy + 1, size=3) > 1.5).copy("shallow")
    assert copies == []
    for _ in range(6):
        lazy, array = ndimage.uniform_filter(lazy, size=5), scipy.ndimage.uniform_filter(array, 5)
    np.testing.assert_allclose(lazy.copy("deep")[...], array)
    assert 1 <= len(copies) <= 3 and list(pool) == ["deep", "shallow", "x"] and pool.cleanup() == []


@pytest.mark.collective
@pytest.mark.parametrize("sink", ["sum", "export", "no room"])
def test_reductions_and_exports_plan_as_stores_do(folder, small_budgets, monkeypatch, sink):
    """Each sinogram needs every frame, and each frame of the result every sinogram."""
    array, calls = np.random.default_rng(0).random((40, 40, 4)), []
    monkeypatch.setenv("DOSNA_LIKE_SCRATCH", str(folder))
    if sink == "no room":
        monkeypatch.setattr("shutil.disk_usage", lambda _: collections.namedtuple("Usage", "free")(0))
    frames = dn.asdataset(array, chunks=(1, -1, -1))
    sinograms = frames.map(lambda b: calls.append(1) or b.cumsum(0), blocks=(-1, 1, -1), dtype="f8")
    result = sinograms.map(np.negative, blocks=(1, -1, -1), dtype="f8")
    if sink == "export":
        result.export(folder / "e.npy")
        assert_same(np.load(folder / "e.npy"), -array.cumsum(0))
    else:
        assert result.sum() == pytest.approx(-array.cumsum(0).sum())
    assert (sum(from_all_ranks(len(calls))) == 40) == (sink != "no room")
    assert set(os.listdir(folder)) <= {"e.npy"}


@pytest.mark.collective
@pytest.mark.parametrize("pool", ["zarr"], indirect=True)
@pytest.mark.parametrize("scratch_decodes", [False, True])
def test_a_copy_in_scratch_is_never_copied_again(pool, small_budgets, monkeypatch, scratch_decodes):
    array, made, keep = values((40, 40, 4), "f8"), [], runner.keep

    def once(job, stage):
        assert not made
        made.append(keep(job, stage))
        return made[0]

    monkeypatch.setattr(runner, "keep", once)
    if scratch_decodes:
        monkeypatch.setattr(type(pool._session.store), "scratch", dn.storage.Store.scratch)
    frames = pool.create_dataset("x", data=array, chunks=(1, -1, -1))
    assert_same(frames.copy("y", chunks=(-1, 1, -1))[...], array)
    assert made[0].decodes == scratch_decodes and list(pool) == ["x", "y"] and pool.cleanup() == []


@pytest.mark.collective
def test_a_small_operand_is_computed_once(pool, small_budgets):
    calls, flat = [], np.arange(1.0, 17).reshape(4, 4)
    gain = dn.asdataset(flat).map(lambda block: calls.append(1) or 1 / block, dtype="f8")
    frames = pool.create_dataset("x", (30, 4, 4), fillvalue=2, chunks=(1, 4, 4))
    assert_same((frames.expr * gain).copy("y")[7], 2 / flat)
    assert sum(from_all_ranks(len(calls))) == 1


@pytest.mark.collective
def test_an_expression_resumes(disk, small_budgets):
    x, stop, seen = disk.create_dataset("x", data=np.arange(40.0), chunks=2), [True], []

    def noted(block, region):
        if stop and region[0].start == 38:
            time.sleep(0.1)
            raise RuntimeError("stopped")
        return seen.append(region[0].start) or block

    e = x.map(noted, with_region=True, dtype="f8")
    with pytest.raises(dn.CollectiveError, match=r"copy\('y'\) on block \[38:40\]: RuntimeError: stopped"):
        (e * 2).copy("y", resume=True)
    stop.clear()
    with pytest.raises(ValueError, match="the arguments changed"):
        (e * 3).copy("y", resume="trust")
    assert_same((e * 2).copy("y", resume="trust")[...], np.arange(0, 80.0, 2))
    assert sorted(start for own in from_all_ranks(seen) for start in own) == list(range(0, 40, 2))


def test_lazy_filters_pickle_and_keep_their_own_arguments(disk):
    array, weights = np.random.default_rng(0).random((6, 7)), np.ones((3, 3))
    x = disk.create_dataset("x", data=array)
    e = ndimage.convolve(
        ndimage.separable_filter(x.map(np.sqrt, dtype="f8"), kernels=[[2], None]), weights=weights
    )
    weights[...] = 0
    expected = scipy.ndimage.convolve(2 * np.sqrt(array), np.ones((3, 3)))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(e))[...], expected)
    assert repr(e).startswith("<Expression convolve(separable_filter(map(x))): shape (6, 7)")


def test_calls_without_a_name_say_what_is_wrong():
    x = dn.asdataset(np.arange(300))
    for call, words in [
        (lambda: x.map(np.sqrt), "needs a name, or else dtype="),
        (lambda: x.map(np.sqrt, dtype="f4", overwrite=True), "overwrite= only with a name"),
        (lambda: ndimage.gaussian_filter(x, 1.5, output=np.empty(300)), "writes to no array"),
        (lambda: ndimage.gaussian_filter(x, 1.5, output="f4", dtype="f8"), "multiple values"),
        (lambda: ndimage.gaussian_filter(x), "missing a required argument: 'sigma'"),
        (lambda: x.sum(chunks=3), "chunks= only with a name"),
    ]:
        with pytest.raises(TypeError, match=words):
            call()
    with pytest.raises(ZeroDivisionError) as caught:
        x.map(lambda block: 1 // 0, dtype="f4", blocks=100)[150]
    assert "block [100:200]" in caught.value.__notes__[0]
    with warned("do not fit uint8"):
        ndimage.maximum_filter(x, size=2, dtype="u1")[...]
    with pytest.raises(MemoryError, match="store it with"):
        x.map(np.sqrt, dtype="f4", halo=10**13, boundary="constant", axes=())[0]


def test_a_function_may_reuse_its_buffer():
    buffer = np.empty(4)
    e = dn.asdataset(np.arange(8.0), chunks=4).map(functools.partial(np.negative, out=buffer), dtype="f8")
    assert_same((e.lazy[:4] - e.lazy[4:])[...], np.full(4, 4.0))


@pytest.mark.collective
@pytest.mark.parametrize("name", ["y", None])
def test_map_changes_the_shape(pool, name):
    rgb, weights = values((10, 9, 3), "u1"), np.arange(15.0).reshape(3, 5)
    x, options = (
        pool.create_dataset("x", data=rgb, chunks=(4, 4, 1)),
        {"overwrite": True} if name else {"dtype": "f8"},
    )
    assert_same(x.map(lambda b: b @ weights, name, shape=(10, 9, 5), **options)[...], rgb @ weights)
    assert_same(x.map(lambda b: b.mean(2), name, shape=(10, 9), halo=(1, 2, 0), **options)[...], rgb.mean(2))
    found = x.map(lambda b: b[..., None] * [1.0, 2], name, shape=(10, 9, 3, 2), **options)
    assert_same(found[3:, 1], (rgb[..., None] * [1.0, 2])[3:, 1])
    found = x.map(
        lambda b, c: b[::5] / c[::5], name, shape=(2, 9, 3), blocks=(-1, 2, 3), inputs=[2], **options
    )
    assert_same(found[...], rgb[::5] / 2)
    for how in ({"blocks": (4, 4, 1)}, {"halo": 1}):
        with pytest.raises(ValueError, match="changes or drops axis 2"):
            x.map(np.sqrt, name, shape=(10, 9), **how, **options)
    with pytest.raises(ValueError, match=r"expected \(\d, \d, 5\)"):  # Any block may be the first to fail.
        x.map(np.sqrt, name, shape=(10, 9, 5), **options)[0]


@pytest.mark.collective
@pytest.mark.skipif(dn.mpi_size() == 1, reason="needs several ranks")
@pytest.mark.parametrize("fails", [False, True])
def test_ranks_take_blocks_from_a_slow_one(disk, fails):
    x, mine = disk.create_dataset("x", data=np.arange(96), chunks=1), []
    first = 96 // dn.mpi_size()

    def slow_on_rank_0(block):
        time.sleep(0.05 * (dn.mpi_rank() == 0))
        if fails and dn.mpi_rank() and block[0] < first:
            raise RuntimeError("a taken block failed")
        return mine.append(int(block[0])) or block

    options = {"dtype": "i8", "compression": "lz4", "resume": True}
    if fails:
        with pytest.raises(dn.CollectiveError, match="a taken block failed"):
            x.map(slow_on_rank_0, "y", **options)
        fails, options["resume"] = False, "trust"
    assert_same(x.map(slow_on_rank_0, "y", **options)[...], np.arange(96))
    done = from_all_ranks(mine)
    assert sorted(number for own in done for number in own) == list(range(96))
    assert any(number < first for own in done[1:] for number in own)
