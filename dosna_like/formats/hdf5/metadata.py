"""Opening a file's metadata with h5py for a moment, and following its links."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import h5py
import numpy as np

from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, Error, suggestion
from dosna_like.formats.hdf5 import redo, structure
from dosna_like.formats.hdf5.overlay import Overlay, deferred_interrupt
from dosna_like.formats.hdf5.structure import Superblock
from dosna_like.io.files import File

Located: TypeAlias = contextlib.AbstractContextManager[tuple[File, Any, Overlay]]
_MOST_LINKS = 32


class _KeptOpen(threading.local):
    file: File | None = None
    opening: Callable[[], tuple[Any, Overlay]] | None = None


_kept = _KeptOpen()
_locks = [threading.RLock()]
"""h5py serves one thread at a time anyway, and threads that swap at each of its calls are far slower."""
os.register_at_fork(after_in_child=lambda: _locks.insert(0, threading.RLock()))


@contextlib.contextmanager
def opened(file: File) -> Iterator[tuple[Any, Overlay]]:
    """The root group, and the bytes that h5py sees."""
    # Only speed depends on the lock, so the wait is short: we may hold h5py's, which the other thread needs.
    taken = (lock := _locks[0]).acquire(timeout=0.05)
    try:
        kept = _kept.opening if _kept.file is file else None
        with contextlib.nullcontext(kept()) if kept else _opened(file) as found:
            yield found
    except Error:
        raise
    except (RuntimeError, KeyError) as error:  # What h5py makes of a failed metadata checksum.
        raise unreadable(file, error) from None
    finally:
        if taken:
            lock.release()


@contextlib.contextmanager
def kept_open(file: File | None) -> Iterator[None]:
    """Let this thread's lookups in the block share one opening, which is made if one of them needs it."""
    outer = _kept.file, _kept.opening
    with contextlib.ExitStack() as stack:
        if file is not None and file is not _kept.file:
            _kept.file, _kept.opening = file, functools.cache(lambda: stack.enter_context(_opened(file)))
        try:
            yield
        finally:
            _kept.file, _kept.opening = outer


@contextlib.contextmanager
def _opened(file: File) -> Iterator[tuple[Any, Overlay]]:
    with redo.settled(file.open()) as view, deferred_interrupt():
        _make_presentable(view)
        try:
            root = h5py.File(view, "r")
        except (OSError, OverflowError) as error:
            raise unreadable(file, error, "is damaged, or is not an HDF5 file") from None
        try:
            yield root, view
        finally:
            try:
                root.close()
            except RuntimeError as error:
                raise unreadable(file, error) from None


def _make_presentable(view: Overlay) -> None:
    """Let HDF5 open a file that is open for writing elsewhere, or truncated but with good chunks left."""
    start = structure.find_superblock(view.get, view.size) or 0
    if structure.status(view.get, view.size) == structure.SWMR_WRITING:
        view.steady()
    if released := structure.without_writer(view.get(start, structure.SUPERBLOCK_SIZE)):
        view.put(start, released)
        view.size = 1 << 61
    block = Superblock.read(view.get)
    if block.recognised and view.size < block.end < 1 << 62:
        view.size = block.end


def status(file: File) -> int:
    descriptor = file.open()
    return structure.status(descriptor.read, descriptor.size())


def unreadable(file: File, reason: object, verdict: str = "is damaged") -> OSError:
    """The error for what HDF5 cannot parse. That is no damage while a writer has yet to flush."""
    if status(file) in (structure.WRITING, structure.SWMR_WRITING):
        return OSError(
            f"{file.path} is open for writing, or its writer was killed, and it cannot be read in this "
            f"state; flush or close it, and try again: {reason}"
        )
    if structure.has_unknown_extension(file.open().read):
        return OSError(
            f"HDF5 {h5py.version.hdf5_version} cannot read {file.path}, which has a metadata cache image or "
            f"another rare extension; a later release may: {reason}"
        )
    if b"NCSAfami" in file.open().read(0, 1024):  # The mark of the family driver.
        return OSError(f"{file.path} is one part of an HDF5 file; join the parts with h5repart: {reason}")
    return CorruptDataError(f"{file.path} {verdict}: {reason}")


