"""Plans: what they choose at full size, and that sweeps and shuffles do what `explain` says."""

import os
import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._comm import group_of
from dosna_like._execute.scratch import Scratch, held_in_memory
from dosna_like._graph import blocks
from dosna_like._graph.chunked import shared_cache
from dosna_like._plan import costs, stages
from dosna_like._plan.resources import Resources
from dosna_like.base.grid import MIB
from dosna_like.ndimage._separable import Separable
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from tests.support import counting_decodes, from_all_ranks, given_on_all_ranks

GIB = 1024 * MIB


@pytest.fixture
def frames(tmp_path):
    """None is ever written, so they take no room."""
    pool = dn.Cluster(tmp_path).create_pool("p")
    return pool.create_dataset("x", (2000, 4096, 4096), "u2", chunks=(1, -1, -1), compression="zstd")


@pytest.mark.parametrize("ranks", [2, 64, 1024])
def test_a_chain_of_filters_on_large_frames_is_one_pass(frames, ranks):
    mask = ndimage.gaussian_filter(ndimage.median_filter(frames, 3), 2) > 100
    plan = mask.explain(ranks=ranks, memory="4GiB")
    assert (len(plan.passes), plan.bytes_scratch, plan.bytes_written) == (1, 0, mask.nbytes)
    assert frames.nbytes <= plan.bytes_read < 1.15 * frames.nbytes and plan.memory <= 4 * GIB


def test_reslicing_spills_once_and_only_if_the_ranks_cannot_hold_it(frames):
    for x, chunks in [(frames, (-1, 1, -1)), (frames.transpose(1, 0, 2), (1, -1, -1))]:
        few, many = (x.explain(ranks=ranks, memory=4 * GIB, chunks=chunks) for ranks in (2, 64))
        assert (len(few.passes), few.bytes_read, few.bytes_scratch) == (2, x.nbytes, x.nbytes)
        assert (len(many.passes), many.bytes_read, many.bytes_scratch) == (1, x.nbytes, 0)
        assert many.bytes_exchanged == pytest.approx(x.nbytes * 63 / 64)
    lines = str(few).splitlines()
    assert [line.split()[0] for line in lines] == ["pass", "1", "2", "all"] and "62.5 GiB" in lines[1]


def test_compressed_cubes_and_narrow_frames_are_read_about_once_without_scratch(frames):
    cubes = frames._pool.create_dataset("cubes", (512,) * 3, "f4", chunks=64, compression="zstd")
    narrow = frames._pool.create_dataset(
        "narrow", (1800, 32, 2048), "u2", chunks=(1, -1, -1), compression="zstd"
    )
    for x, output in [(ndimage.gaussian_filter(cubes, 1.5), {}), (narrow, {"chunks": (-1, 16, 16)})]:
        plan = x.explain(ranks=2, memory="4GiB", **output)
        assert plan.bytes_scratch == 0 and plan.bytes_read < 1.3 * x.nbytes


def test_two_convolutions_of_two_tiles_each_keep_two_ranks_busy(frames):
    x, kernel = frames._pool.create_dataset("cube", (256,) * 3, "f4", chunks=64), np.ones((31,) * 3, "f4")
    twice = ndimage.fftconvolve(x / ndimage.fftconvolve(x, kernel, "same"), kernel, "same") * x
    assert str(twice.explain(ranks=2, memory="4GiB")).count("compute 2 blocks") == 2


def test_a_map_over_sinograms_turns_the_frames_only_once(frames):
    plan = frames.map(np.negative, blocks=(-1, 1, -1), dtype=frames.dtype).explain(ranks=2, memory="4GiB")
    assert (len(plan.passes), plan.bytes_scratch) == (2, frames.nbytes)


def test_ten_gaussians_in_a_row_are_one_pass_that_repeats_little(frames):
    x = frames._pool.create_dataset("cube", (4096,) * 3, "f4", chunks=64)
    for _ in range(10):
        x = ndimage.gaussian_filter(x, 2)
    (stage,) = stages.stages_to_store(x._slot.get(), x.chunks, True, False, Resources(2, 1, 4 * GIB, 0))
    assert sum(count for node, count in stage.efforts.items() if type(node) is Separable) < 13 * x.size


def test_a_plan_shows_the_passes_of_lazy_reductions(frames):
    plan = (frames - frames.lazy.mean()).explain(dtype="f4")
    assert [each.work.split()[-1] for each in plan.passes] == ["reduce", "store"]
    assert (plan.bytes_read, plan.bytes_written) == (2 * frames.nbytes, 2 * frames.nbytes)
    assert dn.asdataset(np.empty((0, 3))).explain().bytes_read == 0


def differenced(block):
    return np.roll(block, 1, 0) - block


