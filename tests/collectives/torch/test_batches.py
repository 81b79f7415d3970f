import pytest

import collectives as cc

torch = pytest.importorskip("torch")
from collectives.torch.batches import keeping_the_last  # noqa: E402
from collectives.torch.operands import LastSteps  # noqa: E402


@pytest.mark.parametrize(
    ("parts", "copies"),
    [
        ([(0, 3), (3, 6)], 0),
        ([(0, 3), (0, 3), (4, 6)], 0),
        ([(0, 6), (0, 2)], 2),
        ([(2, 5), (0, 3), (2, 5), (5, 6)], 2),
        ([(0, 6, 2), (0, 3)], 2),
    ],
    ids=["apart", "twice", "same start", "in part", "stepped"],
)
def test_recvs_that_share_memory_land_in_their_order(parts, copies):
    got, wanted, steps = torch.zeros(6), torch.zeros(6), LastSteps()
    recvs = keeping_the_last([(got[slice(*part)], 0, 0) for part in parts], steps)
    sends = [wanted[slice(*part)].fill_(n).clone() for n, part in enumerate(parts, start=1)]
    with cc.init(backend="simulated") as world:
        world.exchange([(x, 0) for x in sends], [recv[:2] for recv in recvs])
    for step in steps:
        step()
    assert (got.tolist(), len(steps)) == (wanted.tolist(), copies)
