"""The calls of torch.distributed, as ours."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, strided, view_as_real
from torch._C._distributed_c10d import AllgatherOptions
from torch.distributed import P2POp, ReduceOp, Work, isend

from collectives.api.group import exchange_with_tags, transfer_with_tag
from collectives_runtime.errors import ArgumentError

from .base import Base
from .batches import keeping_the_last
from .operands import LastSteps, check_sizes, counts_of, flat, joined, sizes_of
from .work import Completer, TorchWork

Tensors = list[Tensor]
_SUM = ReduceOp.SUM


class Calls(Base):
    """Its methods have the names and arguments of those of PyTorch's `Backend`."""

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        # A plain sum needs no steps and no lists, which would double its time on the host.
        x: Any = tensors[0] if len(tensors) == 1 and opts.reduceOp == _SUM else None
        if type(x) is Tensor and x.layout is strided and x.is_contiguous():
            x = x.data if x.ndim == 1 else x.data.view(-1)

            def add(group: Any, async_op: bool) -> Any:
                return group.all_reduce(x, out=x, async_op=async_op)

            return self.issue("all_reduce", tensors, x, opts, (), add)
        if x is not None and x.is_sparse and x.is_cpu:
            return self._add_sparse(x)

        steps = LastSteps()
        outs = [*map(steps.target, tensors)]
        xs = outs.copy()
        name = steps.reduction(opts, xs, outs, self._size)
        x, out = _unlisted(xs), _unlisted(outs)

        def call(group: Any, async_op: bool) -> Any:
            return group.all_reduce(x, op=name, out=out, async_op=async_op)

        return self.issue("all_reduce", tensors, outs[0], opts, steps, call)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        (tensor,), steps, root = tensors, LastSteps(), opts.rootRank
        outs = [steps.target(tensor)]
        xs = outs.copy()
        name, (x,), (out,) = steps.reduction(opts, xs, outs, self._size), xs, outs

        def call(group: Any, async_op: bool) -> Any:
            return group.reduce(x, op=name, root=root, out=out, async_op=async_op)

        steps = steps if root == self._rank else LastSteps()
        return self.issue("reduce", [tensor], out, opts, steps, call)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        (tensor,), steps, root = tensors, LastSteps(), opts.rootRank
        # The root's tensor may be an expanded one, which cannot be written.
        is_source = root == self._rank
        x = flat(tensor) if is_source else steps.target(tensor)
        out = None if is_source and not x.is_contiguous() else x

        def call(group: Any, async_op: bool) -> Any:
            return group.broadcast(x, root=root, out=out, async_op=async_op)

        return self.issue("broadcast", [tensor], x, opts, steps, call)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (tensor,), pieces, steps = inputs, self._pieces(*outputs), LastSteps()
        x, out, counts = flat(tensor), steps.joined_target(pieces), counts_of(pieces)

        def call(group: Any, async_op: bool) -> Any:
            return group.all_gather(x, counts=counts, out=out, async_op=async_op)

        return self.issue("all_gather", pieces, x, opts, steps, call)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        """`outputs` is by rank, and then by tensor."""
        steps, xs = LastSteps(), list(map(flat, inputs))
        by_tensor = list(zip(*self._pieces(outputs), strict=True))
        for pieces, x in zip(by_tensor, xs, strict=True):
            check_sizes("all_gather_coalesced", pieces, x)
        outs = [steps.joined_target(pieces) for pieces in by_tensor]

        def call(group: Any, async_op: bool) -> Any:
            return group.all_gather(xs, out=outs, async_op=async_op)

        result = [tensor for of_rank in outputs for tensor in of_rank]
        return self.issue("all_gather", result, xs[0], opts, steps, call)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        steps, xs = LastSteps(), list(map(flat, inputs))
        outs = list(map(steps.target, outputs))

        def call(group: Any, async_op: bool) -> Any:
            return group.all_gather(_unlisted(xs), out=_unlisted(outs), async_op=async_op)

        return self.issue("all_gather", outputs, xs[0], opts, steps, call)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return Calls.all_gather_single_coalesced(self, [output], [input], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (tensor,), steps, root = inputs, LastSteps(), opts.rootRank
        pieces = self._pieces(*outputs) if root == self._rank else []
        check_sizes("gather", pieces, tensor)
        x, out = flat(tensor), steps.joined_target(pieces) if pieces else None

        def call(group: Any, async_op: bool) -> Any:
            return group.gather(x, root=root, out=out, async_op=async_op)

        return self.issue("gather", pieces, x, opts, steps, call)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        steps, root = LastSteps(), opts.rootRank
        x, out = flat(input), steps.target(output) if root == self._rank else None

        def call(group: Any, async_op: bool) -> Any:
            return group.gather(x, root=root, out=out, async_op=async_op)

        return self.issue("gather", [output], x, opts, steps, call)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        (tensor,), steps, root = outputs, LastSteps(), opts.rootRank
        pieces = self._pieces(*inputs) if root == self._rank else []
        check_sizes("scatter", pieces, tensor)
        x, out = joined(pieces) if pieces else None, steps.target(tensor)

        def call(group: Any, async_op: bool) -> Any:
            return group.scatter(x, root=root, out=out, async_op=async_op)

        return self.issue("scatter", [tensor], out, opts, steps, call)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        pieces = self._pieces(*inputs)
        return self._reduce_scatter(outputs, [joined(pieces)], opts, counts_of(pieces))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._reduce_scatter([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._reduce_scatter(outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any,
    ) -> Work:
        steps = LastSteps()
        counts: Any = self._split(input, input_split_sizes), self._split(output, output_split_sizes)
        counts = counts if output_split_sizes or input_split_sizes else None
        return self._all_to_all(flat(input), steps.target(output), counts, [output], opts, steps)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        steps, counts = LastSteps(), (sizes_of(inputs), sizes_of(outputs))
        x, out = joined(self._pieces(inputs)), steps.joined_target(self._pieces(outputs))
        return self._all_to_all(x, out, counts, outputs, opts, steps)

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._transfer("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._transfer("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        raise ArgumentError('the "collectives" back end has no receive from any source; pass src')

    allreduce_coalesced = allreduce_sparse = allreduce

    def _add_sparse(self, tensor: Tensor) -> Work:
        """As Gloo does, for embeddings. It blocks, since ranks must first compare their counts."""
        own, options = tensor.detach().coalesce(), AllgatherOptions()
        options.asyncOp = False

        def gathered(piece: Tensor, lengths: list[int]) -> Tensor:
            pieces = [piece.new_empty(length, *piece.shape[1:]) for length in lengths]
            Calls.allgather(self, [pieces], [piece], options)
            return torch.cat(pieces)

        layout = [own._nnz(), own.sparse_dim(), *own.shape]
        layouts = gathered(torch.tensor([layout]), [1] * self._size).tolist()
        if any(theirs[1:] != layout[1:] for theirs in layouts):
            shapes = [tuple(theirs[2:]) for theirs in layouts]
            raise ArgumentError(f"the ranks' sparse tensors, of shapes {shapes}, are not alike")
        counts = [theirs[0] for theirs in layouts]
        indices, values = gathered(own.indices().t(), counts).t(), gathered(own.values(), counts)
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        with torch.no_grad():
            return TorchWork([], [tensor.copy_(total.coalesce())], Completer())

    def _reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, opts: Any, counts: list[int] | None = None
    ) -> Work:
        steps, xs = LastSteps(), list(map(flat, inputs))
        outs = list(map(steps.target, outputs))
        name = steps.reduction(opts, xs, outs, self._size)
        x, out = _unlisted(xs), _unlisted(outs)

        def call(group: Any, async_op: bool) -> Any:
            return group.reduce_scatter(x, op=name, counts=counts, out=out, async_op=async_op)

        return self.issue("reduce_scatter", outputs, xs[0], opts, steps, call)

    def _all_to_all(
        self,
        x: Tensor,
        out: Tensor,
        counts: tuple[list[int], list[int]] | None,
        result: Tensors,
        opts: Any,
        steps: LastSteps,
    ) -> Work:
        sent, due = counts or (None, None)

        def call(group: Any, async_op: bool) -> Any:
            return group.all_to_all(
                x, send_counts=sent, recv_counts=due, out=out, async_op=async_op
            )

        return self.issue("all_to_all", result, x, opts, steps, call)

    def _transfer(self, name: str, tensors: Tensors, peer: int, tag: int) -> Work:
        (tensor,), steps = tensors, LastSteps()
        if tensor.is_cuda and (work := self._batches.work_for(sys._getframe(1), self._exchange)):
            return work
        x = flat(tensor) if name == "send" else steps.target(tensor)

        def call(group: Any, async_op: bool) -> Any:
            group, position = self._tagged.route(peer, tag) if tag and x.is_cpu else (group, peer)
            return transfer_with_tag(group, name, x, position, tag)

        return self.issue(name, tensors, x, None, steps, call, False)

    def _exchange(self, operations: Sequence[P2POp]) -> Work:
        steps, sends, recvs, tensors = LastSteps(), [], [], []
        for operation in operations:
            tensors.append(tensor := operation.tensor)
            tensor = view_as_real(tensor) if tensor.is_complex() else tensor  # as isend does
            if operation.op is isend:
                sends.append((flat(tensor), operation.group_peer, operation.tag))
            else:
                recvs.append((steps.target(tensor), operation.group_peer, operation.tag))
        if len(recvs) > 1:
            recvs = keeping_the_last(recvs)

        def call(group: Any, async_op: bool) -> Any:
            return exchange_with_tags(group, sends, recvs)

        return self.issue("exchange", tensors, tensors[0], None, steps, call, False)

    def _pieces(self, pieces: Any = (), *others: Any) -> Any:
        """The one list, with an entry for each rank."""
        if others:
            raise ArgumentError(f"there are {len(others) + 1} lists of tensors; give one")
        if len(pieces) != self._size:
            raise ArgumentError(
                f"the list has {len(pieces)} tensors; give one for each of {self._size} ranks"
            )
        return pieces

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """In elements."""
        length, *others = tensor.shape or (self._size,)
        if not rows and length % self._size:
            raise ArgumentError(
                f"{length} rows do not divide among {self._size} ranks; pass split sizes"
            )
        rows, row = rows or [length // self._size] * self._size, math.prod(others)
        return [count * row for count in rows]


def _unlisted(tensors: Tensors) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors
