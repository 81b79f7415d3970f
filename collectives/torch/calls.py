"""The calls of torch.distributed, as ours."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, strided, view_as_real
from torch._C._distributed_c10d import AllgatherOptions
from torch.distributed import P2POp, ReduceOp, Work, isend

from collectives_runtime.errors import ArgumentError

from .base import Base
from .batches import keeping_the_last
from .completers import Completer
from .operands import (
    LastSteps,
    Tensors,
    check_sizes,
    counts_of,
    flat,
    joined,
    operator_of,
    sizes_of,
)
from .signals import with_handlers_deferred
from .work import TorchWork

#: Keys of the plan cache.
_ALL_GATHER, _ALL_TO_ALL = ("all_gather", "auto", 0), ("all_to_all", "auto", 0, 0)
_UNEVEN = "all_to_all", "auto"


@with_handlers_deferred
class Calls(Base):
    """Its methods have the names and arguments of those of PyTorch's `Backend`."""

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        if tensors[0].is_sparse and tensors[0].is_cpu and opts.reduceOp == ReduceOp.SUM:
            return self._add_sparse(*tensors)
        return self._reduce("all_reduce", tensors, tensors, opts, ())

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        (tensor,), root = tensors, opts.rootRank
        outputs = [tensor] if root == self._rank else []
        return self._reduce("reduce", tensors, outputs, opts, (root,))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        (tensor,), root = tensors, opts.rootRank
        # The root's tensor may be an expanded one, which cannot be written.
        is_kept = root == self._rank and tensor.layout is strided and not tensor.is_contiguous()
        out = None if is_kept else tensor
        return self.issue(("broadcast", "auto", root), tensor, out, tensors, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (tensor,), pieces, steps = inputs, self._pieces(*outputs), LastSteps()
        out = steps.joined_target(pieces)
        return self.issue(_ALL_GATHER, tensor, out, pieces, opts, steps, counts_of(pieces))

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        """`outputs` is by rank, and then by tensor."""
        steps, by_tensor = LastSteps(), list(zip(*self._pieces(outputs), strict=True))
        for pieces, tensor in zip(by_tensor, inputs, strict=True):
            check_sizes("all_gather_coalesced", pieces, tensor)
        outs = [steps.joined_target(pieces) for pieces in by_tensor]
        result = [tensor for of_rank in outputs for tensor in of_rank]
        return self.issue(_ALL_GATHER, inputs, outs, result, opts, steps)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self.issue(_ALL_GATHER, _unlisted(inputs), _unlisted(outputs), outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.issue(_ALL_GATHER, input, output, [output], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (tensor,), steps, root = inputs, LastSteps(), opts.rootRank
        pieces = self._pieces(*outputs) if root == self._rank else []
        check_sizes("gather", pieces, tensor)
        out = steps.joined_target(pieces) if pieces else None
        return self.issue(("gather", "auto", root, 0), tensor, out, pieces, opts, steps)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        out = output if opts.rootRank == self._rank else None
        return self.issue(("gather", "auto", opts.rootRank, 0), input, out, [output], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        (tensor,), root = outputs, opts.rootRank
        pieces = self._pieces(*inputs) if root == self._rank else []
        check_sizes("scatter", pieces, tensor)
        x = joined(pieces) if pieces else None
        return self.issue(("scatter", "auto", root, 0), x, tensor, outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        pieces = self._pieces(*inputs)
        counts = counts_of(pieces)
        return self._reduce("reduce_scatter", [joined(pieces)], outputs, opts, (0,), counts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._reduce("reduce_scatter", [input], [output], opts, (0,))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._reduce("reduce_scatter", inputs, outputs, opts, (0,))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any,
    ) -> Work:
        if output_split_sizes or input_split_sizes:
            counts = self._split(input, input_split_sizes), self._split(output, output_split_sizes)
            return self.issue(_UNEVEN, input, output, [output], opts, None, *counts)
        self._even_rows(input), self._even_rows(output)
        return self.issue(_ALL_TO_ALL, input, output, [output], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        steps, counts = LastSteps(), (sizes_of(inputs), sizes_of(outputs))
        x, out = joined(self._pieces(inputs)), steps.joined_target(self._pieces(outputs))
        return self.issue(_UNEVEN, x, out, outputs, opts, steps, *counts)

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

    def _reduce(
        self,
        name: str,
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        options: tuple[int, ...],
        counts: list[int] | None = None,
    ) -> Work:
        """A rank that gets no result has no `outputs`. `options` follow the operator in the key."""
        op, xs, outs, steps = operator_of(opts, inputs), inputs, outputs, None
        if not op:
            op, steps = "sum", LastSteps()
            xs, outs, widening = steps.as_sum(opts.reduceOp, inputs, outputs, self._size)
            counts = counts and [widening * count for count in counts]
        x, out = (xs, outs) if len(xs) > 1 else (xs[0], outs[0] if outs else None)
        key = name, "auto", op, *options
        return self.issue(key, x, out, outputs or inputs, opts, steps, counts)

    def _transfer(self, name: str, tensors: Tensors, peer: int, tag: int) -> Work:
        (tensor,) = tensors
        if tensor.is_cuda and (work := self._batches.work_for(sys._getframe(1), self._exchange)):
            return work
        out = tensor if name == "recv" else None
        return self.issue((name, "auto", peer, tag), tensor, out, tensors, None)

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
            recvs = keeping_the_last(recvs, steps)
        return self.issue(("exchange", sends, recvs), None, None, tensors, None, steps)

    def _pieces(self, pieces: Any = (), *others: Any) -> Any:
        """The one list, with an entry for each rank."""
        if others:
            raise ArgumentError(f"there are {len(others) + 1} lists of tensors; give one")
        if len(pieces) != self._size:
            raise ArgumentError(
                f"the list has {len(pieces)} tensors; give one for each of {self._size} ranks"
            )
        return pieces

    def _even_rows(self, tensor: Tensor) -> int:
        """Of each rank."""
        rows, left = divmod(len(tensor) if tensor.dim() else self._size, self._size)
        if left:
            raise ArgumentError(
                f"{len(tensor)} rows do not divide among {self._size} ranks; pass split sizes"
            )
        return rows

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """In elements."""
        row = math.prod(tensor.shape[1:])
        return [count * row for count in rows or [self._even_rows(tensor)] * self._size]


def _unlisted(tensors: Tensors) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors
