"""Running distributed code on one laptop."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any, TypeVar

from collectives_runtime.arguments import as_int, as_timeout
from collectives_runtime.bootstrap.threads import RankThread
from collectives_runtime.bootstrap.turns import Turns
from collectives_runtime.errors import ArgumentError, CollectiveError, CollectiveTimeout
from collectives_runtime.groups.world import simulated_worlds

from .group import Group

Result = TypeVar("Result")

#: Once a rank has raised, how long the others get to finish before they are left behind.
_GRACE_SECONDS = 2.0


def simulate(
    fn: Callable[[Group], Result], ranks: int, *, timeout: float | EllipsisType | None = ...
) -> list[Result]:
    """Run `fn(world)` on `ranks` threads, and return the results by rank.

    The first exception on any rank is raised here. A deadlock raises CollectiveTimeout at once.

    >>> import numpy as np
    >>> simulate(lambda world: world.all_reduce(np.array(world.rank)).item(), ranks=3)
    [3, 3, 3]
    """
    if not callable(fn):
        raise ArgumentError(f"simulate runs a function of the world, not {fn!r}")
    ranks, timeout = as_int(ranks, "ranks", minimum=1), as_timeout(timeout)
    cluster, communicators = simulated_worlds(ranks, timeout)
    results: dict[int, Any] = {}
    errors: list[tuple[int, BaseException]] = []
    changed, in_callers_context = threading.Condition(), _callers_context()

    def run(rank: int) -> None:
        try:
            result = in_callers_context(fn, Group(communicators[rank]))
            communicators[rank].finish_pending()
            with changed:
                results[rank] = result
                changed.notify()
        except BaseException as error:
            with changed:
                errors.append((rank, error))
                changed.notify()
        finally:
            communicators[rank].abandon()
            cluster.count_threads(-1)

    def all_ended() -> bool:
        return len(results) + len(errors) == ranks

    turns = Turns(timeout)
    threads = [RankThread(run, rank, turns) for rank in range(ranks)]
    try:
        for thread in threads:
            thread.start()
        with changed:
            changed.wait_for(lambda: errors or all_ended())
            if changed.wait_for(all_ended, _GRACE_SECONDS):
                for thread in threads:
                    thread.join()
    finally:
        cluster.cancel(CollectiveError("the simulation has ended"))
    if errors:
        # A timeout is often only the echo of the error that kept a rank away.
        rank, error = min(errors, key=lambda entry: isinstance(entry[1], CollectiveTimeout))
        error.add_note(f"Raised on simulated rank {rank} of {ranks}.")
        raise error
    return [results[rank] for rank in range(ranks)]


def _callers_context() -> Callable[[Callable[[Group], Result], Group], Result]:
    """A new thread would start without `np.errstate` or `torch.no_grad`; a real rank has them."""
    variables, torch = contextvars.copy_context(), sys.modules.get("torch")
    modes = []
    if torch and hasattr(torch, "inference_mode"):
        modes.append(partial(torch.inference_mode, torch.is_inference_mode_enabled()))
        modes.append(partial(torch.set_grad_enabled, torch.is_grad_enabled()))

    def call(fn: Callable[[Group], Result], world: Group) -> Result:
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            return variables.copy().run(fn, world)

    return call
