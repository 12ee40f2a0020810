"""Prints the reference page, from the signatures and docstrings of the public names."""

import inspect
import re
import textwrap

import dosna_like as dn
from dosna_like import ndimage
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


def signature(function):
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name not in ("self", "cls")]
    return str(inspect.Signature([each for each in bare if not each.name.startswith("_")]))


def paragraph(text):
    """Sections such as `Args:` become lists, and examples become code."""
    title, _, rest = text.partition(":\n")
    if text.startswith("    ") or title == "Example":
        return f"```py\n{textwrap.dedent(rest if title == 'Example' else text)}\n```"
    if not re.fullmatch(r"\w+", title) or not rest:
        return text
    body = textwrap.dedent(rest)
    if title in ("Returns", "Yields", "Raises"):
        return f"**{title}:** {body}"
    return re.sub(r"^([*\w]+(?:, \w+)*):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")


def entry(level, name, value, called=True):
    assert inspect.getdoc(value), f"{name} has no docstring"
    yield f"{'#' * level} {name}"
    if called and callable(value):
        yield f"`{name}{signature(value)}`"
    yield from map(paragraph, inspect.getdoc(value).split("\n\n"))


def members(kind):
    """Those that it does not take from another public class."""
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        inherited = kind is dn.Dataset and hasattr(dn.Expression, name)
        value = getattr(kind, name)
        ours = name[0] != "_" and owner.__module__.startswith("dosna_like") and not inherited
        if ours and (inspect.isroutine(value) or isinstance(value, property)):
            yield name, value


def page():
    yield "# Reference"
    yield "`scripts/reference` makes this page from the docstrings, which `help()` shows too."
    yield inspect.getdoc(dn).partition("\n\n")[2]
    for name in CLASSES:
        yield from entry(2, name, kind := getattr(dn, name), name not in MADE_BY_US)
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
    yield "\n".join(f"- `{name}`: {inspect.getdoc(others[name])}" for name in errors)


if __name__ == "__main__":
    print("\n\n".join(page()))
