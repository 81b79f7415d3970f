"""Faults that three ranks catch and outlive, so that one job can go through them all.

As a program, this runs every case on the host back end and saves each rank's errors in a folder.
"""

import pickle
import sys
import time
from pathlib import Path

import numpy as np

import collectives as cc
from tests.support.fault_tools import X, error_from, health_of, hurry, start, wait_for_failure

ODD_RANK = 1
SQUARE = np.ones((3, 3), np.float32)

#: What ranks 0 and 2 call, what rank 1 calls, and how the error must show each.
MISMATCHES = {
    "call": (
        lambda g: g.all_reduce(X),
        lambda g: g.all_gather(X),
        ("all_reduce(float32[4]", "all_gather(float32[4]"),
    ),
    "length": (
        lambda g: g.all_reduce(X),
        lambda g: g.all_reduce(np.ones(1 << 20, np.float32)),
        ("float32[4]", "float32[1048576]"),
    ),
    "shape": (
        lambda g: g.all_reduce(X),
        lambda g: g.all_reduce(X.reshape(2, 2)),
        ("float32[4]", "float32[2,2]"),
    ),
    "empty array": (
        lambda g: g.all_reduce(X),
        lambda g: g.all_reduce(X[:0]),
        ("float32[4]", "float32[0]"),
    ),
    "type": (
        lambda g: g.all_gather(X),
        lambda g: g.all_gather(X.view(np.int32)),
        ("float32[4]", "int32[4]"),
    ),
    "equal bytes": (
        lambda g: g.broadcast(X),
        lambda g: g.broadcast(X.view(np.float64)),
        ("float32[4]", "float64[2]"),
    ),
    "operator": (
        lambda g: g.all_reduce(X),
        lambda g: g.all_reduce(X, op="max"),
        ("op='sum'", "op='max'"),
    ),
    "broadcast root": (
        lambda g: g.broadcast(X),
        lambda g: g.broadcast(X, root=1),
        ("root=0", "root=1"),
    ),
    "reduce root": (
        lambda g: g.reduce(X),
        lambda g: g.reduce(X, root=2),
        ("root=0", "root=2"),
    ),
    "axis": (
        lambda g: g.reduce_scatter(SQUARE),
        lambda g: g.reduce_scatter(SQUARE, axis=1),
        ("axis=0", "axis=1"),
    ),
    "pairs": (
        lambda g: g.permute(X, [(0, 2)]),
        lambda g: g.permute(X, [(2, 0)]),
        ("(0, 2)", "(2, 0)"),
    ),
    "offsets": (
        lambda g: g.all_gather_slice(X, [0, 0, 0], 2),
        lambda g: g.all_gather_slice(X, [0, 5, 0], 2),
        ("(0, 0, 0)", "(0, 5, 0)"),
    ),
    "algorithm": (
        lambda g: g.all_reduce(X),
        lambda g: g.all_reduce(X, algorithm="mpi"),
        ("op='sum')", "algorithm='mpi'"),
    ),
    "window": (
        lambda g: g.all_reduce(cc.dynamic_slice(X, (0,), (2,))),
        lambda g: g.all_reduce(cc.dynamic_slice(X, (0,), (3,))),
        ("float32[2]", "float32[3]"),
    ),
    "group lists": (
        lambda g: g.split([[0, 1], [2]]),
        lambda g: g.split([[1, 0], [2]]),
        ("{{0,1},{2}}", "{{1,0},{2}}"),
    ),
    "allocation": (
        lambda g: g.empty(4, "int8"),
        lambda g: g.empty(5, "int8"),
        ("empty(int8[4])", "empty(int8[5])"),
    ),
    "freed array": (
        lambda g: g.free([g.empty(4, "int8"), g.empty(4, "int8")][0]),
        lambda g: g.free([g.empty(4, "int8"), g.empty(4, "int8")][1]),
        ("free(", "free("),
    ),
    "barrier": (
        lambda g: g.all_reduce(X),
        lambda g: g.barrier(),
        ("all_reduce(", "barrier()"),
    ),
}

#: What ranks 0 and 2 wait in, while rank 1 stays away.
WAITS = {
    "all_reduce": lambda g: g.all_reduce(X),
    "broadcast": lambda g: g.broadcast(X),
    "barrier": lambda g: g.barrier(),
    "split": lambda g: g.split([[0, 2]]),
    "subgroup": lambda g: g.subgroup([0, 1, 2]),
    "empty": lambda g: g.empty(4, "int8"),
    "send": lambda g: g.send(X, ODD_RANK),
    "recv": lambda g: g.recv(X.copy(), ODD_RANK),
}


