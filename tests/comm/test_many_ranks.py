"""More ranks than the tree of an exchange has branches. They are threads, so dozens of them cost little."""

import operator
import pickle
import queue
import threading
from collections import defaultdict, deque
from concurrent.futures import Future
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._comm import Group, choice
from dosna_like._comm.routing import all_to_all, in_turn, running_total
from dosna_like.ndimage import _components
from dosna_like.testing._examples import assert_same


class Queues:
    """One rank's transport, which counts the bytes that it sends."""

    mpi = comm = None

    def __init__(self, rank, size, messages, notes):
        self.rank, self.size, self.sent, self._messages, self._notes = rank, size, 0, messages, notes

    def connect(self):
        return lambda: True

    meet = connect

    def send(self, payload, rank):
        self.sent += len(payload)
        self._messages[self.rank][rank].put(payload)
        return lambda: True

    def receive(self, rank):
        while True:
            try:
                return self._messages[rank][self.rank].get(timeout=0.05)
            except queue.Empty:
                yield

    def post(self, rank, tag, note):
        self.sent += len(pickle.dumps(note))
        self._notes[rank, tag].append(note)

    def notes(self, tag):
        while waiting := self._notes[self.rank, tag]:
            yield waiting.popleft()


def on_ranks(size, program):
    """What `program(group)` gives on each rank."""
    messages, notes = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)], defaultdict(deque)
    own, results = threading.local(), [Future() for _ in range(size)]

    def run(rank):
        own.group = Group(Queues(rank, size, messages, notes))
        try:
            results[rank].set_result(program(own.group))
        except BaseException as error:
            results[rank].set_exception(error)

    with mock.patch.object(choice, "_default", lambda _: getattr(own, "group", choice.ALONE)):
        for rank in range(size):
            threading.Thread(target=run, args=[rank], daemon=True).start()
        return [result.result(timeout=120) for result in results]


@pytest.mark.parametrize("size", [2, 6, 27])
def test_values_reach_the_right_ranks_in_order(size):
    def program(group):
        rank, everyone = group.rank, range(size)
        with group.collective("routing"):
            assert group.share(rank // 3) == [other // 3 for other in everyone]
            assert group.fold([rank], operator.add) == group.collect(rank, list) == [*everyone]
            assert running_total(group, rank) == (sum(range(rank)), sum(everyone))
            arrived = all_to_all(group, {other: (rank, other) for other in everyone if (rank + other) % 3})
            assert list(arrived.items()) == [(n, (n, rank)) for n in everyone if (rank + n) % 3]
            return in_turn(group, [], lambda so_far: [*so_far, rank])

    assert on_ranks(size, program) == [None] * (size - 1) + [[*range(size)]]


@pytest.mark.parametrize("culprit", [0, 7, 26])
def test_a_mistake_anywhere_in_the_tree_is_raised_on_every_rank(culprit):
    def program(group):
        wrong = group.rank == culprit
        unsendable = (lambda: None) if wrong else 0
        for words, call in [
            ("by zero", lambda: 1 / (not wrong)),
            ("by zero", lambda: group.fold(group.rank, lambda a, b: a + 0 // (culprit not in (a, b)))),
            ("by zero", lambda: in_turn(group, 0, lambda _: 1 / (not wrong))),
            ("local object", lambda: group.share(unsendable)),
            ("local object", lambda: all_to_all(group, {3: unsendable})),
            ("unsupported operand", lambda: running_total(group, None if wrong else 1)),
        ]:
            with pytest.raises(Exception, match=words), group.collective("failing"):
                call()
        mismatch = pytest.raises(dn.CollectiveError, match=f"rank {culprit} called odd")
        with mismatch, group.collective("odd" if wrong else "even"):
            pass
        return group.fold(1, operator.add)

    assert on_ranks(27, program) == [27] * 27


def through_a_writer(x):
    with x.writer() as writer:
        for region in x.regions():
            writer[region] = x[region]


CALLS = {
    "map": lambda x: x.map(np.invert, "map"),
    "copy": lambda x: x.copy("copy", compression="lz4"),
    "sum": lambda x: x.sum(),
    "label": lambda x: ndimage.label(x, "label"),
    "writer": through_a_writer,
}


def test_what_a_rank_sends_hardly_grows_with_the_ranks(tmp_path):
    def sent_by(size):
        array = np.random.default_rng(0).random((8 * size, 16, 16)) < 0.3
        pool = dn.Cluster(tmp_path / str(size), sync=False).create_pool("pool")
        pool.create_dataset("x", data=array, chunks=(4, 16, 16))

        def program(group):
            x, totals = dn.Cluster(tmp_path / str(size), threads=1, sync=False)["pool"]["x"], []
            for call in [lambda x: None, *CALLS.values()]:
                call(x)
                totals.append(group._link.sent)
            return np.diff(totals)

        with mock.patch.object(_components, "_cuts", lambda *_: _components._Cuts((8, 8, 16), (8, 8, 16))):
            sent = np.mean(on_ranks(size, program), 0)
        assert_same(pool["label"][...], scipy.ndimage.label(array)[0])
        assert_same(pool["x"][...], array)
        return sent

    growth = dict(zip(CALLS, sent_by(32) / sent_by(4), strict=True))
    assert max(growth.values()) <= 3, growth
