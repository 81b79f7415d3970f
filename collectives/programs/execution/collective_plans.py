"""The runtime's plans for a program's collectives on one rank."""

import weakref
from collections.abc import Sequence

from collectives.programs.communication import call_of, groups_of
from collectives.programs.ir import Instruction
from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.execution.plan import Plan
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.replica_groups import Groups

_subgroups: weakref.WeakKeyDictionary[Communicator, dict[Groups, Communicator | None]]
_subgroups = weakref.WeakKeyDictionary()


def _subgroup(parent: Communicator, groups: Groups) -> Communicator | None:
    """Split once for each distinct list, whichever program asks. It closes with its parent."""
    if groups == (tuple(range(parent.size)),):
        return parent
    known, key = _subgroups.setdefault(parent, {}), tuple(sorted(groups))
    if key not in known:
        known[key] = parent.split(key)
    return known[key]


class CollectivePlans:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self.plans: dict[tuple[Communicator, Call], Plan] = {}
        self._by_collective: dict[Instruction, Plan] = {}

    def parts_of(self, together: Sequence[Instruction]) -> Sequence[LaunchDimensions]:
        """Of the plan that was loaded, if this rank takes part."""
        plan = self._by_collective.get(together[0])
        return plan.parts if plan else ()

    def plan(self, together: Sequence[Instruction]) -> Plan | None:
        """Collective, because it splits groups. None on a rank that a broadcast leaves out."""
        groups, me = groups_of(together[0], self._communicator.size), self._communicator.position
        call = call_of(together, next((group for group in groups if me in group), groups[0]))
        communicator = _subgroup(self._communicator, groups)
        if communicator is None:
            return None
        if (communicator, call) not in self.plans:
            self.plans[communicator, call] = communicator.plan_ahead(call)
        self._by_collective[together[0]] = plan = self.plans[communicator, call]
        return plan
