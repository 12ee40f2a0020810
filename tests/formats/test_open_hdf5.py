"""HDF5 files whose bytes are easily misread, and files that a writer holds open."""

import ctypes
import multiprocessing
import struct
import subprocess

import h5py
import hdf5plugin
import numpy as np
import pytest

import dosna_like as dn
from dosna_like.formats.hdf5.library import LibrarySource
from dosna_like.io import descriptor
from dosna_like.io.descriptor import Descriptor
from dosna_like.testing._examples import assert_same
from tests.formats.generators.hdf5_files import leave_edges_unfiltered
from tests.support import finish, run, script, start

ROWS = np.repeat(np.arange(10)[:, None], 1000, 1)
NOISE = np.random.default_rng(0).integers(1 << 40, size=1000)
versions = pytest.mark.parametrize("libver", ["earliest", "latest"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def write(path, data, file_options=None, **options):
    with h5py.File(path, "w", **file_options or {}) as file:
        file.create_dataset("data", data=data, **options)
    return path


def is_damage(caught):
    return isinstance(caught.value, dn.CorruptDataError)


def test_a_bitshuffle_filter_with_no_item_size_is_damage(path):
    with h5py.File(write(path, ROWS, **hdf5plugin.Bitshuffle())) as file:
        values = file["data"].id.get_create_plist().get_filter(0)[2]
    sound, damaged = (struct.pack("<5I", *values[:2], size, *values[3:]) for size in (values[2], 0))
    path.write_bytes(path.read_bytes().replace(sound, damaged, 1))
    with pytest.raises(dn.CorruptDataError, match="block size is impossible"):
        dn.open(path)[...]


def test_a_virtual_dataset_of_unlimited_extent_is_refused(path):
    space, plist = (
        h5py.h5s.create_simple((4,), (h5py.h5s.UNLIMITED,)),
        h5py.h5p.create(h5py.h5p.DATASET_CREATE),
    )
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (1,), (1,))
    plist.set_virtual(space, b".", b"source", space)
    with h5py.File(path, "w") as file:
        file.create_dataset("source", data=np.arange(4), maxshape=(None,))
        h5py.h5d.create(file.id, b"data", h5py.h5t.NATIVE_INT64, space, plist)
    with pytest.raises(ValueError, match="unlimited extent"):
        dn.open(path, "data")


def test_an_unlimited_axis_other_than_the_first(path):
    array = np.arange(1, 13).reshape(2, 6)
    write(path, array, {"libver": "latest"}, chunks=(1, 2), maxshape=(2, None))
    assert_same(dn.open(path)[...], array)


def test_a_user_block_under_an_old_library(path, monkeypatch):
    write(path, ROWS, {"userblock_size": 512}, compression="gzip")
    monkeypatch.setattr(h5py.version, "hdf5_version_tuple", (1, 14, 3))
    dataset = dn.open(path)
    assert isinstance(dataset._slot.get().reader(), LibrarySource)
    assert_same(dataset[...], ROWS)


@versions
def test_edge_chunks_that_are_not_filtered(path, libver):
    plist, array = h5py.h5p.create(h5py.h5p.DATASET_CREATE), np.arange(1000, 1010)
    plist.set_chunk((4,))
    leave_edges_unfiltered(plist)
    write(path, array, {"libver": libver}, chunks=(4,), shuffle=True, dcpl=plist)
    assert_same(dn.open(path)[...], array)


def test_virtual_datasets_convert_as_hdf5_does(path, tmp_path):
    sources = {"u": np.array([0xFFFFFFFF, 1], "u4"), "f": np.array([-1e30, 2.9]), "s": np.array([b"1", b"2"])}
    layout = h5py.VirtualLayout((3, 2), "i4")
    for row, (name, array) in enumerate(sources.items()):
        layout[row] = h5py.VirtualSource(str(write(tmp_path / name, array)), "data", (2,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)
    assert dn.open(path)[:2].tolist() == [[2147483647, 1], [-2147483648, 2]]
    with pytest.raises(TypeError, match=r"holds \|S1, which HDF5 cannot convert to the int32"):
        dn.open(path)[2]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"maxshape": (None, 1000)}], ids=str)
@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_metadata_cache_image(path, options, from_the_start):
    """It has the true headers and indexes. HDF5 2.0 itself cannot read the one of an extensible array."""
    plist = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    plist.set_libver_bounds(h5py.h5f.LIBVER_LATEST, h5py.h5f.LIBVER_LATEST)
    wanted = struct.pack("i??i", 1, True, False, -1)
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_mdc_image_config(ctypes.c_int64(plist.id), wanted) >= 0
    with h5py.File(
        h5py.h5f.create(bytes(path), fapl=plist) if from_the_start else path, "a", libver="latest"
    ) as file:
        data = file.create_dataset("t/data", (10, 1000), "i8", chunks=(1, 1000), **options)
        data[:3] = ROWS[:3]
        if from_the_start:
            data[3:] = ROWS[3:]
    if not from_the_start:
        with h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDWR, fapl=plist)) as file:
            file["t/data"][3:] = ROWS[3:]
    if "maxshape" in options and h5py.version.hdf5_version_tuple < (2, 2):
        code = f"""
            try:
                assert dn.open({str(path)!r})[9, 0] == 9
            except OSError as error:
                print(error, flush=True)
            os._exit(0)  # HDF5 crashes as it shuts down.
        """
        assert "damaged" not in run(code).stdout
        return
    assert_same(dn.open(path)[...], ROWS)
    assert_same(dn.Table.open(path, "t")["data"], ROWS)