@contextlib.contextmanager
def located(file: File, key: str) -> Iterator[tuple[File, Any, Overlay]]:
    """The group or dataset at `key`, with the file that holds it.

    HDF5 cannot follow an external link out of a file object, nor would it name a missing file.
    """
    parts, asked = path_parts(key), f"{key!r} in {file.path}"
    for _ in range(_MOST_LINKS):
        with opened(file) as (root, view):
            node, link, parts = _walk(root, parts, file)
            if link is None:
                yield file, node, view
                return
            target = link.path
            if isinstance(link, h5py.ExternalLink):
                file = File(linked_path(file.path, link.filename, asked, "HDF5_EXT_PREFIX"))
            elif not target.startswith("/"):
                target = f"{node.name}/{target}"
            parts = path_parts(target) + parts
    raise OSError(f"the links of {asked} form a loop")


def path_parts(key: str) -> list[str]:
    return [part for part in key.split("/") if part not in ("", ".")]


def _walk(node: Any, parts: list[str], file: File) -> tuple[Any, Any, list[str]]:
    """Go down as far as the first soft or external link. Returns the node, that link, and what is left."""
    for depth, part in enumerate(parts):
        group = isinstance(node, h5py.Group)
        if not group or not node.id.links.exists(part.encode()):
            hint = suggestion(part, node) if group else ""
            raise DatasetNotFoundError(f"{file.path} has no {part!r} in {node.name!r}{hint}")
        if node.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
            return node, node.get(part, getlink=True), parts[depth + 1 :]
        try:
            node = node[part]
        except KeyError as error:
            raise unreadable(file, error, f"is damaged at {part!r}") from None
    return node, None, []


def local_member(group: Any, name: str) -> Any:
    """None if it is missing, or lies in another file."""
    parts = [name]
    for _ in range(_MOST_LINKS):
        if not parts:
            return group
        link = group.get(parts[0], getlink=True) if isinstance(group, h5py.Group) else None
        if isinstance(link, h5py.SoftLink):
            group, parts = (
                group.file if link.path.startswith("/") else group,
                path_parts(link.path) + parts[1:],
            )
        elif isinstance(link, h5py.HardLink):
            group = group.get(parts.pop(0))
        else:
            break
    return None


def linked_path(origin: str, name: str, asked: str, variable: str) -> str:
    """Find a linked file in HDF5's order: by its own path, under a prefix, or beside the linking file.

    Each kind of link has its own environment `variable` for the prefixes.
    """
    beside, prefixes = os.path.dirname(origin), os.environ.get(variable, "")
    folders = [prefix.replace("${ORIGIN}", beside) for prefix in prefixes.split(":") if prefix]
    folders += [beside, "", os.path.dirname(os.path.realpath(origin))]
    tails = [name, os.path.basename(name)] if os.path.isabs(name) else [name]
    for path in (os.path.join(folder, tail) for tail in tails for folder in folders):
        if os.path.isfile(path):
            return path
    raise FileNotFoundError(f"{asked} needs the file {name}, which is missing (looked in {beside})")


def read_attrs(node: Any, only: str | None = None) -> dict[str, Any]:
    """The attributes that mean something outside the file: no references, and no empty ones."""
    found = {}
    for name in node.attrs if only is None else filter(node.attrs.__contains__, [only]):
        with contextlib.suppress(OSError, TypeError, ValueError):  # A type that NumPy lacks.
            value = node.attrs[name]
            array = np.asarray(value)
            if not array.dtype.hasobject or all(isinstance(item, str | bytes) for item in array.flat):
                found[name] = value
    return found


def plain(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as netCDF4 gives them: text as str, and a single value without an array around it."""
    single = {
        name: x.flat[0] if isinstance(x, np.ndarray) and x.size == 1 else x for name, x in attrs.items()
    }
    return {name: as_text(value) if isinstance(value, bytes) else value for name, value in single.items()}


def plain_attrs(node: Any) -> dict[str, Any]:
    return plain(read_attrs(node))


def text_attr(node: Any, name: str) -> str:
    return as_text(node.attrs.get(name, ""))


def as_text(value: Any) -> str:
    """The value of an attribute that is meant as text."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
