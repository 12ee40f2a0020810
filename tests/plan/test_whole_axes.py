"""Transforms, scans, sorts and products equal NumPy's, on axes that are cut or outgrow a block."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._graph import blocks
from dosna_like.base import host
from dosna_like.ndimage import _linear
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, seeds
from tests.support import given_on_all_ranks

TYPES = ["?", "u1", ">i2", "i8", "f2", "f4", ">f8", "f8", "c8"]
SHAPES = [(), (0, 3), (4, 0), (1,), (7,), (97,), (240,), (3, 101), (90, 4), (6, 9), (5, 6, 7), (2, 64, 3)]
SHAPES += [(9, 1, 8), (2, 3, 4, 5)]


def data(shape, dtype, random):
    values = random.normal(0, 3, shape) + (1j * random.normal(0, 3, shape) if dtype == "c8" else 0)
    return np.asarray(np.abs(values) // 3 if dtype in ("?", "u1") else values).astype(dtype)


def with_nan(a):
    return np.where(abs(a) > 5, np.nan, a)


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def axis_of(a, random):
    return int(random.integers(-a.ndim, a.ndim)) if a.ndim else 0


def axes_of(a, random):
    return tuple(random.permutation(a.ndim)[: random.integers(a.ndim) + 1].tolist()) if a.ndim else None


def transform(a, random):
    kind, norm = pick(random, "fft", "ifft", "rfft", "irfft"), pick(random, None, "ortho", "forward")
    if random.integers(2):
        name, n = pick(random, kind, kind, "hfft", "ihfft"), pick(random, None, None, 1, 6, 53, 120)
        return getattr(np.fft, name)(a, n, axis_of(a, random), norm)
    axes = axes_of(a, random) or (0,)
    sizes = pick(random, None, [pick(random, -1, 2, 5, 12) for _ in axes])
    return getattr(np.fft, kind + pick(random, "n", "2"))(a, sizes, axes, norm)


def scan(a, random):
    func = pick(random, np.cumsum, np.cumprod, np.nancumsum, np.nancumprod)
    if "prod" in func.__name__ and a.dtype.kind in "fc":
        a = 1 + a / 64
    a = with_nan(a) if a.dtype.kind == "f" and "nan" in func.__name__ else a
    wide = "c16" if a.dtype.kind == "c" else "f8"
    return func(
        a, pick(random, None, axis_of(a, random)), wide if a.dtype == "f2" else pick(random, None, wide)
    )


def product(a, random):
    other = data(a.shape[:-3:-1], pick(random, a.dtype, "i1", "f4"), random) if a.dtype.kind != "c" else a.T
    letters, k = "abcd"[: a.ndim], axis_of(a, random)
    return pick(
        random,
        lambda: a @ other,
        lambda: other @ a,
        lambda: np.dot(a, other),
        lambda: np.vecdot(a, a, axis=k),
        lambda: np.tensordot(a, a, (axes := axes_of(a, random) or (), axes)),
        lambda: np.einsum(f"{letters},{letters[1:]}->{letters[:1]}", a, np.ones(a.shape[1:], "i1")),
        lambda: np.einsum("a...,a...", a, a),
        lambda: np.einsum("ba...", a),
        lambda: np.einsum("aa...->...a", np.take(a, [0] * len(a), 1)),
        lambda: np.einsum(a, [..., 0], a, [..., 0], [0]) if a.ndim == 1 else np.einsum(a, [..., 0], [...]),
        lambda: np.outer(a, np.arange(3)),
    )()


def lazily(a, index):
    return a.lazy[index] if isinstance(a, dn.Expression) else a[index]


def places(a, random, shape, axis):
    length = a.shape[axis] if a.ndim else 1
    found = random.integers(-length, max(1, length), shape)
    return dn.asdataset(found) if isinstance(a, dn.Expression) else found


def taken_along(a, random):
    axis = axis_of(a, random)
    shape = [
        pick(random, 2, 70) if own == axis % a.ndim else pick(random, 1, n) for own, n in enumerate(a.shape)
    ]
    return np.take_along_axis(a, places(a, random, shape, axis), axis)


def taken(a, random):
    axis = axis_of(a, random)
    return np.take(
        a, places(a, random, pick(random, (60,), (2, 3)), axis), axis, mode=pick(random, "raise", "clip")
    )


def gradient(a, random):
    axis = axis_of(a, random)
    spacing = pick(random, 0.5, np.cumsum(random.random(a.shape[axis] if a.ndim else 1) + 0.5))
    return np.gradient(a * 1, spacing, axis=axis, edge_order=pick(random, 1, 2))


def moving(a, random):
    axes = axes_of(a, random)[:2] if a.ndim else (0,)
    windows = sliding_window_view(a, [pick(random, 1, 2, 3, 7) for _ in axes], axes)
    verb, last = pick(random, "sum", "mean", "max", "var", None), tuple(range(-len(axes), 0))
    if not verb or isinstance(a, dn.Expression):
        return getattr(windows.lazy, verb)(last) if verb else windows
    exact = verb == "max" or (verb == "sum" and a.dtype.kind in "biu")
    return getattr(windows if exact else windows.astype(np.result_type(a, "f8")), verb)(last)


def norm(a, random):
    order = pick(random, None, 0, 1, 3, -1, np.inf, -np.inf, "fro")
    axes = pick(random, None, axis_of(a, random), (0, -1))
    return np.linalg.norm(a.astype("f4") if a.dtype == "f2" else a, order, axes, pick(random, False, True))


EXACT = {
    "sort": lambda a, r: np.sort(pick(r, a, with_nan(a)), pick(r, None, axis_of(a, r))),
    "argsort": lambda a, r: np.argsort(pick(r, a, with_nan(a)), pick(r, None, axis_of(a, r)), stable=True),
    "searchsorted": lambda a, r: np.searchsorted(np.sort(a, None), pick(r, a, 1), pick(r, "left", "right")),
    "take_along_axis": taken_along,
    "take": taken,
    "diff": lambda a, r: np.diff(
        a, pick(r, 1, 2, 5), axis_of(a, r), **pick(r, {}, {"prepend": 1}, {"append": a})
    ),
    "roll": lambda a, r: np.roll(a, pick(r, 1, -9, (2, 3)), pick(r, None, axis_of(a, r), (0, -1))),
    "shift": lambda a, r: pick(r, np.fft.fftshift, np.fft.ifftshift)(
        np.reshape(a, a.shape or 1), axes_of(a, r)
    ),
    "tile": lambda a, r: np.tile(a, pick(r, 0, 2, (3, 1), (2, 1, 1, 1, 2))),
    "repeat": lambda a, r: np.repeat(
        a, pick(r, 0, 3, np.arange(a.shape[-1]) % 3) if a.ndim else 2, pick(r, None, -1)
    ),
    "triangle": lambda a, r: pick(r, np.tril, np.triu, np.diagonal)(
        np.reshape(a, a.shape or 1), pick(r, 0, -2, 3)
    ),
    "unstack": lambda a, r: np.broadcast_arrays(np.unstack(a, axis=axis_of(a, r))[-1], np.ones((2, 1, 1, 1)))[
        0
    ],
    "like": lambda a, r: pick(
        r, np.zeros_like(a), np.ones_like(a, "i1"), np.full_like(a, 2.5, shape=3), np.full_like(a, a)
    ),
}
ROUNDED = {
    "transform": transform,
    "scan": scan,
    "cumulative": lambda a, r: np.cumulative_sum(a * np.float32(1), axis=axis_of(a, r), include_initial=True),
    "product": product,
    "gradient": gradient,
    "moving": moving,
    "norm": norm,
    "prod": lambda a, r: pick(r, np.prod, np.nanprod)(
        pick(r, a // 1 if a.dtype.kind in "iu" else a > 1, 1 + with_nan(a) / np.float32(64)), axes_of(a, r)
    ),
    "quantile": lambda a, r: pick(r, np.quantile, np.nanquantile)(
        with_nan(abs(a)), pick(r, 0.3, [0.0, 0.7]), axes_of(a, r)
    ),
}
CALLS = EXACT | ROUNDED


def assert_close(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype.newbyteorder("=")) == (expected.shape, expected.dtype.newbyteorder("="))
    if expected.dtype.kind not in "fc":
        return np.testing.assert_array_equal(found, expected)
    largest = max(1, abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(found, expected, 0, 64 * np.finfo(expected.dtype).eps * float(largest))


def both(name, shape, dtype, seed, wrap):
    """An expression and NumPy's result, or None if both refuse."""
    if not (array := data(shape, dtype, np.random.default_rng(seed))).size and name == "quantile":
        return None  # NumPy then leaves out the axis of q.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        expected, lazy = (
            outcome(lambda a=a: CALLS[name](a, np.random.default_rng(seed))) for a in (array, wrap(array))
        )
        if isinstance(expected, type):
            assert isinstance(lazy, type) or not lazy.size or isinstance(outcome(lambda: lazy[...]), type)
            return None
    assert isinstance(lazy, dn.Expression) or not array.size, lazy
    return (lazy, np.asarray(expected)) if array.size or isinstance(lazy, dn.Expression) else None


