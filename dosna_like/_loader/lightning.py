"""What a pass needs if Lightning's Trainer takes its batches."""

import functools
import sys
from typing import Any

from dosna_like._comm.pytorch import LIGHTNING_PACKAGES
from dosna_like._loader.batch import Batch
from dosna_like._loader.devices import Placement
from dosna_like._loader.passes import Pass, Settings
from dosna_like._table import Ragged
from dosna_like.base.errors import CollectiveError


def adapted(settings: Settings, trainer: Any, has_default_ranks: bool) -> Settings:
    """Settings that give tensors. Raises if ranks would each train, or take a mean, on a part of the rows."""
    ranks, devices = settings.ranks, trainer.world_size
    if has_default_ranks and (ranks < devices if trainer.predicting else ranks != devices):
        raise CollectiveError(
            f"this Loader finds {ranks} ranks, but the Trainer's world_size is {devices}; give the "
            'Trainer a device for each rank, or the Loader either comm="self" or rank= and world_size='
        )
    for package in LIGHTNING_PACKAGES:
        if results := sys.modules.get(f"{package}.trainer.connectors.logger_connector.result"):
            _correct_means(results)
    return settings._replace(placement=settings.placement or Placement("cpu", only_arrays=True))


def check_unpadded(current: Pass) -> None:
    """Lightning drops the mask unless it is a key, and padding would then pass for rows."""
    settings = current.settings
    padded = current.shard(current.steps[-1], settings.ranks - 1).padding
    if padded and settings.last == "short" and not settings.extras:
        raise ValueError(
            f"this Loader has too few rows for one on each of {settings.ranks} ranks in every step, with "
            f"batch_size={settings.batch_size} for all ranks together; choose a larger batch_size or "
            "fewer devices, or pass extras=True and leave out the rows where batch['mask'] is False"
        )


@functools.cache
def _correct_means(results: Any) -> None:
    """Lightning weights each logged value with the size of its batch, and gets two things wrong in that.

    It has no hook for either, so two of its functions are wrapped.
    """
    compute, extract_batch_size = results._ResultMetric.compute, results.extract_batch_size

    @functools.wraps(compute)
    def with_fractions(metric: Any) -> Any:
        """Lightning averages the ranks' counts of rows as integers, so that 49 and 48 would make 96."""
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)
        return compute(metric)

    def rows(batch: Any) -> Any:
        """Lightning would take the length of a ragged column's first row for that of the batch."""
        for values in batch.values() if isinstance(batch, Batch) else ():
            if isinstance(values, Ragged) or len(getattr(values, "shape", ())) > 0:
                return len(values)
        return extract_batch_size(batch)

    results._ResultMetric.compute, results.extract_batch_size = with_fractions, rows
