"""The only part of the core that talks to other ranks, through MPI or torch.distributed."""

from dosna_like._ranks.choice import group_of
from dosna_like._ranks.group import Group
from dosna_like._ranks.guard import ALONE

__all__ = ["ALONE", "Group", "group_of"]
