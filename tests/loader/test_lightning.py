"""The loader in PyTorch Lightning. Without it these are skipped."""

import gc
import threading

import numpy as np
import pytest

import dosna_like as dn

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, BATCH, EPOCHS = 10, 4, 3


@pytest.fixture(autouse=True, scope="module")
def collected_trainers():
    """A trainer keeps its unfinished epoch in a reference cycle, and later tests count threads."""
    yield
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "dosna_like-loader":
            thread.join(10)


def new_loader(**options):
    return dn.Loader({"x": np.arange(ROWS, dtype="f4")}, BATCH, last="pad", to="cpu", extras=True, **options)


class Recorder(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.weight, self.options = torch.nn.Parameter(torch.zeros(())), options
        self.steps, self.validated = [], []

    def train_dataloader(self):
        return new_loader(shuffle=True, **self.options)

    def val_dataloader(self):
        return new_loader()

    def training_step(self, batch):
        assert batch.mask is batch["mask"]
        self.steps.append((self.current_epoch, batch["index"][batch["mask"]].tolist()))
        return ((self.weight - batch["x"])[batch["mask"]] ** 2).sum() / batch["global_count"]

    def validation_step(self, batch):
        self.validated += batch["x"][batch["mask"]].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, checkpoints=None, resume=None, **options):
    saving = checkpoints and [lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, **checkpoints)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": EPOCHS, "accelerator": "cpu", "enable_checkpointing": bool(saving), **options}
    lightning.Trainer(callbacks=saving, **quiet, **options).fit(model, ckpt_path=resume)
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"limit_val_batches": 0}, {"limit_train_batches": 2}, {"reload_dataloaders_every_n_epochs": 1}],
    ids=str,
)
@pytest.mark.parametrize(
    "when", [{}, {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}], ids=str
)
def test_every_checkpoint_resumes_with_the_next_batch(tmp_path, when, options):
    whole = fit(Recorder(), {"dirpath": tmp_path, "filename": "{step}", **when}, **options)
    plain = new_loader(shuffle=True)
    epochs = [[(epoch, batch.index[batch.mask].tolist()) for batch in plain] for epoch in range(EPOCHS)]
    assert whole.steps == [step for steps in epochs for step in steps[: options.get("limit_train_batches")]]
    for path in sorted(tmp_path.glob("*.ckpt")):
        resumed = fit(Recorder(), resume=path, **options)
        assert resumed.steps == whole.steps[int(path.stem.removeprefix("step=")) :], path.name
        assert resumed.weight == whole.weight


@pytest.mark.parametrize("options", [{}, {"limit_val_batches": 0, "limit_train_batches": 2}], ids=str)
def test_a_run_of_max_steps_resumes_from_the_end_of_each_epoch_in_turn(tmp_path, options):
    options, saving = {"max_steps": 8, "max_epochs": None, **options}, {"filename": "{step}"}
    whole, steps = fit(Recorder(), {"dirpath": tmp_path / "0", **saving}, **options), 0
    for run in range(2):
        steps += options.get("limit_train_batches", 3)
        path = tmp_path / f"{run}/step={steps}.ckpt"
        resumed = fit(Recorder(), {"dirpath": tmp_path / f"{run + 1}", **saving}, path, **options)
        assert resumed.steps == whole.steps[steps:]


def test_a_batch_has_tensors_and_is_weighted_by_its_rows():
    class Mean(lightning.LightningModule):
        def validation_step(self, batch):
            assert torch.is_tensor(batch["hits"].values) and isinstance(batch["name"], np.ndarray)
            self.log("mean", batch["x"].mean())

    columns = {"hits": dn.Ragged(np.ones(10), range(11)), "name": np.array(["a"] * 10), "x": np.arange(10.0)}
    loader, trainer = dn.Loader(columns, 4), lightning.Trainer(accelerator="cpu", logger=False)
    assert trainer.validate(Mean(), loader, verbose=False) == [{"mean": 4.5}]
    assert isinstance(next(iter(loader))["x"], np.ndarray)


def test_workers_and_a_precision_that_rebuilds_the_batch():
    model = fit(Recorder(workers=2), precision="64-true", num_sanity_val_steps=0)
    assert model.steps == fit(Recorder()).steps and model.validated == [*range(ROWS)] * EPOCHS
