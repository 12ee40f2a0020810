"""A plan in figures, as `explain` gives it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dosna_like._graph.derived import computes, graph
from dosna_like._plan.ordering import Reductions, prelude
from dosna_like._plan.resources import Resources, Temporary
from dosna_like._plan.stages import Stage
from dosna_like.base.grid import Tiling, size_text
from dosna_like.storage import Source

_BYTES = ("bytes_read", "bytes_exchanged", "bytes_scratch", "bytes_written")


@dataclass(frozen=True)
class Pass:
    """One trip through the data, which ends in scratch, in a reduction, or in the result."""

    work: str
    memory: int
    bytes_read: int
    bytes_exchanged: int
    bytes_scratch: int
    bytes_written: int


@dataclass(frozen=True, repr=False)
class Plan:
    """What a call would do. It prints as a table with a row for each pass.

    The bytes are summed over all ranks, and counted before compression.

    Attributes:
        passes: A list. Each has its own figures under the names below, and `work`, which describes it.
        memory: The most that a rank would use for blocks and kept results.
        bytes_read: From the inputs.
        bytes_exchanged: At most this passes from one rank's memory to another's.
        bytes_scratch: Written to scratch, to be read back.
        bytes_written: The result.
    """

    passes: list[Pass]
    memory: int
    bytes_read: int
    bytes_exchanged: int
    bytes_scratch: int
    bytes_written: int

    def __repr__(self) -> str:
        rows = [("pass", "memory", "read", "exchanged", "scratch", "written", "work")]
        for label, each in (*enumerate(self.passes, 1), ("all", self)):
            sizes = (size_text(getattr(each, name)) for name in ("memory", *_BYTES))
            rows.append((str(label), *sizes, getattr(each, "work", "")))  # type: ignore[arg-type]
        lines = ("".join([f"{row[0]:<4}", *(f"{x:>11}" for x in row[1:-1]), "  ", row[-1]]) for row in rows)
        return "\n".join(line.rstrip() for line in lines)


def explained(
    source: Source, storing: Callable[[Source, Resources], list[Stage]], resources: Resources
) -> Plan:
    """The plan for a source whose last stages `storing` gives."""
    before = prelude([source], resources)
    stages = [
        x for step in before.steps for x in (step.stages(resources) if isinstance(step, Reductions) else step)
    ]
    stages += storing(before.sources[0], before.resources)
    ends = [n for n, stage in enumerate(stages, 1) if not stage.makes or stage.makes.place == "scratch"]
    passes = [_pass(stages[start:stop], stages, resources) for start, stop in itertools.pairwise([0, *ends])]
    totals = (sum(getattr(each, name) for each in passes) for name in _BYTES)
    return Plan(passes, max(each.memory for each in passes), *totals)


def _pass(own: Sequence[Stage], stages: Sequence[Stage], resources: Resources) -> Pass:
    ranks, last, read, exchanged = resources.ranks, own[-1], 0.0, 0.0
    for stage in own:
        for node in (node for node in stage.efforts if not computes(node)):
            nbytes = stage.efforts[node] * node.layout.dtype.itemsize
            places = {x.place for x in graph(node) if isinstance(x, Temporary)}
            read += nbytes * (not places)
            exchanged += nbytes * ("memory" in places) * (ranks - 1) / ranks
        if stage.makes and stage.makes.place == "every rank":
            exchanged += stage.makes.layout.nbytes * (ranks - 1)
    is_last, nbytes = last is stages[-1], last.source.layout.nbytes
    ending = "store" if is_last else "spill" if last.makes else "reduce"
    work = ", exchange, ".join(map(_described, own)) + f", {ending}"
    memory = max(_memory(stage, stages, resources) for stage in own)
    return Pass(work, memory, round(read), round(exchanged), nbytes * bool(last.makes), nbytes * is_last)


def _described(stage: Stage) -> str:
    shape, sweep = stage.source.layout.shape, stage.sweep
    if sweep:
        return f"sweep axis {sweep.axis} in {len(Tiling(shape, sweep.slab)):,} slabs of {sweep.slab}"
    verb = "compute" if computes(stage.source) else "copy"
    return f"{verb} {len(Tiling(shape, stage.blocks)):,} blocks of {stage.blocks}"


def _memory(stage: Stage, stages: Sequence[Stage], resources: Resources) -> int:
    """As many threads work at once as there is room for."""
    if not len(Tiling(stage.source.layout.shape, stage.blocks)):
        return 0
    number = stages.index(stage)
    needed = {node for later in stages[number:] for node in (later.makes, *graph(later.source))}
    kept = [each.makes for each in stages[: number + 1] if each.makes and each.makes in needed]
    shares = {"every rank": 1, "memory": 1 / resources.ranks}
    each, shared = stage.memory()
    held = shared + sum(x.layout.nbytes * shares.get(x.place, 0) for x in kept)
    threads = max(1, min(resources.threads, (resources.memory - held) // max(1, 2 * each)))
    return round(held + threads * each)