def filtered(name, *arguments):
    def step(a, mode):
        return getattr(ndimage if isinstance(a, dn.Expression) else scipy.ndimage, name)(
            a, *arguments, mode=mode
        )

    return step


def mapped(a, mode):
    if isinstance(a, dn.Expression):
        return a.map(differenced, halo=(1, 0, 0), boundary=mode, blocks=(3, 4, -1), dtype=a.dtype)
    return scipy.ndimage.correlate1d(a, [1, -1, 0], 0, mode=mode)


STEPS = [
    filtered("gaussian_filter", 0.7),
    filtered("median_filter", (3, 1, 2)),
    filtered("maximum_filter", (6, 2, 1)),
    filtered("gaussian_gradient_magnitude", (0.5, 0.3, 0)),
    mapped,
    lambda a, mode: a - filtered("uniform_filter", 4)(filtered("uniform_filter", 3)(a, mode), mode),
    lambda a, mode: a * np.arange(a.shape[-1], dtype=a.dtype) / 8,
    lambda a, mode: np.swapaxes(a, 0, 1),
    lambda a, mode: np.flip(a, 1),
    lambda a, mode: np.flip(a, 0) + a,
    lambda a, mode: (a.lazy if isinstance(a, dn.Expression) else a)[1::2],
]
SHAPE = (30, 14, 6)
cases = st.tuples(
    st.lists(st.sampled_from(range(len(STEPS))), min_size=1, max_size=4),
    st.sampled_from(["reflect", "reflect", "constant", "wrap"]),
    st.sampled_from(["f4", "f8"]),
    st.sampled_from([(1, 14, 6), (4, 4, 4)]) | _examples.tiles(SHAPE).filter(lambda tile: np.prod(tile) > 8),
)


@pytest.mark.collective
@given_on_all_ranks(cases, 0.3)
def test_results_have_the_same_bits_with_any_resources(pool, scaled_down, monkeypatch, example):
    numbers, mode, dtype, chunks = example
    array = np.random.default_rng(0).random(SHAPE).astype(dtype)
    e = pool.create_dataset("x", data=array, chunks=chunks, compression="lz4", overwrite=True)
    for number in numbers:
        array, e = STEPS[number](array, mode), STEPS[number](e, mode)
    np.testing.assert_allclose(expected := e[...], array, atol=1e-4)
    totals = set()
    monkeypatch.setattr(stages, "_LONG_RUN", 150)  # Uncompressed chunks may then be written in strips.
    for copying, *given in [(0.25, 20_000), (0.25, MIB, MIB), (0.01, 60_000, 0, 2), (0.01, MIB, MIB, 3)]:
        monkeypatch.setattr("dosna_like._plan.sweeps.COPYING", copying)  # Cheap rings make for more sweeps.
        scaled_down(*given)
        assert_same(
            e.copy("y", overwrite=True, compression="lz4" if given[0] == MIB else None)[...], expected
        )
        totals.add(e.std())
    assert_same(dn.compute(e + 1, e)[1], expected)
    assert len(totals) == 1 and list(pool) == ["x", "y"] and pool.cleanup() == []


@pytest.mark.collective
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("memory", [MIB, 300_000], ids=["planes", "strips"])
def test_a_sweep_decodes_and_calls_as_often_as_its_plan_says(disk, scaled_down, monkeypatch, threads, memory):
    array, calls = values((160, 64, 16), "u2").astype("f4"), []
    x = disk.create_dataset("x", data=array, chunks=(4, 4, 16), compression="zstd")
    marked = x.map(lambda block: calls.append(block.size) or block, dtype="f4")
    for _ in range(3):
        marked, array = (
            ndimage.maximum_filter(marked, (5, 3, 3)),
            scipy.ndimage.maximum_filter(array, (5, 3, 3)),
        )
    source, given = marked._slot.get(), scaled_down(memory, 0, threads)
    (stage,) = stages.stages_to_store(source, x.chunks, True, False, given)
    assert (stage.sweep.slab[1] < 64) == (memory < MIB) or dn.mpi_size() > 1
    monkeypatch.setattr(disk._session, "threads", threads)
    monkeypatch.setattr("dosna_like._execute.stealing._WORTH_STEALING", 1e9)
    with counting_decodes() as decoded:
        y = marked.copy("y")
    assert_same(y[...], array)
    planned = stage.efforts[x._slot.get()] / x.size
    assert planned < (1.01 if (dn.mpi_size(), memory) == (1, MIB) else 1.8)
    assert decoded[0] / x.total_chunks == pytest.approx(planned, rel=0.1)
    assert sum(from_all_ranks(sum(calls))) / x.size == pytest.approx(planned, rel=0.1)


