"""Finding the store: torchrun's, or the one that the user gives."""

import importlib
import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from collectives_runtime.arguments import as_int
from collectives_runtime.bootstrap.launchers import read_number
from collectives_runtime.errors import ArgumentError, CollectiveError

from .inbox import Store

_CONNECT_SECONDS = 5.0

#: By address. Kept until the process ends: rank 0 may host the store, for later worlds too.
_launcher_stores: dict[tuple[str, int], Store] = {}
#: Likewise the latest that `init_process_group` has made at the launcher's port. A rank that has
#: left one world may be waiting in it for the next.
_pytorchs_store: list[Store] = []


class Membership(NamedTuple):
    #: May block. Gives None for as long as the store's host has not started it.
    open_store: Callable[[], Store]
    rank: int
    size: int


def from_arguments(store: Any, rank: Any, size: Any) -> Membership:
    arguments = {"store": store, "rank": rank, "size": size}
    if missing := [f"{name}=" for name, value in arguments.items() if value is None]:
        raise ArgumentError(f"store=, rank= and size= go together; add {' and '.join(missing)}")
    rank, size = as_int(rank, "rank", minimum=0), as_int(size, "size", minimum=1)
    if rank >= size:
        raise ArgumentError(f"rank {rank} is not in a world of size {size}; use 0 to {size - 1}")
    # Whoever holds a store has imported PyTorch.
    if not isinstance(store, getattr(sys.modules.get("torch.distributed"), "Store", ())):
        raise ArgumentError(
            f"store must be a torch.distributed.Store, such as a TCPStore, not {store!r}"
        )
    inner = store
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    if inner is not store and str(getattr(inner, "port", None)) == os.environ.get("MASTER_PORT"):
        _pytorchs_store[:] = [inner]
    return Membership(lambda: store, rank, size)


def from_launcher(timeout: float) -> Membership:
    """As PyTorch's env:// does it, so that `init_process_group` can come before or after."""
    rank, size, port = map(read_number, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    host = os.environ.get("MASTER_ADDR")
    if rank >= size or not host or port >= 1 << 16:
        raise CollectiveError(
            f"the launcher's variables describe no job: RANK={rank}, WORLD_SIZE={size}, "
            f"MASTER_ADDR={host}, MASTER_PORT={port}"
        )
    try:
        tcp_store = importlib.import_module("torch.distributed").TCPStore
    except (ImportError, AttributeError) as error:
        raise CollectiveError(
            f"RANK and WORLD_SIZE say that PyTorch's launcher started this process, but its store "
            f"cannot be loaded ({error}); run `pip install torch`, or start the job with mpirun"
        ) from None

    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def open_store() -> Store:
        if (host, port) not in _launcher_stores:
            if not (is_host or _is_listening(host, port)):
                return None
            _launcher_stores[host, port] = tcp_store(
                host,
                port,
                is_master=is_host,
                timeout=timedelta(seconds=timeout),
                wait_for_workers=False,
                multi_tenant=True,  # shares the server with init_process_group
                use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
            )
        store = _launcher_stores[host, port]
        store.check(["collectives"])  # raises if the host has died, where a new client would retry
        return store

    return Membership(open_store, rank, size)


def _is_listening(host: str, port: int) -> bool:
    """PyTorch would retry for twice its timeout, and cannot be interrupted."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True
