"""SciPy's image filters for datasets. Each equals `scipy.ndimage`'s on the whole array.

`f(x, ...)` takes SciPy's arguments in SciPy's order, is independent, and returns an `Expression`.
`output` may be a type, but no array. Without it, the separable linear filters give float32 for integers.

With `name=`, the call is collective and stores a dataset, with the options that `Expression` describes.
Text in second place is that name too, as in `gaussian_filter(x, "smooth", 2)`; the arguments then follow
without `output`.

Where a cell may depend on any other, as in `label`, `watershed` and `distance_transform_edt`, the call is
always collective. Without a name it gives what `persist` would.
"""

from dosna_like.ndimage._binary import (
    binary_closing,
    binary_dilation,
    binary_erosion,
    binary_hit_or_miss,
    binary_opening,
    binary_propagation,
)
from dosna_like.ndimage._derivatives import (
    gaussian_gradient_magnitude,
    gaussian_laplace,
    laplace,
    prewitt,
    sobel,
)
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
from dosna_like.ndimage._lines import generic_filter1d, uniform_filter1d
from dosna_like.ndimage._morphology import (
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    maximum_filter,
    maximum_filter1d,
    minimum_filter,
    minimum_filter1d,
    morphological_gradient,
    morphological_laplace,
    white_tophat,
)
from dosna_like.ndimage._objects import binary_fill_holes, distance_transform_edt, label, watershed
from dosna_like.ndimage._peaks import peak_local_max, threshold_otsu
from dosna_like.ndimage._ranks import median_filter, percentile_filter, rank_filter
from dosna_like.ndimage._resampling import (
    affine_transform,
    downsample,
    map_coordinates,
    rotate,
    shift,
    spline_filter,
    spline_filter1d,
    zoom,
)
from dosna_like.ndimage._statistics import center_of_mass, find_objects, measure, sum_labels
from dosna_like.ndimage._tiles import blend_tiles, label_tiles
from dosna_like.ndimage._windows import generate_binary_structure

__all__ = [
    "affine_transform",
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_fill_holes",
    "binary_hit_or_miss",
    "binary_opening",
    "binary_propagation",
    "black_tophat",
    "blend_tiles",
    "center_of_mass",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "distance_transform_edt",
    "downsample",
    "fftconvolve",
    "find_objects",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "generate_binary_structure",
    "generic_filter1d",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "label",
    "label_tiles",
    "laplace",
    "map_coordinates",
    "maximum_filter",
    "maximum_filter1d",
    "measure",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "morphological_laplace",
    "peak_local_max",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "rotate",
    "separable_filter",
    "shift",
    "sobel",
    "spline_filter",
    "spline_filter1d",
    "sum_labels",
    "threshold_otsu",
    "uniform_filter",
    "uniform_filter1d",
    "watershed",
    "white_tophat",
    "zoom",
]
