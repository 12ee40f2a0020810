"""Several files as one dataset: their axes, their order and their attributes."""

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values

pytestmark = pytest.mark.filterwarnings("error::dosna_like.DataWarning")
FRAMES = values((6, 8, 9), "u2")


def saved(folder, arrays):
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)
    return folder / "*.npy"


def with_attrs(folder, *attributes):
    for number, attrs in enumerate(attributes):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("data", data=[number]).attrs.update(attrs)
    return folder / "*.h5"


@pytest.mark.parametrize("split", [1, 5])
@pytest.mark.parametrize(("suffix", "write"), [("tif", tifffile.imwrite), ("mrcs", mrcfile.write)])
def test_a_stack_of_one_frame(tmp_path, split, suffix, write):
    for number, part in enumerate(np.split(FRAMES, [split])):
        write(tmp_path / f"{number}.{suffix}", part.squeeze())
    assert_same(dn.open(tmp_path / "*")[...], FRAMES)


def test_images_of_five_bands(tmp_path):
    images = values((3, 8, 9, 5), "u2")
    for number, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"{number}.tif", image, photometric="minisblack", planarconfig="contig")
    assert_same(dn.open(tmp_path)[...], images)


def test_three_frames_that_tifffile_stored_as_colours(tmp_path):
    tifffile.imwrite(tmp_path / "0.tif", FRAMES[:5])
    tifffile.imwrite(tmp_path / "1.tif", FRAMES[3:], photometric="rgb", planarconfig="separate")
    assert_same(dn.open(tmp_path)[...], np.concatenate([FRAMES[:5], FRAMES[3:]]))


def test_the_choice_of_join(tmp_path):
    files = saved(tmp_path, FRAMES[:2])
    assert_same(dn.open(files, join="rows")[...], np.concatenate(FRAMES[:2]))
    assert_same(dn.open(tmp_path / "1.npy", join="stack")[...], FRAMES[1:2])
    with pytest.raises(ValueError, match=r"1\.npy holds \(3, 9\).*pass join='rows'"):
        dn.open(saved(tmp_path, [FRAMES[0], FRAMES[1, :3]]))
    with pytest.raises(ValueError, match=r"1\.npy holds \(8, 9\) uint16, which cannot be joined"):
        dn.open(saved(tmp_path, [FRAMES, FRAMES[0]]))
    assert dn.open(saved(tmp_path, [1, 2]))[...].tolist() == [1, 2]
    with pytest.raises(ValueError, match="a scalar, which has no rows; pass join='stack'"):
        dn.open(files, join="rows")
    with pytest.raises(ValueError, match="join must be 'stack', 'rows' or None, not 'row'"):
        dn.open(files, join="row")


@pytest.mark.parametrize(
    ("names", "warns"),
    [
        (["z1.5um", "z1.25um", "z1.75um"], True),
        (["tilt_5", "tilt_-5", "tilt_-10"], True),
        (["z1.25um", "z1.50um", "z10.00um"], False),
        (["scan-2", "scan-10", "scan-2024-01-02"], False),
    ],
)
def test_names_that_have_two_orders(tmp_path, recwarn, names, warns):
    for number, name in enumerate(names):
        np.save(tmp_path / f"{name}.npy", [number])
    assert dn.open([tmp_path / f"{name}.npy" for name in names])[...].tolist() == [0, 1, 2] and not recwarn
    assert dn.open(tmp_path / "*")[...].tolist() == [0, 1, 2]
    assert ["the order differs" in str(each.message) for each in recwarn] == [True] * warns


def test_attributes_that_differ_are_left_out(tmp_path):
    shared = {"gap": np.nan, "axes": ["x", "y"], "grid": np.eye(2)}
    first, second = (
        {"scale_factor": 0.1, "units": "K"},
        {"scale_factor": 0.2, "units": np.bytes_("K"), "extra": 1},
    )
    with pytest.warns(dn.DataWarning, match=r"attributes 'scale_factor', 'extra',.* differs between .*1\.h5"):
        dataset = dn.open(with_attrs(tmp_path, shared | first, shared | second))
    assert set(dataset.attrs) == {"gap", "axes", "grid", "units"}


def test_other_units_are_refused(tmp_path):
    with pytest.raises(
        ValueError, match=r"2\.h5 has the units 'MeV', which cannot be joined to the 'keV' of"
    ):
        dn.open(with_attrs(tmp_path, {}, {"units": "keV"}, {"units": "MeV"}))
