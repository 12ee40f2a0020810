"""How a dataset was made: records in one of its attributes, as JSON. And the units that its making keeps."""

import contextlib
import datetime
import functools
import importlib
import json
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._dataset.attributes import portable
from dosna_like._dataset.formulas import bare, filled
from dosna_like._dataset.slots import DerivedSlot, Slot, Step
from dosna_like._graph.locating import HISTORY_ATTR
from dosna_like.storage import Source, Volume

Record: TypeAlias = dict[str, Any]

_LARGEST = 16_000  # Characters of JSON.
_MOST_STEPS, _MOST_INPUTS, _LONGEST_STEP, _LONGEST_INLINE = 20, 16, 240, 60
_FIELDS = {"time": str, "version": str, "name": str, "steps": list, "inputs": list}
_WRITER = ["writer()"]
_ending_in_a_writer = deque[str](maxlen=1024)
"""Versions of datasets whose last record is that. Any other call that adds one makes a new version."""
_SHOWN_OPTIONS = "dtype", "chunks", "fillvalue", "compression", "compression_opts", "maxshape"

_UNITS = "units", "unit", "calendar"
_COPYING = frozenset({"copy", "store", "persist", "export"})
_SUMS_AND_DIFFERENCES = frozenset({
    "sum", "std", "white_tophat", "black_tophat", "morphological_gradient", "morphological_laplace",
})  # fmt: skip
"""They keep any units but those of dates."""
_KEEPING_UNITS = frozenset({
    "index", "T", "transpose", "reshape", "astype", "moveaxis", "swapaxes", "squeeze", "expand_dims", "flip",
    "roll", "pad", "sort",
    "mean", "min", "max", "median", "percentile", "quantile",
    "uniform_filter", "uniform_filter1d", "median_filter", "rank_filter", "percentile_filter",
    "minimum_filter", "minimum_filter1d", "maximum_filter", "maximum_filter1d",
    "grey_erosion", "grey_dilation", "grey_opening", "grey_closing",
    "affine_transform", "downsample", "map_coordinates", "rotate", "shift", "zoom",
})  # fmt: skip
_WEIGHTED = frozenset({"convolve", "convolve1d", "correlate", "correlate1d"})


def stored_in(source: Source) -> list[Record]:
    """Another program may have left anything there, so what is no record is passed over."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        if isinstance(found := json.loads(text := source.attr(HISTORY_ATTR)), list):
            records = list(filter(_is_record, found))
            return _bounded(records) if len(text) > _LARGEST else records
    return []


def _is_record(record: object) -> bool:
    if not (isinstance(record, dict) and all(isinstance(record.get(x), kind) for x, kind in _FIELDS.items())):
        return False
    is_text = all(isinstance(text, str) for text in record["steps"] + record["inputs"])
    return is_text and isinstance(record.get("omitted", 0), int) and len(str(record)) < _LARGEST // 2


def of(slots: Sequence[Slot]) -> list[Record]:
    """The records of the arrays under some slots, each once and oldest first."""
    if len(roots := _roots(slots)) == 1:
        return stored_in(roots[0].get())
    found: dict[str, Record] = {}
    for root in roots[:_MOST_INPUTS]:
        repeats = Counter[str]()  # An iteration may leave equal records within one tick.
        for record in stored_in(root.get()):
            repeats[text := json.dumps(record | {"omitted": 0})] += 1
            found.setdefault(f"{repeats[text]} {text}", record)
    return _bounded(sorted(found.values(), key=lambda record: record["time"]))


def _bounded(records: list[Record]) -> list[Record]:
    """The oldest stays, with as many of the newest as fit. The first of those counts the ones omitted."""
    sizes = [len(json.dumps(record)) + 2 for record in records]
    stop, excess = 1, sum(sizes) - _LARGEST + 30
    while excess > 0 and stop < len(records) - 1:
        stop, excess = stop + 1, excess - sizes[stop]
    if stop == 1:
        return records
    omitted = stop - 1 + sum(record.get("omitted", 0) for record in records[1 : stop + 1])
    return [records[0], records[stop] | {"omitted": omitted}, *records[stop + 1 :]]


def _roots(slots: Sequence[Slot]) -> list[Slot]:
    return list(dict.fromkeys(root for slot in slots for root in slot.roots()))


def attrs_for(name: str, step: Step, options: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The history of a result whose last step is this, and its units if they still hold."""
    operands = [each for each in step.operands if isinstance(each, Slot)]
    shown = {key: options[key] for key in _SHOWN_OPTIONS if options.get(key) is not None}
    steps = _steps(step._replace(arguments={**step.arguments, **shown}))
    names = list(dict.fromkeys(map(_input_name, _roots(operands))))
    record = _record(name, steps, _shortened(names, _MOST_INPUTS))
    is_number = options.get("dtype") is None or np.dtype(options["dtype"]).kind in "iufc"
    first = step.operands[0] if step.operands and is_number else None
    is_copy = step.form.partition("(")[0] in _COPYING  # That of a stored array has all of its attributes.
    holds = isinstance(first, Slot) and (bool(first.step) or not is_copy)
    units = units_of(cast(Slot, first), *[step] * (not is_copy)) if holds else {}
    return units | {HISTORY_ATTR: json.dumps(_bounded([*of(operands), record]))}


