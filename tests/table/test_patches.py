"""Windows of images and volumes."""

import itertools
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values

NUMPY_MODES = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
}


@pytest.mark.parametrize("boundary", [None, "reflect", "constant"])
def test_patches(pool, boundary):
    image, label = values((9, 10, 3), "u1"), values((9, 10), "i2", 1)
    columns = {"image": pool.create_dataset("x", data=image, chunks=4, compression="gzip"), "label": label}
    with warnings.catch_warnings(action="error"):
        found = dn.patches(columns, (4, 5), (3, 4), boundary=boundary)[::-1].read()
    origins = [
        [y, x] for y in ((0, 3, 6) if boundary else (0, 3)) for x in ((0, 4, 8) if boundary else (0, 4))
    ]
    assert found["origin"].tolist() == origins[::-1]
    for name, array in (("image", image), ("label", label)):
        full = np.pad(
            array,
            [(0, 4), (0, 4), (0, 0)][: array.ndim],
            "symmetric" if boundary == "reflect" else "constant",
        )
        assert_same(found[name], np.array([full[y : y + 4, x : x + 5] for y, x in origins[::-1]]))
    assert len(dn.patches(columns, (3, 5))) == 6
    with pytest.raises(ValueError, match="agree in their first 2 axes"):
        dn.patches({"a": image, "b": label.T}, (2, 2))


def by_numpy(array, axes, corner, shape, boundary):
    for axis, start, size in zip(axes, corner, shape, strict=True):
        widths = [(40, 40) if each == axis % array.ndim else (0, 0) for each in range(array.ndim)]
        padded = np.pad(array, widths, NUMPY_MODES[boundary or "constant"])
        array = padded.take(range(40 + start, 40 + start + size), axis)
    return array


