"""The frame of every call that stores a dataset: it checks the options, and names a target for a source."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, cast

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._comm.wire import describe
from dosna_like._dataset import arguments, attributes, history
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.labelled import from_xarray
from dosna_like._dataset.readable import source_of
from dosna_like._dataset.session import Context, PoolBase, Session
from dosna_like._dataset.slots import Slot, Step
from dosna_like._execute.identity import check_same
from dosna_like._execute.job import Job
from dosna_like._execute.scratch import kept
from dosna_like._execute.storing import store
from dosna_like._execute.target import Target, check_dtype, store_type
from dosna_like._graph.arrays import HeldByOne
from dosna_like._graph.derived import graph
from dosna_like._graph.locating import geometry_of
from dosna_like._graph.origins import name_of
from dosna_like._graph.views import Relocated, converted
from dosna_like._plan.explaining import Plan, explained
from dosna_like._plan.resources import Resources
from dosna_like.base import host
from dosna_like.base.errors import AlreadyExistsError, ReadOnlyError, suggestion
from dosna_like.base.geometry import GEOMETRY_ATTR, Geometry, check_fits, to_text
from dosna_like.base.grid import Shape, clip
from dosna_like.storage import Layout, Source, Store, Volume, writable

Options = Mapping[str, Any]
Make = Callable[[Job], Source]
"""Collective. Gives the source that a call stores."""


class GenerateOptions(TypedDict, total=False):
    chunks: ShapeLike | None
    fillvalue: Any
    compression: str | None
    compression_opts: int | None
    geometry: Geometry | None
    maxshape: Sequence[int | None] | None
    pool: PoolBase | None
    overwrite: bool
    resume: bool | Literal["trust"]


class OutputOptions(GenerateOptions, total=False):
    dtype: DTypeLike | None


class ResultOptions(OutputOptions, total=False):
    """Of a call that stores its result only if it is given a name."""

    name: str | None


class Result(NamedTuple):
    """What a call stores. Options that are omitted default to the layout of the source that `make` gives."""

    verb: str
    options: Options
    make: Make
    step: Step
    """The call, for the result's history."""
    like: Slot | None = None
    """If given, it has the geometry, and with `keeps_attrs` the attributes."""
    keeps_attrs: bool = False
    replaces: Slot | None = None
    """It has the version that the result must be the direct successor of."""

    def write(
        self, pool: PoolBase | None, name: str, given: Sequence[object], root: int | None = None
    ) -> tuple[Slot, Session, PoolBase]:
        """Store it in `pool` or that of the options, and return the arguments of its `Dataset`. Collective.

        The ranks must agree on `given`. With `root`, that rank does all the work.
        """
        call, chosen = f"{self.verb}({describe(name)})", self.options.get("pool")
        if chosen is not None and not isinstance(chosen, PoolBase):
            raise TypeError(f"pool must be a Pool, such as cluster[name], not {type(chosen).__name__}")
        if (pool := chosen or pool) is None:
            raise ValueError(f"{call} needs pool=, because this dataset is in no pool")
        session, options = pool._session, {**self.options, "pool": pool._name}
        with session.collective(call, *given, options, scratch=pool._scratch()) as job:
            if root is not None and not 0 <= arguments.integer(root, "root") < job.group.size:
                raise ValueError(f"root={root} is not a rank: they run from 0 to {job.group.size - 1}")
            job = dataclasses.replace(job, only_rank=root)
            return session.track(pool._name, name, store(job, *self.prepared(job, pool, name))), session, pool

    def prepared(self, job: Job, pool: PoolBase, name: str) -> tuple[Source, Target]:
        """Collective. All that `write` does before it stores."""
        session, options = pool._session, self.options
        check_options(self.verb, options)
        place = session.writable_store()
        arguments.check_name(name, "dataset")

        def look() -> bool:
            if (found := place.contains(pool._name, name)) and not options.get("overwrite"):
                raise taken(pool._name, name)
            return found

        exists = job.group.later(None, finish=lambda _: look())  # It travels before any block is computed.
        own = self.replaces.get() if self.replaces else None
        check = unchanged(job, own) if self.replaces else None
        source = self.make(job)
        if options.get("overwrite") and not check:  # A result that replaces an input needs the same care.
            key = session.name_for(pool._name, name)
            own = next((each for each in graph(source) if name_of(each) == key), None)
        reads_itself = job.group.later(own is not None)
        if job.group.size > 1:
            job.measure_resources()
        shape = source.layout.shape
        growing = own is not None and own.layout.growing and bool(shape) and all(shape[1:])
        if "maxshape" in options:
            growing = arguments.asks_to_grow(options["maxshape"], shape)
        if growing and not place.grows:
            kind = type(place).__name__
            raise NotImplementedError(f"{kind} cannot grow a dataset here; leave out maxshape=")
        source, attrs = self._described(job, source, growing, name)
        if exists() and not check and reads_itself():
            check = unchanged(job, own)
        target = _target(place, pool._name, name, options, source.layout, growing)
        return source, target._replace(attrs=attrs, check=check)

    def persist(self, job: Job, pool: PoolBase | None) -> Volume:
        """Collective. Keep it, uncompressed and under no name."""
        source, attrs = self._described(job, self.make(job), False, self.verb)

        def fill(place: Store, pool: str, name: str) -> Volume:
            target = _target(place, pool, name, {**self.options, "compression": None}, source.layout, False)
            return store(job, source, target._replace(attrs=attrs))

        return kept(job.group, job.resources, source.layout.nbytes, pool._folder() if pool else None, fill)

    def _described(self, job: Job, source: Source, growing: bool, name: str) -> tuple[Source, Options]:
        """Collective. The source in the type that is asked for, and the attributes to store with it."""
        if self.options.get("dtype") is not None:
            source = converted(source, check_dtype(np.dtype(self.options["dtype"])))
        made = job.group.later(None, finish=lambda _: history.attrs_for(name, self.step, self.options))
        described, shape = self.like.get() if self.like else source, source.layout.shape
        if "geometry" in self.options:
            geometry = check_fits(self.options["geometry"], shape)
            described = Relocated(described, geometry)
        else:
            geometry = attributes.carried_geometry(job, described)
        attrs = attributes.carried(job, described) if self.keeps_attrs else {}
        attrs = made() | attrs
        return source, attrs | ({GEOMETRY_ATTR: to_text(geometry, shape, growing)} if geometry else {})


