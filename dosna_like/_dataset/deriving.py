"""The calls that make something new from an array: a dataset, a file or the result of a function."""

import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._base.grid import clip
from dosna_like._dataset import arguments, attributes
from dosna_like._dataset.arguments import HaloLike, ShapeLike
from dosna_like._dataset.array import ReadableArray
from dosna_like._dataset.mapping import MapCall
from dosna_like._dataset.reducing import ReducibleArray, described
from dosna_like._dataset.slots import Slot
from dosna_like._dataset.writing import (
    Options,
    OutputOptions,
    check_options,
    check_unnamed,
    chosen_chunks,
    persist,
    write,
)
from dosna_like._execute import exporting
from dosna_like._execute.identity import check_same
from dosna_like._execute.job import Job
from dosna_like._execute.resolving import resolved
from dosna_like._execute.scratch import Scratch
from dosna_like._execute.target import check_size
from dosna_like._graph.arrays import wrap_array
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.downsampling import METHODS
from dosna_like._graph.losses import from_python
from dosna_like._graph.shaping import Filled
from dosna_like._graph.views import converted
from dosna_like._plan.explaining import Plan, explained
from dosna_like._plan.resources import Resources
from dosna_like._system import host
from dosna_like.formats.export import attrs_keeper
from dosna_like.io.s3.objects import Server, blobs_at
from dosna_like.io.urls import refuse_keys
from dosna_like.storage import Source

if TYPE_CHECKING:
    from dosna_like._dataset.dataset import Dataset
    from dosna_like._dataset.expression import Expression


