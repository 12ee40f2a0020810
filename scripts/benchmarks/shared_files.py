"""Reading and filtering on a real GlusterFS, beside h5py there. Cold runs start with an empty cache."""

import dataclasses
import functools

from benchmarks import computing, loading, storing
from benchmarks.harness import OURS, Contender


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


def _small_reads(job, work):
    """We are allowed as much memory as h5py's cache has."""
    own = job.contenders[OURS]
    roomy = Contender(lambda: functools.partial(own.begin(), "1GiB"))
    return _both(
        job, work, ["h5py", "h5py, 1 GiB cache"], **{OURS: roomy, "no option set": own._replace(peer=False)}
    )


_local = {job.name: job for group in (computing, loading, storing) for job in group.JOBS}
JOBS = [
    *_small_reads(_local["boxes"], "the boxes"),
    *_small_reads(_local["planes"], "the planes"),
    *_both(_local["loader"], "the shuffled epoch", ["torch on h5py", "torch on h5py, 2 workers"]),
    *_both(_local["gaussian"], "the Gaussian", ["mpi4py, h5py and SciPy"]),
]
