"""`label`: number the objects of a volume, and tabulate them."""

import math
import os
from argparse import Namespace
from typing import Any

from dosna_like import ndimage
from dosna_like._base.errors import escaped
from dosna_like._cli import places, report
from dosna_like._cli.transforming import transform
from dosna_like._comm import group_of
from dosna_like._dataset import Expression
from dosna_like._execute.exporting import check_target
from dosna_like.io import coherence
from dosna_like.io.urls import check_local


def label(given: Namespace) -> None:
    if math.isnan(given.threshold):
        raise ValueError("--threshold must be a number, not nan")

    def operation(source: Expression, name: str, **output: Any) -> Expression:
        if source.dtype.kind not in "biuf":
            raise TypeError(f"label needs real numbers, but {given.source} is {report.summary(source)}")
        if given.table:
            group_of().first(lambda: _prepare_table(given))
        labels, count = ndimage.label(source > given.threshold, name, **output)
        report.say(f"found {count:,} object{'s' * (count != 1)} above {given.threshold:g}")
        if given.table:
            ndimage.measure(labels, source).export(given.table, overwrite=given.overwrite)
            report.say(f"wrote {escaped(given.table)}")
        return labels

    pyramid = os.path.normpath(given.target).lower().endswith(".ome.zarr")
    transform(given, operation, places.open_dataset(given.source, given), "mode" if pyramid else "mean")


def _prepare_table(given: Namespace) -> None:
    """Raise now what would otherwise come after the labelling."""
    if not check_local(given.table).lower().endswith((".h5", ".hdf5", ".lh5")):
        raise ValueError(f"a table's name must end in .h5, .hdf5 or .lh5, unlike {given.table}")
    paths = (places.split_key(each)[0] for each in (given.source, given.target, given.table))
    if len(set(map(os.path.realpath, paths))) < 3:
        raise ValueError("the source, the target and --table must be three different files")
    coherence.make_folders(os.path.dirname(os.path.abspath(given.table)))
    places.check_new(given.table, os.path.lexists(given.table), given.overwrite)
    check_target(given.table, given.overwrite)
