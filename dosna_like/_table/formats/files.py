"""Opening and writing tables, in the format that each file has."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from dosna_like._dataset import arguments
from dosna_like._table.contents import Contents
from dosna_like._table.formats import hdf5, lh5, parquet
from dosna_like._table.ragged import Columns, offsets_of
from dosna_like._table.stacking import Stacked
from dosna_like.base.errors import DatasetNotFoundError, listing, warn
from dosna_like.base.grid import Array
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.hierarchy import Hierarchy
from dosna_like.io.files import File


def open_files(paths: Sequence[str], group: str) -> tuple[Stacked, Array]:
    """The rows of all files, and where each file's start, followed by their number."""
    if not isinstance(group, str):
        raise TypeError(f"group must be text, not {type(group).__name__}")
    opener, by_file = None, list[list[Contents]]()
    for file in map(File, paths):
        if parquet.is_parquet(file):
            _check_no_group(file.path, group)
            by_file.append([parquet.ParquetPart(file)])
            continue
        with metadata.kept_open(file):
            hierarchy = Hierarchy(file)
            opener = opener or hdf5.Opener(hdf5.is_pattern(hierarchy, group))
            groups = hdf5.matching_groups(hierarchy, group) if opener.named else [group]
            by_file.append([opener.open(hierarchy, each) for each in groups])
    parts = [part for own in by_file for part in own]
    if empty := [path for path, own in zip(paths, by_file, strict=True) if not own]:
        message = f"no group matches {group!r} in {listing(empty, 3)}"
        if not parts:
            raise DatasetNotFoundError(message)
        warn(message)
    filled = [part for part in parts if part.length] or parts
    names = list(dict.fromkeys(name for part in filled for name in part.names))
    lengths = np.array([sum(part.length for part in own) for own in by_file], np.int64)
    return Stacked(parts, names), offsets_of(lengths)


def file_writer(
    path: str, group: str, compression: str | None
) -> Callable[[str, Iterable[Columns], Mapping[str, str]], None]:
    """A function that takes a draft's path, the blocks, and the units of every column."""
    arguments.compression_level(compression, None)
    if re.search(r"\.[ct]sv(\.\w+)?$", path.lower()):
        raise ValueError(
            f"a table cannot be exported as text, which would lose its types and ragged columns; name the "
            f"file .lh5 or .parquet instead of {path}, or use table.to_pandas().to_csv(...)"
        )
    if not path.lower().endswith(parquet.ENDINGS):
        return lambda draft, blocks, units: lh5.write(draft, group, blocks, units, compression)
    _check_no_group(path, group)
    return lambda draft, blocks, units: parquet.write(draft, blocks, units, compression)


def _check_no_group(path: str, group: str) -> None:
    if group.strip("/") not in ("", "table"):
        raise ValueError(f"{path} is a Parquet file, which has no groups; leave out {group!r}")
