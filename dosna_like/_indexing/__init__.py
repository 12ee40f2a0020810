"""NumPy's indexing, on top of reads and writes by region."""

from dosna_like._indexing.read import outer_regions, read, read_outer, read_region
from dosna_like._indexing.rows import take_rows
from dosna_like._indexing.selection import select, simple_box
from dosna_like._indexing.write import arranged, write

__all__ = [
    "arranged",
    "outer_regions",
    "read",
    "read_outer",
    "read_region",
    "select",
    "simple_box",
    "take_rows",
    "write",
]
