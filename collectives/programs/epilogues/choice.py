"""Which all-reduces are fused, what each fusion stores, and why the rest stays outside."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from collectives.programs.array_type import HLO_NAMES
from collectives.programs.communication import calls_in
from collectives.programs.epilogues.chains import VIEWS, Chain, longest_chain
from collectives.programs.epilogues.order import Precedence
from collectives.programs.epilogues.sides import SideReader
from collectives.programs.fusion.gemm_choice import SMALL_PRODUCT
from collectives.programs.fusion.groups import obstacle
from collectives.programs.fusion.operands import only_widens
from collectives.programs.fusion.reads import ProductShape
from collectives.programs.ir import Computation, Instruction
from collectives.programs.local_ops import LOCAL, MOVEMENT
from collectives_runtime.ops.epilogues import MAX_ARRAYS, TOTAL_TYPES

_ARITHMETIC = LOCAL - MOVEMENT - {"dynamic-slice", "dynamic-update-slice"}
_REARRANGING = (LOCAL - _ARITHMETIC - {"dynamic-update-slice"}) | {"async-done"}
# These keep the pass linear.
_MAX_REARRANGEMENTS, _MAX_REASONS = 4, 4


class ChosenChain(NamedTuple):
    chain: Chain
    #: The members that the fusion writes to memory.
    stored: list[Instruction]
    #: The members that are made again outside, from those, which costs their readers nothing.
    repeated: set[Instruction]


class EpilogueChoice:
    def __init__(self, computation: Computation) -> None:
        self._computation, self._users = computation, computation.users
        self._results = frozenset(computation.results)
        self._order, self._calls = Precedence(computation), calls_in(computation)
        self.fused: dict[Instruction, ChosenChain] = {}
        #: Why an all-reduce stays plain although arithmetic follows it.
        self._refusals: dict[Instruction, str] = {}
        self._totals = [x for x in computation.instructions if x.opcode == "all-reduce"]
        self._chains: dict[Instruction, Chain] = {}
        #: What later epilogues read, maybe from behind the ops that use it in the text.
        self._side_inputs: set[Instruction] = set()
        self._grow_chains()
        for total, chain in self._chains.items():
            chosen = self._within_results(chain)
            if reason := self._loss(chosen):
                self._refusals[total] = reason
            elif chain.arithmetic():
                self.fused[total] = chosen

    def reasons(self) -> Iterator[tuple[Instruction, str]]:
        """All-reduces, each with why some arithmetic after it is not in its epilogue."""
        for total in self._totals:
            found = [self._refusals[total]] if total in self._refusals else []
            if total in self._chains:
                found += dict.fromkeys(self._stops(self._chains[total]))
            yield from ((total, reason) for reason in found[:_MAX_REASONS])

    def _grow_chains(self) -> None:
        reader = SideReader(self._computation, self._order)
        for total in filter(self._leads_to_arithmetic, self._totals):
            if reason := self._obstacle(total):
                self._refusals[total] = reason
                continue
            self._chains[total] = chain = longest_chain(total, self._order.followers[total], reader)
            reader.taken.update(chain.members)
            for x in chain.side_inputs():
                # A broadcast that was made smaller is not in the text, but its operand is.
                self._side_inputs.update([x] if x in self._users else x.operands)

    def _obstacle(self, total: Instruction) -> str | None:
        if total.dtype not in TOTAL_TYPES:
            return f"an all-reduce of {HLO_NAMES[total.dtype]} takes no epilogue"
        if not total.type.size:
            return "it has no elements"
        if len(self._calls[total]) > 1:
            return "it is part of a tuple, which travels as one call"
        if total in self._order.overlapped:
            return "other work overlaps it, between its start and its done"
        return None

    def _leads_to_arithmetic(self, x: Instruction, depth: int = _MAX_REARRANGEMENTS) -> bool:
        return any(
            user.opcode in _ARITHMETIC
            or (
                depth and user.opcode in _REARRANGING and self._leads_to_arithmetic(user, depth - 1)
            )
            for user in self._users[x]
        )

    def _within_results(self, chain: Chain) -> ChosenChain:
        while len((chosen := self._needed_outside(chain)).stored) > MAX_ARRAYS:
            chain.drop_last_op(f"an epilogue writes at most {MAX_ARRAYS} arrays")
        return chosen

    def _needed_outside(self, chain: Chain) -> ChosenChain:
        """The last value comes first, so that a norm lies over the term and a sum over the
        residual, which the runtime can do in place."""
        stored, repeated = [], set()
        #: Members that no fusion reads, so that they must be in memory as they are.
        in_memory: set[Instruction] = set()
        for x in reversed(chain.members):
            outside = [y for y in self._users[x] if y not in chain.members or y in repeated]
            if x in self._results or any(
                y.opcode not in LOCAL or (y.opcode == "reshape" and y in in_memory) for y in outside
            ):
                in_memory.add(x)
            if outside or x in self._results or x in self._side_inputs:
                if x.opcode in VIEWS or (only_widens(x) and x not in in_memory):
                    repeated.add(x)
                else:
                    stored.append(x)
        return ChosenChain(chain, stored, repeated)

    def _loss(self, chosen: ChosenChain) -> str | None:
        """Why the plain all-reduce is the better call, if it is."""
        opcodes = {x.opcode for x in chosen.chain.arithmetic()}
        if opcodes == {"convert"}:
            return "only a convert would join it"
        if opcodes and "reduce" not in opcodes and len(chosen.stored) == 1:
            dot = self._product_reading(chosen.stored[0])
            if dot and not obstacle(dot) and math.prod(ProductShape.of(dot)) <= SMALL_PRODUCT:
                return f"what follows it is the prologue of %{dot.name}, and needs no kernel there"
        return None

    def _product_reading(self, x: Instruction) -> Instruction | None:
        """The product that alone reads `x`, rearranged or widened."""
        user = self._computation.sole_user(x)
        while user and (user.opcode in ("reshape", "transpose") or only_widens(user)):
            user = self._computation.sole_user(user)
        return user if user and user.opcode == "dot" else None

    def _stops(self, chain: Chain) -> Iterator[str]:
        is_fused, has_arithmetic = chain.total in self.fused, bool(chain.arithmetic())
        readers = (y for x in chain.members for y in self._users[x] if y not in chain.members)
        for x in dict.fromkeys(readers):
            last = self._order.waits_for[x]
            is_taken_later = last in self.fused and x in self.fused[last].chain.members
            if (is_fused and is_taken_later) or (has_arithmetic and x.opcode == "dot"):
                continue
            if x.opcode in _ARITHMETIC or (
                x.opcode in _REARRANGING and self._leads_to_arithmetic(x)
            ):
                reason = chain.left_out.get(x) or f"it needs %{last.name}, which runs later"
                yield f"%{x.name} stays outside: {reason}"
