"""Inputs count as the same only if they are: between ranks, between runs, and between reads."""

import gc
import json
import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.testing._suite import from_all_ranks
from tests.support import on_root, run

several_ranks = pytest.mark.skipif(dn.mpi_size() == 1, reason="needs several ranks")
DATA = np.arange(60000.0).reshape(10, 6000)


def stored(kind, path, values, mode="r"):
    """The values as another library or `dn.open` hands them over. `path` has no extension."""
    if kind.endswith("zarr"):
        if values is not None:
            zarr.create_array(f"{path}.zarr", data=values, chunks=(1, 6000), overwrite=True)
        return zarr.open_array(f"{path}.zarr") if kind == "zarr" else dn.open(f"{path}.zarr")
    if kind == "h5py":
        if values is not None:
            with h5py.File(f"{path}.new", "w") as file:
                file.create_dataset("d", data=values, chunks=(1, 6000))
            os.replace(f"{path}.new", f"{path}.h5")
        return h5py.File(f"{path}.h5", mode)["d"]
    if values is not None:
        np.save(f"{path}.npy", values)
    return np.load(f"{path}.npy", mmap_mode="r" if kind == "memmap" else None)


KINDS = ["array", "memmap", "h5py", "zarr", "opened zarr"]


def own(cell=(3, 1234)):
    """Differs from rank 0's in one element."""
    values = DATA.copy()
    values[cell] += dn.mpi_rank() == dn.mpi_size() - 1
    return values


@pytest.mark.collective
@several_ranks
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_may_have_copies_but_not_one_element_of_difference(pool, tmp_path, kind):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    assert (pool.create_dataset("same", data=stored(kind, tmp_path / "a/x", DATA))[...] == DATA).all()
    with pytest.raises(ValueError, match=f"different data on rank 0 and rank {dn.mpi_size() - 1}"):
        pool.create_dataset("other", data=stored(kind, tmp_path / "b/x", own()))
    assert list(pool) == ["same"]


@pytest.mark.collective
@several_ranks
def test_every_call_that_takes_data_compares_it(pool, folder):
    good, bad = pool.create_dataset("good", data=DATA), dn.asdataset(own())
    calls = [
        lambda: good.load(own()),
        lambda: good.map(np.add, "y", inputs=[own()]),
        lambda: good.apply(np.add, inputs=[bad]),
        lambda: bad.copy("y", pool=pool),
        lambda: bad.lazy[2:5].copy("y", pool=pool),
        lambda: ndimage.gaussian_filter(bad, "y", 1, pool=pool),
        lambda: bad.export(folder / "y.npy"),
        bad.sum,
        bad.histogram,
        lambda: dn.Table({"e": own()}).export(folder / "y.h5"),
        lambda: dn.Table({"e": DATA, "f": DATA})[["ef"[dn.mpi_rank() > 0]]].export(folder / "y.h5"),
        lambda: dn.Table({"e": own()[:, 1234]}).where("e > 0"),
        lambda: next(iter(dn.Loader(dn.patches({"e": own()}, (2, 2000)), 4))),
        lambda: next(iter(dn.Loader(dn.patches({"e": DATA}, 2, 5 + (dn.mpi_rank() > 0)), 4))),
    ]
    for call in calls:
        with pytest.raises((ValueError, dn.CollectiveError), match=r"rank 0.*ranks? \d"):
            call()
    assert list(pool) == ["good"] and (good[...] == DATA).all()
    assert not list(folder.glob("y.*"))


@pytest.mark.collective
@several_ranks
def test_parts_of_one_mapped_file_and_private_stores_differ(pool, folder):
    on_root(lambda: np.save(folder / "x.npy", DATA))
    with pytest.raises(ValueError, match="different data"):
        pool.create_dataset("x", data=np.load(folder / "x.npy", mmap_mode="r")[dn.mpi_rank()])
    with (
        dn.Cluster("mine", backend="memory", comm="self") as mine,
        pytest.raises(ValueError, match="different"),
    ):
        pool.create_dataset("x", data=mine.create_pool("p").create_dataset("x", data=own()))


