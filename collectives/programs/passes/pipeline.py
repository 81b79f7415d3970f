"""The order of the passes."""

from functools import partial

from collectives.programs import fusion
from collectives.programs.epilogues import fuse_all_reduces
from collectives.programs.ir import Computation, everywhere
from collectives.programs.passes.host_placement import place_on_host
from collectives.programs.passes.known_values import Ranks
from collectives.programs.passes.narrowing import Decision, narrow_collectives
from collectives.programs.passes.pairing import pair_transfers
from collectives.programs.passes.simplify import simplify, simplify_program
from collectives.programs.passes.staged_reductions import join_staged_reductions
from collectives.programs.passes.unrolling import unroll_for_offsets
from collectives.programs.passes.windows import fold_slices
from collectives.programs.target import Target

# A rewritten slice may now sit right behind another collective, as in (gather(a) + gather(b))[i].
MAX_NARROWING_ROUNDS = 4


def rewrite_collectives(entry: Computation, ranks: Ranks) -> tuple[Computation, list[Decision]]:
    decisions: list[Decision] = []
    tidy = partial(simplify, ranks=ranks.total)

    def narrow(computation: Computation) -> Computation:
        for _ in range(MAX_NARROWING_ROUNDS):
            computation, made = narrow_collectives(computation, ranks)
            applied = [decision for decision in made if decision.applied]
            decisions.extend(applied)
            if not applied:
                break
            computation = tidy(computation)
        decisions.extend(decision for decision in made if not decision.applied)
        return computation

    def unroll(computation: Computation) -> Computation:
        unrolled = unroll_for_offsets(computation, ranks)
        return computation if unrolled is computation else tidy(unrolled)

    entry = simplify_program(entry, ranks)
    if (paired := pair_transfers(entry)) is not entry:
        entry = everywhere(paired, tidy)
    return everywhere(everywhere(entry, unroll), narrow), decisions


def optimize(
    entry: Computation, ranks: Ranks, target: Target
) -> tuple[Computation, list[Decision]]:
    entry, decisions = rewrite_collectives(entry, ranks)

    def fuse(computation: Computation) -> Computation:
        computation, outside = fuse_all_reduces(join_staged_reductions(computation))
        decisions.extend(Decision(name, "all-reduce-fusion", False, why) for name, why in outside)
        fused, declined = fusion.fuse(fold_slices(computation), target)
        decisions.extend(Decision(name, "fusion", False, reason) for name, reason in declined)
        return fused

    return everywhere(place_on_host(entry), fuse), decisions
