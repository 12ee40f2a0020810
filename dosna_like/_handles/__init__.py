"""The objects that users hold. They check arguments, and leave the work to the layers below."""

from dosna_like._handles.cluster import Cluster
from dosna_like._handles.dataset import Dataset
from dosna_like._handles.opening import asdataset, open
from dosna_like._handles.pool import Pool

__all__ = ["Cluster", "Dataset", "Pool", "asdataset", "open"]
