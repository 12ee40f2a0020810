"""Finding a backend by its name."""

import functools

from dosna_like._errors import suggestion
from dosna_like.storage import Store

BACKEND_GROUP = "dosna_like.backends"


@functools.cache
def store_type(backend: str) -> type[Store]:
    from importlib.metadata import entry_points  # It is slow to import.

    installed = entry_points(group=BACKEND_GROUP)
    if backend not in installed.names:
        hint = (
            suggestion(backend, sorted(installed.names))
            or "; install dosna_like with pip to register its own"
        )
        raise ValueError(f"there is no backend {backend!r}{hint}")
    store: type[Store] = installed[backend].load()
    return store
