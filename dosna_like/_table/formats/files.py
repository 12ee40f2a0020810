"""Opening and writing tables, in the format that each file has."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dosna_like._dataset import arguments
from dosna_like._table.contents import Attrs, Contents
from dosna_like._table.formats import hdf5, lh5_writer, parquet, parquet_writer
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.ragged import offsets_of
from dosna_like._table.stacking import Stacked
from dosna_like.base.errors import DatasetNotFoundError, listing, warn
from dosna_like.base.grid import Array
from dosna_like.formats import paths
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.hierarchy import Hierarchy
from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.storage import Ranks


def open_files(given: paths.Paths, group: str) -> tuple[Stacked, list[str], Array]:
    """The rows of all files, their paths, and where each file's rows start, followed by their number."""
    if not isinstance(group, str):
        raise TypeError(f"group must be text, not {type(group).__name__}")
    named = paths.expand(given)
    is_one_file = paths.is_single(given) and not os.path.isdir(named[0])
    named = named if is_one_file else [path for path in named if not parquet.is_marker(path)] or named
    found = [own for path in named for own in (parquet.files_under(path) if os.path.isdir(path) else [path])]
    opener, by_file, constants = None, list[list[Contents]](), list[dict[str, object]]()
    for number, file in enumerate(map(File, found)):
        if parquet.is_parquet(file):
            _check_no_group(file.path, group)
            constants = constants or ([{}] if is_one_file else parquet.folder_columns(found))
            by_file.append([parquet.ParquetPart(file, constants[number])])
            continue
        with metadata.kept_open(file):
            hierarchy = Hierarchy(file)
            opener = opener or hdf5.Opener(hdf5.is_pattern(hierarchy, group))
            groups = hdf5.matching_groups(hierarchy, group) if opener.named else [group]
            by_file.append([opener.open(hierarchy, each) for each in groups])
    parts = [part for own in by_file for part in own]
    if empty := [path for path, own in zip(found, by_file, strict=True) if not own]:
        message = f"no group matches {group!r} in {listing(empty, 3)}"
        if not parts:
            raise DatasetNotFoundError(message)
        warn(message)
    if constants:
        parquet.unify([part for part in parts if isinstance(part, parquet.ParquetPart)])
    filled = [part for part in parts if part.length] or parts
    names = list(dict.fromkeys(name for part in filled for name in part.names))
    lengths = np.array([sum(part.length for part in own) for own in by_file], np.int64)
    return Stacked(parts, names), found, offsets_of(lengths)


def is_parquet_name(path: str) -> bool:
    return path.lower().endswith(parquet.ENDINGS)


def file_writer(
    path: str, group: str, compression: str | None
) -> Callable[[Scan, str, Mapping[str, Attrs]], None]:
    """A collective function of the rows, the path of a draft, and what `Contents.described` gives."""
    arguments.compression_level(compression, None)
    if re.search(r"\.[ct]sv(\.\w+)?$", path.lower()):
        raise ValueError(
            f"a table cannot be exported as text, which would lose its types and ragged columns; name the "
            f"file .lh5 or .parquet instead of {path}, or use table.to_pandas().to_csv(...)"
        )
    if is_parquet_name(path):
        _check_no_group(path, group)

    def write(scan: Scan, draft: str, described: Mapping[str, Attrs]) -> None:
        ranks = scan.job.group
        ranks.first(lambda: Descriptor(draft, os.O_WRONLY | os.O_CREAT).close())
        coherence.renew_names(os.path.dirname(draft))
        with contextlib.closing(_Output(draft, path, ranks)) as file:
            if is_parquet_name(path):
                parquet_writer.write(scan, file, described, compression)
            else:
                lh5_writer.write(scan, file, described, compression, group)
            file.settle()

    return write


class _Output(coherence.JointFile):
    """Its errors name the file that the user asked for."""

    def __init__(self, draft: str, path: str, ranks: Ranks) -> None:
        super().__init__(draft, ranks, sync=True)
        self._path = path

    def write(self, offset: int, *buffers: Any) -> None:
        try:
            super().write(offset, *buffers)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None


def _check_no_group(path: str, group: str) -> None:
    if group.strip("/") not in ("", "table"):
        raise ValueError(f"{path} is a Parquet file, which has no groups; leave out {group!r}")