def mismatch(name):
    def case(world):
        error = error_from(MISMATCHES[name][world.rank == ODD_RANK], world)
        return error, error_from(world.barrier), world.close()

    return case


def late(name):
    def case(world):
        world.all_gather(X)
        if world.rank == ODD_RANK:
            wait_for_failure(world)
            return error_from(world.barrier)
        return error_from(WAITS[name], hurry(world))

    return case


def send_differs_from_recv(world):
    if world.rank == 0:
        return error_from(world.send, X, 2)
    if world.rank == 2:
        return error_from(world.recv, np.empty(4, np.int32), 0)
    wait_for_failure(world)
    return error_from(world.synchronize)


def different_programs(world):
    op = "max" if world.rank == ODD_RANK else "sum"
    return error_from(world.compile, cc.trace(lambda x: cc.ops.all_reduce(x, op=op), X))


def late_for_a_program(world):
    executable = world.compile(cc.trace(cc.ops.all_reduce, X))
    if world.rank == ODD_RANK:
        wait_for_failure(world)
    hurry(world)
    return error_from(executable, X)


def both_send(world):
    pair = world.split([[0, 1]])
    return pair and error_from(hurry(pair).send, X, 1 - pair.rank)


def groups_in_different_orders(world):
    first, second = world.split([[0, 1]]), world.split([[1, 0]])
    return first and error_from(hurry((first, second)[world.rank]).barrier)


def late_in_a_subgroup(world):
    group = world.split([[2, 0], [1]])
    if world.rank == 2:
        wait_for_failure(group)
    error = error_from(hurry(group).all_reduce, X) if group.size == 2 else None
    return error, world.all_reduce(X).tolist()


def exception_in_a_with_block(world):
    try:
        with world.split([[0, 1, 2]]) as group:
            if world.rank == ODD_RANK:
                raise LookupError
            group.all_reduce(X)
    except (LookupError, cc.CollectiveError) as error:
        return error, world.all_reduce(X).tolist()


def one_rank_does_not_close(world):
    try:
        with world.split([[0, 1, 2]]) as group:
            group.all_reduce(X)
            if world.rank == ODD_RANK:
                raise LookupError
    except LookupError:
        pass
    return world.all_reduce(X).tolist()


def closing_before_the_others(world):
    group = hurry(world.split([[0, 1, 2]]), 0.1)
    if world.rank != ODD_RANK:
        group.close()
    world.barrier()
    time.sleep(0.3)
    was_left = health_of(group).have_all_left()
    world.barrier()
    group.close()
    while not health_of(group).have_all_left():
        time.sleep(0.01)
    return was_left


def calls_that_need_a_rank_which_closed(world):
    groups = [world.split([[0, 1, 2]]) for _ in range(3)]
    if world.rank == ODD_RANK:
        errors = [group.close() for group in groups]
    else:
        errors = [
            error_from(groups[0].all_reduce, X),
            error_from(groups[1].recv, X.copy(), ODD_RANK),
            error_from(groups[2].subgroup, [0, 1, 2]),
        ]
    world.barrier()
    return errors


def refused_argument(world):
    error = world.rank == ODD_RANK and error_from(world.all_reduce, X, out=X[:2])
    return error, world.all_reduce(X).tolist()


def closing_twice(world):
    group = world.split([[0, 1, 2]])
    for closing in (world, world, group):
        closing.close()
    return error_from(world.all_reduce, X), error_from(group.barrier)


CASES = {
    **{f"mismatch in {name}": mismatch(name) for name in MISMATCHES},
    **{f"late for {name}": late(name) for name in WAITS},
    **{
        case.__name__: case
        for case in (
            send_differs_from_recv,
            different_programs,
            late_for_a_program,
            both_send,
            groups_in_different_orders,
            late_in_a_subgroup,
            exception_in_a_with_block,
            one_rank_does_not_close,
            closing_before_the_others,
            calls_that_need_a_rank_which_closed,
            refused_argument,
            closing_twice,
        )
    },
}

if __name__ == "__main__":
    folder, transport = sys.argv[1:]
    topology = None if transport == "shared-memory" else cc.Topology(hosts=(0, 1, 2))
    outcomes = {}
    for name, case in CASES.items():
        world = start(topology=topology)
        outcomes[name] = case(world)
    Path(folder, str(world.rank)).write_bytes(pickle.dumps(outcomes))
