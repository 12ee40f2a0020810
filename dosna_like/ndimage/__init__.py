"""SciPy's image filters for datasets. Each equals `scipy.ndimage`'s on the whole array.

`f(x, ...)` takes SciPy's arguments in SciPy's order, is independent, and returns an `Expression`.
`output` may be a type, but no array. Without it, the separable linear filters give float32 for integers.

With `name=`, the call is collective and stores a dataset, with the options that `Expression` describes.
Text in second place is that name too, as in `gaussian_filter(x, "smooth", 2)`; the arguments then follow
without `output`.

`label`, `binary_fill_holes` and `distance_transform_edt` are always collective. Without a name they give what
`persist` would.
"""

from dosna_like.ndimage._derivatives import gaussian_gradient_magnitude, gaussian_laplace, laplace, sobel
from dosna_like.ndimage._fourier import fftconvolve
from dosna_like.ndimage._linear import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    separable_filter,
    uniform_filter,
)
from dosna_like.ndimage._morphology import (
    binary_closing,
    binary_dilation,
    binary_erosion,
    binary_opening,
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    maximum_filter,
    minimum_filter,
    white_tophat,
)
from dosna_like.ndimage._objects import binary_fill_holes, distance_transform_edt, label, measure
from dosna_like.ndimage._ranks import median_filter, percentile_filter, rank_filter
from dosna_like.ndimage._resampling import affine_transform, downsample, rotate, shift, zoom

__all__ = [
    "affine_transform",
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_fill_holes",
    "binary_opening",
    "black_tophat",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "distance_transform_edt",
    "downsample",
    "fftconvolve",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "label",
    "laplace",
    "maximum_filter",
    "measure",
    "median_filter",
    "minimum_filter",
    "percentile_filter",
    "rank_filter",
    "rotate",
    "separable_filter",
    "shift",
    "sobel",
    "uniform_filter",
    "white_tophat",
    "zoom",
]
