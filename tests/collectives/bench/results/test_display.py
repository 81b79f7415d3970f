from dataclasses import replace

import pytest

from collectives.bench.results.display import Display
from collectives.bench.results.schema import Results, Row
from collectives.bench.results.summary import with_speedups

RUN = {"hosts": ["a"], "backend": "cuda", "device": "H100", "mpi": "MPICH", "notes": []}
RUN |= {"copy_bandwidth": 1.0, "ranks_per_gpu": 1, "shared_gpu": False}


def row(**fields):
    least = {"collective": "all_reduce", "bytes": 1024, "dtype": "float32", "algorithm": "auto"}
    return Row(**least | fields, ran="x", time_us=4, algbw=1, busbw=1, wrong=0)


@pytest.fixture
def display(capsys):
    return Display(1, active=True, progress=False)


@pytest.mark.parametrize(
    ("run", "text"),
    [
        ({"ranks": 1, "link": "shared"}, "1 rank on a;"),
        ({"ranks": 8, "link": "nvlink"}, "8 ranks on a, a GPU each, linked by NVLink;"),
        ({"ranks": 2, "link": "nvlink", "hosts": ["a", "b"]}, "2 ranks on a, b, a GPU each;"),
        ({"ranks": 4, "shared_gpu": True, "ranks_per_gpu": 2}, "4 ranks on a, 2 to a GPU;"),
    ],
)
def test_the_first_line_says_where_ranks_run(display, capsys, run, text):
    display.describe(RUN | run)
    assert capsys.readouterr().out.startswith(f"# {text}")


def test_a_program_has_only_the_words_and_columns_that_apply(display, capsys):
    theirs = {"case": "gemm", "collective": "program", "ranks": 1, "algorithm": "jax.jit"}
    display.step([row(**theirs), row(**theirs, variant="float32 product")], [])
    _, heading, columns, first, second = capsys.readouterr().out.splitlines()
    assert heading == "# gemm (1 rank, eager timing)"
    assert "busbw" not in columns
    assert "jax.jit (float32 product)" in second and "product" not in first


@pytest.mark.parametrize(
    ("speedups", "table"),
    [
        ({1024: 2}, ["1 KiB time ratio", "auto 2.00 0.50"]),
        ({1024: 2, 2048: 8}, ["1 KiB 2 KiB geomean time ratio", "auto 2.00 8.00 4.00 0.25"]),
    ],
)
def test_a_mean_needs_two_sizes(display, capsys, speedups, table):
    rows = [row(bytes=size, speedups={"mpi": ratio}) for size, ratio in speedups.items()]
    display.conclude(Results(rows=rows))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]] == table


def test_host_time_is_called_that_and_has_no_bandwidth(display, capsys):
    rows = [row(case="issue", timing="host", speedups={"bare-nccl": 0.8})]
    display.step(rows, [])
    display.conclude(Results(rows=rows))
    shown = capsys.readouterr().out
    assert shown.count("host time to issue a call") == 2
    assert "GB/s" not in shown


def test_kinds_of_array_that_took_turns_are_told_apart(display, capsys):
    display.step([row(), row(arrays="tensor")], [])
    *_, first, second = capsys.readouterr().out.splitlines()
    assert "ordinary, auto" in first and "tensor, auto" in second


def test_a_rank_that_is_killed_under_its_progress_bar_leaves_the_cursor_visible(
    capsys, monkeypatch
):
    monkeypatch.setenv("TERM", "xterm")
    with Display(1, active=True, progress=True):
        shown = capsys.readouterr().out
    assert "measuring" in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l")


def beside_mpi(size=1024, slowdown=2, **theirs):
    ours = row(bytes=size, timing=theirs.get("timing", "eager"))
    return [ours, replace(ours, algorithm="mpi", time_us=slowdown * ours.time_us, **theirs)]


def test_a_busy_host_gives_a_warning_and_no_ratio(display, capsys):
    rows = with_speedups([*beside_mpi(1024, 614, core_wait=0.5), *beside_mpi(2048)], ["mpi"])
    display.conclude(Results(rows=rows))
    shown = " ".join(capsys.readouterr().out.split())
    assert "auto busy 2.00 busy busy # Warning: the host was busy. In 1 of 4" in shown
    assert "614" not in shown


@pytest.mark.parametrize("timing", ["eager", "rewritten"])
def test_the_output_says_whether_mpi_could_read_from_its_cache(display, capsys, timing):
    rows = with_speedups(beside_mpi(timing=timing), ["mpi"])
    display.step(rows, [])
    display.conclude(Results({"backend": "host"}, rows))
    shown = capsys.readouterr().out
    assert ("input rewritten before each call" in shown) == (timing == "rewritten")
    assert ("The input never changed" in shown) == (timing == "eager")


def test_long_runs_on_many_hosts_fit_120_columns(display, capsys):
    wide = {"ran": "mpi4py through host memory", "latency_us": 123456.0, "tail_us": 234567.0}
    pairs = [beside_mpi(8 << power, 1e5, **wide) for power in range(31)]
    hosts = [f"worker-{number}" for number in range(64)]
    display.describe(RUN | {"ranks": 512, "link": "nvlink", "hosts": hosts})
    display.step(pairs[-1][::-1], [])
    display.conclude(Results(rows=with_speedups([r for pair in pairs for r in pair], ["mpi"])))
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= 120
    assert shown.count("100000.00") == 31 + 1  # Every size, and the mean.


def test_a_busy_host_gives_no_share_either(display, capsys):
    display.conclude(Results(rows=[row(hidden_share=0.77, memory_limit_share=0.77, core_wait=0.5)]))
    assert " ".join(capsys.readouterr().out.split()).count("auto busy") == 2


def test_sizes_that_look_alike_each_keep_their_ratio(display, capsys):
    rows = [row(bytes=(1 << 20) + more, speedups={"mpi": 2 + more}) for more in (0, 16)]
    display.conclude(Results(rows=rows))
    assert "1 MiB 1048592 B geomean time ratio auto 2.00 18.00 6.00" in " ".join(
        capsys.readouterr().out.split()
    )
