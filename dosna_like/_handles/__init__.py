"""The objects that users hold. They check arguments, and leave the work to the layers below."""

from dosna_like._handles import numpy_functions  # noqa: F401 (it fills the table of NumPy's functions)
from dosna_like._handles.cluster import Cluster
from dosna_like._handles.computing import compute
from dosna_like._handles.dataset import Dataset
from dosna_like._handles.expression import Expression
from dosna_like._handles.pool import Pool
from dosna_like._handles.wrapping import asdataset, open

__all__ = ["Cluster", "Dataset", "Expression", "Pool", "asdataset", "compute", "open"]
