"""NumPy's functions, for arguments among which there is an expression. Each keeps NumPy's parameters.

These are lazy, and give an `Expression`:

- Cell by cell: all operators and elementwise ufuncs, SciPy's too; `astype`, `clip`, `round`, `real`, `imag`,
  `conj`, `where`, `nan_to_num`, `isin`, `isclose` and `angle`.
- Shapes: `transpose`, `reshape`, `concatenate`, `stack`, `unstack`, `roll`, `tile`, `repeat`, `tril`, `triu`,
  `diagonal`, `zeros_like` and its kin, `sliding_window_view`, `broadcast_arrays`, `broadcast_to`, `flip`,
  `moveaxis`, `swapaxes`, `expand_dims`, `squeeze`, `ravel`, and `pad` in the modes constant, edge, reflect,
  symmetric and wrap.
- Along an axis: `cumsum`, `cumprod`, `cumulative_sum`, `cumulative_prod`, `diff`, `gradient`, `sort`,
  `argsort`, `take`, `take_along_axis`, `searchsorted`, `prod`, `quantile`, and their `nan...` forms.
- Transforms: all of `np.fft` that takes an array. Single precision stays single. A transformed axis has no
  scale until `fftshift` gives it the reciprocal one.
- Products: `@`, `dot`, `tensordot`, `vecdot`, `outer`, `einsum` of one or two operands, and the norms of
  `np.linalg` but for the spectral ones.

These are collective, and compute at once:

- `sum`, `mean`, `var`, `std`, `min`, `max`, `argmin`, `argmax`, `any`, `all`, `median`, `percentile`, and
  their `nan...` forms.
- `count_nonzero`, `histogram`, `unique`, `nonzero` and `argwhere`, which give every rank NumPy's arrays.
- `np.linalg.qr`, `svd(full_matrices=False)` and `svdvals` of one matrix.

Any other function loads a dataset, or a view of one, on each rank that calls it. For a computed expression it
raises `TypeError`, as do `bool(e)` and assignment. `float(e)` computes an expression that has no axes, on
this rank alone. NumPy does not ask the indices of `take` how to proceed, so `np.take(table, e)` and
`table[e]` load `e` unless `table` is wrapped in `dn.asdataset`.

Long axes
---------

For functions that need a whole axis, integers, differences and sorts equal NumPy's exactly, and the rest
within rounding. No result's bits depend on the ranks or the memory.

A 3-D transform takes one shuffle, as long as a plane takes under 288 MiB. A line of over 8 MiB costs more: a
scan reads it twice, a sort shuffles it once, and a transform three times, or nine if its length is prime.
`argsort` of such a line is stable whatever its `kind`. A read by index has no other rank and no scratch to
shuffle through. It holds such a step in memory, or raises `MemoryError`; `copy` and `persist` have no such
limit.

The long factor of a decomposition is an expression, and the others are NumPy's arrays. It rests on a copy of
the matrix's size, which is kept as by `persist`. A rank needs room for 32 squares of the shorter side, and a
matrix that is large both ways raises `MemoryError` at once.
"""

# Importing these fills the table of `dispatch`.
from dosna_like._dataset.numpy_functions import (  # noqa: F401
    along_axes,
    cells,
    fft,
    linalg,
    products,
    reductions,
    shapes,
)
