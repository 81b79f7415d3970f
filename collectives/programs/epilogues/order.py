"""What may move up to an all-reduce. Its fusion stands where it stood, so no call is reordered."""

from collectives.programs.ir import ORDERED, Computation, Instruction

# An update that moved above a read of its target would have to copy that.
_FIXED = ORDERED | {"async-done", "dynamic-update-slice"}
_NO_WORK = frozenset({"parameter", "constant", "reshape", "broadcast", "get-tuple-element"})


class Precedence:
    def __init__(self, computation: Computation) -> None:
        #: For each value that needs any: the last op that it needs of those that cannot move.
        self.waits_for: dict[Instruction, Instruction] = {}
        #: For each op that cannot move: those that wait for it, in running order.
        self.followers: dict[Instruction, list[Instruction]] = {}
        #: The collectives that have work between their start and their done.
        self.overlapped: set[Instruction] = set()
        last_work = None
        for x in computation.instructions:
            is_idle_wait = x.opcode == "async-done" and x.operands[0] is last_work
            if x.opcode in _FIXED and not is_idle_wait:
                self.waits_for[x], self.followers[x] = x, []
                if x.opcode == "async-done":
                    self.overlapped.add(x.operands[0])
            elif needed := [self.waits_for[y] for y in x.operands if y in self.waits_for]:
                self.waits_for[x] = last = max(needed, key=lambda fixed: fixed.serial)
                self.followers[last].append(x)
            if x.opcode not in _NO_WORK:
                last_work = x
        #: For each value that only the followers of one later op need: that op.
        self.only_for: dict[Instruction, Instruction] = {}
        results = frozenset(computation.results)
        for x in reversed(computation.instructions):
            served = {self._served_by(user, x) for user in computation.users[x]}
            if x not in results and len(served) == 1 and (fixed := served.pop()):
                self.only_for[x] = fixed

    def _served_by(self, user: Instruction, x: Instruction) -> Instruction | None:
        fixed = self.waits_for.get(user)
        if fixed is self.waits_for.get(x):
            return self.only_for.get(user)
        return None if fixed is user else fixed
