"""Lazy reductions, `compute`, `store` and `persist`: their values, and what they compute only once."""

import contextvars
import gc
import os

import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._execute import scratch
from dosna_like._graph import blocks, reduced
from dosna_like._plan import resources
from dosna_like.testing._examples import assert_same, values
from tests.support import from_all_ranks, run

pytestmark = pytest.mark.collective

ARRAY = values((12, 10, 8), "i2").astype("f8")


class Doubling:
    """A function for `map` that counts the cells that it is given."""

    def __init__(self):
        self._cells = []

    def __call__(self, block):
        self._cells.append(block.size)
        return 2 * block

    def times(self):
        """How often all ranks together have computed each cell."""
        return sum(from_all_ranks(sum(self._cells))) / ARRAY.size


@pytest.fixture(params=["in memory", "in scratch"])
def x(request, pool, monkeypatch):
    monkeypatch.setattr(blocks, "SMALLEST", 1)
    if request.param == "in scratch":
        monkeypatch.setattr(resources, "SMALL", 100)
        monkeypatch.setattr(reduced, "LARGE_RESULT", 10)
        monkeypatch.setattr(scratch, "_fits", lambda resources, nbytes: False)
    return pool.create_dataset("x", data=ARRAY, chunks=(2, 5, -1))


def test_compute_gives_every_rank_numpys_values(x):
    found = dn.compute(x.lazy.sum(0), x + 1, 5, x.lazy.max(), x.T, x.lazy.median((0, 2)), x.lazy.sum(0).T)
    expected = ARRAY.sum(0), ARRAY + 1, 5, ARRAY.max(), ARRAY.T, np.median(ARRAY, (0, 2)), ARRAY.sum(0).T
    for own, other in zip(found, expected, strict=True):
        assert type(own) is type(other)
        assert_same(own, other)
    assert dn.compute() == ()


def test_statistics_of_one_array_share_a_pass(x):
    e = x.map(double := Doubling(), dtype="f8")
    assert dn.compute(e.lazy.min(), e.lazy.max(), e.lazy.sum()) == (
        2 * ARRAY.min(),
        2 * ARRAY.max(),
        2 * ARRAY.sum(),
    )
    assert double.times() == 1


def test_a_result_that_needs_its_own_statistics_computes_them_and_itself_once(x):
    e = x.map(double := Doubling(), dtype="f8")
    y = ((e - e.lazy.mean()) / e.lazy.std()).copy("y")
    assert double.times() == 1
    np.testing.assert_allclose(y[...], (ARRAY - ARRAY.mean()) / ARRAY.std(), atol=1e-12)


def test_a_lazy_reduction_feeds_every_kind_of_call(x, folder):
    e, expected = x - x.lazy.mean(0), ARRAY - ARRAY.mean(0)
    e.export(folder / "e.npy")
    smooth = scipy.ndimage.uniform_filter(expected, 3)
    for found, wanted in [
        (e[3], expected[3]),
        (np.load(folder / "e.npy"), expected),
        (e.max(1), expected.max(1)),
        (e.lazy.max(1).lazy.min()[()], expected.max(1).min()),
        (e.percentile(30), np.percentile(expected, 30)),
        (e.histogram(4)[0], np.histogram(e[...], 4)[0]),
        (x.map(np.add, "sum", inputs=[e])[...], ARRAY + expected),
        (ndimage.uniform_filter(e, 3, name="smooth")[...], smooth),
        (ndimage.label(x > x.lazy.mean())[1], scipy.ndimage.label(ARRAY.mean() < ARRAY)[1]),
    ]:
        np.testing.assert_allclose(found, wanted, atol=1e-9)


def test_a_lazy_reduction_checks_its_arguments_at_once_and_follows_its_dataset(x):
    with pytest.raises(np.exceptions.AxisError):
        x.lazy.sum(3)
    total = x.lazy.sum(0)
    x.apply(np.negative)
    assert_same(total[...], -ARRAY.sum(0))


def test_store_computes_what_results_share_once(x, pool):
    x.attrs["unit"] = "m"
    e = x.map(double := Doubling(), dtype="f8")
    results = {"e": e, "mask": (e > 0, {"compression": "zstd", "chunks": (4, 5, -1)}), "top": e.lazy.max(0)}
    stored = pool.store(results | {"copy": x, "array": np.arange(3)}, compression="lz4")
    assert double.times() == 1
    assert list(stored) == ["e", "mask", "top", "copy", "array"]
    for name, expected in zip(
        stored, [2 * ARRAY, ARRAY > 0, 2 * ARRAY.max(0), ARRAY, np.arange(3)], strict=True
    ):
        assert_same(stored[name][...], expected)
        assert_same(pool[name][...], expected)
    assert (stored["mask"].chunks, dict(stored["copy"].attrs)) == ((4, 5, 8), {"unit": "m"})
    if x.copy("probe", compression="lz4").compression:  # The memory backend does not compress.
        assert (stored["e"].compression, stored["mask"].compression) == ("lz4", "zstd")


