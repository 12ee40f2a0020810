"""Exact percentiles. Of more values than can be sorted, each pass fixes some more of their leading bits."""

import math

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.reductions import fold
from dosna_like._execute.runner import gathered
from dosna_like._graph.reduced import Percentiles
from dosna_like._graph.statistics import Quantiles
from dosna_like._graph.views import indexed
from dosna_like.base.grid import Array, collapsed
from dosna_like.storage import Source

_BINS = 1 << 18  # Per pass, over all wanted values.
_FEW = 1 << 18  # So many candidates are simply collected and sorted.


def percentiles(job: Job, node: Percentiles) -> Array:
    """Collective."""
    if node.sorts:
        return gathered(job, [node])[0]
    (source,), axes, wanted = node.inputs, node.axes, node.wanted
    values, ndim = np.empty(node.layout.shape, wanted.dtype), len(source.layout.shape)
    for cell in np.ndindex(collapsed(source.layout.shape, axes)):
        index = tuple(slice(None) if axis in axes else place for axis, place in enumerate(cell))
        part = source if len(axes) == ndim else indexed(source, index)
        values[(..., *cell)] = _searched(job, part, wanted, node.skipna).reshape(wanted.fractions.shape)
    return values


def _searched(job: Job, source: Source, wanted: Quantiles, skipna: bool) -> Array:
    search = _Search(job, source)
    counts = search.count(None, 16)
    count = int(counts.sum())  # Of the values that are not NaN.
    if count == 0 or (count < math.prod(source.layout.shape) and not skipna) or not wanted.fractions.size:
        return np.full(wanted.fractions.size, np.nan, wanted.dtype)
    low, high = search.find(counts, np.concatenate(wanted.places(count))).reshape(2, -1)
    return wanted.between(low, high, count)


class _Search:
    """Works on keys: unsigned integers that sort as the values do."""

    def __init__(self, job: Job, source: Source) -> None:
        dtype = source.layout.dtype.newbyteorder("=")
        self._job, self._source, self._dtype = job, source, dtype
        self._key = np.dtype(f"u{dtype.itemsize}")
        self._sign = self._key.type(1 << 8 * dtype.itemsize - 1)
        self._open = 8 * dtype.itemsize  # Trailing bits that are not fixed yet.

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

    def count(self, prefixes: Array | None, bits: int) -> Array:
        """For each prefix, how many keys continue with each pattern of up to so many bits."""
        bits = min(bits, self._open)
        size = (1 if prefixes is None else len(prefixes)) << bits

        def counted(block: Array) -> Array:
            keys, rows = (self._keys(block), 0) if prefixes is None else self._candidates(block, prefixes)
            digits = (keys >> self._open - bits).astype(np.intp) & (1 << bits) - 1
            return np.bincount(digits + (rows << bits), minlength=size)

        counts: Array = fold(self._job, self._source, counted, lambda a, b: np.add(a, b, out=a), 8 * size)
        self._open -= bits
        return counts.reshape(-1, 1 << bits)

    def find(self, counts: Array, places: Array) -> Array:
        """The values at these places of the sorted data, after the first `count`."""
        prefixes = np.zeros(1, self._key)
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
            counts = self.count(prefixes, min(16, max(4, (_BINS // len(prefixes)).bit_length() - 1)))

    def _collect(self, prefixes: Array) -> Array:
        found = fold(self._job, self._source, lambda block: self._candidates(block, prefixes)[0], np.append)
        return np.sort(found)
