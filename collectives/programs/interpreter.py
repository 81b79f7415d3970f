"""The reference: every rank of a program, run op by op with NumPy in one thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.programs.ir import COLLECTIVES, IDS, TRANSFERS, Computation, Instruction, regions
from collectives.programs.local_ops import evaluate, evaluate_computation
from collectives.programs.program import Program, ids_of, on_ranks
from collectives.programs.shape_rules import OPERATORS
from collectives_runtime.errors import ArgumentError, MismatchError
from collectives_runtime.ops.epilogues import run_with_numpy
from collectives_runtime.ops.numerics import reduce_in_order

ByRank = dict[int, Any]


def interpret(
    program: Program, arguments: Sequence[Sequence[np.ndarray]]
) -> list[tuple[np.ndarray, ...]]:
    """Each rank's results, given each rank's arguments."""
    ranks = len(arguments)
    ids = [ids_of(rank, ranks, program.replicas) for rank in range(ranks)]
    by_rank = {rank: [np.asarray(x) for x in given] for rank, given in enumerate(arguments)}
    results = _run(on_ranks(program, ranks).entry, by_rank, ids)
    return [tuple(results[rank]) for rank in range(ranks)]


def _run(computation: Computation, arguments: ByRank, ids: list[dict[str, int]]) -> ByRank:
    """Run on the ranks that `arguments` names: those that took this branch or iteration."""
    values = {
        rank: dict(zip(computation.parameters, given, strict=True))
        for rank, given in arguments.items()
    }
    for instruction in computation.instructions:
        if instruction.opcode != "parameter":
            operands = {r: [known[x] for x in instruction.operands] for r, known in values.items()}
            for rank, value in _step(instruction, operands, ids).items():
                values[rank][instruction] = value
    return {rank: [known[x] for x in computation.results] for rank, known in values.items()}


def _step(instruction: Instruction, operands: ByRank, ids: list[dict[str, int]]) -> ByRank:
    opcode, given = instruction.opcode, instruction.attributes
    if opcode in TRANSFERS:
        raise ArgumentError(f"{instruction}: the reference runs ranks in step; run it on ranks")
    if opcode == "ragged-all-to-all":
        return _ragged(given["groups"], operands)
    if opcode == "all-reduce-fusion":
        return _fused(instruction, operands)
    if opcode in COLLECTIVES:
        return _collective(instruction, {rank: x for rank, (x,) in operands.items()})
    if opcode in IDS:
        return {rank: np.array(ids[rank][opcode], instruction.dtype) for rank in operands}
    match opcode:
        case "async-done":
            return {rank: x for rank, (x,) in operands.items()}
        case "while":
            return _loop(instruction, operands, ids)
        case "conditional":
            return _branch(regions(instruction), operands, ids)
        case "get-tuple-element":
            return {rank: several[given["index"]] for rank, (several,) in operands.items()}
        case "host-computation":
            return {r: evaluate_computation(given["body"], x, ids[r]) for r, x in operands.items()}
    return {rank: evaluate(np, instruction, x) for rank, x in operands.items()}


def _loop(loop: Instruction, carried: ByRank, ids: list[dict[str, int]]) -> ByRank:
    (condition, body), running = regions(loop), carried
    while running := {r: running[r] for r, (go,) in _run(condition, running, ids).items() if go}:
        running = _run(body, running, ids)
        carried = carried | running
    return carried


def _branch(branches: Sequence[Computation], operands: ByRank, ids: list[dict[str, int]]) -> ByRank:
    takers: list[ByRank] = [{} for _ in branches]
    for rank, (index, *shared) in operands.items():
        takers[int(index) if 0 <= index < len(branches) else -1][rank] = shared
    results: ByRank = {}
    for branch, arguments in zip(branches, takers, strict=True):
        if arguments:
            results |= _run(branch, arguments, ids)
    return results


def _ragged(groups: Sequence[Sequence[int]], operands: ByRank) -> ByRank:
    results = {rank: given[1].copy() for rank, given in operands.items()}
    for group in groups:
        for x, _, starts, sizes, places, _ in (operands[r] for r in group if r in operands):
            targets = np.repeat(group, len(starts) // len(group))
            for target, start, size, place in zip(targets, starts, sizes, places, strict=True):
                results[target][place : place + size] = x[start : start + size]
    return results


def _fused(fusion: Instruction, operands: ByRank) -> ByRank:
    totals = _collective(fusion, {rank: given[0] for rank, given in operands.items()})
    results = {rank: [np.empty(t.shape, t.dtype) for t in fusion.types] for rank in operands}
    for rank, (_, *sides) in operands.items():
        run_with_numpy(fusion.attributes["epilogue"], [totals[rank], *sides], results[rank])
    return results


def _collective(instruction: Instruction, inputs: ByRank) -> ByRank:
    given = instruction.attributes
    results = {rank: np.zeros(instruction.shape, instruction.dtype) for rank in inputs}
    for group in given["pairs"] if "pairs" in given else given["groups"]:
        absent = [rank for rank in group if rank not in inputs]
        if len(absent) == len(group):
            continue
        if absent:
            raise MismatchError(f"ranks {absent} never reach %{instruction.name}, but others do")
        if "pairs" in given:
            results[group[1]] = inputs[group[0]]
        else:
            received = _within_group(instruction, group, [inputs[rank] for rank in group])
            results.update(zip(group, received, strict=True))
    return results


def _within_group(
    instruction: Instruction, group: Sequence[int], shards: list[np.ndarray]
) -> Sequence[np.ndarray]:
    given, size = instruction.attributes, len(group)
    match instruction.opcode:
        case "all-reduce" | "all-reduce-fusion":
            return [reduce_in_order(shards, OPERATORS[given["combiner"]])] * size
        case "reduce-scatter":
            total = reduce_in_order(shards, OPERATORS[given["combiner"]])
            return np.split(total, size, given["dimension"])
        case "all-gather":
            return [np.concatenate(shards, given["dimension"])] * size
        case "piecewise-transfer":
            whole = np.concatenate(shards, given["dimension"])
            window = np.arange(given["size"])
            return [whole.take(given["offsets"][r] + window, given["dimension"]) for r in group]
        case "all-to-all":
            pieces = zip(*(np.split(x, size, given["split"]) for x in shards), strict=True)
            return [np.concatenate(received, given["concat"]) for received in pieces]
    return [shards[0]] * size
