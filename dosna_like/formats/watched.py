"""A source over a file that other programs may change while it is open."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

from dosna_like._graph.arrays import check_only_grown
from dosna_like._graph.chunked import Cached, ChunkCache
from dosna_like._graph.locating import Located, unchecked_geometry
from dosna_like._indexing.read import Gathering, read_cell
from dosna_like.base.geometry import Geometry
from dosna_like.base.grid import Array, Region, Shape
from dosna_like.io.files import File
from dosna_like.storage import Source, altered


class FileSource(Source, Cached, Gathering, Located):
    """Parses the file again when it has changed, so that stale addresses are never followed."""

    def __init__(self, file: File, first: Source | None = None) -> None:
        """`first` is the result of `parse`, if the caller has it already."""
        self.file = file
        self._state: object = self.observe()
        self._reader = first or self.parse()
        self.layout, self.decodes = self._reader.layout, self._reader.decodes
        self.fetches = file.remote and not self.decodes

    @abstractmethod
    def parse(self) -> Source:
        """A reader of the file as it is now."""

    def observe(self) -> object:
        """A value that differs whenever the file must be parsed again."""
        return self.file.signature()

    def reader(self) -> Source:
        state = self.observe()
        if state != self._state:
            reader = self.parse()
            check_only_grown(self.file.path, self.layout, reader.layout.shape, reader.layout.dtype)
            self._reader, self._state = reader, state
        return self._reader

    def current_length(self) -> int:
        return self.reader().layout.shape[0]

    def at_length(self, length: int) -> Self:
        reader = self.reader()
        layout = dataclasses.replace(reader.layout, shape=(length, *reader.layout.shape[1:]))
        return altered(self, layout=layout, decodes=reader.decodes)

    def read_into(self, region: Region, out: Array) -> None:
        self.reader().read_into(region, out)

    def read_ahead(self, region: Region) -> None:
        self.reader().read_ahead(region)

    def as_array(self) -> Array | None:
        array = self.reader().as_array()
        return array if array is None or array.shape == self.layout.shape else array[: self.layout.shape[0]]

    def peek(self, region: Region) -> Array:
        return self.reader().peek(region)

    def take_cell(self, index: Shape) -> Any:
        return read_cell(self.reader(), index)

    def pinned(self) -> Source:
        return self.reader().pinned()

    def through(self, cache: ChunkCache) -> Source:
        reader = self.reader()
        if not isinstance(reader, Cached):
            return self
        other = reader.through(cache)
        other.fetches = self.fetches
        return other

    def attrs(self) -> dict[str, Any]:
        return self.reader().attrs()

    def geometry(self) -> Geometry | None:
        return unchecked_geometry(self.reader())

    def origin(self) -> str:
        return self.file.origin

    def stamp(self) -> str:
        return f"{self.file.path}:{self.file.signature()}:{self.reader().stamp()}"


class ParsedFile(FileSource):
    """A file that one function parses."""

    def __init__(self, file: File, parser: Callable[[File], Source]) -> None:
        self._parser = parser
        super().__init__(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParsedFile, (self.file, self._parser)

    def parse(self) -> Source:
        return self._parser(self.file)
