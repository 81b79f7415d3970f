"""Runs tests marked `ranks` on every rank: simulated ones, or the processes of a job.

pytest loads this module in every project of an environment, so it imports little until it is used.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import pytest

from collectives.pytest_plugin.items import ranks_of
from collectives_runtime.bootstrap.launchers import launcher_size

_JOB_PLUGIN = "collectives-job"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("collectives", "tests on several ranks")
    group.addoption(
        "--collectives-backend",
        choices=["auto", "simulated", "host", "cuda"],
        help="Back end of `world`. Default: auto under a launcher, else simulated.",
    )
    group.addoption(
        "--collectives-only", action="store_true", help="Run only the tests marked `ranks`."
    )
    group.addoption(
        "--collectives-ranks", type=int, metavar="N", help="Run only the tests for exactly N ranks."
    )
    group.addoption(
        "--collectives-timeout",
        type=float,
        metavar="SECONDS",
        help="Deadline of every wait on `world`. Default: COLLECTIVES_TIMEOUT, or else 60.",
    )
    group.addoption(
        "--collectives-keep-going",
        action="store_true",
        help="On real ranks, go on after a failure, once every rank has left the test.",
    )


@pytest.hookimpl(trylast=True)  # The job takes over the terminal, which must exist by then.
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(*sizes): run the test on every rank of a `world` of each size"
    )
    backend = config.getoption("collectives_backend") or ("auto" if launcher_size() else None)
    if backend not in (None, "simulated"):
        from collectives.pytest_plugin.job import RealRanks

        config.pluginmanager.register(RealRanks(config, backend), _JOB_PLUGIN)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None or "world" not in inspect.signature(metafunc.function).parameters:
        return  # `pytest_runtest_setup` fails the test that has the mark alone
    sizes = marker.args
    if marker.kwargs or not sizes or not all(type(size) is int and size > 0 for size in sizes):
        pytest.fail(
            f"{metafunc.definition.nodeid}: `ranks` takes positive whole numbers, as in "
            f"ranks(2, 4), but got {marker.kwargs or sizes}",
            pytrace=False,
        )
    metafunc.parametrize("world", sizes, indirect=True, ids=[f"{size}ranks" for size in sizes])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    exactly = config.getoption("collectives_ranks")
    if exactly is None and not config.getoption("collectives_only"):
        return

    def is_wanted(item: pytest.Item) -> bool:
        return ranks_of(item) is not None and exactly in (None, ranks_of(item))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("ranks") and ranks_of(item) is None:
        pytest.fail(
            "a test marked `ranks` must be a function with the argument `world`, or it would run "
            "once; add that, or take the mark off this test",
            pytrace=False,
        )


class _Subtests:
    """pytest's own would report from each rank, and go on with ranks that are out of step."""

    @contextlib.contextmanager
    def test(self, msg: str | None = None, **parameters: object) -> Iterator[None]:
        try:
            yield
        except (pytest.skip.Exception, pytest.xfail.Exception):
            pass
        except BaseException as error:
            words = [*filter(None, [msg]), *(f"{k}={v!r}" for k, v in parameters.items())]
            error.add_note(f"In the subtest {', '.join(words)}.")
            raise


class _NoRankYet:
    """What other fixtures get for `world`: they run once, and not once on each simulated rank."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"world.{name}: only the test itself runs on a rank; "
            "let the fixture return a function that takes the world"
        )


@pytest.fixture
def world(request: pytest.FixtureRequest) -> object:
    """The group of all the ranks that run a test marked `ranks`."""
    if ranks_of(request.node) is None:
        pytest.fail(
            "`world` must be an argument of a test with a mark such as @pytest.mark.ranks(2, 4)",
            pytrace=False,
        )
    return _NoRankYet()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    ranks = ranks_of(pyfuncitem)
    if ranks is None:
        return None
    test: Callable[..., object] = pyfuncitem.obj
    if inspect.iscoroutinefunction(test) or inspect.isasyncgenfunction(test):
        pytest.fail(
            "a test marked `ranks` cannot be async, because nothing would await it; "
            "call asyncio.run inside a plain test",
            pytrace=False,
        )
    wanted = inspect.signature(test).parameters
    fixtures = {name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}
    if "subtests" in fixtures:
        fixtures["subtests"] = _Subtests()

    def on_rank(world: Any) -> None:
        test(**fixtures | {"world": world})

    if job := pyfuncitem.config.pluginmanager.get_plugin(_JOB_PLUGIN):
        job.run(on_rank, ranks)
    else:
        from collectives.pytest_plugin.simulated import run_simulated

        run_simulated(pyfuncitem, on_rank, ranks)
    return True
