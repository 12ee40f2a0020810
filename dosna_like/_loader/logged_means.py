"""Making the means that Lightning logs exact.

Lightning weights each logged value with the size of its batch, and gets two things wrong that a Loader's
batches bring out. It has no hook for either, so two of its functions are wrapped.
"""

import functools
import sys
from typing import Any

from dosna_like._comm.lightning import PACKAGES
from dosna_like._loader.batch import Batch
from dosna_like._table import Ragged


def correct_means() -> None:
    for package in PACKAGES:
        if results := sys.modules.get(f"{package}.trainer.connectors.logger_connector.result"):
            _correct(results)


@functools.cache
def _correct(results: Any) -> None:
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
