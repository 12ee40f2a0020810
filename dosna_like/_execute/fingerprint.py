"""A digest of a function with all that it uses, which is the same in every run of an unchanged program.

It covers the code, defaults, closure and bound arguments, and the globals that the code names, to any depth.
Comments and line numbers do not count. The search ends at installed packages, which count by their version.
What has no state that Python can show, such as a lock or an open file, counts by its type.
"""

import contextlib
import dis
import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dosna_like._execute.identity import tile_checksums
from dosna_like._graph.arrays import is_sliceable, wrap_array
from dosna_like._graph.derived import Derived, graph, operands, outline
from dosna_like.storage import Source

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_NOT_BEHAVIOUR = ("__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__")


def functions_of(source: Source) -> list[Callable[..., Any]]:
    return [func for node in graph(source) if isinstance(node, Derived) for func in node.functions()]


def fingerprint(value: object) -> str:
    total, pending = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, object]] = {}  # It keeps them alive, so that no id is used again.
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN:
            total.update(value if type(value) is bytes else _text(value))
        elif id(value) in seen and type(value) not in (tuple, frozenset):
            total.update(b"again %d" % seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value
            parts = list(_parts(value))
            total.update(_text((type(value).__qualname__, len(parts))))
            pending += parts
        total.update(b"\0")
    return total.hexdigest()[:32]


def _text(value: object) -> bytes:
    return (hex(value) if type(value) is int else ascii(value)).encode()


def _parts(value: Any) -> Iterable[object]:
    """What a value's meaning depends on."""
    kind = type(value)
    if kind in (tuple, list):
        return list(value)
    if kind is dict:
        return [each for item in value.items() for each in item]
    if isinstance(value, Set) and kind.__module__ == "builtins":
        return sorted(map(fingerprint, value))
    if isinstance(value, CodeType):
        steps = [(step.opname, step.argval) for step in dis.get_instructions(value)]
        return steps, value.co_exceptiontable, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, ModuleType):
        return value.__name__, _version(value.__name__)
    if isinstance(value, type):
        if _is_installed(value.__module__):
            return value.__module__, value.__qualname__, _version(value.__module__)
        return value.__bases__, {name: x for name, x in vars(value).items() if name not in _NOT_BEHAVIOUR}
    return _of_object(value)


def _of_function(func: FunctionType) -> Iterator[object]:
    cells = []
    for cell in func.__closure__ or ():  # A library's decorator holds the user's function there.
        with contextlib.suppress(ValueError):
            cells.append(cell.cell_contents)
    yield cells
    if _is_installed(func.__globals__.get("__name__")):
        yield func.__module__, func.__qualname__, func.__code__, _version(func.__globals__["__name__"])
        return
    yield func.__code__, func.__defaults__, func.__kwdefaults__, vars(func)
    steps = list(_steps(func.__code__))
    names = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    used = {name: func.__globals__[name] for name in names if name in func.__globals__}
    yield used
    members = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
    imported = [sys.modules.get(step.argval) for step in steps if step.opname == "IMPORT_NAME"]
    modules = [each for each in (*used.values(), *imported, *cells) if isinstance(each, ModuleType)]
    for module in modules:  # Of the user's own modules, the members that it names.
        if not _is_installed(module.__name__):
            yield (found := {name: vars(module)[name] for name in members if name in vars(module)})
            modules += [x for x in found.values() if isinstance(x, ModuleType) and x not in modules]


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _steps(inner) if isinstance(inner, CodeType) else ()


def _of_object(value: Any) -> Iterable[object]:
    kind = type(value)
    if isinstance(value, np.dtype | os.PathLike):
        return [str(value)]
    if kind.__module__.startswith("dosna_like._dataset"):  # A dataset counts by its values, a pool by name.
        if not hasattr(value, "_slot"):
            return [getattr(value, "name", "")]
        source = value._slot.get()
        return [outline(source), functions_of(source), *map(_of_source, operands(source))]
    if isinstance(value, np.ndarray | np.generic) or is_sliceable(value):
        return _of_array(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
        return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
    if (callable(value) or isinstance(value, classmethod)) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]  # Numba's functions, and cached ones.
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [kind, getattr(value, "__dict__", None) if not _is_installed(kind.__module__) else None]
    if isinstance(reduced, str):
        return [reduced]
    return [kind, *(list(each) if isinstance(each, Iterator) else each for each in reduced)]


def _of_array(array: Any) -> Iterable[object]:
    if isinstance(array, np.ma.MaskedArray):
        return array.data, np.ma.getmaskarray(array)
    if np.dtype(array.dtype).hasobject:
        return [np.asarray(array).tolist()]
    return [_of_source(wrap_array(array))] if math.prod(array.shape) * array.dtype.itemsize else [array.shape]


def _of_source(source: Source) -> tuple[object, ...]:
    return source.layout.shape, str(source.layout.dtype), source.stamp() or tile_checksums(source)


def _version(module: str) -> str:
    return str(getattr(sys.modules.get(module.partition(".")[0]), "__dict__", {}).get("__version__"))


@functools.cache
def _is_installed(module: str | None) -> bool:
    """Whether a module comes with Python or from a package, and is not the user's own."""
    top = (module or "").partition(".")[0]
    if top in sys.stdlib_module_names or top == "dosna_like":
        return True
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
