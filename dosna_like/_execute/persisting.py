"""Results that have no name, and last for as long as some rank refers to them."""

import atexit
import contextlib
import uuid
import weakref
from collections.abc import Callable
from typing import NamedTuple

from dosna_like._comm import Group
from dosna_like._execute.job import Job
from dosna_like._execute.scratch import POOL, Scratch, holding, memory_store
from dosna_like._graph.origins import register
from dosna_like.base.copying import altered
from dosna_like.storage import Store, Volume


class _Persisted(NamedTuple):
    volume: weakref.ref[Volume]
    free: Callable[[], None]
    """Collective."""


_kept: dict[Group, list[_Persisted]] = {}
_in_memory: dict[Group, Store | None] = {}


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
        _kept.setdefault(group, []).append(_Persisted(weakref.ref(volume), stack.pop_all().close))
    return volume


def free_unused(group: Group) -> None:
    """Collective, if anything is kept."""
    if results := _kept.get(group):
        unused = list(zip(*group.share([each.volume() is None for each in results]), strict=True))
        _kept[group] = [each for each, flags in zip(results, unused, strict=True) if not all(flags)]
        for each in (each for each, flags in zip(results, unused, strict=True) if all(flags)):
            each.free()


def _fits(job: Job, nbytes: int) -> bool:
    """Collective. An iteration holds several results at a time."""
    return 2 * nbytes <= job.resources().pooled


def _memory_store(group: Group) -> Store | None:
    """Collective."""
    if group not in _in_memory:
        _in_memory[group] = memory_store(group)
    return _in_memory[group]
