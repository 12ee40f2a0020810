"""Data-parallel training in PyTorch, with validation, a checkpoint, and predictions stored in row order.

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

ROWS, TRAINING_ROWS, SIDE, CLASSES = 2000, 1601, 12, 4
BATCH, EPOCHS = 74, 3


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


def examples(pool):
    """Noisy copies of one pattern per class, generated on the first run."""
    random = np.random.default_rng(0)
    labels, patterns = random.integers(CLASSES, size=ROWS), random.normal(0, 0.3, (CLASSES, 1, SIDE, SIDE))
    images = (patterns[labels] + random.normal(size=(ROWS, 1, SIDE, SIDE))).astype("f4")
    for name, data in (("image", images), ("label", labels)):
        if name not in pool:
            pool.create_dataset(name, data=data)
    return dn.Table({name: pool[name] for name in ("image", "label")})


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
def validate(network, loader):
    """The mean loss and the accuracy. Every row counts exactly once, however the ranks divide them."""
    totals = 0
    for batch in loader:
        scores = network(batch["image"])
        correct = (scores.argmax(1) == batch["label"]).sum()
        totals += torch.stack([summed_loss(scores, batch).double(), correct])
    dist.all_reduce(totals)
    return (totals / (ROWS - TRAINING_ROWS)).tolist()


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
        table, common = examples(pool), {"batch_size": BATCH, "to": device}
        training = dn.Loader(
            table[:TRAINING_ROWS], shuffle=True, transform=augment, workers=given.workers, **common
        )
        validation = dn.Loader(table[TRAINING_ROWS:], **common)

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
            loss, accuracy = validate(network.eval(), validation)
            dn.pprint(f"epoch {epoch}: validation loss {loss:.4f}, accuracy {accuracy:.4f}", rank=0)

        predictions = pool.create_dataset("prediction", (ROWS, CLASSES), "f4", overwrite=True)
        predict(network.eval(), dn.Loader(table, **common), predictions)
        dn.pprint(f"the predictions are in {given.output / 'train/prediction.h5'}", rank=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
