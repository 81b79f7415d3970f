"""The exchange of tokens in a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from sys import _getframe
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Self

from collectives_runtime.errors import ArgumentError
from collectives_runtime.groups.plan_cache import PlanCache
from collectives_runtime.groups.token_buffers import Arrays, TokenBuffers
from collectives_runtime.memory.tensors import untraced

from .group_numbers import new_number

if TYPE_CHECKING:
    from .group import Group


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What has come to this rank's experts. Rows that nothing reached hold anything."""

    tokens: Any
    #: None unless the tokens are float8.
    scales: Any
    #: Shaped like `tokens`. Experts that write here save `combine` a copy.
    results: Any
    #: In the layout "rank", by row. An id is -1 unless it names an expert of this rank.
    expert_ids: Any
    weights: Any
    #: In the layout "expert", by local expert: its first row, and how many it has.
    offsets: Any
    counts: Any
    #: What `combine` needs to know.
    _arrays: Arrays = field(repr=False)

    @classmethod
    def _of(cls, arrays: Arrays, is_sorted: bool) -> "Dispatched":
        rows, by_row = ("sorted", {}) if is_sorted else ("inbox", arrays)
        by_expert = arrays if is_sorted else {}
        return cls(
            tokens=arrays[rows],
            scales=arrays.get(rows + "_scales"),
            results=arrays.get("results"),
            expert_ids=by_row.get("inbox_ids"),
            weights=by_row.get("inbox_weights"),
            offsets=by_expert.get("offsets"),
            counts=by_expert.get("counts"),
            _arrays=arrays,
        )


class MoeAllToAll:
    """From `Group.moe_all_to_all`. Every method is collective.

    >>> def layer(g):
    ...     sizes = dict(num_experts=2, top_k=2, max_tokens=1, hidden=1)
    ...     with g.moe_all_to_all(**sizes, dtype="float32", layout="expert") as moe:
    ...         got = moe.dispatch(np.float32([[g.rank + 1]]), np.int32([[0, 1]]), half)
    ...         return moe.combine(got.tokens * 10**g.rank, got)
    >>> half = np.float32([[0.5, 0.5]])
    >>> on_ranks(2, layer)
    [[[5.5]], [[11.0]]]
    """

    def __init__(self, group: "Group", buffers: TokenBuffers, cache: PlanCache) -> None:
        """Each number of tokens has its plans, which would crowd the group's out of one `cache`."""
        self._group, self._cache, self._experts = group, cache, buffers.experts
        self._buffers: TokenBuffers | None = buffers
        #: The `got` that is valid, and how many tokens this rank gave for it.
        self._latest: tuple[Dispatched | None, int] = None, 0
        #: For collectives.torch, in forms that Dynamo can read.
        self._number, self._type_name = new_number(self), buffers.experts.dtype.name

    def __repr__(self) -> str:
        return f"<MoeAllToAll {self._experts}>"

    def dispatch(self, x: Any, expert_ids: Any, weights: Any, scales: Any = None) -> Dispatched:
        """Send each token of `x`, which is `[tokens, hidden]`, to the ranks of its experts.

        `expert_ids` and `weights` are `[tokens, top_k]`, and an id of -1 is none. With `scales`,
        `x` is float8. The result is valid until the next dispatch."""
        inputs = (x, expert_ids, weights) if scales is None else (x, expert_ids, weights, scales)
        return self._dispatch(inputs, _getframe(1))

    def combine(self, results: Any, got: Dispatched, out: Any = None) -> Any:
        """For each of this rank's tokens, the sum of its rows of every rank's `results`.

        In the layout "expert" each row is first multiplied by its weight."""
        latest, tokens = self._latest
        if got is not latest or latest is None:
            self._open_buffers("combine")
            with self._cache.checking("combine"):
                raise ArgumentError(
                    "got is not from the latest dispatch of this moe_all_to_all; combine before "
                    "its next dispatch, or call of collectives.torch, or make another for that"
                )
        return self._combine(results, got._arrays, tokens, out, _getframe(1))

    def close(self) -> None:
        """Give up the buffers. Their memory goes with its last reference."""
        buffers, self._buffers, self._latest = self._buffers, None, (None, 0)
        self._cache.clear()
        if buffers:
            buffers.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:  # otherwise the others may never come, and the group's end frees them
            self.close()

    @untraced
    def _dispatch(
        self, inputs: Sequence[Any], caller: FrameType, is_backward: bool = False
    ) -> Dispatched:
        buffers = self._open_buffers("dispatch")
        plan = self._cache.for_dispatch(self._experts, inputs, is_backward)
        arrays, outs = buffers.for_dispatch(plan.call, inputs[0])
        plan.run(inputs, outs, caller)
        got = Dispatched._of(arrays, self._experts.is_sorted)
        self._latest = got, plan.call.operand.shape[0]
        return got

    def _combine_copy(self, results: Any, tables: Arrays, tokens: int, caller: FrameType) -> Any:
        """With the `tables` of any earlier dispatch. It overwrites the latest `got.results`."""
        buffers, self._latest = self._open_buffers("combine"), (None, 0)
        arrays = buffers.for_dispatch(buffers.plain, results)[0] | tables
        return self._combine(results, arrays, tokens, None, caller)

    @untraced
    def _combine(
        self, results: Any, arrays: Arrays, tokens: int, out: Any, caller: FrameType
    ) -> Any:
        buffers = self._open_buffers("combine")
        outbox, inputs = arrays.get("outbox", arrays["results"]), [arrays["went"], arrays["came"]]
        # Only an input can be warned about, if its gradient is cut.
        if results is not outbox or getattr(results, "requires_grad", False):
            inputs.append(results)
        plan = self._cache.for_combine(self._experts, tokens, inputs[2:])
        if self._experts.is_sorted:
            inputs += arrays["places"], arrays["inbox_weights"]
        out = buffers.new_result(results, tokens) if out is None else out
        plan.run(inputs, (outbox, out), caller)
        return out

    def _open_buffers(self, call: str) -> TokenBuffers:
        if not self._buffers:
            with self._cache.checking(call):
                raise ArgumentError("this moe_all_to_all is closed; make another")
        return self._buffers
