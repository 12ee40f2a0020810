"""The command `label`, and the examples that find pores, split cells and blend tiles."""

import os
import runpy
import shlex

import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._cli import main
from dosna_like.testing._examples import assert_same, values
from tests.support import ROOT, run

ARRAY = values((6, 20, 30), "u2")


@pytest.fixture
def label(tmp_path, monkeypatch, capsys):
    """Runs the command on ARRAY, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", ARRAY)

    def call(line, status=0):
        found, printed = main(["label", "in.npy", *shlex.split(line)]), "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return call


@pytest.mark.parametrize("target", ["labels.h5", "labels.tif"])
def test_the_command_writes_labels_and_a_table(label, target):
    expected, count = scipy.ndimage.label(ARRAY > 80)
    line = f"{target} --table new/objects.h5 --resume --threshold"
    assert f"found {count} objects above 80\n" in label(f"{line} 80")
    assert_same(dn.open(target)[...], expected)
    table = dn.Table.open("new/objects.h5", "table")
    assert_same(table["size"], np.bincount(expected.ravel())[1:])
    assert_same(table["max"], scipy.ndimage.maximum(ARRAY, expected, range(1, count + 1)))
    assert "is done already" in label(f"{line} 80") and "already exists" in label(f"{line} 70", 1)
    assert "found 0 objects" in label(f"{line} 100 --overwrite")
    assert len(dn.Table.open("new/objects.h5", "table")) == 0


def test_the_levels_of_a_pyramid_hold_labels_and_not_their_means(label):
    label("labels.ome.zarr --threshold 30 --levels 2")
    fine, coarse = (dn.open("labels.ome.zarr", level) for level in "01")
    assert_same(coarse[...], ndimage.downsample(fine, factors=2, method="mode")[...])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--threshold nan", "must be a number"),
        ("--threshold 1 --table objects.csv", "must end in .h5"),
        ("--threshold 1 --table ./out.h5 --overwrite", "three different files"),
        ("--threshold 1 --table old.h5", "pass --overwrite"),
    ],
)
def test_the_command_refuses_before_it_writes(label, tmp_path, options, words):
    (tmp_path / "old.h5").touch()
    assert words in label(f"out.h5 {options}", 1)
    assert sorted(os.listdir()) == ["in.npy", "old.h5"]


@pytest.mark.parametrize("blocker", ["in.npy", "link"])
@pytest.mark.parametrize("line", ["out.h5 --table {}/table.h5", "{}/out.h5"])
def test_what_is_no_folder_is_refused_before_the_labelling(label, tmp_path, line, blocker):
    os.symlink("nowhere", "link")
    printed = label(f"{line.format(blocker)} --threshold 1", 1)
    assert f"Not a directory: '{tmp_path / blocker}'" in printed and "found" not in printed
    assert sorted(os.listdir()) == ["in.npy", "link"]


def check_pores(folder, ranks, *source):
    run([ROOT / "scripts/examples/pores.py", *source, "--output", folder], ranks)
    smooth, labels, pores = (
        dn.open(folder / f"sample/{name}.h5")[...] for name in ("smooth", "labels", "pores")
    )
    assert_same(labels, scipy.ndimage.label(smooth < np.percentile(smooth, 7))[0])
    large = (labels > 0) & (np.bincount(labels.ravel()) >= 30)[labels]
    assert_same(pores, scipy.ndimage.label(large)[0])
    assert 0 < pores.max() < labels.max()
    assert_same(dn.Table.open(folder / "pores.lh5", "table")["size"], np.bincount(pores.ravel())[1:])
    assert (folder / "pores.png").read_bytes().startswith(b"\x89PNG")


def test_pores_of_generated_data(tmp_path):
    check_pores(tmp_path, 3)


def test_pores_of_a_scan(tmp_path, samples):
    check_pores(tmp_path, None, samples / "k11-18014.nxs", "entry/imaging/data")


def test_touching_cells_are_split_and_exported(tmp_path):
    example = ROOT / "scripts/examples/cells.py"
    printed = run([example, "--output", tmp_path], 2).stdout
    centres = runpy.run_path(example)["cell_centres"]()
    labels, table = dn.open(tmp_path / "cells.ome.zarr", "0"), dn.Table.open(tmp_path / "cells.h5", "table")
    assert sorted(labels[...][tuple(centres.round().astype(int).T)]) == list(range(1, len(centres) + 1))
    assert_same(table["size"], np.bincount(labels[...].ravel())[1:])
    assert f"into {len(centres)} cells" in printed and labels.geometry.scale == (0.5, 0.5, 0.5)
    assert (tmp_path / "cells.png").read_bytes().startswith(b"\x89PNG")


def test_blended_tiles_have_no_seams(tmp_path):
    pytest.importorskip("torch")
    run([path := ROOT / "scripts/examples/tiled_inference.py", "--side", "400", "--output", tmp_path], 2)
    example, image = runpy.run_path(path), dn.open(tmp_path / "slide/image.h5")[:]
    expected = example["predict"](example["new_network"](), image)
    np.testing.assert_allclose(dn.open(tmp_path / "slide/scores.h5")[:], expected, atol=1e-3)