def attrs_for_export(slot: Slot, path: str) -> dict[str, Any]:
    """An array that is exported as it is stored gets no new record."""
    if isinstance(slot, DerivedSlot):
        return attrs_for(os.path.basename(os.path.normpath(path)), call("export", [slot]))
    return {HISTORY_ATTR: json.dumps(records)} if (records := of([slot])) else {}


def after_a_writer(name: str, volume: Volume) -> dict[str, Any]:
    """The attributes to change. Writers in a row share one record, so that a step costs none."""
    if volume.version in _ending_in_a_writer:
        return {}
    records = stored_in(volume)
    if records and records[-1]["steps"] == _WRITER:
        _ending_in_a_writer.extend(filter(None, [volume.version]))
        return {}
    return {HISTORY_ATTR: json.dumps(_bounded([*records, _record(name, _WRITER, [])]))}


def _record(name: str, steps: list[str], inputs: list[str]) -> Record:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    version = importlib.import_module("dosna_like").__version__
    return {"time": now, "version": version, "name": _cut(name, 80), "steps": steps, "inputs": inputs}


def lines(records: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """For showing records: the time beside the first line of each."""
    for record in records:
        if record.get("omitted"):
            yield "", f"({record['omitted']:,} omitted)"
        *first, last = record["steps"] or [""]
        for number, text in enumerate([*first, f"{record['name']} = {last}"]):
            yield "" if number else record["time"][:19].replace("T", " "), text


def call(verb: str, given: Sequence[object], named: Mapping[str, Any] = {}) -> Step:
    """A call as a step. Among `given`, a dict has more of the named arguments."""
    operands: list[Slot | str] = []
    arguments: dict[str, Any] = {}
    for each in given:
        if isinstance(each, dict):
            arguments |= each
        elif each is not None:
            slot = each if isinstance(each, Slot) else getattr(each, "_slot", None)
            operands.append(slot if isinstance(slot, Slot) else _shown(each))
    return Step(f"{verb}({', '.join(['{}'] * len(operands))})", operands, arguments | dict(named))


def changed(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that do not have their default."""
    return {key: x for key, x in arguments.items() if describe(x) != describe(defaults.get(key))}


def _steps(last: Step) -> list[str]:
    """A short step that is used once is written into its user. The others get the names t1, t2 and so on."""
    order: dict[Slot, Step] = {}
    pending = _with_steps(last)
    while pending:  # A chain may be too long for recursion.
        slot, step = pending[-1]
        if missing := [each for each in _with_steps(step) if each[0] not in order]:
            pending += reversed(missing)
        else:
            order.setdefault(pending.pop()[0], step)
    uses = Counter(slot for step in (*order.values(), last) for slot, _ in _with_steps(step))
    texts: dict[Slot, str] = {}
    steps: list[str] = []

    def text_of(step: Step) -> str:
        parts = (x if isinstance(x, str) else texts.get(x) or _input_name(x) for x in step.operands)
        text = filled(step.form, parts)
        if more := ", ".join(f"{key}={_shown(x)}" for key, x in step.arguments.items() if x is not None):
            text = f"{text[:-1]}{'' if text.endswith('()') else ', '}{more})"
        return _cut(text, _LONGEST_STEP)

    for slot, step in order.items():
        texts[slot] = text_of(step)
        if uses[slot] > 1 or len(texts[slot]) > _LONGEST_INLINE:
            steps.append(f"t{len(steps) + 1} = {bare(texts[slot])}")
            texts[slot] = f"t{len(steps)}"
    return _shortened([*steps, text_of(last)], _MOST_STEPS)


def _with_steps(step: Step) -> list[tuple[Slot, Step]]:
    return [(each, each.step) for each in step.operands if isinstance(each, Slot) and each.step]


def _shortened(texts: list[str], most: int) -> list[str]:
    half = most // 2
    return texts if len(texts) <= most else [*texts[:half], f"({len(texts) - most} more)", *texts[-half:]]


def _cut(text: str, length: int) -> str:
    """To about so many characters of JSON, which takes up to twelve for one."""
    kept = text[:length]
    while len(json.dumps(kept)) > length + 2:
        kept = kept[: len(kept) * 9 // 10]
    return kept if kept == text else f"{kept}..."


def _input_name(slot: Slot) -> str:
    """A key within a user's file follows the file's name, without its folder."""
    source, name = slot.get(), slot.base.name
    path = None if isinstance(source, Volume) else getattr(getattr(source, "file", None), "path", None)
    return _cut(name if path is None or (file := os.path.basename(path)) == name else f"{file}::{name}", 80)


def _shown(value: Any) -> str:
    """A function shows only its name, since what it is bound to may be a path or a key."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return str(np.dtype(value))
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.size <= 9 and value.dtype.kind in "biufc" and value.dtype.char not in "gG"
        return _shown(value.tolist()) if is_plain else f"array{value.shape}"
    if isinstance(value, tuple | list):
        items = ", ".join(map(_shown, value[:9])) + ", ..." * (len(value) > 9)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, int | float | complex | str | slice | None):
        return repr(value)[:40]
    if isinstance(slot := getattr(value, "_slot", None), Slot):
        return _input_name(slot)
    while isinstance(value, functools.partial):
        value = value.func
    return str(getattr(value, "__name__", type(value).__name__))[:40]


class WithUnits:
    """The attributes of an expression. A view has all of its dataset's, and any other only the units."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self._source = slot, slot.get()

    def attrs(self) -> dict[str, Any]:
        return self._source.attrs() or units_of(self._slot)

    def attr(self, name: str) -> Any:
        return self.attrs()[name] if name in _UNITS else self._source.attr(name)


def units_of(slot: Slot, *later: Step) -> dict[str, Any]:
    """The attributes that name the units of an array, if they hold after its steps and any `later` ones."""
    steps = list(later)
    while slot.step:
        first, is_number = slot.step.operands[0], slot.get().layout.dtype.kind in "iufc"
        if not (isinstance(first, Slot) and is_number):
            return {}
        steps.append(slot.step)
        slot = first
    if not all(map(_keeps_units, steps)):
        return {}
    attrs = slot.get().attrs()
    if "scale_factor" in attrs or "add_offset" in attrs:  # The units are those of the unpacked values.
        return {}
    units = portable({name: attrs[name] for name in _UNITS if name in attrs}).attrs
    are_dates = any(" since " in str(text) for text in units.values())
    return {} if are_dates and not all(_keeps_units(step, of_dates=True) for step in steps) else units


def _keeps_units(step: Step, of_dates: bool = False) -> bool:
    """A filter does if it selects values, or takes a weighted mean. A derivative does not.

    An argument may be a dataset, whose reductions are collective, and one rank alone asks this.
    """
    found = re.match(r"(?:\{\}\.)?(\w+)", step.form)
    name, given = found[1] if found else "index" if step.form.startswith("{}[") else "", step.arguments
    if name.startswith("gaussian_filter"):
        return "order" in given and not np.asarray(given["order"]).any()
    if name in _WEIGHTED:
        return "weights" in given and bool(np.isclose(np.asarray(given["weights"]).sum(), 1))
    if name in _SUMS_AND_DIFFERENCES or (name == "downsample" and given.get("method") == "sum"):
        return not of_dates
    return name in _KEEPING_UNITS
