"""Ragged columns on their own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from tests.table.test_tables import ragged


@given(
    st.lists(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), max_size=3), max_size=5), st.data()
)
def test_ragged_behaves_like_nested_lists(rows, data):
    column, part = ragged(rows), data.draw(st.slices(len(rows)))
    assert len(column) == len(rows) and [row.tolist() for row in column] == rows
    assert column[part].tolist() == rows[part] == column.to_awkward()[part].tolist()


def test_a_step_beyond_64_bits():
    assert ragged([[1], [2, 3]])[:: 1 << 63].tolist() == [[1]]


def test_padding_never_truncates():
    column = ragged([[1], [], [2, 3]], "u1")
    assert column.pad().tolist() == [[1, 0], [0, 0], [2, 3]]
    assert column.pad(3, 9).tolist() == [[1, 9, 9], [9, 9, 9], [2, 3, 9]]
    with pytest.raises(ValueError, match="longest row has 2 values"):
        column.pad(1)
    with pytest.raises(ValueError, match="offsets must rise from 0 to the number of values"):
        dn.Ragged([1, 2], [1, 2])


@given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=2), max_size=4))
def test_padding_each_level(rows):
    inner = ragged([each for row in rows for each in row], "i2")
    column, expected = dn.Ragged(inner, np.cumsum([0, *map(len, rows)])), np.full((len(rows), 2, 4), -1, "i2")
    for number, row in enumerate(rows):
        for place, each in enumerate(row):
            expected[number, place, : len(each)] = each
    np.testing.assert_array_equal(column.pad((2, 4), -1), expected, strict=True)
    np.testing.assert_array_equal(column.pad((None, 4), -1), expected[:, : column.lengths.max(initial=0)])
    np.testing.assert_array_equal(column.pad(2, -1), expected[..., : inner.lengths.max(initial=0)])


def test_lengths_that_cannot_be_meant():
    voxels = dn.Ragged(dn.Ragged(np.zeros(9000), [0, 9000, 9000, 9000]), [0, 3])
    with pytest.raises(ValueError, match=r"as in pad\(\(3, 50000\)\)"):
        voxels.pad(50000)
    with pytest.raises(ValueError, match="level 1 to length 10"):
        voxels.pad((3, 10))
    with pytest.raises(ValueError, match="each of the 2 ragged levels"):
        voxels.pad((3,))
    with pytest.raises(MemoryError):
        voxels.pad((10**8, 10**8))


@pytest.mark.parametrize(
    ("dtype", "kept", "refused"),
    [
        ("u8", [2**64 - 1, 1.0, np.int8(3)], [-1, np.int8(-1), 0.5, np.nan, "1", None]),
        ("i1", [-128], [128, np.inf]),
        ("f4", [np.nan, 0.1, -1], [1e300, 1j, "1"]),
        ("?", [True, 1], [2, -1]),
        ("S2", [b"ab", "a"], [b"abc", 1]),
    ],
)
def test_padding_keeps_the_type_or_refuses_the_fill(dtype, kept, refused):
    column = dn.Ragged(np.ones(1, dtype), [0, 1, 1])
    for fill in kept:
        np.testing.assert_array_equal(column.pad(fill=fill)[1], np.array([fill], dtype), strict=True)
    for fill in refused:
        with pytest.raises(ValueError, match="cannot pad values of"):
            column.pad(fill=fill)
