"""SciPy's image filters for datasets. Each equals `scipy.ndimage`'s on the whole array.

`f(x, ...)` takes SciPy's arguments in SciPy's order, is independent, and returns an `Expression`.
`output` may be a type, but no array. Without it, the separable linear filters give float32 for integers.

With `name=`, the call is collective and stores a dataset, with the options that `Expression` describes.
Text in second place is that name too, as in `gaussian_filter(x, "smooth", 2)`; the arguments then follow
without `output`.

Where a cell may depend on any other, as in `label`, `watershed` and `distance_transform_edt`, the call is
always collective. Without a name it gives what `persist` would.

Joining what the blocks have found takes about 100 bytes for each piece, 70 for each two that touch, and in
`watershed` 400 for each basin on a face. As soon as these exceed a rank's memory, `label`, `label_tiles`,
`binary_fill_holes`, `binary_propagation` and `watershed` raise `MemoryError`, and nothing is stored. Noise is
the worst input.

In those calls, cells count as set if they are not zero, which includes NaN. The result has the input's
geometry. With `resume=True`, a later run repeats their earlier passes, and keeps the blocks that the last
pass has written.

Types and precision
-------------------

A filter's result that does not fit its type wraps as SciPy's does, and warns; the `convolve` of a uint8 image
is a common case. As in SciPy, a real `dtype=` for a complex result is promoted, with a warning. For a float32
result, separable kernels without negative weights are summed in float32. `convolve` and `correlate` sum in
double precision and in SciPy's order, unless they use Fourier transforms.

The filters differ from SciPy's in these cases:

- A NaN makes only the windows that hold it NaN. SciPy's `uniform_filter` smears it along the line, and its
  ranks and grey morphology are unspecified there.
- An N-D kernel that is much longer than an axis gives SciPy's result on the padded array.
- The median, rank or percentile of a 1-D dataset is that of SciPy's `generic_filter`. SciPy's own ignores the
  holes of a footprint there, and gives garbage for an `output` of another type.
- The compiled ranks and grey morphology keep 64-bit integers exact, where SciPy rounds those beyond `2**53`.
- Three arguments are refused: `size` beside `footprint` or `structure`, a window of ranks or grey values
  without a true cell, and a grey `structure` that is not finite.

The cost of filters
-------------------

- Separable filters and derivatives take time in proportion to the kernel's length. SciPy computes complex
  results, and integer results of over 32 bits, of a type that cannot hold the input's, or of under four
  million cells.
- `convolve` and `correlate` take time for each nonzero weight, up to 700 for a floating result. SciPy
  computes complex, float16, uint64 and bool results.
- Medians, ranks and percentiles take a little more than in proportion to the window's cells. SciPy computes a
  solid window of over 128 cells on a 1-D dataset.
- Minima, maxima and morphology take time with the logarithm of a box's sides, or with the cells of a
  footprint that has holes. SciPy computes a grey `structure`. Each of the `iterations` of a binary function
  deepens the halo of a block, so many take memory and time.

Ranks, minima, maxima and grey morphology also go through SciPy if `dtype=` cannot hold every value of the
input's type, or if that type cannot hold `cval`. So does a large window that is many times wider than the
data, unless it is the box of a minimum or a maximum.

The separable kernels are compiled on first use, and cached on disk. The others are compiled once in each
process. That takes a few hundredths of a second, and up to a second for a median of about 125 cells.

A `size` has at most `2**25` cells along an axis. A Gaussian has an `order` of at most 1,000 and a radius of
at most `2**21` cells, which is a `sigma` of 524,288 by default. For a window of n cells, SciPy needs about 8
n² bytes, or 0.8 GiB for 101 by 101. That holds for `convolve`, `correlate`, an N-D median or rank, a grey
`structure`, and a footprint with holes. Without that much memory, the call raises `MemoryError`.

The memory for objects
----------------------

What one pass leaves for the next is kept in the ranks' memory if it fits there, and otherwise in scratch. A
piece is a part of an object, or of the background for holes, that is connected within one block. Most objects
are one piece, but a fibre that crosses many blocks counts many times.

- `label` and `binary_fill_holes` read the input once, and keep a bit for each cell. A rank holds a few
  integers for each of its own pieces, and for each two that touch. Labels go straight into chunks of any
  shape.
- `label_tiles`, `label` by value and `binary_propagation` keep about 4 bytes for each cell. A rank holds a
  few integers for each of its pieces, and compressed overlaps that wait for a neighbour.
- `watershed` keeps 8 bytes for each cell, and for a while those of a distance transform. It reads the input
  twice, and keeps a filter or a map in it. A rank holds a few numbers for each basin, and each way down, that
  crosses a face of its blocks, which have up to 2 million cells.
- `distance_transform_edt` keeps half a byte or less for each cell, and a byte more for an expression. A block
  holds whole lines along every axis but the first, or but the longest if that exceeds 32,768 cells. If a slab
  of whole planes would exceed 48 MiB, it keeps 4 or 8 bytes more for each axis after the second. Indices need
  whole lines along every axis, and are kept between the axes. If the chunks are too thin to make good blocks,
  as large frames are, the result is kept once more.
- `blend_tiles` keeps the results of all tiles, with their overlaps. A resumed run calls its function again.
- `measure` needs up to four times its table on each rank, and with `extra` the largest object's box.
- `peak_local_max` holds the cells that equal the maximum around them, and `threshold_otsu` the distinct
  integers.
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
