"""What a collective instruction asks of the runtime, and what it costs each rank."""

from collections.abc import Sequence
from typing import Any

from collectives.programs.ir import COLLECTIVES, Computation, Instruction
from collectives.programs.shape_rules import OPERATORS
from collectives_runtime.ops.calls import ArrayInfo, Call
from collectives_runtime.ops.fused import check_fused
from collectives_runtime.ops.replica_groups import Groups
from collectives_runtime.ops.specs import check_call, check_list, spec_of
from collectives_runtime.ops.uneven import check_ragged

_OPTION_NAMES = {"dimension": "axis", "split": "split_axis", "concat": "concat_axis"}
_OPTION_NAMES |= {"pairs": "pairs", "size": "size"}


def groups_of(collective: Instruction, ranks: int) -> Groups:
    """A permute that was given no groups runs on the group of all ranks."""
    return collective.attributes.get("groups") or (tuple(range(ranks)),)


def calls_in(computation: Computation) -> dict[Instruction, list[Instruction]]:
    """For each collective: all that share its call, which is made where the first one stands."""
    calls: dict[Instruction, list[Instruction]] = {}
    latest: dict[object, list[Instruction]] = {}
    for x in computation.instructions:
        if x.opcode in COLLECTIVES:
            key = (x.opcode, *x.attributes.items()) if "tuple_id" in x.attributes else x
            if key not in latest or x.operands[0].serial >= latest[key][0].serial:
                latest[key] = []
            latest[key].append(x)
            calls[x] = latest[key]
    return calls


def method_of(collective: Instruction) -> str:
    if collective.opcode == "piecewise-transfer":
        return "all_gather_slice"
    return collective.opcode.removeprefix("collective-").replace("-", "_")


def options_of(collective: Instruction) -> dict[str, Any]:
    """The keywords of the eager call, as far as all groups share them."""
    given = collective.attributes
    options = {option: given[key] for key, option in _OPTION_NAMES.items() if key in given}
    if "combiner" in given:
        options["op"] = OPERATORS[given["combiner"]]
    if collective.opcode == "collective-broadcast":
        options["root"] = 0
    return options


def call_of(together: Sequence[Instruction], group: tuple[int, ...]) -> Call:
    """Of one collective, or of those that make up a tuple."""
    collective = together[0]
    options, name = options_of(collective), method_of(collective)
    arrays = [ArrayInfo(x.shape, x.dtype) for member in together for x in member.operands]
    if collective.opcode == "ragged-all-to-all":
        return check_ragged(arrays[0], arrays[1], arrays[2:], len(group), "auto")
    if collective.opcode == "all-reduce-fusion":
        epilogue = collective.attributes["epilogue"]
        results = [ArrayInfo(shape, dtype) for dtype, shape in collective.types]
        return check_fused(epilogue, arrays, results, len(group), options["op"])
    if len(together) > 1:
        return check_list(spec_of(name), arrays, len(group), "auto", **options)
    if "offsets" in collective.attributes:
        options["offsets"] = [collective.attributes["offsets"][rank] for rank in group]
    if "pairs" in options:
        at = {rank: position for position, rank in enumerate(group)}
        options["pairs"] = [(at[a], at[b]) for a, b in options["pairs"] if a in at]
    return check_call(name, *arrays[0], len(group), **options)


def bytes_received(collective: Instruction, ranks: int) -> list[int]:
    """By rank: the least that must arrive from other ranks. An all-reduce counts as a
    reduce-scatter and an all-gather. Data decides a ragged-all-to-all, which counts nothing."""
    given, x = collective.attributes, collective.operands[0]
    received, nbytes = [0] * ranks, x.type.nbytes
    if "pairs" in given:
        for source, target in given["pairs"]:
            received[target] = nbytes * (source != target)
        return received
    for group in groups_of(collective, ranks):
        peers = len(group) - 1
        for position, rank in enumerate(group):
            match collective.opcode:
                case "all-gather":
                    received[rank] = nbytes * peers
                case "all-reduce" | "all-reduce-fusion":
                    received[rank] = 2 * nbytes * peers // len(group)
                case "reduce-scatter" | "all-to-all":
                    received[rank] = nbytes * peers // len(group)
                case "collective-broadcast":
                    received[rank] = nbytes * (position > 0)
                case "piecewise-transfer" if nbytes:
                    shard, start = x.shape[given["dimension"]], given["offsets"][rank]
                    stop, own = start + given["size"], position * shard
                    local = max(min(stop, own + shard) - max(start, own), 0)
                    received[rank] = (given["size"] - local) * (nbytes // shard)
    return received
