"""The frame of every collective write: its options, its checks, and its hand-over to the engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._compute import engine, identity
from dosna_like._compute.job import Job
from dosna_like._compute.output import Output, check_dtype
from dosna_like._errors import AlreadyExistsError, ReadOnlyError, suggestion
from dosna_like._formats.arrays import AbsentSource
from dosna_like._formats.hdf5.codecs import writable
from dosna_like._grid import Shape, default_chunks
from dosna_like._handles import arguments
from dosna_like._handles.arguments import ShapeLike
from dosna_like._handles.session import Home, PoolBase, Slot
from dosna_like._ranks.wire import describe
from dosna_like.storage import Layout, Source, Volume


class LayoutOptions(TypedDict, total=False):
    chunks: ShapeLike | None
    fillvalue: Any
    compression: str | None
    compression_opts: int | None


class GenerateOptions(LayoutOptions, total=False):
    pool: PoolBase | None
    overwrite: bool
    resume: bool


class OutputOptions(GenerateOptions, total=False):
    dtype: DTypeLike | None


class Writing(NamedTuple):
    """A collective write whose target has been checked."""

    job: Job
    home: Home
    name: str
    options: Mapping[str, Any]
    replaces: Callable[[], None] | None = None
    """Raises if the version that this write starts from, and is to replace, has changed."""

    def like(self, layout: Layout, dtype: np.dtype[Any] | None) -> Output:
        """An output that takes after an input. `dtype` is the operation's own choice, if it has one."""
        compression, level = writable(layout.compression, layout.compression_opts)
        inherited = Output(layout.shape, dtype, layout.chunks, None, compression, level, layout.dtype)
        return self._chosen(dataclasses.replace(inherited, default_fill=layout.fillvalue))

    def fresh(self, shape: Shape, dtype: np.dtype[Any]) -> Output:
        return self._chosen(Output(shape, dtype, default_chunks(shape, check_dtype(dtype).itemsize)))

    def _chosen(self, default: Output) -> Output:
        options = self.options
        dtype, chunks, level = options.get("dtype"), options.get("chunks"), options.get("compression_opts")
        compression = options.get("compression", default.compression)  # Here None is a choice.
        if level is None and compression == default.compression:
            level = default.compression_opts
        output = dataclasses.replace(
            default,
            dtype=default.dtype if dtype is None else np.dtype(dtype),
            chunks=default.chunks if chunks is None else arguments.as_tile(chunks, default.shape, "chunks"),
            fillvalue=options.get("fillvalue"),
            compression=compression,
            compression_opts=arguments.compression_level(compression, level),
        )
        if output.dtype is not None:
            output.layout(output.dtype)  # It raises now what would otherwise come after some work.
        return output

    def build(
        self,
        output: Output,
        recipe: engine.Recipe,
        attrs: Mapping[str, Any] | None = None,
    ) -> Slot:
        session, pool = self.home
        overwrite, resume = (bool(self.options.get(option)) for option in ("overwrite", "resume"))
        check = self.replaces or (self._reads_target(recipe.inputs) if overwrite else None)
        destination = engine.Destination(
            session.store, pool, self.name, overwrite, resume, attrs or {}, check
        )
        return session.track(pool, self.name, engine.build(self.job, destination, output, recipe))

    def _reads_target(self, inputs: Sequence[Source]) -> Callable[[], None] | None:
        """Collective. A result that replaces one of its own inputs needs the same care as `apply`."""
        (session, pool), group = self.home, self.job.group
        volumes = (volume for source in inputs for volume in identity.volumes_under(source))
        own = next((v for v in volumes if identity.name_of(v) == session.name_for(pool, self.name)), None)
        if self.job.only_rank or not group.first(
            lambda: bool(own) and session.store.contains(pool, self.name)
        ):
            return None
        check = unchanged(own, self.job.call) if own else lambda: None  # Only rank 0's is called.
        group.first(check)
        return check

    def loading(self, open_data: Callable[[], Source], root: int | None) -> "tuple[Writing, Source]":
        """The data to load, and this write restricted to the rank that holds it, if only one does."""
        group = self.job.group
        if root is None:
            source = open_data()
            remedy = "pass the same data on all, or name the one that holds it with root="
            identity.check_same(self.job, "data", {"": source}, remedy)
            return self, source
        if not 0 <= arguments.integer(root, "root") < group.size:
            raise ValueError(f"root={root} is not a rank: they run from 0 to {group.size - 1}")
        held = open_data() if group.rank == root else None
        absent = group.share(held and AbsentSource(held.layout, held.decodes))[root]
        assert absent
        return self._replace(job=dataclasses.replace(self.job, only_rank=root)), held or absent


def unchanged(volume: Volume, call: str) -> Callable[[], None]:
    """A check that no other job has replaced, deleted or written to a dataset from now on."""
    stamp = volume.stamp()

    def check() -> None:
        volume.check_current()
        if volume.stamp() != stamp:
            raise ReadOnlyError(
                f"the dataset was written to during {call}, whose result would undo that; "
                "it is left as it is, so make the call again"
            )

    return check


@contextlib.contextmanager
def writing(
    home: Home | None, verb: str, name: str, options: Mapping[str, Any], *given: object
) -> Iterator[Writing]:
    """Collective, over the ranks of the pool that is written to: `home`, unless the options name one."""
    call, pool = f"{verb}({describe(name)})", options.get("pool")
    if pool is not None and not isinstance(pool, PoolBase):
        raise TypeError(f"pool must be a Pool, such as cluster[name], not {type(pool).__name__}")
    target = home if pool is None else pool._home
    if target is None:
        raise ValueError(f"{call} needs pool=, because this dataset is in no pool")
    with target.session.collective(call, *given, {**options, "pool": target.pool}) as job:
        for option in options.keys() - OutputOptions.__optional_keys__:
            hint = suggestion(option, sorted(OutputOptions.__optional_keys__))
            raise TypeError(f"{verb}() got an unexpected keyword argument {option!r}{hint}")
        store = target.session.writable_store()
        arguments.check_name(name, "dataset")

        def check_free() -> None:
            if store.contains(target.pool, name) and not options.get("overwrite"):
                raise AlreadyExistsError(
                    f"pool {target.pool!r} already has a dataset {name!r}; pass overwrite=True to replace it"
                )

        job.group.first(check_free)
        yield Writing(job, target, name, options)
