"""Classic netCDF, also with 64-bit offsets or data. SciPy's reader lacks the last, and maps the file."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dosna_like._graph.arrays import check_stored, found_layout
from dosna_like._graph.locating import Located
from dosna_like._graph.shaping import read_converted
from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, listing, suggestion
from dosna_like.base.geometry import Dimension, Geometry, from_dimensions
from dosna_like.base.grid import KIB, MIB, Array, Region, Shape, extent, whole
from dosna_like.base.spans import CHEAP_GAP, c_strides, corner_offset
from dosna_like.formats import cf
from dosna_like.formats.paths import Candidate
from dosna_like.formats.raw import RawSource
from dosna_like.formats.watched import FileSource
from dosna_like.io.files import File
from dosna_like.storage import Source

_T = TypeVar("_T")
_TYPES = dict(enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], 1))
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12  # The tags of the header's lists.


def is_classic(found: Candidate) -> bool:
    return found.head.startswith((b"CDF\1", b"CDF\2", b"CDF\5"))


class _Variable(NamedTuple):
    dimensions: list[str]
    shape: Shape
    """It starts with 0 if the variable has records."""
    attrs: dict[str, Any]
    dtype: np.dtype[Any]
    start: int

    @property
    def has_records(self) -> bool:
        return self.shape[:1] == (0,)

    @property
    def nbytes(self) -> int:
        """Of a record, if it has those."""
        return math.prod(self.shape[self.has_records :]) * self.dtype.itemsize


class _Header:
    """The file's variables. One record of each that has records follows the other, padded to four bytes."""

    def __init__(self, file: File) -> None:
        self.file, self._size, self._held, self._position = file, file.open().size(), b"", 0
        version = self._take(4)[3]
        self._width, self._offset_width = 8 if version == 5 else 4, 4 if version == 1 else 8
        try:
            self.records = self._number()
            self._lengths = list(self._list(_DIMENSIONS, self._number).items())
            self._list(_ATTRIBUTES, self._attribute)
            self.variables = self._list(_VARIABLES, self._variable)
        except (ValueError, LookupError) as error:
            raise CorruptDataError(f"{file.path} has a damaged netCDF header: {error!r}") from None
        repeated = [each for each in self.variables.values() if each.has_records]
        self.record_size = sum(each.nbytes + -each.nbytes % 4 * (len(repeated) > 1) for each in repeated)
        if self.records == 256**self._width - 1 and repeated:  # A stream's writer leaves them uncounted.
            self.records = max(0, self._size - repeated[0].start) // self.record_size
        self._check_places(repeated)

    def _check_places(self, repeated: list[_Variable]) -> None:
        """No checksum guards the header, but damage to it mostly makes values overlap."""
        spans = [(x.start, x.nbytes) for x in self.variables.values() if self.records or not x.has_records]
        if self.records and repeated:  # The other records follow the first.
            spans.append(
                (min(x.start for x in repeated) + self.record_size, (self.records - 1) * self.record_size)
            )
        for (start, size), (following, _) in itertools.pairwise(sorted([(0, self._position), *spans])):
            if start + size > following:
                raise CorruptDataError(
                    f"{self.file.path} has a damaged netCDF header: its parts overlap at byte {following}"
                )

    def _take(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count + -count % 4
        check_stored(self.file.path, self._position, self._size)
        if self._position > len(self._held):
            self._held = self.file.open().read(0, 2 * self._position + 8 * KIB)
        return self._held[start : start + count]

    def _number(self, width: int = 0) -> int:
        return int.from_bytes(self._take(width or self._width))

    def _list(self, tag: int, entry: Callable[[], _T]) -> dict[str, _T]:
        found, count = self._number(4), self._number()
        if found != tag and (found or count):
            raise ValueError(f"the tag {found} stands in place of {tag}")
        return {self._name(): entry() for _ in range(count)}

    def _name(self) -> str:
        if not (name := self._take(self._number()).decode(errors="replace")):
            raise ValueError("a name is empty")
        return name

    def _attribute(self) -> Any:
        dtype = np.dtype(_TYPES[self._number(4)])
        data = self._take(self._number() * dtype.itemsize)
        if dtype.kind == "S":
            return data.decode(errors="replace").replace("\0", "")
        values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return values[0] if len(values) == 1 else values

    def _variable(self) -> _Variable:
        axes = [self._lengths[self._number()] for _ in range(self._number())]
        attrs, dtype = self._list(_ATTRIBUTES, self._attribute), np.dtype(_TYPES[self._number(4)])
        self._number()  # The size, for which 32 bits may be too few.
        if not all(length for _, length in axes[1:]):
            raise ValueError("a variable's records are not its first axis")
        shape, start = tuple(length for _, length in axes), self._number(self._offset_width)
        return _Variable([name for name, _ in axes], shape, attrs, dtype, start)

    def chosen(self, key: str | None) -> str:
        """Without a key, the only variable that does not just describe others."""
        path, names = self.file.path, list(self.variables)
        if key is None:
            lesser = cf.auxiliaries(each.attrs for each in self.variables.values())
            main = [x for x in names if x not in lesser and self.variables[x].dimensions != [x]] or names
            if len(main) > 1:
                raise ValueError(
                    f"{path} has {len(main)} variables; give one as the key: {listing(main, 20)}"
                )
            key = next(iter(main), "/")
        if key.strip("/") not in names:
            raise DatasetNotFoundError(f"{path} has no variable {key!r}{suggestion(key, names)}")
        return key.strip("/")


class _Values(Source, Located):
    """One variable, in native byte order."""

    fetches = True

    def __init__(self, header: _Header, name: str, decode: bool = False) -> None:
        self._header, self._own, file = header, (own := header.variables[name]), header.file
        shape = (header.records, *own.shape[1:]) if own.has_records else own.shape
        self.layout = found_layout(file.path, shape, own.dtype.newbyteorder("="))
        self._row = found_layout(file.path, shape[own.has_records :], own.dtype)
        if self.layout.nbytes:
            last = own.start + own.has_records * (header.records - 1) * header.record_size
            check_stored(file.path, last + own.nbytes, file.open().size())
        self.packing = cf.Packing(self.layout.dtype, own.attrs) if decode else None

    def read_into(self, region: Region, out: Array) -> None:
        own, file, step = self._own, self._header.file, self._header.record_size
        if not own.has_records:
            return read_converted(RawSource(file, own.start, self._row), region, out)
        records, inner, strides = region[0], region[1:], c_strides(self._row.shape, own.dtype.itemsize)
        first = corner_offset(inner, strides)
        span = sum((n - 1) * stride for n, stride in zip(extent(inner), strides, strict=True)) + out.itemsize
        if span > CHEAP_GAP:
            for number, row in enumerate(out, records.start):
                read_converted(RawSource(file, own.start + number * step, self._row), inner, row)
            return
        table = RawSource(file, own.start, found_layout(file.path, (records.stop, step), np.uint8))
        for start in range(
            records.start, records.stop, count := MIB // span
        ):  # Short runs share their calls.
            part = out[start - records.start :][:count]
            held = table.peek((slice(start, start + len(part)), slice(first, first + span)))
            part[...] = np.ndarray(part.shape, own.dtype, held.data, strides=(span, *strides))

    def attrs(self) -> dict[str, Any]:
        return self.packing.attrs(self._own.attrs) if self.packing else dict(self._own.attrs)

    def geometry(self) -> Geometry | None:
        return from_dimensions([self._axis(place, name) for place, name in enumerate(self._own.dimensions)])

    def _axis(self, place: int, name: str) -> Dimension:
        axis, variable = cf.named_axis(name, place), self._header.variables.get(name)
        if variable is None or variable.dimensions[:1] != [name]:
            return axis
        source, values = _Values(self._header, name), None
        is_text = variable.dtype.kind == "S" and len(variable.shape) == 2  # Its last axis has the characters.
        if (is_text or len(variable.shape) == 1) and 0 < math.prod(source.layout.shape) <= cf.LONGEST_AXIS:
            values = source.peek(whole(source.layout.shape))
            values = values.view(f"S{values.shape[1]}")[:, 0] if is_text else values
        return cf.described(axis, values, variable.attrs)


class ClassicSource(FileSource):
    """The variable `key`, or else the only one."""

    def __init__(self, file: File, key: str | None, decode: bool) -> None:
        self._key, self._decode = key, decode
        super().__init__(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassicSource, (self.file, self._key, self._decode)

    def parse(self) -> Source:
        header = _Header(self.file)
        self._key = header.chosen(self._key)
        values = _Values(header, self._key, self._decode)
        return cf.decoded(values, values.packing)

    def origin(self) -> str:
        return f"{super().origin()}::{self._key} {self._decode}"

    def stamp(self) -> str:
        return f"{super().stamp()}:{self._key}"
