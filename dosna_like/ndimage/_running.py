"""How a filter's source becomes a stored dataset or an expression."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from dosna_like._base.errors import warn
from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.writing import Options, check_unnamed, chosen_chunks
from dosna_like._graph.derived import derived_layout
from dosna_like.storage import Layout, Source

_R = TypeVar("_R")


def in_scipys_order(function: Callable[..., _R]) -> Callable[..., _R]:
    """For a function with SciPy's parameters, of which it can ignore `output`: that reaches it as `dtype=`.

    Text in second place names the result. The parameters then follow without `output`.
    """
    signature = inspect.signature(function)
    after_a_name = [x.name for x in signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD][1:]
    after_a_name = [name for name in after_a_name if name != "output"]

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> _R:
        try:
            if len(args) > 1 and isinstance(args[1], str):
                if len(args) - 2 > len(after_a_name):
                    raise TypeError("too many positional arguments")
                args, options = args[:1], dict(name=args[1], **dict(zip(after_a_name, args[2:])), **options)  # noqa: B905
            bound = signature.bind(*args, **options)
        except TypeError as error:
            raise TypeError(f"{function.__name__}(): {error}") from None
        if (output := bound.arguments.get("output")) is not None:
            if hasattr(output, "shape") and not isinstance(output, type | np.dtype):
                raise TypeError(
                    f"{function.__name__}() writes to no array; pass a type as output=, or a name"
                )
            return function(*bound.args, **bound.kwargs, dtype=output)
        return function(*bound.args, **bound.kwargs)

    return call


def check_array(verb: str, ds: object) -> None:
    if not isinstance(ds, Expression):
        raise TypeError(
            f"{verb} takes a Dataset or an Expression, not {type(ds).__name__}; "
            "wrap an array with dn.asdataset"
        )


def result_of(
    verb: str,
    ds: Expression,
    output: Options,
    given: Options,
    make: Callable[..., Source],
    others: Sequence[Any] = (),
) -> Expression:
    """`make(source)`: stored under the name in `output`, or else as an expression.

    `given` are SciPy's arguments. `make` sees to the type, and also gets a source for each of the `others`,
    which are datasets or arrays.
    """
    check_array(verb, ds)
    rest = {key: value for key, value in output.items() if key not in ("name", "dtype")}
    if (name := output.get("name")) is None:
        check_unnamed(verb, rest)
        return derived(verb + "({})", make, [ds, *others])
    compared = [given, output.get("dtype"), *(each for each in others if isinstance(each, Expression))]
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
            "pass a complex dtype=, or take the real part with .real"
        )
    return derived_layout(like, like.shape, dtype, chosen_chunks(output, like.shape, like.chunks))
