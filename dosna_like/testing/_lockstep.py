"""Hypothesis on several ranks. Left alone they would draw different examples, so rank 0 draws for all."""

import contextlib
from collections.abc import Callable
from typing import Any

from hypothesis import HealthCheck, settings

from dosna_like._comm import group_of

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
)


def from_all_ranks(value: Any) -> list[Any]:
    """Collective."""
    with group_of().collective("a test's exchange"):
        return group_of().share(value)


def lockstep(action: Callable[..., None], drive: Callable[[Callable[..., None]], object]) -> None:
    """Collective. Rank 0 runs `drive(call)`, and each `call(*arguments)` runs `action` on every rank."""
    group = group_of()

    def step(arguments: Any) -> None:
        with group.collective("a step of a test"):
            action(*arguments)

    if group.rank == 0:
        try:
            drive(lambda *arguments: step(from_all_ranks(arguments)[0]))
        finally:
            from_all_ranks(None)
    else:
        while (arguments := from_all_ranks(None)[0]) is not None:
            with contextlib.suppress(Exception):  # Rank 0 gets the same error, and reports it.
                step(arguments)
