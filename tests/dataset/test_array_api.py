"""How much of the Array API standard works without loading an array."""

import inspect
import re

import numpy as np
import pytest

import dosna_like as dn
from dosna_like._dataset.readable import ReadableArray
from dosna_like.testing._examples import outcome

standard = pytest.importorskip("array_api_strict")

WITHOUT_AN_ARRAY = r"arange|broadcast_shapes|empty|eye|r?fftfreq|full|isdtype|linspace|ones|zeros|.*array_.*"
NOT_LAZY = r"asarray|[fi]info|from_dlpack|meshgrid|unique_(all|inverse)|cholesky|cross|(slog)?det|eig.*|p?inv"
NOT_LAZY += r"|matrix_(power|rank)|solve|trace"
CALLS = {
    "astype": lambda f, x: f(x, "f4"),
    "broadcast_to": lambda f, x: f(x, (2, 4, 4)),
    "can_cast": lambda f, x: f(x, "f4"),
    "clip": lambda f, x: f(x, 0.3, 0.6),
    **dict.fromkeys(["concat", "stack"], lambda f, x: f([x, x])),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod", "expand_dims"], lambda f, x: f(x, axis=1)),
    **dict.fromkeys(["full_like", "repeat", "roll", "tile"], lambda f, x: f(x, 2)),
    "empty_like": lambda f, x: f(x).shape,
    "isin": lambda f, x: f(x > 0.5, [True]),
    "moveaxis": lambda f, x: f(x, 0, 1),
    "outer": lambda f, x: f(np.ravel(x), np.ravel(x)),
    "reshape": lambda f, x: f(x, (2, 8)),
    "searchsorted": lambda f, x: f(np.sort(x, None), x),
    "take": lambda f, x: f(x, np.array([2, 0]), axis=1),
    "take_along_axis": lambda f, x: f(x, np.argsort(x), axis=1),
    "tensordot": lambda f, x: f(x, x),
    "unique_values": lambda f, x: np.sort(f(x)),
    "where": lambda f, x: f(x > 0.5, x, 0),
}


def call(func, name, x):
    if name in CALLS:
        return CALLS[name](func, x)
    x = (x * 5).astype(int) if name.startswith("bitwise") else x
    return func(x, x) if getattr(func, "nin", 1) == 2 or name in ("matmul", "vecdot") else func(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_most_functions_equal_numpys_and_load_nothing(monkeypatch):
    array, working = np.random.default_rng(0).random((4, 4)), []
    monkeypatch.setattr(ReadableArray, "__array__", lambda *_, **__: pytest.fail("it was loaded"))
    for theirs, numpys in ((standard, np), (standard.linalg, np.linalg), (standard.fft, np.fft)):
        for name in (x for x in theirs.__all__ if inspect.isfunction(getattr(theirs, x))):
            if re.fullmatch(f"{WITHOUT_AN_ARRAY}|{NOT_LAZY}", name):
                continue
            found, expected = (
                call(getattr(numpys, name), name, x) for x in (dn.asdataset(array, chunks=3) * 1, array)
            )
            pairs = zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
            for own, other in pairs:
                (own,) = dn.compute(own)
                if isinstance(other, np.dtype):
                    assert own == other
                else:
                    np.testing.assert_allclose(own, other, 1e-10, 1e-14, err_msg=name, strict=True)
            working.append(name)
    assert len(working) >= 140
    assert outcome(lambda: np.linalg.inv(dn.asdataset(array) * 1)) is TypeError
