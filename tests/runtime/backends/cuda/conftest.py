import gc

import pytest


@pytest.fixture
def gpus():
    """Ranks on a fake driver."""
    from tests.support.fake_gpus import Gpus  # here, so that real ranks start without it

    gpus = Gpus()
    gc.disable()  # the fake runs Python under the device's lock, which a collected channel takes
    try:
        yield gpus
        gpus.close()
    finally:
        gc.enable()
