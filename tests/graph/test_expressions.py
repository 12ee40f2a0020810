"""Expressions give NumPy's values, types and errors."""

import operator
import pickle
import warnings

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._graph import blocks, elementwise
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from tests.support import given_on_all_ranks

TYPES = ["?", "u1", "i2", ">i4", "u8", "f2", "f4", ">f8", "c8"]
SCALARS = [0, 2, -1, 300, 2.5, True, 1j, np.uint8(3), np.float32(0.5), np.array(2, "i8")]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
BINARY += ["lt", "le", "eq", "ne", "gt", "ge"]
BINARY = [*(getattr(operator, name) for name in BINARY), np.maximum, np.copysign, np.logical_xor]
UNARY = [operator.neg, operator.invert, abs, np.sqrt, np.isnan, np.sign, np.real, np.imag, np.nan_to_num]
UNARY += [np.round, np.flip, np.squeeze, np.transpose, np.ravel, lambda a: np.frexp(a)[1]]
UNARY += [lambda a: divmod(a, 3)[1], lambda a: np.add(a, 1, dtype="f8"), lambda a: np.isin(a, [0, 1, 7])]
axes = st.integers(-3, 3)


def lazily(a, index):
    return a.lazy[index] if isinstance(a, dn.Expression) else np.asarray(a[index])


def other_shapes(shape):
    def split(draw):
        lengths, rest = [], int(np.prod(shape))
        for _ in range(draw(st.integers(0, 3))):
            lengths.append(draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0] or [2])))
            rest //= lengths[-1]
        return draw(st.permutations([*lengths, draw(st.sampled_from([rest, -1, -1, rest + 1]))]))

    return st.composite(split)()


def steps(shape):
    """Functions of this node and of any two earlier ones."""
    simple = st.one_of(st.none(), st.integers(-2, 2), st.slices(6), st.lists(st.integers(-2, 1), min_size=1))
    index = st.lists(simple, max_size=len(shape)).filter(lambda e: sum(type(x) is list for x in e) < 2)
    pads = st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"])
    scalars, binary = st.sampled_from(SCALARS), st.sampled_from(BINARY)

    def of(func, *parameters):
        return st.tuples(*parameters).map(lambda drawn: (func, drawn))

    return st.one_of(
        of(lambda a, b, c, f: f(a), st.sampled_from(UNARY)),
        of(lambda a, b, c, f: f(a, b), binary),
        of(lambda a, b, c, f: f(c, a), binary),
        of(lambda a, b, c, f, x: f(a, x), binary, scalars),
        of(lambda a, b, c, f, x: f(x, a), binary, scalars),
        of(lambda a, b, c, x: np.where(a, b, x), scalars),
        of(lambda a, b, c, x: np.clip(a, x, b), st.none() | scalars),
        of(lambda a, b, c, t: abs(a).clip(0, 100).astype(t) if (a == a).all() else a, st.sampled_from(TYPES)),
        of(lambda a, b, c, i: lazily(a, tuple(i)), index),
        of(lambda a, b, c, s: a.reshape(s), other_shapes(shape)),
        of(lambda a, b, c, x, y: np.moveaxis(a, x, y), axes, axes),
        of(lambda a, b, c, x, y: np.swapaxes(a, x, y), axes, axes),
        of(lambda a, b, c, x: np.expand_dims(a, x), axes),
        of(lambda a, b, c, x: np.flip(a, x), axes),
        of(lambda a, b, c, n: np.broadcast_to(a, (n, *b.shape)), st.integers(0, 2)),
        of(lambda a, b, c, x: np.concatenate([a, b, a], x), st.none() | axes),
        of(lambda a, b, c, x: np.stack([b, a], x), axes),
        of(lambda a, b, c, w, m: np.pad(a, w, m), st.tuples(st.integers(0, 7), st.integers(0, 2)), pads),
        of(lambda a, b, c: np.pad(a, 1, constant_values=(1, 0))),
    )


