"""Cuts, joins, histograms, groups and sorting on tables."""

import functools
import glob
from pathlib import Path

import h5py
import numpy as np
from examples import select_events

import dosna_like as dn
from benchmarks.harness import OURS, OUT, Contender, Job, cores, with_fsync

BY_HAND = "h5py and NumPy"
DETECTORS = select_events.CHANNELS[:20:2]
PACKED = {"compression": "gzip", "shuffle": True}


def prepare_tables(chunk):
    for number in range(10):
        random = np.random.default_rng(number)
        with h5py.File(f"table{number}.h5", "w") as file:
            for name in ("energy", "classifier", "t0", "baseline"):
                data = random.exponential(20, 10**6).astype("f4")
                file.create_dataset(f"hit/{name}", data=data, chunks=(chunk,), **PACKED)


def prepare_channels():
    for number in range(10):
        random = np.random.default_rng(number)
        with h5py.File(f"table{number}.h5", "w") as file:
            for channel in range(10, 30):
                for name in select_events.COLUMNS:
                    data = random.exponential(20, 5000).astype("f4")
                    column = file.create_dataset(f"ch{channel}/hit/{name}", data=data, **PACKED)
                    column.attrs["datatype"] = "array<1>{real}"


def cut_by_hand(groups):
    found = []
    for path in sorted(glob.glob("table*.h5")):
        with h5py.File(path) as file:
            found += [file[f"{g}/classifier"][:][file[f"{g}/energy"][:] > 25] for g in groups(file)]
    return np.concatenate(found)


def cut_by_us(group):
    return dn.Table.open("table*.h5", group).where("energy > 25")["classifier"]


def prepare_events():
    for run in range(8):
        select_events.generate(Path(), run, 500_000, select_events.CHANNELS[:20], select_events.COLUMNS[:3])


def hits_of_events():
    events = dn.Table.open("tcm*.lh5", "tcm")
    return events.join("hit*.lh5", "ch{key}/hit", key="table_key", row="row_in_table", keys=DETECTORS)


def query_by_hand():
    """It gives the hits in the order of the events, as ours does."""
    found = []
    for run in range(8):
        with h5py.File(f"tcm{run}.lh5") as events, h5py.File(f"hit{run}.lh5") as hits:
            keys, rows = (events[f"tcm/{name}/flattened_data"][:] for name in ("table_key", "row_in_table"))
            passed, values = np.zeros(len(keys), bool), np.empty(len(keys), "f4")
            for channel in DETECTORS:
                places = np.flatnonzero(keys == channel)
                places = places[hits[f"ch{channel}/hit/energy"][:][rows[places]] > 25]
                passed[places], values[places] = True, hits[f"ch{channel}/hit/classifier"][:][rows[places]]
            found.append(values[passed])
    return np.concatenate(found)


def prepare_detectors():
    for run in range(8):
        select_events.generate(Path(), run, 100_000)


def spectra_by_hand():
    """It opens each file once, and only the two columns that it needs."""
    counts = np.zeros((len(select_events.CHANNELS), select_events.BINS))
    for path in glob.glob("hit*.lh5"):
        with h5py.File(path) as file:
            for row, channel in zip(counts, select_events.CHANNELS, strict=True):
                energy, efficiency = (file[f"ch{channel}/hit/{name}"][:] for name in ("energy", "efficiency"))
                row += np.histogram(energy, select_events.BINS, select_events.RANGE, weights=1 / efficiency)[
                    0
                ]
    return counts


def epoch_of_hits(shuffle):
    def begin():
        hits = hits_of_events()[["energy", "classifier", "t0"]]
        loader = dn.Loader(hits, 256, shuffle=shuffle)
        return lambda: [(batch.index, batch["energy"]) for batch in loader]

    return Contender(begin)


def check_epoch_of_hits(seen):
    entries, energies = map(np.concatenate, zip(*seen, strict=True))
    np.testing.assert_array_equal(energies[entries.argsort()], hits_of_events()["energy"])


def query(name, work, least, prepare, by_us, by_hand, tolerance=0):
    def check(found):
        np.testing.assert_allclose(found, by_hand(), tolerance)

    contenders = {OURS: Contender(lambda: by_us), BY_HAND: Contender(lambda: by_hand)}
    return Job(name, work, least, prepare, check, contenders)


def table(name, chunk):
    return query(
        name,
        f"open 10 gzip files of a million rows in chunks of {chunk:,}, cut on one column, read another",
        1.5,
        functools.partial(prepare_tables, chunk),
        lambda: cut_by_us("hit"),
        lambda: cut_by_hand(lambda file: ["hit"]),
    )


ROWS, GIVEN, RESULT = 20_000_000, "hits.parquet", str(OUT / "result.parquet")
AGGREGATES = {"total": ("energy", "sum"), "mean": ("t0", "mean"), "highest": ("energy", "max")}


