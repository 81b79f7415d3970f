"""Which kernel takes tokens to their experts, and on what grid."""

import pytest

from collectives_runtime.algorithms.choice import parts_on_gpus
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.experts import check_combine, check_experts

SHARED = Topology(link="shared", ranks_per_gpu=4)


def dimensions(topology, max_tokens, tokens=0, top_k=2, algorithm="auto", size=4):
    sizes = {"num_experts": 8, "top_k": top_k, "max_tokens": max_tokens, "hidden": 7168, "align": 1}
    experts = check_experts(
        **sizes, dtype="bfloat16", layout="rank", algorithm=algorithm, group_size=size, number=1
    )
    (found,) = parts_on_gpus(check_combine(experts, tokens), tuple(range(size)), topology)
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


@pytest.mark.parametrize(("top_k", "algorithm"), [(1, "token-push"), (8, "token-direct")])
def test_tokens_that_reach_fewer_ranks_are_pushed_for_longer(top_k, algorithm):
    assert dimensions(SHARED, 100, top_k=top_k).algorithm == algorithm


def test_a_push_takes_no_more_than_the_mailbox_holds():
    assert dimensions(SHARED, 129, top_k=1).algorithm == "token-direct"
    # Between two ranks so few tokens cross that nothing else stops a push.
    of_two = [dimensions(SHARED, most, top_k=1, size=2).algorithm for most in (256, 257)]
    assert of_two == ["token-push", "token-direct"]
    with pytest.raises(ArgumentError, match="up to 7 MiB"):
        dimensions(SHARED, 129, algorithm="token-push")
