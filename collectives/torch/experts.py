"""Expert dispatch and combine for autograd and torch.compile. Each is the other's backward.

They give tensors of their own, routing included, so that one `moe_all_to_all` serves many layers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from collectives.api.experts import Dispatched, MoeAllToAll
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.callers import user_frame

from .functional import check_tensor
from .operators import define, numbered, operators, plain

#: The dispatch operator's results, by their names in the layout "rank". Some may be empty.
_ROWS = "inbox", "inbox_scales"
_TABLES = "inbox_ids", "inbox_weights", "went", "came", "places", "offsets", "counts"
_RESULTS = *_ROWS, *_TABLES


class _Sizes(NamedTuple):
    group: int
    max_tokens: int
    top_k: int
    rows: int
    #: 0 in the layout "rank".
    sorted_experts: int


def dispatch(
    x: Tensor, moe: MoeAllToAll, expert_ids: Tensor, weights: Tensor, scales: Tensor | None = None
) -> Dispatched:
    """`MoeAllToAll.dispatch`, with gradients for `x` and `weights`.

    The result stays valid. It has no `results`, and rows that nothing reached are zeros."""
    _check_operands(moe, x=x, expert_ids=expert_ids, weights=weights)
    if scales is not None:
        _check_operands(moe, x=x, scales=scales)
        if torch.is_grad_enabled() and (x.requires_grad or scales.requires_grad):
            raise ArgumentError("float8 tokens have no gradient here; detach x and scales")
    else:
        x = _autocast(x, moe._type_name)
    weights = _autocast(weights, "float32")
    expert_ids = expert_ids.clone()  # a backward reads them, and the caller may reuse its own
    rows, their_scales, *rest = operators.dispatch(
        x, expert_ids, weights, scales, None, *_common(moe)
    )
    kind = "sorted" if moe._experts.is_sorted else "inbox"
    arrays = dict(zip(_RESULTS[2:], rest, strict=True)) | {"moe": moe, "expert_ids": expert_ids}
    arrays |= {kind: rows, kind + "_scales": None if scales is None else their_scales}
    return Dispatched._of(arrays, moe._experts.is_sorted)


def combine(results: Tensor, moe: MoeAllToAll, got: Dispatched) -> Tensor:
    """`MoeAllToAll.combine`, with gradients for `results` and the dispatch's `weights`."""
    if not isinstance(got, Dispatched) or got._arrays.get("moe") is not moe:
        raise ArgumentError("got is not from collectives.torch.dispatch with this moe_all_to_all")
    _check_operands(moe, tokens=got.tokens, results=results)
    results = _autocast(results, moe._type_name)
    names = "inbox_weights", "expert_ids", "went", "came", "places"
    return operators.combine(results, *[got._arrays[name] for name in names], *_common(moe))


