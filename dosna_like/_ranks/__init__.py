"""The only part of the core that talks to MPI."""

from dosna_like._ranks.group import Group
from dosna_like._ranks.job import ALONE, group_of

__all__ = ["ALONE", "Group", "group_of"]
