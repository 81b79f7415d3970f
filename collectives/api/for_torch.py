"""A group as PyTorch's back end calls it."""

from typing import Any

from collectives_runtime.execution.plan import NO_PLAN
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.groups.plan_cache import CallKey
from collectives_runtime.ops.specs import COLLECTIVES

from .group import Counts, Group


class GroupForTorch(Group):
    """The same group, whose calls are recorded with the user's line and not with their caller's.

    A call is given by its key in the plan cache. A message has a mismatch unless its peer's has the
    same tag, and an exchange's key holds its sends and recvs, each as (array, peer, tag)."""

    def __init__(self, group: Group) -> None:
        vars(self).update(vars(group), _caller=user_frame)

    def attempt(
        self, key: CallKey, x: Any, out: Any, async_op: bool, counts: Counts, recv_counts: Counts
    ) -> Any:
        """On the elements of dense tensors of any shape, if the call has a plan. Otherwise it does
        nothing, and gives NotImplemented."""
        known = ((x.numel(),), x.dtype, *key) if counts is None else ((), x.dtype, key)
        plan = self._plans.get(known, NO_PLAN)
        return plan.attempt_flat(x, out, user_frame(), async_op, counts, recv_counts)

    def call(
        self, key: CallKey, x: Any, out: Any, async_op: bool, counts: Counts, recv_counts: Counts
    ) -> Any:
        name, *values = key
        if name == "exchange":
            sends, recvs = values
            return self._exchange(sends, recvs, "auto", True, True, user_frame())
        if name in ("send", "recv"):
            return self._cache.for_message(x, *key).start(x, x, user_frame())
        options = dict(zip(("algorithm", *COLLECTIVES[name].options), values, strict=False))
        if recv_counts is not None:
            options |= {"send_counts": counts, "recv_counts": recv_counts}
        elif counts is not None:
            options["counts"] = counts
        return getattr(self, name)(x, out=out, async_op=async_op, **options)
