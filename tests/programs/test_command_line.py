import json
import os
import re
import shlex

import h5py
import matplotlib.image
import numpy as np
import pytest
import scipy.ndimage
import tifffile

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._cli import main, parser, pictures
from dosna_like.testing._examples import assert_same, values
from tests.support import run

ARRAY = values((6, 20, 30), "u2")
SOURCE = "'é scan.h5::entry/my data'"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside a small scan, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    with h5py.File("é scan.h5", "w") as file:
        file.create_dataset("entry/my data", data=ARRAY, chunks=(1, 20, 30), compression="gzip").attrs[
            "u"
        ] = "mm"
        file["entry/keys"], file["entry/lost"] = [1.0, np.nan, 3.0], h5py.ExternalLink("gone.h5", "/x")
        file["entry/loop"] = file["entry"]

    def call(line, status=0):
        try:
            found = main(shlex.split(line))
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return out + err

    return call


def test_import_list_rechunk_and_export(command):
    command(f"copy {SOURCE} 'store/a pool/raw.h5' --chunks -1,1,-1 --compression zstd --level 5")
    with dn.Cluster("store") as cluster:
        raw = cluster["a pool"]["raw"]
        assert_same(raw[...], ARRAY)
        assert (raw.chunks, raw.compression, raw.compression_opts, raw.attrs["u"]) == (
            (6, 1, 30),
            "zstd",
            5,
            "mm",
        )
    assert "`-- raw.h5  6x20x30  uint16  7.0 KiB  chunks 6x1x30  zstd to" in command("ls store")
    assert json.loads(command("ls 'store/a pool' --json"))["children"][0]["shape"] == [6, 20, 30]
    command("copy 'store/a pool/raw.h5' 'store/a pool/raw.h5' --compression none --overwrite")
    assert json.loads(command("info 'store/a pool/raw.h5' --json"))["compression"] is None
    for target in ("a.tif", "a.NPY --dtype f4", "a.zarr --chunks 4", "a.nxs::counts --resume", "a.h5::x/y"):
        command(f"copy 'store/a pool/raw.h5' {target}")
        assert (dn.open(target.split()[0].partition("::")[0])[...] == ARRAY).all()
    assert dn.open("a.NPY").dtype == "f4" and dn.open("a.zarr").chunks == (4, 4, 4)
    assert len([name for name in os.listdir() if name.startswith(".")]) == 1  # The receipt of --resume.
    command("cleanup .")
    assert not [name for name in os.listdir() if name.startswith(".")]


@pytest.mark.parametrize("target", ["out.h5", "out.tif", "out.zarr"])
def test_a_finished_job_can_be_submitted_again(command, target):
    np.save("in.npy", ARRAY)
    line = f"filter gaussian in.npy {target} --resume --sigma"
    assert command(f"{line} 1").startswith("wrote") and "is done already" in command(f"{line} 1")
    for changed in ("2", "1 --mode wrap", "1 --dtype f8"):
        command(f"{line} {changed}", 1)
    command(f"copy in.npy {target} --overwrite")
    command(f"{line} 1", 1)
    assert command(f"{line} 1 --overwrite").startswith("wrote")
    np.save("in.npy", ARRAY[1:])
    command(f"{line} 1", 1)


@pytest.mark.parametrize("text", ["4,4,4", "4x4x4", "4", "'(4, 4, 4)'", "4X4\N{MULTIPLICATION SIGN}4"])
def test_ways_to_write_a_shape(command, text):
    command(f"copy {SOURCE} out.h5 --chunks {text}")
    assert dn.open("out.h5").chunks == (4, 4, 4)


def test_ls_of_any_hdf5_file(command):
    lines = [" ".join(line.split()) for line in command("ls 'é scan.h5'").splitlines()]
    assert lines[1:5] == [
        "`-- entry/",
        "|-- keys 3 float64 24 B",
        "|-- loop -> /entry",
        "|-- lost -> gone.h5::/x (missing)",
    ]
    assert lines[5].startswith("`-- my data 6x20x30 uint16 7.0 KiB chunks 1x20x30 gzip to")


