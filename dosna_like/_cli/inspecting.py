"""`info`, `stats` and `verify`: the commands that only read."""

import contextlib
import dataclasses
import os
from argparse import Namespace
from typing import Any

import numpy as np

from dosna_like._base.errors import escaped, listing
from dosna_like._base.geometry import Dimension, dimensions
from dosna_like._base.grid import size_text
from dosna_like._cli import places, report
from dosna_like._execute.verifying import Damage, damaged_chunks
from dosna_like._graph.locating import visible


def info(given: Namespace) -> None:
    dataset = places.open_dataset(given.source, given)
    attrs = dict(sorted(visible(dataset._slot.get().attrs()).items()))
    geometry = dataset.geometry
    if given.json:
        names = "shape", "dtype", "nbytes", "chunks", "chunk_grid", "fillvalue", "compression"
        facts = {name: getattr(dataset, name) for name in (*names, "compression_opts")}
        report.say(
            report.json_text({**facts, "geometry": geometry and dataclasses.asdict(geometry), "attrs": attrs})
        )
        return
    level = "" if dataset.compression_opts is None else f", level {dataset.compression_opts}"
    facts = {
        "shape": report.shape_text(dataset.shape),
        "type": dataset.dtype,
        "size": size_text(dataset.nbytes),
        "chunks": f"{report.shape_text(dataset.chunks)} ({dataset.total_chunks:,} in all)",
        "fill value": dataset.fillvalue,
        "compression": (dataset.compression or "none") + level,
    }
    facts |= {f"axis {number}": _axis_text(axis) for number, axis in enumerate(dimensions(geometry, 0))}
    facts |= {f"@{name}": _brief(value) for name, value in attrs.items()}
    report.say(report.fields(facts))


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
    if given.json:
        report.say(report.json_text(facts))
        return
    shown = {name: f"{x:.8g}" if isinstance(x, np.floating) else x for name, x in facts.items()}
    report.say(report.fields(shown))
    if not given.skipna and np.isnan(facts.get("min", 0)):
        report.say("The data holds NaN; --skipna leaves those out.")


def verify(given: Namespace) -> int:
    found: list[Damage] = []
    skipped: list[str] = []
    unchecked = 0
    if places.holds_pools(given.path, given):
        with places.pools_in(given.path, given, places.backend_of(given.path), mode="r") as pools:
            count = sum(map(len, pools.values()))
            if not count:
                raise ValueError(f"{given.path} holds no dataset of a store; name a store, a pool or a file")
            for pool in pools.values():
                skipped += places.other_files(given.path, pool)
                for damage, more in pool._verdicts():
                    found += [
                        x._replace(dataset=places.dataset_path(given.path, pool, x.dataset)) for x in damage
                    ]
                    unchecked += more
    else:
        dataset, count = places.open_dataset(given.path, given), 1
        folder, name = os.path.split(os.path.abspath(given.path))
        with contextlib.ExitStack() as stack:
            if name.endswith(".h5") and os.path.isfile(given.path):  # More is known of a store's dataset.
                pool = stack.enter_context(places.pools_in(folder, given, mode="r"))[places.ITSELF]
                dataset = pool.get(name.removesuffix(".h5"), dataset)
            with dataset._context.collective(f"verify({name!r})") as job:
                found, unchecked = damaged_chunks(job, given.path, dataset._slot.get())
    if given.json:
        facts = {"datasets": count, "damage": [each._asdict() for each in found], "unchecked": unchecked}
        report.say(report.json_text(facts | {"skipped": skipped}))
    else:
        outcome = f"{len({each.dataset for each in found})} damaged" if found else "no damage found"
        total = f"{count} dataset{'s' * (count > 1)} read, {outcome}"
        if unchecked:
            total += (
                f"\n{unchecked:,} chunk{'s' * (unchecked > 1)} could not be checked, for lack of a checksum"
            )
        if skipped:
            total += f"\nNot read, as they are not of the store; name each to check it: {listing(skipped)}"
        report.say("\n".join([*(escaped(each.message) for each in found), total]))
    return 1 if found else 0
