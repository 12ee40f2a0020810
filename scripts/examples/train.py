"""Data-parallel training of a small NumPy model. It gives the same weights on any number of ranks.

mpiexec -n 3 python train.py --steps 40    # stops early, and leaves a checkpoint
mpiexec -n 2 python train.py               # continues from there
"""

import argparse
import json
from pathlib import Path

import numpy as np

import dosna_like as dn

ROWS, PIXELS, CLASSES, EPOCHS = 2000, 64, 4, 3


def training_data(cluster):
    """Noisy copies of one pattern per class, generated on the first run."""
    pool = cluster.create_pool("train", exist_ok=True)
    random = np.random.default_rng(0)
    labels, patterns = random.integers(CLASSES, size=ROWS), random.normal(0, 0.4, (CLASSES, PIXELS))
    for name, data in (("image", patterns[labels] + random.normal(size=(ROWS, PIXELS))), ("label", labels)):
        if name not in pool:
            pool.create_dataset(name, data=data)
    return pool


def augment(batch):
    """A row's seed does not depend on the rank that gets it, so neither does its noise."""
    batch["image"] += [np.random.default_rng(seed).normal(0, 0.1, PIXELS) for seed in batch.seeds]
    return batch


def loss_and_gradient(weights, batch):
    """Of the softmax loss: means over the valid rows of all ranks."""
    scores = np.exp(batch["image"] @ weights)
    shares, wanted = scores / scores.sum(1, keepdims=True), np.eye(CLASSES)[batch["label"]]
    part = batch.mask[:, None] / batch.global_count
    sums = -(wanted * np.log(shares) * part).sum(), batch["image"].T @ ((shares - wanted) * part)
    return [dn.mpi_comm().allreduce(each) for each in sums] if dn.mpi_size() > 1 else sums


def save(path, weights, loader):
    if dn.mpi_is_root():
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"weights": weights.tolist(), "loader": loader.state_dict()}))
        draft.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, help="stop after so many")
    parser.add_argument("--output", type=Path, default="train-output")
    given = parser.parse_args()
    checkpoint, weights, steps = given.output / "checkpoint.json", np.zeros((PIXELS, CLASSES)), 0

    with dn.Cluster(given.output) as cluster:
        loader = dn.Loader(training_data(cluster), 74, shuffle=True, transform=augment)
        if checkpoint.exists():
            saved = json.loads(checkpoint.read_text())
            weights = np.array(saved["weights"])
            loader.load_state_dict(saved["loader"])
        while (epoch := loader.state_dict()["epoch"]) < EPOCHS and steps != given.steps:
            losses = []
            for batch in loader:
                loss, gradient = loss_and_gradient(weights, batch)
                weights, steps = weights - 0.1 * gradient, steps + 1
                losses.append(loss)
                if steps == given.steps:
                    break
            save(checkpoint, weights, loader)
            dn.pprint(f"epoch {epoch}: loss {np.mean(losses):.4f} over {len(losses)} steps", rank=0)
        dn.pprint(f"the weights are in {checkpoint}", rank=0)


if __name__ == "__main__":
    main()