def test_info_and_stats(command):
    for number, image in enumerate(ARRAY):
        tifffile.imwrite(f"frame {number}.tif", image)
    assert "6x20x30" in command("info 'frame *.tif'") and "@u           mm" in command(f"info {SOURCE}")
    facts = json.loads(command("stats 'frame *.tif' --percentiles 10,50 --json"))
    expected = (
        ARRAY.size,
        ARRAY.min(),
        ARRAY.max(),
        ARRAY.mean(),
        ARRAY.std(),
        *np.percentile(ARRAY, [10, 50]),
    )
    assert list(facts) == ["count", "min", "max", "mean", "std", "p10", "p50"]
    assert tuple(facts.values()) == pytest.approx(expected)
    assert json.loads(command("stats 'é scan.h5::entry/keys' --json"))["mean"] is None
    assert "mean   2\n" in command("stats 'é scan.h5::entry/keys' --skipna")


@pytest.mark.parametrize(
    ("line", "name", "arguments"),
    [
        (
            "gaussian --sigma 0,1.5,1 --mode constant --cval -3",
            "gaussian_filter",
            ((0, 1.5, 1), 0, "f4", "constant", -3),
        ),
        ("uniform --size 1x5x3", "uniform_filter", ((1, 5, 3), "f4")),
        ("median", "median_filter", (3,)),
        ("sobel --axis 1", "sobel", (1, "f4")),
    ],
)
def test_filters(command, line, name, arguments):
    command(f"filter {line} {SOURCE} out.h5")
    with h5py.File("out.h5") as file:
        np.testing.assert_allclose(
            file["data"][...], getattr(scipy.ndimage, name)(ARRAY, *arguments), 1e-5, strict=True
        )


@pytest.mark.parametrize("target", ["new/pool/out.h5", "new/out.tif", "store/p/frames.h5"])
def test_explain_prints_the_plan_and_writes_nothing(command, tmp_path, target):
    pool = dn.Cluster("store").create_pool("p")
    frames = pool.create_dataset("frames", (200, 512, 512), "u2", chunks=(1, -1, -1), compression="zstd")
    before, job = sorted(tmp_path.rglob("*")), {"ranks": 2, "memory": "32MiB"}
    chunks = {} if target.endswith(".tif") else {"chunks": (-1, 1, -1)}
    options = "--explain --ranks 2 --memory 32MiB" + " --chunks -1,1,-1" * bool(chunks)
    smooth = ndimage.gaussian_filter(frames, 2, dtype="f8")
    for line, plan in {
        "copy": frames.explain(**job, **chunks),
        "copy --resume --dtype f4": frames.explain(resume=True, dtype="f4", **job, **chunks),
        "copy --index :50 --bin 2": ndimage.downsample(frames.lazy[:50], 2).explain(**job, **chunks),
        "filter gaussian --sigma 2 --dtype f8": smooth.explain(**job, **chunks),
    }.items():
        assert command(f"{line} store/p/frames.h5 {target} {options}") == f"{plan}\n"
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("kind", sorted(parser._KINDS.keys() - {"distance", "fill-holes"}))
def test_explain_computes_no_filter(command, kind):
    """The chunks are damaged, so that reading one would fail."""
    with h5py.File("a.h5", "w") as file:
        damaged = file.create_dataset("x", (8, 8, 8), "u2", chunks=(8, 8, 8), compression="gzip")
        damaged.id.write_direct_chunk((0, 0, 0), b"?")
    example = command(f"filter {kind} --help").partition("raw.h5 out.h5")[2]
    assert command(f"filter {kind} a.h5 b.h5 {example} --explain").startswith("pass")


def test_show_keeps_its_contrast_beside_a_hot_pixel(command):
    ramp = np.broadcast_to(np.linspace(0, 1, 60), (50, 50, 60)).copy()
    ramp[25, 25, 30] = 1e9
    np.save("ramp.npy", ramp)
    command("show ramp.npy")
    command("show ramp.npy one.png --index 25")
    three, one = (matplotlib.image.imread(name)[..., 0] for name in ("ramp.png", "one.png"))
    assert three.shape[1] > 2 * one.shape[1] and ((one > 0.3) & (one < 0.7)).mean() > 0.1
    command("show 'é scan.h5::entry/keys' line.png")
    assert "already exists; pass --overwrite" in command("show ramp.npy", 1)


