"""Exact percentiles without sorting: each pass fixes some more leading bits of the wanted values."""

from typing import Any

import numpy as np

from dosna_like._compute.job import Job
from dosna_like._compute.reductions import check_numeric, scan
from dosna_like._grid import Array, Region
from dosna_like.storage import Source

_BINS = 1 << 18  # Per pass, over all wanted values.
_FEW = 1 << 18  # So many candidates are simply collected and sorted.


def percentile(job: Job, source: Source, q: Any, skipna: bool) -> Any:
    """Collective. NumPy's default, linear method."""
    dtype = check_numeric(source, job.call, "iuf")
    if dtype.itemsize > 8:
        raise TypeError(f"{job.call} is not defined for the type {dtype}")
    fractions = np.true_divide(q, 100, dtype=np.float64)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"percentiles must lie between 0 and 100, not {q}")
    # NumPy keeps a float type for a plain number, and gives float64 otherwise.
    result_type = dtype if dtype.kind == "f" and type(q) in (int, float) else np.dtype(np.float64)

    search = _Search(job, source, dtype)
    count = search.begin()
    if count == 0 or (search.has_nan and not skipna) or not fractions.size:
        return np.full(fractions.shape, np.nan, result_type)[()]
    places = (count - 1) * fractions.ravel()
    below = np.minimum(np.floor(places).astype(np.int64), count - 1)
    low, high = search.find(np.concatenate([below, np.minimum(below + 1, count - 1)])).reshape(2, -1)
    with np.errstate(all="ignore"):
        weight, step = places - below, high.astype(np.float64) - low
        values = np.where(weight < 0.5, low + step * weight, high - step * (1 - weight))
    return values.astype(result_type).reshape(fractions.shape)[()]


class _Search:
    """Works on keys: unsigned integers that sort as the values do."""

    def __init__(self, job: Job, source: Source, dtype: np.dtype[Any]) -> None:
        self._job, self._source, self._dtype = job, source, dtype
        self._key = np.dtype(f"u{dtype.itemsize}")
        self._sign = self._key.type(1 << 8 * dtype.itemsize - 1)
        self._open = 8 * dtype.itemsize  # Trailing bits that are not fixed yet.
        self.has_nan = False

    def _keys(self, block: Array) -> Array:
        values = block.astype(self._dtype, copy=False).ravel()
        if self._dtype.kind == "f":
            missing = np.isnan(values)
            bits = (values[~missing] if missing.any() else values).view(self._key)
            flip = (bits.view(f"i{bits.itemsize}") >> 8 * bits.itemsize - 1).view(self._key) | self._sign
            return np.asarray(bits ^ flip)
        return values.view(self._key) ^ self._sign if self._dtype.kind == "i" else values

    def _values(self, keys: Array) -> Array:
        if self._dtype.kind == "f":
            keys = np.where(keys & self._sign, keys ^ self._sign, ~keys)
        return (keys ^ self._sign if self._dtype.kind == "i" else keys).view(self._dtype)

    def _candidates(self, block: Array, prefixes: Array) -> tuple[Array, Array]:
        """The keys that start with one of the prefixes, and which."""
        keys = self._keys(block)
        leads = keys >> self._open
        wanted = np.isin(leads, prefixes)
        return keys[wanted], prefixes.searchsorted(leads[wanted])

    def _count(self, prefixes: Array | None, bits: int) -> Array:
        """For each prefix, how many keys continue with each pattern of so many bits."""
        counts = np.zeros((1 if prefixes is None else len(prefixes)) << bits, np.int64)

        def count(block: Array) -> Array:
            keys, rows = (self._keys(block), 0) if prefixes is None else self._candidates(block, prefixes)
            digits = (keys >> self._open - bits).astype(np.intp) & (1 << bits) - 1
            return np.bincount(digits + (rows << bits), minlength=len(counts))

        def absorb(region: Region, found: Array) -> None:
            counts[...] += found

        scan(self._job, self._source, count, absorb)
        self._open -= bits
        return self._job.group.fold(counts, np.add).reshape(-1, 1 << bits)

    def begin(self) -> int:
        """The first pass. Returns the number of values that are not NaN."""
        self._counts = self._count(None, min(16, self._open))
        layout = self._source.layout
        total = int(self._counts.sum())
        self.has_nan = total < layout.nbytes // layout.dtype.itemsize
        return total

    def find(self, places: Array) -> Array:
        """The values at these places of the sorted data."""
        counts, prefixes = self._counts, np.zeros(1, self._key)
        while True:
            # `places` count within the candidates, which are the keys that start with one of `prefixes`.
            ends, bits = counts.cumsum(), counts.shape[1].bit_length() - 1
            bins, which = np.unique(ends.searchsorted(places, "right"), return_inverse=True)
            sizes = counts.ravel()[bins]
            places = places - (ends[bins] - sizes)[which] + (sizes.cumsum() - sizes)[which]
            prefixes = prefixes[bins >> bits] << bits | (bins & (1 << bits) - 1).astype(self._key)
            if not self._open:
                return self._values(prefixes[which])
            if sizes.sum() <= _FEW:
                return self._values(self._collect(prefixes)[places])
            counts = self._count(
                prefixes, min(self._open, 16, max(4, (_BINS // len(prefixes)).bit_length() - 1))
            )

    def _collect(self, prefixes: Array) -> Array:
        found = [np.empty(0, self._key)]
        scan(
            self._job,
            self._source,
            lambda b: self._candidates(b, prefixes)[0],
            lambda _, keys: found.append(keys),
        )
        return np.sort(np.concatenate(self._job.group.share(np.concatenate(found))))
