"""Tables that are built in long loops work, or are refused by the step that goes too far."""

import pickle
import tracemalloc

import numpy as np
import pytest

import dosna_like as dn

START = dn.Table({"x": np.arange(3)})


def check(table, expected):
    for each in (table, pickle.loads(pickle.dumps(table))):
        assert each["x"].tolist() == list(expected)
    assert table.where("x >= 0")[0]["x"] == table.where(lambda rows: rows["x"] >= 0)[0]["x"] == expected[0]
    assert table.histogram("x", 1, (0, 1e9))[0].tolist() == [len(expected)]
    assert [row for batch in dn.Loader(table, 64, comm="self") for row in batch["x"]] == list(expected)
    assert table[:0]["x"].size == 0 and len(table.index) == len(expected) and table.units == {}


def plus_one(rows):
    return rows["x"] + 1


@pytest.mark.collective
@pytest.mark.parametrize(("rule", "count"), [("x + 1", 5000), (plus_one, 2000)])
def test_a_long_chain_of_new_columns(rule, count):
    table = START
    for _ in range(count):
        table = table.with_columns(x=rule)
    check(table, range(count, count + 3))


@pytest.mark.parametrize("rule", ["x + 1", plus_one])
def test_the_steps_of_a_chain_do_not_stay_in_memory(rule):
    table = dn.Table({"x": np.zeros(50_000)})
    for _ in range(200):
        table = table.with_columns(x=rule)
    tracemalloc.start()
    assert (table["x"] == 200).all() and len(table.where(lambda rows: rows["x"] == 200)) == 50_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 400_000


@pytest.mark.parametrize(
    "step",
    [
        lambda t: t.rename({"x": "y"}).rename({"y": "x"}),
        lambda t: t[[0, 1, 2]][["x"]],
        lambda t: t.where("x >= 0"),
        lambda t: dn.Table.concat([t, START[:0]]),
    ],
)
def test_long_chains_that_nest_nothing(step):
    table = START
    for _ in range(1100):
        table = step(table)
    check(table, range(3))


@pytest.mark.parametrize(
    "step",
    [
        lambda t: dn.Table.concat([t, START])[:3],
        lambda t: dn.Table.concat([t.with_columns(x="x + 0"), START[:0]]),
        lambda t: t[[0, 1, 2]].with_columns(y=np.ones(3), x="x + 0"),
        lambda t: dn.Table({"inner": t[[0, 1, 2]]}).rename({"inner.x": "x"}),
    ],
)
def test_tables_on_tables_work_up_to_the_step_that_is_refused(step):
    tables = [START]
    with pytest.raises(ValueError, match="more than 64 levels"):
        for _ in range(200):
            tables.append(step(tables[-1]))
    assert len(tables) > 32
    check(tables[-1], range(3))
