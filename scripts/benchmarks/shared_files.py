"""Reading and filtering on a real GlusterFS, beside h5py there. Cold runs start with no page in the client."""

import dataclasses

from benchmarks import computing, loading, storing
from benchmarks.harness import OURS


def _both(job, work, peers, **own):
    contenders = {name: job.contenders[name] for name in (OURS, *peers)} | own
    return [
        dataclasses.replace(
            job,
            name=f"shared-fs-{job.name}{'-cold' * cold}",
            work="the same, cold" if cold else f"{work}, on GlusterFS",
            least=1,
            contenders=contenders,
            on_gluster=True,
            cold=cold,
        )
        for cold in (False, True)
    ]


_local = {job.name: job for group in (computing, loading, storing) for job in group.JOBS}
JOBS = [
    *_both(_local["boxes"], "the boxes", ["h5py", "h5py, 1 GiB cache"]),
    *_both(_local["planes"], "the planes", ["h5py", "h5py, 1 GiB cache"]),
    *_both(_local["loader"], "the shuffled epoch", ["torch on h5py", "torch on h5py, 2 workers"]),
    *_both(_local["gaussian"], "the Gaussian", ["mpi4py, h5py and SciPy"]),
]
