"""The array: an expression is lazy, and a dataset is an expression that is stored."""

import copy
import functools
import html
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack, cast

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._comm.wire import describe
from dosna_like._dataset import arguments, attributes, history
from dosna_like._dataset.arguments import HaloLike, ShapeLike
from dosna_like._dataset.dispatch import FUNCTIONS, ForNumPyAlone, after_loading, called, no_lazy_form
from dosna_like._dataset.duck_array import NAMESPACE
from dosna_like._dataset.formulas import SYMBOLS, bare, entry_text, filled, formula, html_table, literal
from dosna_like._dataset.labelled import data_array
from dosna_like._dataset.mapping import MapCall
from dosna_like._dataset.readable import slot_of, source_of
from dosna_like._dataset.reducing import ReducibleArray, Reduction, Statistics, described, listed
from dosna_like._dataset.slots import DerivedSlot, Slot, Step
from dosna_like._dataset.writable import WritableArray
from dosna_like._dataset.writing import Make, Options, OutputOptions, Result, check_unnamed, plan_of
from dosna_like._execute import exporting
from dosna_like._execute.job import Job
from dosna_like._execute.resolving import resolved, values_of
from dosna_like._execute.scratch import Scratch
from dosna_like._execute.target import check_size
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.downsampling import METHODS
from dosna_like._graph.elementwise import Elementwise, Operation, conversion
from dosna_like._graph.gathering import selected
from dosna_like._graph.shaping import Filled, reshaped
from dosna_like._graph.views import transposed
from dosna_like._plan.explaining import Plan
from dosna_like.base.errors import escaped
from dosna_like.base.grid import Array, Shape, size_text
from dosna_like.formats.export import Kept, attrs_keeper
from dosna_like.io.blobs import refuse_keys
from dosna_like.io.s3.objects import Server, blobs_at
from dosna_like.storage import Source

# For these, NumPy's operator does more than call its ufunc.
_OPERATORS = {np.power: operator.pow, np.equal: operator.eq, np.not_equal: operator.ne}