def test_one_part_of_a_family_is_no_damage(tmp_path):
    write(tmp_path / "a%d.h5", ROWS, {"driver": "family", "memb_size": 1 << 14})
    with pytest.raises(OSError, match="one part of an HDF5 file") as caught:
        dn.open(tmp_path / "a0.h5")
    assert not is_damage(caught)


def test_each_kind_of_link_has_its_own_prefix(path, tmp_path, monkeypatch):
    for number, folder in enumerate([tmp_path, tmp_path / "EXT", tmp_path / "VDS"]):
        folder.mkdir(exist_ok=True)
        write(folder / "part.h5", [number])
    layout = h5py.VirtualLayout((1,), "i8")
    layout[:] = h5py.VirtualSource("part.h5", "data", (1,))
    with h5py.File(path, "w") as file:
        file["linked"], _ = (
            h5py.ExternalLink("part.h5", "data"),
            file.create_virtual_dataset("virtual", layout),
        )
    for kind, expected in (("EXT", [1, 0]), ("VDS", [0, 2])):
        with monkeypatch.context() as patch, h5py.File(path) as file:
            patch.setenv(f"HDF5_{kind}_PREFIX", str(tmp_path / kind))
            keys = "linked", "virtual"
            assert [dn.open(path, key)[0] for key in keys] == [file[key][0] for key in keys] == expected


def test_a_c_library_without_statx(path, monkeypatch):
    monkeypatch.setattr(descriptor, "libc", object())
    assert_same(dn.open(write(path, ROWS))[...], ROWS)
    with pytest.raises(OSError, match=r"needs statx.*glibc 2\.28"):
        descriptor.statx(str(path), ask_server=True)


def test_a_filter_that_is_not_installed(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=ROWS, chunks=(5, 1000), **hdf5plugin.BZip2())
    raw = path.read_bytes()
    place = raw.index(b"bzip2") - 8  # The filter's number leads its entry.
    path.write_bytes(raw[:place] + (399).to_bytes(2, "little") + raw[place + 2 :])
    with pytest.raises(OSError, match=r"needs HDF5 filter 399 \(bzip2\), which is not installed") as caught:
        dn.open(path)[0]
    assert not is_damage(caught)


def test_a_missing_external_file_is_no_damage(path, tmp_path):
    (raw := tmp_path / "raw").touch()
    write(path, ROWS, external=[(raw, 0, ROWS.nbytes)])
    raw.unlink()
    with pytest.raises(OSError, match="the external files that hold") as caught:
        dn.open(path)[0]
    assert not is_damage(caught)


def test_h5py_reads_no_zeros_from_a_truncated_file(path):
    write(path, ROWS, {"libver": "latest"}, chunks=(10, 100), maxshape=(10, None))
    path.write_bytes(path.read_bytes()[:-100])
    assert_same(dn.open(path)[:, :100], ROWS[:, :100])
    with pytest.raises(dn.CorruptDataError, match="truncated"):
        dn.open(path)[...]


def test_h5py_can_copy_a_dataset_that_h5py_reads(tmp_path):
    write(tmp_path / "a.h5", np.arange(1 << 18), chunks=(1 << 14,), **hdf5plugin.BZip2())
    code = """
        import faulthandler, h5py
        faulthandler.dump_traceback_later(60, exit=True)
        with h5py.File("b.h5", "w") as file:
            file["copy"] = dn.open("a.h5")
            assert file["copy"][-1] == (1 << 18) - 1
    """
    run(code, cwd=tmp_path)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_following_a_writer_in_swmr_mode(path, compression):
    code = f"""
        import h5py
        with h5py.File({str(path)!r}, "w", libver="latest") as file:
            data = file.create_dataset(
                "data", (0, 4), "i8", maxshape=(None, 4), chunks=(3, 4), compression={compression!r}
            )
            file.swmr_mode = True
            for row in range(600):
                data.resize(row + 1, 0)
                data[row] = row
                data.flush()
                if row in (0, 599):
                    print(flush=True), input()
    """
    writer = start(script(code), stdin=subprocess.PIPE)
    writer.stdout.readline()
    print(file=writer.stdin, flush=True)
    found = dn.open(path)[...]
    while len(found) < 600 and writer.poll() is None:
        # The last row can be there before its values, in h5py's own reader too.
        assert found[:-1, 3].tolist() == list(range(len(found) - 1))
        found = dn.open(path)[...]
    writer.stdout.readline()
    assert dn.open(path)[:, 0].tolist() == list(range(600))
    print(file=writer.stdin, flush=True)
    assert finish(writer).returncode == 0


def test_reads_that_meet_the_writes_of_a_swmr_writer_are_repeated(path, monkeypatch):
    """In turn, each read of the metadata gets a wrong byte once."""
    read, countdown = Descriptor.read, 0

    def torn(file, offset, count):
        nonlocal countdown
        data = read(file, offset, count)
        countdown -= (is_metadata := data[:4] in (b"OHDR", b"EAHD", b"EAIB") and len(data) > 40)
        return data[:30] + bytes([data[30] ^ 1]) + data[31:] if is_metadata and not countdown else data

    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("data", data=ROWS, maxshape=(None, ROWS.shape[1]), chunks=(5, ROWS.shape[1]))
        file.swmr_mode = True
        monkeypatch.setattr(Descriptor, "read", torn)
        for turn in range(1, 100):
            countdown = turn
            assert_same(dn.open(path, "data")[...], ROWS)
            if countdown > 0:
                break
    assert 4 < turn < 99


def rewrite(data):
    """Chunks change their size, so that HDF5 gives their places to others."""
    data[2] = data[3] = NOISE
    data[7], data[8] = 1 << 33, NOISE % 2
    data[5] = 55


@versions
@pytest.mark.parametrize("stored", [False, True])
def test_beside_an_unflushed_handle_of_this_process(path, disk, folder, libver, stored):
    if stored:
        path = folder / "store/pool/x.h5"
        dataset = disk.create_dataset("x", data=ROWS, chunks=(1, 1000), compression="gzip")
    else:
        dataset = dn.open(write(path, ROWS, {"libver": libver}, chunks=(1, 1000), compression="gzip"))
    expected = ROWS.copy()
    rewrite(expected)
    with h5py.File(path, "r+", rdcc_nbytes=0) as file:
        rewrite(file["data"])
        assert_same(dataset[...], expected)
        assert_same(dn.open(path, "data")[...], expected)
        child = multiprocessing.get_context("fork").Process(target=refuses, args=(dataset,))
        child.start(), child.join(60)
        assert child.exitcode == 0
    assert_same(dataset[...], expected)


@versions
@pytest.mark.parametrize("chunks", [None, (1, 1000)])
def test_uncompressed_values_that_this_process_has_yet_to_flush(path, libver, chunks):
    before = dn.open(write(path, ROWS, {"libver": libver}, chunks=chunks))
    with h5py.File(path, "r+") as file:
        (data := file["data"])[3, 5] = -7
        assert before[3, 5] == (during := dn.open(path))[3, 5] == data[3, 5] == -7
    assert before[3, 5] == during[3, 5] == -7


def refuses(dataset):
    with pytest.raises(OSError, match=r"another process has .* open for writing") as caught:
        dataset[2]
    assert not is_damage(caught)


def holder(path, locking=True):
    """A process that has changed a row, and holds the file open until it is told to go on."""
    code = f"""
        import h5py
        with h5py.File({str(path)!r}, "r+", rdcc_nbytes=0, locking={locking}) as file:
            file["data"][9] = 99
            print(flush=True), input()
    """
    job = start(script(code), stdin=subprocess.PIPE)
    job.stdout.readline()
    return job


@versions
def test_beside_a_handle_of_another_process(path, libver):
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("data", data=ROWS, chunks=(1, 1000), compression="gzip")
        file.create_dataset("plain", data=ROWS, chunks=(1, 1000))
    before, writer = dn.open(path, "data"), holder(path)
    during = dn.open(path, "data")
    refuses(before), refuses(during)
    assert_same(dn.open(path, "plain")[...], ROWS)
    writer.communicate("\n", timeout=60)
    assert before[9, 0] == during[9, 0] == 99


@versions
def test_a_writer_that_takes_no_locks_is_named_in_a_warning(path, libver):
    writer = holder(write(path, ROWS, {"libver": libver}, chunks=(1, 1000), compression="gzip"), False)
    with pytest.warns(dn.DataWarning, match="is marked as open for writing"):
        assert_same(dn.open(path)[0], ROWS[0])
    writer.communicate("\n", timeout=60)


@versions
def test_a_file_that_was_never_flushed_is_not_called_damaged(path, libver):
    with h5py.File(path, "w", libver=libver) as file:
        file["data"] = ROWS
        with pytest.raises(OSError, match="flush or close it") as caught:
            dn.open(path)
    assert not is_damage(caught)


def test_a_name_that_is_not_utf_8_is_named(path):
    with h5py.File(path, "w") as file:
        file[b"caf\xe9"] = file["data"] = ROWS
    with pytest.raises(ValueError, match=r"caf.*is not UTF-8"):
        dn.open(path)
    assert_same(dn.open(path, "data")[...], ROWS)
