"""How xarray computes our arrays. It comes here through `dosna_like_xarray`."""

import functools
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

from dosna_like._dataset.array import Expression, compute, derived, nth
from dosna_like._dataset.duck_array import DuckArray, lengths_of, unwrapped, wrapped
from dosna_like._dataset.wrapping import asdataset
from dosna_like._graph.lines import Lines
from dosna_like._graph.views import rearranged
from dosna_like.base.grid import Array, Shape, Tiling, clip, default_chunks
from dosna_like.storage import Source


class ChunkManager(ChunkManagerEntrypoint):  # type: ignore[misc]
    def __init__(self) -> None:
        self.array_cls = DuckArray, Expression

    @property
    def array_api(self) -> Any:
        """xarray takes only this from it, for `full_like`."""

        def full(shape: Shape, fill_value: Any, dtype: Any, chunks: Any) -> DuckArray:
            return self.rechunk(np.full_like(asdataset(0), fill_value, dtype, shape=shape), chunks)

        return types.SimpleNamespace(full=full)

    def chunks(self, data: Any) -> tuple[Shape, ...]:
        return lengths_of(unwrapped(data).chunks, data.shape)

    def normalize_chunks(
        self, chunks: Any, shape: Shape, limit: Any = None, dtype: Any = None, previous_chunks: Any = None
    ) -> tuple[Shape, ...]:
        own = previous_chunks or default_chunks(shape, np.dtype(dtype).itemsize)
        return lengths_of(_tile(chunks, shape, _tile(own, shape, shape)), shape)

    def from_array(self, data: Any, chunks: Any, **_: Any) -> DuckArray:
        return self.rechunk(asdataset(data), chunks)

    def rechunk(self, data: Any, chunks: Any, **_: Any) -> DuckArray:
        return DuckArray(own := unwrapped(data)).rechunk(_tile(chunks, own.shape, own.chunks))

    def compute(self, *data: Any, **_: Any) -> tuple[Any, ...]:
        """Collective."""
        values = compute(*unwrapped(data))
        return tuple(np.asarray(x) if isinstance(x, np.generic) else x for x in values)

    def persist(self, *data: Any, **_: Any) -> Any:
        """Collective."""
        return wrapped(tuple(x.persist() if isinstance(x, Expression) else x for x in unwrapped(data)))

    def store(self, sources: Any, targets: Any, regions: Any = None, compute: bool = True, **_: Any) -> None:
        """Independent, as xarray's own writing is: the rank that calls it computes and writes everything."""
        if not compute:
            raise NotImplementedError("compute=False needs Dask; export dn.asdataset(array) instead")
        for source, target, part in zip(
            unwrapped(sources), targets, regions or [None] * len(sources), strict=True
        ):
            corner = [each.start or 0 for each in part] if part else [0] * source.ndim
            ready = source._ready_for(...)
            for region in Tiling(source.shape, ready.layout.chunks):
                sides = zip(corner, region, strict=True)
                target[tuple(slice(at + x.start, at + x.stop) for at, x in sides)] = ready.peek(region)

    def map_blocks(self, func: Callable[..., Any], *args: Any, dtype: Any = None, **options: Any) -> Any:
        """For a function that keeps the shape."""
        if any(options.pop(name, None) is not None for name in ("chunks", "drop_axis", "new_axis")):
            raise NotImplementedError(
                "map_blocks cannot change the shape; use map(axes=) of dn.asdataset(array)"
            )
        signature = ",".join(["()"] * len(args)) + "->()"
        return self.apply_gufunc(func, signature, *args, output_dtypes=dtype, **options)

    def reduction(
        self, arr: Any, func: Callable[..., Any], axis: int, dtype: Any, keepdims: bool = False, **_: Any
    ) -> Any:
        """xarray asks this for the first or last value along one axis."""
        step = functools.partial(func, axis=-1, keepdims=False)
        result = self.apply_gufunc(step, "(n)->()", np.moveaxis(arr, axis, -1), output_dtypes=dtype)
        return np.expand_dims(result, axis) if keepdims else result

    def apply_gufunc(
        self,
        func: Callable[..., Any],
        signature: str,
        *args: Any,
        output_dtypes: Any = None,
        output_sizes: Mapping[str, int] | None = None,
        vectorize: bool | None = None,
        allow_rechunk: bool = True,
        **options: Any,
    ) -> Any:
        """With several results, `func` is called for each."""
        inputs, outputs = (
            [re.findall(r"\w+", x) for x in re.findall(r"\(.*?\)", side)] for side in signature.split("->")
        )
        args, func = unwrapped(args), functools.partial(func, **options)
        func = np.vectorize(func, signature=signature) if vectorize else func
        sizes = dict(output_sizes or {})
        for names, each in zip(inputs, args, strict=True):
            sizes |= zip(names[::-1], np.shape(each)[::-1], strict=False)
        if output_dtypes is None:
            pairs = zip(inputs, args, strict=True)
            found = func(
                *(np.ones([sizes[x] for x in own], a.dtype) if np.ndim(a) else a for own, a in pairs)
            )
            output_dtypes = list(map(_type_of, found if len(outputs) > 1 else [found]))
        dtypes, results = output_dtypes if isinstance(output_dtypes, list | tuple) else [output_dtypes], []
        for number, (names, dtype) in enumerate(zip(outputs, dtypes, strict=True)):
            own = functools.partial(nth, func, number) if len(outputs) > 1 else func
            step = functools.partial(
                _gufunc, own, list(map(len, inputs)), tuple(sizes[x] for x in names), np.dtype(dtype)
            )
            results.append(DuckArray(derived("apply_ufunc({})", step, args)))
        return tuple(results) if len(results) > 1 else results[0]


