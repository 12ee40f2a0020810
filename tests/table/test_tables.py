"""Tables over arrays, pools and files."""

import awkward
import h5py
import lgdo
import lh5
import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._table import contents
from dosna_like.testing._examples import assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from tests.support import counting_decodes, given_on_all_ranks, on_root, warned

collective = pytest.mark.collective


def ragged(rows, dtype="i8"):
    offsets = np.cumsum([0, *map(len, rows)])
    flat = [value for row in rows for value in row]
    return dn.Ragged(
        ragged(flat, dtype) if flat and isinstance(flat[0], list) else np.array(flat, dtype), offsets
    )


def as_lists(table):
    return {name: column.tolist() for name, column in table.read().items()}


def write(path, columns, **options):
    with h5py.File(path, "a") as file:
        for key, data in columns.items():
            file.create_dataset(key, data=data, **(options if len(data) else {}))
    return path


def legend_table(start, count):
    """A table of every kind of column, and the same as lists."""
    rows = range(start, start + count)
    lists = {
        "energy": [float(n) for n in rows],
        "ok": [n % 2 == 0 for n in rows],
        "name": [b"x" * (n + 1) for n in rows],
        "wave": [[n, n + 1] for n in rows],
        "geds.t0": [[float(n)] * (n % 3) for n in rows],
        "geds.hits": [[[n] * k for k in range(n % 4)] for n in rows],
    }
    nested = lists["geds.hits"]
    geds = {
        "t0": lgdo.VectorOfVectors(lists["geds.t0"], dtype="f8"),
        "hits": lgdo.VectorOfVectors(awkward.Array(nested)),
    }
    columns = {
        "energy": lgdo.Array(np.array(lists["energy"]), attrs={"units": "keV"}),
        "ok": lgdo.Array(np.array(lists["ok"])),
        "name": lgdo.Array(np.array(lists["name"])),
        "wave": lgdo.ArrayOfEqualSizedArrays(nda=np.array(lists["wave"], "u2")),
        "geds": lgdo.Table(geds),
    }
    return lgdo.Table(columns), lists


@pytest.fixture
def legend(folder):
    """Three files by the LEGEND packages, and their rows."""

    def make():
        for number, (start, count) in zip((1, 2, 10), ((0, 4), (4, 7), (11, 5)), strict=True):
            lh5.write(legend_table(start, count)[0], "evt", folder / f"run{number}.lh5")

    on_root(make)
    return dn.Table.open(folder / "run*.lh5", "evt"), legend_table(0, 16)[1]


@collective
@given_on_all_ranks(st.lists(st.integers(-16, 15)) | st.slices(16), 0.5)
def test_any_rows_of_lh5_files(legend, rows):
    table, lists = legend
    entries = np.arange(16)[rows if isinstance(rows, slice) else np.array(rows, int)].tolist()
    chosen = table[rows]
    assert as_lists(chosen) == {name: [column[n] for n in entries] for name, column in lists.items()}
    assert chosen.index.tolist() == entries and chosen.index.dtype == np.int64
    assert chosen.where("ok and energy > 3").index.tolist() == [n for n in entries if n % 2 == 0 and n > 3]
    assert [n for part in from_all_ranks(chosen.shard().index) for n in part] == entries


def test_what_a_table_says_of_itself(legend, folder):
    table, lists = legend
    assert sorted(table.columns) == sorted(lists) and table["ok"].dtype == bool
    assert table.files == [str(folder / f"run{n}.lh5") for n in (1, 2, 10)]
    assert table.file_starts.tolist() == [0, 4, 11]
    assert table[["wave", "ok"]][table["ok"]][1:3].index.tolist() == [2, 4]
    assert table[5]["geds.t0"].tolist() == [5, 5]
    with pytest.raises(KeyError, match="did you mean 'energy'"):
        table["enrgy"]
    with pytest.raises(IndexError, match="row 16 is out of bounds for 16 rows"):
        table[[0, 16]]


