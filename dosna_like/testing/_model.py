"""A stateful test: any sequence of calls leaves a pool equal to a dict of NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from dosna_like._base.grid import Array, Shape
from dosna_like._comm.helpers import mpi_barrier, mpi_rank, mpi_size
from dosna_like._dataset import Pool
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, seeds, values
from dosna_like.testing._lockstep import SEEDED, lockstep

_names = st.sampled_from(["a", "b.c"])
_compressions = st.sampled_from(_examples.COMPRESSIONS)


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
        names = list(self.pool)
        for name in names:
            self.pool.del_dataset(name)

    def delete(self, name: str) -> None:
        self.pool.del_dataset(name)
        del self.arrays[name]

    def create(self, name: str, shape: Shape, dtype: Any, seed: int, options: dict[str, Any]) -> None:
        self.fills[name], self.attrs[name] = values((), dtype, seed) if seed % 2 else np.zeros((), dtype), {}
        self.arrays[name] = np.full(shape, self.fills[name], dtype)
        self.pool.create_dataset(
            name, shape, dtype, fillvalue=self.fills[name][()], overwrite=True, **options
        )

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


def check_against_model(pool: Pool, examples: int) -> None:
    """Collective."""
    model = Model(pool)
    limits = settings(SEEDED, max_examples=examples, stateful_step_count=15)
    lockstep(model.step, lambda call: run_state_machine_as_test(_machine(model, call), settings=limits))


def _machine(model: Model, call: Callable[..., None]) -> type[RuleBasedStateMachine]:
    def pick(data: st.DataObject) -> tuple[str, Shape]:
        name = data.draw(st.sampled_from(sorted(model.arrays)))
        return name, model.arrays[name].shape

    def layout(data: st.DataObject, shape: Shape) -> dict[str, Any]:
        return {"chunks": data.draw(_examples.tiles(shape)), "compression": data.draw(_compressions)}

    class Machine(RuleBasedStateMachine):
        @initialize(data=st.data())
        def begin(self, data: st.DataObject) -> None:
            call("restart")
            self.create(data)

        @rule(data=st.data())
        def create(self, data: st.DataObject) -> None:
            shape, dtype = data.draw(_examples.shapes()), data.draw(st.sampled_from(_examples.TYPES))
            call("create", data.draw(_names), shape, dtype, data.draw(seeds), layout(data, shape))

        @rule(data=st.data(), seed=seeds)
        def write_and_read(self, data: st.DataObject, seed: int) -> None:
            name, shape = pick(data)
            call("write", name, data.draw(_examples.indices(shape)), seed)
            call("read", name, data.draw(_examples.indices(shape)))

        @rule(data=st.data(), seed=seeds)
        def load(self, data: st.DataObject, seed: int) -> None:
            call("load", pick(data)[0], seed)

        @rule(data=st.data())
        def clear(self, data: st.DataObject) -> None:
            call("clear", pick(data)[0])

        @rule(data=st.data(), target_name=_names)
        def copy(self, data: st.DataObject, target_name: str) -> None:
            name, shape = pick(data)
            call("copy", name, target_name, layout(data, shape))

        @rule(data=st.data(), shift=st.integers(1, 4))
        def roll(self, data: st.DataObject, shift: int) -> None:
            name, shape = pick(data)
            call("roll", name, shift, data.draw(_examples.tiles(shape)))

        @rule(data=st.data(), key=_names, value=st.integers(-9, 9) | st.sampled_from(["", "µm", 1.5]))
        def annotate(self, data: st.DataObject, key: str, value: Any) -> None:
            call("annotate", pick(data)[0], key, value)

        @rule(data=st.data())
        def delete_one_of_two(self, data: st.DataObject) -> None:
            if len(model.arrays) > 1:
                call("delete", pick(data)[0])

    return Machine
