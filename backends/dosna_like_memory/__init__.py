"""The `memory` backend: datasets in the memory of the ranks, until their cluster closes."""

from dosna_like_memory._store import MemoryStore

__all__ = ["MemoryStore"]
