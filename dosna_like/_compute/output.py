"""What a collective write is to produce, and how results are brought to its type."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dosna_like._compute.losses import Losses
from dosna_like._formats.layouts import LARGEST_CHUNK
from dosna_like._grid import Array, Region, Shape, grid_shape, region_text, size_text
from dosna_like.storage import Layout

_LARGEST_DATASET = 1 << 59  # Bytes.
_MOST_CHUNKS = 1 << 31
_MOST_COMPRESSED_CHUNKS = 1 << 28  # Building their index takes about 60 bytes of memory for each.


@dataclass(frozen=True, eq=False)
class Output:
    """A layout whose type may still be open."""

    shape: Shape
    dtype: np.dtype[Any] | None
    """None leaves it to the results."""
    chunks: Shape
    fillvalue: Any = None
    compression: str | None = None
    compression_opts: int | None = None
    default_dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009 (immutable)
    """The type if there are no results."""
    default_fill: Any = None
    """Used without `fillvalue` if the type can hold it. The last resort is zero."""
    casting: Literal["any", "fitting", "same_kind"] = "any"
    """With "fitting", integer results must fit. "same_kind" also refuses floats for integers, and so on."""
    losses: Losses = dataclasses.field(default_factory=Losses)
    """What `convert` has lost so far. The outputs that are derived from this one share it."""

    def layout(self, dtype: np.dtype[Any]) -> Layout:
        check_dtype(dtype)
        nbytes = math.prod(self.chunks) * dtype.itemsize
        if nbytes > LARGEST_CHUNK // (2 if self.compression else 1):
            raise ValueError(f"chunks of {self.chunks} take {size_text(nbytes)}; choose ones under 2 GiB")
        fill = np.zeros((), dtype)[()]
        if self.fillvalue is not None:
            fill = exact_scalar(self.fillvalue, dtype, "fillvalue")
        elif self.default_fill is not None:
            try:
                fill = exact_scalar(self.default_fill, dtype, "fillvalue")
            except ValueError:
                fill = np.zeros((), dtype)[()]
        return check_size(
            Layout(self.shape, dtype, self.chunks, fill, self.compression, self.compression_opts)
        )

    def scratch(self, chunks: Shape) -> "Output":
        return dataclasses.replace(self, chunks=chunks, compression=None, compression_opts=None)

    def convert(self, block: Array, dtype: np.dtype[Any], region: Region, call: str) -> Array:
        if block.dtype == dtype:
            return block
        found = f"{call} gave {block.dtype} for block {region_text(region)}"
        if self.dtype is None and block.dtype.newbyteorder("=") != dtype.newbyteorder("="):
            raise TypeError(f"{found}, but {dtype} for another; return one type, or pass dtype=")
        integers = block.dtype.kind in "iu" and dtype.kind in "iub"
        if self.casting != "any" and integers and block.size:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if int(block.min()) < low or int(block.max()) > high:
                raise ValueError(
                    f"{found} with values from {block.min()} to {block.max()}, which do not fit {dtype}; "
                    "clip them, or pass a wider dtype="
                )
        elif self.casting == "same_kind" and not np.can_cast(block.dtype, dtype, _rule(dtype)):
            raise TypeError(f"{found}, which {dtype} cannot hold; convert the result, or pass dtype=")
        return self.losses.converted(block, dtype)


def _rule(dtype: np.dtype[Any]) -> Literal["safe", "same_kind"]:
    return "safe" if dtype.kind == "S" else "same_kind"  # NumPy counts cutting text short as the same kind.


def check_size(layout: Layout) -> Layout:
    """Refuse at once a dataset whose mere creation would take hours, or all the memory."""
    found = f"a dataset of shape {layout.shape} and type {layout.dtype}"
    if layout.nbytes > _LARGEST_DATASET:
        raise ValueError(
            f"{found} is too large to address: it takes {size_text(layout.nbytes)}, and the limit is "
            f"{size_text(_LARGEST_DATASET)}; check the shape"
        )
    count = math.prod(grid_shape(layout.shape, layout.chunks))
    limit, kind = (
        (_MOST_COMPRESSED_CHUNKS, "compressed chunks") if layout.compression else (_MOST_CHUNKS, "chunks")
    )
    if count > limit:
        raise ValueError(
            f"{found} would have {count:,} {kind} of {layout.chunks}, but the limit is {limit:,}; "
            "pass larger chunks="
        )
    return layout


def check_dtype(dtype: np.dtype[Any], field: bool = False) -> np.dtype[Any]:
    if dtype.names:
        for name in dtype.names:
            check_dtype(dtype[name].base, field=True)
    elif dtype.kind not in "biufcSV" or not dtype.itemsize or dtype.shape:
        hint = "; encode text as bytes, such as 'S16'" if dtype.kind in "UOT" else ""
        raise TypeError(
            f"cannot store {'a field of' if field else 'the'} type {dtype}: a dataset holds bool, integers, "
            f"floats, complex, fixed-size bytes, or structures of these{hint}"
        )
    return dtype


def exact_scalar(value: Any, dtype: np.dtype[Any], what: str) -> Any:
    """`value` as a scalar of `dtype`. Floats may be rounded; any other change raises ValueError."""
    cell = np.zeros(1, dtype)
    if type(value) is int and value == 0:  # Zero is the zero of every type, not the text "0".
        return cell[0]
    try:
        with warnings.catch_warnings(action="error"):
            cell[0] = value
            if dtype.kind in "fc":
                exact = not isinstance(value, str | bytes) and np.ndim(value) == 0
            elif dtype.kind == "S":
                exact = cell[0] == (value.encode() if isinstance(value, str) else value.rstrip(b"\0"))
            else:
                exact = dtype.kind == "V" or (
                    np.ndim(value) == 0 and cell[0].item() == np.asarray(value).item()
                )
    except (ValueError, TypeError, OverflowError, AttributeError, Warning):
        exact = False
    if not exact:
        raise ValueError(f"{what}={value!r} is not a value of type {dtype}")
    return cell[0]
