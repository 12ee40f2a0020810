"""SciPy's image filters for datasets. Each equals `scipy.ndimage`'s on the whole array.

`f(ds, name, ...)` takes SciPy's arguments less `output`, is collective, and returns a new dataset. Without
a name, as in `gaussian_filter(ds, sigma=2)`, it is independent and returns an `Expression`.
`**output` stands for `pool`, `dtype`, `chunks`, `fillvalue`, `compression`, `compression_opts`,
`geometry`, `overwrite` and `resume`. Without `dtype`, the separable linear filters give float32 for
integer input.
"""

from dosna_like.ndimage._filters import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    maximum_filter,
    median_filter,
    minimum_filter,
    separable_filter,
    sobel,
    uniform_filter,
)
from dosna_like.ndimage._resampling import affine_transform, downsample, rotate, shift, zoom

__all__ = [
    "affine_transform",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "downsample",
    "gaussian_filter",
    "gaussian_filter1d",
    "maximum_filter",
    "median_filter",
    "minimum_filter",
    "rotate",
    "separable_filter",
    "shift",
    "sobel",
    "uniform_filter",
    "zoom",
]
