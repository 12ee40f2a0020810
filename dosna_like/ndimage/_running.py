"""How a filter's source becomes a stored dataset or an expression."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dosna_like._errors import warn
from dosna_like._handles.dataset import Dataset
from dosna_like._handles.expression import derived
from dosna_like._handles.writing import Options, check_unnamed, chosen_chunks
from dosna_like._sources.derived import derived_layout
from dosna_like.storage import Layout, Source

REQUIRED: Any = type("Required", (), {"__repr__": lambda self: "<required>"})()
"""The default of a parameter that has none, but follows `name`, which has."""


def result_of(
    verb: str,
    ds: Dataset,
    name: str | None,
    output: Options,
    given: Options,
    make: Callable[..., Source],
    others: Sequence[Any] = (),
) -> Dataset:
    """`make(source)`: stored under `name`, or else as an expression. `given` are SciPy's arguments.

    `make` also gets a source for each of the `others`, which are datasets or arrays.
    """
    if not isinstance(ds, Dataset):
        raise TypeError(f"{verb} takes a Dataset, not {type(ds).__name__}; wrap an array with dn.asdataset")
    if not isinstance(name, str | None):
        raise TypeError(
            f"the second argument of {verb} is the result's name, which must be text, not "
            f"{type(name).__name__}; for an expression, pass the filter's arguments by keyword"
        )
    for missing in (key for key, value in given.items() if value is REQUIRED):
        raise TypeError(f"{verb}() needs the argument {missing!r}")
    if name is None:
        check_unnamed(verb, output)
        return derived(verb + "({})", make, [ds, *others])
    rest = {key: value for key, value in output.items() if key != "dtype"}  # `make` sees to the type.
    compared = [given, output.get("dtype"), *(each for each in others if isinstance(each, Dataset))]
    return ds._stored(verb, name, rest, compared, lambda job: make(*ds._sources(job, others)))


def own_arguments(verb: str, source: Source, output: Options, given: Options) -> Options:
    """The arguments as the filter's own, since an expression uses them later."""
    own = source.layout.dtype
    for dtype in (own, own if output.get("dtype") is None else np.dtype(output["dtype"])):
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise TypeError(f"{verb} is not defined for the type {dtype}")
    if np.ndim(cval := given.get("cval", 0)) or np.asarray(cval).dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, not {cval!r}")
    return copy.deepcopy(given)


def result_layout(verb: str, source: Source, output: Options, natural: np.dtype[Any]) -> Layout:
    """As in SciPy, a real `dtype=` for a complex result gives way to a complex type that holds it."""
    like, dtype = source.layout, natural if output.get("dtype") is None else np.dtype(output["dtype"])
    if natural.kind == "c" and dtype.kind != "c":
        asked, dtype = dtype, np.promote_types(dtype, np.complex64)
        warn(
            f"{verb} has a complex result, so it is stored as {dtype} and not as {asked}; "
            "pass a complex dtype=, or take the real part with .expr.real"
        )
    return derived_layout(like, like.shape, dtype, chosen_chunks(output, like.shape, like.chunks))
