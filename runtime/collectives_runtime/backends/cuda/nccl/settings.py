"""NCCL's settings. It reads each once in a process, so one that we set holds for all its users."""

import contextlib
import os
import pwd
import re
from collections.abc import Sequence
from pathlib import Path

from collectives_runtime.algorithms.topology import Placement, Topology

#: The first release that lets ranks share a GPU over its in-host transport.
SHARES_GPUS_SINCE = 23000
SYSTEM_FILE = Path("/etc/nccl.conf")
_MOST_CTAS = 128


def read_settings() -> dict[str, str]:
    """As NCCL finds them: the environment wins, and then the first line that names one."""
    found = dict(os.environ)
    for path in (_user_file(), SYSTEM_FILE):
        with contextlib.suppress(OSError):
            for line in path.read_text(errors="replace").splitlines() if path else ():
                name, equals, value = line.partition("=")
                if equals:
                    found.setdefault(name, value)
    return found


def why_no_peer_access() -> str | None:
    """People switch it off for NCCL where it hangs, and it would hang for us too."""
    found = read_settings()
    # NCCL reads a number as far as it goes, as C's strtol does.
    for name, pattern in (("NCCL_P2P_DISABLE", r"0*1\b"), ("NCCL_P2P_LEVEL", r"0+\b|LOC$")):
        if re.match(pattern, value := found.get(name, "").strip().upper()):
            return f"{name}={value} forbids peer access"
    return None


def configure(placements: Sequence[Placement], topology: Topology, version: int) -> None:
    """Only ranks that share a GPU need any. What the user has set stays, in a file too, but for
    NCCL_HOSTID where NCCL must take ranks for hosts."""
    gpus = [place.gpu.uuid for place in placements if place.gpu]
    if len({place.host for place in placements}) > 1 or len(set(gpus)) == len(gpus):
        return
    given, wanted = read_settings(), {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    imitates_hosts = len(set(topology.hosts)) > 1
    if given.get("NCCL_MULTI_RANK_GPU_ENABLE", str(int(not imitates_hosts))) == "1" and (
        version >= SHARES_GPUS_SINCE and not uses_loopback()
    ):
        wanted["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        # The blocks of all ranks must run side by side, and one GPU has no multicast.
        wanted["NCCL_MAX_CTAS"] = str(max(1, _MOST_CTAS // topology.ranks_per_gpu))
        wanted["NCCL_NVLS_ENABLE"] = "0"
    else:  # each rank seems to be a host of its own: right, but slow
        os.environ["NCCL_HOSTID"] = f"collectives-{os.getpid()}"
    os.environ.update({name: value for name, value in wanted.items() if name not in given})


def uses_loopback() -> bool:
    """Whether NCCL's data crosses sockets between ranks that share a GPU."""
    return os.environ.get("NCCL_HOSTID", "").startswith("collectives-")


def _user_file() -> Path | None:
    """NCCL asks the system for the home folder, and not HOME."""
    if named := os.environ.get("NCCL_CONF_FILE"):
        return Path(named)
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf")
    except KeyError:  # as in a container that is run under a bare user id
        return None