def test_store_can_swap_two_datasets(x, pool):
    y = (x + 1).copy("y")
    pool.store({"x": y, "y": x}, overwrite=True)
    assert_same(x[...], ARRAY + 1)
    assert_same(y[...], ARRAY)


def test_store_names_nothing_unless_all_results_succeed(x, pool):
    def failing(block):
        raise RuntimeError("no")

    with pytest.raises((RuntimeError, dn.CollectiveError), match="no"):
        pool.store({"x": x + 1, "a": x.lazy[0], "b": x.lazy[1, 1].map(failing, dtype="f4")}, overwrite=True)
    with pytest.raises(dn.AlreadyExistsError):
        pool.store({"a": x, "x": x})
    with pytest.raises(TypeError, match="takes no resume="):
        pool.store({"a": x}, resume=True)
    assert list(pool) == ["x"]
    assert_same(x[...], ARRAY)


def test_persist_computes_once_and_keeps_the_values_under_no_name(x, pool):
    x.geometry = dn.Geometry(names="zyx", scale=2)
    kept = x.map(double := Doubling(), dtype="f8").persist()
    x.apply(np.negative)
    assert isinstance(kept, dn.Dataset) and list(pool) == ["x"] and kept.geometry == x.geometry
    assert kept.sum() == 2 * ARRAY.sum() and double.times() == 1
    assert_same(kept.copy("named")[...], 2 * ARRAY)
    for change in (lambda: kept.__setitem__(0, 1), lambda: kept.apply(np.negative), kept.delete):
        with pytest.raises(dn.ReadOnlyError):
            change()


def test_an_iteration_holds_only_the_results_that_some_rank_refers_to(x):
    def count():
        x.sum()
        return sum(map(len, scratch._kept.values()))

    gc.collect()
    before, expected, y = count(), ARRAY, x
    for _ in range(5):
        y, expected = (y + ndimage.laplace(y) / 8).persist(), expected + scipy.ndimage.laplace(expected) / 8
    assert count() == before + 1
    view = y.lazy[2] if dn.mpi_rank() == dn.mpi_size() - 1 else None
    del y
    assert count() == before + 1
    if view is not None:
        np.testing.assert_allclose(view[...], expected[2])
    del view
    assert count() == before


@pytest.mark.skipif(dn.mpi_size() > 1, reason="starts its own jobs")
@pytest.mark.parametrize("ranks", [None, 2])
def test_what_is_persisted_in_scratch_goes_when_the_program_ends(tmp_path, ranks):
    code = """
        from dosna_like._execute import scratch
        scratch._fits = lambda resources, nbytes: False
        kept = (dn.asdataset(np.arange(1000)) + 1).persist()
        assert kept.sum() == 500500
        time.sleep(dn.mpi_rank())  # Rank 0 has reached its end by then.
        assert os.listdir("scratch") and kept[-1] == 1000
    """
    (tmp_path / "scratch").mkdir()
    run(code, ranks, {"DOSNA_LIKE_SCRATCH": str(tmp_path / "scratch")}, cwd=tmp_path)
    assert not os.listdir(tmp_path / "scratch")


def test_store_gives_its_new_names_up_if_another_job_takes_one(disk):
    x = disk.create_dataset("x", data=ARRAY)

    def racing(block):
        dn.Cluster(disk._session.name, comm="self")[disk.name].create_dataset("second", data=[1])
        return block

    once = dn.asdataset(np.ones(1)).map(lambda block: contextvars.Context().run(racing, block), dtype="f8")
    with pytest.raises(dn.AlreadyExistsError):
        disk.store({"x": (x + 1, {"overwrite": True}), "first": x, "second": once})
    assert list(disk) == ["second", "x"] and disk["second"][:].tolist() == [1]
    assert_same(x[...], ARRAY)


def test_store_names_what_is_wrong_with_an_entry_on_every_rank(x, pool):
    for results in ([x], {"a": ndimage.label(x > 0)}, {"a": None}):
        with pytest.raises(TypeError, match=r"store\(\) (takes a dict|needs for 'a')"):
            pool.store(results)
    if dn.mpi_size() > 1:
        with pytest.raises(dn.CollectiveError, match="same collective calls"):
            pool.store({"a": None if dn.mpi_rank() else ARRAY})
    assert list(pool) == ["x"]


def test_each_computed_array_is_the_callers_own(x):
    first, second = dn.compute(e := x + 1, e)
    assert not np.shares_memory(first, second)


def test_a_pool_can_go_while_a_result_from_it_is_persisted(x, pool):
    kept = (x + 1).persist()
    pool._session.store.delete_pool(pool.name)
    assert_same(kept[...], ARRAY + 1)


def test_a_table_takes_a_reduction_of_each_row_but_none_that_all_rows_need(x):
    assert_same(dn.Table({"sum": x.lazy.sum((1, 2))})["sum"][:], ARRAY.sum((1, 2)))
    with pytest.raises(ValueError, match="needs the same lazy reduction"):
        dn.Loader({"x": x - x.lazy.mean(0)}, 4)
