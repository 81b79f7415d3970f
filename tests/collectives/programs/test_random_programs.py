"""Compiled random programs must give what the interpreter gives."""

import pytest

import collectives as cc
from collectives.programs.interpreter import interpret
from collectives.programs.passes.known_values import Ranks
from collectives.programs.passes.pipeline import rewrite_collectives
from tests.support.programs import assert_same, run
from tests.support.random_programs import random_program


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("seed", range(15))
def test_simulated_ranks_match_the_interpreter(seed, optimize):
    ranks = 2 + seed % 3
    program, arguments = random_program(seed, ranks)
    results = cc.simulate(lambda world: run(world, program, arguments, optimize=optimize), ranks)
    for got, expected in zip(results, interpret(program, arguments), strict=True):
        assert_same(got, expected)


@pytest.mark.ranks(3)
def test_any_back_end_matches_the_interpreter(world):
    program, arguments = random_program(100, world.size, length=6)
    assert_same(run(world, program, arguments), interpret(program, arguments)[world.rank])


def test_rewriting_and_printing_keep_the_results():
    outcomes = set()
    for seed in range(60):
        ranks = (2, 4, 6)[seed % 3]
        program, arguments = random_program(seed, ranks, length=6)
        entry, decisions = rewrite_collectives(program.entry, Ranks(ranks, 1))
        outcomes |= {decision.detail for decision in decisions if decision.applied}
        expected = interpret(program, arguments)
        for changed in cc.Program(entry, ranks), cc.Program.from_hlo(str(program)):
            for got, wanted in zip(interpret(changed, arguments), expected, strict=True):
                assert_same(got, wanted)
    assert {"a collective-permute", "piecewise transfers", "a reduce-scatter"} <= outcomes
