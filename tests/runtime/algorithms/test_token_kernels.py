"""Which kernel takes tokens to their experts, and on what grid."""

import pytest

from collectives_runtime.algorithms.choice import parts_on_gpus
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.calls import ArrayInfo
from collectives_runtime.ops.experts import INT32, check_combine, check_dispatch, check_experts
from collectives_runtime.ops.numerics import FLOAT32

SHARED = Topology(link="shared", ranks_per_gpu=4)


def dimensions(topology, max_tokens, tokens=0, algorithm="auto", size=4, returns=True):
    sizes = {"num_experts": 8, "top_k": 2, "max_tokens": max_tokens, "hidden": 7168, "align": 1}
    experts = check_experts(
        **sizes, dtype="bfloat16", layout="rank", algorithm=algorithm, group_size=size, number=1
    )
    inputs = [ArrayInfo((tokens, 7168), experts.dtype)]
    inputs += ArrayInfo((tokens, 2), INT32), ArrayInfo((tokens, 2), FLOAT32)
    call = check_combine(experts, tokens) if returns else check_dispatch(experts, inputs)
    (found,) = parts_on_gpus(call, tuple(range(size)), topology)
    return found


@pytest.mark.parametrize(
    ("topology", "max_tokens", "algorithm", "blocks"),
    [
        (SHARED, 1, "token-push", 4),
        (SHARED, 32, "token-push", 33),
        (SHARED, 128, "token-direct", 33),
        (SHARED, 4096, "token-direct", 33),
        (Topology(), 32, "token-push", 32),
        (Topology(), 64, "token-direct", 32),
        (Topology(), 4096, "token-direct", 32),
        (Topology(peer_atomics=False), 1, "token-direct", 4),
        (Topology(link="pcie"), 1, "nccl", None),
        (Topology(hosts=(0, 0, 1, 1)), 1, "nccl", None),
    ],
)
def test_all_ranks_choose_alike_whatever_their_tokens(topology, max_tokens, algorithm, blocks):
    found = dimensions(topology, max_tokens)
    assert (found.algorithm, found.blocks) == (algorithm, blocks)
    assert dimensions(topology, max_tokens, tokens=max_tokens) == found


@pytest.mark.parametrize(
    ("size", "max_tokens", "algorithm"),
    [(2, 32, "push"), (2, 128, "direct"), (4, 8, "push"), (4, 32, "post"), (8, 32, "direct")],
)
def test_tokens_are_posted_where_several_peers_read_enough(size, max_tokens, algorithm):
    topology = Topology(link="shared", ranks_per_gpu=size)
    found = dimensions(topology, max_tokens, size=size, returns=False)
    assert found.algorithm == f"token-{algorithm}"


@pytest.mark.parametrize(
    ("algorithm", "most", "mib"), [("token-push", 123, 7), ("token-post", 70, 4)]
)
def test_a_dispatch_takes_no_more_than_the_workspace_holds(algorithm, most, mib):
    assert dimensions(SHARED, most, algorithm=algorithm, returns=False).algorithm == algorithm
    with pytest.raises(ArgumentError, match=f"up to {mib} MiB"):
        dimensions(SHARED, most + 1, algorithm=algorithm, returns=False)


def test_a_combine_pushes_no_more_than_the_mailbox_holds():
    of_two = [dimensions(SHARED, most, size=2).algorithm for most in (146, 147)]
    assert of_two == ["token-push", "token-direct"]
    assert dimensions(SHARED, 128, algorithm="token-push").algorithm == "token-push"
    with pytest.raises(ArgumentError, match="up to 7 MiB"):
        dimensions(SHARED, 129, algorithm="token-push")
