"""Columns of one length, selected by rows."""

from dosna_like._table.ragged import Ragged
from dosna_like._table.table import Table, patches

__all__ = ["Ragged", "Table", "patches"]
