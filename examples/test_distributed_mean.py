"""Tests of your own distributed code. They run on simulated ranks, or on real ones under mpirun."""

import numpy as np
import pytest

import collectives as cc


def distributed_mean(group, values):
    """The code under test: the mean of all ranks' values, however many each holds."""
    totals = group.all_reduce(group.xp.asarray([sum(values), len(values)], "float32"))
    total, count = totals.tolist()
    return total / count


@pytest.mark.ranks(1, 2, 4)
def test_ranks_with_more_values_weigh_more(world):
    values = [[10.0 * rank] * (rank + 1) for rank in range(world.size)]
    mean = distributed_mean(world, values[world.rank])
    assert mean == pytest.approx(np.concatenate(values).mean())


def test_a_rank_that_skips_the_call_is_named_at_once():
    def skip_when_empty(world):
        values = [] if world.rank == 1 else [1.0]
        return distributed_mean(world, values) if values else None

    with pytest.raises(cc.CollectiveTimeout) as failure:
        cc.simulate(skip_when_empty, ranks=3)
    assert failure.value.missing_ranks == (1,)


if __name__ == "__main__":
    raise SystemExit(pytest.main([__file__]))
