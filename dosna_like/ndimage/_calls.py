"""From a function that makes a source to a public one, which gives an expression or stores a dataset."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dosna_like._dataset.arguments import axes_or_all, integer, one_of, per_axis
from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.writing import Options, ResultOptions, check_unnamed, chosen_chunks
from dosna_like._execute.job import Job
from dosna_like._graph.derived import derived_layout
from dosna_like.base.errors import warn
from dosna_like.base.grid import Halo, Shape
from dosna_like.storage import Layout, Source

Integers: TypeAlias = int | Sequence[int]
Modes: TypeAlias = str | Sequence[str]

_MODES = {mode: mode for mode in ("reflect", "constant", "nearest", "mirror", "wrap")}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}
_R = TypeVar("_R")
_Test: TypeAlias = Callable[[Options], bool]
_OPTIONS = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD, annotation=Unpack[ResultOptions])


class Input(NamedTuple):
    """What the body of a filter gets in place of the user's array: its source, and the rest of the call."""

    source: Source
    verb: str
    arguments: Options
    """The body's own, by name, without `output` and the `operand`."""
    options: Options
    """Of the result. `output` is there as `dtype`."""
    operand: Source | None = None
    """The second array of the call: its `mask`, or its `coordinates`."""
    job: Job | None = None
    """Only if the filter `is_collective`."""

    @property
    def shape(self) -> Shape:
        return self.source.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> Shape:
        """Those to filter, in the order of the call."""
        return axes_or_all(self.arguments.get("axes"), self.ndim, "axes")

    def each(self, name: str) -> list[Any]:
        """An argument's entry for each of `axes`."""
        return per_axis(self.arguments[name], len(self.axes), name)

    @property
    def modes(self) -> list[str]:
        """One for each axis of the data."""
        given = dict(zip(self.axes, self.each("mode"), strict=True))
        return [_MODES[one_of(given.get(axis, "constant"), _MODES, "mode")] for axis in range(self.ndim)]

    def check_single_mode(self) -> None:
        one_of(self.arguments["mode"], _MODES, "mode")

    def only_axis(self) -> int:
        """Of a filter that takes one axis, and so only one mode."""
        self.check_single_mode()
        return as_axis(self.arguments["axis"], self.ndim)

    def meets_cval(self, halo: Halo) -> bool:
        return any(mode == "constant" and any(depth) for mode, depth in zip(self.modes, halo, strict=True))

    def result_type(self, natural: np.dtype[Any]) -> np.dtype[Any]:
        return natural if self.options.get("dtype") is None else np.dtype(self.options["dtype"])

    def result_layout(self, natural: np.dtype[Any]) -> Layout:
        """As in SciPy, a real `dtype=` for a complex result gives way to a complex type that holds it."""
        like, dtype = self.source.layout, self.result_type(natural)
        if natural.kind == "c" and dtype.kind != "c":
            asked, dtype = dtype, np.promote_types(dtype, np.complex64)
            warn(
                f"{self.verb} has a complex result, so it is stored as {dtype} and not as {asked}; "
                "pass a complex dtype=, or take the real part with .real"
            )
        return derived_layout(like, like.shape, dtype, chosen_chunks(self.options, like.shape, like.chunks))

    def through(self, other: Callable[..., Expression], dtype: Any, **arguments: Any) -> Source:
        """The source that another filter makes of it."""
        own = Input(self.source, other.__name__, arguments, {**self.options, "dtype": dtype})
        return inspect.unwrap(other)(own, **arguments)  # type: ignore[no-any-return]


