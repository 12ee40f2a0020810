"""The `memory` backend: datasets in the memory of the ranks, until their cluster closes.

`compression=` is checked, reported and inherited, but nothing is compressed. Pickling a dataset raises
`TypeError`. Too little memory is an error on every rank.

On one host a dataset lies in `/dev/shm`, from Linux 6.1 on in huge pages. Across hosts each rank owns a run
of chunks, which the others reach by one-sided MPI even while it computes. For that, each rank runs one more
thread while such a dataset exists. There are then at most 500 datasets at a time, which can neither grow nor
be read from forked workers. On torch's ranks, several hosts are refused.

One-sided MPI needs `MPI_THREAD_MULTIPLE`, which Open MPI 4's `osc/pt2pt` refuses. Select UCX with
`OMPI_MCA_osc=ucx`, as the error says. On plain TCP, also set `OMPI_MCA_opal_common_ucx_tls=any` and
`OMPI_MCA_opal_common_ucx_devices=any`.
"""

from dosna_like_memory._store import MemoryStore

__all__ = ["MemoryStore"]
