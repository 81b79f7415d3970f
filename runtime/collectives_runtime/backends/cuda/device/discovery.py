"""Which GPUs there are. Nothing here makes a CUDA context."""

import ctypes
import functools
import importlib
import uuid
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from collectives_runtime.algorithms.topology import Gpu
from collectives_runtime.backends.cuda.nccl.settings import why_no_peer_access
from collectives_runtime.errors import CollectiveError

OLDEST_ARCHITECTURE = 80


class VisibleGpu(NamedTuple):
    uuid: str
    name: str


def visible_gpus() -> list[VisibleGpu]:
    """In the order of CUDA's device numbers, so after CUDA_VISIBLE_DEVICES.

    It needs only the driver, so that we can tell what to install for these GPUs."""
    count = ctypes.c_int()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGetCount", ctypes.byref(count))
    except OSError:
        return []
    except CollectiveError as error:
        if "CUDA_ERROR_NO_DEVICE" not in str(error):
            warnings.warn(f"no GPU can be used: {error}", stacklevel=1)
    return [_visible_gpu(device) for device in range(count.value)]


def unusable_reason() -> str | None:
    """Why the cuda back end cannot be used by this process, with the remedy."""
    gpus = visible_gpus()
    if not gpus:
        return "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    remedy = f"run: pip install 'collectives-runtime[cuda{min(version.value // 1000, 13)}]'"
    try:
        for name in ("cupy", "cuda.bindings.driver", "cuda.bindings.nvrtc"):
            importlib.import_module(name)
        if not importlib.import_module("cupy.cuda.nccl").available:
            return f"CuPy cannot find NCCL; {remedy}"
    except ImportError as error:
        return f"{str(error).strip().splitlines()[0]}; {remedy}"
    if max(map(architecture, range(len(gpus)))) < OLDEST_ARCHITECTURE:
        return f"{gpus[0].name} is older than Ampere (compute capability 8.0)"
    return None


def architecture(device: int) -> int:
    """90 for compute capability 9.0."""
    major, minor = (_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def has_mps(device: int) -> bool:
    return bool(_attribute(device, "MPS_ENABLED"))


def can_access(device: int, peer: int) -> bool:
    answer = ctypes.c_int()
    _call("cuDeviceCanAccessPeer", ctypes.byref(answer), device, peer)
    return bool(answer.value)


def describe_gpu(device: int) -> Gpu:
    """With its NVLink peers, which may be GPUs that only other ranks can see."""
    identity, name = _visible_gpu(device)
    multiprocessors, linked = (
        _attribute(device, "MULTIPROCESSOR_COUNT"),
        _peers_with(identity, "NVLINK"),
    )
    return Gpu(
        identity, name, multiprocessors, linked, _atomic_peers(identity), why_no_peer_access()
    )


def _attribute(device: int, name: str) -> int:
    from . import driver

    return driver.attribute(device, name)


@functools.cache
def _libcuda() -> ctypes.CDLL:
    """Raises OSError where there is no driver."""
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_libcuda(), function)(*arguments):
        name = ctypes.c_char_p(b"an unknown error")
        _libcuda().cuGetErrorName(status, ctypes.byref(name))
        raise CollectiveError(f"{function} failed with {(name.value or b'').decode()} ({status})")


def _visible_gpu(device: int) -> VisibleGpu:
    identity, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    _call("cuDeviceGetUuid_v2", identity, device)
    _call("cuDeviceGetName", name, len(name), device)
    return VisibleGpu(f"GPU-{uuid.UUID(bytes=identity.raw)}", name.value.decode())


def _peers_with(own_uuid: str, capability: str) -> frozenset[str]:
    try:
        import pynvml as nvml
    except ImportError:
        warnings.warn("cannot look for NVLink; run: pip install nvidia-ml-py", stacklevel=1)
        return frozenset()
    try:
        nvml.nvmlInit()
        try:
            return frozenset(_linked_gpus(nvml, own_uuid, capability))
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        warnings.warn(f"cannot look for NVLink, so assuming PCIe: {error}", stacklevel=1)
        return frozenset()


def _atomic_peers(own_uuid: str) -> frozenset[str]:
    with warnings.catch_warnings(action="ignore"):  # looking for NVLink has warned of the same
        return _peers_with(own_uuid, "ATOMICS")


def _linked_gpus(nvml: Any, own_uuid: str, capability: str) -> Iterator[str]:
    """NVML also counts GPUs that are lost or another job's. They must not hide the others."""
    handles, failure = {}, None
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            handles[nvml.nvmlDeviceGetUUID(handle)] = handle
        except nvml.NVMLError as error:
            failure = error
    own = handles.pop(own_uuid, None)
    if own is None:
        if failure:
            raise failure
        return  # a MIG instance is not listed, and has no NVLink
    index = getattr(nvml, f"NVML_P2P_CAPS_INDEX_{capability}")
    for name, other in handles.items():
        try:
            status = nvml.nvmlDeviceGetP2PStatus(own, other, index)
        except nvml.NVMLError as error:
            warnings.warn(
                f"cannot look for NVLink to {name}, so assuming PCIe: {error}", stacklevel=1
            )
        else:
            if status == nvml.NVML_P2P_STATUS_OK:
                yield name
