"""Turns a function of `world` into a test that runs on MPI processes of the host back end."""

import inspect

from tests.support.jobs import run_job

_JOB = """
import runpy
import collectives as cc

test = runpy.run_path({file!r})[{name!r}]
with cc.init(backend="host", timeout=60) as world:
    test.body(world)
"""


def on_processes(ranks, **options):
    """For what simulated ranks cannot show. `options` are those of `run_job`."""

    def decorate(body):
        def test():
            source = _JOB.format(file=inspect.getfile(body), name=body.__name__)
            run_job(source, ranks, **{"timeout": 180} | options).check()

        test.body = body
        return test

    return decorate
