"""The kinds of the command `filter`: for each its function, its summary and its options."""

from collections.abc import Callable

from dosna_like import ndimage
from dosna_like._handles import Dataset

_EDGES = "mode", "cval"
_SIGMA, _BOX, _STEPS = (*_EDGES, "sigma"), (*_EDGES, "size"), ("iterations",)

KINDS: dict[str, tuple[Callable[..., Dataset], str, tuple[str, ...]]] = {
    "gaussian": (ndimage.gaussian_filter, "smooth with a Gaussian", _SIGMA),
    "uniform": (ndimage.uniform_filter, "take the mean over a box", _BOX),
    "median": (ndimage.median_filter, "take the median over a box", _BOX),
    "sobel": (ndimage.sobel, "take the Sobel derivative along an axis", (*_EDGES, "axis")),
    "minimum": (ndimage.minimum_filter, "take the minimum over a box", _BOX),
    "maximum": (ndimage.maximum_filter, "take the maximum over a box", _BOX),
    "rank": (ndimage.rank_filter, "take the value of some rank in a box", (*_BOX, "rank")),
    "percentile": (ndimage.percentile_filter, "take a percentile over a box", (*_BOX, "percentile")),
    "laplace": (ndimage.laplace, "add up the second differences", _EDGES),
    "gaussian-laplace": (ndimage.gaussian_laplace, "take the Laplacian of a Gaussian", _SIGMA),
    "gradient": (ndimage.gaussian_gradient_magnitude, "take the size of a Gaussian's gradient", _SIGMA),
    "grey-erosion": (ndimage.grey_erosion, "shrink what is bright", _BOX),
    "grey-dilation": (ndimage.grey_dilation, "widen what is bright", _BOX),
    "grey-opening": (ndimage.grey_opening, "remove bright details", _BOX),
    "grey-closing": (ndimage.grey_closing, "remove dark details", _BOX),
    "white-tophat": (ndimage.white_tophat, "keep only bright details", _BOX),
    "black-tophat": (ndimage.black_tophat, "keep only dark details", _BOX),
    "binary-erosion": (ndimage.binary_erosion, "shrink a mask", _STEPS),
    "binary-dilation": (ndimage.binary_dilation, "widen a mask", _STEPS),
    "binary-opening": (ndimage.binary_opening, "remove the thin parts of a mask", _STEPS),
    "binary-closing": (ndimage.binary_closing, "close the narrow gaps of a mask", _STEPS),
    "fill-holes": (ndimage.binary_fill_holes, "fill the holes of a mask", ()),
    "distance": (ndimage.distance_transform_edt, "find the distance to the nearest zero", ("sampling",)),
}
