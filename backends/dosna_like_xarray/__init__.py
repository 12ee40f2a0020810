"""xarray's entry point for dosna_like's arrays.

xarray loads it in any program that has chunked arrays. Importing dosna_like guards the end of an MPI job,
which such a program has not asked for, so that waits until the chunk manager is used.
"""

import importlib
from typing import Any

from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint


class ChunkManager:
    available = True

    def is_chunked_array(self, data: object) -> bool:
        return type(data).__module__.startswith("dosna_like.")

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("dosna_like._dataset.chunk_manager").ChunkManager(), name)


ChunkManagerEntrypoint.register(ChunkManager)