def _operator(ufunc: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Expression", *other: Any) -> Any:
        operands = (*other, self) if reflected else (self, *other)
        if ufunc in _OPERATORS:
            return elementwise(formula(ufunc), Operation(_OPERATORS[ufunc], SYMBOLS[ufunc]), operands)
        return _applied(ufunc, operands, {})

    return method


def _both(ufunc: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


class Expression(ReducibleArray, Statistics):
    """The array: lazy, read-only, and split into chunks. A `Dataset` is one that is stored.

    Operators, ufuncs and NumPy's functions of shape give new expressions, and read nothing. Indexing one
    computes only what the index needs, on this rank alone. `copy(name)`, `export` and the reductions are
    collective. It reads its datasets when it is computed, and is in the pool of the first that has one. Of
    a NumPy array it keeps a copy, unless that is passed as `dn.asdataset(array)`.

    A call that stores a dataset takes these options as `**output`. Those that you omit, but for `maxshape`,
    default to the input's.

    Options:
        pool: Where to store the result. An input that is in no pool needs it.
        dtype, chunks, fillvalue, compression, compression_opts, geometry, maxshape: As in `create_dataset`.
        overwrite: Replace a dataset of that name, in one step.
        resume: Keep the finished blocks if the call fails or is killed, and use those of an earlier one.
            It refuses if the inputs, arguments or functions have changed; "trust" lets the functions change.

    Example:
        frames = -np.log((raw - dark) / (flat - dark))
        preview = frames[100]
        stored = frames.astype("f4").copy("absorption")

    Operands and limits
    -------------------

    An expression keeps no copy of a read-only `np.memmap`. Its chunks and compression default to those of its
    first operand of full size. It pickles if its operands and functions do. It may have any number of
    elementwise steps, over at most 4,096 datasets and arrays. It may nest 100 filters, maps or changes of
    shape, where elementwise steps in a row count as one, and so do views in a row.

    A read by index uses neither other ranks nor scratch. If its blocks would compute one step again and
    again, it holds what it needs of that step in memory. It computes a lazy reduction anew each time, so
    tables and loaders refuse one that all rows need. What exceeds the host's memory raises `MemoryError` at
    once.

    What a result keeps
    -------------------

    A result grows only if it replaces its own growing input. `geometry=None` removes the geometry. A result
    keeps the attributes `units` and `unit` through steps that only select or average values: views, filters
    of ranks and of means, grey morphology, resampling, and reductions such as `mean` and `std`. Arithmetic,
    maps and derivatives drop them, and so do sums and differences of dates.

    Conversions
    -----------

    A collective write converts values as NumPy's `astype` does. If that loses any, all ranks give one
    `DataWarning`, with an example of each loss: a number that wraps, NaN as an integer or bool, a float that
    becomes infinite, an imaginary part that is dropped, or text that is cut. Rounding, and dropping the
    fraction of a float that fits, give no warning. If warnings are errors, all ranks raise it and nothing is
    stored. `append` and a writer warn on their own rank, and an assignment behaves as NumPy's does.

    Resuming
    --------

    A resumed call refuses other inputs, functions, steps, shapes, blocks or output options. Files are
    compared by their sizes and modification times. Any other input is checksummed in full at the start of
    each run.

    A function counts with its code, defaults, closure, bound arguments, and the globals that it reads, down
    to the versions of the packages that it calls. Comments and line numbers do not count. Neither does what
    it reads from files or the environment as it runs, or an object that shows Python no state. One that keeps
    a counter needs `resume="trust"`.

    Scratch is computed anew. The memory backend resumes only within one cluster. A resumed call warns only of
    the conversions in the blocks that it computes itself.
    """

    __add__, __radd__ = _both(np.add)
    __sub__, __rsub__ = _both(np.subtract)
    __mul__, __rmul__ = _both(np.multiply)
    __truediv__, __rtruediv__ = _both(np.divide)
    __floordiv__, __rfloordiv__ = _both(np.floor_divide)
    __mod__, __rmod__ = _both(np.remainder)
    __divmod__, __rdivmod__ = _both(np.divmod)
    __pow__, __rpow__ = _both(np.power)
    __and__, __rand__ = _both(np.bitwise_and)
    __or__, __ror__ = _both(np.bitwise_or)
    __xor__, __rxor__ = _both(np.bitwise_xor)
    __lshift__, __rlshift__ = _both(np.left_shift)
    __rshift__, __rrshift__ = _both(np.right_shift)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __matmul__, __rmatmul__ = (lambda a, b: np.matmul(a, b)), (lambda a, b: np.matmul(b, a))
    __hash__ = object.__hash__

    @ForNumPyAlone
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not ufunc.signature and options.keys() <= {"dtype", "casting"}:
            return _applied(ufunc, operands, options)
        if method == "__call__" and ufunc in FUNCTIONS:
            return called(ufunc, operands, options)
        form = f".{method}" if method != "__call__" else "".join(f" with {name}=" for name in options)
        return after_loading(getattr(ufunc, method), operands, options, no_lazy_form(ufunc.__name__ + form))

    @ForNumPyAlone
    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return called(func, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        """For xarray, which would otherwise load it."""
        return NAMESPACE

    def __float__(self) -> float:
        return float(self._only_cell())

    def __complex__(self) -> complex:
        return complex(self._only_cell())

    def __int__(self) -> int:
        return int(self._only_cell())

    def __format__(self, spec: str) -> str:
        return format(self._only_cell(), spec) if spec else str(self)

    def _only_cell(self) -> Any:
        if self.ndim:
            raise TypeError(f"only an array without axes is a number, but the shape is {self.shape}")
        return self[()]

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use any() or all(), and & and | for and and or")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("an expression cannot be assigned to; use np.where, or store it with copy(name)")

    @property
    def expr(self) -> "Expression":
        """A read-only view of all of it."""
        return Expression(self._slot, self._context, self._pool, self._text)

    @property
    def lazy(self) -> "Lazy":
        """`x.lazy[index]` and reductions such as `x.lazy.sum(axis=0)` are expressions. Independent.

        The index takes slices, integers, None, and one 1-D integer array or mask. The lazy reductions are
        `sum`, `prod`, `mean`, `var`, `std`, `min`, `max`, `argmin`, `argmax`, `any`, `all`, `median`,
        `percentile` and `quantile`, with the types of the array's own.
        """
        return Lazy(self)

    def transpose(self, *axes: Any) -> "Expression":
        """The axes reordered, by default reversed."""
        packed = len(axes) == 1 and (axes[0] is None or arguments.is_sequence(axes[0]))
        order = copy.copy(axes[0] if packed else axes or None)
        text = ".T" if order is None else f".transpose{tuple(order)}"
        return self._view(text, lambda source: transposed(source, order))

    def swapaxes(self, axis1: int, axis2: int) -> "Expression":
        """Two axes exchanged."""
        return cast("Expression", np.swapaxes(self, axis1, axis2))

    def squeeze(self, axis: int | tuple[int, ...] | None = None) -> "Expression":
        """Without the axes of length 1, or without those of them that `axis` names."""
        return cast("Expression", np.squeeze(self, axis))

    def ravel(self) -> "Expression":
        """The cells in C order, along one axis."""
        return self.reshape(-1)

    @property
    def real(self) -> "Expression":
        """The real parts."""
        return elementwise("{}.real", Operation(np.real, "real"), [self])

    @property
    def imag(self) -> "Expression":
        """The imaginary parts."""
        return elementwise("{}.imag", Operation(np.imag, "imag"), [self])

    @property
    def T(self) -> "Expression":
        """The axes reversed."""
        return self.transpose()

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True) -> "Expression":
        """The values in another type, converted as NumPy converts them."""
        wanted = np.empty(0, self.dtype).astype(dtype, casting=casting).dtype
        return elementwise("{}" + literal(f".astype({wanted})"), conversion(wanted), [self])

    def clip(self, min: Any = None, max: Any = None) -> "Expression":
        """The values, limited to a range. Either end may be an array, a dataset or None."""
        return cast("Expression", np.clip(self, min, max))

    def round(self, decimals: int = 0) -> "Expression":
        """The values rounded as `np.round` rounds them, with halves to even."""
        return elementwise("round({}, {})", Operation(np.round, "round"), [self, operator.index(decimals)])

    def conj(self) -> "Expression":
        """The complex conjugates."""
        return cast("Expression", np.conj(self))

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> "Expression":
        """The cumulative sums along an axis, or in C order."""
        return cast("Expression", np.cumsum(self, axis, dtype))

    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> "Expression":
        """The cumulative products along an axis, or in C order."""
        return cast("Expression", np.cumprod(self, axis, dtype))

    def reshape(self, *shape: Any) -> "Expression":
        """The same cells in C order, in another shape. One length may be -1."""
        lengths = arguments.as_shape(shape[0] if len(shape) == 1 else shape, least=-1)
        return self._view(f".reshape{lengths}", lambda source: reshaped(source, lengths))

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

        Rechunking decodes each input chunk at most about three times. Where the two layouts cross, as frames
        and sinograms do, each is decoded once, and the data passes through the ranks' memory or through
        scratch.

        Example:
            sinograms = frames.copy("sinograms", chunks=(-1, 1, -1), compression="zstd")
        """
        return self._stored("copy", _named(name), output, (), self._source, keeps_attrs=True)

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

        `inputs` arrive in the block's shape, halo included, and are read-only where they are broadcast.
        Without `dtype=`, `func` must return one type for all blocks. With `shape`, blocks hold the axes that
        change whole; those of `axes` may change in number only if they are neighbours or all go. A rank that
        runs out of blocks takes some from a slower one, so do not count on which rank gets a block.

        The result keeps the input's chunks, unless the blocks cross them: each holds an axis whole that the
        other cuts, as sinograms and frames do. The blocks are then its chunks, and very many tiny ones are
        grouped.

        A halo may exceed a chunk or the axis. It has at most `2**24` cells on each side, unless the boundary
        is "constant" or "none". If a block's inputs and result cannot fit in memory, the call raises
        `MemoryError` before any work.

        Example:
            classes = rgb.map(predict, "classes", shape=(*rgb.shape[:2], 5))
        """
        call = MapCall(func, halo, boundary, cval, blocks, with_region, shape, axes, output)
        if name is not None:
            given = described(inputs), *call[1:-1]

            def make(job: Job) -> Source:
                return call.source(job.call, self._sources(job, inputs))

            return self._stored("map", name, output, given, make, step=call.step("map", self, inputs=inputs))
        check_unnamed("map", output)
        if output.get("dtype") is None:
            raise TypeError("map() needs a name, or else dtype=, since an expression computes nothing yet")
        call = MapCall(func, *copy.deepcopy(call[1:]))
        form = "map(" + ", ".join(["{}"] * (1 + len(listed(inputs)))) + ")"
        return derived(
            form,
            lambda *sources: call.source("map()", sources),
            [self, *inputs],
            (),
            call.step("map").arguments,
        )

    def persist(self) -> "Dataset":
        """Compute it once, and return a read-only dataset that has no name in any pool. Collective.

        The values are in memory if they fit, and else in scratch. Their room is freed at the first collective
        call after no rank refers to them any more.

        To fit, the values may take at most a quarter of the ranks' `memory`. Store what must be pickled, or
        must feed a call that resumes in a later job.

        Example:
            for _ in range(100):
                x = (x + step * ndimage.laplace(x)).persist()
        """
        return self._stored("persist", None, {}, (), self._source, keeps_attrs=True)

    def explain(
        self, *, ranks: int | None = None, memory: int | str | None = None, **output: Unpack[OutputOptions]
    ) -> Plan:
        """Return the plan of `copy(name, **output)`, which prints as a table. Independent; it reads no data.

        The plan and each of its `passes` have the `memory` of a rank, and `bytes_read`, `bytes_exchanged`,
        `bytes_scratch` and `bytes_written`, which are summed over the ranks and counted before compression.

        Args:
            ranks, memory: Those of the job to plan for. The defaults are this job's own.

        The figures come from a sample of the blocks. They leave out what the cache of chunks spares, the
        further rounds of a percentile of very many values, and the halos that are computed again when one
        rank takes work from another. A plan chooses among these ways:

        - Blocks are each read, computed and written on their own, if their halos repeat little work.
        - A sweep walks along one axis, and keeps the last planes of each step, or strips of them. It serves
          halos that are deep or chained, cut compressed chunks, or would be read from the disk again. A halo
          that wraps around that axis rules it out, and so do resampling, reshaping, joining and a large
          reduction.
        - Strips let each block write its part of a large, uncompressed HDF5 chunk, in runs of at least 1 MiB.
          `maxshape=` and `resume=True` rule them out.
        - An exchange spreads an earlier result over the ranks' memory, if the blocks of two steps cross, or
          if many ranks would read each other's halos.
        - A spill writes that result to scratch instead, if it does not fit, or if the memory backend cannot
          run, as on torch's ranks on several hosts. A call with `resume=True` also spills what it must cut
          into other chunks.

        Example:
            print(ndimage.gaussian_filter(frames, 2).explain(ranks=64, memory="4GiB"))
        """
        return plan_of(self._slot.get(), self._context, self._pool, output, ranks, memory)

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
            path: Its ending chooses the format: `.h5`, `.nxs`, `.nc`, `.npy`, `.tif`, `.ome.tif`, `.mrc`,
                `.zarr`, or `.ome.zarr` for a pyramid. Zarr may go to an `s3://` URL.
            key: The array's name inside an HDF5, NeXus, netCDF or Zarr file. xarray opens Zarr only with one.
            overwrite: Replace all that the file holds.
            levels: The number of a pyramid's levels. By default it halves until one chunk is left.
            method: How a level is made from the one before, as in `ndimage.downsample`.
            slices: Write a TIFF for each index of axis 0, so "rec/a.tif" gives rec/a_0000.tif and so on.
            sync: By default the file is on the disk when the call returns. False does not wait for that.
            endpoint_url, anonymous: For S3, as in `Cluster`.

        A missing folder is made. With `slices`, the folder appears whole, and replaces only one that holds
        nothing but such slices. The reference says under "File formats" what each format keeps.

        Example:
            labels.export("labels.ome.zarr", levels=4, method="mode")
        """
        refuse_keys(path, endpoint_url=endpoint_url)
        given = path, key, overwrite, levels, method, slices, sync
        with self._context.collective(f"export({self.name!r})", self, *given, scratch=Scratch()) as job:
            levels = None if levels is None else arguments.integer(levels, "levels", 1)
            arguments.one_of(method, METHODS, "method")
            target = blobs_at(os.fspath(path), Server(endpoint_url, anonymous))
            variable = self._exported(job, target.url, attrs_keeper(target.url) or attributes.portable)
            how: Options = dict(levels=levels, method=method, slices=slices, sync=sync is None or bool(sync))
            exporting.export(job, variable, target, key, overwrite, **how)

    def _exported(self, job: Job, path: str, keep: Callable[[Mapping[str, Any]], Kept]) -> exporting.Variable:
        """Collective. With its history and those attributes that the file can `keep`."""
        source = self._source(job)
        check_size(source.layout)
        made = job.group.first(lambda: history.attrs_for_export(self._slot, path))
        attrs, geometry = attributes.carried(job, source, keep), attributes.carried_geometry(job, source)
        return exporting.Variable(resolved(job, [source])[0], made | attrs, geometry)

    def to_xarray(self) -> Any:
        """Return an `xarray.DataArray`, with names and coordinates from the geometry. Independent.

        xarray's operations on it stay lazy. Its `compute()`, `load()` and `persist()` are collective, while
        `.values` computes on this rank alone. `dn.asdataset` turns a lazy result into an expression again.

        Results have NumPy's types. Times are numbers with a unit, which `xarray.decode_cf` turns into dates.

        - `plot()` and `to_numpy()` are collective, since they call `compute()`. xarray's own `to_netcdf` and
          `to_zarr` compute on this rank alone.
        - `idxmax`, `idxmin` and other methods of `quantile` than the linear one raise an error. Call
          `compute()` first.
        - `polyfit` looks for NaN on each rank that calls it, and fits data that has any there. With
          `skipna=False` it is lazy.
        - `chunk()` hands the array to Dask, unless you pass `chunked_array_type="dosna_like"`. You do not
          need it: for `apply_ufunc(dask="parallelized")`, pass `dask_gufunc_kwargs={"allow_rechunk": True}`.
        - flox cannot group these arrays, and bottleneck would load them. If you have either, switch it off
          with `xarray.set_options`. numbagg works.
        - `xarray.DataArray(x)` and `dask.array.from_array(x)` read nothing either, but indexing the former
          computes.

        Example:
            smooth = frames.to_xarray().rolling(t=5, center=True).mean()
            dn.asdataset(smooth).copy("smooth")
        """
        return data_array(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._slot, self._context, None, self._text)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # A handle, like an open file. xarray copies what it wraps.

    __copy__ = __deepcopy__

    def _facts(self) -> dict[str, str]:
        names = "shape", "dtype", "chunks", "compression"
        return {name: str(value) for name in names if (value := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        try:
            facts = ", ".join(f"{name} {value}" for name, value in self._facts().items())
        except (KeyError, ValueError) as error:
            return escaped(f"<{self._title()}: {error}>")
        return escaped(f"<{self._title()}: {facts}, {size_text(self.nbytes)}>")

    def _repr_html_(self) -> str:
        try:
            facts = self._facts() | {"size": f"{size_text(self.nbytes)} in {self.total_chunks:,} chunks"}
            told = "\n".join(escaped(f"{time} {text}".strip()) for time, text in history.lines(self.history))
        except (KeyError, ValueError, OSError):
            return f"<pre>{html.escape(repr(self))}</pre>"
        return html_table(self._title(), facts | ({"history": told} if told else {}))

    def _title(self) -> str:
        return f"Expression {bare(_text_of(self))}"

    def _reduced(self, reduction: Reduction, output: Options) -> Any:
        # Libraries pass NumPy's defaults on, as in sum(dtype=None, out=None).
        options = {key: x for key, x in output.items() if x is not None or key not in ("dtype", "out")}
        verb, name = reduction.name, options.pop("name", None)
        if name is not None:
            named = history.changed(reduction._asdict(), Reduction(verb)._asdict())
            step = history.call(verb, [self], named)
            return self._stored(
                verb, name, options, reduction, lambda job: reduction.of(self._source(job)), step=step
            )
        with self._reducing(verb, *reduction) as job:
            if options.keys() & {"dtype", "out"}:
                raise TypeError(f"a dataset's {verb}() cannot honour dtype= or out=; convert its result")
            check_unnamed(verb, options, ())
            return values_of(job, [reduction.of(self._source(job))])[0]

    def _stored(
        self,
        verb: str,
        name: str | None,
        output: Options,
        given: Sequence[object],
        make: Make,
        like: Slot | None = None,
        keeps_attrs: bool = False,
        step: Step | None = None,
    ) -> "Dataset":
        """Collective. Without a name, the result is kept as by `persist`. `step` defaults to `given`."""
        result = Result(verb, output, make, step or history.call(verb, [self, *given]), like, keeps_attrs)
        if name is not None:
            return Dataset(*result.write(self._pool, name, [self, *given]))
        check_unnamed(verb, output)
        with self._reducing(verb, *given, output) as job:
            slot = Slot(f"{verb}({self.name})", result.persist(job, self._pool))
        dataset = Dataset(slot, self._context, self._pool)
        dataset._named = False
        return dataset

    def _view(self, text: str, derive: Callable[[Source], Source]) -> "Expression":
        return derived("{}" + literal(text), derive, [self])


class Dataset(WritableArray, Expression):
    """An `Expression` that is stored. Get one from a `Pool`, `dn.open`, `dn.asdataset` or `persist`.

    Only one that has a name in a pool can be changed. `ds[index] = values` works as in NumPy, on any rank.

    Ranks may also assign to different fields of a structured type at once, as in `ds["x"] = 1`. `ds += 1`
    raises; use `apply` for that.
    """

    def __bool__(self) -> bool:
        return True

    def _title(self) -> str:
        return f"Dataset {self.name!r}"


class Lazy(Statistics):
    """Each reduction takes the arguments of the array's own, but for those that store the result."""

    def __init__(self, array: Expression) -> None:
        self._view = array._view

    def __getitem__(self, index: Any) -> Expression:
        entries = index if isinstance(index, tuple) else (index,)
        kept = tuple(np.array(x) if isinstance(x, Expression) else copy.deepcopy(x) for x in entries)
        return self._view(f"[{', '.join(map(entry_text, kept))}]", lambda source: selected(source, kept))

    def _reduced(self, reduction: Reduction, output: Options) -> Expression:
        check_unnamed(f"lazy.{reduction.name}", output, ())
        text = f".{reduction.name}({'' if reduction.axis is None else reduction.axis})"
        return self._view(text, copy.deepcopy(reduction).of)


def compute(*arrays: Any) -> tuple[Any, ...]:
    """Return the values of each expression, on every rank. Anything else is returned as it is. Collective.

    Filters and maps that they share are computed once. Results of one shape take one pass, and so do the
    reductions of one array along the same axes.

    Example:
        low, high, mean = dn.compute(e.lazy.min(), e.lazy.max(), e.lazy.mean())
    """
    expressions = [each for each in arrays if isinstance(each, Expression)]
    if not expressions:
        return arrays
    with _owner(expressions)._reducing("compute", *expressions) as job:
        values = iter(values_of(job, [each._source(job) for each in expressions]))
    return tuple(next(values) if isinstance(each, Expression) else each for each in arrays)


def _owner(operands: Sequence[Any]) -> Expression:
    """The one whose ranks and pool a result has."""
    arrays = [each for each in operands if isinstance(each, Expression)]
    return next((each for each in arrays if each._pool is not None), arrays[0])


def _named(name: str) -> str:
    if name is None:
        raise TypeError("a dataset's name must be text, not None; persist() keeps a result under no name")
    return name


def derived(
    form: str,
    derive: Callable[..., Source],
    arrays: Sequence[Any],
    shown: Sequence[Any] = (),
    named: Mapping[str, Any] = {},
) -> Expression:
    """An expression for `derive(*sources)`. `form` shows it, with {} for each array, or each of `shown`.

    Its history also has the `named` arguments, before the bracket with which the form ends.
    """
    owner = _owner(arrays)
    slot = DerivedSlot([slot_of(_as_it_is(each)) for each in arrays], derive, owner._slot)
    operands = [x._slot if isinstance(x, Expression) else _text_of(x) for x in shown or arrays]
    slot.step = Step(form, operands, named)
    return Expression(slot, owner._context, owner._pool, filled(form, map(_text_of, shown or arrays)))


def _as_it_is(operand: Any) -> Any:
    """A copy of an array that its owner may change. A file that is mapped for reading stays where it is."""
    if isinstance(operand, Expression | np.ma.MaskedArray) or not isinstance(source_of(operand), ArraySource):
        return operand
    if isinstance(operand, np.memmap) and operand.mode == "r":
        return operand
    array = np.asarray(operand)
    distinct = array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]
    return np.broadcast_to(distinct.copy(), array.shape)


def elementwise(form: str, operation: Operation, operands: Sequence[Any], shape: Shape = ()) -> Expression:
    """Scalars among the operands reach NumPy as they are, since their Python type affects the result's."""
    arrays = {n: each for n, each in enumerate(operands) if isinstance(each, Expression) or np.ndim(each)}
    scalars = {n: _own_scalar(each) for n, each in enumerate(operands) if n not in arrays}
    places = list(arrays)

    def derive(*sources: Source) -> Source:
        given = scalars | dict(zip(places, sources, strict=True))
        return Elementwise(operation, [given[n] for n in sorted(given)], shape)

    return derived(form, derive, list(arrays.values()), operands)


def _own_scalar(value: Any) -> Any:
    """A 0-d array is copied, since its owner may change it."""
    return np.array(value) if hasattr(value, "shape") and not isinstance(value, np.generic) else value


def _applied(ufunc: np.ufunc, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    func = functools.partial(ufunc, **options) if options else ufunc
    form, text = formula(ufunc), f"{ufunc.__name__} {describe(options)}"
    if ufunc.nout == 1:
        return elementwise(form, Operation(func, text, takes_out=True), operands)
    outputs = (Operation(functools.partial(nth, func, n), f"{text} {n}") for n in range(ufunc.nout))
    return tuple(elementwise(f"{form}[{n}]", each, operands) for n, each in enumerate(outputs))


def nth(func: Callable[..., Sequence[Array]], number: int, *operands: Any) -> Array:
    return func(*operands)[number]


def _text_of(operand: Any) -> str:
    if isinstance(operand, Expression):
        return operand._text or operand.name
    return f"array{np.shape(operand)}" if np.ndim(operand) else str(operand)