def prepare_parquet():
    """With pyarrow's defaults: Snappy, and row groups of about a million rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, names = np.random.default_rng(0), pa.array([f"V{number:05}A" for number in range(1000)])
    columns = {
        "key": random.integers(100_000, size=ROWS),
        "energy": random.exponential(20, ROWS),
        "t0": random.random(ROWS, "f4"),
        "detector": names.take(random.integers(1000, size=ROWS)),
    }
    pq.write_table(pa.table(columns), GIVEN)


def by_us(groups):
    table = dn.Table.open(GIVEN)
    calls = {name: f"{function}({column})" for name, (column, function) in AGGREGATES.items()}
    (table.group_by("key").agg(hits="count()", **calls) if groups else table.sort("energy")).export(RESULT)


def by_pandas(groups):
    import pandas as pd

    if groups:
        frame = pd.read_parquet(GIVEN, columns=["key", "energy", "t0"])
        frame = frame.groupby("key", as_index=False).agg(hits=("key", "size"), **AGGREGATES)
    else:
        frame = pd.read_parquet(GIVEN).sort_values("energy", kind="stable")
    frame.to_parquet(RESULT, index=False, compression=None, use_dictionary=["detector"])


def by_polars(groups):
    import polars as pl

    frame = pl.scan_parquet(GIVEN)
    calls = {name: getattr(pl.col(column), function)() for name, (column, function) in AGGREGATES.items()}
    frame = (
        frame.group_by("key").agg(hits=pl.len(), **calls).sort("key")
        if groups
        else frame.sort("energy", maintain_order=True)
    )
    frame.sink_parquet(RESULT, compression="uncompressed")


def by_duckdb(groups):
    """Its sort is not stable."""
    import duckdb

    calls = ", ".join(f"{function}({column}) as {name}" for name, (column, function) in AGGREGATES.items())
    query = f"select * from '{GIVEN}' order by energy"
    query = (
        f"select key, count(*) as hits, {calls} from '{GIVEN}' group by key order by key" if groups else query
    )
    with duckdb.connect(config={"threads": cores()}) as database:
        database.execute(
            f"set enable_progress_bar = false; copy ({query}) to '{RESULT}' (compression uncompressed)"
        )


def check_parquet(groups, _):
    import pyarrow.parquet as pq

    found, given = pq.read_table(RESULT), pq.read_table(GIVEN)
    key, energy, t0 = (given[name].to_numpy() for name in ("key", "energy", "t0"))
    if groups:
        counts, highest = np.bincount(key), np.zeros(len(found))
        np.maximum.at(highest, key, energy)
        expected = (
            np.arange(len(found)),
            counts,
            np.bincount(key, energy),
            np.bincount(key, t0) / counts,
            highest,
        )
        np.testing.assert_allclose([column.to_numpy() for column in found.columns], expected, 1e-5)
        return
    ordered, some = found["energy"].to_numpy(), slice(0, ROWS // 200)
    np.testing.assert_array_equal(ordered, np.sort(energy))
    rows = found.take(ordered.searchsorted(energy[some]))
    assert rows.cast(given.schema).equals(given[some])


def relational(name, work, groups):
    """Two jobs, since the ratio to pandas has a target of its own. Our exports are synced, so all are."""

    def contender(function, ranks=1):
        own = Contender(lambda: functools.partial(function, groups), ranks)
        return own if function is by_us else with_fsync(own)

    work, check = (
        f"20 million rows of 4 columns, Parquet to Parquet, {work}",
        functools.partial(check_parquet, groups),
    )
    peers = {"Polars": contender(by_polars), "DuckDB": contender(by_duckdb)}
    return [
        Job(name, work, 0.5, prepare_parquet, check, {OURS: contender(by_us, 2), **peers}),
        Job(
            f"{name}-pandas",
            work,
            2,
            prepare_parquet,
            check,
            {OURS: contender(by_us, 2), "pandas": contender(by_pandas)},
        ),
    ]


JOBS = [
    *relational("table-group-by", "a count, a sum, a mean and a maximum for 100,000 keys", groups=True),
    *relational("table-sort", "sorted by a float", groups=False),
    table("table-4096", 4096),
    table("table-16384", 16384),
    table("table", 65536),
    query(
        "channels",
        "open 10 files of 20 tables of 28 gzip columns of 5,000 rows, cut on one column, read another",
        1,
        prepare_channels,
        lambda: cut_by_us("ch*/hit"),
        lambda: cut_by_hand(lambda file: [f"{channel}/hit" for channel in file]),
    ),
    query(
        "events",
        "follow the event map of 8 runs of 500,000 events to ten detectors, cut, and read a column",
        1,
        prepare_events,
        lambda: hits_of_events().where("energy > 25")["classifier"],
        query_by_hand,
    ),
    query(
        "spectrum",
        "the weighted spectra of select_events.py, on 8 runs of 40 channels of 28 columns of 5,000 rows",
        1,
        prepare_detectors,
        lambda: select_events.spectra(Path())[0],
        spectra_by_hand,
        tolerance=1e-5,  # NumPy rounds each file's sums to the weights' float32.
    ),
    Job(
        "loader-join",
        "a shuffled epoch of 3 columns of the 400,000 hits of a join of 80 tables, batches of 256",
        1 / 5,
        prepare_detectors,
        check_epoch_of_hits,
        {OURS: epoch_of_hits(True), "our sequential epoch": epoch_of_hits(False)},
    ),
]
