"""A convolutional network over an image that is too large for it, tile by tile and without seams.

    mpiexec -n 2 python tiled_inference.py --side 8192
    torchrun --nproc-per-node=2 tiled_inference.py

The network takes 270 pixels and gives the 256 in their middle, so `map` adds a halo of 7 to each tile.
"""

import argparse

import numpy as np
import torch
from torch import nn

import dosna_like as dn

TILE, MARGIN, CLASSES = 256, 7, 4


def new_network():
    """It stands in for a trained one. No layer pads, so each loses its dilation on every side."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, dilation=2), nn.Conv2d(8, CLASSES, 3, dilation=4)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2], nn.Softmax(1)).eval()


@torch.no_grad()
def predict(network, tile):
    """From (y, x, colour) with the margin to (y, x, class) without it."""
    pixels = torch.from_numpy(tile).permute(2, 0, 1)[None] / 255
    return network(pixels)[0].permute(1, 2, 0).numpy()


def waves(region):
    y, x, colour = np.ogrid[region]
    return (127 + 127 * np.sin(y / (9 + colour)) * np.cos(x / (31 - 7 * colour))).astype("u1")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=2000, help="of the generated image, in pixels")
    parser.add_argument("--output", default="inference-output")
    given = parser.parse_args()
    torch.set_num_threads(1)  # `map` already gives each core a tile.
    network, size = new_network(), (given.side, given.side)

    with dn.Cluster(given.output) as cluster:
        pool = cluster.create_pool("slide", exist_ok=True)
        image = pool.generate("image", (*size, 3), "u1", waves, chunks=(TILE, TILE, 3), overwrite=True)
        scores = image.map(
            lambda tile: predict(network, tile),
            "scores",
            halo=(MARGIN, MARGIN, 0),
            blocks=(TILE, TILE, -1),
            shape=(*size, CLASSES),
            overwrite=True,
        )
        dn.pprint(f"the mean score of each class is {scores.mean(axis=(0, 1)).round(4)}", rank=0)


if __name__ == "__main__":
    main()
