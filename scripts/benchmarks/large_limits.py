"""What the large jobs would take with no disk at all: their codecs and kernels alone, in memory."""

import math
import timeit

import imagecodecs
import numpy as np

import dosna_like as dn
from benchmarks.large_volumes import VOLUME, blobs, chain
from dosna_like import ndimage


def in_memory():
    print("large-limits: seconds for the 4 GiB on two cores, from one core's time for a part of it in memory")
    frames = blobs(np.s_[0:32, 0:512, 0:2048])
    shuffled = frames[:8].reshape(-1, 1).view("u1").T.copy()
    packed, x = imagecodecs.zstd_encode(shuffled, 3), dn.asdataset(frames)
    one_core = dn.Cluster("limits", backend="memory", threads=1).create_pool("pool")

    def stored(expression):
        return lambda: expression.copy("y", pool=one_core, overwrite=True)

    for name, cells, work in [
        ("zstd, decoding", frames[:8].size, lambda: imagecodecs.zstd_decode(packed)),
        ("zstd, encoding", frames[:8].size, lambda: imagecodecs.zstd_encode(shuffled, 3)),
        ("Gaussian to float32", frames.size, stored(ndimage.gaussian_filter(x, 2))),
        ("Gaussian to uint16", frames.size, stored(ndimage.gaussian_filter(x, 2, dtype="u2"))),
        ("the chain of filters", frames.size, stored(chain(x, ndimage))),
    ]:
        seconds = min(timeit.repeat(work, number=1, repeat=3))
        print(f"  {name:30}{seconds * math.prod(VOLUME) / cells / 2:7.1f} s")
