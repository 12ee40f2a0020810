"""A convolutional network over an image that is too large for it, tile by tile and without seams.

    mpiexec -n 2 python tiled_inference.py --side 8192
    torchrun --nproc-per-node=2 tiled_inference.py

The network guesses near the edges of a tile, so the tiles overlap, and each counts most at its centre.
"""

import argparse

import numpy as np
import torch
from torch import nn

import dosna_like as dn
from dosna_like import ndimage

TILE, OVERLAP, CLASSES = 256, 48, 4


def new_network():
    """It stands in for a trained one. Each layer pads with zeros, so it keeps the size of a tile."""
    torch.manual_seed(0)
    sizes = (3, 8, 1), (8, 8, 2), (8, CLASSES, 4)
    layers = [nn.Conv2d(given, made, 3, padding=step, dilation=step) for given, made, step in sizes]
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2], nn.Softmax(1)).eval()


@torch.no_grad()
def predict(network, tile):
    """From (y, x, colour) to (class, y, x)."""
    pixels = torch.from_numpy(tile).permute(2, 0, 1)[None] / 255
    return network(pixels)[0].numpy()


def waves(region):
    y, x, colour = np.ogrid[region]
    return (127 + 127 * np.sin(y / (9 + colour)) * np.cos(x / (31 - 7 * colour))).astype("u1")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=2000, help="of the generated image, in pixels")
    parser.add_argument("--output", default="inference-output")
    given = parser.parse_args()
    torch.set_num_threads(1)  # Each core already has a tile of its own.
    network, size = new_network(), (given.side, given.side)

    with dn.Cluster(given.output) as cluster:
        pool = cluster.create_pool("slide", exist_ok=True)
        image = pool.generate("image", (*size, 3), "u1", waves, chunks=(TILE, TILE, 3), overwrite=True)
        scores = ndimage.blend_tiles(
            image,
            "scores",
            lambda tile: predict(network, tile),
            tile=(TILE, TILE),
            overlap=OVERLAP,
            channels=CLASSES,
            overwrite=True,
        )
        dn.pprint(f"the mean score of each class is {scores.mean(axis=(1, 2)).round(4)}", rank=0)


if __name__ == "__main__":
    main()
