"""NCCL's variables. It reads each once in a process."""

import os
from collections.abc import Sequence

from collectives_runtime.algorithms.topology import Placement, Topology

#: The first release that lets ranks share a GPU over its in-host transport.
SHARES_GPUS_SINCE = 23000
_MOST_CTAS = 128


def configure(placements: Sequence[Placement], topology: Topology, version: int) -> None:
    """What the user has set stays, but for NCCL_HOSTID where NCCL must take ranks for hosts."""
    # Otherwise each of its algorithms connects in its first call, and blocks the host there.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # Registering a graph's arrays can fault on those of PyTorch's expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    gpus = [place.gpu.uuid for place in placements if place.gpu]
    if len({place.host for place in placements}) > 1 or len(set(gpus)) == len(gpus):
        return
    imitates_hosts = len(set(topology.hosts)) > 1
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", str(int(not imitates_hosts))) == "1" and (
        version >= SHARES_GPUS_SINCE and not uses_loopback()
    ):
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        # The blocks of all ranks must run side by side, and one GPU has no multicast.
        os.environ.setdefault("NCCL_MAX_CTAS", str(max(1, _MOST_CTAS // topology.ranks_per_gpu)))
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    else:  # each rank seems to be a host of its own: right, but slow
        os.environ["NCCL_HOSTID"] = f"collectives-{os.getpid()}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")


def uses_loopback() -> bool:
    """Whether NCCL's data crosses sockets between ranks that share a GPU."""
    return os.environ.get("NCCL_HOSTID", "").startswith("collectives-")
