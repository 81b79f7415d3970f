"""Each kind of call in a soak, with the result that NumPy says it must have."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collectives.soak.buffers import VERSIONS
from collectives.soak.operands import SoakOperands
from collectives_runtime.ops.epilogues import rms_norm, run_with_numpy
from collectives_runtime.ops.numerics import BFLOAT16, FLOAT32

#: A call that still takes `algorithm` and `async_op`.
Bound = Callable[..., Any]

#: One fits a part of a warp, and one may span blocks.
_NORM_WIDTHS = 27, 2100
#: Of experts. The tokens of 8 ranks fill several warps.
_HIDDEN, _TOP_K, _EXPERTS_PER_RANK, _MAX_TOKENS = 264, 3, 2, 12


def _all_reduce(o: SoakOperands) -> Bound:
    data = o.draw(o.elements)
    x, out = o.perhaps_in_place(data[o.me], o.reduced(data))
    return partial(o.group.all_reduce, x, op=o.op, out=out)


def _all_reduce_rms_norm(o: SoakOperands) -> Bound:
    """In float32 and at two widths, because a GPU compiles its kernels for each."""
    width = _NORM_WIDTHS[o.elements > _NORM_WIDTHS[1]]
    rows = max(1, o.elements // (2 * width))
    data, residual, weight = (o.draw(n, FLOAT32) for n in (rows * width, rows * width, width))
    inputs = data.sum(axis=0), residual[o.me], weight[o.me]
    normed, summed = np.empty((2, *inputs[0].shape), FLOAT32)
    epilogue = rms_norm(width, FLOAT32, FLOAT32, 1.0)
    for *given, into_normed, into_summed in zip(*inputs, normed, summed, strict=True):
        run_with_numpy(epilogue, given, (into_normed, into_summed))
    pairs = o.perhaps_in_place(data[o.me], normed), o.perhaps_in_place(inputs[1], summed)
    (x, carried), outs = ([pair[side].reshape(rows, width) for pair in pairs] for side in (0, 1))
    return partial(o.group.all_reduce_rms_norm, x, carried, o.given(inputs[2]), eps=1.0, out=outs)


def _reduce(o: SoakOperands) -> Bound:
    data = o.draw(o.elements)
    out = o.result(o.reduced(data)) if o.me == o.root else None
    return partial(o.group.reduce, o.given(data[o.me]), op=o.op, root=o.root, out=out)


def _scan(o: SoakOperands) -> Bound:
    data = o.draw(o.elements)
    out = o.result(o.reduced(data[: o.me + 1]))
    return partial(o.group.scan, o.given(data[o.me]), op=o.op, out=out)


def _reduce_scatter(o: SoakOperands, uneven: bool = False) -> Bound:
    counts = o.counts(uneven)
    data = o.draw(sum(counts))
    x, out = o.given(data[o.me]), o.result(_piece(o.reduced(data), counts, o.me))
    return partial(o.group.reduce_scatter, x, op=o.op, counts=counts if uneven else None, out=out)


def _all_gather(o: SoakOperands, uneven: bool = False) -> Bound:
    counts = o.counts(uneven)
    whole = o.draw(sum(counts))[0]
    x, out = o.given(_piece(whole, counts, o.me)), o.result(whole)
    return partial(o.group.all_gather, x, counts=counts if uneven else None, out=out)


def _gather(o: SoakOperands, uneven: bool = False) -> Bound:
    counts = o.counts(uneven)
    whole = o.draw(sum(counts))[0]
    x, out = o.given(_piece(whole, counts, o.me)), o.result(whole) if o.me == o.root else None
    return partial(o.group.gather, x, root=o.root, counts=counts if uneven else None, out=out)


def _scatter(o: SoakOperands, uneven: bool = False) -> Bound:
    counts = o.counts(uneven)
    whole = o.draw(sum(counts))[0]
    x, out = o.given(whole) if o.me == o.root else None, o.result(_piece(whole, counts, o.me))
    return partial(o.group.scatter, x, root=o.root, counts=counts if uneven else None, out=out)


def _all_to_all(o: SoakOperands, uneven: bool = False) -> Bound:
    counts = [o.counts(uneven) for _ in range(o.size)]
    data = o.draw(max(map(sum, counts)))
    pieces = [_piece(data[peer], counts[peer], o.me) for peer in range(o.size)]
    x, out = o.given(data[o.me, :, : sum(counts[o.me])]), o.result(np.hstack(pieces))
    sent, due = (counts[o.me], [row[o.me] for row in counts]) if uneven else (None, None)
    return partial(o.group.all_to_all, x, send_counts=sent, recv_counts=due, out=out)


def _ragged_all_to_all(o: SoakOperands) -> Bound:
    """Each pair has a room in `x` and one in `out`, and its slice ends where the room does."""
    sizes = np.array([o.counts(uneven=True) for _ in range(o.size)])
    room = max(1, sizes.max())
    data, before = o.draw(o.size * room), o.draw(o.size * room)[o.me]
    ends, after = room * np.arange(1, o.size + 1), before.copy()
    for peer, size in enumerate(sizes[:, o.me]):
        after[:, ends[peer] - size : ends[peer]] = data[peer, :, ends[o.me] - size : ends[o.me]]
    sent = sizes[o.me]
    indices = (column.tolist() for column in (ends - sent, sent, ends[o.me] - sent, sizes[:, o.me]))
    x, out = o.given(data[o.me]), o.placed(before, after)
    return partial(o.group.ragged_all_to_all, x, out, *indices)


def _experts(o: SoakOperands) -> Bound:
    """They give back what they get. Each version has another routing."""
    layout = ("rank", "expert")[o.elements % 2]
    num_experts = _EXPERTS_PER_RANK * o.size
    moe = o.moe_all_to_all(
        num_experts=num_experts,
        top_k=_TOP_K,
        max_tokens=_MAX_TOKENS,
        hidden=_HIDDEN,
        dtype=BFLOAT16,
        layout=layout,
    )
    tokens = o.counts(uneven=True)[o.me] % (_MAX_TOKENS + 1)

    def rows(width: int, dtype: np.dtype) -> np.ndarray:
        return o.draw(_MAX_TOKENS * width, dtype)[o.me].reshape(VERSIONS, -1, width)[:, :tokens]

    x, weights = rows(_HIDDEN, BFLOAT16), rows(_TOP_K, FLOAT32)
    ids = rows(_TOP_K, np.dtype("int32")) % (num_experts + 1) - 1
    factors = (weights * (ids >= 0)).sum(axis=2)
    if layout == "rank":
        factors = sum((ids // _EXPERTS_PER_RANK == owner).any(axis=2) for owner in range(o.size))
    y = (x.astype(FLOAT32) * factors[:, :, None].astype(FLOAT32)).astype(BFLOAT16)
    inputs = [o.given(a.reshape(VERSIONS, -1)).reshape(a.shape[1:]) for a in (x, ids, weights)]
    out = o.result(y.reshape(VERSIONS, -1)).reshape(y.shape[1:])

    def call(algorithm: str) -> None:
        got = moe.dispatch(*inputs)
        moe.combine(got.tokens, got, out)

    return call


def _broadcast(o: SoakOperands) -> Bound:
    data = o.draw(o.elements)
    x, out = o.perhaps_in_place(data[o.me], data[o.root])
    return partial(o.group.broadcast, x, root=o.root, out=out)


def _permute(o: SoakOperands) -> Bound:
    """A ring that is cut before the root, which gets zeros."""
    data = o.draw(o.elements)
    pairs = [((target - 1) % o.size, target) for target in range(o.size) if target != o.root]
    out = o.result(np.zeros_like(data[0]) if o.me == o.root else data[o.me - 1])
    return partial(o.group.permute, o.given(data[o.me]), pairs, out=out)


def _all_reduce_list(o: SoakOperands) -> Bound:
    items = [o.draw(1 + o.elements // share) for share in (2, 3, 7)]
    pairs = [o.perhaps_in_place(data[o.me], o.reduced(data)) for data in items]
    xs, outs = map(list, zip(*pairs, strict=True))
    return partial(o.group.all_reduce, xs, op=o.op, out=outs)


def _all_gather_list(o: SoakOperands) -> Bound:
    items = [o.draw(1 + o.elements // (share * o.size)) for share in (2, 3)]
    xs = [o.given(data[o.me]) for data in items]
    return partial(o.group.all_gather, xs, out=[o.result(np.hstack(list(data))) for data in items])


def _exchange(o: SoakOperands) -> Bound:
    data, left, right = o.draw(o.elements), (o.me - 1) % o.size, (o.me + 1) % o.size
    return partial(o.group.exchange, [(o.given(data[o.me]), right)], [(o.result(data[left]), left)])


def _send_and_recv(o: SoakOperands) -> Bound | None:
    message, receiver = o.draw(o.elements)[o.root], (o.root + 1) % o.size
    if o.me == o.root:
        return partial(o.group.send, o.given(message), receiver)
    return partial(o.group.recv, o.result(message), o.root) if o.me == receiver else None


def _piece(whole: np.ndarray, counts: list[int], position: int) -> np.ndarray:
    start = sum(counts[:position])
    return whole[:, start : start + counts[position]]


class _Kind(NamedTuple):
    #: Places this rank's arrays. Gives None if the rank takes no part.
    bind: Callable[[SoakOperands], Bound | None]
    weight: int
    #: The GPU kernels that it may ask for by name.
    kernels: tuple[str, ...] = ()
    always_blocks: bool = False


_TOTALS, _MOVES = ("one-shot", "two-shot-push", "two-shot"), ("one-shot", "pull")
KINDS = {
    "all_reduce": _Kind(_all_reduce, 28, _TOTALS),
    "all_reduce_rms_norm": _Kind(_all_reduce_rms_norm, 4, _TOTALS),
    "reduce": _Kind(_reduce, 4, _TOTALS),
    "scan": _Kind(_scan, 2),
    "reduce_scatter": _Kind(_reduce_scatter, 8, _MOVES),
    "all_gather": _Kind(_all_gather, 8, _MOVES),
    "gather": _Kind(_gather, 4, _MOVES),
    "scatter": _Kind(_scatter, 4, _MOVES),
    "all_to_all": _Kind(_all_to_all, 8, _MOVES),
    "broadcast": _Kind(_broadcast, 10, _MOVES),
    "permute": _Kind(_permute, 6, _MOVES),
    "all_reduce of a list": _Kind(_all_reduce_list, 3),
    "all_gather of a list": _Kind(_all_gather_list, 2),
    "uneven reduce_scatter": _Kind(partial(_reduce_scatter, uneven=True), 1),
    "uneven all_gather": _Kind(partial(_all_gather, uneven=True), 1),
    "uneven gather": _Kind(partial(_gather, uneven=True), 1),
    "uneven scatter": _Kind(partial(_scatter, uneven=True), 1),
    "uneven all_to_all": _Kind(partial(_all_to_all, uneven=True), 1),
    "ragged_all_to_all": _Kind(_ragged_all_to_all, 2),
    "dispatch and combine": _Kind(_experts, 3, ("token-post", "token-direct"), always_blocks=True),
    "exchange": _Kind(_exchange, 4),
    "send and recv": _Kind(_send_and_recv, 2),
}
