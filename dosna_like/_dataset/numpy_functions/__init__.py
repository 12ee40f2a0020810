"""NumPy's functions, for arguments among which there is an expression. Each keeps NumPy's parameters.

Importing this fills the table of `dispatch`.
"""

from dosna_like._dataset.numpy_functions import (  # noqa: F401
    along_axes,
    cells,
    fft,
    linalg,
    products,
    reductions,
    shapes,
)
