"""Make a weighted spectrum for each detector, build events from an event map, and write a sorted skim.

mpiexec -n 4 python select_events.py [FOLDER]
"""

import sys
from pathlib import Path

import h5py
import numpy as np

import dosna_like as dn

CHANNELS = range(1000, 1040)
PULSER = 999
"""It is in the event map, but has no table of hits."""
COLUMNS = ("energy", "classifier", "t0", "efficiency", *(f"parameter{number}" for number in range(24)))
BINS, RANGE = 200, (0, 100)


def generate(folder, run, events=20_000, channels=CHANNELS, columns=COLUMNS):
    """One run in the LH5 layout: a map from events to hits, and a table of hits for each channel."""
    random, packed = np.random.default_rng(run), {"compression": "gzip", "shuffle": True}
    ends = random.integers(0, 5, events).cumsum()
    keys, rows = random.choice([PULSER, *channels], ends[-1]).astype("i4"), np.zeros(ends[-1], "i4")
    with h5py.File(folder / f"hit{run}.lh5", "w") as file:
        for channel in channels:
            count = np.count_nonzero(keys == channel)
            rows[keys == channel] = np.arange(count)
            table = file.create_group(f"ch{channel}/hit")
            table.attrs["datatype"] = f"table{{{','.join(columns)}}}"
            for name in columns:
                values = (
                    random.uniform(0.5, 1, count) if name == "efficiency" else random.exponential(20, count)
                )
                column = table.create_dataset(name, data=values.astype("f4"), **packed)
                column.attrs["datatype"] = "array<1>{real}"
            table["energy"].attrs["units"] = "keV"
    with h5py.File(folder / f"tcm{run}.lh5", "w") as file:
        table = file.create_group("tcm")
        table.attrs["datatype"] = "table{table_key,row_in_table}"
        for name, values in (("table_key", keys), ("row_in_table", rows)):
            column = table.create_group(name)
            column.attrs["datatype"] = "array<1>{array<1>{real}}"
            for part, data in (("flattened_data", values), ("cumulative_length", ends)):
                column.create_dataset(part, data=data, **packed).attrs["datatype"] = "array<1>{real}"


def spectra(folder):
    """The counts, with a row for each channel, the edges of the bins, and the channels' groups."""
    return dn.Table.open(folder / "hit*.lh5", "ch*/hit").histogram(
        "energy", BINS, RANGE, weights="1 / efficiency", by="group"
    )


def events_of(folder):
    """A row for each event, with its hits as ragged columns such as `geds.energy`."""
    events = dn.Table.open(folder / "tcm*.lh5", "tcm").join(
        folder / "hit*.lh5", "ch{key}/hit", key="table_key", row="row_in_table", nest="geds", missing="skip"
    )
    return events.with_columns(
        multiplicity="count(geds.energy > 5)",
        energy="sum(geds.energy)",
        leader="fill_null(geds.key[argmax(geds.energy)], 0)",
    )


def skim(events):
    chosen = events.where("multiplicity == 2 and energy > 60")
    return chosen[["energy", "leader", "geds.key", "geds.energy", "geds.t0"]].sort("energy", descending=True)


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "events-output")
    folder.mkdir(exist_ok=True)
    for run in range(dn.mpi_rank(), 2, dn.mpi_size()):
        generate(folder, run)
    dn.mpi_barrier()

    with dn.MpiTimer() as timer:
        counts, edges, groups = spectra(folder)
    dn.pprint(f"{len(groups)} spectra of {len(edges) - 1} bins took {timer.time:.2f} s", rank=0)
    dn.Table({"group": groups, "counts": counts}).export(folder / "spectra.lh5", overwrite=True)

    with dn.MpiTimer() as timer:
        chosen = skim(events := events_of(folder))
        chosen.export(folder / "skim.lh5", compression="gzip", overwrite=True)
    dn.pprint(f"a skim of {len(chosen)} of {len(events)} events took {timer.time:.2f} s", rank=0)

    leaders = chosen.group_by("leader").agg(events="count()", energy="mean(energy)")
    dn.pprint(leaders.sort("events", descending=True)[:3].read(), rank=0)


if __name__ == "__main__":
    main()
