"""The quick lookups in HDF5 files, against h5py."""

import random

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.hierarchy import Hierarchy
from dosna_like.io.files import File
from dosna_like.testing._examples import seeds
from tests.table.test_tables import as_lists, write

TYPES = ["u1", ">i2", "f4", "f8", "?", "S3", [("a", "u1"), ("b", "f8")]]
TEXTS = [None, "keV", "", "µs" * 900, np.bytes_("mm"), np.array(["m"], "S1"), 3]


def some_options(chance):
    if chance.random() < 0.2:
        return {}
    return {
        "compression": chance.choice([None, "gzip", "lzf"]),
        "shuffle": chance.random() < 0.5,
        "fletcher32": chance.random() < 0.2,
        "maxshape": chance.choice([None, (None,), (5000,)]),
        "chunks": True,
    }


@given(seeds, st.sampled_from(["earliest", "v108", "v110", "latest"]), st.sampled_from([0] * 5 + [512]))
def test_datasets_of_one_kind_read_as_in_h5py(tmp_path_factory, seed, version, user_block):
    path, chance = tmp_path_factory.mktemp("hierarchy") / "x.h5", random.Random(seed)
    dtype, options, row = np.dtype(chance.choice(TYPES)), some_options(chance), chance.choice([(), (), (3,)])
    options |= {"maxshape": options["maxshape"] + row} if options.get("maxshape") else {}
    with h5py.File(path, "w", libver=version, userblock_size=user_block) as file:
        group = file.create_group("é/g", track_order=chance.random() < 0.2)
        for number in range(chance.choice([3, 3, 12, 300])):
            group[f"link{number}"] = h5py.SoftLink("/é/g/x0") if number % 2 else group
        for number in range(4):
            length = chance.choice([0, 1, 50, 50, 700, 3000])
            tile = (chance.choice([1, 7, 50]), *[chance.choice([2, 3])] * len(row))
            tile = {"chunks": tile if length >= 50 else True} if options else {}
            dataset = group.create_dataset(f"x{number}", (length, *row), dtype, **options | tile)
            values = np.frombuffer(chance.randbytes(dataset.size * dtype.itemsize), "u1") & 1
            written = slice(chance.choice([0, 0, length // 2, length]), length)
            dataset[written] = values.view(dtype).reshape(dataset.shape)[written]
            dataset.attrs.update({f"other{n}": n for n in range(chance.choice([0, 2, 20]))})
            if (text := chance.choice(TEXTS)) is not None:
                dataset.attrs["units"] = text
        del group["link0"]
    hierarchy = Hierarchy(File(str(path)))
    with h5py.File(path) as file:
        assert sorted(hierarchy.members("/é/g")) == sorted(file["é/g"])
        for key in (f"/é/g/{name}" for name in ("x0", "x1", "link2/x2", "x3", "link1")):
            assert hierarchy.members(key) is None and hierarchy.length(key) == len(file[key])
            assert hierarchy.text_attr(key, "units") == metadata.text_attr(file[key], "units")
            source, expected = hierarchy.source(key), file[key][...]
            found = np.empty(source.layout.shape, source.layout.dtype)
            if found.size:
                source.read_into(tuple(slice(0, length) for length in found.shape), found)
            assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


def channels(path, version="earliest", count=12):
    with h5py.File(path, "w", libver=version) as file:
        for channel in range(count):
            for number in range(10):
                data = np.arange(40 + channel, dtype="u1")
                column = file.create_dataset(f"ch{channel}/c{number}", data=data, chunks=(16,), compression=1)
                column.attrs["datatype"] = "array<1>{bool}" if number == 1 else "array<1>{real}"
    return path


@pytest.mark.parametrize("version", ["earliest", "v110", "latest"])
def test_h5py_opens_only_the_first_dataset_of_a_kind(tmp_path, monkeypatch, version):
    path, opened, begin = channels(tmp_path / "a.h5", version), [], h5py.Dataset.__init__
    monkeypatch.setattr(h5py.Dataset, "__init__", lambda *x, **y: opened.append(1) or begin(*x, **y))
    table = dn.Table.open([path, path], "ch*").where("not c1")
    assert table["c2"].tolist() == [0] * 24 and len(opened) <= 1


def columns_by_h5py(path):
    with h5py.File(path) as file:
        groups = [file[key] for key in file if key.startswith("ch")]
        return {name: [x for group in groups for x in group[name][:].tolist()] for name in ("c0", "c5")}


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_damaged_metadata_gives_the_old_values_those_of_h5py_or_an_error(tmp_path, version):
    path, chance, refused = channels(tmp_path / "a.h5", version, 2), random.Random(0), 0
    original, sound = path.read_bytes(), columns_by_h5py(path)
    signatures = (b"TREE", b"SNOD", b"HEAP", b"OHDR", b"FADB", b"FHDB", b"BTLF")
    starts = [at for at in range(len(original)) if original[at : at + 4] in signatures]
    for number in range(100):
        raw = bytearray(original)
        raw[chance.choice(starts) + chance.randrange(48)] ^= 1 << chance.randrange(8)
        (path := tmp_path / f"{number}.h5").write_bytes(raw)
        try:
            table = dn.Table.open(path, "ch*")[["c0", "c5"]].read()
        except (OSError, ValueError, KeyError) as error:
            assert path.name in str(error)
            refused += 1
            continue
        found = {name: column.tolist() for name, column in table.items()}
        assert found == sound or found == columns_by_h5py(path)
    assert 10 < refused < 90


def test_a_file_that_changes_after_it_was_opened(tmp_path):
    path = write(
        tmp_path / "a.h5", {f"{n}/{c}": np.arange(9) for n in "12" for c in "ab"}, compression="gzip"
    )
    table = dn.Table.open(path, "*")
    assert table["a"].sum() == 72
    with h5py.File(path, "a") as file:
        for key in ("2/a", "2/b"):
            del file[key]
            file.create_dataset(key, data=np.full(9, 10**9), compression="gzip", chunks=(2,))
    assert table["a"].sum() == table["b"].sum() == 36 + 9 * 10**9


@pytest.mark.parametrize("version", ["earliest", "latest"])
@pytest.mark.parametrize("track_order", [False, True])
def test_columns_come_in_h5pys_order_and_through_links(tmp_path, version, track_order):
    write(tmp_path / "other.h5", {"g/x": [5, 6], "g/r/cumulative_length": [0, 1], "g/r/flattened_data": [7]})
    with h5py.File(path := tmp_path / "a.h5", "w", libver=version) as file:
        group = file.create_group("t", track_order=track_order)
        group.update({name: [1, 2] for name in "zyxwvutsrq"}, single=3, soft=h5py.SoftLink("/t/z"))
        group.update(far=h5py.ExternalLink("other.h5", "g"), lost=h5py.ExternalLink("lost.h5", "g"))
        expected = [name for name in group if name != "single"]
    table = dn.Table.open(path, "t")
    assert list(dict.fromkeys(name.partition(".")[0] for name in table.columns)) == expected
    assert as_lists(table[["soft", "far.x", "far.r"]]) == {
        "soft": [1, 2],
        "far.x": [5, 6],
        "far.r": [[], [7]],
    }
    with pytest.raises(FileNotFoundError, match=r"lost\.h5"):
        table["lost"]


@pytest.mark.parametrize("is_soft", [False, True])
def test_groups_that_form_a_loop(tmp_path, is_soft):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["t/x"] = [1]
        file["t/again"] = h5py.SoftLink("/t") if is_soft else file["t"]
    with pytest.raises((ValueError, OSError), match="form a loop"):
        dn.Table.open(path, "t")
