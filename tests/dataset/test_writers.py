"""`ds.writer()` and `TableWriter`: results from many ranks, whole or not at all."""

import tracemalloc

import lh5
import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._dataset import transaction
from dosna_like.base.grid import MIB
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from tests.support import given_on_all_ranks, run

collective = pytest.mark.collective
RANK, SIZE = dn.mpi_rank(), dn.mpi_size()


@st.composite
def writes(draw):
    shape = draw(_examples.shapes())
    steps = draw(st.lists(st.tuples(st.integers(0, 3), st.booleans(), _examples.indices(shape)), max_size=8))
    return shape, draw(_examples.tiles(shape)), steps, draw(st.sampled_from([0, MIB]))


@collective
@given_on_all_ranks(writes(), 0.6)
def test_writes_and_sums_equal_numpys(pool, monkeypatch, example):
    shape, chunks, steps, held = example
    monkeypatch.setattr(transaction, "_MOST_HELD", held)
    before = np.asarray(values(shape, ">i4"))
    x, expected = (
        pool.create_dataset("x", data=before, chunks=chunks, compression="lz4", overwrite=True),
        before.copy(),
    )
    with x.writer() as writer:
        for rank, adds, index in sorted(steps * 2, key=lambda step: step[0] % SIZE):
            try:
                places = np.arange(expected.size).reshape(shape)[index]
            except IndexError:
                with pytest.raises(IndexError):
                    writer[index] = 1
                continue
            data = np.arange(places.size, dtype="i4").reshape(places.shape) + rank
            if adds:
                np.add.at(expected.reshape(-1), places, data)
            else:
                expected[index] = data
            if rank % SIZE == RANK:
                (writer.add if adds else writer.__setitem__)(index, data)
        assert x.sum() == before.sum()
    assert_same(x[...], expected)


@collective
def test_overlapping_tiles_add_up_and_the_rest_of_the_dataset_stays(pool):
    x = pool.create_dataset("x", (40, 40), "f4", chunks=16, geometry=dn.Geometry("yx"))
    x.attrs["note"], expected = "kept", np.zeros((40, 40), "f4")
    with x.writer() as writer:
        for number, corner in enumerate(range(0, 30, 3)):
            window = np.s_[corner : corner + 12, 5:]
            expected[window] += number
            if number % SIZE == RANK:
                writer.add(window, number)
        with pytest.raises(TypeError):
            writer.add(0, 1j)
    assert_same(x[...], expected)
    assert (dict(x.attrs), x.geometry.names, x.chunks) == ({"note": "kept"}, ("y", "x"), (16, 16))
    with pytest.raises(ValueError, match="only within its with block"):
        writer[0] = 1


@collective
@pytest.mark.parametrize("more", [False, True])
def test_an_error_on_one_rank_leaves_nothing(pool, folder, more):
    x = pool.create_dataset("x", data=[1, 2])
    with pytest.raises(KeyError, match="oh"), x.writer() as writer, dn.TableWriter(folder / "t.h5") as table:
        writer[0] = 5
        table.append({"a": [1]})
        if RANK == SIZE - 1:
            raise KeyError("oh")
        if more:
            x.sum()
    assert (
        x[:].tolist() == [1, 2]
        and pool.cleanup() == []
        and {each.name for each in folder.iterdir()} <= {"store"}
    )


def test_an_error_beside_the_programs_own_barrier_ends_the_job(tmp_path):
    code = """
        with dn.Cluster("store").create_pool("p").create_dataset("x", 4).writer():
            if dn.mpi_rank():
                raise KeyError("oh")
            dn.mpi_comm().Barrier()
    """
    assert "KeyError" in run(code, 2, {"DOSNA_LIKE_WAIT_SECONDS": "0.5"}, ok=False, cwd=tmp_path).stderr


def test_writes_wait_outside_memory(disk, monkeypatch):
    monkeypatch.setenv("DOSNA_LIKE_MEMORY", "16MiB")
    x, rows = disk.create_dataset("x", (8192, 1024), "f8"), np.random.default_rng(0).permutation(8192)
    tracemalloc.start()
    with x.writer() as writer:
        for batch in rows.reshape(-1, 32):
            writer[batch] = batch[:, None]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3
    assert_same(x[:, 5], np.arange(8192.0))


def batch_of(rows):
    ragged = dn.Ragged(np.repeat(rows, rows % 3).astype("f4"), np.append(0, np.cumsum(rows % 3)))
    return {"n": rows, "hit.t": ragged, "text": ["é" * row for row in rows], "odd": rows % 2 == 1}


@collective
@pytest.mark.parametrize("indexed", [False, True])
def test_a_table_from_all_ranks(folder, indexed):
    batches, path = np.random.default_rng(0).permutation(24).reshape(-1, 4), folder / "t.h5"
    with dn.TableWriter(path, "out/rows", compression="gzip") as writer:
        for rows in [np.arange(0), *batches[RANK::SIZE]] if RANK != 2 else []:
            writer.append(batch_of(rows), rows if indexed else None)
    rows = np.concatenate([batches[rank::SIZE].ravel() for rank in range(SIZE) if rank != 2])
    expected, table = batch_of(np.sort(rows) if indexed else rows), dn.Table.open(path, "out/rows")
    assert table.columns == list(expected) and table["hit.t"].tolist() == expected["hit.t"].tolist()
    assert [text.decode() for text in table["text"]] == expected["text"]
    assert_same(table["odd"], expected["odd"])
    assert_same(lh5.read("out/rows", str(path))["n"].nda, expected["n"])


@collective
def test_batches_that_do_not_fit_are_named(folder):
    with dn.TableWriter(folder / "t.h5") as writer:
        writer.append({"a": [1]})
        for columns, index, words in [
            ({"a": [1.5]}, None, "column 'a' is .*int64.* in an earlier batch"),
            ({"b": [1]}, None, "missing in this one"),
            ({"a": [1]}, [0], "has an index"),
            ({"a": [1]}, [0, 1], "for each of the 1 rows"),
        ]:
            with pytest.raises(ValueError, match=words):
                writer.append(columns, index)
    assert dn.Table.open(folder / "t.h5", "table")["a"].tolist() == [1] * SIZE
    with pytest.raises(dn.AlreadyExistsError), dn.TableWriter(folder / "t.h5"):
        pass
    with dn.TableWriter(folder / "t.h5", overwrite=True) as writer:
        writer.append({"a": np.empty(0)})
    assert dn.Table.open(folder / "t.h5", "table").columns == ["a"]
    if SIZE > 1:
        with (
            pytest.raises(ValueError, match="in rank 0, but missing in rank 1"),
            dn.TableWriter(folder / "u.h5") as w,
        ):
            w.append({"ab"[RANK > 0]: [1]})