@pytest.mark.parametrize(
    ("names", "options", "captions"),
    [
        ("zcyx", "", ["[2, 2, :, :]", "[:, 2, 2, :]", "[:, 2, :, 2]"]),
        ("zcyx", "--index :,0", ["[2, 0, :, :]", "[:, 0, 2, :]", "[:, 0, :, 2]"]),
        ("zcyx", "--axis 2", ["[:, 2, 2, :]"]),
        ("zcyx", "--index :,:,1,1", ["[:, :, 1, 1]"]),
        ("zyxc", "--index 1", ["[1, :, :, 2]"]),
        ("cyx", "", ["[2, :, :]"]),
    ],
)
def test_show_slices_space_and_not_channels(command, monkeypatch, names, options, captions):
    drawn = []
    monkeypatch.setattr(pictures, "save", lambda path, title, panels, *rest: drawn.extend(panels))
    dn.asdataset(np.ones([5] * len(names)), geometry=dn.Geometry(names)).export("cells.h5")
    command(f"show cells.h5 {options}")
    assert drawn == captions


def test_files_that_are_not_of_the_store_are_named(command):
    command(f"copy {SOURCE} out/x.h5")
    command(f"copy {SOURCE} out/y.nxs")
    assert "'out/y.nxs'" in command("verify out") and "y.nxs (not of the store" in command("ls out")


def test_verify_and_cleanup(command):
    command(f"copy {SOURCE} store/p/x.h5")
    assert command("verify store") == "1 dataset read, no damage found\n"
    os.truncate("store/p/x.h5", os.path.getsize("store/p/x.h5") - 10)
    assert "x.h5: the file is truncated" in command("verify store/p/x.h5", 1)
    assert [found["dataset"] for found in json.loads(command("verify store --json", 1))["damage"]] == [
        "store/p/x.h5"
    ]
    command("copy store/p/x.h5 store/p/y.h5 --resume", 1)
    assert len(json.loads(command("cleanup store --json"))["removed"]) == 1
    assert command("cleanup store/p") == "nothing to remove\n" and os.listdir("store/p") == ["x.h5"]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("info absent.h5", 1, "there is no file absent.h5"),
        ("info 'é scan.h5'", 1, "give one as the key: 'entry/my data'"),
        ("info 'é scan.h5::entry/key'", 1, "did you mean 'keys'"),
        ("stats '*.tif'", 1, "no file matches the pattern '*.tif'"),
        (f"copy {SOURCE} 'é scan.h5'", 1, "already exists; pass --overwrite"),
        (f"copy {SOURCE} 'é scan.h5::other' --overwrite", 1, "holds other data"),
        (f"copy {SOURCE} out.png", 1, "end its name with one of"),
        (f"copy {SOURCE} out.tif --compression gzip", 1, "are for HDF5 targets"),
        (f"copy {SOURCE} out.h5 --chunks 4,4", 1, "2 entries, but there are 3 axes"),
        (f"copy {SOURCE} out.h5 --chunks big", 2, "'big' is not like 64"),
        (f"copy {SOURCE} out.h5 --dtype flaot", 2, "is not a NumPy type"),
        (f"copy {SOURCE} out.h5 --threads 0", 1, "at least 1"),
        (f"filter gaussian {SOURCE} out.h5", 2, "--sigma"),
        (f"filter gaussian {SOURCE} out.h5 --sigma -1", 1, "not negative"),
        (f"copy {SOURCE} out.h5 --ranks 4", 2, "go with --explain"),
        (f"filter median {SOURCE} out.h5 --memory 1GiB", 2, "go with --explain"),
        (f"copy {SOURCE} out.h5 --explain --ranks 0", 1, "ranks must be at least 1"),
        (f"copy {SOURCE} out.h5 --explain --memory plenty", 1, 'such as "8GiB"'),
        (f"copy {SOURCE} out.png --explain", 1, "end its name with one of"),
        (f"filter distance {SOURCE} out.h5 --explain", 1, "leave out --explain"),
        (f"filter fill-holes {SOURCE} out.h5 --explain", 1, "leave out --explain"),
        (f"show {SOURCE} --index 6", 1, "out of bounds"),
        ("cleanup absent", 1, "there is no folder"),
        ("verify .", 1, "holds no dataset of a store"),
        ("frobnicate", 2, "invalid choice"),
    ],
)
def test_a_mistake_gives_one_line(command, line, status, words):
    text = command(line, status)
    assert words in text and text.count("\n") == 1 and os.listdir() == ["é scan.h5"]


