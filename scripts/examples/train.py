"""Data-parallel training in PyTorch on patches around the foreground of a large image.

It has validation, a checkpoint, and predictions that are stored in row order.

    mpiexec -n 2 python train.py
    torchrun --nproc-per-node=2 train.py

Both give the same predictions, and other numbers of ranks differ only by rounding. With `--steps 40` a run
stops early, and the next one continues from there, under either launcher and on any number of ranks.
"""

import argparse
import os
import socket
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import dosna_like as dn

SHAPE, TRAINING_ROWS, SIDE, CLASSES = (600, 500), 480, 13, 4
BATCH, SAMPLES, EPOCHS = 74, 1601, 3


def join_ranks():
    """Start torch's process group, and return this rank's device."""
    store, local_rank = None, int(os.environ.get("LOCAL_RANK", 0))
    if dist.is_torchelastic_launched():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif (size := dn.mpi_size()) == 1:
        rank, store = 0, dist.HashStore()
    else:  # Rank 0 takes a free port, and MPI tells the others where it is.
        rank, hosts = dn.mpi_rank(), dn.mpi_comm().allgather(socket.gethostname())
        address = hosts[0] if len(set(hosts)) > 1 else "127.0.0.1"
        server = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False) if rank == 0 else None
        port = dn.mpi_comm().bcast(server and server.port)
        store, local_rank = server or dist.TCPStore(address, port), hosts[:rank].count(hosts[rank])
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", local_rank))
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )
    return device


def generate(pool):
    """A noisy image with few objects, each as bright as its class is. Elsewhere the label is 0."""
    random, labels = np.random.default_rng(0), np.zeros(SHAPE, "i8")
    for row, column in random.integers(0, SHAPE, (150, 2)):
        labels[row : row + 4, column : column + 4] = random.integers(1, CLASSES)
    image = random.normal(np.array([0, -3, 1.5, 4])[labels], 0.5)[None].astype("f4")
    pool.store({"image": dn.asdataset(image), "label": dn.asdataset(labels)})


def examples(pool):
    """A patch around each cell of the foreground, with its label; and which of them are for training."""
    cells = np.argwhere(pool["label"] > 0)
    patches = dn.patches(
        {name: pool[name] for name in ("image", "label")},
        {"image": (SIDE, SIDE), "label": (1, 1)},
        axes={"image": (1, 2)},
        origins=cells - SIDE // 2,
        boundary="reflect",
    )
    return patches.with_columns(label="label[0][0]"), cells[:, 0] < TRAINING_ROWS


def augment(batch):
    """A row's seed does not depend on the rank that gets it, so neither does its noise."""
    for image, seed in zip(batch["image"], batch.seeds, strict=True):
        image += np.random.default_rng(seed).normal(0, 0.1, image.shape)
    return batch


def new_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * (SIDE - 2) ** 2, CLASSES))


def summed_loss(scores, batch):
    return nn.functional.cross_entropy(scores, batch["label"], reduction="sum")


def train_step(parallel, optimizer, batch):
    """DDP averages over the ranks. This weight turns that into the mean over the rows of all ranks."""
    loss = summed_loss(parallel(batch["image"]), batch) * dist.get_world_size() / batch.global_count
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def validate(network, loader, count):
    """The mean loss and the accuracy. Every row counts exactly once, however the ranks divide them."""
    totals = 0
    for batch in loader:
        scores = network(batch["image"])
        correct = (scores.argmax(1) == batch["label"]).sum()
        totals += torch.stack([summed_loss(scores, batch).double(), correct])
    dist.all_reduce(totals)
    return (totals / count).tolist()


@torch.no_grad()
def predict(network, loader, predictions):
    """Each rank writes its rows to their own places, and all of them appear when the block ends."""
    with predictions.writer() as writer:
        for batch in loader:
            writer[batch.index] = network(batch["image"]).softmax(1).cpu().numpy()


def save(path, parts):
    if dist.get_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, help="stop after so many")
    parser.add_argument("--workers", type=int, default=0, help="processes per rank that read and augment")
    parser.add_argument("--output", type=Path, default="train-output")
    given = parser.parse_args()
    torch.set_num_threads(1)  # As torchrun does, since the ranks share the cores.
    device, checkpoint, steps = join_ranks(), given.output / "checkpoint.pt", 0

    with dn.Cluster(given.output) as cluster:
        pool = cluster.create_pool("train", exist_ok=True)
        if "label" not in pool:
            generate(pool)
        (table, trains), common = examples(pool), {"batch_size": BATCH, "to": device}
        labels = table[trains]["label"]
        balanced = {"weights": 1 / np.bincount(labels)[labels], "samples": SAMPLES}  # All classes as often.
        training = dn.Loader(table[trains], transform=augment, workers=given.workers, **balanced, **common)
        validation = dn.Loader(table[~trains], **common)

        network = new_network().to(device)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
        parts = {"network": network, "optimizer": optimizer, "loader": training}
        if checkpoint.exists():
            for name, state in torch.load(checkpoint, device, weights_only=True).items():
                parts[name].load_state_dict(state)
        parallel = nn.parallel.DistributedDataParallel(network)

        while (epoch := training.state_dict()["epoch"]) < EPOCHS and steps != given.steps:
            network.train()
            for batch in training:
                train_step(parallel, optimizer, batch)
                if (steps := steps + 1) == given.steps:
                    break
            save(checkpoint, parts)
            loss, accuracy = validate(network.eval(), validation, np.count_nonzero(~trains))
            dn.pprint(f"epoch {epoch}: validation loss {loss:.4f}, accuracy {accuracy:.4f}", rank=0)

        predictions = pool.create_dataset("prediction", (len(table), CLASSES), "f4", overwrite=True)
        predict(network.eval(), dn.Loader(table, **common), predictions)
        dn.pprint(f"the predictions are in {given.output / 'train/prediction.h5'}", rank=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