@given(st.data())
def test_any_images_windows_axes_and_origins_match_numpy(data):
    def draw_each(low, high):
        return np.array([data.draw(st.integers(low, high)) for _ in range(ndim)])

    ndim, boundary = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([None, *NUMPY_MODES]))
    small, margin, stride = draw_each(1, 3), draw_each(0, 2), draw_each(2, 4)
    large = small + 2 * margin
    sizes = [draw_each(1, 5) + (0 if boundary else large - 1) for _ in range(data.draw(st.integers(1, 3)))]
    axes = data.draw(st.permutations(range(-ndim - 1, 0)))[:ndim]
    images = [
        {
            "x": np.moveaxis(values((*size, 2), "<>"[n % 2] + "i2", n), range(ndim), axes),
            "y": values(size, "f4", n),
        }
        for n, size in enumerate(map(tuple, sizes))
    ]
    if data.draw(st.booleans()):
        bounds = [(1 - large, size - 1) if boundary else (0 * size, size - large) for size in sizes]
        numbers = data.draw(st.lists(st.integers(0, len(images) - 1), max_size=6))
        rows = [
            [n, *(data.draw(st.integers(*ends)) for ends in zip(*bounds[n], strict=True))] for n in numbers
        ]
        options = {"origins": rows}
    else:
        stops = [
            np.minimum(size, np.maximum(1, size - small + stride)) - margin if boundary else size - large + 1
            for size in sizes
        ]
        first = -margin * bool(boundary)
        rows = [
            [n, *corner]
            for n, stop in enumerate(stops)
            for corner in itertools.product(*map(range, first, stop, stride))
        ]
        options = {"stride": stride}
    chunked = [{name: dn.asdataset(array, chunks=2) for name, array in image.items()} for image in images]
    table = dn.patches(chunked, {"x": large, "y": small}, boundary=boundary, axes={"x": axes}, **options)
    found = table.read()
    assert np.column_stack([found["source"], found["origin"]]).tolist() == rows
    for row, (n, *corner) in list(enumerate(rows))[:: 1 + len(rows) // 10]:
        np.testing.assert_array_equal(
            found["x"][row], by_numpy(images[n]["x"], axes, corner, large, boundary)
        )
        assert_same(found["y"][row], by_numpy(images[n]["y"], range(ndim), corner + margin, small, boundary))


@pytest.mark.collective
def test_a_network_that_takes_270_pixels_and_gives_80(pool):
    arrays = [values(shape, "u1", 3) for shape in ((2, 100, 250), (2, 170, 80))]
    images = [
        {"image": pool.create_dataset(f"x{n}", data=array, chunks=64, compression="lz4"), "label": array[0]}
        for n, array in enumerate(arrays)
    ]
    tiles = dn.patches(
        images, {"image": (270, 270), "label": (80, 80)}, boundary="reflect", axes={"image": (1, 2)}
    )
    assert len(tiles) == 2 * 4 + 3 * 1 and len(tiles.where("source == 1")) == 3
    covered = [np.zeros(array.shape[1:], int) for array in arrays]
    for batch in dn.Loader(tiles, 4, shuffle="chunks", comm="self"):
        assert_same(batch["image"][:, 0, 95:-95, 95:-95], batch["label"])
        for n, (y, x) in zip(batch["source"], batch["origin"] + 95, strict=True):
            covered[n][y : y + 80, x : x + 80] += 1
    assert all((counts == 1).all() for counts in covered)


def test_a_chunk_shuffle_over_several_images_decodes_each_chunk_about_once(disk):
    images = [
        {"x": disk.create_dataset(f"x{n}", data=values((n, 64), "u1"), chunks=16, compression="lz4")}
        for n in (32, 80)
    ]
    tiles = pickle.loads(pickle.dumps(dn.patches(images, (4, 4))))
    loader = dn.Loader(tiles, 1, shuffle="chunks")
    chunks = [(*batch["source"], *batch["origin"][0] // 16) for batch in loader]
    assert len(list(itertools.groupby(chunks))) == loader.stats["chunks_decoded"] == 7 * 4


@pytest.mark.mpi(min_size=2)
def test_ranks_with_other_origins_get_an_error():
    with pytest.raises(ValueError, match="different columns"):
        iter(dn.Loader(dn.patches({"x": np.arange(9)}, 2, origins=[0, dn.mpi_rank()]), 2))


def test_origins_of_one_image_need_no_number_and_are_copied():
    origins = np.array([3, 0], "u1")
    tables = [dn.patches(columns, 2, origins=origins) for columns in ({"x": range(9)}, [{"x": range(9)}])]
    origins[:] = 1
    assert [table["x"].tolist() for table in tables] == [[[3, 4], [0, 1]]] * 2
    assert [table.columns for table in tables] == [["x", "origin"], ["x", "origin", "source"]]


def test_patches_keep_their_units(disk):
    disk.create_dataset("x", data=np.arange(8)).attrs["units"] = "keV"
    assert dn.patches(disk, 4).units == {"x": "keV"}


def test_a_column_that_has_shrunk_is_not_padded(disk):
    tiles = dn.patches({"x": disk.create_dataset("x", data=np.arange(8))}, 4)
    disk.create_dataset("x", data=np.arange(6), overwrite=True)
    with pytest.raises(ValueError, match="replaced by one of shape"):
        tiles.read()


IMAGE = {"x": np.zeros((6, 6)), "y": np.zeros((6, 6))}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"columns": []}, "at least one column"),
        ({"columns": [{"source": IMAGE["x"]}]}, "none named 'origin' or 'source'"),
        ({"columns": [IMAGE, {"x": IMAGE["x"]}]}, "image 1 has the columns 'x', but"),
        ({"columns": [IMAGE, IMAGE | {"y": np.zeros((6, 6), "u1")}]}, "'y' are .* uint8 in image 1"),
        ({"columns": [IMAGE, IMAGE | {"y": np.zeros((6, 6, 3))}]}, r"'y' are \(2, 2, 3\) float64 in image 1"),
        ({"columns": [IMAGE, dict.fromkeys("xy", np.zeros((1, 6)))]}, "size of image 1; give a boundary"),
        ({"shape": {"x": (2, 2)}}, "no window for column 'y'"),
        ({"shape": {"x": (2, 2), "y": 2}}, "same number of axes"),
        ({"shape": {"x": (4, 4), "y": (2, 3)}}, "cannot be centred"),
        ({"shape": (2, 2, 2)}, "agree in their first 3 axes"),
        ({"axes": {"z": (0, 1)}}, "axes names 'z'"),
        ({"axes": {"x": (0, 2)}}, r"axes\['x'\]: axis 2 is out of bounds"),
        ({"axes": {"x": (0, 0)}}, "repeated axis"),
        ({"axes": "yx"}, "each of axes='yx' must be an integer"),
        ({"axes": 1}, "the windows have 2 axes"),
        ({"origins": [[0, 0]], "stride": 1}, "only one of them"),
        ({"origins": [[0, 0], [0, 5]]}, "row 1 of origins, needs a boundary"),
        ({"origins": [[-2, 0]], "boundary": "wrap"}, "lies outside image 0"),
        ({"origins": [[0.5, 0]]}, "must be integers"),
        ({"origins": [[0, 0]], "columns": [IMAGE] * 2}, "the number of an image and then a corner"),
        ({"origins": [[2, 0, 0]], "columns": [IMAGE] * 2}, "names image 2"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        dn.patches(**{"columns": IMAGE, "shape": (2, 2), **options})