@collective
@pytest.mark.parametrize("compression", [None, "gzip", "zstd"])
@pytest.mark.parametrize("rows", [[15, 2, 2, 7], []], ids=str)
def test_the_legend_packages_read_an_export(legend, folder, compression, rows):
    table, lists = legend
    table[rows].export(folder / "out.lh5", "skim/evt", compression=compression)
    expected = {name: [column[n] for n in rows] for name, column in lists.items()}
    assert as_lists(dn.Table.open(folder / "out.lh5", "skim/evt")) == expected
    theirs = lh5.read("skim/evt", folder / "out.lh5")
    assert theirs["energy"].attrs["units"] == "keV"
    for name in ("energy", "ok", "name", "wave"):
        assert theirs[name].nda.tolist() == expected[name]
    for name in ("t0", "hits"):
        assert theirs["geds"][name].view_as("ak").tolist() == expected[f"geds.{name}"]
    with pytest.raises(dn.AlreadyExistsError):
        table.export(folder / "out.lh5")


@pytest.mark.parametrize("lengths", [(0, 3, 2), (3, 0, 2), (3, 2, 0)], ids=str)
def test_empty_files(tmp_path, lengths):
    for number, length in enumerate(lengths):
        write(tmp_path / f"{number}.h5", {"a": [length] * length})
    table = dn.Table.open(tmp_path / "*.h5")
    assert len(table) == 5 and table[::-1]["a"].tolist() == [2, 2, 3, 3, 3]
    assert table.where("a < 3").index.tolist() == [3, 4]
    with pytest.raises(FileNotFoundError, match=r"\*\.lh5"):
        dn.Table.open(tmp_path / "*.lh5")


@pytest.mark.parametrize(
    "odd",
    [{"a": [1, 2]}, {"a": [1, 2], "b": [1.5, 2]}, {"a": [1, 2], "b": [1]}, {"a": [1, 2], "b": [[1], [2]]}],
    ids=str,
)
def test_a_file_with_a_missing_or_mismatched_column_is_named(tmp_path, odd):
    files = [write(tmp_path / "good.h5", {"a": [1, 2], "b": [3, 4]}), write(tmp_path / "odd.h5", odd)]
    assert dn.Table.open(files)["a"].tolist() == [1, 2, 1, 2]
    with pytest.raises(ValueError, match=r"odd\.h5"):
        dn.Table.open(files)["b"]


def test_a_compound_dataset(tmp_path):
    records = values((9,), [("e", "f4"), ("pos", [("x", "i2"), ("y", "i2", (2,))])])
    table = dn.Table.open(
        write(tmp_path / "a.h5", {"hits": records}, chunks=(4,), compression="gzip"), "hits"
    )
    assert table.columns == ["e", "pos.x", "pos.y"]
    with counting_decodes() as decoded:
        found = table[[8, 0]].read()
    assert_same(found["pos.y"], records["pos"]["y"][[8, 0]])
    assert decoded == [2]


def test_larcv3_sparse_tensors(tmp_path):
    extent = [("first", "u8"), ("N", "u4")]
    group = {
        "extents": np.array([(0, 2), (2, 2)], extent),
        "voxel_extents": np.array([(0, 2, 0), (2, 0, 1), (2, 1, 0), (3, 1, 1)], [*extent, ("ID", "u4")]),
        "image_meta": np.array(
            [(1, [4, n]) for n in (5, 6, 5, 6)], [("valid", "u1"), ("number_of_voxels", "u8", 2)]
        ),
        "voxels": np.array([(3, 0.5), (9, 1.5), (1, 2.5), (7, 3.5)], [("id", "u8"), ("value", "f4")]),
    }
    path = write(tmp_path / "a.h5", {f"Data/sparse2d_wire_group/{key}": data for key, data in group.items()})
    table = dn.Table.open([path, path], "Data/sparse2d_wire_group")
    assert as_lists(table[[3, 0]]) == {
        "id": [[[1], [7]], [[3, 9], []]],
        "value": [[[2.5], [3.5]], [[0.5, 1.5], []]],
        "number_of_voxels": [[[4, 5], [4, 6]]] * 2,
    }
    assert table.where("sum(value) > 3").index.tolist() == [1, 3]


