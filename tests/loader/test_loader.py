"""The loader. Most tests play every rank in turn, through rank= and world_size=."""

import copy
import itertools
import json
import pickle
import signal
import threading
import traceback
import tracemalloc

import numpy as np
import pytest

import dosna_like as dn
from dosna_like._loader.orders import LAST, Position, shard_of, step_count
from dosna_like.testing._examples import assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from tests.support import counting_decodes, run
from tests.table.test_tables import ragged

ORDERS = [
    {},
    {"shuffle": True},
    {"shuffle": "chunks"},
    {"weights": np.arange(23)},
    {"sampler": [5, 5, -1] * 7},
]


def numbers(count):
    return {"x": dn.asdataset(np.arange(count), chunks=3)}


def on_ranks(ranks, *arguments, **options):
    return [dn.Loader(*arguments, rank=rank, world_size=ranks, **options) for rank in range(ranks)]


def global_batches(loaders, steps=None, of=lambda batch: batch["x"]):
    together = itertools.islice(zip(*loaders, strict=True), steps)
    return [[int(n) for batch in step for n in of(batch)[batch.mask]] for step in together]


def flat(batches):
    return [*itertools.chain(*batches)]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dosna_like")]


@pytest.mark.parametrize("last", LAST)
def test_the_sharding_rule_exhaustively(last):
    for count, size, ranks in itertools.product(range(26), range(1, 13), range(1, 9)):
        seen, steps = [], step_count(count, size, last)
        moves = last == "short" and count >= steps * ranks > 0 and count - (steps - 1) * size < ranks
        for step in range(steps):
            shards = [shard_of(count, size, last, step, rank, ranks, Position(0)) for rank in range(ranks)]
            valid = [len(shard.valid) for shard in shards]
            assert valid == sorted(valid, reverse=True) and valid[0] - valid[-1] <= 1
            for shard in shards:
                assert len(shard.valid) + shard.padding == (
                    -(-size // ranks) if last == "pad" else len(shard.valid) or 1
                )
                assert shard.global_count == sum(valid) and all(0 <= n < count for n in shard.positions())
                if moves:  # As few rows move as can, and from the latest steps.
                    left = count - shards[-1].valid.stop
                    assert ranks <= sum(valid) <= size and not shard.padding
                    assert left == (steps - step - 1) * ranks or sum(valid) == size
                else:
                    assert sum(valid) == min(size, count - step * size)
                seen += shard.valid
        assert seen == list(range(count - count % size if last == "drop" else count))


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize(
    "sizes",
    [(10, 5, 4), (7, 4, 2), (5, 4, 4), (9, 5, 3), (9, 8, 3), (1, 4, 4), (6, 2, 4), (0, 4, 2)],
    ids=str,
)
def test_equal_steps_and_every_row_once(sizes, shuffle):
    count, size, ranks = sizes
    loaders = on_ranks(ranks, numbers(count), size, shuffle=shuffle)
    batches = global_batches(loaders)
    assert {len(loader) for loader in loaders} == {len(batches)} and sorted(itertools.chain(*batches)) == [
        *range(count)
    ]


@pytest.mark.parametrize("order", ORDERS, ids=lambda order: str(order)[:20])
def test_the_order_and_the_seeds_do_not_depend_on_the_ranks(order):
    for of in (lambda batch: batch["x"], lambda batch: batch.index, lambda batch: batch.seeds):
        alone = global_batches(on_ranks(1, numbers(23), 6, **order), of=of)
        for ranks, last in ((2, "pad"), (4, "short"), (7, "short")):
            batches = global_batches(on_ranks(ranks, numbers(23), 6, last=last, **order), of=of)
            assert len(batches) == len(alone) and flat(batches) == flat(alone)


@pytest.mark.collective
def test_under_mpi(pool):
    pool.create_dataset("x", data=[10, 0, 0, 0, 0], chunks=2)
    batches = list(dn.Loader(pool, 4, shuffle=True, last="pad"))
    assert [batch.global_count for batch in batches] == [4, 1]
    assert {len(batch["x"]) for batch in batches} == {-(-4 // dn.mpi_size())}
    assert sum(from_all_ranks(sum(batch["x"][batch.mask].sum() for batch in batches))) / 5 == 2


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("what", ["seed", "length", "epoch", "order"])
def test_ranks_that_differ_get_an_error(what):
    own = {what: dn.mpi_rank()}
    sampler = [own["order"]] * 4 if what == "order" else None
    loader = dn.Loader(np.arange(9 + own.get("length", 0)), 4, seed=own.get("seed", 0), sampler=sampler)
    loader.set_epoch(own.get("epoch", 0))
    with pytest.raises(dn.CollectiveError, match=what):
        iter(loader)


@pytest.mark.mpi(min_size=2)
def test_ranks_that_hold_different_arrays_get_an_error():
    loader = dn.Loader({"same": np.arange(9), "own": np.arange(9) + dn.mpi_rank()}, 4)
    with pytest.raises(ValueError, match="different columns on rank 0 and rank 1"):
        iter(loader)


def test_each_pass_is_the_next_epoch():
    first, second, third = (on_ranks(1, numbers(40), 8, shuffle=True, seed=3) for _ in range(3))
    epochs = [global_batches(first) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    assert global_batches(second, 1) == epochs[0][:1] and global_batches(second) == epochs[1]
    third[0].set_epoch(2)
    assert global_batches(third) == epochs[2]
    assert global_batches(on_ranks(1, numbers(40), 8, shuffle=True, seed=4)) != epochs[0]


def test_samplers_and_weights():
    loader = dn.Loader(numbers(9), 2, sampler=lambda epoch: range(epoch, 4))
    assert [global_batches([loader]) for _ in range(2)] == [[[0, 1], [2, 3]], [[1, 2], [3]]]
    drawn = global_batches([dn.Loader(numbers(4000), 4000, weights=np.tile([0, 1, 3, 0], 1000))])[0]
    assert np.bincount(np.array(drawn) % 4, minlength=4) / 4000 == pytest.approx([0, 0.25, 0.75, 0], abs=0.03)


def resumed(loader, ranks, *arguments, **options):
    loaders, state = on_ranks(ranks, *arguments, **options), json.dumps(loader.state_dict())
    for each in loaders:
        each.load_state_dict(json.loads(state))
    return loaders


def test_resuming_continues_the_order():
    source, options = (numbers(100), 4), {"shuffle": True}
    whole = on_ranks(1, *source, **options)
    order = [batch for _ in range(3) for batch in global_batches(whole)]
    loaders = on_ranks(1, *source, **options)
    assert global_batches(loaders, 21) == order[:21]
    again = resumed(loaders[0], 1, *source, **options)
    assert [global_batches(again) for _ in range(3)] == [order[21:25], order[25:50], order[50:]]
    done = 21
    for steps in (2, 2, 3, 5):  # Twice in one epoch, up to its very end, and twice in the next.
        loaders = resumed(loaders[0], steps, *source, **options)
        assert global_batches(loaders, steps) == order[done : done + steps]
        done += steps


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_resuming_on_other_ranks(shuffle):
    loaders = on_ranks(2, numbers(23), 6, shuffle=shuffle)
    global_batches(loaders, 2)
    rest = global_batches(resumed(loaders[1], 3, numbers(23), 6, shuffle=shuffle))
    assert [*map(len, rest)] == [6, 5] and rest == global_batches(
        on_ranks(1, numbers(23), 6, shuffle=shuffle)
    )[2:]


def test_rows_move_to_a_last_step_that_would_leave_a_rank_without_any():
    steps = list(zip(*on_ranks(3, np.arange(13), 4), strict=True))
    assert [[batch["data"].tolist() for batch in step] for step in steps] == [
        [[0, 1], [2], [3]],
        [[4], [5], [6]],
        [[7], [8], [9]],
        [[10], [11], [12]],
    ]
    assert [{batch.global_count for batch in step} for step in steps] == [{4}, {3}, {3}, {3}]
    assert all(batch.mask.all() for step in steps for batch in step)


@pytest.mark.parametrize("last", ["short", "pad"])
def test_resuming_on_other_ranks_after_rows_have_moved(last):
    source, options = (numbers(21), 5), {"shuffle": True, "prefetch": 0}
    order = flat(global_batches(on_ranks(1, *source, **options)))
    for steps, first, second in itertools.product((2, 3), (1, 3, 4), (1, 2, 4, 6)):
        loaders = on_ranks(first, *source, **options)
        batches = global_batches(loaders, steps)
        assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
        loaders = resumed(loaders[-1], second, *source, last=last, **options)
        batches += global_batches(loaders, 1)
        batches += global_batches(resumed(loaders[0], 3, *source, **options))
        assert flat(batches) == order and len(batches) == 5


def state_after_a_step(*arguments, **options):
    loader = dn.Loader(*arguments, **options)
    next(iter(loader))
    return json.loads(json.dumps(loader.state_dict()))


def test_a_state_from_within_an_epoch_refuses_other_values(disk):
    x, hits = np.arange(100), ragged([[1], [2, 3]] * 50)
    state = state_after_a_step({"x": x, "hits": hits}, 10)
    copy = disk.create_dataset("x", data=x, chunks=7, compression="gzip")
    dn.Loader({"x": copy, "hits": hits, "added": x}, 10).load_state_dict(state)
    for name, other in (("x", np.where(x == 41, 0, x)), ("hits", ragged([[1, 2], [3]] * 50))):
        loader = dn.Loader({"x": x, "hits": hits, name: other}, 10)
        with pytest.raises(ValueError, match=f"column '{name}' held other values"):
            loader.load_state_dict(state)
        loader.load_state_dict(dn.Loader({"x": x, "hits": hits}, 10).state_dict())

    large = np.broadcast_to(x[:, None], (100, 30_000))
    with pytest.raises(ValueError, match="held other values"):
        dn.Loader(large[::-1], 10).load_state_dict(state_after_a_step(large, 10))
    noisy = dn.Table({"x": x}).with_columns(noise=lambda rows: np.random.random(len(rows["x"])))
    dn.Loader(noisy, 10).load_state_dict(state_after_a_step(noisy, 10))


def test_a_state_from_within_an_epoch_refuses_a_sampler_that_gives_other_rows():
    state = state_after_a_step(numbers(9), 2, sampler=lambda epoch: [3, 1, 4, 5])
    dn.Loader(numbers(9), 2, sampler=lambda epoch: (3, 1, 4, 5)).load_state_dict(state)
    with pytest.raises(ValueError, match="other samples"):
        dn.Loader(numbers(9), 2, sampler=lambda epoch: [4, 5, 3, 1]).load_state_dict(state)


def test_resuming_reads_no_skipped_row_and_refuses_another_loader(disk):
    data = disk.create_dataset("x", data=np.arange(100), chunks=10, compression="gzip")
    loader = dn.Loader(data, 10)
    state = loader.state_dict() | {"step": 8}
    loader.load_state_dict(state)
    assert [batch["data"][0] for batch in loader] == [80, 90] and loader.stats["chunks_decoded"] == 2
    for other, word in ((dn.Loader(data, 5), "batch_size"), (dn.Loader(data, 10, seed=1), "seed")):
        with pytest.raises(ValueError, match=word):
            other.load_state_dict(state)
    with pytest.raises(ValueError, match="length 100, but this loader has 99"):
        dn.Loader(data.lazy[1:], 10).load_state_dict(state)


def test_a_chunk_shuffle_mixes_chunks_and_decodes_each_about_once(disk):
    disk.create_dataset("x", data=np.arange(20_000), chunks=100, compression="lz4")
    loaders = on_ranks(4, disk, 128, shuffle="chunks")
    with counting_decodes() as outside:
        batches = global_batches(loaders)
    assert 200 <= sum(loader.stats["chunks_decoded"] for loader in loaders) <= 1.5 * 200 and outside == [0]
    assert min(len({row // 100 for row in batch}) for batch in batches[:-1]) >= 16
    assert sorted(itertools.chain(*batches)) == [*range(20_000)]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_kept_views_never_change(pool, prefetch):
    array = values((41, 3), "f4")
    views = [
        batch["data"][:] for batch in dn.Loader(pool.create_dataset("x", data=array), 4, prefetch=prefetch)
    ]
    assert_same(np.concatenate(views), array)
    assert views[-1].shape == (1, 3)


@pytest.mark.parametrize("pool", ["hdf5", "memory"], indirect=True)  # Zarr's chunks are read whole.
def test_uncompressed_rows_go_straight_into_the_batch(pool):
    array = values((2000, 3, 32, 32), "u1")
    batches = iter(dn.Loader(pool.create_dataset("x", data=array), 256, shuffle=True, prefetch=0))
    tracemalloc.start()
    batch = next(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(batch["data"], array[batch.index])
    assert batch["data"].flags.owndata and peak < 1.1 * batch["data"].nbytes


def test_ragged_rows_and_patches_arrive_whole():
    batches = list(dn.Loader({"r": ragged([[], [], [1], [2] * 5000])}, 2))
    assert [batch["r"].offsets.tolist() for batch in batches] == [[0, 0, 0], [0, 1, 5001]]
    image = values((8, 8), "u1")
    for batch in dn.Loader(dn.patches({"image": image}, (4, 4), 2), 4, shuffle="chunks"):
        assert_same(batch["image"], np.array([image[y : y + 4, x : x + 4] for y, x in batch["origin"]]))


def test_a_selection_gives_entry_numbers():
    table = dn.Table(numbers(10)).where("x % 3 == 0")
    assert [batch.index.tolist() for batch in dn.Loader(table, 3)] == [[0, 3, 6], [9]]


def test_transforms_run_ahead_on_threads_and_arrive_in_order():
    second_done = threading.Event()

    def transform(batch):
        assert threading.current_thread() is not threading.main_thread()
        assert second_done.wait(30) if batch.index[0] == 0 else not second_done.set()
        return {"x": -batch["x"]}

    loader = dn.Loader(numbers(6), 2, transform=transform)
    assert global_batches([loader]) == [[0, -1], [-2, -3], [-4, -5]]
    stats = loader.stats
    assert (stats["rows"], stats["bytes"], stats["transfer"]) == (6, 48, 0)
    assert min(stats["wait"], stats["read"], stats["transform"]) > 0


def test_an_error_surfaces_at_its_step_with_its_traceback():
    def failing_transform(batch):
        return {"x": batch["x"] + 0 // int(batch.index[0] - 4)}

    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(batch.index[0] for batch in dn.Loader(numbers(20), 2, transform=failing_transform))
    assert seen == [0, 2] and "failing_transform" in "".join(traceback.format_tb(caught.tb))
    assert not our_threads()


def test_leaving_early_leaves_no_thread():
    for _ in dn.Loader(numbers(100), 2):
        assert our_threads()
        break
    assert not our_threads()

    def press_ctrl_c(batch):
        if batch.index[0] == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return batch

    with pytest.raises(KeyboardInterrupt):
        for _ in dn.Loader(numbers(100_000), 2, transform=press_ctrl_c):
            pass
    assert not our_threads()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"last": "keep"}, "last must be one of"),
        ({"shuffle": "rows"}, "shuffle must be False, True or 'chunks'"),
        ({"shuffle": True, "sampler": [0]}, "give only one"),
        ({"weights": [1, 2]}, "one entry for each of the 4 rows"),
        ({"weights": [0, 0, 0, 0]}, "at least one must be positive"),
        ({"rank": 1}, "world_size"),
        ({"rank": 2, "world_size": 2}, "rank"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        dn.Loader(numbers(4), **{"batch_size": 2, **options})


def test_a_sampler_object_is_refused():
    class Sampler:
        def __iter__(self):
            return iter([1, 0])

    with pytest.raises(TypeError, match="sequence of rows or a function of the epoch, not Sampler"):
        dn.Loader(numbers(2), 2, sampler=Sampler())


@pytest.mark.parametrize(
    "ending",
    [
        "held = begin()",
        "loop = [begin()]; loop.append(loop); del loop; h5py.File('0.h5').visit(lambda name: gc.collect())",
        "held = begin(); h5py.File('0.h5').visit(lambda name: dn.open('1.h5', name) and None)",
    ],
    ids=["held at exit", "collected inside h5py", "opening inside h5py"],
)
def test_an_abandoned_pass_blocks_nothing(tmp_path, ending):
    code = """
        import gc, h5py
        for number in range(60):
            with h5py.File(f"{number}.h5", "w") as file:
                file.update(dict.fromkeys("abcdefgh", np.arange(64)))
        def begin():
            batches = iter(dn.Loader(dn.Table.open("*.h5"), 256))
            print(len(next(batches).index))
            return batches
    """
    done = run(code + "    " + ending, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("256\n", "")


def negated(batch):
    return {"x": -batch["x"]}


def attributes(batch):
    return [batch.index.tolist(), batch.mask.tolist(), batch.seeds.tolist(), batch.global_count]


@pytest.mark.parametrize("transform", [None, negated, lambda batch: dn.Batch(x=batch["x"])])
def test_extras_are_keys_too_and_survive_a_rebuilt_dict(transform):
    options = {"shuffle": True, "last": "pad", "transform": transform}
    plain, with_extras = (dn.Loader(numbers(7), 4, extras=extras, **options) for extras in (False, True))
    for expected, batch in zip(plain, with_extras, strict=True):
        assert list(expected) == ["x"] and list(batch) == ["x", "index", "mask", "seeds", "global_count"]
        assert attributes(batch) == attributes(dn.Batch(batch.items())) == attributes(expected)
        with pytest.raises(AttributeError, match="extras=True"):
            attributes(dn.Batch(expected.items()))


def test_extras_never_replace_a_column():
    columns = {"mask": np.arange(4)}
    with pytest.raises(ValueError, match="column of that name"):
        dn.Loader(columns, 2, extras=True)
    with pytest.raises(ValueError, match="column of that name"):
        list(dn.Loader(columns, 2, extras=True, transform=lambda batch: batch))
    renamed = dn.Loader(columns, 4, extras=True, transform=lambda batch: {"label": batch["mask"]})
    assert next(iter(renamed))["mask"].all()


@pytest.mark.parametrize("duplicate", [dn.Batch.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_batch_keeps_its_attributes(duplicate):
    batch = next(iter(dn.Loader(numbers(3), 4, last="pad")))
    other = duplicate(batch)
    del other["x"]
    assert type(other) is dn.Batch and attributes(other) == attributes(batch) and "x" in batch


@pytest.mark.collective
@pytest.mark.parametrize("order", ORDERS[1:4], ids=lambda order: str(order)[:20])
def test_a_pickled_loader_keeps_its_share_and_position(disk, order):
    disk.create_dataset("x", data=np.arange(23), chunks=3, compression="gzip")
    loader = dn.Loader(disk, 6, transform=negated, **order)
    batches = iter(loader)
    next(batches)
    other = pickle.loads(pickle.dumps(loader))
    assert other.state_dict() == loader.state_dict()
    assert global_batches([other]) == global_batches([batches])
    assert global_batches([other]) == global_batches([loader])


@pytest.mark.mpi(min_size=2)
def test_a_loader_that_was_pickled_on_another_rank_is_refused():
    pickles = from_all_ranks(pickle.dumps(dn.Loader(np.arange(9), 4)))
    with pytest.raises(ValueError, match="make one on each rank"):
        iter(pickle.loads(pickles[dn.mpi_rank() - 1]))


def test_an_announced_epoch_reaches_an_iterator_that_has_not_begun():
    loader, other = (dn.Loader(numbers(12), 4, shuffle=True) for _ in range(2))
    epochs = [global_batches([other]) for _ in range(7)]
    early = iter(loader)
    loader.batch_sampler.sampler.set_epoch(2)
    assert [global_batches([early]), global_batches([loader])] == epochs[2:4]
    early = iter(loader)
    loader.set_epoch(6)
    assert [global_batches([early]), global_batches([loader])] == [epochs[4], epochs[6]]


@pytest.mark.parametrize("digests", [{}, {"rows": 1765521072}])
def test_a_state_of_the_release_continues_in_its_order(digests):
    loader = dn.Loader(numbers(10), 4, shuffle=True, seed=5)
    state = {"length": 10, "batch_size": 4, "seed": 5, "order": "shuffled", "epoch": 2, "step": 1}
    loader.load_state_dict(state | digests)
    assert global_batches([loader]) == [[5, 4, 0, 2], [7, 8]]


@pytest.mark.collective
@pytest.mark.parametrize("weights", [None, [0, 1, 3]])
def test_samples_is_the_number_of_draws(weights):
    def loader(samples, **options):
        return dn.Loader({"x": np.arange(3)}, 100, weights=weights, samples=samples, **options)

    alone = np.concatenate([batch["x"] for batch in loader(850, comm="self")])
    shares = np.bincount(alone) / 850
    np.testing.assert_allclose(shares, [0, 0.25, 0.75] if weights else [1 / 3] * 3, atol=0.06)
    assert len(loader(850)) == 9 and sum(batch.global_count for batch in loader(850)) == len(alone) == 850
    with pytest.raises(ValueError, match="saved with order '850 draws"):
        loader(None).load_state_dict(loader(850).state_dict())
    with pytest.raises(ValueError, match="give only one of them"):
        loader(5, sampler=[1])
