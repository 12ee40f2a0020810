"""The cut language, in which cuts, new columns and histograms are written.

Cuts, new columns and histograms take strings in this language. A string is parsed and never run as Python,
and anything that is not listed here raises `ValueError`. It has at most 10,000 characters and 100 levels. A
column whose name is not a Python identifier needs `rename` first.

- Comparisons are `==` `!=` `<` `<=` `>` `>=`, also chained, and also with quoted text.
- Membership is as in `key in (3, 5)` or `7 not in geds.id`.
- Logic is `and` `or` `not`, or `&` `|` `^` `~` with the comparisons in parentheses.
- Arithmetic is `+` `-` `*` `/` `//` `%` `**` `<<` `>>`.
- Constants are numbers, `True`, `False`, `pi`, `inf` and `nan`.
- Functions are `abs` `sign` `sqrt` `hypot` `exp` `expm1` `log` `log2` `log10` `log1p` `floor` `ceil` `round`
  `minimum` `maximum` `isnan` `isinf` `isfinite`, and `sin` `cos` `tan` with their `arc...` and `...h` forms
  and `arctan2`. With two arguments, `min` and `max` are `minimum` and `maximum`.
- `any`, `all`, `sum`, `mean`, `min`, `max`, `argmin`, `argmax` and `count` reduce a row. `count` counts the
  true values of Booleans, and else all.
- `where(condition, a, b)` computes both for every row, and chooses. `is_null(x)` and `fill_null(x, value)`
  handle missing values.
- Brackets pick within a row: `x[0]`, `x[-1]`, `x[1:3]`, `x[n]` for a column of integers, and `x[mask]` as in
  `x[x > 0]`.

A variable that is a number or text is a constant. A sequence, a set or a mapping may follow `in`. A sequence
can be indexed from 0, and a mapping by its keys, which raises for one that it lacks. A variable that the
string uses may not have the name of a column.

Integers in cuts
----------------

Integer arithmetic is in 64 bits, and signed unless a column is uint64. That holds for operators, functions
and `sum`, so a new column that is computed from integers is int64. One that only picks values, as `wf[0]` or
`max(wf)` does, keeps their type. Booleans count as 0 and 1 in sums and differences. Bits behave as in Python:
`flags & ~4` clears a bit, `~flags` is `-flags - 1`, and `~flags & 0xFF` inverts a byte.

With a uint64 column the result is an exact uint64, and a difference below zero wraps as in NumPy; write `a <
b`, or `max(a, b) - min(a, b)` for a distance. A negative operand can be added, subtracted or used as a mask.
It raises `ValueError` if the result would be negative, and in any other integer operation.

Several values in a row
-----------------------

Ragged columns and columns with further axes are treated alike. A value per row is repeated for each value in
the row. The outermost reduction covers every level of a nested column; one inside another, or before
brackets, covers the innermost level. A cut must end with one answer per row.

On an empty row `any` is false, `all` is true, and `sum` and `count` are 0. The others and `x[n]` give NaN
where a row lacks the value, so every comparison with it but `!=` is false. For Booleans, text and lists they
give false, an empty string and an empty list. Integers stay exact within an expression, but a new column of
integers that a row could lack is float64, and raises if they exceed `2**53`.

Nulls
-----

A masked value is null, as in SQL. Whatever is computed from it is null, and a row whose cut is null does not
pass, with or without `not`. But `false and null` is false, and `true or null` is true. Functions over a row
skip nulls, and `where` takes `b` for a null condition. NaN keeps NumPy's rules. `is_null` and `fill_null`
find both, and also what a row lacks, so `fill_null(x[0], -1)` keeps integers exact.
"""
