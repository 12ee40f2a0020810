"""A call resumes only with the function that it began with."""

import functools
import sys
import textwrap
import threading
import types

import numpy as np
import pytest

import dosna_like as dn
from dosna_like._execute.fingerprint import fingerprint
from dosna_like.testing._examples import assert_same
from tests.support import run

CALLS = {
    "map": lambda pool, func, how: pool["x"].map(func, "y", resume=how),
    "apply": lambda pool, func, how: pool["x"].apply(func, resume=how),
    "lazy map": lambda pool, func, how: (pool["x"].map(func, dtype="i8") + 0).copy("y", resume=how),
    "generate": lambda pool, func, how: pool.generate(
        "y", 40, "i8", lambda region: func(np.r_[region]), chunks=2, resume=how
    ),
}


def scaled(factor, block):
    assert block[-1] < 39 or factor > 2
    return factor * block


@pytest.mark.collective
@pytest.mark.parametrize("call", CALLS)
def test_a_changed_function_is_refused_unless_it_is_trusted(pool, call):
    pool.create_dataset("x", data=np.arange(40), chunks=2)
    for _ in range(2):  # The same function, made anew, gets as far as its fault.
        with pytest.raises(dn.CollectiveError):
            CALLS[call](pool, functools.partial(scaled, 2), True)
    with pytest.raises(ValueError, match=r"the function changed.*resume='trust'"):
        CALLS[call](pool, functools.partial(scaled, 3), True)
    factors = CALLS[call](pool, functools.partial(scaled, 3), "trust")[1:] / np.arange(1, 40)
    assert set(factors) <= {2, 3} and factors[-1] == 3 and (call == "lazy map" or 2 in factors)


@pytest.mark.collective
def test_other_options_of_the_result_are_refused(disk):
    x, failing = disk.create_dataset("x", data=np.arange(40), chunks=2), functools.partial(scaled, 2)
    with pytest.raises(dn.CollectiveError):
        x.map(failing, "y", resume=True)
    for change, word in [({"geometry": dn.Geometry("x")}, "attributes"), ({"maxshape": (None,)}, "maxshape")]:
        with pytest.raises(ValueError, match=f"the {word} changed"):
            x.map(failing, "y", resume="trust", **change)
    with pytest.raises(ValueError, match="resume must be True, False or 'trust'"):
        x.map(failing, "y", resume="yes")
    assert_same(x.map(np.negative, "y")[:], -np.arange(40))


def defined(code, value, monkeypatch):
    helpers, module = types.ModuleType("helpers"), types.ModuleType("program")
    exec(f"GAIN = {value}\ndef gain(b): return b * GAIN\ndef one(b): return b", vars(helpers))
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    exec("import functools, threading, numpy as np\n" + code.replace("#", str(value)), vars(module))
    return fingerprint(module.f)


@pytest.mark.parametrize(
    "code",
    [
        "def f(b): return b + #",
        "def f(b): return [x + # for x in b]",
        "def f(b, gain=#): return b * gain",
        "def f(b, *, gain=#): return b * gain",
        "f = (lambda gain: lambda b: b * gain)(#)",
        "f = functools.partial(np.add, #)",
        "f = functools.partial(np.clip, a_min=0, a_max=#)",
        "G = #\ndef f(b): return b * G",
        "G = {'a': [1, {#}]}\ndef f(b): return (lambda: G)()",
        "G = np.ones(10**6); G[54321] = #\ndef f(b): return b * G",
        "def g(b): return f(b) * #\ndef f(b): return g(b)",
        "import helpers\ndef f(b): return helpers.gain(b)",
        "def f(b):\n from helpers import gain\n return gain(b)",
        "class C:\n def __call__(self, b): return self.g(b)\n def g(self, b): return b + #\nf = C()",
        "class C:\n def g(self, b): return b\nc = C(); c.lock = threading.Lock(); c.gain = #; f = c.g",
        "class B:\n G = #\nclass C(B):\n @staticmethod\n def g(b): return b * C.G\nf = C.g",
        "import dataclasses\n@dataclasses.dataclass\nclass C: g = #\nc = C()\ndef f(b): return b * c.g",
        "@functools.cache\ndef g(): return #\ndef f(b): return b * g()",
        "@np.errstate(all='ignore')\ndef f(b): return b / #",
        "f = np.vectorize(lambda x: x + #)",
        "r = np.random.default_rng(#)\ndef f(b): return r.random(b.shape)",
        "import numba\n@numba.njit\ndef f(b): return b + #",
        "import dosna_like as dn\nd = dn.asdataset(np.ones(3)).expr * #\ndef f(b): return d[0]",
        "import dosna_like as dn\nd = dn.asdataset(np.full(3, #))\ndef f(b): return d[0]",
    ],
)
def test_all_that_a_function_uses_counts(code, monkeypatch):
    first, again, other = (defined(code, value, monkeypatch) for value in (2, 2, 3))
    assert first == again != other


@pytest.mark.parametrize(
    "code",
    [
        "def f(b):\n '''Version #.'''\n return b",
        "exec('\\n' * # + 'def f(b): return b')",
        "UNUSED = #\ndef f(b): return b",
        "import helpers\ndef f(b): return helpers.one(b)",
    ],
)
def test_what_a_function_does_not_use_does_not_count(code, monkeypatch):
    assert defined(code, 2, monkeypatch) == defined(code, 3, monkeypatch)


def test_a_stored_dataset_counts_by_its_version(disk):
    flat, lock = disk.create_dataset("flat", data=np.ones(4)), threading.Lock()
    before = fingerprint(lambda: (flat, disk, lock))
    assert fingerprint(lambda: (flat, disk, lock)) == before
    flat.load(np.zeros(4))
    assert fingerprint(lambda: (flat, disk, lock)) != before


def test_another_run_of_a_program_has_the_same_fingerprint():
    code = """
        import enum, importlib.util, logging, pathlib, re, scipy.ndimage
        from dosna_like._execute.fingerprint import fingerprint

        Kind, log = enum.Enum("Kind", "a b"), logging.getLogger("mine")
        words, pattern, model = {"dark", "flat", "frame", "mask"}, re.compile("a+"), None
        if importlib.util.find_spec("torch"):
            import torch
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2))

        def f(block, out=sys.stdout, path=pathlib.Path("x")):
            log.info(Kind.a, pattern, words, model, block in {"x", "y", "z"})
            return scipy.ndimage.median_filter(np.sqrt(block), 3)

        print(fingerprint(f))
        if model:
            model[0].weight.data[0, 0, 0, 0] += 1
        words.pop() if model is None else None
        print(fingerprint(f))
    """
    one, other = (run(textwrap.dedent(code), env={"PYTHONHASHSEED": seed}).stdout.split() for seed in "12")
    assert one[0] == other[0] != one[1]
