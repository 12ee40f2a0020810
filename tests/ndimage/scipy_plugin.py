"""A pytest plugin that runs SciPy's own tests of `ndimage` against our functions. See scripts/test-scipy.

Each function that both have is replaced by one that gives ours a dataset of small chunks, computes the result
in several blocks, and hands it back as SciPy would. A test that calls none of them is not counted.

If we raise, SciPy is asked too. If it also raises, the test gets that error, as it may look for its words.
Otherwise the test counts as refused. The run fails if any other test fails, or if 1 % are refused.
"""

import contextlib
import contextvars
import functools
import inspect
import math
import os
import random
import re
import threading
import warnings
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._graph import blocks
from dosna_like.base.grid import cut, whole
from dosna_like.ndimage import _boxes, _components, _distance, _measuring, _statistics

DIFFERENCES = {"test_gaussian_filter_float16": "we filter float16, which SciPy refuses"}
"""The tests that fail on purpose."""
WARNINGS = {
    "has a complex result": "promoting specified output dtype to complex",
    "suits it better": "It is recommended to use mode",
}
"""Words of our warnings, and those of SciPy's for the same cause."""

SHARED = {name: getattr(scipy.ndimage, name) for name in ndimage.__all__ if name in scipy.ndimage.__all__}
FLOAT_FOR_INTEGERS = re.compile(r"gaussian_|uniform_|(convolve|correlate)1d|sobel|prewitt|laplace")
within_ours = contextvars.ContextVar("within_ours", default=False)
"""Our own filters leave some blocks to SciPy."""
calls = Counter()
outcomes = {}
one_at_a_time = threading.Lock()  # Patches and the filters of warnings hold for all threads.


class Refused(BaseException):
    """A test that expects an error must not take this for it."""


def halves(shape):
    return tuple(max(1, -(-length // 2)) for length in shape)


def as_dataset(array):
    array = np.asarray(array)
    return dn.asdataset(array, chunks=tuple(max(1, length // 3) for length in array.shape))


def as_array(result):
    """An expression is read in parts, each of which is computed alone."""
    if type(result) is tuple:
        return tuple(map(as_array, result))
    if not isinstance(result, dn.Expression):
        return result
    values = np.empty(result.shape, result.dtype)
    for part in cut(whole(values.shape), halves(values.shape)):
        values[part] = result[part]
    return values


def in_small_tiles(shape):
    tile = halves(shape)
    return [
        mock.patch.object(_components, "_cuts", lambda *_: _components._Cuts(tile, tile)),
        mock.patch.object(_boxes, "compact_tile", lambda *_: tile),
        mock.patch.object(_measuring, "scan_blocks", lambda source, _: halves(source.layout.shape)),
        mock.patch.object(_statistics, "scan_blocks", lambda source, _: halves(source.layout.shape)),
        mock.patch.object(_distance, "THINNEST", 2),
        mock.patch.object(blocks, "SMALLEST", max(64, 2 * math.prod(shape))),
    ]


def by_us(name, given):
    """`given` has the arguments by name. Arrays that SciPy would fill become types, and are filled here."""
    if "input" not in given:
        return getattr(ndimage, name)(**given)
    x, targets = as_dataset(given.pop("input")), []
    given |= given.pop("kwargs", {})
    if name == "distance_transform_edt":
        wanted = {"distances": given.get("return_distances", True), "indices": given.get("return_indices")}
        targets = [given.pop(key, None) for key in wanted if wanted[key]]
        given = {key: value for key, value in given.items() if key not in wanted or value is not None}
        given |= {"dtype": float} if wanted["distances"] else {}
    elif isinstance(output := given.get("output"), np.ndarray):
        targets, given["output"] = [output], output.dtype
        if name == "affine_transform":
            given.setdefault("output_shape", output.shape)
    elif output is None and FLOAT_FOR_INTEGERS.match(name) and not is_complex(x, *given.values()):
        given["output"] = x.dtype
    with contextlib.ExitStack() as stack:
        for patch in in_small_tiles(x.shape):
            stack.enter_context(patch)
        found = as_array(getattr(ndimage, name)(x, **given))
    if not any(target is not None for target in targets):
        return found
    results = list(found) if type(found) is tuple else [found]
    for place, target in reversed(list(enumerate(targets))):
        if target is not None:
            if (target.shape, target.dtype) != (results[place].shape, results[place].dtype):
                raise ValueError("the result does not suit the array that is to hold it")
            target[...] = results.pop(place)
    return results[0] if results else None if name == "distance_transform_edt" else targets[0]


def is_complex(*values):
    return any(np.iscomplexobj(value) for value in values if not isinstance(value, type | np.dtype))


def replacement(name, theirs):
    @functools.wraps(theirs)
    def call(*args, **kwargs):
        if within_ours.get():
            return theirs(*args, **kwargs)
        calls[name] += 1
        token = within_ours.set(True)
        try:
            with one_at_a_time, warnings.catch_warnings(record=True, action="always") as caught:
                result = by_us(name, inspect.signature(theirs).bind(*args, **kwargs).arguments)
        except (TypeError, ValueError, MemoryError) as error:
            theirs(*args, **kwargs)
            raise Refused(f"{name}: {error}") from error
        finally:
            within_ours.reset(token)
        for words in (words for words in WARNINGS if any(words in str(each.message) for each in caught)):
            warnings.warn(WARNINGS[words], stacklevel=2)
        return result

    return call


def pytest_collection_modifyitems(items):
    """SciPy's decorators must see its own functions, so they are replaced only now."""
    ours = {theirs: replacement(name, theirs) for name, theirs in SHARED.items()}
    for name, theirs in SHARED.items():
        setattr(scipy.ndimage, name, ours[theirs])
    for parameters in (item.callspec.params for item in items if hasattr(item, "callspec")):
        parameters |= {key: ours.get(x, x) for key, x in parameters.items() if inspect.isfunction(x)}
    part, count = map(int, os.environ.get("TEST_SCIPY_SHARE", "1/1").split("/"))
    cases, chosen = defaultdict(list), set()
    for item in items:
        cases[item.function].append(item)
    for own in cases.values():  # Each test runs, with a share of its parameters.
        random.Random(own[0].name).shuffle(own)
        chosen.update(own[(part - 1) % len(own) :: count])
    items[:] = [item for item in items if item in chosen]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    before = calls.total()
    reason = DIFFERENCES.get(item.originalname)
    try:
        return (yield)
    except Refused as refusal:
        outcomes[item] = "refused", str(refusal)
        pytest.xfail(str(refusal))
    except (pytest.xfail.Exception, pytest.skip.Exception):
        raise
    except (Exception, pytest.fail.Exception):
        outcomes[item] = ("differ on purpose", reason) if reason else ("failed", None)
        if reason:
            pytest.xfail(reason)
        raise
    finally:
        if calls.total() > before:
            outcomes.setdefault(item, ("passed", None))


def is_acceptable():
    return 100 * sum(kind == "refused" for kind, _ in outcomes.values()) < len(outcomes)


def pytest_sessionfinish(session):
    if not is_acceptable():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    counts, write = Counter(kind for kind, _ in outcomes.values()), terminalreporter.write_line
    for (kind, reason), count in sorted(Counter(each for each in outcomes.values() if each[1]).items()):
        write(f"{count:4} {kind}: {reason}")
    write(
        f"{len(outcomes)} tests reached us: " + ", ".join(f"{n} {kind}" for kind, n in counts.most_common())
    )
    if not is_acceptable():
        write("FAILED: under 1 % may be refused")
