"""Finding NVLink, on a mock NVML whose four GPUs are all linked but for the last."""

import pynvml
import pytest

from collectives_runtime.backends.cuda.device.discovery import (
    _atomic_peers,
    _peers_with,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def failures(monkeypatch):
    """NVML's error code, by the name of a function and the GPU that it is asked about."""
    failures = {}

    def mock(name, answer, about=0):
        def function(*arguments):
            if code := failures.get((name, arguments[about])):
                raise pynvml.NVMLError(code)
            return answer(*arguments)

        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)

    def link(own, other, capability):
        absent = (3 if capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK else 2) in (own, other)
        return pynvml.NVML_P2P_STATUS_NOT_SUPPORTED if absent else pynvml.NVML_P2P_STATUS_OK

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 4)
    mock("HandleByIndex", lambda index: index)
    mock("UUID", lambda handle: f"GPU-{handle}")
    mock("P2PStatus", link, about=1)
    return failures


@pytest.mark.parametrize(
    ("own", "peers"), [("GPU-0", {"GPU-1", "GPU-2"}), ("GPU-3", set()), ("GPU-of-MIG", set())]
)
def test_only_linked_gpus_are_peers(failures, own, peers):
    assert _peers_with(own, "NVLINK") == peers


@pytest.mark.parametrize("function", ["HandleByIndex", "UUID"])
@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_GPU_IS_LOST])
def test_an_inaccessible_gpu_hides_no_other(failures, function, code):
    failures[function, 1] = code
    assert _peers_with("GPU-0", "NVLINK") == {"GPU-2"}


def test_a_link_that_cannot_be_asked_about_is_named_and_hides_no_other(failures):
    failures["P2PStatus", 1] = pynvml.NVML_ERROR_UNKNOWN
    with pytest.warns(UserWarning, match="NVLink to GPU-1, so assuming PCIe"):
        assert _peers_with("GPU-0", "NVLINK") == {"GPU-2"}


def test_a_rank_whose_own_gpu_is_inaccessible_says_so(failures):
    failures["HandleByIndex", 0] = pynvml.NVML_ERROR_NO_PERMISSION
    with pytest.warns(UserWarning, match="assuming PCIe: Insufficient Permissions"):
        assert _peers_with("GPU-0", "NVLINK") == set()


def test_atomics_are_asked_for_apart_from_the_link(failures):
    assert _atomic_peers("GPU-0") == {"GPU-1", "GPU-3"}
