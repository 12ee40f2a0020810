"""Follow an event map to the hits of ten detectors, cut on their energy, and load one classifier.

mpiexec -n 4 python select_events.py [FOLDER]
"""

import sys
from pathlib import Path

import h5py
import numpy as np

import dosna_like as dn

CHANNELS = range(1000, 1020)
DETECTORS = CHANNELS[::2]


def generate(folder, run, events=20_000):
    """One run in the LH5 layout: a map from events to hits, and a table of hits for each channel."""
    random, packed = np.random.default_rng(run), {"compression": "gzip", "shuffle": True}
    ends = random.integers(0, 5, events).cumsum()
    keys, rows = random.choice(CHANNELS, ends[-1]).astype("i4"), np.empty(ends[-1], "i4")
    with h5py.File(folder / f"hit{run}.lh5", "w") as file:
        for channel in CHANNELS:
            count = np.count_nonzero(keys == channel)
            rows[keys == channel] = np.arange(count)
            table = file.create_group(f"ch{channel}/hit")
            table.attrs["datatype"] = "table{energy,classifier,t0}"
            for name in ("energy", "classifier", "t0"):
                column = table.create_dataset(name, data=random.exponential(20, count).astype("f4"), **packed)
                column.attrs["datatype"] = "array<1>{real}"
    with h5py.File(folder / f"tcm{run}.lh5", "w") as file:
        table = file.create_group("tcm")
        table.attrs["datatype"] = "table{table_key,row_in_table}"
        for name, values in (("table_key", keys), ("row_in_table", rows)):
            column = table.create_group(name)
            column.attrs["datatype"] = "array<1>{array<1>{real}}"
            for part, data in (("flattened_data", values), ("cumulative_length", ends)):
                column.create_dataset(part, data=data, **packed).attrs["datatype"] = "array<1>{real}"


def select(folder):
    events = dn.Table.open(folder / "tcm*.lh5", "tcm")
    hits = events.join(
        folder / "hit*.lh5", "ch{key}/hit", key="table_key", row="row_in_table", keys=DETECTORS
    )
    return hits.where("energy > 25")


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "events-output")
    folder.mkdir(exist_ok=True)
    for run in range(dn.mpi_rank(), 8, dn.mpi_size()):
        generate(folder, run)
    dn.mpi_barrier()

    with dn.MpiTimer() as timer:
        selected = select(folder)
        classifier = selected["classifier"]
    dn.pprint(f"{len(selected)} hits pass, with mean classifier {classifier.mean():.4f}", rank=0)
    dn.pprint(f"the query took {timer.time:.2f} s", rank=0)
    selected[["event", "key", "classifier"]].export(folder / "selected.lh5", overwrite=True)


if __name__ == "__main__":
    main()