def check(name, found, expected):
    assert_close(found, expected)
    if name in EXACT:
        np.testing.assert_array_equal(found, expected)


cases = st.sampled_from(SHAPES).flatmap(
    lambda shape: st.tuples(
        st.just(shape), st.sampled_from(TYPES), seeds, st.tuples(*map(chunk_lengths, shape))
    )
)


def chunk_lengths(length):
    return st.sampled_from([-1, max(2, length // 3), max(1, length // 7)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=settings.default.max_examples * 3 // 4)
@given(cases, st.sampled_from([2000, 2000, 1 << 20]))
def test_a_read_equals_numpy(name, case, largest):
    *rest, chunks = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "LARGEST", largest)
        patch.setattr(blocks, "SMALLEST", largest // 8)
        if pair := both(name, *rest, lambda a: dn.asdataset(a, chunks=chunks)):
            lazy, expected = pair
            check(name, lazy[...], expected)
            index = tuple(slice(n // 3, n // 2 + 1) for n in expected.shape)
            assert_same(lazy[index], lazy[...][index])


@pytest.mark.collective
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "names",
    [["transform"], ["sort", "argsort", "searchsorted", "take_along_axis"], ["scan", "product"], list(CALLS)],
    ids=lambda x: x[0],
)
@given_on_all_ranks(st.tuples(cases, st.sampled_from([None, "lz4"])), 0.3)
def test_a_stored_result_equals_numpy_and_has_the_same_bits_in_any_memory(
    pool, scaled_down, monkeypatch, names, example
):
    (shape, dtype, seed, chunks), compression = example
    name, options = names[seed % len(names)], dict(chunks=chunks, compression=compression, overwrite=True)
    monkeypatch.setattr(blocks, "SMALLEST", 500)
    scaled_down(1 << 20)
    if pair := both(name, shape, dtype, seed, lambda a: pool.create_dataset("x", data=a, **options)):
        lazy, expected = pair
        spilled = lazy.copy("y", overwrite=True)[...]
        check(name, spilled, expected)
        scaled_down(6000, 1 << 20)
        assert_same(lazy.copy("y", overwrite=True)[...], spilled)


@given(st.data())
@settings(max_examples=settings.default.max_examples * 3)
def test_a_lazy_index_equals_numpys(data):
    shape = data.draw(_examples.shapes())
    array, index = _examples.values(shape, "i2"), data.draw(_examples.indices(shape))
    x = dn.asdataset(array, chunks=data.draw(_examples.tiles(shape))) * 1
    assert_same(outcome(lambda: x.lazy[index][...]), outcome(lambda: np.asarray(array[index])))


def test_an_outer_index_does_not_list_its_points():
    huge = dn.asdataset(np.broadcast_to(np.arange(10**5), (10**5,) * 3))
    picked = huge.lazy[np.ix_(np.arange(10**5), np.arange(5, 10**5), np.arange(10**5)[::-1])]
    assert picked.shape == (10**5, 10**5 - 5, 10**5) and picked[7, 8, :2].tolist() == [99999, 99998]


@pytest.mark.collective
@pytest.mark.parametrize("length", [1009, 1200])
def test_lines_that_outgrow_a_block(disk, scaled_down, monkeypatch, length):
    monkeypatch.setattr(blocks, "LARGEST", 6 * 1024)
    monkeypatch.setattr(blocks, "SMALLEST", 8192)
    scaled_down(1 << 20)
    array = np.random.default_rng(0).integers(0, 9, (length, 2)) ** 3.0
    x = disk.create_dataset("x", data=array, chunks=(100, 2))
    calls = [
        np.fft.rfft,
        np.sort,
        np.cumsum,
        lambda a, axis: np.take_along_axis(a, np.argsort(-a, axis, stable=True), axis),
    ]
    for call in calls:
        assert_close(dn.compute(call(x, axis=0))[0], call(array, axis=0))


def test_a_zero_keeps_a_product_zero_however_large_its_later_factors(small_blocks):
    array = np.r_[2, 0, np.full(300, 1e200)]
    x = dn.asdataset(array, chunks=30)
    assert_same(np.cumprod(x)[...], np.cumprod(array))
    assert x.prod() == float(np.prod(x)) == 0 and x.lazy[2:].prod() == np.inf


@pytest.mark.collective
def test_places_and_distinct_values(pool):
    array = with_nan(data((5, 40, 7), "f4", np.random.default_rng(0)).round())
    x = pool.create_dataset("x", data=array, chunks=(2, 9, 3))
    for a, b in ((x > 2, array > 2), (x, array), (x > 99, array > 99), (x.lazy[0, 0, 0], array[0, 0, 0])):
        assert_same(np.argwhere(a), np.argwhere(b))
    for found, expected in zip(
        (*np.nonzero(x), *np.unique_counts(x)), (*np.nonzero(array), *np.unique_counts(array)), strict=True
    ):
        assert_same(found, expected)


def test_too_many_places_are_refused(monkeypatch):
    monkeypatch.setenv("DOSNA_LIKE_MEMORY", "100MiB")
    with pytest.raises(MemoryError, match="places of 4,000,000 cells"):
        np.argwhere(dn.asdataset(np.ones((2000, 2000), bool)))


@pytest.mark.collective
@pytest.mark.parametrize(
    "shape, dtype", [((203, 5), "f4"), ((4, 150), "c8"), ((61, 3), "i8"), ((6, 6), "f8")]
)
def test_decompositions_equal_numpys_with_their_signs(disk, small_blocks, shape, dtype):
    array = data(shape, dtype, np.random.default_rng(0))
    x = disk.create_dataset("x", data=array, chunks=(7, 4))
    for call in (np.linalg.qr, lambda a: np.linalg.svd(a, full_matrices=False)):
        found, expected = call(x), call(array)
        assert type(found) is type(expected)
        assert [isinstance(each, dn.Expression) for each in found].count(True) == 1
        for own, numpys in zip(dn.compute(*found), expected, strict=True):
            assert_close(own, numpys)
    assert_close(np.linalg.svdvals(x), np.linalg.svdvals(array))
    assert_close(np.linalg.qr(x, "r"), np.linalg.qr(array, "r"))


def test_a_gradient_takes_one_formula_for_all_of_an_uneven_axis():
    array, places = np.r_[1, 2, np.nan, 4:11], [1000, 975, 950, 925, 900, 850, 800, 700, 600, 500]
    lazy = np.gradient(dn.asdataset(array, chunks=1), places)
    assert_same(np.array([lazy[n] for n in range(10)]), np.gradient(array, places))


@pytest.mark.parametrize("index", [0, np.s_[:, 3], np.s_[[1, 5]]])
def test_a_read_by_index_computes_what_it_shuffles_once_or_is_refused(monkeypatch, small_blocks, index):
    array, calls = data((32, 12, 12), "f4", np.random.default_rng(0)), []
    x = dn.asdataset(array, chunks=(1, -1, -1)).map(lambda block: calls.append(1) or block, dtype="f4")
    assert_close(np.sort(np.sort(x, 0), 1)[index], np.sort(np.sort(array, 0), 1)[index])
    assert len(calls) <= 2 * 32
    monkeypatch.setattr(host, "planning_memory", lambda setting: 1000)
    with pytest.raises(MemoryError, match="store the expression"):
        np.sort(np.sort(x, 0), 1)[index]


@pytest.mark.parametrize("shape", [(3, 50), (50, 3), (3, 3)])
def test_factors_outlast_their_matrix(disk, small_blocks, shape):
    x = disk.create_dataset("x", data=(array := data(shape, "f8", np.random.default_rng(0))))
    (q, r), (u, s, vh) = np.linalg.qr(x), np.linalg.svd(x, full_matrices=False)
    x.delete()
    assert_close(q @ r, array)
    assert_close(u * s @ vh, array)


def test_a_table_refuses_a_column_whose_every_row_needs_all_others():
    x = dn.asdataset(array := np.arange(12.0).reshape(6, 2))
    with pytest.raises(ValueError, match="persist the expression"):
        dn.Table({"x": np.cumsum(x, 0)})
    assert_same(dn.Table({"x": np.cumsum(x, 1)})["x"], np.cumsum(array, 1))


def test_q_is_orthonormal_for_a_matrix_of_low_rank(small_blocks):
    array = np.outer(np.arange(101.0), [1, 0, 2, 2])
    q, r = map(np.asarray, np.linalg.qr(dn.asdataset(array)))
    assert_close(q.T @ q, np.eye(4))
    assert_close(q @ r, array)


def test_what_needs_unbounded_memory_is_refused_at_once():
    huge = dn.asdataset(np.broadcast_to(1.0, (1 << 22, 1 << 22))) * 2
    for call in (np.linalg.qr, np.linalg.svd):
        with pytest.raises(MemoryError, match="squares of its shorter side"):
            call(huge)
    with pytest.raises(TypeError, match="full_matrices=False"):
        np.linalg.svd(huge.lazy[:, :3])
    with pytest.raises(TypeError, match="singular values"):
        np.linalg.norm(huge, 2)


@pytest.mark.parametrize("chunks", [(1, -1, -1), (-1, 1, -1), 64])
@pytest.mark.parametrize("transform", [np.fft.rfftn, np.fft.ifftn, lambda x: abs(np.fft.fftn(x)) ** 2])
def test_a_volume_four_times_the_memory_is_transformed_with_one_spill(disk, chunks, transform):
    x = disk.create_dataset("x", (2048, 2048, 2048), "f4", chunks=chunks)
    spectrum = transform(x)
    plan = spectrum.explain(ranks=4, memory=x.nbytes // 16)
    assert len(plan.passes) == 2 and plan.bytes_read == x.nbytes and plan.memory < x.nbytes // 16
    assert x.nbytes <= plan.bytes_scratch <= 2 * x.nbytes


def test_a_line_far_beyond_memory_is_read_a_few_times(disk):
    x = disk.create_dataset("x", (1 << 32,), "f4")
    for lazy, reads, spills in ((np.cumsum(x), 2, 0.01), (np.sort(x), 1, 1.01), (np.fft.fft(x), 1, 6)):
        plan = lazy.explain(ranks=2, memory="1GiB")
        assert plan.bytes_read <= 1.03 * reads * x.nbytes and plan.bytes_scratch <= spills * x.nbytes
        assert plan.memory < 1 << 30


def test_where_the_cells_of_a_result_lie():
    x = dn.asdataset(
        np.zeros((4, 5, 8)), geometry=dn.Geometry("tyx", (3, 2, 0.5), (1, 1, 1), ("s", "mm", "mm"))
    )
    spectrum = np.fft.fft2(x)
    assert spectrum.geometry == dn.Geometry("tyx", (3, None, None), (1, None, None), ("s", None, None))
    shifted = np.fft.fftshift((abs(spectrum) ** 2).lazy.mean(0)).geometry
    assert shifted.units == ("1/mm", "1/mm") and shifted.names == ("y", "x")
    for n, step, scale, offset in zip((5, 8), (2, 0.5), shifted.scale, shifted.offset, strict=True):
        np.testing.assert_allclose(offset + scale * np.arange(n), np.fft.fftshift(np.fft.fftfreq(n, step)))
    assert np.roll(x, 2, 2).geometry == x.geometry
    assert np.fft.ifftshift(np.fft.fftshift(spectrum)).geometry.scale == (None,) * 3
    assert ndimage.fftconvolve(x, np.ones((4, 3, 3)), "same", (1, 2)).geometry == x.geometry
    assert np.fft.fftshift(np.fft.rfft(x), -1).geometry.scale[2] is None
    assert (
        np.cumsum(x, 0).geometry == np.zeros_like(x).geometry == np.gradient(x, axis=1).geometry == x.geometry
    )
    assert np.diff(x).geometry.offset == (1, 1, 1.25) and np.sort(x).geometry.scale == (3, 2, None)
    assert ndimage.fftconvolve(x, np.ones((1, 3, 5))).geometry.offset == (1, -1, 0)


@given(
    seeds,
    st.sampled_from(["full", "same", "valid"]),
    st.sampled_from(["u1", "f4", "f8", "c8"]),
    st.booleans(),
)
@settings(max_examples=settings.default.max_examples * 2)
def test_fftconvolve_equals_scipy(seed, mode, dtype, is_lazy):
    random = np.random.default_rng(seed)
    array = data(pick(random, (70,), (20, 17), (9, 1, 12), (6, 7, 8)), dtype, random)
    kernel = data([pick(random, 1, 2, 3, 4, n, n + 3) for n in array.shape], pick(random, "f4", "f8"), random)
    axes = pick(random, None, None, axes_of(array, random))
    expected = outcome(lambda: scipy.signal.fftconvolve(array, kernel, mode, axes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST", 256)
        patch.setattr(blocks, "LARGEST", 6000)
        x, own = dn.asdataset(array, chunks=5), dn.asdataset(kernel) * 1 if is_lazy else kernel
        found = outcome(lambda: ndimage.fftconvolve(x, own, mode, axes)[...])
    if isinstance(expected, type):
        assert found is expected
    else:
        single = "f4" in (array.real.dtype, kernel.dtype)
        assert found.shape == expected.shape and (found.dtype == expected.dtype or dtype == "u1")
        np.testing.assert_allclose(
            found, expected, 0, (1e-5 if single else 1e-13) * max(1, abs(expected).max())
        )


@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap"])
def test_a_large_kernel_gives_each_window_its_own_answer(monkeypatch, small_blocks, mode):
    monkeypatch.setattr(_linear, "_FEWEST_FOR_FFT", 9)
    random = np.random.default_rng(0)
    array, weights = random.random((40, 31)), random.normal(size=(4, 5)) * (random.random((4, 5)) > 0.2)
    array[10:20, 5:20], array[30, 8] = 0, 1e36
    array[3, 3], array[25, 20], array[26, 22], array[36, 28] = np.nan, np.inf, -np.inf, np.inf
    for name, (a, w) in itertools.product(
        ("convolve", "correlate"), ((array, weights), (array[:, 9:19], weights * 1j + weights))
    ):
        arguments = w, None, mode, 2.0, (-1, 1)
        found = getattr(ndimage, name)(dn.asdataset(a, chunks=6), *arguments)[...]
        np.testing.assert_allclose(found, getattr(scipy.ndimage, name)(a, *arguments), 1e-9, strict=True)


@pytest.mark.collective
def test_an_ordinary_point_spread_function(disk, monkeypatch):
    monkeypatch.setenv("DOSNA_LIKE_MEMORY", "256MiB")
    random = np.random.default_rng(0)
    array, psf = random.random((64, 64, 64), "f4"), random.random((31, 31, 31))
    found = ndimage.convolve(disk.create_dataset("x", data=array), psf, name="y")[...]
    assert_close(
        found,
        scipy.signal.fftconvolve(np.pad(array.astype(float), 15, "symmetric"), psf, "valid").astype("f4"),
    )
    counts = (array[:4, :20, :20] * 9).astype("i4")
    found = ndimage.convolve(dn.asdataset(counts), np.ones((3, 31, 31)), mode="constant")[...]
    assert_same(found, scipy.signal.convolve(counts, np.ones((3, 31, 31), "i4"), "same", "direct"))