def attempt(func, *arguments):
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            result = func(*arguments)
            return result, np.asarray(result)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        return None, next(
            kind for kind in (TypeError, ValueError, IndexError, OverflowError) if isinstance(error, kind)
        )


def assert_alike(found, expected):
    """Vector and scalar loops may round differently, and NumPy's scalars have no byte order."""
    found, expected = (x if x.ndim else np.asarray(x[()]) for x in (found, expected))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(found, expected, 8 * np.finfo(expected.dtype).eps)
    else:
        assert_same(found, expected)


@given(st.data())
def test_random_trees_equal_numpys(data):
    shape, nodes = data.draw(st.lists(st.integers(0, 6) | st.integers(2, 5), max_size=3).map(tuple)), []
    for own in (shape, shape, shape[1:]):
        array = (np.random.default_rng(len(nodes)).random(own) * 9 - 2 * len(nodes)).astype("i1")
        array = np.asarray(array).astype(data.draw(st.sampled_from(TYPES)))
        nodes.append((array, dn.asdataset(array, chunks=data.draw(_examples.tiles(own))).expr))
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(blocks, "SMALLEST", data.draw(st.sampled_from([1, 64, 1 << 20])))
        patch.setattr(elementwise, "_STRIP", data.draw(st.sampled_from([7, 1000])))
        for _ in range(data.draw(st.integers(1, 8))):
            operands = [nodes[-1], *(nodes[-data.draw(st.integers(1, len(nodes)))] for _ in range(2))]
            func, drawn = data.draw(steps(nodes[-1][0].shape))
            _, expected = attempt(func, *(array for array, _ in operands), *drawn)
            if not isinstance(expected, type) and expected.size > 2000:
                continue
            lazy, found = attempt(func, *(lazy for _, lazy in operands), *drawn)
            if isinstance(expected, type):
                assert found is expected
                continue
            assert isinstance(lazy, dn.Expression), found
            assert_alike(found, expected)
            nodes.append((found, lazy))
        array, lazy = nodes[-1]
        index = data.draw(_examples.indices(array.shape))
        expected, found = (attempt(operator.getitem, each, index)[1] for each in (array, lazy))
        assert found is expected if isinstance(expected, type) else assert_alike(found, expected) is None


