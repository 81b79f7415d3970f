"""What the tests of the cuda back end share."""

import contextlib
import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import collectives as cc
from collectives.pytest_plugin.processes import job_processes
from tests.support.fault_tools import health_of

KERNELS = ("one-shot", "two-shot-push", "two-shot")
#: The first words of a packet that the push protocols have to escape, as in sources/workspace.cuh.
RESERVED_WORDS = tuple(range(0xFFE7C018, 0xFFE7C01C))


def cupy_of(world):
    if world.backend != "cuda":
        pytest.skip("needs the cuda back end")
    return world.xp


def second_world(world, **options):
    """The same ranks under other options, and free to fail."""
    members, timeout = job_processes().first(world.size), health_of(world).timeout
    return cc.init(backend=world.backend, timeout=timeout, **members, **options)


def on_one_host_and_apart(world):
    """`world`, and then the same real ranks as if they were on several hosts, two on each."""
    yield world
    if world.backend != "simulated" and world.size > 1:
        hosts = [rank // min(2, world.size - 1) for rank in range(world.size)]
        with second_world(world, topology=replace(world.topology, hosts=hosts)) as apart:
            yield apart


@functools.cache
def helper_kernel(name):
    import cupy

    source = Path(__file__).with_suffix(".cu").read_text()
    return cupy.RawKernel(source, name, options=("-std=c++17",))


def occupy_stream(seconds):
    helper_kernel("occupy")((1,), (1,), (np.int64(seconds * 1e9),))


@contextlib.contextmanager
def own_stream(cupy):
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream
    stream.synchronize()


def captured(stream, work):
    """`work` as a graph, after one warm-up run."""
    work()
    stream.begin_capture()
    try:
        work()
    finally:
        graph = stream.end_capture()
    return graph
