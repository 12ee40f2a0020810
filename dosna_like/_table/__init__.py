"""Columns of one length, selected by rows."""

from dosna_like._table.patching import patches
from dosna_like._table.ragged import Ragged
from dosna_like._table.table import Table
from dosna_like._table.writer import TableWriter

__all__ = ["Ragged", "Table", "TableWriter", "patches"]
