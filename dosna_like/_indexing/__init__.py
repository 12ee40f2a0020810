"""NumPy's indexing, on top of reads and writes by region."""

from dosna_like._indexing.read import read
from dosna_like._indexing.selection import simple_box
from dosna_like._indexing.write import write

__all__ = ["read", "simple_box", "write"]
