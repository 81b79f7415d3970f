"""What is one for each process on real ranks, made one for each simulated rank."""

import contextlib
import functools
import importlib
import itertools
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

#: How to read and to set each global generator. Simulated ranks have no GPU.
_GENERATORS: tuple[tuple[Any, Any], ...] = (
    (torch.default_generator.get_state, torch.default_generator.set_state),
    (random.getstate, random.setstate),
    (lambda: np.random.get_state(legacy=False), np.random.set_state),
)


class Generators:
    """One rank's states of the global generators, which start as copies of the shared ones."""

    def __init__(self) -> None:
        self._set_aside: list[Any] | None = None

    def swap(self) -> None:
        """This rank's states for the shared ones, or back."""
        due, self._set_aside = self._set_aside, [read() for read, _ in _GENERATORS]
        for (_, write), state in zip(_GENERATORS, due or (), strict=False):
            write(state)

    def bequeath(self) -> None:
        """In this rank's turn: make the shared generators go on from its states."""
        self._set_aside = None


class _RankTables(c10d._World):
    """PyTorch's tables of process groups. Its own class keeps these in globals."""

    pg_map: Any = None
    pg_names: Any = None
    pg_group_ranks: Any = None
    pg_backend_config: Any = None
    tags_to_pg: Any = None
    pg_to_tag: Any = None
    group_count = 0
    _serials = itertools.count()

    def __init__(self) -> None:
        super().__init__()
        self.pg_map, self.pg_names, self.pg_group_ranks = {}, {}, {}
        self.pg_backend_config, self.tags_to_pg, self.pg_to_tag = {}, {}, {}
        self.serial = next(self._serials)


class _ThisThread(threading.local):
    tables: _RankTables | None = None


_this_thread = _ThisThread()
_process_tables = c10d._world


class _TablesByThread:
    def __getattr__(self, name: str) -> Any:
        return getattr(_this_thread.tables or _process_tables, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_this_thread.tables or _process_tables, name, value)


class _MeshOwner:
    """DTensor caches what depends on the rank under the mesh, so two ranks' must not be equal.

    PyTorch has a field for that, but fills it only for a back end of its own tests."""

    def __set__(self, mesh: DeviceMesh, given: int | None) -> None:
        tables = _this_thread.tables
        vars(mesh)["_thread_id"] = tables.serial if tables and given is None else given


@functools.cache
def _give_the_fake_gpu_a_lasting_thread() -> None:
    """Without a GPU, PyTorch 2.11 keeps its stand-in for one in the first thread that makes a fake
    tensor, as DTensor and the compiler do, and crashes once that thread has ended."""
    if torch.__version__ >= "2.13" or not torch.backends.cuda.is_built():
        return
    is_made = threading.Event()

    def keep() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            is_made.set()
        threading.Event().wait()

    threading.Thread(target=keep, name="collectives-fake-gpu", daemon=True).start()
    is_made.wait()


def _guarded_constants() -> dict[Any, None]:
    """The compiler folds such a function's result, and reuses the code only for the same one."""
    variables = importlib.import_module("torch._dynamo.variables.torch")
    guarded: dict[Any, None] = variables.constant_fold_functions_need_guards
    return guarded


_BY_RANK = c10d.get_rank, c10d.get_world_size, c10d.is_initialized
_lock = threading.Lock()
_in_use: set[_RankTables] = set()


@contextlib.contextmanager
def own_process_groups() -> Iterator[None]:
    """This thread has process groups that no other sees. The last to leave restores PyTorch."""
    tables = _this_thread.tables = _RankTables()
    with _lock:
        if not _in_use:
            _give_the_fake_gpu_a_lasting_thread()
            c10d._world = _TablesByThread()  # type: ignore[assignment]
            DeviceMesh._thread_id = _MeshOwner()  # type: ignore[assignment]
            torch._C._distributed_c10d._set_thread_isolation_mode(True)
            _guarded_constants().update(dict.fromkeys(_BY_RANK))
        _in_use.add(tables)
    try:
        yield
    finally:
        _this_thread.tables = None
        with _lock:
            _in_use.remove(tables)
            if not _in_use:
                c10d._world = _process_tables
                del DeviceMesh._thread_id
                torch._C._distributed_c10d._set_thread_isolation_mode(False)
                for function in _BY_RANK:
                    del _guarded_constants()[function]