def test_larcv3_particles_and_clusters(tmp_path):
    extent, numbered = [("first", "u8"), ("N", "u4")], [("first", "u8"), ("N", "u4"), ("ID", "u4")]
    particle = np.dtype([("pdg", "i4"), ("vtx", [("x", "f8"), ("t", "f8")]), ("process", "S8")], align=True)
    arrays = {
        "particle_all_group/extents": np.array([(0, 2), (2, 0)], extent),
        "particle_all_group/particles": np.array([(11, (1, 2), "a"), (13, (3, 4), "b")], particle),
        "cluster3d_all_group/extents": np.array([(0, 1), (1, 1)], extent),
        "cluster3d_all_group/projection_extents": np.array([(0, 2, 0), (2, 1, 0)], numbered),
        "cluster3d_all_group/cluster_extents": np.array([(0, 2, 0), (2, 0, 1), (2, 1, 0)], numbered),
        "cluster3d_all_group/image_meta": np.array([([4, 5, 6],)] * 2, [("number_of_voxels", "u8", 3)]),
        "cluster3d_all_group/voxels": np.array(
            [(3, 0.5), (9, 1.5), (1, 2.5)], [("id", "u8"), ("value", "f4")]
        ),
    }
    table = dn.Table.open(
        write(tmp_path / "a.h5", {f"Data/{key}": data for key, data in arrays.items()}), "Data"
    )
    assert as_lists(table[::-1]) == {
        "cluster3d_all_group.id": [[[[1]]], [[[3, 9], []]]],
        "cluster3d_all_group.value": [[[[2.5]]], [[[0.5, 1.5], []]]],
        "cluster3d_all_group.number_of_voxels": [[[4, 5, 6]]] * 2,
        "particle_all_group.pdg": [[], [11, 13]],
        "particle_all_group.vtx.x": [[], [1, 3]],
        "particle_all_group.vtx.t": [[], [2, 4]],
        "particle_all_group.process": [[], [b"a", b"b"]],
    }
    assert table.where("13 in particle_all_group.pdg").index.tolist() == [0]


def test_variable_length_columns_are_ragged(tmp_path):
    rows, kind = [[1, 2], [], [3]], h5py.vlen_dtype("i2")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        column, records = file.create_dataset("v", 3, kind), file.create_dataset("r", 3, [("v", kind)])
        for number, row in enumerate(rows):
            column[number], records[number] = row, (np.array(row, "i2"),)
    table = dn.Table.open([path, path])
    assert as_lists(table[[5, 0, 1]]) == {name: [[3], [1, 2], []] for name in ("r.v", "v")}
    assert table["v"].values.dtype == table[:0]["v"].values.dtype == "i2"
    assert table.where("sum(v) == 3").index.tolist() == [0, 2, 3, 5]
    dn.Table({"v": dn.open(path, "v")}).export(tmp_path / "b.lh5")
    assert lh5.read("table/v", tmp_path / "b.lh5").view_as("ak").tolist() == rows


@pytest.mark.parametrize("place", [0, 1500])
@pytest.mark.parametrize("kind", [list, np.array, lambda x: np.array(x, object), lambda x: np.array(x, "T")])
def test_one_long_string_pads_no_others(tmp_path, memory, kind, place):
    memory(1 << 23, 8000)
    names = ["é"] * place + ["x" * 2000] + ["é"] * (2000 - place)
    dn.Table({"name": kind(names)}).export(tmp_path / "long.lh5", compression="gzip")
    dn.Table({"name": kind(["short"])}).export(tmp_path / "short.lh5")
    assert (tmp_path / "long.lh5").stat().st_size < 200_000
    expected, both = [name.encode() for name in names], dn.Table.open(tmp_path / "*.lh5", "table")
    assert lh5.read("table/name", tmp_path / "long.lh5").nda.tolist() == expected
    assert both["name"].tolist() == [*expected, b"short"] and both[-1:]["name"].tolist() == [b"short"]
    assert both.where("name != 'é'").index.tolist() == [place, 2001]


@collective
def test_a_pattern_of_groups(folder):
    def make():
        for run, channels in enumerate([(10, 2), (2, 3)]):
            columns = {f"ch{n}/hit/e": np.arange(n % 3) + 100 * run + n for n in channels}
            write(folder / f"{run}.h5", {**columns, "ch4/raw/e": [1], "channels": [1], "ch[9]/hit/e": [7]})

    on_root(make)
    table = dn.Table.open(folder / "*.h5", "/ch[0-9]*/hit")
    assert as_lists(table) == {
        "e": [2, 3, 10, 102, 103],
        "group": ["ch2/hit"] * 2 + ["ch10/hit"] + ["ch2/hit"] * 2,
    }
    assert table.file_starts.tolist() == [0, 3] and len(table.files) == 2
    assert table[::-1].where("group == 'ch2/hit' and e % 2 == 0").index.tolist() == [3, 0]
    assert as_lists(dn.Table.open(folder / "0.h5", "ch[9]/hit")) == {"e": [7]}
    with warned(r"no group matches 'ch1\*/hit' in .*1\.h5"):
        assert len(dn.Table.open(folder / "*.h5", "ch1*/hit")) == 1
    with pytest.raises(dn.DatasetNotFoundError, match="no group matches 'chann\\*'"):
        dn.Table.open(folder / "*.h5", "chann*")


