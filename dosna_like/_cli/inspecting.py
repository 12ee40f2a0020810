"""`info`, `stats`, `verify` and `ls`: the commands that only read."""

import contextlib
import dataclasses
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from dosna_like._cli import places, report
from dosna_like._comm.helpers import mpi_is_root
from dosna_like._dataset import Pool, arguments, history
from dosna_like._execute.verifying import Damage, damaged_chunks
from dosna_like._graph.arrays import found_layout
from dosna_like._graph.locating import visible
from dosna_like.base.errors import listing
from dosna_like.base.geometry import Dimension, dimensions
from dosna_like.base.grid import size_text
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.reader import dataset_layout, filters_of
from dosna_like.formats.zarr import groups
from dosna_like.formats.zarr.catalog import is_catalog
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.io.files import File
from dosna_like.storage import Layout

Node = dict[str, Any]
"""Has a name, and then children, or an array's facts, or a link, or an error."""


def info(given: Namespace) -> None:
    dataset = places.open_dataset(given.source, given)
    geometry, attrs = dataset.geometry, dict(sorted(visible(dataset._slot.get().attrs()).items()))
    names = "shape", "dtype", "nbytes", "chunks", "chunk_grid", "fillvalue", "compression", "compression_opts"
    facts = {name: getattr(dataset, name) for name in names}
    facts |= {
        "geometry": geometry and dataclasses.asdict(geometry),
        "attrs": attrs,
        "history": dataset.history,
    }
    told = history.lines(facts["history"])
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
        *(("" if n else "history", f"{time:19}  {text}") for n, (time, text) in enumerate(told)),
    ]
    report.say(*report.as_asked(given, facts, report.columns(rows)))


def _axis_text(axis: Dimension) -> str:
    unit = f" {axis.unit}" if axis.unit else ""
    step = f"steps of {axis.scale:.7g}{unit}" if axis.scale else unit and f"in{unit}"
    start = "" if axis.offset is None else f"from {axis.offset:.7g}"
    listed = f"at {_brief(axis.coordinates)}" if axis.coordinates else ""
    return ", ".join(filter(None, [axis.name, axis.type, step, start, listed, axis.calendar])) or "unknown"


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


def ls(given: Namespace) -> None:
    path, key = places.split_key(given.path)
    if key is None and places.holds_pools(path, given):
        with places.pools_in(path, given, mode="r") as pools:
            tree = _folder(path, pools) if mpi_is_root() else {}
    elif places.is_hdf5(path):
        with metadata.located(File(path), key or "/") as (file, node, _):
            tree = _hdf5(given.path, node, file, {})
    elif groups.is_node(blobs := places.blobs_of(path, given)) and not is_catalog(blobs.get(DOCUMENT)):
        tree = _zarr(given.path, groups.open_node(blobs, key))
    else:
        tree = _array(given.path, places.open_dataset(given.path, given)._slot.get().layout)
    if tree:
        tree = tree if given.depth is None else _pruned(tree, arguments.integer(given.depth, "--depth", 0))
        report.say(*report.as_asked(given, tree, report.columns(_rows(tree, "", ""))))


def _pruned(node: Node, depth: int) -> Node:
    if not node.get("children"):
        return node
    if not depth:
        return node | {"children": [], "more": len(node["children"])}
    return node | {"children": [_pruned(child, depth - 1) for child in node["children"]]}


def _zarr(name: str, node: Any) -> Node:
    if hasattr(node, "members"):
        members = sorted(node.members(), key=lambda member: member[0])
        return {"name": name, "children": [_zarr(*member) for member in members]}
    return _array(name, found_layout(name, node.shape, node.dtype, groups.chunks_of(node)))


def _array(name: str, layout: Layout, **more: Any) -> Node:
    facts = {"shape": layout.shape, "dtype": str(layout.dtype), "chunks": layout.chunks}
    return {"name": name, **facts, "compression": layout.compression, "nbytes": layout.nbytes, **more}


def _folder(path: str, pools: dict[str, Pool]) -> Node:
    def datasets(pool: Pool) -> Iterator[Node]:
        for name in pool:
            place = places.dataset_path(path, pool, name)
            try:
                stored = os.path.getsize(place) if os.path.isfile(place) else None
                yield _array(os.path.basename(place), pool[name]._slot.get().layout, stored=stored)
            except OSError as error:
                yield {"name": os.path.basename(place), "error": str(error)}
        for other in places.other_files(path, pool):
            yield {"name": os.path.basename(other), "error": "not of the store; name it to see inside"}

    own = pools.pop(places.ITSELF, None)
    inner = [{"name": name, "children": list(datasets(pool))} for name, pool in pools.items()]
    return {"name": path, "children": [*inner, *(datasets(own) if own else ())]}


def _hdf5(name: str, node: Any, file: File, seen: dict[Any, str]) -> Node:
    if isinstance(node, h5py.Dataset):
        layout = dataset_layout(name, node, filters_of(node))
        return _array(name, layout, chunks=node.chunks, stored=node.id.get_storage_size() or None)
    if not isinstance(node, h5py.Group):
        return {"name": name, "error": "a named type, not an array"}
    if seen.setdefault(node.id, node.name) != node.name:  # Hard links may form a loop.
        return {"name": name, "link": seen[node.id]}
    return {"name": name, "children": [_member(member, node, file, seen) for member in node]}


def _member(name: str, group: Any, file: File, seen: dict[Any, str]) -> Node:
    link = group.get(name, getlink=True)
    if isinstance(link, h5py.HardLink):
        try:
            return _hdf5(name, group[name], file, seen)
        except (OSError, KeyError, TypeError, ValueError) as error:
            return {"name": name, "error": str(error)}
    target = f"{link.filename}::{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
    found: Node = {"name": name, "error": "missing"}
    with (
        contextlib.suppress(OSError, KeyError, TypeError, ValueError),
        metadata.located(file, f"{group.name}/{name}") as (holder, node, _),
    ):
        found = _hdf5(name, node, holder, seen) if isinstance(node, h5py.Dataset) else {"name": name}
    return found | {"link": target}


def _rows(node: Node, lead: str, indent: str) -> Iterator[list[str]]:
    label = lead + (node["name"].rstrip("/") + "/" if "children" in node else node["name"])
    forms = {"link": "-> {}", "error": "({})", "more": "({} inside)"}
    notes = [form.format(node[key]) for key, form in forms.items() if key in node]
    if "shape" in node:
        chunks = f"chunks {report.shape_text(node['chunks'])}" if node["chunks"] else ""
        if node["compression"]:
            stored = node.get("stored")
            notes.insert(0, node["compression"] + (f" to {size_text(stored)}" if stored else ""))
        facts = [report.shape_text(node["shape"]), node["dtype"][:24], size_text(node["nbytes"])]
        yield [label, *facts, "  ".join(filter(None, [chunks, *notes]))]
    else:
        yield [" ".join([label, *notes])]
    children = node.get("children", [])
    for child in children:
        last = child is children[-1]
        yield from _rows(child, indent + ("`-- " if last else "|-- "), indent + ("    " if last else "|   "))
