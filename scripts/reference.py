"""Prints the reference page, from the signatures and docstrings of the public names."""

import ast
import importlib
import inspect
import itertools
import re
import textwrap

import dosna_like as dn
from dosna_like import ndimage, storage
from dosna_like._cli import parser as command
from dosna_like._table.table import GroupBy

CLASSES = [
    "Cluster",
    "Pool",
    "Expression",
    "Dataset",
    "Geometry",
    "Table",
    "Ragged",
    "TableWriter",
    "Loader",
    "Batch",
]
MADE_BY_US = ("Pool", "Dataset", "Expression", "Batch")
TOPICS = {
    "NumPy's functions": "dosna_like._dataset.numpy_functions",
    "File formats": "dosna_like.formats",
    "The cut language": "dosna_like._table.cuts",
    "Table formats": "dosna_like._table.formats",
    "The zarr backend": "dosna_like_zarr",
    "The memory backend": "dosna_like_memory",
    "Launchers": "dosna_like._comm",
}
"""What concerns many calls stands in the docstring of a package, after its summary."""


def signature(function):
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name not in ("self", "cls")]
    return str(inspect.Signature([each for each in bare if not each.name.startswith("_")]))


def paragraph(level, text):
    """Underlined lines become headings, sections such as `Args:` become lists, and examples become code."""
    if heading := re.fullmatch(r"(.*)\n-+", text):
        return f"{'#' * (level + 1)} {heading[1]}"
    title, _, rest = text.partition(":\n")
    if text.startswith("    ") or title == "Example":
        return f"```py\n{textwrap.dedent(rest if title == 'Example' else text)}\n```"
    if not re.fullmatch(r"\w+", title) or not rest:
        return text
    body = textwrap.dedent(rest)
    if title in ("Returns", "Yields", "Raises"):
        return f"**{title}:** {body}"
    return re.sub(r"^([*\w]+(?:, \w+)*):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")


def paragraphs(value, level=2):
    return [paragraph(level, text) for text in inspect.getdoc(value).split("\n\n")]


def entry(level, name, value, called=True):
    assert inspect.getdoc(value), f"{name} has no docstring"
    yield f"{'#' * level} {name}"
    if called and callable(value):
        yield f"`{name}{signature(value)}`"
    yield from paragraphs(value, level)


def members(kind):
    """Those that it does not take from another public class."""
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        inherited = kind is dn.Dataset and hasattr(dn.Expression, name)
        value = getattr(kind, name)
        ours = name[0] != "_" and owner.__module__.startswith("dosna_like") and not inherited
        if ours and (inspect.isroutine(value) or isinstance(value, property)):
            yield name, value


def attributes(kind):
    """The public attributes that a string follows in the class's source, with that string."""
    for first, second in itertools.pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
        if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr) and first.target.id[0] != "_":
            yield first.target.id, inspect.cleandoc(second.value.value)


def bullets(pairs):
    return "\n".join(f"- `{name}`: {' '.join(text.split())}".removesuffix(": ") for name, text in pairs)


def arguments(parser):
    for action in sorted(parser._actions, key=lambda action: bool(action.option_strings)):
        if action.dest not in ("help", "traceback", "endpoint_url", "anonymous"):
            name = " ".join(filter(None, [", ".join(action.option_strings) or action.dest, action.metavar]))
            choices = action.choices and f"({', '.join(action.choices)})"
            yield name, " ".join(filter(None, [action.help, choices]))


def commands():
    yield "## The command"
    yield "Each command has `--help`, and `--traceback`, which shows where an error arose."
    yield "All but `doctor` take `s3://` URLs, with `--endpoint-url` and `--anonymous` as in `Cluster`."
    parsers = command._Parser().add_subparsers()
    for add in (command._add_inspecting, command._add_transforming, command._add_upkeep):
        add(parsers)
    for name, parser in parsers.choices.items():
        yield f"### dosna-like {name}"
        yield re.sub(r"--[a-z-]+", r"`\g<0>`", parser.description)
        if name == "filter":
            yield from filters(next(each for each in parser._actions if each.choices).choices)
        else:
            yield bullets(arguments(parser))
        yield f"```sh\n{textwrap.dedent(parser.epilog.removeprefix('examples:')).strip()}\n```"


def filters(parsers):
    """The kinds of filter with their own options, and then the arguments of all."""
    yield "The kind of filter comes first:"
    yield bullets(
        (" --".join([kind, *settings]), summary) for kind, (_, summary, settings) in command._KINDS.items()
    )
    yield "These are their arguments:"
    yield bullets(dict(itertools.chain.from_iterable(map(arguments, parsers.values()))).items())


def backends():
    """The contract with backends, and the tests of it."""
    from dosna_like.testing import BackendSuite

    yield from entry(2, "storage", storage)
    for name in storage.__all__:
        yield from entry(3, f"storage.{name}", kind := getattr(storage, name), called=False)
        methods = [
            (member + signature(value), "*Abstract.* " * hasattr(value, "__isabstractmethod__") + text)
            for member, value in vars(kind).items()
            if member[0] != "_" and inspect.isfunction(value) and (text := inspect.getdoc(value))
        ]
        yield bullets([*attributes(kind), *methods])
    yield from entry(2, "BackendSuite", BackendSuite, called=False)
    yield bullets(attributes(BackendSuite))


def sections():
    for name in CLASSES:
        yield from entry(2, name, kind := getattr(dn, name), name not in MADE_BY_US)
        if name == "Batch":
            yield bullets(attributes(kind))
        for member, value in members(kind):
            yield from entry(3, f"{name}.{member}", value)
            if member == "group_by":
                yield from entry(3, "Table.group_by(keys).agg", GroupBy.agg)
    others = {name: getattr(dn, name) for name in dn.__all__ if name not in CLASSES}
    errors = [
        name for name, value in others.items() if inspect.isclass(value) and issubclass(value, Exception)
    ]
    yield "## Functions"
    for name in (name for name in others if name not in errors):
        yield from entry(3, name, others[name])
    yield from entry(2, "ndimage", ndimage)
    for name in ndimage.__all__:
        yield from entry(3, f"ndimage.{name}", getattr(ndimage, name))
    yield "## Errors"
    yield bullets((name, inspect.getdoc(others[name])) for name in errors)
    for title, package in TOPICS.items():
        yield f"## {title}"
        yield from paragraphs(importlib.import_module(package))[1:]
    yield from commands()
    yield from backends()


def page():
    body = list(filter(None, sections()))
    titles = [text.removeprefix("## ") for text in body if text.startswith("## ")]
    anchors = [title.lower().replace("'", "").replace(" ", "-") for title in titles]
    yield "# Reference"
    yield "`scripts/reference` makes this page from the docstrings, which `help()` shows too."
    yield from paragraphs(dn)[1:]
    yield " ·\n".join(f"[{title}](#{anchor})" for title, anchor in zip(titles, anchors, strict=True))
    yield from body


if __name__ == "__main__":
    print("\n\n".join(page()))
