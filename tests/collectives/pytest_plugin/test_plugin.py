"""The plugin as another project sees it, on simulated and on real ranks."""

import textwrap
from xml.etree import ElementTree

import pytest

from tests.support.gpu import second_world
from tests.support.jobs import run_job, run_python

PYTEST = ["-m", "pytest", "-p", "collectives.pytest_plugin"]
HOST = "--collectives-backend=host"


@pytest.fixture
def session(tmp_path):
    """Run pytest on a test file; return the process and each test's outcome."""

    def run(source, *options, processes=None, launcher="mpirun"):
        header = "import os, sys, time\nimport pytest\n"
        (tmp_path / "test_it.py").write_text(header + textwrap.dedent(source))
        arguments = [*PYTEST, "--junitxml=report.xml", *options]
        where = {"cwd": tmp_path, "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
        if processes:
            done = run_job(arguments, processes, launcher=launcher, **where)
        else:
            done = run_python(arguments, **where)
        report = tmp_path / "report.xml"
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
        return done, {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}

    return run


MIXED = """
    @pytest.mark.ranks(2, 3, 4)
    @pytest.mark.parametrize("scale", [5])
    def test_sum(world, scale, request):
        assert f"{world.size}ranks" in request.node.name
        total = world.all_reduce(world.xp.array([scale * (world.rank + 1)]))
        assert total[0] == scale * sum(range(world.size + 1))

    @pytest.mark.ranks(2)
    def test_fails_on_one_rank(world):
        assert world.rank != 1, "the second rank objects"

    @pytest.mark.ranks(2)
    def test_strands_its_peer(world):
        assert world.rank == 0, "the peer is left waiting"
        world.barrier()

    @pytest.mark.ranks(2)
    def test_closes_the_world(world):
        world.barrier()
        world.close()

    @pytest.mark.ranks(2)
    def test_has_a_working_world_again(world):
        world.barrier()

    @pytest.mark.ranks(2)
    def test_skips(world):
        pytest.skip("not today")

    @pytest.mark.ranks(2)
    @pytest.mark.xfail(raises=KeyError, strict=True)
    def test_expected_to_fail(world):
        {0: None}[world.rank]

    @pytest.mark.ranks(2)
    async def test_would_never_run(world):
        pass

    def test_forgets_the_mark(world):
        pass

    @pytest.mark.ranks(2)
    def test_forgets_the_world():
        pass

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("bad", [None, 1])
    def test_subtests(world, subtests, bad):
        for i in range(2 + world.rank):
            with subtests.test(i=i):
                assert (world.rank, i) != (bad, 2)

    def test_ordinary():
        pass
"""
MIXED_OUTCOMES = {
    "test_sum[2ranks-5]": "passed",
    "test_sum[3ranks-5]": "passed",
    "test_sum[4ranks-5]": "passed",
    "test_fails_on_one_rank[2ranks]": "failure",
    "test_strands_its_peer[2ranks]": "failure",
    "test_closes_the_world[2ranks]": "passed",
    "test_has_a_working_world_again[2ranks]": "passed",
    "test_skips[2ranks]": "skipped",
    "test_expected_to_fail[2ranks]": "skipped",
    "test_would_never_run[2ranks]": "failure",
    "test_forgets_the_mark": "error",
    "test_forgets_the_world": "error",
    "test_subtests[2ranks-None]": "passed",
    "test_subtests[2ranks-1]": "failure",
    "test_ordinary": "passed",
}


@pytest.mark.parametrize(("processes", "launcher"), [(None, None), (3, "mpirun"), (3, "torchrun")])
def test_all_kinds_of_rank_give_one_report_with_the_same_outcomes(session, processes, launcher):
    options = [HOST, "--collectives-keep-going"] if processes else []
    done, outcomes = session(MIXED, *options, processes=processes, launcher=launcher)
    assert outcomes == MIXED_OUTCOMES | ({"test_sum[4ranks-5]": "skipped"} if processes else {})
    assert done.returncode == 1
    assert done.stdout.count("test session starts") == 1
    assert "AssertionError: the second rank objects" in done.stdout
    assert "AssertionError: the peer is left waiting" in done.stdout
    assert "In the subtest i=2." in done.stdout


def test_subtests_that_only_some_processes_run_share_one_verdict(session):
    source = """
        from collectives.pytest_plugin.processes import job_processes

        @pytest.mark.ranks(1)
        def test_through_a_fixture(world, request):
            with request.getfixturevalue("subtests").test():
                pass

        def test_unmarked(subtests):
            for i in range(2 * job_processes().rank):
                with subtests.test(i=i):
                    assert i, "only the second process objects"
    """
    done, outcomes = session(source, HOST, processes=2)
    assert outcomes == {"test_through_a_fixture[1ranks]": "passed", "test_unmarked": "failure"}
    assert "only the second process objects" in done.stdout


VERDICTS = """
    import math
    from unittest import mock
    import numpy as np

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("leave", [pytest.skip, pytest.xfail], ids=["skip", "xfail"])
    def test_fails_after(world, leave):
        if world.rank == 0:
            leave("only the other has a result")
        time.sleep(3.5 if leave is pytest.xfail else 0)  # longer than after a failure
        assert False

    @pytest.mark.ranks(2)
    @pytest.mark.xfail(raises=KeyError)
    def test_fails_beside_the_expected(world):
        raise (KeyError, OSError)[world.rank]

    @pytest.mark.ranks(2)
    def test_xfails_and_strands_its_peer(world):
        if world.rank == 0:
            pytest.xfail("known")
        world.barrier()

    @pytest.fixture
    def strict():
        with np.errstate(all="raise"):
            yield

    @pytest.mark.ranks(2)
    def test_fails_by_errstate(world, strict):
        np.ones(1) / 0

    @pytest.mark.ranks(2)
    @mock.patch.dict(os.environ, PATCHED="1")
    @mock.patch.multiple(math, tau=0, erf=mock.DEFAULT)
    @mock.patch("math.gamma", return_value=0)
    def test_decorated(gamma, world, **made):
        for _ in range(world.rank + 1):
            assert math.gamma(3) == math.tau == 0
        world.barrier()
        time.sleep(0.2 * world.rank)  # until the other has undone its patches
        assert gamma.call_count == math.gamma.call_count == world.rank + 1
        assert os.environ["PATCHED"] and math.erf(0) is made["erf"].return_value

    class Model:
        def loss(self):
            return "real"

    @pytest.mark.ranks(2)
    def test_patches_inside(world, request):
        with mock.patch.object(Model, "loss", autospec=True, return_value=world.rank) as loss:
            world.barrier()
            assert (model := Model()).loss() == world.rank
            loss.assert_called_once_with(model)
            if world.rank == 1:
                world.barrier()
        if world.rank == 0:
            assert Model().loss() == "real"
            world.barrier()
        patcher = mock.patch(f"{__name__}.open", mock.mock_open(read_data=str(world.rank)))
        patcher.start()
        request.addfinalizer(patcher.stop)
        world.barrier()
        with open("absent") as file:
            assert file.read() == str(world.rank)

    def test_nothing_has_leaked():
        assert (math.gamma(3), math.erf(0), Model().loss()) == (2, 0, "real") and math.tau
        assert "PATCHED" not in os.environ and "open" not in globals()
"""


@pytest.mark.parametrize("processes", [None, 2])
def test_simulated_ranks_give_the_verdict_of_real_ones(session, processes):
    options = [HOST, "--collectives-keep-going"] if processes else []
    done, outcomes = session(VERDICTS, *options, processes=processes)
    assert outcomes == {
        "test_fails_after[2ranks-skip]": "failure",
        "test_fails_after[2ranks-xfail]": "failure",
        "test_fails_beside_the_expected[2ranks]": "failure",
        "test_xfails_and_strands_its_peer[2ranks]": "skipped",
        "test_fails_by_errstate[2ranks]": "failure",
        "test_decorated[2ranks]": "passed",
        "test_patches_inside[2ranks]": "passed",
        "test_nothing_has_leaked": "passed",
    }, done.output


def test_tests_are_chosen_by_their_exact_size(session):
    _, outcomes = session(MIXED, "--collectives-ranks=3")
    assert outcomes == {"test_sum[3ranks-5]": "passed"}


@pytest.mark.ranks(2, 3)
def test_the_ranks_of_a_test_can_make_a_second_world(world):
    if world.backend == "simulated":
        pytest.skip("needs real ranks")
    with second_world(world, check=True) as second:
        assert second.all_gather(world.xp.array([world.rank])).tolist() == list(range(world.size))


def test_a_world_is_made_once_for_each_size_and_a_failure_stops_the_session(session):
    source = """
        seen = {}

        @pytest.mark.ranks(1, 2)
        @pytest.mark.parametrize("turn", [1, 2])
        def test_same(world, turn):
            assert world.backend == "host"
            assert seen.setdefault(world.size, world) is world

        def test_ordinary(): ...

        @pytest.fixture
        def fragile():
            os.mkdir("only-one-rank-can")

        @pytest.mark.ranks(2)
        def test_set_up_fails_on_one_rank(world, fragile):
            world.barrier()

        @pytest.mark.ranks(2)
        def test_never_reached(world): ...
    """
    done, outcomes = session(source, HOST, "--collectives-only", processes=2)
    assert list(outcomes.values()) == ["passed"] * 4 + ["error"]
    assert done.returncode == 1
    assert "FileExistsError" in done.stdout


def test_a_failure_ends_the_job_while_other_ranks_are_stuck(session):
    source = """
        @pytest.mark.ranks(2)
        def test_it(world):
            print("printed before")
            assert world.rank != 1, "the second rank objects"
            time.sleep(600)
    """
    done, _ = session(source, HOST, processes=2)
    assert done.returncode != 0
    assert "test_it.py::test_it[2ranks] failed on rank 1" in done.stderr
    assert "AssertionError: the second rank objects" in done.stderr
    assert "printed before" in done.stderr


def test_ranks_that_collect_different_tests_are_refused(session):
    source = """
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_it(world, pid): ...
    """
    done, _ = session(source, HOST, processes=2)
    assert done.returncode != 0
    assert "ranks [1] collected other tests than rank 0" in done.stderr


@pytest.mark.parametrize("processes", [None, 2])
def test_a_project_that_does_not_use_it_pays_nothing(session, processes):
    source = """
        @pytest.fixture
        def world():
            return "its own"

        def test_it(world):
            assert world == "its own"
            assert not {"numpy", "mpi4py", "typer"} & set(sys.modules)
    """
    done, _ = session(source, "--junitxml=", processes=processes)
    assert done.check().stdout.count("1 passed") == (processes or 1)


def test_a_mark_without_sizes_is_explained(session):
    done, _ = session("@pytest.mark.ranks([2, 4])\ndef test_it(world): ...")
    assert done.returncode != 0
    assert "as in ranks(2, 4), but got ([2, 4],)" in done.stdout