def _check_operands(moe: MoeAllToAll, **tensors: Tensor) -> None:
    if not isinstance(moe, MoeAllToAll):
        raise ArgumentError(f"moe is a {type(moe).__name__}; pass group.moe_all_to_all(...)")
    first = next(iter(tensors.values()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} is a {type(tensor).__name__}; pass a tensor")
        check_tensor(tensor, name)
        if tensor.device != first.device:  # one meta tensor would make PyTorch skip the call
            raise ArgumentError(f"{name} is on {tensor.device}; move it to {first.device}")


def _autocast(tensor: Tensor, dtype: str) -> Tensor:
    is_enabled = torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")
    return tensor.to(getattr(torch, dtype)) if is_enabled else tensor


def _common(moe: MoeAllToAll) -> tuple[Tensor, Tensor, list[int]]:
    experts = moe._experts
    sorted_experts = experts.per_rank if experts.is_sorted else 0
    sizes = [experts.group_size, experts.max_tokens, experts.top_k, experts.rows, sorted_experts]
    return moe._number.tensor, moe._group._number.tensor, sizes


def _by_row(values: Tensor, places: Tensor, rows: int) -> Tensor:
    """For each row, the sum of the `values` whose place it is."""
    return values.new_zeros(rows + 1).index_add(0, places.flatten() + 1, values.flatten())[1:]


def _remember(ctx: Any, moe: Tensor, group: Tensor, sizes: list[int], *tensors: Tensor) -> None:
    ctx.sizes = sizes
    ctx.save_for_backward(*tensors, moe, group)
    if type(moe) is Tensor:  # and not a tracer's. The caller may drop it.
        ctx.moe = numbered(moe)


class _Dispatch:
    """As a combine's backward, it takes that one's `went`, which tells where its `got` is from."""

    schema = (
        "dispatch(Tensor x, Tensor ids, Tensor weights, Tensor? scales, Tensor? went, "
        f"Tensor moe, Tensor group, SymInt[] sizes) -> ({', '.join(['Tensor'] * len(_RESULTS))})"
    )

    @staticmethod
    def run(*arguments: Any) -> tuple[Tensor, ...]:
        *inputs, number, _, sizes = arguments
        given = [plain(tensor) for tensor in inputs if tensor is not None]
        got = numbered(number)._dispatch(given, user_frame(), is_backward=inputs[-1] is not None)
        arrays, nothing = got._arrays, got._arrays["came"][:0, 0]
        if _Sizes(*sizes).sorted_experts:
            places = arrays["places"]
            is_empty = _by_row(torch.ones_like(places), places, len(got.tokens)) == 0
        else:
            is_empty = arrays["came"][:, 0] < 0

        def cleared(rows: Tensor) -> Tensor:
            copy = rows.clone()  # and no view, which the caller could not change in place
            as_bytes = copy.view(len(copy), -1).view(torch.uint8)  # float8 has few operators
            as_bytes.masked_fill_(is_empty[:, None], 0)
            return copy

        scales = nothing.clone() if got.scales is None else cleared(got.scales)
        tables = (arrays.get(name, nothing).clone() for name in _TABLES)
        return cleared(got.tokens), scales, *tables

    @staticmethod
    def fake(
        x: Tensor, ids: Tensor, weights: Tensor, scales: Tensor | None, *common: Any
    ) -> tuple[Tensor, ...]:
        def table(*shape: int) -> Tensor:
            return x.new_empty(shape, dtype=torch.int32)

        size, max_tokens, top_k, rows, experts = _Sizes(*common[-1])
        choices = size * max_tokens, top_k
        return (
            x.new_empty(rows, *x.shape[1:]),
            table(0) if scales is None else scales.new_empty(rows, *scales.shape[1:]),
            table(*choices),
            weights.new_empty(choices),
            table(max_tokens + 1, size),
            table(size * max_tokens, 1),
            table(*choices) if experts else table(0),
            table(experts),
            table(experts),
        )

    @staticmethod
    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, ids, _, scales, _, moe, group, sizes = inputs
        if scales is not None:
            ctx.mark_non_differentiable(*output[: len(_ROWS)])
        results = dict(zip(_RESULTS, output, strict=True))
        routing = [results[name] for name in ("went", "came", "places")]
        _remember(ctx, moe, group, sizes, ids, *routing)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ids, went, came, places, moe, group = ctx.saved_tensors
        of, sizes = dict(zip(_RESULTS, grads, strict=True)), _Sizes(*ctx.sizes)
        of_x = of_weights = None
        if ctx.needs_input_grad[0]:
            if sizes.sorted_experts:  # an expert that a token names twice has one row for it
                is_repeated = (places[:, :, None] == places[:, None, :]).tril(-1).any(2)
                places = places.masked_fill(is_repeated, -1)
            routing = torch.ones_like(of["inbox_weights"]), ids, went, came, places
            of_x = operators.combine(of["inbox"], *routing, moe, group, ctx.sizes)
        else:
            operators.compare_gots(went, moe, group)
        if ctx.needs_input_grad[2]:
            own = of["inbox_weights"].masked_fill(came < 0, 0)
            totals = operators.reduce_scatter(own, group, sizes.group, "auto", "sum", 0, None, 0)
            of_weights = totals[: ids.shape[0]]
        return of_x, None, of_weights, *[None] * 5


class _Combine:
    """It takes the weights in both layouts. So the dispatch's backward runs on every rank, also on
    one whose experts have had nothing to do."""

    schema = (
        "combine(Tensor results, Tensor weights, Tensor ids, Tensor went, Tensor came, "
        "Tensor places, Tensor moe, Tensor group, SymInt[] sizes) -> Tensor"
    )

    @staticmethod
    def run(results: Tensor, weights: Tensor, ids: Tensor, *arguments: Any) -> Tensor:
        went, came, places, number, *_ = arguments
        tables = {"went": went, "came": came, "places": places, "inbox_weights": plain(weights)}
        return numbered(number)._combine_copy(plain(results), tables, len(ids), user_frame())

    @staticmethod
    def fake(results: Tensor, weights: Tensor, ids: Tensor, *others: Any) -> Tensor:
        return results.new_empty(ids.shape[0], *results.shape[1:])

    @staticmethod
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        results, weights, ids, went, _, places, moe, group, sizes = inputs
        weighed = (results, weights, places) if _Sizes(*sizes).sorted_experts else ()
        _remember(ctx, moe, group, sizes, *weighed, ids, went)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *weighed, ids, went, moe, group = ctx.saved_tensors
        zeros, common = grad.new_zeros(ids.shape, dtype=torch.float32), (moe, group, ctx.sizes)
        # Those of the weights stay zeros in the layout "rank". Were they None, a compiler would
        # give an idle rank no backward.
        of_results, _, _, of_weights, *_ = operators.dispatch(grad, ids, zeros, None, went, *common)
        if weighed:
            results, weights, places = weighed
            products = (of_results.float() * results).sum(1)
            of_weights = products[places].masked_fill(places < 0, 0)
            of_results = of_results * _by_row(weights, places, results.shape[0])[:, None]
        return of_results.to(grad.dtype), of_weights, *[None] * 7


class _CompareGots:
    """For a backward that moves no rows. It is a dispatch of no tokens."""

    schema = "compare_gots(Tensor went, Tensor moe, Tensor group) -> Tensor"
    remember = None

    @staticmethod
    def run(went: Tensor, number: Tensor, group: Tensor) -> Tensor:
        moe = numbered(number)
        x = went.new_empty(0, moe._experts.hidden, dtype=getattr(torch, moe._type_name))
        ids = went.new_empty(0, moe._experts.top_k)
        moe._dispatch([x, ids, ids.float(), plain(went)], user_frame(), is_backward=True)
        return went.new_empty(0)

    @staticmethod
    def fake(went: Tensor, *others: Tensor) -> Tensor:
        return went.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return None, None, None


for _call in _Dispatch, _Combine, _CompareGots:
    define(_call.schema, _call.run, _call.fake, _call.remember, _call.backward)