def plan_of(
    source: Source, context: Context, pool: PoolBase | None, output: Options, ranks: Any, memory: Any
) -> Plan:
    """The plan for storing a source with these options. `ranks` and `memory` default to this job's."""
    check_options("explain", output)
    if output.get("dtype") is not None:
        source = converted(source, np.dtype(output["dtype"]))
    pool, like = output.get("pool") or pool, source.layout
    context = pool._session if pool else context
    count = context.group.size if ranks is None else arguments.integer(ranks, "ranks", 1)
    each = host.planning_memory(context.memory) if memory is None else host.as_bytes(memory, "memory")
    pooled = host.pooled_memory(each, count) if ranks is None else each * count // 2
    # A plan asks a store only what its class says of it.
    place = pool._session.store if pool else cast(Store, store_type("hdf5"))
    target = _target(place, "", "", output, like, arguments.asks_to_grow(output.get("maxshape"), like.shape))
    return explained(source, target.stages, Resources(count, context.threads, each, pooled))


def taken(pool: str, name: str) -> AlreadyExistsError:
    remedy = "pass overwrite=True to replace it"
    return AlreadyExistsError(f"pool {pool!r} already has a dataset {name!r}; {remedy}")


def check_options(verb: str, options: Options) -> None:
    for option in options.keys() - OutputOptions.__optional_keys__:
        hint = suggestion(option, sorted(OutputOptions.__optional_keys__))
        raise TypeError(f"{verb}() got an unexpected keyword argument {option!r}{hint}")


def check_unnamed(verb: str, options: Options, allowed: Sequence[str] = ("dtype", "chunks")) -> None:
    """Without a name, nothing is stored."""
    check_options(verb, options)
    for option in options.keys() - allowed:
        remedy = "; pass its result to dn.asdataset(..., geometry=)" if option == "geometry" else ""
        raise TypeError(
            f"{verb}() takes {option}= only with a name, since without one it stores nothing{remedy}"
        )


def chosen_chunks(options: Options, shape: Shape, default: Shape) -> Shape:
    return default if options.get("chunks") is None else arguments.as_tile(options["chunks"], shape, "chunks")


def _target(place: Store, pool: str, name: str, options: Options, like: Layout, growing: bool) -> Target:
    inherited, level = writable(like.compression, like.compression_opts)
    compression = options.get("compression", inherited)  # Here None is a choice.
    if options.get("compression_opts") is not None or compression != inherited:
        level = options.get("compression_opts")
    chunks = clip(chosen_chunks(options, arguments.as_shape(like.shape), like.chunks), like.shape)
    if growing:  # Its chunks may be deeper than it is long.
        asked = like.chunks if options.get("chunks") is None else options["chunks"]
        chunks = (max(int(arguments.per_axis(asked, len(chunks), "chunks")[0]), chunks[0]), *chunks[1:])
    level = arguments.compression_level(compression, level)
    if isinstance(resume := options.get("resume"), str) and resume != "trust":
        raise ValueError(f"resume must be True, False or 'trust', not {resume!r}")
    fill, overwrite = options.get("fillvalue"), bool(options.get("overwrite"))
    return Target(place, pool, name, chunks, fill, compression, level, growing, overwrite, resume or False)


def unchanged(job: Job, volume: Source | None) -> Callable[[], None]:
    """Collective. A check, for rank 0, that no other job has replaced, deleted or written to a dataset."""

    def stamp() -> str | None:
        assert isinstance(volume, Volume)
        volume.check_current()
        if volume.layout.growing and volume.current_length() != volume.layout.shape[0]:
            raise ReadOnlyError(written)
        return volume.stamp()

    def check() -> None:
        if stamp() != before:
            raise ReadOnlyError(written)

    written = (
        f"the dataset was written to during {job.call}, whose result would undo that; "
        "it is left as it is, so make the call again"
    )
    before = job.group.first(stamp)
    return check


def data_of(job: Job, data: Any, dtype: DTypeLike | None) -> Source:
    """Collective. The data to load, which is the same on all ranks unless the job names one that holds it."""
    data = from_xarray(data)
    if job.only_rank is None:
        source = source_of(data, dtype)
        remedy = "pass the same data on all, or name the one that holds it with root="
        check_same(job, "data", {"": source}, remedy)
        return source
    held = source_of(data, dtype) if job.group.rank == job.only_rank else None
    facts = job.group.share(held and (held.layout, held.decodes, geometry_of(held)))[job.only_rank]
    assert facts
    layout, decodes, geometry = facts
    source = HeldByOne(layout, decodes, held)
    return Relocated(source, geometry) if geometry else source