@pytest.mark.collective
@given_on_all_ranks(st.tuples(*[_examples.tiles((5, 6, 7))] * 3, st.sampled_from([1, 300])))
def test_stored_expressions_equal_numpys(pool, example):
    *tiles, smallest = example
    a, b = values((5, 6, 7), "u2"), values((6, 7), "f4")
    x = pool.create_dataset("x", data=a, chunks=tiles[0], compression="lz4", overwrite=True)
    y = pool.create_dataset("y", data=b, chunks=tiles[1][1:], overwrite=True)

    def formula(x, y):
        z = np.pad((x - y) * (y + 2), ((0, 1), (0, 0), (0, 0)), "wrap")
        return np.concatenate([z, np.swapaxes(z, 0, 1).reshape(6, 6, 7) - z], 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST", smallest)
        stored = formula(x.expr, y.expr).copy("z", chunks=tiles[2], overwrite=True)
    assert_same(stored[...], formula(a, b))
    assert stored.compression == "lz4" and list(pool) == ["x", "y", "z"] and type(stored) is dn.Dataset


def test_any_dataset_or_array_is_an_operand(pool):
    a = values((4, 5), "f4")
    x, outside = pool.create_dataset("x", data=a), dn.asdataset(a[0])
    for found in (
        outside.expr + x,
        outside + x.expr,
        a[0] + x.expr,
        x.expr + list(a[0]),
        np.add(x.expr, outside),
    ):
        assert_same(found.copy("y", overwrite=True)[...], a + a[0])
    assert_same(scipy.special.erf(x.expr)[...], scipy.special.erf(a))
    assert_same((x.expr == None)[...], a == None)  # noqa: E711
    text = np.array([b"a", b"12"])
    assert_same((dn.asdataset(text).expr == b"a")[...], text == b"a")


def test_lookups():
    labels, table, wanted = values((6, 7), "u1") % 50, np.arange(50.0) ** 2, np.arange(-300, 300, 3)
    e = dn.asdataset(labels, chunks=4).expr
    assert_same(np.take(dn.asdataset(table).expr, e)[1:], table[labels[1:]])
    assert_same(np.take(e, [3, 1], 1)[...], labels[:, [3, 1]])
    assert_same(np.isin(e.astype("i4"), wanted, invert=True)[...], ~np.isin(labels, wanted))
    with pytest.raises(IndexError):
        np.take(dn.asdataset(table[:3]).expr, e)[...]


def test_what_would_load_everything_is_refused():
    e = dn.asdataset(np.arange(6.0)) * 1
    calls = [
        bool,
        np.sinc,
        np.add.reduce,
        np.where,
        lambda e: np.cumsum(e, out=np.empty(6)),
        lambda e: np.kron(e, e),
    ]
    calls += [
        lambda e: e.__setitem__(0, 1),
        lambda e: np.sqrt(e, out=np.empty(6)),
        lambda e: np.sum(e, dtype="f4"),
    ]
    calls += [lambda e: np.percentile(e, 5, method="lower"), lambda e: np.unique(e, return_index=True)]
    for call in calls:
        with pytest.raises(TypeError):
            call(e)
    with pytest.raises(dn.ReadOnlyError, match="expression is read-only"):
        e.attrs["a"] = 1
    assert_same(np.asarray(e + 1), np.arange(1.0, 7))


def test_operators_and_numpys_functions_are_lazy_on_a_dataset():
    a = np.array([[1.0, 5], [7, 2]])
    ds = dn.asdataset(a)
    calls = [np.log, np.ravel, lambda x: x.T, lambda x: x - a[0], lambda x: a[0] - x, lambda x: 2 * x > x + 3]
    for func in calls:
        assert type(func(ds)) is dn.Expression
        assert_same(func(ds)[...], func(a))
    with pytest.raises(TypeError, match="change it with apply"):
        ds += 1
    e = ds.expr
    e += 1
    assert_same(e[...], ds[...] + 1)


def test_a_function_with_no_lazy_form_loads_what_is_stored_if_that_fits(pool, monkeypatch):
    a = np.array([[1.0, 5], [7, 2]])
    ds = pool.create_dataset("x", data=a)
    calls = [np.sinc, np.linalg.det, np.add.reduce, lambda x: np.kron(x, x), lambda x: np.sum(x, dtype="i4")]
    calls += [lambda x: np.sum(x, axis=0, out=np.empty(2)), lambda x: np.histogram(x, weights=a)[0]]
    for func in calls:
        assert_same(func(ds), func(a))
        assert_same(func(ds.T), func(a.T))
    for call in (lambda: np.sqrt(a, out=ds), lambda: np.copyto(ds, a), lambda: np.add.at(ds, 0, 1)):
        with pytest.raises(TypeError, match="cannot write to a dataset"):
            call()
    huge = dn.asdataset(np.broadcast_to(1.0, (1 << 25, 1 << 25)))
    for call in (np.asarray, np.sinc):
        with pytest.raises(MemoryError, match="loading 'array' takes 8"):
            call(huge)


def test_a_mask_is_never_dropped_in_silence():
    a = np.array([1.0, 5, 7])
    ds, masked = dn.asdataset(a), np.ma.masked_less(a, 3)
    assert repr(masked - ds) == repr(masked - a)
    with pytest.raises(TypeError, match="mask"):
        ds - masked


@pytest.mark.collective
def test_an_expression_reads_its_operands_when_it_is_computed(pool):
    x = pool.create_dataset("x", data=[1, 2, 3])
    e = (x.expr * 2).lazy[::-1]
    x.apply(lambda block: block / 2, dtype="f4")
    assert_same(e[...], np.array([3, 2, 1], "f4"))
    x.delete()
    with pytest.raises(dn.DatasetNotFoundError):
        e[0]


def test_repr_shows_the_formula(pool):
    raw, dark = (pool.create_dataset(name, (4, 5), "f4") for name in ("raw", "dark{}"))
    e = -np.log((raw.expr.lazy[1:, ::2] - 1) / np.ones(3)) * dark.expr.astype("u1").T.lazy[0, :3]
    formula = "-log((raw[1:, ::2] - 1) / array(3,)) * dark{}.astype(uint8).T[0, :3]"
    assert repr(e).startswith(f"<Expression {formula}: shape (3, 3), dtype float64")
    assert "&lt;" in (raw.expr < 1)._repr_html_()


def test_thousands_of_steps_work_or_are_refused_at_once(disk):
    x = disk.create_dataset("x", data=np.arange(6))
    e = x.expr
    for _ in range(3000):
        e = np.maximum(e + 1, e)
    shifted = x.expr
    for _ in range(2000):
        shifted = np.flip(shifted).lazy[None].lazy[0]
    x.load(np.arange(10, 16))
    assert_same(pickle.loads(pickle.dumps(e))[...], np.arange(3010, 3016))
    assert_same(e.copy("y")[...], np.arange(3010, 3016))
    assert_same(shifted[...], np.arange(10, 16))
    assert len(repr(e)) < 400
    with pytest.raises(ValueError, match="nests more than 100"):
        for _ in range(51):
            e = np.flip(e) + 1
    assert e[0] == pickle.loads(pickle.dumps(e))[0] > 3000


@pytest.mark.collective
def test_expressions_feed_exports_tables_and_loaders(disk, folder):
    a = values((30, 4), "f4")
    e = pickle.loads(
        pickle.dumps(disk.create_dataset("x", data=a, chunks=(4, 4), compression="zstd").expr * 2)
    )
    assert_same(e[[7, 2]], 2 * a[[7, 2]])
    e = disk["x"].expr * 2
    for extension in ("npy", "h5", "zarr"):
        e.T.export(folder / f"e.{extension}")
        assert_same(dn.open(folder / f"e.{extension}")[...], 2 * a.T)
    assert_same(dn.Table({"e": e}).where("any(e > 1)")["e"], 2 * a[(2 * a > 1).any(1)])
    for batch in dn.Loader(e, 8, shuffle=True, last="drop"):
        assert_same(batch["data"], 2 * a[batch.index])


@pytest.mark.collective
@pytest.mark.skipif(dn.mpi_size() == 1, reason="needs several ranks")
def test_ranks_must_build_the_same_expression(pool):
    x, odd = pool.create_dataset("x", data=np.arange(8.0)).expr, dn.mpi_rank() == 1
    for e in (x + odd, x - 1 if odd else x + 1, x + np.full(8, odd), np.pad(x, 1, constant_values=odd)):
        with pytest.raises((ValueError, dn.CollectiveError), match=r"different data|same collective calls"):
            e.copy("y")
        with pytest.raises((ValueError, dn.CollectiveError), match=r"different inputs|same collective calls"):
            x.map(np.add, "y", inputs=[e.lazy[:8]])


@pytest.mark.parametrize("use", [operator.add, lambda e, a: np.concatenate([e, a]).reshape(2, 3).sum(0)])
def test_an_expression_keeps_the_values_that_an_array_had(use):
    e, buffer = dn.asdataset(np.zeros(3)).expr, np.empty(3)
    live, lazy = e + dn.asdataset(buffer), []
    for value in (1, 2, 3):
        buffer[:] = value
        e = dn.asdataset(use(e, buffer)).expr
        lazy.append(e.map(lambda _, other: other, inputs=[buffer], dtype="f8"))
    buffer[:] = 9
    assert [each[0] for each in (e, live, *lazy)] == [6, 9, 1, 2, 3]


def test_an_operand_that_is_broadcast_or_a_file_is_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    e = dn.asdataset(np.zeros(3)).expr
    assert (e + np.broadcast_to(np.arange(3.0), (10**12, 3)))[-1].tolist() == [0, 1, 2]
    assert (e + np.load(tmp_path / "a.npy", mmap_mode="r"))._slot.get().inputs[1].origin()
