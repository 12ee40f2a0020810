"""`info`, `stats` and `verify`: the commands that only read."""

import contextlib
import dataclasses
import os
from argparse import Namespace
from typing import Any

import numpy as np

from dosna_like._cli import places, report
from dosna_like._execute.verifying import Damage, damaged_chunks
from dosna_like._graph.locating import visible
from dosna_like.base.errors import listing
from dosna_like.base.geometry import Dimension, dimensions
from dosna_like.base.grid import size_text


def info(given: Namespace) -> None:
    dataset = places.open_dataset(given.source, given)
    geometry, attrs = dataset.geometry, dict(sorted(visible(dataset._slot.get().attrs()).items()))
    names = "shape", "dtype", "nbytes", "chunks", "chunk_grid", "fillvalue", "compression", "compression_opts"
    facts = {name: getattr(dataset, name) for name in names}
    facts |= {"geometry": geometry and dataclasses.asdict(geometry), "attrs": attrs}
    level = "" if dataset.compression_opts is None else f", level {dataset.compression_opts}"
    rows = [
        ("shape", report.shape_text(dataset.shape)),
        ("type", dataset.dtype),
        ("size", size_text(dataset.nbytes)),
        ("chunks", f"{report.shape_text(dataset.chunks)} ({dataset.total_chunks:,} in all)"),
        ("fill value", dataset.fillvalue),
        ("compression", (dataset.compression or "none") + level),
        *((f"axis {number}", _axis_text(axis)) for number, axis in enumerate(dimensions(geometry, 0))),
        *((f"@{name}", _brief(value)) for name, value in attrs.items()),
    ]
    report.say(*report.as_asked(given, facts, report.columns(rows)))


def _axis_text(axis: Dimension) -> str:
    unit = f" {axis.unit}" if axis.unit else ""
    step = f"steps of {axis.scale:.7g}{unit}" if axis.scale else unit and f"in{unit}"
    start = "" if axis.offset is None else f"from {axis.offset:.7g}"
    return ", ".join(filter(None, [axis.name, step, start])) or "unknown"


def _brief(value: Any) -> str:
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    text = value if isinstance(value, str) else " ".join(str(value).split())  # An array may take many lines.
    return text if len(text) <= 100 else f"{text[:97]}..."


def stats(given: Namespace) -> None:
    dataset, wanted = places.open_dataset(given.source, given), np.atleast_1d(given.percentiles)
    facts: dict[str, Any] = {"count": dataset.size}
    if dataset.size:
        values = dataset.percentile(wanted, skipna=given.skipna) if len(wanted) else []
        facts |= {name: getattr(dataset, name)(skipna=given.skipna) for name in ("min", "max", "mean", "std")}
        facts |= {f"p{q:g}": value for q, value in zip(wanted, values, strict=True)}
    lines = report.columns((key, f"{x:.8g}" if isinstance(x, np.floating) else x) for key, x in facts.items())
    if not (given.skipna or given.json) and np.isnan(facts.get("min", 0)):
        lines.append("The data holds NaN; --skipna leaves those out.")
    report.say(*report.as_asked(given, facts, lines))


def verify(given: Namespace) -> int:
    path, found, unchecked, skipped = given.path, list[Damage](), 0, list[str]()
    if places.holds_pools(path, given):
        with places.pools_in(path, given, mode="r") as pools:
            if not (count := sum(map(len, pools.values()))):
                raise ValueError(f"{path} holds no dataset of a store; name a store, a pool or a file")
            for pool in pools.values():
                skipped += places.other_files(path, pool)
                for damage, more in pool._verdicts():
                    found += [x._replace(dataset=places.dataset_path(path, pool, x.dataset)) for x in damage]
                    unchecked += more
    else:
        dataset, count = places.open_dataset(path, given), 1
        folder, name = os.path.split(os.path.abspath(path))
        with contextlib.ExitStack() as stack:
            if name.endswith(".h5") and os.path.isfile(path):  # More is known of a store's dataset.
                pool = stack.enter_context(places.pools_in(folder, given, "hdf5", mode="r"))[places.ITSELF]
                dataset = pool.get(name.removesuffix(".h5"), dataset)
            with dataset._context.collective(f"verify({name!r})") as job:
                found, unchecked = damaged_chunks(job, path, dataset._slot.get())
    outcome = f"{len({each.dataset for each in found})} damaged" if found else "no damage found"
    lines = [*(each.message for each in found), f"{report.counted(count, 'dataset')} read, {outcome}"]
    if unchecked:
        lines.append(f"{report.counted(unchecked, 'chunk')} could not be checked, for lack of a checksum")
    if skipped:
        lines.append(f"Not read, as they are not of the store; name each to check it: {listing(skipped)}")
    facts = dict(datasets=count, damage=[x._asdict() for x in found], unchecked=unchecked, skipped=skipped)
    report.say(*report.as_asked(given, facts, lines))
    return 1 if found else 0
