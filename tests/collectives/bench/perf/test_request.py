"""What nccl-tests' flags and variables ask for. No job is started."""

import pytest

from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.workloads.operands import Layout
from collectives_runtime.errors import ArgumentError
from tests.support.cli import invoke


@pytest.fixture
def perf(monkeypatch):
    """Return the request that a command line makes, and how many ranks it would start."""
    seen = {}
    monkeypatch.setattr("collectives.bench.starting.become_ranks", lambda n, *_: seen.update(n=n))
    monkeypatch.setattr("collectives.bench.runner.run_as_rank", lambda _, work, **__: work(None))
    monkeypatch.setattr(
        "collectives.bench.perf.runner.run_perf", lambda _, request, __: seen.update(asked=request)
    )

    def perf(line, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        result = invoke("perf", *line.split())
        if result.exit_code:
            raise ArgumentError(" ".join(result.output.replace("│", " ").split()))
        return seen["asked"], seen["n"]

    return perf


def workloads(request, ranks=2):
    return request.case(ranks, request.sizes).workloads


def test_the_defaults_are_those_of_nccl_tests(perf):
    request, ranks = perf("all_reduce")
    first, second = workloads(request)
    assert (ranks, request.average, first.in_place, second.in_place) == (1, 1, False, True)
    assert (first.size, first.dtype, first.options, first.checks) == (32 << 20, "float32", {}, 1)
    assert (first.schedule.timing, first.schedule.calls, first.schedule.warmup) == ("eager", 20, 1)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-b 8 -e 100 -f 3", [8, 24, 72]),
        ("-b1k -e2K -i512", [1024, 1536, 2048]),
        ("--minbytes=0 --maxbytes 2M", [0, 1 << 20, 2 << 20]),
        ("--min 8 --max=32 --stepf 4", [8, 32]),
        ("-b 31MB -f 1", [31 << 20, 32 << 20]),
        ("-b 0.5G -e 1GiB -f 2 -i 1", [1 << 29, 1 << 30]),
    ],
)
def test_sizes(perf, flags, sizes):
    assert list(perf(f"all_reduce {flags}")[0].sizes) == sizes


def test_all_runs_types_then_operators_then_roots(perf):
    lines = workloads(perf("./build/reduce_perf -d all -o all -r all")[0])[::2]
    found = [(w.dtype.name, w.options.get("op", "sum"), w.options.get("root", 0)) for w in lines]
    assert found[:3] == [("int8", "sum", 0), ("int8", "sum", 1), ("int8", "prod", 0)]
    assert (len(found), found[-1]) == (12 * 5 * 2, ("float8_e5m2", "avg", 1))
    assert perf("reduce -d half")[0].dtypes == perf("reduce -d float16")[0].dtypes
    assert len(workloads(perf("alltoall -o all -r 7")[0])) == 2


def test_flags_reach_the_schedule(perf):
    request, ranks = perf("all_gather -t 2 -g 4 -n 50 -w 0 -G 7 -c 3 -R 2 -m 1 -p 1")
    first = workloads(request)[0]
    assert (ranks, first.checks, first.arrays) == (8, 3, ("group.empty",))
    schedule = first.schedule
    assert (schedule.timing, schedule.replays, schedule.calls, schedule.warmup) == (
        "graph",
        7,
        50,
        0,
    )
    assert workloads(perf("all_gather -z 1")[0])[0].schedule.timing == "lockstep"


def test_calls_move_through_a_buffer_of_the_last_size_and_need_no_more(perf):
    def slots(workload, schedule=None):
        return Layout(workload.problem(8), schedule or workload.schedule, 1 << 20, True).slots

    small, large = workloads(perf("all_reduce -b 1M -e 4M -f 4 -d half -n 1000")[0])[1::2]
    assert (slots(small), slots(large)) == (4, 1)
    assert slots(large, RoundSchedule(calls=1000)) > 300  # What finite sums would take.


@pytest.mark.parametrize(
    ("variables", "groups"),
    [
        ({"NCCL_TESTS_SPLIT": "MOD 2"}, ((0, 2), (1, 3))),
        ({"NCCL_TESTS_SPLIT": "div3"}, ((0, 1, 2), (3,))),
        ({"NCCL_TESTS_SPLIT": "OR 0x1"}, ((0, 1), (2, 3))),
        ({"NCCL_TESTS_SPLIT": "&0b10"}, ((0, 1), (2, 3))),
        ({"NCCL_TESTS_SPLIT_MASK": "0x0"}, ()),
        ({"NCCL_TESTS_SPLIT_MASK": "11", "NCCL_TESTS_SPLIT": "/2"}, ((0, 2), (1, 3))),
    ],
)
def test_a_split_makes_groups(perf, variables, groups):
    assert workloads(perf("all_reduce", **variables)[0], 4)[0].groups == groups


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("all_reduce -m 4", {}, r"cannot honour -m 4 \(--agg_iters\): calls are not fused"),
        ("--unalign 1 all_reduce", {}, "cannot honour -u 1"),
        ("all_reduce --step 2", {}, "No such option: --step"),
        ("all_reduce -o mulsum", {}, "mulsum scales"),
        ("all_reduce -d flaot", {}, "did you mean 'float'"),
        ("all_reduce --algorithm torch", {}, "does not run in both placements"),
        ("hypercube", {}, "time all_gather or sendrecv"),
        ("all_reduce -b 1G", {}, "1 GiB, which is above -e, 32 MiB"),
        ("all_reduce -b 8X", {}, "'8X' is not a size"),
        ("all_reduce -b 0 -f 2", {}, "start at -b 1"),
        ("all_reduce -i 0", {}, "would never reach -e"),
        ("all_reduce -b 1 -e 8G -i 1", {}, "over 100000 lines"),
        ("all_reduce -z 1 -G 2", {}, "drop -z or -G"),
        ("broadcast -r 2", {}, "-r 2 is no rank of a group of 2"),
        ("all_reduce -g 8", {"PMI_SIZE": "2"}, "start 16 processes with -t 1 -g 1"),
        ("all_reduce", {"NCCL_TESTS_SPLIT": "XOR 1"}, "NCCL_TESTS_SPLIT='XOR 1': expected AND"),
        ("all_reduce", {"NCCL_TESTS_SPLIT": "MOD 0"}, "divided by 0"),
        ("all_reduce", {"NCCL_TESTS_DEVICE": "2"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(perf, line, variables, message):
    with pytest.raises(ArgumentError, match=message):
        workloads(perf(line, **variables)[0])
