"""Runs and connected components in strings of bits.

A string is an array of 64-bit words, lowest bit first, that ends in a word of zeros. A forest is an array
of each node's parent, in which no parent has a higher number than its child.
"""

from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from dosna_like._kernels.compiling import helper, instructions, kernel
from dosna_like.base.grid import Array

_ONE, _ZERO = np.uint64(1), np.uint64(0)
_count = instructions(lambda builder, word: builder.ctpop(word), numba.int64)
"""The number of set bits."""
_lowest = instructions(lambda builder, word: builder.cttz(word, cgutils.false_bit), numba.int64)
"""The place of the lowest set bit, or 64."""


def packed(flags: Array) -> Array:
    """A string of the flags in C order."""
    words, octets = np.zeros(flags.size // 64 + 2, np.uint64), np.packbits(flags, None, "little")
    words.view(np.uint8)[: len(octets)] = octets
    return words


@helper
def _moved(words: Array, place: int) -> tuple[Array, Any]:
    """The string from a place on, as `_word` takes it."""
    return words[place >> 6 :], np.uint64(place & 63)


@helper
def _word(words: Array, number: Any, shift: Any) -> Any:
    """The 64 bits from `shift` bits into a word on."""
    return words[number] >> shift | words[number + 1] << _ONE << (np.uint64(63) - shift)


@helper
def _run_at(starts: Array, before: Array, place: int) -> Any:
    """The number of the run that holds a set bit."""
    word = np.uint64(place >> 6)
    return before[word] + _count(starts[word] << np.uint64(63 - (place & 63))) - 1


@helper
def _unite(forest: Array, one: int, other: int) -> None:
    """Rem's algorithm, which shortens both paths as it climbs them."""
    while True:
        above, beyond = forest[np.uint64(one)], forest[np.uint64(other)]
        if above == beyond:
            return
        lower, node = min(above, beyond), one if above > beyond else other
        other = other if above > beyond else one
        forest[np.uint64(node)], one = lower, max(above, beyond)
        if one == node:
            return


@kernel
def places(words: Array) -> Array:
    """Those of the set bits."""
    total = 0
    for word in words:
        total += _count(word)
    found, total = np.empty(total, np.int64), 0
    for number in range(len(words)):
        word = words[number]
        while word:
            found[np.uint64(total)] = 64 * number + _lowest(word)
            word, total = word & (word - _ONE), total + 1
    return found


@kernel
def find_runs(words: Array, joined: bool, starts: Array, before: Array) -> int:
    """Count the runs. Unless neighbouring bits are `joined`, each bit is a run.

    `starts` gets the string of the runs' first bits, and `before` the number of runs before each word.
    """
    total, carry = 0, _ZERO
    for number in range(len(words)):
        word = words[number]
        starts[number] = word & ~(word << _ONE | carry) if joined else word
        before[number], carry = total, word >> np.uint64(63)
        total += _count(starts[number])
    return total


@kernel
def connect(words: Array, starts: Array, before: Array, steps: Array, detours: Array, forest: Array) -> None:
    """Unite the runs of any two set bits that lie one of `steps` apart.

    A row (step, a, b) of `detours` says that a bit need not take that step back if the bits that lie a and
    b before it are set, because those connect the two already.
    """
    count, margin = len(words), 0
    for step in steps:
        margin = max(margin, 2 * (step // 64 + 1))
    spaced, links = np.zeros(count + 2 * margin + 1, np.uint64), np.empty(count, np.uint64)
    for number in range(count):
        spaced[margin + number] = words[number]
    for step in steps:
        back, shift = _moved(spaced, 64 * margin - step)
        for number in range(count):
            links[number] = words[number] & _word(back, number, shift)
        for row in range(len(detours)):
            if detours[row, 0] == step:
                back, shift = _moved(spaced, 64 * margin - detours[row, 1])
                other, turn = _moved(spaced, 64 * margin - detours[row, 2])
                for number in range(count):
                    links[number] &= ~(_word(back, number, shift) & _word(other, number, turn))
        for number in range(count):
            word = links[number]
            while word:
                place = 64 * number + _lowest(word)
                _unite(forest, _run_at(starts, before, place - step), _run_at(starts, before, place))
                word &= word - _ONE


@kernel
def unite(forest: Array, ones: Array, others: Array) -> None:
    for pair in range(len(ones)):
        _unite(forest, ones[pair], others[pair])


@kernel
def number_trees(forest: Array) -> Array:
    """Replace each node's parent with the number of its tree, and return the roots, which ascend."""
    roots, count = np.empty(len(forest), np.int64), 0
    for node in range(len(forest)):
        parent = forest[node]
        roots[count] = node
        forest[node] = count if parent == node else forest[np.uint64(parent)]
        count += parent == node
    return roots[:count].copy()


@kernel
def mark_runs(starts: Array, before: Array, runs: Array, marks: Array) -> None:
    """Set in `marks` the first bit of each of these runs, which ascend."""
    number = 0
    for run in runs:
        while number + 1 < len(before) and before[number + 1] <= run:
            number += 1
        word = starts[number]
        for _ in range(run - before[number]):
            word &= word - _ONE
        marks[number] |= word & ~(word - _ONE)


@kernel
def pairs(ones: Array, others: Array) -> Array:
    """Where neither is negative, both 32-bit numbers as one. A pair that repeats in a row comes once."""
    found, count, last = np.empty(len(ones), np.int64), 0, -1
    for place in range(len(ones)):
        found[count] = pair = np.int64(ones[place]) << 32 | others[place]
        count, last = count + ((pair >= 0) & (pair != last)), pair
    return found[:count]


@kernel
def paint(
    words: Array, joined: bool, starts: Array, before: Array, colours: Array, rows: Array, out: Array
) -> None:
    """Give the cells of each run its colour, and leave the others. `rows` has the first bit of each row."""
    width = out.shape[1]
    for row in range(len(rows)):
        for left in range(0, width, 64):
            place, spare = rows[row] + left, np.uint64(max(0, left + 64 - width))
            word = _word(words, place >> 6, np.uint64(place & 63)) << spare >> spare
            if not word:
                continue
            firsts = word & ~(word << _ONE) if joined else word
            lasts = word & ~(word >> _ONE) if joined else word
            run = _run_at(starts, before, place + _lowest(word))
            while firsts:
                colour, cell, last = colours[np.uint64(run)], left + _lowest(firsts), left + _lowest(lasts)
                while cell <= last:  # Stores that overlap cost less than a mispredicted end of a loop.
                    for ahead in range(8):
                        out[row, np.uint64(min(cell + ahead, last))] = colour
                    cell += 8
                firsts, lasts, run = firsts & (firsts - _ONE), lasts & (lasts - _ONE), run + 1
