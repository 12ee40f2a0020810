"""The only part of the core that talks to other ranks, through MPI or torch.distributed."""

from dosna_like._comm.choice import group_of
from dosna_like._comm.group import Group
from dosna_like._comm.guard import ALONE

__all__ = ["ALONE", "Group", "group_of"]
