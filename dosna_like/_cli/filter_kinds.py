"""The kinds of the command `filter`: for each its function, its summary and its options."""

_EDGES = "mode", "cval"
_SIGMA, _BOX, _STEPS = (*_EDGES, "sigma"), (*_EDGES, "size"), ("iterations",)

KINDS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "gaussian": ("gaussian_filter", "smooth with a Gaussian", _SIGMA),
    "uniform": ("uniform_filter", "take the mean over a box", _BOX),
    "median": ("median_filter", "take the median over a box", _BOX),
    "sobel": ("sobel", "take the Sobel derivative along an axis", (*_EDGES, "axis")),
    "minimum": ("minimum_filter", "take the minimum over a box", _BOX),
    "maximum": ("maximum_filter", "take the maximum over a box", _BOX),
    "rank": ("rank_filter", "take the value of some rank in a box", (*_BOX, "rank")),
    "percentile": ("percentile_filter", "take a percentile over a box", (*_BOX, "percentile")),
    "laplace": ("laplace", "add up the second differences", _EDGES),
    "gaussian-laplace": ("gaussian_laplace", "take the Laplacian of a Gaussian", _SIGMA),
    "gradient": ("gaussian_gradient_magnitude", "take the size of a Gaussian's gradient", _SIGMA),
    "grey-erosion": ("grey_erosion", "shrink what is bright", _BOX),
    "grey-dilation": ("grey_dilation", "widen what is bright", _BOX),
    "grey-opening": ("grey_opening", "remove bright details", _BOX),
    "grey-closing": ("grey_closing", "remove dark details", _BOX),
    "white-tophat": ("white_tophat", "keep only bright details", _BOX),
    "black-tophat": ("black_tophat", "keep only dark details", _BOX),
    "binary-erosion": ("binary_erosion", "shrink a mask", _STEPS),
    "binary-dilation": ("binary_dilation", "widen a mask", _STEPS),
    "binary-opening": ("binary_opening", "remove the thin parts of a mask", _STEPS),
    "binary-closing": ("binary_closing", "close the narrow gaps of a mask", _STEPS),
    "fill-holes": ("binary_fill_holes", "fill the holes of a mask", ()),
    "distance": ("distance_transform_edt", "find the distance to the nearest zero", ("sampling",)),
}
