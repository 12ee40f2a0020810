"""The fast ways to read columns: small chunks in batches, rows in stretches, hits by file, steps ahead."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._graph.chunked import ChunkCache
from dosna_like._table.formats.hdf5 import FilePart
from dosna_like.testing._examples import assert_same, seeds, values
from tests.backends.test_hdf5_backend import damage
from tests.loader.test_loader import our_threads
from tests.support import counting_decodes


@given(st.sampled_from(["u1", "i2", "f4", ">f8", "c16", "S3"]), st.integers(1, 9), seeds, st.data())
def test_a_column_of_small_chunks(tmp_path_factory, dtype, step, seed, data):
    path, shape = tmp_path_factory.mktemp("column") / "x.h5", (60, *[3] * (seed % 2))
    options = {name: data.draw(st.booleans()) for name in ("shuffle", "fletcher32")}
    with h5py.File(path, "w", libver=data.draw(st.sampled_from(["earliest", "v110"]))) as file:
        column = file.create_dataset("x", shape, dtype, chunks=(step, *shape[1:]), compression=1, **options)
        written = data.draw(st.sampled_from([60, 60, 30]))
        column[:written] = np.frombuffer(np.random.default_rng(seed).bytes(48 * 60), dtype)[
            : written * column[:1].size
        ].reshape(written, *shape[1:])
        expected = column[...]
    span, rows = data.draw(st.slices(60)), data.draw(st.lists(st.integers(0, 59), max_size=70))
    assert dn.open(path)[span].tobytes() == expected[span].tobytes()
    for chosen in (rows, sorted(rows)):
        with counting_decodes() as decodes:
            assert dn.Table.open(path)[chosen]["x"].tobytes() == expected[chosen].tobytes()
        assert decodes == [len({row // step for row in rows if row // step * step < written})]


def test_damage_among_small_chunks_is_named(disk, folder):
    disk.create_dataset("x", data=values((1000,), "f8"), chunks=50, compression="lz4")
    damage(folder / "store/pool/x.h5", (350,), bytes(8))
    with pytest.raises(dn.CorruptDataError, match=r"chunk \(7,\)"):
        disk["x"][:]
    delivered = []
    with pytest.raises(dn.CorruptDataError, match=r"chunk \(7,\)"):
        for batch in dn.Loader(disk, 100, transform=lambda batch: batch):
            delivered.append(batch.index[0])
    assert delivered == [0, 100, 200] and not our_threads()


def test_rows_show_the_latest_write(disk):
    dataset = disk.create_dataset("x", 100, "i8", chunks=10, compression="gzip")
    table = dn.Table(disk)[[95, 3]]
    for value in range(4):
        dataset[3] = value
        assert table["x"].tolist() == [0, value]


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_reading_ahead_gives_the_same_batches(disk, shuffle):
    flat = disk.create_dataset("x", data=np.arange(402), chunks=7, compression="zstd")
    columns = {"a": flat.lazy[:201], "b": dn.Ragged(flat, np.arange(0, 403, 2))}
    options = {"shuffle": shuffle, "last": "pad", "rank": 1, "world_size": 3}

    def batches(prefetch):
        kept = list(dn.Loader(columns, 10, prefetch=prefetch, **options))
        return [(b["a"].tolist(), b["b"].tolist(), b.index.tolist(), b.mask.tolist()) for b in kept]

    assert batches(2) == batches(0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three runs, whose keys lie close together, far apart, and nowhere. Each hit knows where it is."""
    folder, random, pairs = tmp_path_factory.mktemp("runs"), np.random.default_rng(0), []
    for run, keys in enumerate([[-2, 0, 1], [1, 10**9], [1]]):
        offsets = np.arange(11) * random.integers(1, 3) * (run < 2)
        key, row = random.choice(keys, offsets[-1]), random.integers(0, 5, offsets[-1])
        columns = {"key": dn.Ragged(key.astype("i4"), offsets), "row": dn.Ragged(row.astype("u2"), offsets)}
        dn.Table(columns).export(folder / f"map{run}.lh5")
        with h5py.File(folder / f"hit{run}.lh5", "w") as file:
            for each in keys:
                file[f"ch{each}/place"] = [(run, each, number) for number in range(5)]
        pairs += [
            [[run, *pair] for pair in zip(*event, strict=True)]
            for event in zip(*columns.values(), strict=True)
        ]
    return folder, pairs


