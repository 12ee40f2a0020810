"""Histograms of tables, against NumPy's."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._table import contents
from dosna_like.testing._examples import assert_same, seeds
from tests.support import counting_decodes, given_on_all_ranks, on_root
from tests.table.test_tables import ragged, write

collective = pytest.mark.collective
EDGES = [[0, 0.1, 0.1, 1, 3], np.linspace(0, 3, 31), [0, 1, 2], [-np.inf, 1, np.inf], [0, 1.1, 1.9, 3]]
RANGES = [(1, None), (7, None), (10, (0, 1)), (30, (-0.3, 2.7)), (4, (1, 1))]
BINS = st.sampled_from([*RANGES, *((edges, None) for edges in EDGES)])
KEYS = st.sampled_from([[-1, 3], [5, 10**12], [True, False], ["b", "aa", ""], [b"x", b"y"], [0.5, -2.0]])


@collective
@given_on_all_ranks(
    st.tuples(seeds, st.sampled_from(["f8", ">f4", "f4", "i8", "u1"]), BINS, st.sampled_from("fib"), KEYS), 2
)
def test_histograms_are_numpys(monkeypatch, case):
    monkeypatch.setattr(contents, "BLOCK_BYTES", 400)
    seed, dtype, (bins, limits), kind, keys = case
    random = np.random.default_rng(seed)
    x, k = (random.integers(0, 35, 200) / 10).astype(dtype), random.choice(keys, 200)
    w = {"f": random.random(200), "i": random.integers(-9, 9, 200), "b": random.random(200) < 0.5}[kind]
    rows = random.integers(0, 200, random.choice([0, 1, 300]))
    table = dn.Table({name: dn.asdataset(a, chunks=9) for name, a in dict(x=x, w=w, k=k).items()})[rows]
    x, k, w = x[rows], k[rows], w[rows] * 1
    for found, expected in zip(
        table.histogram("x", bins, limits), np.histogram(x, bins, limits), strict=True
    ):
        assert_same(found, expected)
    counts, edges, found = table.histogram("x", bins, limits, weights="w", by="k")
    assert_same(found, np.unique(k))
    limits = limits or (len(x) and (x.min(), x.max())) or None
    expected = [np.histogram(x[k == key], bins, limits, weights=w[k == key])[0] for key in found]
    np.testing.assert_allclose(counts, np.reshape(expected, (len(found), len(edges) - 1)), atol=1e-12)
    assert counts.dtype == w.dtype


@collective
@given_on_all_ranks(
    st.tuples(seeds, st.sampled_from(["f4", "f8", "i8"]), st.lists(BINS, min_size=1, max_size=3))
)
def test_histograms_of_several_columns_are_numpys(monkeypatch, case):
    monkeypatch.setattr(contents, "BLOCK_BYTES", 400)
    seed, dtype, axes = case
    random, (bins, limits) = np.random.default_rng(seed), zip(*axes, strict=True)
    columns = (random.integers(0, 35, (len(axes), random.choice([0, 200]))) / 10).astype(dtype)
    names, weights = list("xyz"[: len(axes)]), random.random(columns.shape[1])
    table = dn.Table(dict(zip(names, columns, strict=True)) | {"w": dn.asdataset(weights, chunks=9)})
    for given in ((bins, limits), (3, None)):
        counts, edges = table.histogram(names, *given)
        expected = np.histogramdd(columns.T, *given)
        assert_same(counts, expected[0])
        np.testing.assert_equal(edges, expected[1])
    counts, _, keys = table.histogram(names, edges, weights="w", by="w > 0.5")
    for own, rows in zip(counts, (weights > 0.5) == keys[:, None], strict=True):
        np.testing.assert_allclose(own, np.histogramdd(columns.T[rows], edges, weights=weights[rows])[0])


@collective
def test_values_that_are_not_finite_are_in_no_bin():
    table = dn.Table({"x": [np.nan, np.inf, -np.inf, 1e308, 0, 1], "w": [np.nan, np.inf, 1, 1, 2, 3]})
    assert table.histogram("x", 2, (0, 1), weights="w")[0].tolist() == [2, 3]


@collective
def test_expressions_and_ragged_columns():
    table = dn.Table({"e": ragged([[1, 2], [], [2]]), "id": ragged([[7, 8], [], [7]]), "w": [10, 20, 30]})
    edges = [0, 2, 4]
    assert table.histogram("e", edges, weights="w")[0].tolist() == [10, 40]
    assert table.histogram("e", edges, weights="e * w", by="id")[0].tolist() == [[10, 60], [0, 20]]
    assert table.histogram("max(e)", edges)[0].tolist() == [0, 2]
    assert table.histogram(lambda rows: rows["w"] / 10, edges, by="count(e) > 1")[0].tolist() == [
        [0, 2],
        [1, 0],
    ]
    with pytest.raises(ValueError, match="not finite; pass range="):
        table.histogram("max(e)")
    with pytest.raises(ValueError, match="rows differ in length"):
        table.histogram("e", edges, weights="e[e > 1]")
    with pytest.raises(TypeError, match="needs numbers as its weights, not str"):
        table.histogram("e", weights="'text'")
    with pytest.raises(TypeError, match="add an array to the table with with_columns"):
        table.histogram("e", weights=np.ones(3))
    with pytest.raises(ValueError, match="would need all the data at once"):
        table.histogram("e", "auto")
    with pytest.raises(MemoryError):
        table.histogram("e", 10**13)


@collective
def test_one_pass_gives_the_same_bits_on_any_ranks(folder, monkeypatch):
    monkeypatch.setattr(contents, "BLOCK_BYTES", 8000)
    data = np.random.default_rng(0).random((2, 10_000))
    path = on_root(
        lambda: write(folder / "a.h5", dict(x=data[0], w=data[1]), chunks=(500,), compression="gzip")
    )
    arguments = dict(column="x", bins=5, range=(0, 1), weights="x * w", by="x > 0.3")
    with counting_decodes() as decodes:
        counts = dn.Table.open(path).histogram(**arguments)[0]
    assert decodes == [40]
    assert_same(counts, dn.Table.open(path, comm="self").histogram(**arguments)[0])


def test_keys_that_are_known_without_reading_them(tmp_path):
    write(tmp_path / "hit.lh5", {f"ch{n}/hit/energy": np.arange(20.0) * n for n in (1000, 1001)})
    hits = dn.Table.open(tmp_path / "hit*.lh5", "ch100[01]/hit")[["energy", "group"]]
    table = dn.Table.concat([hits[::3], dn.Table(hits[1::3].read()), hits[2::3]])
    assert_same(table.histogram("energy", by="group")[0], hits.histogram("energy", by="group")[0])
