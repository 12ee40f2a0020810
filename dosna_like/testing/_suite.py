"""What every backend must do, on any number of ranks."""

import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

import dosna_like as dn
from dosna_like.base.grid import Array, Region
from dosna_like.testing._examples import COMPRESSIONS, TYPES, assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from dosna_like.testing._model import check_against_model

_plain_and_compressed = pytest.mark.parametrize("compression", [None, "gzip"])


class BackendSuite:
    """Subclass this under a name that pytest collects, and set `backend`.

    Override the fixture `location` if the backend's stores are not named by paths.
    """

    backend: ClassVar[str]
    options: ClassVar[Mapping[str, Any]] = {}
    """Passed to `Cluster`."""
    persistent: ClassVar[bool] = True
    """Whether data outlives its cluster."""
    resumable: ClassVar[bool] = False
    """Whether the store implements `resume`."""
    examples: ClassVar[int] = 40
    """The sequences of calls that are compared with NumPy on one rank. Several ranks take a fifth."""

    @pytest.fixture
    def location(self, tmp_path: Path) -> Iterator[str]:
        """The name of a new store, the same on every rank. Override it if that is no path."""
        path = from_all_ranks(str(tmp_path / uuid.uuid4().hex))[0]
        yield path
        dn.mpi_barrier()
        if dn.mpi_is_root():
            shutil.rmtree(path, ignore_errors=True)

    @pytest.fixture
    def cluster(self, location: str) -> Iterator[dn.Cluster]:
        with dn.Cluster(location, backend=self.backend, threads=2, **self.options) as cluster:
            yield cluster

    @pytest.fixture
    def pool(self, cluster: dn.Cluster) -> dn.Pool:
        return cluster.create_pool("pool")

    def test_any_sequence_of_calls_matches_numpy(self, pool: dn.Pool) -> None:
        check_against_model(pool, max(1, self.examples // (1 if dn.mpi_size() == 1 else 5)))

    def test_pools_form_a_sorted_mapping(self, cluster: dn.Cluster) -> None:
        for name in ("b", "à 1.x", "a"):
            cluster.create_pool(name)
        assert list(cluster) == ["a", "b", "à 1.x"]
        with pytest.raises(dn.AlreadyExistsError):
            cluster.create_pool("a")
        dataset = cluster.create_pool("a", exist_ok=True).create_dataset("x", 3)
        cluster.del_pool("a")
        assert "a" not in cluster and len(cluster) == 2
        with pytest.raises(dn.PoolNotFoundError):
            cluster["a"]
        with pytest.raises(dn.DatasetNotFoundError):
            dataset[0]
        assert list(cluster.create_pool("a")) == []

    def test_datasets_form_a_sorted_mapping(self, pool: dn.Pool) -> None:
        for name in ("smooth", "é b.h5", "a"):
            pool.create_dataset(name, data=[len(name)])
        found = [(name, dataset[0]) for name, dataset in pool.items()]
        assert found == [("a", 1), ("smooth", 6), ("é b.h5", 6)]
        with pytest.raises(dn.DatasetNotFoundError, match="did you mean 'smooth'"):
            pool["smoth"]
        with pytest.raises(dn.AlreadyExistsError):
            pool.create_dataset("a", 5)
        assert pool["a"][0] == 1
        pool["a"].delete()
        pool.del_dataset("smooth")
        assert list(pool) == ["é b.h5"]

    @pytest.mark.parametrize("dtype", TYPES, ids=str)
    def test_every_type_keeps_its_values_and_fill(self, pool: dn.Pool, dtype: Any) -> None:
        data, fill = values((5, 4), dtype), values((), dtype, 1)[()]
        for compression in COMPRESSIONS:
            options: dict[str, Any] = {"chunks": (2, 3), "fillvalue": fill, "compression": compression}
            dataset = pool.create_dataset("x", data=data, overwrite=True, **options)
            assert_same(dataset[...], data)
            assert (dataset.chunks, dataset.fillvalue, dataset.compression) == tuple(options.values())
            assert_same(dataset.clone("y", overwrite=True)[...], np.full(data.shape, fill, dtype))

    @_plain_and_compressed
    @pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,)], ids=str)
    def test_shapes_with_one_element_or_none(self, pool: dn.Pool, shape: Any, compression: Any) -> None:
        data = values(shape, "f4")
        dataset = pool.create_dataset("x", data=data, compression=compression)
        assert_same(dataset.map(lambda block: block + 1, "y")[...], np.asarray(data + 1))
        dataset[...] = 7
        dn.mpi_barrier()
        assert_same(dataset[...], np.full(shape, 7, "f4"))

    @_plain_and_compressed
    @pytest.mark.parametrize("fresh", [True, False])
    def test_ranks_that_share_a_chunk_lose_nothing(
        self, pool: dn.Pool, compression: Any, fresh: bool
    ) -> None:
        rank, size = dn.mpi_rank(), dn.mpi_size()
        dataset = pool.create_dataset("x", (8, 8), "i4", chunks=(8, 8), compression=compression)
        owners = np.arange(64).reshape(8, 8) // 32 % size, np.arange(64).reshape(8, 8) % size
        for run in range(20):
            if fresh:
                dataset.clear()
            if rank < 2:
                dataset[4 * rank : 4 * rank + 4 if size > 1 else 8] = rank + 1 + run
            else:
                dataset[0:0] = 9
            assert dataset.sum() == (owners[0] + 1 + run).sum()
            dataset[owners[1] == rank] = -rank
            assert dataset.sum() == -owners[1].sum()

    @_plain_and_compressed
    def test_threads_that_share_a_chunk_lose_nothing(self, pool: dn.Pool, compression: Any) -> None:
        lanes = 3 * dn.mpi_size()
        dataset = pool.create_dataset("x", (12, lanes), "i2", chunks=(8, -1), compression=compression)

        def write(lane: int) -> None:
            for row in range(12):
                dataset[row, lane] = row * lanes + lane

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(write, range(3 * dn.mpi_rank(), 3 * dn.mpi_rank() + 3)))
        dn.mpi_barrier()
        assert_same(dataset[...], np.arange(12 * lanes, dtype="i2").reshape(12, lanes))

    @_plain_and_compressed
    def test_reads_are_fresh_and_the_callers_own(self, pool: dn.Pool, compression: Any) -> None:
        dataset = pool.create_dataset("x", 6, "i4", chunks=4, compression=compression)
        for value in range(1, 6):
            before = dataset[:3]
            dn.mpi_barrier()
            if dn.mpi_rank() == value % dn.mpi_size():
                dataset[1] = value
            dn.mpi_barrier()
            assert before.tolist() == [0, value - 1, 0]
            before[:] = -1
            assert dataset[:3].tolist() == [0, value, 0]

    @_plain_and_compressed
    def test_negative_zero_keeps_its_sign(self, pool: dn.Pool, compression: Any) -> None:
        dataset = pool.create_dataset("x", 4, chunks=2, compression=compression)
        dataset[:2] = -0.0
        dn.mpi_barrier()
        assert np.signbit(dataset[:]).tolist() == [True, True, False, False]
        assert np.signbit(dataset.copy("y")[:]).tolist() == [True, True, False, False]
        assert np.signbit(dataset.clone("z", fillvalue=-0.0)[:]).all()

    def test_reads_do_not_wait_for_a_busy_rank(self, pool: dn.Pool, tmp_path: Path) -> None:
        """The last rank makes no MPI call until the first has read; a file is the signal."""
        if dn.mpi_size() == 1:
            pytest.skip("it takes two ranks")
        data, signal = values((64, 64), "f8"), from_all_ranks(tmp_path / "read")[0]
        dataset = pool.create_dataset("x", data=data, chunks=8)
        if dn.mpi_is_root():
            assert_same(dataset[...], data)
            (draft := signal.with_name("draft")).touch()
            draft.rename(signal)  # GlusterFS may refuse to create a name that another host is looking up.
        deadline = time.monotonic() + 60
        while not signal.exists():
            assert time.monotonic() < deadline, "rank 0 still waits for its data"
            sum(range(10_000))

    def test_every_handle_follows_a_collective_write(self, pool: dn.Pool) -> None:
        first = pool.create_dataset("x", data=np.arange(6), chunks=2)
        second, view = pool["x"], first.lazy[::2]
        first.apply(lambda block: block * 2)
        assert second[:].tolist() == [0, 2, 4, 6, 8, 10] and view[:].tolist() == [0, 4, 8]
        pool.create_dataset("x", data=np.ones(3, "f4"), overwrite=True)
        assert_same(second[:], np.ones(3, "f4"))

    @_plain_and_compressed
    def test_a_failed_write_changes_nothing(self, pool: dn.Pool, compression: Any) -> None:
        data = np.arange(12)
        dataset = pool.create_dataset("x", data=data, chunks=2, compression=compression)

        def fail_once(block: Array) -> Array:
            return block + 1 // int(block[0] - 8)

        with pytest.raises(dn.CollectiveError, match=r"(?s)rank \d+ failed .* \[8:10\]: ZeroDivisionError"):
            dataset.map(fail_once, "y")
        with pytest.raises(dn.CollectiveError):
            dataset.apply(fail_once)
        assert list(pool) == ["x"]
        assert_same(pool["x"][:], data)
        assert pool.cleanup() == []

    def test_attributes(self, pool: dn.Pool) -> None:
        dataset = pool.create_dataset("x", data=np.arange(4), chunks=2)
        dataset.attrs.update(unit="µm", size=1.5, origin=np.arange(3), gone=True)
        del dataset.attrs["gone"]
        dataset.apply(lambda block: block + 1)
        for attrs in (pool["x"].attrs, dataset.copy("y").attrs):
            assert list(attrs) == ["origin", "size", "unit"]
            assert (attrs["unit"], attrs["size"], attrs["origin"].tolist()) == ("µm", 1.5, [0, 1, 2])
        assert dict(dataset.clone("z").attrs) == {}

    @_plain_and_compressed
    def test_resuming_computes_only_the_rest(self, pool: dn.Pool, compression: Any) -> None:
        if not self.resumable:
            pytest.skip("the backend does not resume")
        done: list[int] = []

        def run(failing: int) -> dn.Dataset:
            def block(region: Region) -> Array:
                if region[0].start == failing:
                    raise RuntimeError("out of time")
                done.append(region[0].start)
                return np.arange(region[0].start, region[0].stop)

            return pool.generate("x", 39, "i8", block, chunks=2, compression=compression, resume="trust")

        with pytest.raises(dn.CollectiveError):
            run(30)
        assert "x" not in pool and any(from_all_ranks(done))
        assert_same(run(-1)[:], np.arange(39))
        assert sorted(start for part in from_all_ranks(done) for start in part) == list(range(0, 39, 2))
        assert pool.cleanup() == []

    def test_data_outlives_its_cluster(self, cluster: dn.Cluster, pool: dn.Pool, location: str) -> None:
        data = values((5, 3), "u2")
        dataset = pool.create_dataset("x", data=data, chunks=2, fillvalue=7)
        dataset.attrs["unit"] = "mm"
        cluster.close()
        with pytest.raises(ValueError, match="closed"):
            dataset[0]
        if self.persistent:
            with dn.Cluster(location, backend=self.backend, mode="r", **self.options) as again:
                dataset = again["pool"]["x"]
                assert (dataset.chunks, dataset.fillvalue, dict(dataset.attrs)) == ((2, 2), 7, {"unit": "mm"})
                with pytest.raises(dn.ReadOnlyError):
                    dataset[0] = 1
                assert_same(dataset[...], data)

    def test_a_writer_changes_several_datasets(self, pool: dn.Pool) -> None:
        some, every = (pool.create_dataset(name, data=np.arange(6), chunks=2) for name in ("some", "every"))
        with pool.writer() as writer:
            writer["some"].add(1, 1)
            writer["every"][dn.mpi_rank() :: dn.mpi_size()] = -1
            writer["some"].attrs["unit"] = "mm"
            assert some[1] == every[1] == 1
        assert some[:].tolist() == [0, 1 + dn.mpi_size(), 2, 3, 4, 5] and every[:].tolist() == [-1] * 6
        assert dict(pool["some"].attrs) == {"unit": "mm"}

    def test_growing(self, pool: dn.Pool) -> None:
        """For a store that sets `grows`. Any other must refuse."""
        rank, size = dn.mpi_rank(), dn.mpi_size()
        options: dict[str, Any] = {"maxshape": (None, 2), "chunks": (4, 1), "fillvalue": 7}
        if not pool._session.store.grows:
            with pytest.raises(NotImplementedError, match="cannot grow"):
                pool.create_dataset("x", (0, 2), "i4", **options)
            return
        dataset = pool.create_dataset("x", (0, 2), "i4", **options)
        if pool._session.store.appends:
            firsts = [dataset.append([[rank, number]] * 3) for number in range(5)]
        else:
            with dataset.writer() as writer:
                writer.append([[rank, number] for number in range(5) for _ in range(3)])
            firsts = list(range(15 * rank, 15 * rank + 15, 3))
        assert dataset.max() == max(4, size - 1) and dataset.shape == (15 * size, 2)
        for number, first in enumerate(firsts):
            assert dataset[first : first + 3].tolist() == [[rank, number]] * 3
        kept = dataset[:2].tolist()
        dataset.resize(2)
        dataset.resize(9)
        assert dataset[...].tolist() == pool["x"][...].tolist() == kept + [[7, 7]] * 7
