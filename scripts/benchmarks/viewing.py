"""An OME-Zarr pyramid."""

import numpy as np

import dosna_like as dn
from benchmarks.computing import CUBE, INPUT, ours, prepared
from benchmarks.harness import OURS, OUT, Contender, Job

CODEC = {"cname": "zstd", "clevel": 3, "shuffle": "shuffle"}

PYRAMID = OUT / "y.ome.zarr"


def _by_ngff_zarr():
    import dask.array
    import ngff_zarr
    import zarr

    def work():
        image = ngff_zarr.to_ngff_image(dask.array.from_zarr("x.zarr"), "zyx")
        method = ngff_zarr.Methods.ITKWASM_BIN_SHRINK  # Its mean of each window, and its fastest method.
        levels = ngff_zarr.to_multiscales(image, [2, 4, 8], method, CUBE)
        ngff_zarr.to_ngff_zarr(str(PYRAMID), levels, "0.5", compressors=zarr.codecs.BloscCodec(**CODEC))

    return work


def _check(result):
    import ngff_zarr

    levels, corner = ngff_zarr.from_ngff_zarr(str(PYRAMID)).images, dn.open(INPUT)[:8, :8, :8]
    assert [level.data.shape[0] for level in levels] == [384, 192, 96, 48]
    np.testing.assert_array_equal(levels[0].data[:8, :8, :8], corner)
    np.testing.assert_allclose(levels[3].data[0, 0, 0], corner.mean(), atol=2)


JOBS = [
    Job(
        "pyramid",
        "384³ uint16 to four levels of OME-Zarr, with the same codec",
        2,
        prepared((384,) * 3, "u2", CUBE, for_dask=True),
        _check,
        {
            OURS: ours(lambda source, **output: source.export(PYRAMID, levels=4, sync=False)),
            "ngff-zarr": Contender(_by_ngff_zarr),
        },
    )
]