def image_filter(
    body: Callable[..., Source], any_type: bool = False, is_collective: _Test = lambda _: False
) -> Callable[..., Expression]:
    """For a function with SciPy's parameters that makes a source from an `Input`.

    The public function takes an array in its place, and the options of a result too. It refuses arrays of
    anything but numbers, unless it takes `any_type`. With arguments for which it `is_collective`, the body
    gets the job, and the result is a dataset even without a name.
    """
    verb, (first, *parameters) = body.__name__, inspect.signature(body).parameters.values()

    @functools.wraps(body)
    def call(input: Expression, **options: Any) -> Expression:
        check_array(verb, input)
        given = {each.name: options.pop(each.name) for each in parameters if each.name in options}
        arrays = dict.fromkeys(given.keys() & {"mask", "coordinates"})
        operands = [_one_array(array) for key in arrays if (array := given.pop(key)) is not None]
        # An expression uses them again when its input is replaced.
        given = {key: value if key == "function" else copy.deepcopy(value) for key, value in given.items()}
        collective = is_collective(given)

        def make(source: Source, operand: Source | None = None, job: Job | None = None) -> Source:
            own = Input(source, verb, given, options, operand, job if collective else None)
            if not any_type:
                _check_types(own)
            return body(own, **given, **arrays)

        def make_in(job: Job) -> Source:
            source, *more = input._sources(job, operands)
            return make(source, more[0] if more else None, job)

        rest = {key: value for key, value in options.items() if key not in ("name", "dtype")}
        shown = given if options.get("dtype") is None else given | {"dtype": options["dtype"]}
        if (name := options.get("name")) is None and not collective:
            check_unnamed(verb, rest)
            return derived(verb + "({})", make, [input, *operands], named=shown)
        compared = [shown, *(each for each in operands if isinstance(each, Expression))]
        return input._stored(verb, name, rest, compared, make_in, like=input._slot if collective else None)

    public = [first.replace(annotation=Expression), *parameters, _OPTIONS]
    call.__signature__ = inspect.Signature(public, return_annotation=Expression)  # type: ignore[attr-defined]
    return in_scipys_order(call)


def _one_array(given: Any) -> Any:
    """A list that holds an expression is stacked, since NumPy would load it."""
    is_lazy = isinstance(given, list | tuple) and any(isinstance(each, Expression) for each in given)
    return np.stack(given) if is_lazy else given


def image_filter_like(
    other: Callable[..., Expression], is_collective: _Test = lambda _: False
) -> Callable[..., Callable[..., Expression]]:
    """As `image_filter`, for a body whose `**_` stands for the optional parameters of another filter.

    They follow the body's own positional ones. Their values are in `input.arguments`.
    """
    theirs = inspect.signature(inspect.unwrap(other)).parameters.values()

    def decorate(body: Any) -> Callable[..., Expression]:
        own = inspect.signature(body).parameters
        positional = [each for each in own.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        shared = [each for each in theirs if each.default is not each.empty and each.name not in own]
        keywords = [each for each in own.values() if each.kind is each.KEYWORD_ONLY]
        body.__signature__ = inspect.Signature([*positional, *shared, *keywords])
        return image_filter(body, is_collective=is_collective)

    return decorate


def in_scipys_order(function: Callable[..., _R]) -> Callable[..., _R]:
    """For a function with SciPy's parameters, of which it can ignore `output`: that reaches it as `dtype=`.

    Text in second place names the result. The parameters then follow without `output`.
    """
    verb, signature = function.__name__, inspect.signature(function)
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
            raise TypeError(f"{verb}(): {error}") from None
        output = bound.arguments.get("output")  # A default of its own is left to the function.
        bound.apply_defaults()
        options = bound.arguments.pop("options")
        bound.arguments.pop("output", None)
        if output is None:
            return function(**bound.arguments, **options)
        if hasattr(output, "shape") and not isinstance(output, type | np.dtype):
            raise TypeError(f"{verb}() writes to no array; pass a type as output=, or a name")
        return function(**bound.arguments, **options, dtype=output)

    return call


def as_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(integer(axis, "axis"), ndim)


def is_exact(cval: Any, dtype: np.dtype[Any]) -> bool:
    """Whether a type holds the number without any change."""
    with np.errstate(all="ignore"):
        held = np.asarray(cval).astype(dtype).item()
    return bool(held == np.asarray(cval).item() or held != held)


def check_unpacked(verb: str, *arrays: object) -> None:
    for each in arrays:
        match each:
            case tuple([Expression() | np.ndarray(), int() | np.integer()]):
                raise TypeError(f"{verb} got the pair (labels, count) that label returns; pass the labels")


def check_array(verb: str, ds: object) -> None:
    if not isinstance(ds, Expression):
        check_unpacked(verb, ds)
        raise TypeError(
            f"{verb} takes a Dataset or an Expression, not {type(ds).__name__}; "
            "wrap an array with dn.asdataset"
        )


def _check_types(input: Input) -> None:
    for dtype in (own := input.source.layout.dtype, input.result_type(own)):
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise TypeError(f"{input.verb} is not defined for the type {dtype}")
    if np.ndim(cval := input.arguments.get("cval", 0)) or np.asarray(cval).dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, not {cval!r}")
