"""Sources that are computed from other sources, and the reading of one region of such a graph.

A `Derived` source says which regions of its inputs a region needs. From that alone, `demands` finds all
that a read will touch. The planner bounds memory and repeated work with it, and `evaluate` uses it to
compute once what several steps need.
"""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self, TypeAlias, TypeGuard

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.arrays import ArraySource, Windowed
from dosna_like._graph.chunked import Cached, through
from dosna_like._graph.conversions import fill_in, noting_losses, warn_of_losses
from dosna_like._graph.origins import digest, origin_of
from dosna_like.base import host
from dosna_like.base.errors import BlockError
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import (
    MIB,
    Array,
    Region,
    Shape,
    Tiling,
    at,
    cells,
    contains,
    cut,
    enclosing,
    extent,
    grow,
    joined_boxes,
    relative,
)
from dosna_like.storage import Layout, Source

Need: TypeAlias = tuple[int, Region]
"""The position of an input, and a region of it."""
Parts: TypeAlias = list[tuple[Region, Array]]

DEEPEST = 100
"""Steps that read from each other. Each takes a few of the thousand frames that Python allows."""
_MOST_BOXES = 64  # Joining boxes takes time in proportion to the square of their number.


class Derived(Source, Cached):
    """Subclasses implement `compute` and `settings`, and keep no source anywhere but in `inputs`."""

    selects = False
    """True if it only moves its inputs' values, as a view does."""
    local = False
    """True if it can compute any region, from just what `needs` names. A sweep takes only such steps."""
    overlaps = False
    """True if neighbouring regions need some of the same cells."""
    rereads = False
    """True if `compute` may read what it needs in several, overlapping parts."""
    read_anywhere = False
    """True if values decide where later steps read it. A read by index then holds all of it."""
    uses_blas = False
    """True if it calls BLAS, whose own threads must then leave the cores to the ranks and their threads."""
    cell_bytes = 0
    """For `work_bytes`."""
    tolerated = 3.0
    """How often its average cell may be computed before a pass through scratch is cheaper. With 0, it is
    always a stage of its own."""
    tile: Shape | None = None
    """If set, it is computed in whole tiles of this shape, so the plan takes those as its blocks."""
    smallest_block: int | None = None
    """In bytes, if the usual least is too small for it."""

    def __init__(self, inputs: Sequence[Source], layout: Layout) -> None:
        self.layout = layout
        self._connect(inputs)
        if self.depth > DEEPEST:
            raise ValueError(
                f"the expression nests more than {DEEPEST} filters, maps or changes of shape (elementwise "
                "steps in a row count as one); store a part of it with .copy(name), and go on from that"
            )

    def _connect(self, inputs: Sequence[Source]) -> None:
        self.inputs = tuple(inputs)
        self.depth: int = 1 + max((each.depth for each in inputs if isinstance(each, Derived)), default=0)
        self.computes: bool = not self.selects or any(map(computes, inputs))
        self.in_flight = 1 if self.computes else max((each.in_flight for each in inputs), default=1)

    def needs(self, region: Region) -> Iterable[Need]:
        """What `compute` will read: by default, that region of each input. A mistake changes no value."""
        return [(position, region) for position in range(len(self.inputs))]

    @abstractmethod
    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        """The values, in `out` if that is given. `inputs` stand in for `self.inputs`."""

    @abstractmethod
    def settings(self) -> object:
        """All that the values depend on but the inputs, in a form whose `repr` is the same in every run."""

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        """The values for a sink, which is done with them before the next call: whole, or as its `chunks`."""
        return [(region, self.compute(region, inputs, None))]

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """Its axes, from those of its inputs. By default, cells stay where they are if the shape does."""
        same = self.inputs[0].layout.shape == self.layout.shape
        return list(inputs[0]) if same else [Dimension()] * len(self.layout.shape)

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        """Its axes that stand for the given ones of its inputs. By default, the last axes correspond.

        The chunks of an array in memory were not the user's choice, so they count only if all are such.
        """
        pairs = list(zip(self.inputs, inputs, strict=True))
        pairs = [pair for pair in pairs if not isinstance(pair[0], ArraySource)] or pairs
        ndim = len(self.layout.shape)
        found = {axis + ndim - len(source.layout.shape) for source, axes in pairs for axis in axes}
        return found & set(range(ndim))

    def functions(self) -> Sequence[Callable[..., Any]]:
        """Those of the user's that the values depend on. `settings` cannot show them."""
        return ()

    def effort(self, region: Region) -> int:
        """The cells that are computed for a region."""
        return cells(region)

    def work_bytes(self, region: Region) -> int:
        """The memory that `compute` needs beyond its inputs and its result."""
        return self.cell_bytes * self.effort(region)

    def share_of(self, position: int) -> float:
        """How many regions like those that `needs` names are read from an input, for the average region."""
        return 1.0

    @functools.cached_property
    def read_chunks(self) -> Shape:
        """The least part that is worth computing alone: a tile, or a multiple of its chunks."""
        layout = self.layout
        if self.tile is not None:
            return self.tile
        return planning.widened(layout.shape, layout.chunks, self.cost) if self.computes else layout.chunks

    def cost(self, blocks: Shape) -> planning.Cost:
        """Of the block in the middle, with each step weighted by its size."""
        tiling = Tiling(self.layout.shape, blocks)
        if not len(tiling):
            return planning.Cost(1.0, 0)
        region = tiling.middle()
        found = [each for each in demands(self, region, into_views=False) if each.boxes]
        fraction = cells(region) / math.prod(tiling.shape)
        done = [(each.effort(), math.prod(each.node.layout.shape)) for each in found]
        least = sum(min(work, fraction * size) for work, size in done)
        return planning.Cost(sum(work for work, _ in done) / least, max(each.nbytes() for each in found))

    def over(self, inputs: Sequence[Source]) -> Self:
        """The same step on other sources of the same values."""
        other = object.__new__(type(self))
        vars(other).update(self.__getstate__())
        other._connect(inputs)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("below", "read_chunks", "shuffles")}

    @functools.cached_property
    def below(self) -> list[Source]:
        """Every source under it, each before its own inputs."""
        found = {id(each): each for each in self.inputs}
        pending = list(found.values())
        for node in pending:
            for each in node.inputs if isinstance(node, Derived) else ():
                if id(each) not in found:
                    pending.append(found.setdefault(id(each), each))
        return sorted(pending, key=lambda node: -node.depth if isinstance(node, Derived) else 0)

    @functools.cached_property
    def shuffles(self) -> bool:
        """Whether it, or a step under it, is always a stage of its own."""
        return any(computes(node) and not node.tolerated for node in graph(self))

    def read_into(self, region: Region, out: Array) -> None:
        """An independent read, which gives its own warnings and lets a user's error through as it is."""
        if not self.computes:
            evaluate(self, region, out)
            return
        try:
            with noting_losses():
                self.read_in_parts(region, out)
                return warn_of_losses("reading the expression")
        except BlockError as failure:
            error = failure.original()
        raise error

    def read_in_parts(self, region: Region, out: Array, always: bool = False) -> Array:
        """Block by block. A region with no more cells than a block is cut only if that is `always` wanted."""
        blocks = grow(self.read_chunks, self.layout.shape, planning.SMALLEST // self.layout.dtype.itemsize)
        for part in cut(region, blocks) if always or out.size > math.prod(blocks) else [region]:
            evaluate(self, part, at(out, relative(part, region)), check_memory=True)
        return out

    def origin(self) -> str:
        return "" if self.computes else self._combined([origin_of(each) for each in self.inputs])

    def stamp(self) -> str | None:
        return None if self.computes else self._combined([each.stamp() for each in self.inputs]) or None

    def _combined(self, texts: Sequence[str | None]) -> str:
        return digest((type(self).__name__, self.settings(), texts)) if all(texts) else ""

    def _room(self, region: Region, out: Array | None) -> Array:
        return np.empty(extent(region), self.layout.dtype) if out is None else out


class Together(Derived):
    """Sources of one shape, for a pass that computes what they share once. A block is a list of arrays."""

    local, tolerated = True, math.inf

    def __init__(self, sources: Sequence[Source]) -> None:
        distinct = list(dict.fromkeys(sources))
        super().__init__(distinct, sources[0].layout)
        self._places = list(map(distinct.index, sources))

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        values = [inputs[position].peek(part) for position, part in self.needs(region)]
        listed: Any = [values[place] for place in self._places]
        return [(region, listed)]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        raise TypeError("only a sink takes several results at once")

    def settings(self) -> object:
        return self._places


def placed(values: Array, out: Array | None) -> Array:
    """For a `compute` that has made its own array."""
    if out is None:
        return values
    out[...] = values
    return out


def computes(source: Source) -> TypeGuard[Derived]:
    return isinstance(source, Derived) and source.computes


def graph(source: Source) -> list[Source]:
    """The source and all under it, each before its own inputs."""
    return [source, *source.below] if isinstance(source, Derived) else [source]


def with_replacements(sources: Sequence[Source], new: Mapping[Source, Source]) -> list[Source]:
    """Several graphs, with other sources of the same values in place of some. They still share steps."""
    made = dict(new)
    for node in (node for source in sources for node in reversed(graph(source)) if new):
        if isinstance(node, Derived) and node not in made and any(each in made for each in node.inputs):
            made[node] = node.over([made.get(each, each) for each in node.inputs])
    return [made.get(source, source) for source in sources]


def operands(source: Source) -> list[Source]:
    """What a graph computes from: the stored arrays under it, or the largest views of them that it uses."""
    steps = list(filter(computes, graph(source)))
    used = [each for step in steps for each in step.inputs] if steps else [source]
    return list({id(each): each for each in used if not computes(each)}.values())


def whole_axes(source: Source) -> Set[int]:
    """Those longer than 1 that its chunks hold whole, or that those of the arrays under it do."""
    found: dict[int, Set[int]] = {}
    for node in reversed(graph(source)):
        shape, chunks = node.layout.shape, node.layout.chunks
        kept = node.keeps_whole([found[id(x)] for x in node.inputs]) if isinstance(node, Derived) else set()
        found[id(node)] = {a for a, n in enumerate(shape) if n > 1 and (a in kept or chunks[a] >= n)}
    return found[id(source)]


def outline(source: Source) -> str:
    """A digest of the steps of a graph, without the values of its stored arrays."""
    nodes = graph(source)
    places = {id(node): place for place, node in enumerate(nodes)}
    steps = [
        (type(node).__name__, node.settings(), str(node.layout.dtype), [places[id(x)] for x in node.inputs])
        for node in nodes
        if isinstance(node, Derived)
    ]
    return digest(steps) if steps else ""


class Demand(NamedTuple):
    """What one read asks of one source in the graph."""

    node: Source
    boxes: list[Region]
    shared: bool
    """True if some box is asked for more than once, or in parts."""

    def effort(self) -> int:
        """The cells that are computed, decoded or copied."""
        node, layout = self.node, self.node.layout
        if computes(node):
            return sum(map(node.effort, self.boxes))
        grain = layout.chunks if node.decodes else (1,) * len(layout.shape)
        return sum(cells(enclosing(box, grain, layout.shape)) for box in self.boxes)

    def nbytes(self) -> int:
        """Of the values alone."""
        sizes = list(map(cells, self.boxes))
        return (sum(sizes) if self.shared else max(sizes, default=0)) * self.node.layout.dtype.itemsize


def demands(source: Source, region: Region, into_views: bool = True) -> Iterator[Demand]:
    """For each source of `graph(source)`, in that order. Without `into_views`, it ends at the `operands`.

    It also ends at steps that always get a stage of their own.
    """
    asked: dict[int, list[Region]] = {id(source): [region]}
    reread: set[int] = set()
    for node in graph(source):
        wanted = asked.pop(id(node), [])
        boxes = joined_boxes(wanted) if 1 < len(wanted) <= _MOST_BOXES else wanted
        yield Demand(node, boxes, len(boxes) < len(wanted) or (id(node) in reread and computes(node)))
        if isinstance(node, Derived) and (into_views or node.computes) and (node.tolerated or node is source):
            for position, part in (need for box in boxes for need in node.needs(box)):
                asked.setdefault(id(node.inputs[position]), []).append(part)
            reread.update(map(id, node.inputs if node.rereads else ()))


def working_memory(found: Iterable[Demand]) -> int:
    """The most bytes that a read takes."""
    total = 0
    for each in (each for each in found if each.boxes):
        node = each.node
        total += each.nbytes()
        if computes(node):
            total += max(map(node.work_bytes, each.boxes))
        elif node.decodes:
            total += 2 * node.layout.chunk_nbytes
    return total


def evaluate(source: Source, region: Region, out: Array | None = None, check_memory: bool = False) -> Array:
    """A region's values, in `out` or else in an array that the caller must not change."""
    if isinstance(source, Derived):
        return source.compute(region, stand_ins(source, region, check_memory), out)
    if out is None:
        return source.peek(region)
    source.read_into(region, out)
    return out


def stand_ins(source: Derived, region: Region, check_memory: bool = False) -> Sequence[Source]:
    """The inputs for computing one region. Whatever is needed twice is computed or read once."""
    if source.depth == 1 and not check_memory:
        return [through(each, source.cache) for each in source.inputs]
    found = list(demands(source, region))
    if check_memory and (nbytes := working_memory(found)) > 64 * MIB:
        remedy = "store it with .copy(name), and read that"
        host.check_memory("reading the expression", nbytes, f"{extent(region)} cells", remedy)
    made: dict[int, Source] = {}
    for each in reversed(found[1:]):
        node, key = through(each.node, source.cache), id(each.node)
        each = each._replace(node=node)
        if isinstance(node, Derived):
            made[key] = _StandIn(each, [made[id(inner)] for inner in node.inputs])
        else:
            in_ring = isinstance(node, Windowed) and all(contains(node.box, box) for box in each.boxes)
            made[key] = (
                _StandIn(each, ()) if each.shared and not in_ring and node.as_array() is None else node
            )
    return [made[id(each)] for each in source.inputs]


class _StandIn(Source):
    """One source of a graph, for the length of one read."""

    def __init__(self, demand: Demand, inputs: Sequence[Source]) -> None:
        self._node, self._boxes, self._shared = demand
        self._inputs = inputs
        self.layout, self.decodes, self.fetches = self._node.layout, self._node.decodes, self._node.fetches
        self._held: dict[int, Array] = {}

    def read_into(self, region: Region, out: Array) -> None:
        self._values(region, out)

    def peek(self, region: Region) -> Array:
        return self._values(region, None)

    def _values(self, region: Region, out: Array | None) -> Array:
        boxes = self._boxes[:_MOST_BOXES]
        number = next((number for number, box in enumerate(boxes) if contains(box, region)), None)
        if number is None:
            return evaluate(self._node, region, out)
        if not self._shared:
            return self._computed(region, out)
        if number not in self._held:
            self._held[number] = self._computed(boxes[number], None)
        return placed(at(self._held[number], relative(region, boxes[number])), out)

    def _computed(self, region: Region, out: Array | None) -> Array:
        if isinstance(self._node, Derived):
            return self._node.compute(region, self._inputs, out)
        return evaluate(self._node, region, out)


def derived_layout(like: Layout, shape: Shape, dtype: np.dtype[Any], chunks: Shape) -> Layout:
    """For new values. They keep the compression of `like`, and its fill value if their type holds that."""
    fill = fill_in(like.fillvalue, dtype)
    return dataclasses.replace(like, shape=shape, dtype=dtype, chunks=chunks, fillvalue=fill)