def _type_of(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


def _tile(chunks: Any, shape: Shape, default: Shape) -> Shape:
    """From Dask's forms. Of chunks that differ in length, the longest stands for all."""
    if not isinstance(chunks, Mapping):
        chunks = dict(enumerate(chunks if isinstance(chunks, tuple | list) else [chunks] * len(shape)))
    steps = (
        default[a] if chunks.get(a) in (None, "auto") else int(np.max(chunks[a])) for a in range(len(shape))
    )
    return clip([n if step == -1 else step for step, n in zip(steps, shape, strict=True)], shape)


def _gufunc(
    func: Callable[..., Any], cores: Sequence[int], core: Shape, dtype: np.dtype[Any], *sources: Source
) -> Source:
    """`func` takes so many last axes of each source whole, and gives last axes of the shape `core`."""
    width, padded = max(*cores, len(core)), []
    loops = max(len(each.layout.shape) - own for each, own in zip(sources, cores, strict=True))
    for each, own in zip(sources, cores, strict=True):
        ndim = len(each.layout.shape)
        padded.append(
            rearranged(each, [*[None] * (loops + own - ndim), *range(ndim), *[None] * (width - own)])
        )
    lengths = dict(enumerate((*core, *[1] * (width - len(core))), loops))
    kernel = functools.partial(_called, func, [len(x.layout.shape) for x in sources], cores, core, width)
    return rearranged(_OfUser(padded, lengths, dtype, kernel, (cores, core)), range(loops + len(core)))


def _called(
    func: Callable[..., Any],
    ndims: Sequence[int],
    cores: Sequence[int],
    core: Shape,
    width: int,
    *blocks: Array,
) -> Array:
    """Each argument has its own number of axes again, and one without any is a scalar."""
    loops = blocks[0].ndim - width
    shapes = (
        x.shape[loops + own - ndim : loops + own] for x, ndim, own in zip(blocks, ndims, cores, strict=True)
    )
    values = np.asarray(func(*(x.reshape(shape).copy()[()] for x, shape in zip(blocks, shapes, strict=True))))
    if values.shape != (wanted := np.broadcast_shapes(*(x.shape[:loops] for x in blocks)) + core):
        raise ValueError(f"the function of apply_ufunc gave shape {values.shape} for a block of {wanted}")
    return values.reshape(values.shape + (1,) * (width - len(core)))


class _OfUser(Lines):
    def functions(self) -> Sequence[Callable[..., Any]]:
        return [self._kernel]
