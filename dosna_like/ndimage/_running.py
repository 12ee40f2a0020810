"""The two ways a filter becomes a dataset: as separable passes, or through SciPy with a window."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._handles.dataset import Dataset, built
from dosna_like._handles.writing import Writing, writing
from dosna_like.ndimage import _arguments, _general, _separable
from dosna_like.ndimage._separable import Pass
from dosna_like.storage import Source

Options = Mapping[str, Any]


@contextlib.contextmanager
def _filtering(
    ds: Dataset, verb: str, name: str, output: Options, given: Options
) -> Iterator[tuple[Writing, Source]]:
    if not isinstance(ds, Dataset):
        raise TypeError(f"{verb} takes a Dataset, not {type(ds).__name__}; wrap an array with dn.asdataset")
    with writing(ds._home, verb, name, output, ds, given) as write:
        for dtype in (ds.dtype, ds.dtype if output.get("dtype") is None else np.dtype(output["dtype"])):
            if dtype.kind not in "biufc" or dtype.char in "gG":
                raise TypeError(f"{verb} is not defined for the type {dtype}")
        if np.ndim(given["cval"]) or np.asarray(given["cval"]).dtype.kind not in "biufc":
            raise TypeError(f"cval must be a number, not {given['cval']!r}")
        yield write, ds._input(write)


def separable(
    verb: str,
    ds: Dataset,
    name: str,
    output: Options,
    given: Options,
    plan: Callable[[int], Sequence[Pass | None]],
    fallback: _general.Filter | None = None,
) -> Dataset:
    """`plan` gives the passes for a number of axes. `given` are SciPy's arguments."""
    with _filtering(ds, verb, name, output, given) as (write, source):
        passes = [each for each in plan(ds.ndim) if each]
        run = fallback or _general.scipy_filter(verb, given)
        real = not any(
            map(np.iscomplexobj, [ds.fillvalue, given["cval"], *(each.weights for each in passes)])
        )
        default = ds.dtype.newbyteorder("=") if ds.dtype.kind == "f" else np.dtype(np.float32)
        wanted = write.like(source.layout, default if real else _general.result_type(run, source))
        assert wanted.dtype is not None
        if real and passes and wanted.dtype.kind == "f":
            return built(
                write, wanted, _separable.recipe(source, passes, given["cval"], wanted.dtype, wanted.chunks)
            )
        # SciPy truncates an integer result after each pass, so only its own arithmetic gives its answer.
        modes = {each.axis: each.mode for each in passes}
        how = _separable.halo_of(passes, ds.ndim), [modes.get(axis, "constant") for axis in range(ds.ndim)]
        return built(write, wanted, _general.recipe(source, run, *how, wanted.dtype, wanted.chunks, given))


def windowed(verb: str, ds: Dataset, name: str, output: Options, given: Options) -> Dataset:
    """`given` are SciPy's arguments, with a window in `weights`, `footprint` or `size`."""
    with _filtering(ds, verb, name, output, given) as (write, source):
        size, kernel = given.get("size"), given.get("weights", given.get("footprint"))
        if (size is None) == (kernel is None):
            raise ValueError(
                f"{verb} needs {'weights' if 'weights' in given else 'either size or footprint'}"
            )
        axes = _arguments.as_axes(given["axes"], ds.ndim)
        halo = _arguments.window_halo(
            size if kernel is None else np.shape(kernel), given["origin"], axes, ds.ndim
        )
        modes = _arguments.window_modes(given["mode"], axes, ds.ndim)
        run = _general.scipy_filter(verb, given)
        wanted = write.like(source.layout, _general.result_type(run, source))
        assert wanted.dtype is not None
        return built(
            write, wanted, _general.recipe(source, run, halo, modes, wanted.dtype, wanted.chunks, given)
        )
