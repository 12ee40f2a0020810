"""Finding a backend by its name."""

import functools
from collections.abc import Callable

from dosna_like.base.errors import suggestion
from dosna_like.storage import Store

BACKEND_GROUP = "dosna_like.backends"


@functools.cache
def store_type(backend: str) -> Callable[..., Store]:
    """A subclass of `Store`, or a function that takes the same arguments and chooses one."""
    from importlib.metadata import entry_points  # It is slow to import.

    installed = entry_points(group=BACKEND_GROUP)
    if backend not in installed.names:
        hint = suggestion(backend, sorted(installed.names))
        hint = hint or "; install dosna_like with pip to register its own"
        raise ValueError(f"there is no backend {backend!r}{hint}")
    store: Callable[..., Store] = installed[backend].load()
    return store