def test_help_has_examples_that_parse(command):
    assert command("--version") == f"dosna-like {dn.__version__}\n"
    names = (
        "ls",
        "info",
        "stats",
        "show",
        "copy",
        "filter",
        "filter median",
        "label",
        "verify",
        "cleanup",
        "doctor",
        "demo",
    )
    for name in ("", *names):
        examples = command(f"{name} --help").partition("examples:\n")[2].splitlines()
        assert examples and all(
            parser.parse(shlex.split(line.partition("dosna-like ")[2])) for line in examples
        )


def test_only_rank_0_speaks(command):
    def under_mpiexec(line, ok=True):
        done = run(["-m", "dosna_like", *shlex.split(line)], 3, ok=ok)
        return (done.stdout + done.stderr).splitlines()

    assert len(under_mpiexec(f"filter uniform {SOURCE} 'out é.mrc'")) == 1
    assert len(under_mpiexec(f"copy {SOURCE} 'out é.mrc'", ok=False)) == len(under_mpiexec("--version")) == 1
    line = f"copy {SOURCE} new/x.h5 --chunks 2 --explain --memory 1GiB --threads 1"
    assert under_mpiexec(line) == command(f"{line} --ranks 3").splitlines()
    assert not os.path.exists("new")
    findings = {each["check"]: each for each in json.loads("".join(under_mpiexec("doctor --json")))}
    assert "3 ranks" in findings["launcher"]["detail"] and findings["file locks"]["status"] == "ok"


def test_doctor_reports_problems(tmp_path):
    done = run(
        ["-m", "dosna_like", "doctor", tmp_path / "absent"], env={"SLURM_STEP_NUM_TASKS": "2"}, ok=False
    )
    problems = [line for line in done.stdout.splitlines() if " problem " in line]
    assert "does not match" in problems[0] and "cannot write and lock" in problems[1]


@pytest.mark.parametrize("options", ["--size 40x50x60 --chunks 16", f"{SOURCE} --backend memory --sigma 2"])
def test_the_demo(command, options):
    done = run(["-m", "dosna_like", "demo", "--output", "my demo", *shlex.split(options)], 2)
    assert done.stdout.count("Both equal SciPy's result") == 1
    assert matplotlib.image.imread("my demo/demo.png").std() > 0.1


def test_copy_crops_bins_and_clips(command):
    geometry = dn.Geometry("czyx", (None, 2, 1, 1), (None, 0, 0, 0), (None, "nm", "nm", "nm"))
    array = np.arange(2 * 8 * 12 * 12.0).reshape(2, 8, 12, 12) - 900
    dn.asdataset(array, geometry=geometry).export("a.h5")
    command("copy a.h5 out/b.ome.zarr --index '[:, -4:, ..., ::3]' --bin 2 --dtype u1 --levels 2 --clip")
    binned = array[:, -4:, :, ::3].reshape(2, 2, 2, 6, 2, 2, 2).mean((2, 4, 6))
    assert_same(dn.open("out/b.ome.zarr")[...], binned.clip(0, 255).astype("u1"))
    assert re.search(r"axis 1 +z, steps of 4 nanometer, from 9\n", command("info out/b.ome.zarr"))
    assert json.loads(command("info out/b.ome.zarr::1 --json"))["geometry"]["scale"] == [None, 8, 4, 12]
    assert [line.split()[1] for line in command("ls out/b.ome.zarr").splitlines()[1:]] == ["0", "1"]
    assert command("ls 'é scan.h5' --depth 1").splitlines()[1:] == ["`-- entry/ (4 inside)"]
    command("copy a.h5 c.npy --index 1,2 --clip -5,600")
    assert_same(np.load("c.npy"), array[1, 2].clip(-5, 600))
    assert "is not an index" in command("copy a.h5 d.npy --index '__import__(1)'", 2)
    assert "--levels is for" in command("copy a.h5 d.npy --levels 2", 1)
    assert "--clip takes" in command("copy a.h5 d.npy --clip", 1)


