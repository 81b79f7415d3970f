"""Makes seeded random calls, in every form that `ProcessGroup` takes, on Gloo and on us.

    torchrun --nproc-per-node 3 -m tests.support.torch_random_calls SEED COUNT

Every rank draws the same calls. It fails at the first whose outcome differs.
"""

import random
import sys
import warnings
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from collectives.torch_plugin import register

Op = dist.ReduceOp
FLOATS, INTEGERS = [torch.float32, torch.float64], [torch.uint8, torch.int32, torch.int64]
SHAPES = [(0,), (1,), (5,), (2, 3), (3, 1, 2), (700,)]
#: By method: its options' class, and the keywords of its long form and of its short one.
METHODS = {
    "allreduce": ("Allreduce", "tensors", "tensor op"),
    "allreduce_coalesced": ("AllreduceCoalesced", "tensors", None),
    "reduce": ("Reduce", "tensors", "tensor root op"),
    "broadcast": ("Broadcast", "tensors", "tensor root"),
    "allgather": ("Allgather", "output_tensors input_tensors", "output_tensors input_tensor"),
    "allgather_coalesced": ("Allgather", "output_lists input_list", None),
    "_allgather_base": ("Allgather", "output input", None),
    "gather": ("Gather", "output_tensors input_tensors", "output_tensors input_tensor root"),
    "scatter": ("Scatter", "output_tensors input_tensors", "output_tensor input_tensors root"),
    "reduce_scatter": ("ReduceScatter", "output_tensors input_tensors", "output input op"),
    "_reduce_scatter_base": ("ReduceScatter", "outputTensor inputTensor", None),
    "alltoall_base": ("AllToAll", *["output input output_split_sizes input_split_sizes"] * 2),
    "barrier": ("Barrier", "", ""),
}


def draw_operands(name, draw, tensor, root, rank, size):
    """Those of the long form."""
    shape = draw.choice(SHAPES)
    one, each = tensor(shape), [tensor(shape) for _ in range(size)]
    whole, at_root = tensor((size * shape[0], *shape[1:])), [each] * (rank == root)
    rows = [[draw.randrange(3) for _ in range(size)] for _ in range(size)]
    sent, due = rows[rank], [row[rank] for row in rows]
    uneven = [tensor((sum(due), 2)), tensor((sum(sent), 2)), due, sent]
    return {
        "allreduce_coalesced": [[one, tensor((4,))]],
        "allgather": [[each], [one]],
        "allgather_coalesced": [[[piece] for piece in each], [one]],
        "_allgather_base": [whole, one],
        "gather": [at_root, [one]],
        "scatter": [[one], at_root],
        "reduce_scatter": [[one], [each]],
        "_reduce_scatter_base": [one, whole],
        "alltoall_base": draw.choice([uneven, [whole * 0, whole, [], []]]),
        "barrier": [],
    }.get(name, [[one]])


def draw_call(draw, rank, size):
    """Gives the method's name, its arguments and keywords, and whether only the root's count."""
    name, root = draw.choice([*METHODS]), draw.randrange(size)
    dtype, (kind, long, short) = draw.choice(FLOATS + INTEGERS), METHODS[name]
    op = draw.choice([Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX] + [Op.BOR, Op.BXOR] * (dtype in INTEGERS))
    values = torch.Generator().manual_seed(draw.getrandbits(32) + rank)

    def tensor(shape):
        return torch.randint(1, 6, shape, generator=values).to(dtype)

    # Each of these mistakes is one that every rank sees by itself.
    mistake = draw.choice([None] * 6 + ["root", "list", "operator"])
    if mistake == "root":
        root = draw.choice([-1, size])
    operands = draw_operands(name, draw, tensor, root, rank, size)
    if mistake == "list" and name in ("allgather", "reduce_scatter"):
        operands[name != "allgather"][0].pop()
    if mistake == "operator" and dtype in FLOATS and name == "allreduce":
        op = Op.BAND

    if short is not None and draw.random() < 0.5:
        is_wrapped = name != "alltoall_base"
        given = [(each or [[]])[0] if is_wrapped else each for each in operands]
        keywords = [*short.split(), "timeout"]
        given += [{"root": root, "op": op}[key] for key in keywords if key in ("root", "op")]
        given.append(timedelta(seconds=60))
        optional = 1 + ("op" in keywords)
    else:
        options = getattr(c10d, f"{kind}Options")()
        for field, value in ("rootRank", root), ("reduceOp", op):
            if hasattr(options, field):
                setattr(options, field, value)
        given, keywords = [*operands, options], [*long.split(), "opts"]
        optional = int(not hasattr(options, "rootRank"))
    given = given[: len(given) - draw.randint(0, optional)]
    by_place = draw.randint(0, len(given))
    named = list(zip(keywords[by_place:], given[by_place:], strict=False))
    draw.shuffle(named)
    return name, given[:by_place], dict(named), name == "reduce" and rank != root


def outcome(group, name, given, named, has_no_result):
    given, named = tree_map_only(torch.Tensor, torch.clone, (given, named))
    try:
        getattr(group, name)(*given, **named).wait()
    except (ValueError, RuntimeError):
        return "refused"
    tensors = [leaf for leaf in tree_leaves((given, named)) if isinstance(leaf, torch.Tensor)]
    return None if has_no_result else [tensor.tolist() for tensor in tensors]


def main(seed, count):
    warnings.simplefilter("ignore")
    register()  # for a checkout that is not installed
    dist.init_process_group("collectives", timeout=timedelta(seconds=60))
    gloo, draw, served = dist.new_group(backend="gloo"), random.Random(seed), Counter()
    for number in range(count):
        call = draw_call(draw, dist.get_rank(), dist.get_world_size())
        theirs, ours = outcome(gloo, *call), outcome(dist.group.WORLD, *call)
        assert ours == theirs, f"call {number}: {call}\nours: {ours}\nGloo's: {theirs}"
        served["refused" if ours == "refused" else call[0]] += 1
    assert {*served} == {*METHODS, "refused"}, served
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
