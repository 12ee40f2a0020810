"""Pools: named datasets, and the ways to make one from nothing."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._dataset import arguments, attributes, history, transaction
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.array import Dataset, Expression
from dosna_like._dataset.formulas import html_table
from dosna_like._dataset.labelled import dataset_of
from dosna_like._dataset.pool_export import export_pool
from dosna_like._dataset.session import PoolBase
from dosna_like._dataset.slots import Slot
from dosna_like._dataset.wrapping import asdataset
from dosna_like._dataset.writing import GenerateOptions, OutputOptions, Result, chosen_chunks, data_of, taken
from dosna_like._execute.job import Job
from dosna_like._execute.storing import store_together
from dosna_like._execute.target import check_dtype
from dosna_like._execute.verifying import Damage, Verdict, verify
from dosna_like._graph.blockwise import Blocking, Blockwise
from dosna_like._graph.halo import no_halo
from dosna_like._graph.shaping import Filled
from dosna_like._graph.views import Cast
from dosna_like.base.geometry import Geometry
from dosna_like.base.grid import KIB, Region, Shape, default_chunks
from dosna_like.storage import Layout, Source, Volume

_SMALL_CHUNK = 64 * KIB  # An append rewrites the last chunk if that is compressed.


class Pool(PoolBase, Mapping[str, Dataset], AbstractContextManager["Pool"]):
    """A read-only mapping of datasets, sorted by name. Leaving a `with` block keeps the data."""

    __eq__, __hash__ = object.__eq__, object.__hash__
    _written: Sequence[Slot] = ()
    """The datasets of its last writer."""

    @property
    def name(self) -> str:
        """Its name in its cluster."""
        return self._name

    def __getitem__(self, name: str) -> Dataset:
        if name not in self:
            raise self._missing(name)
        return self._dataset(name)

    def _dataset(self, name: str, published: Volume | None = None) -> Dataset:
        return Dataset(self._session.track(self.name, name, published), self._session, self)

    def __contains__(self, name: object) -> bool:
        store = self._session.store
        return arguments.is_name(name) and store.contains(self.name, str(name))

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._session.store.names(self.name)))

    def __len__(self) -> int:
        return len(self._session.store.names(self.name))

    def __bool__(self) -> bool:
        return True

    def __exit__(self, *_: object) -> None:
        pass

    def create_dataset(
        self,
        name: str,
        shape: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        data: Any = None,
        root: int | None = None,
        chunks: ShapeLike | None = None,
        fillvalue: Any = None,
        compression: str | None = None,
        compression_opts: int | None = None,
        geometry: Geometry | None = None,
        maxshape: Sequence[int | None] | None = None,
        overwrite: bool = False,
    ) -> Dataset:
        """Make a dataset that holds `data`, or else the fill value, and return it. Collective.

        Args:
            name: A valid file name that does not start with a dot.
            shape: The default is that of `data`.
            dtype: The default is that of `data`, or else float32.
            data: An array, a dataset or anything else with `shape`, `dtype` and slicing. It must be the same
                on every rank, and each stores its own share.
            root: The one rank that holds `data`. The others pass None.
            chunks: One length, or one for each axis; -1 is a whole axis. The default holds about 1 MiB.
            fillvalue: What a cell holds until it is written. The default is zero.
            compression: "gzip", "zstd" or "lz4".
            compression_opts: The level of the compression.
            geometry: The names, spacing and units of the axes.
            maxshape: With `(None, *shape[1:])`, rows can be appended.
            overwrite: Replace a dataset of that name, in one step.

        Example:
            frames = pool.create_dataset("frames", (900, 2048, 2048), "u2", compression="zstd")

        A name has up to 252 bytes, or 240 for Zarr in a folder. The type may be bool, any number, bytes of a
        fixed size, or a structure of these, and the shape may be empty or have no axes. The default chunk of
        a growing dataset is one row deep, or has 64 KiB if rows are small.

        The levels are 0 to 9 for gzip (default 4), and 1 to 22 for zstd (default 3). For lz4 the level is the
        acceleration, from 1 to 12 (default 1), so a higher one is faster and larger. In HDF5, each
        compression comes with a shuffle of the bytes and a checksum.

        Limits
        ------

        Sizes beyond these are refused before any work, on every backend.

        - A dataset or an export has at most 31 axes and 512 PiB.
        - A chunk has at most 4 GiB, or 2 GiB with compression.
        - There are at most `2**31` chunks, or `2**28` with compression. The index of a compressed HDF5
          dataset takes about 16 bytes on the disk for each chunk, written or not.
        - A dataset of the memory backend must fit in memory, or raises `MemoryError`.
        """
        options = {"chunks": chunks, "fillvalue": fillvalue, "overwrite": overwrite, "maxshape": maxshape}
        options |= {"compression": compression, "compression_opts": compression_opts}
        options |= {} if geometry is None else {"geometry": geometry}

        def make(job: Job) -> Source:
            lengths = None if shape is None else arguments.as_shape(shape)
            if root is None and not any(job.group.share(data is not None)):
                if lengths is None:
                    raise TypeError(f"{job.call} needs a shape or data")
                return Filled(_fresh(lengths, np.float32 if dtype is None else dtype, maxshape))
            source = data_of(job, data, dtype)
            layout = source.layout
            if lengths not in (None, layout.shape):
                raise ValueError(f"shape={lengths} was given, but the data has shape {layout.shape}")
            return Cast(source, _fresh(layout.shape, layout.dtype if dtype is None else dtype, maxshape))

        given = shape, _type_name(dtype), root
        step = history.call("create_dataset", [data], {"shape": shape, "dtype": dtype})
        return Dataset(*Result("create_dataset", options, make, step).write(self, name, given, root))

    def generate(
        self,
        name: str,
        shape: ShapeLike,
        dtype: DTypeLike,
        func: Callable[[Region], Any],
        *,
        blocks: ShapeLike | None = None,
        **output: Unpack[GenerateOptions],
    ) -> Dataset:
        """Make a dataset from a function of its regions, and return it. Collective.

        Args:
            name: A valid file name that does not start with a dot.
            shape: The length of each axis.
            dtype: The type to which the function's results are converted.
            func: It gets a tuple of slices, and returns that part. It may run on several threads at once.
            blocks: The shape of those parts. The default is that of the chunks.
            output: The options that `Expression` describes, but for `dtype`.

        Example:
            ramp = pool.generate("ramp", 10**9, "i8", lambda region: np.r_[region])
        """

        def make(job: Job) -> Source:
            layout = _fresh(arguments.as_shape(shape), dtype, output.get("maxshape"))
            tile = chosen_chunks(output, layout.shape, layout.chunks)
            tile = tile if blocks is None else arguments.as_tile(blocks, layout.shape, "blocks")
            blocking = Blocking(layout.shape, tile, no_halo(tile))
            return Blockwise(job.call, arguments.function(func, "func"), [], blocking, layout)

        given = shape, _type_name(dtype), blocks
        step = history.call("generate", [], dict(shape=shape, dtype=dtype, func=func, blocks=blocks))
        return Dataset(*Result("generate", output, make, step).write(self, name, given))

    def store(self, results: Mapping[str, Any], **output: Unpack[OutputOptions]) -> dict[str, Dataset]:
        """Store several arrays, and return their datasets by name. Collective.

        Filters and maps that they share are computed once, and results of one shape take one pass.
        All appear, or none, even after a kill or a power cut.

        Args:
            results: For each name an expression, or a pair of one and its own options.
            output: The options that `Expression` describes, but for `pool` and `resume`.

        Example:
            pool.store({"smooth": smooth, "mask": (smooth > 0.5, {"compression": "zstd"})})
        """
        with self._session.collective("store()", results, output, scratch=self._scratch()) as job:
            entries, ready = _entries(results, output), []
            for name, (array, options) in entries.items():
                for option in (key for key in ("pool", "resume") if options.get(key)):
                    raise TypeError(f"store() takes no {option}=; copy() does, for one result")
                result = Result(
                    "store", options, array._source, history.call("store", [array]), keeps_attrs=True
                )
                ready.append(result.prepared(job, self, name))
            volumes = store_together(job, ready)
            return {name: self._dataset(name, volumes[name]) for name in entries}

    def writer(self) -> AbstractContextManager[transaction.PoolWriter]:
        """Take changes to datasets and attributes, and show all at once when the block ends. Collective.

        `w[name]` is that dataset's writer, as from `Dataset.writer`, and `w.attrs` are the pool's attributes.
        An error on any rank, a kill or a power cut leaves all of the changes or none. The cost follows the
        chunks that are touched, whatever the ranks' boxes are, and each chunk is encoded once.

        A rank need not name a dataset that it does not change, but all make the same resizes, and the same
        changes to `w.attrs` and `w[name].attrs`. After `resize(length)`, indices refer to that length, and
        the commit is refused if another job has added rows meanwhile. The rows of `append(rows)` follow the
        last, by rank and then by call. Within the block, they can be indexed only after a `resize`.

        Writes beyond a quarter of the rank's memory, or 1 GiB, wait in a temporary file, in
        DOSNA_LIKE_SCRATCH if that is set. Some datasets cost more:

        - One of a fixed shape is written anew and replaced, as by `load`, if seven in eight of its chunks are
          touched. So is a symbolic link, and a file whose structure another program has changed.
        - An uncompressed HDF5 chunk that has its place in the file already is written twice, since rank 0
          copies it there after the commit. That is so for every chunk unless the dataset grows.
        - On S3, the server copies each chunk into place, and a shrink frees no room until the dataset is
          copied.

        Example:
            with pool.writer() as w:
                w["rho"].resize(step + 1)
                w["rho"][step, *box] = rho
                w["x"].append(x)
                w.attrs["step"] = step
        """
        before, self._written = self._written, []
        return transaction.writing(self, functools.partial(self._to_write, before), "writer()", self.name)

    def _to_write(self, before: Sequence[Slot], name: str) -> Slot:
        """Opening a dataset may cost more than a step does, so those of the writer before are used again."""
        found = next((slot for slot in before if slot.name == name and _is_current(slot)), None)
        self._written = [*self._written, slot := found or self[name]._slot]
        return slot

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The pool's own attributes, which are like a dataset's. Changing them is collective."""
        reader = attributes.Reader(lambda: self._session.store.attrs(self.name))
        return attributes.Attributes(lambda: reader, self._change_attrs)

    def _change_attrs(self, changes: dict[Any, Any], removed: list[Any]) -> None:
        with self._session.collective(
            f"a change to the attrs of pool {self.name!r}", changes, removed
        ) as job:
            store = self._session.writable_store()
            names = functools.partial(job.group.first, lambda: set(store.attrs(self.name)))
            values = attributes.checked(changes, removed, names)
            with contextlib.closing(store.transaction(self.name)) as change, job.group.together():
                change.commit({}, values)

    def export(
        self, path: str | os.PathLike[str], names: Iterable[str] | None = None, *, overwrite: bool = False
    ) -> None:
        """Write the datasets to one file that xarray opens, whole or not at all. Collective.

        Their geometries give its dimensions and coordinates, and the pool's attributes its global ones.
        The datasets are read one after the other, so let other jobs that change them finish first.

        Args:
            path: It ends in `.nc`, `.h5` or `.zarr`. Zarr may go to an `s3://` URL, on the pool's own server
                if it has one.
            names: Those of the datasets to write. The default is all.
            overwrite: Replace all that the file holds.

        Axes of one name are one dimension. If their lengths or positions differ, or only one has positions,
        one gets a name such as `x_2`, with a warning. So does an axis that is named like a dataset, unless
        that holds its coordinates: it has one axis of that length, as `time` may, no geometry gives others,
        and the axis was not transformed or sorted. Axes without a name become `dim_0`, `dim_1` and so on. As
        netCDF needs it, `.nc` and `.h5` are compressed only with gzip, float16 becomes float32, and an
        attribute of several axes is flattened.

        Example:
            pool.export("run.nc", ["rho", "speed"])
        """
        export_pool(self, path, names, overwrite)

    def rename(self, old: str, new: str, *, overwrite: bool = False) -> None:
        """Give a dataset another name, in one step. Its handles follow it. Collective.

        Another host may still find the old name for as long as it caches names, but cannot write through it.
        """
        with self._session.collective(f"rename({old!r})", self.name, new, overwrite) as job:
            store = self._session.writable_store()
            self._check_dataset(arguments.check_name(old, "dataset"))
            if old == arguments.check_name(new, "dataset"):
                return
            if not overwrite and job.group.first(lambda: new in self):
                raise taken(self.name, new)
            store.rename(self.name, old, new, overwrite)
            self._session.rename(self.name, old, new)

    def del_dataset(self, name: str) -> None:
        """Remove a dataset. Collective."""
        with self._session.collective(f"del_dataset({name!r})", self.name):
            self._delete(arguments.check_name(name, "dataset"))

    def verify(self) -> list[Damage]:
        """Read every chunk, and return a (dataset, chunk, message) for each that is damaged. Collective.

        `chunk` is a position in the chunk grid, or None for a dataset that cannot be opened.
        An uncompressed chunk in HDF5 has a checksum from a collective write until it is written in place.
        Without one, this finds only that it is cut off.
        """
        return [damage for verdict in self._verdicts() for damage in verdict.damage]

    def _verdicts(self) -> list[Verdict]:
        with self._session.collective(f"verify({self.name!r})") as job:
            names = job.group.first(lambda: list(self))
            return [verify(job, name, self._session.store, self.name) for name in names]

    def cleanup(self) -> list[str]:
        """Remove what ended jobs left behind, resumable work included. Collective.

        Returns:
            The paths or URLs of what was removed. The work of a live job is never among them.
        """
        with self._session.collective(f"cleanup({self.name!r})"):
            return self._session.writable_store().cleanup(self.name)

    def to_xarray(self) -> Any:
        """Return an `xarray.Dataset` with each dataset's `to_xarray()`. Independent.

        It has the dimensions and coordinates that `export` would write.
        """
        return dataset_of({name: self[name] for name in self}, dict(self.attrs))

    def __repr__(self) -> str:
        try:
            return f"<Pool {self.name!r}: datasets {list(self)}>"
        except (KeyError, ValueError) as error:
            return f"<Pool {self.name!r}: {error}>"

    def _repr_html_(self) -> str | None:
        try:
            rows = {name: repr(dataset)[1:-1].partition(f"{name!r}: ")[2] for name, dataset in self.items()}
        except (KeyError, ValueError, OSError):
            return None
        return html_table(f"Pool {self.name!r}", rows)


def _is_current(slot: Slot) -> bool:
    """False if its dataset has been deleted or replaced. Otherwise it then shows the present length."""
    with contextlib.suppress(KeyError, OSError):
        slot.refresh()
        cast(Volume, slot.get()).check_current()
        return True
    return False


def _entries(results: Mapping[str, Any], output: OutputOptions) -> dict[str, tuple[Expression, Any]]:
    if not isinstance(results, Mapping):
        raise TypeError(f"store() takes a dict from names to arrays, not {type(results).__name__}")
    entries = {}
    for name, entry in results.items():
        pair = entry if isinstance(entry, tuple) else (entry, {})
        if len(pair) != 2 or pair[0] is None or not isinstance(pair[1], Mapping):
            raise TypeError(f"store() needs for {name!r} an array, or a pair of one and a dict of options")
        entries[name] = asdataset(pair[0]), {**output, **pair[1]}
    return entries


def _fresh(shape: Shape, dtype: DTypeLike, maxshape: Any) -> Layout:
    """The defaults of a dataset that is made from nothing."""
    cell = check_dtype(np.dtype(dtype))
    chunks = default_chunks(shape, cell.itemsize)
    if arguments.asks_to_grow(maxshape, shape):  # One row deep, unless rows are small.
        row = default_chunks(shape[1:], cell.itemsize)
        chunks = max(1, _SMALL_CHUNK // (math.prod(row) * cell.itemsize)), *row
    return Layout(shape, cell, chunks, np.zeros((), cell)[()])


def _type_name(dtype: Any) -> str | None:
    """`np.float32` on one rank and "f4" on another are the same argument."""
    try:
        return None if dtype is None else str(np.dtype(dtype))
    except (TypeError, ValueError):
        return repr(dtype)