def test_show_draws_colours_labels_and_true_proportions(command):
    def colours(line):
        command(f"show {line} --overwrite")
        pixels = (matplotlib.image.imread("p.png")[..., :3] * 255).round()
        found, counts = np.unique(pixels[np.ptp(pixels, axis=2) > 50], axis=0, return_counts=True)
        return pixels, found[counts > 3000].tolist()

    tifffile.imwrite("rgb.tif", np.full((20, 30, 3), [255, 0, 0], "u1"), photometric="rgb")
    assert colours("rgb.tif p.png")[1] == [[255, 0, 0]]
    np.save("labels.npy", np.arange(4, dtype="i4").repeat(200).reshape(20, 40))
    assert len(colours("labels.npy p.png")[1]) == 3 and not colours("labels.npy p.png --no-labels")[1]
    five = np.zeros((3, 2, 10, 20, 20), "f4")
    five[2, 1, :, 7] = np.nan
    dn.asdataset(five, geometry=dn.Geometry("tczyx", (1, None, 4, 1, 1), units="nm")).export("five.h5")
    pixels, (red,) = colours("five.h5 p.png --index 2,1,:,7")
    height, width = np.ptp(np.nonzero((pixels == red).all(2)), axis=1)
    assert height / width == pytest.approx(2, 0.05)


@pytest.mark.parametrize(
    ("line", "function", "arguments"),
    [
        (
            "percentile --percentile 20 --size 1x3x3",
            "percentile_filter",
            {"percentile": 20, "size": (1, 3, 3)},
        ),
        ("white-tophat --mode wrap", "white_tophat", {"size": 3, "mode": "wrap"}),
        ("binary-erosion --iterations 2", "binary_erosion", {"iterations": 2}),
        ("fill-holes", "binary_fill_holes", {}),
    ],
)
def test_further_filters(command, line, function, arguments):
    np.save("a.npy", array := ARRAY % 23)
    command(f"filter {line} a.npy b.npy")
    assert_same(np.load("b.npy"), getattr(scipy.ndimage, function)(array, **arguments))


def test_binning_spares_an_axis_of_channels_whatever_its_name(command):
    geometry = dn.Geometry(["dye", "y", "x"], types=["channel", None, None])
    dn.asdataset(np.ones((2, 4, 6)), geometry=geometry).export("dyes.h5")
    command("copy dyes.h5 binned.h5 --bin 2")
    assert dn.open("binned.h5").shape == (2, 2, 3)


def test_control_characters_are_shown_escaped(command, recwarn):
    odd, shown = "a\x1b[2J\n\r\x9b\u202eé", r"a\x1b[2J\n\r\x9b\u202eé"
    geometry = dn.Geometry([odd, "x"], scale=(1, 2), units=odd)
    dn.asdataset(ARRAY[0], geometry=geometry).export(f"{odd}.h5", odd)
    with h5py.File(f"{odd}.h5", "r+") as file:
        file[odd].attrs.update({odd: odd, "bytes": np.bytes_(odd.encode()), "list": [odd], "units": odd})
        file["link"] = h5py.SoftLink(f"/{odd}{odd}")
    source, dataset = shlex.quote(f"{odd}.h5::{odd}"), dn.open(f"{odd}.h5", odd)
    table = dn.Table({odd: dataset})
    for text, count, lines in [
        (command(f"ls {shlex.quote(odd)}.h5"), 4, 5),
        (command(f"info {source}"), 8, 12),
        (command(f"show {source} {shlex.quote(odd)}.png"), 1, 1),
        (command(f"label {source} l.h5 --threshold 9 --table {shlex.quote(odd)}.lh5"), 1, 3),
        (command(f"copy {source} {shlex.quote(odd)}.nxs"), 1, 1),
        (command(f"info {shlex.quote(odd)}.npy", 1), 1, 1),
        (repr(table), 1, 1),
        (repr(dataset.geometry), 3, 1),
        (repr(dataset.attrs), 4, 1),
    ]:
        assert text.replace("\n", "").isprintable(), text
        assert (text.count(shown), len(text.splitlines())) == (count, lines), text
    assert not [each for each in recwarn if "Glyph" in str(each.message)]
