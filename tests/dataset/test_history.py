"""`ds.history`, and the units that a result keeps."""

import datetime
import functools
import json

import h5py
import numpy as np
import pytest

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._cli import main
from dosna_like.testing._examples import values

collective = pytest.mark.collective
DATA = values((6, 8), "f4")


def steps(dataset):
    return [(record["name"], *record["steps"]) for record in dataset.history]


def scaled(block, key):
    return 2 * block


@collective
def test_a_result_tells_how_it_and_its_inputs_were_made(pool):
    raw = pool.create_dataset("raw", data=DATA, chunks=4)
    dark = raw.min(axis=0, name="dark")
    smooth = ndimage.uniform_filter(raw - dark, 3, mode="wrap")
    mask = pool.store({"mask": (smooth > smooth.lazy.mean(), {"compression": "lz4"})})["mask"]
    mask.apply(functools.partial(scaled, key="s3cret"), halo=1, dtype="u1")
    for _ in range(2):
        with mask.writer() as w:
            w[0] = 1
    assert steps(mask) == [
        ("raw", "create_dataset(array(6, 8), chunks=4)"),
        ("dark", "min(raw, axis=0)"),
        (
            "mask",
            "t1 = uniform_filter(raw - dark, size=3, mode='wrap', cval=0.0, origin=0)",
            "store(t1 > t1.mean(), compression='lz4')",
        ),
        ("mask", "apply(mask, func=scaled, halo=1, dtype='u1')"),
        ("mask", "writer()"),
    ]
    record = pool["mask"].history[2]
    assert (record["inputs"], record["version"]) == (["raw", "dark"], dn.__version__)
    assert (
        abs(datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(record["time"])).seconds
        < 600
    )
    assert json.loads(json.dumps(mask.history)) == mask.history == mask.copy("copy").history[:-1]
    assert smooth.history == dark.history and not mask.attrs and "dosna_like_history" not in mask.attrs
    assert steps(ndimage.median_filter(raw, "median", 3))[-1][1].startswith("median_filter(raw, size=3")
    lazy = ndimage.sobel(raw, 0, "f8").copy("lazy")
    for edges in (lazy, ndimage.sobel(raw, "edges", 0, dtype="f8")):
        assert "sobel(raw, axis=0, mode='reflect', cval=0.0, dtype='f8')" in steps(edges)[-1][1]
    mask.load(DATA > 0)
    assert steps(mask) == [("mask", "load(array(6, 8))")]


@collective
@pytest.mark.parametrize("name", ["a.h5", "a.nxs", "a.zarr", "a.tif"])
def test_it_travels_with_exports_and_holds_no_folder(disk, folder, name):
    x = disk.create_dataset("x", data=DATA)
    x.export(folder / name)
    found = dn.open(folder / name)
    assert found.history == x.history and "dosna_like_history" not in found.attrs
    (found + 1).export(folder / "b.h5", "inner/key")
    y = dn.open(folder / "b.h5", "inner/key").copy("y", pool=disk)
    assert steps(y)[1:] == [("b.h5", f"export({name} + 1)"), ("y", "copy(b.h5::inner/key)")]
    assert folder.name not in json.dumps(y.history)


def test_its_size_is_bounded():
    x = dn.Cluster("label", backend="memory").create_pool("p").create_dataset("é" * 100, 3)
    for _ in range(60):
        x.apply(np.negative)
    long = functools.reduce(lambda e, n: np.maximum(e, x + n), range(2000), x).copy("long")
    first, second, *rest = long.history
    assert len(json.dumps(long.history)) <= 16_000 and len(rest[-1]["steps"]) == 21
    assert first == x.history[0] and 2 + second["omitted"] + len(rest) == 62


@pytest.mark.parametrize("text", ["", "{}", "[" * 10**5, '[1, {"time": 2}]', 5], ids=range(5))
def test_what_is_no_history_is_passed_over(disk, tmp_path, text):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=DATA).attrs["dosna_like_history"] = text
    assert steps(dn.open(tmp_path / "a.h5").copy("y", pool=disk)) == [("y", "copy(a.h5)")]


def test_info_and_the_notebook_show_it(disk, folder, capsys):
    x = disk.create_dataset("<b>\x1b", data=DATA)
    y = (x + 1).copy("y")
    main(["info", str(folder / "store/pool/y.h5")])
    lines = capsys.readouterr().out.splitlines()
    assert lines[-2].startswith("history") and lines[-1].endswith(r"y = copy(<b>\x1b + 1)")
    main(["info", "--json", str(folder / "store/pool/y.h5")])
    assert json.loads(capsys.readouterr().out)["history"] == y.history
    assert r"y = copy(&lt;b&gt;\x1b + 1)</td>" in y._repr_html_()


@collective
def test_units_stay_where_they_hold(disk, folder):
    x = disk.create_dataset("x", data=DATA)
    x.attrs.update(units="K", other=1)
    kept = [
        ndimage.gaussian_filter(x, 1),
        ndimage.median_filter(x.T, 3).lazy[1:].astype("f8"),
        ndimage.convolve(x, np.full((2, 2), 0.25)),
        ndimage.zoom(x, 2, order=1),
        x.lazy.std(0),
    ]
    lost = [
        ndimage.gaussian_filter(x, 1, order=(0, 1)),
        ndimage.uniform_filter(ndimage.sobel(x)),
        ndimage.convolve(x, np.ones((2, 2))),
        ndimage.median_filter(x * x, 3),
        x.map(np.square, dtype="f4"),
        x.lazy.var(0),
        x.astype(bool),
        x + 273.15,
    ]
    assert [dict(each.attrs) for each in kept + lost] == [{"units": "K"}] * len(kept) + [{}] * len(lost)
    stored = [kept[0].copy("a"), ndimage.uniform_filter(x, "b", 3), x.mean(axis=0, name="c")]
    kept[0].export(folder / "a.h5")
    assert [dict(each.attrs) for each in (*stored, dn.open(folder / "a.h5"))] == [{"units": "K"}] * 4
    weights = disk.create_dataset("weights", data=np.full((2, 2), 0.25))
    assert dict(ndimage.convolve(x, weights, name="mean").attrs) == {"units": "K"}
    assert not ndimage.laplace(x, "d").attrs and not ndimage.label(x, "e")[0].attrs
    x.attrs["scale_factor"] = 0.1
    assert not ndimage.gaussian_filter(x, 1).attrs
