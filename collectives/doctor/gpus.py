"""Checks of this host's GPUs, and of the software that drives them."""

import importlib.util
import warnings
from collections.abc import Iterator
from itertools import combinations

from collectives.doctor.findings import Finding
from collectives.launch import mps
from collectives_runtime.backends.cuda.device import discovery


def check_gpus(ranks: int) -> Iterator[Finding]:
    """`ranks` is how many are to run on this host."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always", UserWarning)
        gpus = discovery.visible_gpus()
    for complaint in complaints:
        remedy = "see whether nvidia-smi works; a driver that was upgraded needs a reboot"
        yield Finding("warning", "GPUs", str(complaint.message), remedy)
    if not gpus:
        yield Finding("note", "GPUs", "none is visible, so jobs use the host back end")
        return
    listing = [f"{index}: {gpu.name}, {gpu.uuid}" for index, gpu in enumerate(gpus)]
    yield Finding("ok", "GPUs", "\n".join(listing))
    if reason := discovery.unusable_reason():
        yield Finding("problem", "CUDA", f"jobs would fall back to the host back end: {reason}")
        return
    yield from _check_libraries()
    if len(gpus) > 1:
        yield _check_peer_access(len(gpus))
    yield _check_mps(ranks, len(gpus))


def _check_libraries() -> Iterator[Finding]:
    import cupy
    from cuda.bindings import nvrtc
    from cupy.cuda import nccl

    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    try:
        _, *compiler = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        remedy = f"run `pip install 'collectives-runtime[cuda{major}]'`"
        yield Finding("problem", "CUDA", f"NVRTC cannot be loaded: {error}", remedy)
    else:
        versions = f"driver for {major}.{minor}, NVRTC {compiler[0]}.{compiler[1]}"
        yield Finding("ok", "CUDA", f"{versions}, CuPy {cupy.__version__}")
    code = nccl.get_version()
    yield Finding("ok", "NCCL", f"{code // 10000}.{code // 100 % 100}.{code % 100}")
    if not importlib.util.find_spec("triton"):
        text = "not installed, so programs cannot fuse matrix products"
        yield Finding("warning", "Triton", text, "run `pip install triton`")


def _check_peer_access(count: int) -> Finding:
    gpus = [discovery.describe_gpu(device) for device in range(count)]
    pairs = list(combinations(range(count), 2))
    if cut_off := [f"{a} and {b}" for a, b in pairs if not discovery.can_access(a, b)]:
        return Finding(
            "warning",
            "Peer access",
            f"none between GPUs {', '.join(cut_off)}; groups that hold such a pair use NCCL",
            "see `nvidia-smi topo -p2p r`; IOMMU, PCIe ACS and virtual machines can forbid it",
        )
    on_nvlink = sum(gpus[b].uuid in gpus[a].nvlink_peers for a, b in pairs)
    text = f"between all GPUs; {on_nvlink} of {len(pairs)} pairs have NVLink"
    if on_nvlink < len(pairs):
        text += ". Over PCIe, groups use NCCL unless `collectives tune` finds our kernels faster"
    return Finding("ok", "Peer access", text)


def _check_mps(ranks: int, gpus: int) -> Finding:
    if mps.is_running():
        return Finding("ok", "MPS", "a daemon is running, and jobs use it")
    if mps.is_installed():
        return Finding("ok", "MPS", "`collectives run` starts a daemon when ranks share a GPU")
    if ranks <= gpus:
        return Finding("note", "MPS", "not installed; only ranks that share a GPU need it")
    return Finding(
        "warning",
        "MPS",
        f"{mps.CONTROL} is not on PATH, so ranks that share a GPU take turns, slowly",
        "install the driver's compute utilities, or start one rank per GPU",
    )
