"""Results that have no name, and last for as long as some rank refers to them."""

import atexit
import contextlib
import functools
import itertools
import uuid
import weakref
from collections.abc import Callable

import numpy as np

from dosna_like._comm import Group
from dosna_like._execute.job import Job
from dosna_like._execute.scratch import POOL, Scratch, holding, memory_store
from dosna_like._graph.origins import register
from dosna_like.storage import Store, Volume, altered

_kept: dict[Group, list[tuple[weakref.ref[Volume], Callable[[], None]]]] = {}
"""Each result, and the collective call that frees it."""
_memory_store = functools.cache(memory_store)


def kept(job: Job, nbytes: int, folder: str | None, fill: Callable[[Store, str, str], Volume]) -> Volume:
    """Collective. `fill(store, pool, name)` stores the result: in memory, or else in `folder`."""
    group, name = job.group, job.group.first(lambda: uuid.uuid4().hex)
    with contextlib.ExitStack() as stack, group.together():
        if _fits(job, nbytes) and (store := _memory_store(group)):
            volume = fill(store, POOL, name)
            stack.callback(store.delete, POOL, name)
            stack.enter_context(holding(group, nbytes))
        else:
            scratch = stack.enter_context(contextlib.closing(Scratch(folder=folder)))
            volume = fill(*scratch.place(group, nbytes), name)
            atexit.register(scratch.abandon)
            stack.callback(atexit.unregister, scratch.abandon)
        volume = altered(volume)  # The store has its own reference.
        register(volume, f"persisted/{name}")
        group.share(None)
        _kept.setdefault(group, []).append((weakref.ref(volume), stack.pop_all().close))
    return volume


def free_unused(group: Group) -> None:
    """Collective, if anything is kept."""
    if results := _kept.get(group):
        used = np.any(group.share([volume() is not None for volume, _ in results]), axis=0)
        _kept[group] = list(itertools.compress(results, used))
        for _, free in itertools.compress(results, ~used):
            free()


def _fits(job: Job, nbytes: int) -> bool:
    """Collective. An iteration holds several results at a time."""
    return 2 * nbytes <= job.resources().pooled
