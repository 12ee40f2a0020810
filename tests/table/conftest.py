import pytest

from dosna_like._table import contents
from dosna_like.base import host


@pytest.fixture
def memory(monkeypatch):
    """Sets a rank's memory to far less than users can, so that small tables take many blocks and rounds."""

    def limit(nbytes, block=400):
        monkeypatch.setattr(contents, "BLOCK_BYTES", block)
        monkeypatch.setattr(host, "planning_memory", lambda setting=None: nbytes)

    return limit