@pytest.mark.collective
@several_ranks
@pytest.mark.parametrize("same", [True, False])
def test_tables_of_files_with_one_name_are_compared(tmp_path, monkeypatch, same):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file.create_dataset("e", data=(DATA if same else own()).ravel(), track_times=False)
    monkeypatch.chdir(tmp_path)
    table = dn.Table.open("/proc/self/cwd/t.h5")
    if same:
        assert len(table.where("e >= 100")) == DATA.size - 100
    else:
        with pytest.raises(ValueError, match=r"different columns .* first in /proc/self/cwd/t\.h5"):
            table.where("e >= 100")


def interrupted(source, pool, **how):
    def fails_late(block, *others, region):
        if region[0].start >= 5:
            raise RuntimeError("stop")
        return block

    options = {"pool": pool, "chunks": (1, 6000), "blocks": (1, 6000), "with_region": True, "resume": "trust"}
    with pytest.raises(dn.CollectiveError):
        source.map(fails_late, "y", **options, **how)
    return lambda source, **how: source.map(lambda block, *others, region: block, "y", **options, **how)


@pytest.mark.collective
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("changed", [False, True])
def test_resuming_notices_a_change_to_any_element(disk, folder, kind, changed):
    on_root(lambda: stored(kind, folder / "x", DATA) is None)
    resume = interrupted(dn.asdataset(stored(kind, folder / "x", None)), disk)
    if changed:
        on_root(lambda: stored(kind, folder / "x", np.where(DATA == 19234, 0, DATA)) is None)
        with pytest.raises(ValueError, match="the input changed"):
            resume(dn.asdataset(stored(kind, folder / "x", None)))
    else:
        assert (resume(dn.asdataset(stored(kind, folder / "x", None)))[...] == DATA).all()


@pytest.mark.collective
def test_resuming_notices_another_shape_of_the_same_values(disk):
    source, line = dn.asdataset(np.zeros((10, 10))), np.arange(10.0)
    options = {"pool": disk, "chunks": (1, 10), "blocks": (1, 10), "with_region": True, "resume": True}
    with pytest.raises(dn.CollectiveError):
        source.map(
            lambda a, b, region: b + 1 // (9 - region[0].start), "y", inputs=[line[:, None]], **options
        )
    with pytest.raises(ValueError, match="the input changed"):
        source.map(lambda a, b, region: a + b, "y", inputs=[line[None, :]], **options)


@pytest.mark.parametrize(
    "name, first, second",
    [
        ("rows", {"rows": slice(0, 10)}, {"rows": slice(10, 20)}),
        ("rows", {"rows": [3, 1, 2, 7]}, {"rows": [3, 1, 2, 8]}),
        ("weights", {"weights": np.arange(20)}, {"weights": np.arange(20)[::-1]}),
        ("samples", {"sampler": [1, 5, 2, 4]}, {"sampler": [1, 5, 4, 2]}),
    ],
)
def test_a_loader_refuses_the_state_of_other_rows(name, first, second):
    def loader(rows=slice(None), **order):
        return dn.Loader(dn.Table({"e": np.arange(20)})[rows], 2, **order)

    state = json.loads(json.dumps(loader(**first).state_dict()))
    loader(**first).load_state_dict(state)
    with pytest.raises(ValueError, match=f"other {name}"):
        loader(**second).load_state_dict(state)


def test_a_loader_takes_released_states_and_equal_rows():
    table = dn.Table({"e": np.arange(20)})
    loader = dn.Loader(table[4:12:2], 2)
    loader.load_state_dict(dn.Loader(table[[4, 6, 8, 10]], 2).state_dict())
    loader.load_state_dict(
        {"length": 4, "batch_size": 2, "seed": 0, "order": "sequential", "epoch": 0, "step": 1}
    )
    assert [batch["e"].tolist() for batch in loader] == [[8, 10]]


