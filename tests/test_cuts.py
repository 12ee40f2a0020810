"""The cut language."""

import numpy as np
import pytest

import dosna_like as dn
from test_tables import ragged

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
        ("wave[0] > 1", "not part of the cut language"),
        ("ok) or (ok", "not one expression"),
        ("e < 9 ** 9 ** 9 ** 9", "cannot use the cut"),
        ("e < 1 << 99999999999", "not part of the cut language"),
        ("name == 'a' * 9999999999", "not part of the cut language"),
        pytest.param("ok or " * 2000 + "ok", "the limit is 10000", id="long"),
        pytest.param("not " * 150 + "ok", "deeper than the limit of 100", id="deep"),
        pytest.param("(" * 500 + "ok" + ")" * 500, "cannot use the cut", id="parentheses"),
    ],
)
def test_what_is_no_cut_raises_value_error(cut, words):
    with pytest.raises(ValueError, match=words):
        TABLE.where(cut)


def test_a_function_as_the_cut():
    assert TABLE.where(lambda c: (c["e"] > 25) & (c["geds.t0"].lengths > 2)).index.tolist() == [3]
    with pytest.raises(dn.CollectiveError, match="did you mean 'name'"):
        TABLE.where(lambda c: c["nam"] > 1)
    with pytest.raises(ValueError, match="one bool per row"):
        TABLE.where(lambda c: c["e"])