@collective
def test_only_needed_chunks_are_decoded_and_each_once(folder, monkeypatch):
    monkeypatch.setattr(contents, "BLOCK_BYTES", 50_000)
    data = np.arange(100_000)
    columns = {"a": data, "b": -data, "r/flattened_data": data, "r/cumulative_length": data + 1}
    table = dn.Table.open(
        on_root(lambda: write(folder / "a.h5", columns, chunks=(1000,), compression="gzip"))
    )
    with counting_decodes() as decoded:
        fourths = table.where("a % 4 == 0")
    assert decoded == [100]
    shuffled = np.random.default_rng(0).permutation(np.tile(data[5001:6999], 2))
    for chosen, name, chunks in ((fourths, "b", 100), (table[shuffled], "b", 2), (table[shuffled], "r", 4)):
        with counting_decodes() as decoded:
            found = chosen[name]
        assert decoded == [chunks * dn.mpi_size()]
        assert_same(found.values if name == "r" else -found, chosen.index)


@collective
def test_columns_from_a_pool(pool):
    pool.create_dataset("x", data=np.arange(7), chunks=2)
    pool.create_dataset("y", data=np.arange(14).reshape(7, 2), chunks=(3, 1), compression="lz4")
    assert as_lists(dn.Table(pool).where("x in (1, 5)")) == {"x": [1, 5], "y": [[2, 3], [10, 11]]}
    assert dn.Table({"r": dn.Ragged(pool["x"], [0, 0, 3, 7])})[[2, 0]]["r"].tolist() == [[3, 4, 5, 6], []]
    with pytest.raises(ValueError, match="'x' has 7 rows, and 'z' has 2"):
        dn.Table({"x": pool["x"], "z": [1, 2]})


@pytest.fixture(params=["table_key", "array_id", "struct"])
def event_map(request, folder):
    """Two runs with their hits, in each layout of the map. A hit's energy is 100 run + 10 key + row."""
    key, row = ("table_key", "row_in_table") if request.param == "table_key" else ("array_id", "array_idx")
    pairs = {key: [[1, 2], [], [2], [3, 1]], row: [[0, 1], [], [0], [0, 1]]}

    def make():
        for run in (0, 1):
            if request.param == "struct":
                flat = {name: lgdo.Array(ragged(rows).values) for name, rows in pairs.items()}
                events = lgdo.Struct({**flat, "cumulative_length": lgdo.Array(np.array([2, 2, 3, 5]))})
            else:
                events = lgdo.Table(
                    {name: lgdo.VectorOfVectors(rows, dtype="i4") for name, rows in pairs.items()}
                )
            lh5.write(events, "tcm", folder / f"tcm{run}.lh5")
            for channel in (1, 2, 3):
                columns = {"energy": 100.0 * run + 10 * channel + np.arange(2), f"only{channel}": np.zeros(2)}
                hits = lgdo.Table({name: lgdo.Array(data) for name, data in columns.items()})
                lh5.write(hits, f"ch{channel}/hit", folder / f"hit{run}.lh5")

    on_root(make)
    return dn.Table.open(folder / "tcm*.lh5", "tcm"), {"key": key, "row": row}


