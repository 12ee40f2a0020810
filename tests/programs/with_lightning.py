"""Training with Lightning as users write it, with no comm=, to= or extras=. Takes a strategy and devices.

Each rank writes what it saw to rankN.json.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

import dosna_like as dn

ROWS = 97


def note(**facts):
    path = Path(f"rank{dn.mpi_rank()}.json")
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | facts))


def refusal(action):
    try:
        action()
    except (ValueError, dn.CollectiveError) as error:
        return str(error)


@rank_zero_only
def export_on_rank_zero(x):
    x.export("x.npy", overwrite=True)


class Model(lightning.LightningModule):
    def __init__(self, pool=None):
        super().__init__()
        self.weight, self.pool, self.steps = torch.nn.Parameter(torch.zeros(())), pool, []

    def prepare_data(self):
        if self.pool is not None:
            with dn.Cluster("store") as cluster, ThreadPoolExecutor(1) as thread:
                x = cluster["train"]["x"]
                assert thread.submit(x.sum).result() == sum(range(ROWS)) and len(x.regions()) == 10
            if sys.argv[1] != "ddp_spawn":  # There the pool has been pickled.
                self.pool.create_dataset("prepared", data=np.arange(ROWS), chunks=10)

    def setup(self, stage):
        if self.pool is not None:
            note(size=dn.mpi_size(), early_pool=refusal(lambda: self.pool["prepared"].copy("copied")))

    def training_step(self, batch):
        self.steps.append([self.current_epoch, batch["x"].int().tolist()])
        return ((self.weight - batch["x"]) ** 2).mean()

    def validation_step(self, batch):
        self.log("mean", batch["x"].mean(), sync_dist=True)

    def predict_step(self, batch):
        self.writer.append({"x": batch["x"].numpy()})

    def on_predict_start(self):
        self.writer = dn.TableWriter("predictions.h5", overwrite=True).__enter__()

    def on_predict_end(self):
        self.writer.__exit__(None, None, None)

    def on_train_end(self):
        name = "resumed" if self.pool is None else "whole"
        note(**{name: self.steps, f"{name}_mean": self.trainer.callback_metrics["mean"].item()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def new_trainer(strategy="auto", devices=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 2, "enable_checkpointing": "callbacks" in options, **quiet, **options}
    return lightning.Trainer(accelerator="cpu", strategy=strategy, devices=int(devices), **options)


def loaders(source):
    return dn.Loader(source, 32, shuffle=True), dn.Loader(source, 32)


def main(strategy, devices):
    cluster = dn.Cluster("store")
    pool = cluster.create_pool("train", exist_ok=True)
    x = pool.create_dataset("x", data=np.arange(ROWS, dtype="f4"), chunks=10, overwrite=True)
    table, opened = dn.Table({"x": x}), dn.open("store/train/x.h5")
    memory = dn.Cluster("m", backend="memory").create_pool("p")
    in_memory = dn.Loader(memory.create_dataset("x", data=np.arange(ROWS)), 32)
    training, validation = loaders(table)
    assert isinstance(next(iter(training))["x"], np.ndarray)
    early_pass, early_shard = iter(dn.Loader(table, 32)), refusal(table.shard)

    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = new_trainer(strategy, devices, callbacks=saving)

    def fit_within_a_writer():
        with dn.TableWriter("early.h5"):
            trainer.fit(Model(pool), training, validation)

    early_writer = refusal(fit_within_a_writer)
    if strategy not in ("auto", "ddp"):  # The workers have ended, and this process is on its own again.
        return
    trainer = new_trainer(strategy, devices)
    trainer.fit(Model(), *loaders(table), ckpt_path="step=3.ckpt")
    trainer.predict(Model(), validation)
    export_on_rank_zero(x)
    with pool.create_dataset("y", ROWS, "f4").writer() as writer:
        for batch in validation:
            writer[batch.index] = batch["x"]
    note(
        early_shard=early_shard,
        early_writer=early_writer,
        early_pass=refusal(lambda: list(early_pass)),
        one_device=refusal(lambda: new_trainer().validate(Model(), validation))
        if "RANK" in os.environ
        else "",
        tiny_batches=refusal(lambda: trainer.validate(Model(), dn.Loader(table, 1), verbose=False)),
        memory_write=refusal(lambda: memory.create_dataset("y", 3, "f4")),
        memory_rows=sum(len(batch["data"]) for batch in in_memory),
        shares=[len(table.shard()), len(opened.regions()), dn.mpi_size("torch")],
    )
    cluster.close()
    if trainer.is_global_zero:  # Other ranks leave, so this must not wait for them.
        note(after_exit=refusal(opened.sum) if dn.mpi_comm() is None else "")


if __name__ == "__main__":
    main(*sys.argv[1:])
