import pytest

import dosna_like as dn
from dosna_like._execute.job import Job
from dosna_like._graph import blocks
from dosna_like._graph.chunked import shared_cache
from dosna_like._plan import resources, stages
from dosna_like._plan.resources import Resources
from dosna_like.ndimage._separable import Separable


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "SMALLEST", 1)
    monkeypatch.setattr(blocks, "LARGEST", 2000)
    monkeypatch.setattr(Separable, "smallest_block", 1)


@pytest.fixture
def scaled_down(monkeypatch, small_blocks):
    """Gives a function that sets the resources. A small array then stands for one far beyond memory."""
    monkeypatch.setattr(resources, "SMALL", 0)
    monkeypatch.setattr(stages, "_SHORTEST_RUN", 64)
    monkeypatch.setattr(shared_cache, "capacity", 0)

    def allow(memory, pooled=0, threads=1):
        found = Resources(dn.mpi_size(), threads, memory, pooled)
        monkeypatch.setattr(Job, "resources", lambda job, sources=None: found)
        return found

    return allow