@collective
def test_join(event_map, folder):
    events, names = event_map
    hits = events[[7, 1, 0]].join(folder / "hit*.lh5", "ch{key}/hit", **names)
    assert as_lists(hits) == {"energy": [130, 111, 10, 21], "event": [0, 0, 2, 2], "key": [3, 1, 1, 2]}
    some = events.join(folder / "hit*.lh5", "ch{key}/hit", keys=[2, 3], **names).where("energy > 25")
    assert as_lists(some[["energy", "event"]]) == {"energy": [30, 121, 120, 130], "event": [3, 4, 6, 7]}
    assert events[[1]].join(folder / "hit*.lh5", "ch{key}/hit", **names)["energy"].shape == (0,)
    with pytest.raises(KeyError, match=r"'only1' in all tables of the join: .*hit1.lh5::ch3/hit.* lack it"):
        hits["only1"]
    with pytest.raises(ValueError, match=r"'only1', which is no column in all tables .*ch2/hit.* lack it"):
        hits.with_columns(x="energy").where("only1 > 0")
    with pytest.raises(ValueError, match="one file for each of this table's 2, but got 1"):
        events.join(folder / "hit0.lh5", "ch{key}/hit", **names)
    with pytest.raises(ValueError, match=r"must have the field \{key\} and no other"):
        events.join(folder / "hit*.lh5", "ch{key.__class__}/hit", **names)
    with pytest.raises(dn.DatasetNotFoundError, match=r"hit0\.lh5 has no 'det1'"):
        events.join(folder / "hit*.lh5", "det{key}", **names)


@collective
@pytest.mark.parametrize("rows", [slice(None), [7, 1, 0, 0], [1], []], ids=str)
def test_a_nested_join_gives_the_events_of_awkward(event_map, folder, rows):
    events, names = event_map
    on_root(lambda: write(folder / "other1.lh5", {"ch3/hit/energy": [0.5, 1.5]}))
    files = [folder / "hit0.lh5", folder / "other1.lh5"]
    with pytest.raises(dn.DatasetNotFoundError, match=r"the key 1, but .*other1.*missing='skip'"):
        events.join(files, "ch{key}/hit", **names)
    nested = events[rows].join(files, "ch{key}/hit", nest="geds", missing="skip", **names)
    keys, places = (events[names[name]].to_awkward() for name in ("key", "row"))
    is_second = np.arange(8) >= 4
    kept = (keys == 3) | ~is_second
    energies = awkward.where(is_second, places + 0.5, 10.0 * keys + places)[kept]
    assert nested["geds.energy"].tolist() == energies[rows].tolist() and "geds.event" not in nested
    assert nested[::-1].to_awkward().geds.key.tolist() == keys[kept][rows][::-1].tolist()
    passes = ((awkward.num(energies) == 2) & (awkward.sum(energies, axis=1) > 35)).to_list()
    expected = [entry for entry in nested.index if passes[entry]]
    assert nested.where("count(geds.energy) == 2 and sum(geds.energy) > 35").index.tolist() == expected
    assert [
        row for batch in dn.Loader(nested, 3, shuffle="chunks", comm="self") for row in batch.index
    ].count(1) == (1 in nested.index)
    with pytest.raises(KeyError, match=r"geds\.only1"):
        nested["geds.only1"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "other", [np.array([0, 5], "u1"), dn.Ragged([True], [0, 0, 1])], ids=["integers", "ragged"]
)
def test_files_with_the_same_names_but_other_types(tmp_path, other, order):
    files = [tmp_path / "a.lh5", tmp_path / "b.lh5"]
    for path, column in zip(files, [np.array([True, False]), other], strict=True):
        dn.Table({"n": [1, 2], "q": column}).export(path)
    with pytest.raises((ValueError, KeyError), match=f"column 'q' .*{files[::order][1].name}"):
        dn.Table.open(files[::order], "table")["q"]


@pytest.mark.parametrize("order", [1, -1])
def test_nested_tables_that_differ_between_files(tmp_path, order):
    with h5py.File(tmp_path / "hit.lh5", "w") as file:
        file.update(dict.fromkeys(["ch1/g/a", "ch1/g/b", "ch-1/g/a"], np.arange(2)))
    events = dn.Table({"k": [1, -1], "r": [0, 1]})
    assert events.join(tmp_path / "hit.lh5", "ch{key}", key="k", row="r").columns == ["g.a", "event", "key"]
    dn.Table({"g.a": [1]}).export(tmp_path / "a.lh5")
    dn.Table({"g.a": [1], "g.b": [1]}).export(tmp_path / "b.lh5")
    assert dn.Table.open([tmp_path / "a.lh5", tmp_path / "b.lh5"][::order], "table").columns == ["g.a", "g.b"]


def test_the_legend_packages_read_exported_images(tmp_path):
    images = np.arange(12.0).reshape(3, 2, 2)
    dn.Table({"v": images}).export(tmp_path / "x.lh5")
    np.testing.assert_array_equal(lh5.read("table", str(tmp_path / "x.lh5"))["v"].nda, images)