def test_a_replaced_zarr_folder_is_not_read_as_the_old_one(tmp_path):
    path = tmp_path / "x.zarr"
    dn.asdataset(DATA).export(path)
    old = dn.open(path)
    pickled = pickle.dumps(old)
    dn.asdataset(DATA + 1).export(path, overwrite=True)
    for use in (lambda: old[0], lambda: pickle.loads(pickled)):
        with pytest.raises(OSError, match="has been replaced"):
            use()


def test_a_zarr_array_that_is_described_anew_is_not_decoded_as_before(tmp_path):
    for name, values in {"x": DATA, "y": DATA.astype("i8")}.items():
        zarr.create_array(tmp_path / f"{name}.zarr", data=values)
    old = dn.open(tmp_path / "x.zarr")
    assert old[0, 1] == 1
    shutil.copytree(tmp_path / "y.zarr", tmp_path / "x.zarr", dirs_exist_ok=True)
    with pytest.raises(OSError, match=r"has changed from .* float64 to .* int64"):
        old[0, 1]


def test_a_handle_that_gave_up_its_descriptor_does_not_move_to_a_new_file(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        for name in range(302):
            np.save(f"{name}.npy", np.full(4, name))
        first = dn.open("0.npy")
        os.replace("1.npy", "0.npy")
        print(first[0])
        others = [dn.open(f"{name}.npy") for name in range(2, 302)]
        try:
            print(first[0])
        except OSError as error:
            print(error)
    """
    before, after = run(code, cwd=tmp_path).stdout.splitlines()
    assert before == "0" and after.endswith("has been replaced since this handle was made; open it again")


@pytest.mark.parametrize("ending", ["parquet", "lh5", "h5", "tif", "npy", "zarr"])
def test_a_file_is_closed_when_its_last_handle_goes(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    if ending in ("parquet", "lh5"):
        dn.Table({"x": DATA[0]}).export(path)
        assert dn.Table.open(path, "table")["x"][3] == DATA[0, 3]
    else:
        dn.asdataset(DATA).copy(
            "x", pool=dn.Cluster("m", backend="memory").create_pool("p"), compression="gzip"
        ).export(path)
        assert dn.open(path)[0, 3] == DATA[0, 3]
    gc.collect()
    assert not [fd for fd in Path("/proc/self/fd").iterdir() if str(path) in os.path.realpath(fd)]


class Counting:
    """An array of a class that nobody knows."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.cells = values, values.shape, values.dtype, 0

    def __getitem__(self, index):
        self.cells += self.values[index].size
        return self.values[index]


@pytest.mark.collective
@several_ranks
def test_an_unknown_array_is_compared_in_full_once_and_again_when_it_changes(monkeypatch):
    monkeypatch.setattr("dosna_like._execute.identity._TILE", 8192)
    array, ranks = Counting(DATA.copy()), dn.mpi_size()
    wrapped = dn.asdataset(array)

    def times_read():
        array.cells = 0
        assert wrapped.sum() == array.values.sum()
        return sum(from_all_ranks(array.cells)) / DATA.size

    assert [times_read(), times_read()] == [ranks + 1, 2]
    array.values[3, 1234] += 1
    assert [times_read(), times_read()] == [ranks + 2, 2]
    array.values += dn.mpi_rank()
    with pytest.raises(ValueError, match="different data on rank 0 and rank 1"):
        wrapped.sum()


@pytest.mark.collective
@several_ranks
def test_a_numpy_array_beside_an_unknown_one_is_compared_in_full_at_every_call(monkeypatch):
    monkeypatch.setattr("dosna_like._execute.identity._TILE", 8192)
    plain = DATA.copy()
    both = np.concatenate([dn.asdataset(plain), dn.asdataset(Counting(DATA))])
    both.sum()
    plain[0, 0] += dn.mpi_rank()
    with pytest.raises(ValueError, match="different data on rank 0 and rank 1"):
        both.sum()