@pytest.mark.collective
@pytest.mark.parametrize("job", ["filter", "reslice"])
@pytest.mark.parametrize("memory", [48 * MIB, GIB])
def test_explain_predicts_what_is_read_and_kept_and_a_rank_stays_within_memory(
    folder, monkeypatch, job, memory
):
    pool = dn.Cluster(folder / "store", memory=memory, sync=False).create_pool("p")
    array = np.broadcast_to(values((384, 256, 1), "u2"), (384, 256, 512))
    x = pool.create_dataset("x", data=array, chunks=(1, -1, -1), compression="lz4")
    e, output = (
        (ndimage.maximum_filter(x, (17, 1, 1)), {}) if job == "filter" else (x, {"chunks": (-1, 1, -1)})
    )
    kept, draft = [], Scratch.draft
    monkeypatch.setattr(
        Scratch, "draft", lambda *given, **how: kept.append((given[2], how)) or draft(*given, **how)
    )
    monkeypatch.setattr("dosna_like._execute.stealing._WORTH_STEALING", 1e9)
    monkeypatch.setattr(shared_cache, "capacity", 0)
    plan = e.explain(**output)
    e.lazy[:1, :1].copy("compiled")
    tracemalloc.start()
    with counting_decodes() as decoded:
        y = e.copy("y", **output)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert decoded[0] * array[0].nbytes == pytest.approx(plan.bytes_read, rel=0.1)
    assert plan.bytes_read < 1.25 * x.nbytes and peak < memory and plan.memory < memory
    assert sum(layout.nbytes for layout, how in kept if not how["in_memory"]) == plan.bytes_scratch
    assert plan.bytes_scratch == x.nbytes * (job == "reslice" and memory * dn.mpi_size() < 2 * x.nbytes)
    expected = array[:, :, 0]
    assert_same(y[:, :, 7], scipy.ndimage.maximum_filter(expected, (17, 1)) if job == "filter" else expected)
    assert held_in_memory[group_of()] == 0 and pool.cleanup() == []


@pytest.mark.collective
@pytest.mark.parametrize("reachable", [True, False])
def test_crossing_blocks_meet_in_memory_if_the_ranks_can_reach_it(disk, scaled_down, monkeypatch, reachable):
    array, places, draft = values((40, 40, 4), "f8"), [], Scratch.draft
    x = disk.create_dataset("x", data=array, chunks=(1, -1, -1), compression="lz4")
    scaled_down(40_000, MIB)
    monkeypatch.setattr(Scratch, "draft", lambda *given, **how: places.append(how) or draft(*given, **how))
    if not reachable:
        monkeypatch.setattr("dosna_like._execute.scratch.memory_store", lambda group: None)
    with counting_decodes() as decoded:
        y = x.map(lambda block: block.cumsum(0), "y", blocks=(-1, 1, -1))
    assert_same(y[...], array.cumsum(0))
    assert decoded == [40] and places == [{"in_memory": reachable}]


@pytest.mark.collective
def test_a_sweep_resumes_with_other_resources(disk, scaled_down, monkeypatch):
    monkeypatch.setattr(stages, "_FOR_RESUMING", Resources(1, 1, MIB, 0))
    array, stop, seen = values((120, 32, 16), "u2"), [True], []
    x = disk.create_dataset("x", data=array, chunks=(1, -1, -1), compression="lz4")

    def noted(block, region):
        if stop and region[0].start == 119:
            raise RuntimeError("stopped")
        return seen.append(region[0].start) or block

    e = ndimage.maximum_filter(x.map(noted, with_region=True, dtype="u2"), (7, 1, 1))
    assert stages.stages_to_store(e._slot.get(), x.chunks, True, True, scaled_down(80_000))[-1].sweep
    with pytest.raises(dn.CollectiveError, match="stopped"):
        e.copy("y", resume=True)
    stop.clear(), seen.clear(), scaled_down(50_000)
    assert_same(e.copy("y", resume="trust")[...], scipy.ndimage.maximum_filter(array, (7, 1, 1)))
    assert len({start for own in from_all_ranks(seen) for start in own}) < (60 if dn.mpi_size() == 1 else 120)


def test_a_later_step_does_not_ask_for_thin_slices_of_a_turned_volume():
    volume = dn.asdataset(np.broadcast_to(np.float32(1), (2000,) * 3))
    turned = ndimage.rotate(volume, 45, (0, 2), order=1, chunks=(1, -1, -1))
    mask, thin = (turned > 0)._slot.get(), (1, *turned.shape[1:])
    first, _ = stages.stages_for(mask, thin, Resources(1, 1, 4 * GIB, 0))
    assert first.source is turned._slot.get()
    assert costs.efforts(first.source, first.blocks)[first.source] < 1.5 * turned.size


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [("8GiB", 8 * GIB), (" 1.5 gib", 1.5 * GIB), ("8GB", 8e9), ("512M", 512 * MIB), (4e9, 4e9), (GIB, GIB)],
)
def test_memory_is_a_number_or_text(given, nbytes):
    assert dn.Cluster("m", backend="memory", memory=given)._session.memory == nbytes


