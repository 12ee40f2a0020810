"""Windows of images and volumes."""

import warnings

import numpy as np
import pytest

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values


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
