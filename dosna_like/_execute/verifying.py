"""Reading every chunk of a dataset, to find those that cannot be read."""

import dataclasses
import operator
from typing import NamedTuple

from dosna_like._execute.job import Job
from dosna_like._graph.chunked import ChunkCache, through
from dosna_like._graph.halo import read_block
from dosna_like._plan.blocks import multiple_of
from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError
from dosna_like.base.grid import Region, Shape, Tiling
from dosna_like.storage import Source, Store, Volume


class Damage(NamedTuple):
    dataset: str
    chunk: Shape | None
    message: str


class Verdict(NamedTuple):
    damage: list[Damage]
    unchecked: int = 0
    """The number of chunks that were read, but have no checksum."""


def verify(job: Job, name: str, store: Store, pool: str) -> Verdict:
    """Collective."""
    source, failure = None, None
    try:
        source = store.open(pool, name)
    except DatasetNotFoundError:  # Another job has deleted it since it was listed.
        failure = ""
    except OSError as error:
        failure = str(error)
    if failures := [text for text in job.group.share(failure) if text is not None]:
        return Verdict([Damage(name, None, text) for text in failures if text][:1])
    assert source
    return damaged_chunks(dataclasses.replace(job, call=f"verify({name!r})"), name, source)


def damaged_chunks(job: Job, name: str, source: Source) -> Verdict:
    """Collective."""
    layout = source.layout
    chunks = Tiling(layout.shape, layout.chunks)
    blocks = Tiling(layout.shape, multiple_of(layout.chunks, layout))
    nothing_kept = ChunkCache(0)  # A chunk that was good when it was cached proves nothing.
    unchecked: list[int] = []
    found: list[Damage] = []

    def failure(region: Region) -> str | None:
        try:
            read_block(through(source, nothing_kept), region)
            count = source.check_stored(region) if isinstance(source, Volume) else None
            unchecked.append(len(chunks.numbers(region)) * (not source.decodes) if count is None else count)
        except CorruptDataError as error:
            return str(error)
        return None

    def check(block: int) -> None:
        for number in chunks.numbers(blocks[block]).tolist() if failure(blocks[block]) else ():
            if text := failure(chunks[number]):
                found.append(Damage(name, chunks.position(number), text))

    job.deal(check, range(len(blocks)), job.threads)
    count = job.group.later(sum(unchecked), operator.add)
    return Verdict(job.group.fold(found, operator.add, sorted), count())