@pytest.mark.parametrize("given", [8, "8", "lots", "-1GiB", "8 GiBs", True, float("nan")])
def test_other_amounts_of_memory_are_refused(given, monkeypatch):
    with pytest.raises(ValueError, match="memory must be at least 16 MiB"):
        dn.Cluster("m", backend="memory", memory=given)
    monkeypatch.setenv("DOSNA_LIKE_MEMORY", str(given))
    with pytest.raises(ValueError, match="DOSNA_LIKE_MEMORY must be"):
        dn.asdataset(np.ones(3)).sum()


@pytest.mark.collective
def test_a_block_beyond_the_memory_is_refused_and_ranks_must_agree_on_having_a_limit(disk, monkeypatch):
    x = disk.create_dataset("x", (4096, 4096), "f4")
    monkeypatch.setenv("DOSNA_LIKE_MEMORY", "32MiB")
    with pytest.raises(MemoryError, match="this rank has 32"):
        x.map(np.negative, "y", blocks=-1)
    if dn.mpi_size() > 1:
        os.environ["DOSNA_LIKE_MEMORY"] = "1GiB" * (dn.mpi_rank() == 0)
        with pytest.raises(dn.CollectiveError, match="memory="):
            x.sum()


def test_a_read_by_index_computes_each_step_once():
    array, calls = values((24, 30, 8), "f8"), []
    frames = dn.asdataset(array, chunks=(1, -1, -1)).map(lambda block: calls.append(1) or -block, dtype="f8")
    e = frames.map(lambda block: block.cumsum(0), blocks=(-1, 1, -1), dtype="f8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST", 1)
        assert_same(e[:, 5:21], -array.cumsum(0)[:, 5:21])
    assert len(calls) == 24


@pytest.mark.parametrize("chunks", [(8, 16, -1), (1, -1, -1), (19, 39, 69), 7])
@pytest.mark.parametrize("index", [..., np.s_[3:19, 1:], np.s_[7:9, 15:34]])
def test_a_read_by_index_of_chunks_that_do_not_divide_the_shape(chunks, index):
    found = dn.asdataset(expected := values((20, 40, 70), "f8"), chunks=chunks)
    for _ in range(3):
        found, expected = ndimage.gaussian_filter(found, 1.5), scipy.ndimage.gaussian_filter(expected, 1.5)
        np.testing.assert_allclose(found[index], expected[index], atol=1e-9)


@pytest.mark.collective
def test_every_kind_of_output_makes_do_with_little_memory(folder):
    pool = dn.Cluster(folder / "store", memory="16MiB", sync=False).create_pool("p")
    array = np.random.default_rng(0).random((96, 160, 160), "f4")
    x = pool.create_dataset("x", data=array, chunks=(1, -1, -1), compression="lz4")
    smooth, sinograms = ndimage.gaussian_filter(x, 1), {"chunks": (-1, 1, -1)}
    stored = pool.store({"a": smooth, "b": -smooth, "c": (x, sinograms)})
    smooth.export(folder / "a.npy")
    for found in (smooth.copy("d"), stored["a"], -stored["b"], np.load(folder / "a.npy")):
        assert_same(found[40:50], smooth[40:50])
    for found in (stored["c"], x.copy("e", **sinograms)):
        assert_same(found[...], array)


@pytest.mark.collective
@pytest.mark.parametrize(
    "index", [np.s_[:0], np.s_[:, :0], np.s_[3, 2, 1], np.s_[:, 2, 1], np.s_[5:6], np.s_[None]]
)
@pytest.mark.parametrize("dtype", ["f4", "S3"])
def test_odd_parts_of_a_large_array(disk, scaled_down, index, dtype):
    array = values((40, 6, 5), "u1").astype(dtype)
    x = disk.create_dataset("x", data=array, chunks=(3, 4, 4), compression="lz4")
    scaled_down(MIB, MIB)
    part, expected = x.lazy[index], np.asarray(array[index], dtype)
    same = part.map(lambda block: block, halo=int(part.ndim > 0), blocks=2, dtype=dtype)
    for e in (part, same, np.where(same == part, same, part)):
        assert e.explain().bytes_written == expected.nbytes
        stored = disk.store({"a": e, "b": e}, overwrite=True)["b"]
        for found in (e.copy("y", overwrite=True), stored, e.persist(), *dn.compute(e)):
            np.testing.assert_array_equal(np.asarray(found), expected)
