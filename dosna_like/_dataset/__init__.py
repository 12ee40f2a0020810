"""The objects that users hold. They check arguments, and leave the work to the layers below."""

from dosna_like._dataset import numpy_functions  # noqa: F401 (it fills the table of NumPy's functions)
from dosna_like._dataset.array import Dataset, Expression, compute
from dosna_like._dataset.cluster import Cluster
from dosna_like._dataset.pool import Pool
from dosna_like._dataset.wrapping import asdataset, open

__all__ = ["Cluster", "Dataset", "Expression", "Pool", "asdataset", "compute", "open"]
