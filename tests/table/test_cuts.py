"""The cut language."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from tests.support import given_on_all_ranks
from tests.table.test_tables import ragged

pytestmark = pytest.mark.collective
TABLE = dn.Table(
    {
        "e": np.array([10.0, 30, np.nan, 50]),
        "n": np.array([0, 1, 2, 3], "u1"),
        "ok": np.array([True, False, True, True]),
        "name": np.array([b"a", "é".encode(), b"", b"a"]),
        "geds.t0": ragged([[], [1, 9], [7], [2, 3, 4]]),
        "deep": ragged([[[1], []], [], [[5, 6], [7]], [[0]]]),
        "wave": np.arange(8).reshape(4, 2),
    }
)


@pytest.mark.parametrize(
    ("cut", "rows"),
    [
        ("e > 25", [1, 3]),
        ("10 <= e < 50", [0, 1]),
        ("ok", [0, 2, 3]),
        ("not ok or n == 0", [0, 1]),
        ("(e > 25) & ~ok | (n == 2)", [1, 2]),
        ("ok and\n e / 10 - n ** 2 // 2 >= 1", [0, 3]),
        ("n % 2 == 1 and -e < -40", [3]),
        ("n & 2 != 0", [2, 3]),
        ("n < 300 and n > -1", [0, 1, 2, 3]),
        ("n in (1, 3)", [1, 3]),
        ("n not in [1, 3]", [0, 2]),
        ("n in []", []),
        ("name == 'é' or name in ('', 'b')", [1, 2]),
        ("isnan(e) or abs(sqrt(e) - 7) < 0.1 or log10(e) == 1", [0, 2, 3]),
        ("any(geds.t0 < 5)", [1, 3]),
        ("all(geds.t0 < 5)", [0, 3]),
        ("any(geds.t0 > n + 4)", [1, 2]),
        ("9 in geds.t0", [1]),
        ("sum(geds.t0) == 0", [0]),
        ("count(geds.t0) == 2", [1]),
        ("count(geds.t0 > 2) == 2 and sum(geds.t0 > 2) == 2", [3]),
        ("any(deep > 5)", [2]),
        ("any(sum(deep) > 10)", [2]),
        ("all(wave > 2)", [2, 3]),
        ("max(geds.t0) > 4", [1, 2]),
        ("min(geds.t0) < 5", [1, 3]),
        ("isnan(max(geds.t0))", [0]),
        ("max(e, 40) == 40 and min(n, 1) == 1", [1]),
        ("geds.t0[0] < 5", [1, 3]),
        ("geds.t0[-1] & 1 == 1", [1, 2]),
        ("geds.t0[2] != 4", [0, 1, 2]),
        ("count(geds.t0) == 0 or geds.t0[0] == 7", [0, 2]),
        ("geds.t0[n] == 9", [1]),
        ("sum(geds.t0[geds.t0 > 2]) == 7", [2, 3]),
        ("sum(geds.t0[1:]) == 7", [3]),
        ("wave[1] == 3", [1]),
        ("deep[0][1] == 6", [2]),
        ("sum(deep)[0] == 11", [2]),
        ("n >> 1 & 1 == 1 and 1 << n > 4", [3]),
        ("mean(geds.t0) > 4 or mean(wave) == 0.5", [0, 1, 2]),
        ("wave[argmin(geds.t0)] == 2 or argmax(deep) == 2", [1, 2]),
        ("where(ok, e, -n) < 20 and where(n > 0, name, 'b') != 'a'", [0, 1]),
        ("sum(where(geds.t0 > 2, geds.t0, 100)) == 107", [3]),
        ("is_null(e) or is_null(geds.t0[0])", [0, 2]),
        ("fill_null(e, 0) < 20 and fill_null(geds.t0[1], -1) < 0", [0, 2]),
        ("True", [0, 1, 2, 3]),
    ],
)
def test_cuts(cut, rows):
    assert TABLE.where(cut).index.tolist() == rows


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        ("geds.t0 < 5", r"wrap that part in any\(...\) or all\(...\)"),
        ("any(e > 1)", "need a ragged column"),
        ("nam == 'a'", "did you mean 'name'"),
        ("sqr(e) > 1", "did you mean 'sqrt'"),
        ("e + 1", "not true or false"),
        ("e > 25 & n < 2", "bind more tightly"),
        ("e = 1", "cannot use the cut"),
        ("", "cannot use the cut"),
        ("name > 1", "compares text with a number"),
        ("any(geds.t0 > wave)", "rows differ in length"),
        ("__import__('os').getpid() > 0", "not part of the cut language"),
        ("e.__class__ == 1", "no column"),
        ("[x for x in e]", "not part of the cut language"),
        ("(lambda: ok)()", "not part of the cut language"),
        ("wave[2] > 1", "index 2 is out of bounds for rows of 2 values"),
        ("wave[::2] > 1", "not part of the cut language"),
        ("wave > 1", r"wrap that part in any"),
        ("e[0] > 1", "brackets need a ragged column"),
        ("geds.t0[0.5] > 1", "brackets take an integer"),
        ("any(geds.t0[deep > 1] > 1)", "masks of this depth"),
        ("max(name) > 1", "need a ragged column"),
        ("where(n, 1, 2) > 1", "needs true or false as its first argument"),
        ("where(ok, name, 2) > 1", "compares text with a number"),
        ("ok) or (ok", "not one expression"),
        ("e < 9 ** 9 ** 9 ** 9", "cannot use the cut"),
        ("e < 1 << 99999999999", "beyond 128 bits"),
        ("name == 'a' * 9999999999", "not part of the cut language"),
        pytest.param("ok or " * 2000 + "ok", "the limit is 10000", id="long"),
        pytest.param("not " * 150 + "ok", "deeper than the limit of 100", id="deep"),
        pytest.param("(" * 500 + "ok" + ")" * 500, "cannot use the cut", id="parentheses"),
    ],
)
def test_what_is_no_cut_raises_value_error(cut, words):
    with pytest.raises(ValueError, match=words):
        TABLE.where(cut)


@pytest.mark.parametrize(
    ("cut", "given", "rows"),
    [
        ("e > v", 25, [1, 3]),
        ("name == v", "é", [1]),
        ("n in v", {3, 1, -1}, [1, 3]),
        ("n not in v", range(2), [2, 3]),
        ("n in v", [], []),
        ("name in v", ["a", "long"], [0, 3]),
        ("any(geds.t0 in v)", np.array([7, 9], "u8"), [1, 2]),
        ("e > v[n]", [5, 35, 0, 45], [0, 3]),
        ("v[geds.t0[0]] > 1", {1: 0.5, 7: 1.5, 2: 2.5}, [2, 3]),
        ("e > v", np.array(25), [1, 3]),
        ("v[name] > 1", {"a": 1, "é": 2, "": 3}, [1, 2]),
    ],
)
def test_variables(cut, given, rows):
    assert TABLE.where(cut, {"v": given}).index.tolist() == rows


@pytest.mark.parametrize(
    ("cut", "variables", "words"),
    [
        ("e > n", {"n": 1}, "both a column and a variable"),
        ("e > v", {"v": np.zeros(4)}, "with_columns"),
        ("e > v[n]", {"v": {0: 1}}, "v has no entry for"),
        ("e > leest", {"least": 1}, "did you mean 'least'"),
        ("e > v", {"v": print}, "must be a number, text, or a flat collection"),
        ("n in v", {"v": [1, "a"]}, "must be a number, text, or a flat collection"),
        ("name == v * 9999999999", {"v": "a"}, "arithmetic on text"),
    ],
)
def test_variables_that_do_not_fit(cut, variables, words):
    with pytest.raises((ValueError, TypeError), match=words):
        TABLE.where(cut, variables)


def test_names_that_python_would_normalise():
    micro, mu = "\u00b5", "\u03bc"
    table = dn.Table(
        {f"drift_{micro}s": [1, 2], f"{micro}.t_{mu}": [1, 2], f"a{micro}": [1, 2], f"a{mu}": [2, 1]}
    )
    for name in (f"drift_{micro}s", f"drift_{mu}s", f"{micro} . t_{micro}", f"a{micro}", f"3 - a{mu}"):
        assert table.where(f"'é' != 'e' and\n {name} > v{micro}", {f"v{micro}": 1}).index.tolist() == [1]


def test_large_integers_stay_exact():
    table = dn.Table(
        {"t": ragged([[2**62 + 1], [], [2**62]]), "id": np.array([2**63 - 1, 2**63 - 2, 0], "u8")}
    )
    assert table.where(f"t[0] == {2**62 + 1}").index.tolist() == [0]
    assert table.where("id in v", {"v": [-1, 2**63 - 2]}).index.tolist() == [1]
    with pytest.raises(ValueError, match="too large for floats"):
        table.with_columns(first="t[0]")["first"]


def _nan_if_empty(function):
    return lambda row: function(row) if row else np.nan


BY_PYTHON = {
    "min(x)": _nan_if_empty(min),
    "max(x) * 2 + 1": _nan_if_empty(lambda row: max(row) * 2 + 1),
    "mean(x)": _nan_if_empty(lambda row: sum(row) / len(row)),
    "argmin(x)": _nan_if_empty(np.argmin),
    "argmax(sqrt(x))": _nan_if_empty(lambda row: np.argmax([np.nan if each < 0 else each for each in row])),
    "x[-1] / 2": _nan_if_empty(lambda row: row[-1] / 2),
    "x[1] > 0": lambda row: len(row) > 1 and row[1] > 0,
    "x[x > 0]": lambda row: [each for each in row if each > 0],
    "x[1:-1]": lambda row: row[1:-1],
    "x[-2:]": lambda row: row[-2:],
    "x - min(x)": lambda row: [each - min(row) for each in row],
    "x[x > 0][0]": lambda row: next((each for each in row if each > 0), np.nan),
    "count(x[x == max(x)] >> 1 != 99)": lambda row: row.count(max(row, default=0)),
}


@given_on_all_ranks(st.lists(st.lists(st.integers(-3, 3), max_size=4), max_size=6))
def test_expressions_on_ragged_rows_agree_with_python(rows):
    table = dn.Table({"x": ragged(rows)})
    for text, function in BY_PYTHON.items():
        np.testing.assert_equal(table.with_columns(y=text)["y"].tolist(), list(map(function, rows)), text)


def test_a_function_as_the_cut():
    assert TABLE.where(lambda c: (c["e"] > 25) & (c["geds.t0"].lengths > 2)).index.tolist() == [3]
    with pytest.raises(dn.CollectiveError, match="did you mean 'name'"):
        TABLE.where(lambda c: c["nam"] > 1)
    with pytest.raises(ValueError, match="one bool per row"):
        TABLE.where(lambda c: c["e"])


SMALL = {"wf": np.array([[999, 1100]], "u2"), "baseline": np.array([1000], "u2"), "ok": np.array([True])}
SMALL |= {
    "n": np.array([200], "u1"),
    "m": np.array([-128], "i1"),
    "hits": dn.Ragged(np.array([3, 9], ">u4"), [0, 2]),
}
SMALL |= {"t": np.array([2**63 + 5], "u8"), "ts": dn.Ragged(np.array([2**63, 1], ">u8"), [0, 2])}


@pytest.mark.parametrize(
    ("text", "value", "dtype"),
    [
        ("max(wf - baseline)", 100, "i8"),
        ("min(wf - baseline)", -1, "i8"),
        ("abs(wf[0] - baseline)", 1, "i8"),
        ("sum(wf) - 3000", -901, "i8"),
        ("sum(hits - n)", -388, "i8"),
        ("(hits - 10)[0]", -7, "f8"),
        ("hits[0] - hits[1]", -6, "f8"),
        ("n + n", 400, "i8"),
        ("n * 300 // -7", -8572, "i8"),
        ("n ** 4 + 2 ** (n // 5)", 200**4 + 2**40, "i8"),
        ("-n", -200, "i8"),
        ("abs(m)", 128, "i8"),
        ("n << 8", 51200, "i8"),
        ("1 << n // 5", 2**40, "i8"),
        ("m >> 1", -64, "i8"),
        ("~n", -201, "i8"),
        ("~n & 0xFF", 55, "i8"),
        ("n & ~8 | 0x100", 448, "i8"),
        ("min(n, -1) + max(n, 300)", 299, "i8"),
        ("ok + ok + (n > 1) - 4 * ok", -1, "i8"),
        ("~ok | ok * ok", True, "?"),
        ("sqrt(n)", 200**0.5, "f8"),
        ("wf[0]", 999, "u2"),
        ("t - n + 1", 2**63 - 194, "u8"),
        ("t + m", 2**63 - 123, "u8"),
        ("t - (n + n) + -1", 2**63 - 396, "u8"),
        ("t & ~1", 2**63 + 4, "u8"),
        ("t >> (n - 138)", 2, "u8"),
        ("t / m", -(2.0**56), "f8"),
        ("sum(ts)", 2**63 + 1, "u8"),
    ],
)
def test_integer_arithmetic_has_64_bits(text, value, dtype):
    table = dn.Table(SMALL)
    found = table.with_columns(y=text)["y"]
    assert (found.tolist(), found.dtype) == ([value], dtype)
    assert len(table.where(f"({text}) == v", {"v": value})) == 1


def test_histograms_and_variables_compute_in_64_bits_too():
    table = dn.Table(SMALL)
    assert table.histogram("wf - baseline", [-5, 0, 200], weights="-n")[0].tolist() == [-200, -200]
    for value in (np.uint8(201), np.uint64(201), np.array(201, "u2")):
        assert len(table.where("n - v == -1", {"v": value})) == 1
        assert len(table.where("n - v[0] == -1", {"v": np.array([value])})) == 1


@pytest.mark.parametrize("cut", ["t * m < 0", "t % -3 == 0", "t // 2**62 + m < 0", "m - t < 0"])
def test_uint64_with_a_negative_number_is_refused_where_it_would_wrap(cut):
    with pytest.raises(ValueError, match="a column is uint64, but meets a negative number"):
        dn.Table(SMALL).where(cut)
