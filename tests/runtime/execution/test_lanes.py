import sys

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.execution import lanes
from tests.support.fault_tools import wait_until


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_ctrl_c_wherever_python_could_raise_it_leaves_the_lane_whole():
    """That is on entering a function, and after any call."""
    x, world, step = np.ones(4), cc.init(backend="simulated"), 0

    def interrupt(frame, event, _):
        nonlocal left
        is_in_lanes = lanes.__file__ in (frame.f_code.co_filename, frame.f_back.f_code.co_filename)
        if is_in_lanes and event in ("call", "c_return") and (left := left - 1) == 0:
            raise KeyboardInterrupt

    while True:
        group, left = world.subgroup([0]), (step := step + 1)
        group.all_reduce(x, async_op=True).wait()
        own = group._communicator.order.lanes
        sys.setprofile(interrupt)
        try:
            own.submit(None, lambda: None).wait()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        wait_until(lambda own=own: own.is_idle(None))
        assert group.all_reduce(x, async_op=True).wait().tolist() == [1] * 4
        assert own.collectives.value == 0 and own._lanes[None].is_alive()
        group.close()
    assert step > 5