class DerivableArray(ReducibleArray):
    _dataset_type: ClassVar[type["Dataset"]]
    """The subclass that stored results have."""

    def clone(self, name: str, **output: Unpack[OutputOptions]) -> "Dataset":
        """Store and return a dataset of the same layout that holds only the fill value. Collective."""

        def make(job: Job) -> Source:
            layout, dtype = self._slot.get().layout, output.get("dtype")
            dtype = layout.dtype if dtype is None else np.dtype(dtype)
            return Filled(derived_layout(layout, layout.shape, dtype, layout.chunks))

        return self._stored("clone", _named(name), output, (), make, like=self._slot)

    def copy(self, name: str, **output: Unpack[OutputOptions]) -> "Dataset":
        """Store the data and attributes under a new name, and return that dataset. Collective.

        With `**output`, it rechunks, recompresses, converts, or moves the data to another pool or backend.

        Example:
            sinograms = frames.copy("sinograms", chunks=(-1, 1, -1), compression="zstd")
        """
        return self._stored(
            "copy", _named(name), output, (), lambda job: self._sources(job)[0], keeps_attrs=True
        )

    def map(
        self,
        func: Callable[..., Any],
        name: str | None = None,
        *,
        inputs: Sequence[Any] = (),
        halo: HaloLike = 0,
        boundary: str = "reflect",
        cval: Any = 0,
        blocks: ShapeLike | None = None,
        with_region: bool = False,
        shape: ShapeLike | None = None,
        axes: ShapeLike | None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """Make a new dataset from `func(block, *input_blocks)`, which is called once per block. Collective.

        Args:
            func: It may change its block, and returns the result with or without the halo. It may run on
                several threads at once.
            name: Where to store the result. Without one, the call is independent, needs `dtype=`, and returns
                an `Expression`, which may call `func` more than once for a block.
            inputs: More datasets or arrays, of any chunking, which are broadcast against this one.
            halo: The cells to add around each block: a depth, or for each axis a depth or (before, after).
            boundary: How the halo goes on beyond the edges: one of SciPy's modes, or "none" to leave it out.
            cval: The value for the boundary "constant".
            blocks: The shape of the blocks; -1 is a whole axis. The default is that of the chunks, or with a
                halo larger. It never cuts an axis that the chunks hold whole, even after lazy steps.
            with_region: Also pass `region=`, the block's slices without the halo.
            shape: That of the result. An axis that blocks hold whole may change its length or, at the end, be
                dropped, and new axes may follow. With `axes`, those may change in length and in number.
            axes: Those that `func` needs whole. It treats each index of the others on its own, apart from its
                halo, so they may be cut anywhere.
            output: The options that `Expression` describes. The type defaults to that of `func`'s results.

        Example:
            classes = rgb.map(predict, "classes", shape=(*rgb.shape[:2], 5))
        """
        call = MapCall(func, halo, boundary, cval, blocks, with_region, shape, axes, output)
        if name is not None:
            given = described(inputs), *call[1:-1]
            return self._stored(
                "map", name, output, given, lambda job: call.source(job.call, self._sources(job, inputs))
            )
        check_unnamed("map", output)
        if output.get("dtype") is None:
            raise TypeError("map() needs a name, or else dtype=, since an expression computes nothing yet")
        call = MapCall(func, *copy.deepcopy(call[1:]))
        form = "map(" + ", ".join(["{}"] * (1 + len(_listed(inputs)))) + ")"
        return self._derived(form, lambda *sources: call.source("map()", sources), [self, *inputs])

    def persist(self) -> "Dataset":
        """Compute it once, and return a read-only dataset that has no name in any pool. Collective.

        The values are in memory if they fit, and else in scratch. Their room is freed at the first collective
        call after no rank refers to them any more.

        Example:
            for _ in range(100):
                x = (x + step * ndimage.laplace(x)).persist()
        """
        return self._stored("persist", None, {}, (), lambda job: self._sources(job)[0], keeps_attrs=True)

    def explain(
        self, *, ranks: int | None = None, memory: int | str | None = None, **output: Unpack[OutputOptions]
    ) -> Plan:
        """Return the plan of `copy(name, **output)`, which prints as a table. Independent; it reads no data.

        The plan and each of its `passes` have the `memory` of a rank, and `bytes_read`, `bytes_exchanged`,
        `bytes_scratch` and `bytes_written`, which are summed over the ranks and counted before compression.

        Args:
            ranks, memory: Those of the job to plan for. The defaults are this job's own.

        Example:
            print(ndimage.gaussian_filter(frames, 2).explain(ranks=64, memory="4GiB"))
        """
        check_options("explain", output)
        pool, source = output.get("pool") or self._pool, self._slot.get()
        if output.get("dtype") is not None:
            source = converted(source, np.dtype(output["dtype"]))
        context, like = pool._session if pool else self._context, source.layout
        count = context.group.size if ranks is None else arguments.integer(ranks, "ranks", 1)
        each = host.planning_memory(context.memory) if memory is None else host.as_bytes(memory, "memory")
        pooled = host.pooled_memory(each, count) if ranks is None else each * count // 2
        chunks = clip(chosen_chunks(output, like.shape, like.chunks), like.shape)
        whole_chunks = not pool or pool._session.store.whole_chunks
        resources = Resources(count, context.threads, each, pooled)
        return explained(source, chunks, whole_chunks, bool(output.get("resume")), resources)

    def export(
        self,
        path: str | os.PathLike[str],
        key: str = "data",
        *,
        overwrite: bool = False,
        levels: int | None = None,
        method: str = "mean",
        slices: bool = False,
        sync: bool | None = None,
        endpoint_url: str | None = None,
        anonymous: bool = False,
    ) -> None:
        """Write the data, attributes and geometry for other programs, whole or not at all. Collective.

        Args:
            path: Its ending chooses the format: `.h5`, `.nxs`, `.npy`, `.tif`, `.ome.tif`, `.mrc`, `.zarr`,
                or `.ome.zarr` for a pyramid. Zarr may go to an `s3://` URL.
            key: The array's name inside an HDF5, NeXus or Zarr file.
            overwrite: Replace all that the file holds.
            levels: The number of a pyramid's levels. By default it halves until one chunk is left.
            method: How a level is made from the one before, as in `ndimage.downsample`.
            slices: Write a TIFF for each index of axis 0, so "rec/a.tif" gives rec/a_0000.tif and so on.
            sync: By default the file is on the disk when the call returns. False does not wait for that.
            endpoint_url, anonymous: For S3, as in `Cluster`.

        Example:
            labels.export("labels.ome.zarr", levels=4, method="mode")
        """
        refuse_keys(path, endpoint_url=endpoint_url)
        given = path, key, overwrite, levels, method, slices, sync
        with self._context.collective(f"export({self.name!r})", self, *given, scratch=Scratch()) as job:
            levels = None if levels is None else arguments.integer(levels, "levels", 1)
            arguments.one_of(method, METHODS, "method")
            source = self._sources(job)[0]
            check_size(source.layout)
            target = blobs_at(os.fspath(path), Server(endpoint_url, anonymous))
            attrs = attributes.carried(job, source, attrs_keeper(target.url) or attributes.portable)
            geometry = attributes.carried_geometry(job, source)
            exporting.export(
                job,
                resolved(job, [source])[0],
                target,
                key,
                attrs,
                geometry,
                overwrite,
                levels=levels,
                method=method,
                slices=slices,
                sync=sync is None or bool(sync),
            )

    def _sources(self, job: Job, inputs: Sequence[Any] = ()) -> list[Source]:
        source, others = self._slot.get(), [source_of(each) for each in _listed(inputs)]
        remedy = 'use the same on all, share it with create_dataset(..., root=), or pass comm="self"'
        check_same(job, "data", {"": source}, remedy)
        if others:
            check_same(job, "inputs", {f"inputs[{n}]": each for n, each in enumerate(others)}, remedy)
        return [source, *others]

    def _stored(
        self,
        verb: str,
        name: str | None,
        output: Options,
        given: Sequence[object],
        make: Callable[[Job], Source],
        like: Slot | None = None,
        keeps_attrs: bool = False,
    ) -> "Dataset":
        """Collective. Without a name, the result is kept as by `persist`."""
        if name is None:
            check_unnamed(verb, output)
            with self._reducing(verb, *given, output) as job:
                volume = persist(job, self._pool, output, make(job), like, keeps_attrs)
            result = self._dataset_type(Slot(f"{verb}({self.name})", volume), self._context, self._pool)
            result._named = False
            return result
        slot, pool = write(
            self._pool, verb, name, output, [self, *given], make, like=like, keeps_attrs=keeps_attrs
        )
        return self._dataset_type(slot, pool._session, pool)

    @abstractmethod
    def _derived(self, form: str, derive: Callable[..., Source], operands: Sequence[Any]) -> "Expression":
        """An expression for `derive(*sources)`."""


def _named(name: str) -> str:
    if name is None:
        raise TypeError("a dataset's name must be text, not None; persist() keeps a result under no name")
    return name


def _listed(inputs: Any) -> Sequence[Any]:
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs must be a list or tuple, such as inputs=[dark], not {type(inputs).__name__}")
    return inputs


def slot_of(data: Any) -> Slot:
    """A dataset's own slot, so that what is made from it follows it when it is replaced."""
    return data._slot if isinstance(data, ReadableArray) else Slot("array", source_of(data))


def source_of(data: Any, dtype: DTypeLike | None = None) -> Source:
    """A source over a dataset or an array-like. `dtype` applies to Python's own numbers and lists."""
    if isinstance(data, ReadableArray):
        return data._slot.get()
    if data is None:
        raise TypeError("the data is None on this rank; if only one rank holds it, name that rank with root=")
    return wrap_array(data if hasattr(data, "shape") else from_python(data, dtype))
