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


def lockstep(action: Callable[..., None], drive: Callable[[Callable[..., None]], object]) -> None:
    """Collective. Rank 0 runs `drive(call)`, and each `call(*arguments)` runs `action` on every rank."""
    group = group_of()

    def step(arguments: Any) -> None:
        with group.collective("a step of a test"):
            action(*arguments)

    def announce(arguments: Any) -> Any:
        with group.collective("the next step of a test"):
            return group.share(arguments)[0]

    if group.rank == 0:
        try:
            drive(lambda *arguments: step(announce(arguments)))
        finally:
            announce(None)
    else:
        while (arguments := announce(None)) is not None:
            with contextlib.suppress(Exception):  # Rank 0 gets the same error, and reports it.
                step(arguments)
