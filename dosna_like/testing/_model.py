"""A stateful test: any sequence of calls leaves a pool equal to a dict of NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dosna_like._comm.helpers import mpi_barrier, mpi_rank, mpi_size
from dosna_like._dataset import Pool
from dosna_like.base.grid import Array, Shape
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, seeds, values
from dosna_like.testing._lockstep import SEEDED, lockstep

_names = st.sampled_from(["a", "b.c"])
_STEPS = 16


class Model:
    """Each method is collective, and does one thing to the pool and to the arrays."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.arrays: dict[str, Array] = {}
        self.fills: dict[str, Array] = {}
        self.attrs: dict[str, dict[str, Any]] = {}

    def step(self, action: str, *arguments: Any) -> None:
        getattr(self, action)(*arguments)
        mpi_barrier()
        assert list(self.pool) == sorted(self.arrays)
        for name, array in self.arrays.items():
            assert_same(self.pool[name][...], array)
            assert dict(self.pool[name].attrs) == self.attrs[name]

    def restart(self) -> None:
        self.arrays.clear()
        for name in list(self.pool):
            self.pool.del_dataset(name)

    def delete(self, name: str) -> None:
        self.pool.del_dataset(name)
        del self.arrays[name]

    def create(self, name: str, shape: Shape, dtype: Any, seed: int, options: dict[str, Any]) -> None:
        fill = values((), dtype, seed) if seed % 2 else np.zeros((), dtype)
        self.arrays[name], self.fills[name], self.attrs[name] = np.full(shape, fill, dtype), fill, {}
        self.pool.create_dataset(name, shape, dtype, fillvalue=fill[()], overwrite=True, **options)

    def read(self, name: str, index: Any) -> None:
        assert_same(outcome(lambda: self.pool[name][index]), outcome(lambda: self.arrays[name][index]))

    def write(self, name: str, index: Any, seed: int) -> None:
        array = self.arrays[name]
        shape = getattr(outcome(lambda: array[index]), "shape", ())
        value = values(shape[seed % 3 :] if isinstance(shape, tuple) else (), array.dtype, seed)
        expected = outcome(lambda: array.__setitem__(index, value))
        if mpi_rank() == seed % mpi_size():
            assert outcome(lambda: self.pool[name].__setitem__(index, value)) is expected

    def load(self, name: str, seed: int) -> None:
        array = self.arrays[name] = values(self.arrays[name].shape, self.arrays[name].dtype, seed)
        root = seed % mpi_size() if seed % 3 else None
        self.pool[name].load(array if root in (None, mpi_rank()) else None, root=root)

    def clear(self, name: str) -> None:
        self.arrays[name][...] = self.fills[name]
        self.pool[name].clear()

    def copy(self, name: str, target: str, options: dict[str, Any]) -> None:
        self.arrays[target], self.attrs[target] = self.arrays[name].copy(), dict(self.attrs[name])
        self.fills[target] = self.fills[name]
        self.pool[name].copy(target, overwrite=True, **options)

    def roll(self, name: str, shift: int, blocks: Shape) -> None:
        axes = tuple(range(len(blocks)))
        if axes:
            roll = functools.partial(np.roll, shift=shift, axis=axes)
            self.arrays[name] = roll(self.arrays[name])
            self.pool[name].apply(roll, halo=[(shift, 0)] * len(axes), boundary="wrap", blocks=blocks)

    def annotate(self, name: str, key: str, value: Any) -> None:
        self.pool[name].attrs[key] = self.attrs[name][key] = value


def _layouts(shape: Shape) -> st.SearchStrategy[dict[str, Any]]:
    compressions = st.sampled_from(_examples.COMPRESSIONS)
    return st.fixed_dictionaries({"chunks": _examples.tiles(shape), "compression": compressions})


@st.composite
def _calls(draw: st.DrawFn, arrays: dict[str, Array]) -> list[tuple[Any, ...]]:
    """The next calls of a model that has these arrays, each as a method's name and its arguments."""
    actions = ["write", "create", "load", "clear", "copy", "roll", "annotate", "delete"]
    action = draw(st.sampled_from(actions)) if arrays else "create"
    name = draw(_names if action == "create" else st.sampled_from(sorted(arrays)))
    shape = draw(_examples.shapes()) if action == "create" else arrays[name].shape
    arguments: dict[str, list[st.SearchStrategy[Any]]] = {
        "create": [st.just(shape), st.sampled_from(_examples.TYPES), seeds, _layouts(shape)],
        "write": [_examples.indices(shape), seeds],
        "load": [seeds],
        "copy": [_names, _layouts(shape)],
        "roll": [st.integers(1, 4), _examples.tiles(shape)],
        "annotate": [_names, st.integers(-9, 9) | st.sampled_from(["", "µm", 1.5])],
    }
    call = action, name, *map(draw, arguments.get(action, []))
    return [call, ("read", name, draw(_examples.indices(shape)))] if action == "write" else [call]


def check_against_model(pool: Pool, examples: int) -> None:
    """Collective."""
    model = Model(pool)

    @settings(SEEDED, max_examples=examples)
    @given(data=st.data())
    def drive(on_all_ranks: Callable[..., None], data: st.DataObject) -> None:
        on_all_ranks("restart")
        for _ in range(_STEPS):
            for call in data.draw(_calls(model.arrays)):
                on_all_ranks(*call)

    lockstep(model.step, drive)
