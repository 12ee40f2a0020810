"""Batches for training, sharded over ranks."""

from dosna_like._loader.batch import Batch
from dosna_like._loader.loader import Loader

__all__ = ["Batch", "Loader"]