@given(
    st.slices(30) | st.lists(st.integers(0, 29)) | st.lists(st.integers(0, 29)).map(sorted),
    st.none() | st.lists(st.sampled_from([-2, 0, 1, 7, 10**9])),
)
def test_a_join_of_any_events_and_keys(runs, rows, keys):
    folder, pairs = runs
    events = dn.Table.open(folder / "map*.lh5", "table")[rows]
    hits = events.join(folder / "hit*.lh5", "ch{key}", key="key", row="row", keys=keys)
    expected = [
        (event, place[1], place)
        for event, entry in enumerate(events.index)
        for place in pairs[entry]
        if keys is None or place[1] in keys
    ]
    assert len(hits) == len(expected)
    if expected:
        assert (
            list(zip(*(hits[name].tolist() for name in ("event", "key", "place")), strict=True)) == expected
        )
        assert_same(hits.where("any(place == 4)").index, np.flatnonzero([4 in each[2] for each in expected]))


@pytest.mark.parametrize("row", [-1, 5])
def test_a_pair_that_points_outside_its_table(runs, row):
    events = dn.Table({"key": [0, 1], "row": [0, row]})
    with pytest.raises(IndexError, match=rf"event 1 points to row {row} of .*ch1, which has 5 rows"):
        events.join(runs[0] / "hit0.lh5", "ch{key}", key="key", row="row")


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_a_loader_over_many_tables(tmp_path, monkeypatch, shuffle):
    """It visits each table a few times if their rows fit into its cache, and is right if they do not."""
    random, visits = np.random.default_rng(0), []
    with h5py.File(path := tmp_path / "hit.lh5", "w") as file:
        for key in range(6):
            ends = random.integers(0, 3, 40).cumsum()
            columns = {
                "e": random.random((40, 2)),
                "name": random.choice([b"a", b"b" * (key + 1)], 40),
                "r/cumulative_length": ends,
                "r/flattened_data": random.random(ends[-1]),
            }
            for name, data in columns.items():
                file.create_dataset(f"ch{key}/{name}", data=data, chunks=(20, *data.shape[1:]), compression=1)
    pairs = dn.Table({"key": random.integers(0, 6, 600), "row": random.integers(0, 40, 600)})
    hits = pairs.join(path, "ch{key}", key="key", row="row")
    expected, cache, read = hits.read(), ChunkCache(4000), FilePart.read
    monkeypatch.setattr(FilePart, "read", lambda *arguments: visits.append(1) or read(*arguments))
    for batch in dn.Loader(hits, 8, shuffle=shuffle):
        assert all(batch[name].tolist() == column[batch.index].tolist() for name, column in expected.items())
    assert len(visits) <= 24
    for rows in np.split(random.permutation(600), 20):
        found = hits._contents.read(hits.columns, rows, 1, cache)
        assert all(found[name].tolist() == column[rows].tolist() for name, column in expected.items())


@pytest.mark.parametrize("itemsize", [1, 2, 3, 16, 255, 256, 700])
@pytest.mark.parametrize("rows", [1, 5, 1029, 16385])
def test_shuffled_items_of_any_size(tmp_path, itemsize, rows):
    data = np.frombuffer(np.random.default_rng(0).bytes(3 * rows * itemsize), f"V{itemsize}")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=data, chunks=(rows,), shuffle=True)
    assert dn.open(tmp_path / "x.h5")[:].tobytes() == data.tobytes()
    assert dn.open(tmp_path / "x.h5")[-1:].tobytes() == data[-1:].tobytes()
