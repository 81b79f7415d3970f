"""Runs the real CUDA sources on CPU threads, from a plan through the dispatcher and launcher."""

import ctypes
import functools
import mmap
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.backends.cuda.kernels import abi, launches
from collectives_runtime.backends.cuda.kernels.compiler import SOURCES, KernelVariant
from collectives_runtime.backends.cuda.kernels.launches import (
    LaunchAddresses,
    Peers,
    arguments_for,
    variant_for,
)
from collectives_runtime.backends.cuda.kernels.ragged import RaggedThunk, ragged_variant
from collectives_runtime.backends.cuda.kernels.thunks import KernelThunk, ListThunk
from collectives_runtime.backends.cuda.kernels.tokens import TokenThunk
from collectives_runtime.bootstrap.threads import Cluster
from collectives_runtime.execution.address_computation import AddressComputationThunk, pairings_of
from collectives_runtime.execution.plan import Plan
from collectives_runtime.execution.schedulers import Scheduler
from collectives_runtime.faults.health import Health
from collectives_runtime.jit.cache import cached_file
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.streams import DeviceHooks, Streams
from collectives_runtime.memory.windows import Region, Shift, Window
from collectives_runtime.ops.buckets import buckets_of
from collectives_runtime.ops.routes import FusedReduction

PRIMITIVES = Path(__file__).parents[1] / "runtime/backends/cuda/kernels/emulator/primitives.cuh"
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-w"]
FLAGS += ["-fvisibility=hidden"]  # or builds for different group sizes share one __shared__ array


@functools.cache
def load(module, kernel=None, *, edit=None):
    """A function like cuLaunchKernelEx, for one kernel. `edit` is (file, old text, new text)."""
    files = {path.name: path.read_text() for path in sorted(SOURCES.iterdir())}
    files = {n: text for n, text in files.items() if n.endswith(".cuh") or n == f"{module.name}.cu"}
    files["primitives.cuh"] = PRIMITIVES.read_text()
    if edit:
        name, old, new = edit
        assert files[name].count(old) == 1, f"{name} no longer holds {old!r} once"
        files[name] = files[name].replace(old, new)
    files["main.cpp"] = f"""
        #include "primitives.cuh"
        #include "{module.name}.cu"
        extern "C" [[gnu::visibility("default")]]
        int launch(u64* config, void* function, void** arguments, void* extra) {{
          run_grid(&::{kernel or module.name}, config[0], config[1], arguments);
          return 0;
        }}"""

    def build():
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            command = ["c++", *FLAGS, *module.macros, "-pthread", "main.cpp", "-o", "main.so"]
            subprocess.run(command, cwd=folder, check=True)
            return Path(folder, "main.so").read_bytes()

    key = [*FLAGS, *module.macros, *files.values()]
    return ctypes.CDLL(cached_file("emulated.so", key, build)).launch


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


class EmulatedLaunch:
    """Stands in for the driver's Launcher."""

    def __init__(self, function, blocks, threads, *arguments):
        self.arguments, self._function, self.from_python = arguments, function, 0
        self.config = (ctypes.c_uint64 * 3)(blocks, threads, 0)  # the last is the stream
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        config, parameters = map(ctypes.addressof, (self.config, self._pointers))
        self.addresses = LaunchAddresses(address_of(function), config, config + 16, 0, parameters)

    def launch(self, stream=0):
        self.from_python += 1
        self._function(self.config, None, self._pointers, None)


class DeviceArray:
    """A NumPy array with the attributes through which the dispatcher reads a CuPy array."""

    def __init__(self, shape, dtype, host=None, device=0):
        self.host = np.empty(shape, dtype) if host is None else host
        self.shape, self.dtype, self._c_contiguous = shape, dtype, self.host.flags.c_contiguous
        self.data = SimpleNamespace(ptr=self.host.ctypes.data, device_id=device)

    def __dlpack__(self, **options):
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.host.__dlpack_device__()


def on_device(array, device=0):
    return DeviceArray(array.shape, array.dtype, array, device)


class EmulatedMemory(HostMemory):
    """Host memory that passes for GPU 0, on which stream 5 is current."""

    def __init__(self):
        self.context, self.streams = 9, Streams()

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
        def get_context(context):
            context[0] = self.context
            return 0

        self._get_context, stream = get_context, SimpleNamespace(ptr=5)
        self.streams.device_hooks = DeviceHooks(
            2, 0, DeviceArray, lambda device: stream, self.context, address_of(get_context)
        )

    def locate(self, operand, name, *, written=False):
        if type(operand) is Window and operand.shape != operand.extents:
            (start,), (size,), buffer = operand.starts, operand.shape, operand.buffer.host
            return Region(buffer[:size], (Shift(start.host, buffer.size - size, buffer.itemsize),))
        return super().locate(getattr(operand, "host", operand), name, written=written)


class AtOnce(Scheduler):
    """An emulated launch returns when its kernel has ended, so there is no order to keep."""

    def __init__(self, thunk):
        self._thunk, self.native, self.pairings = thunk, thunk.native, thunk.pairings
        self.follows_device_offsets = thunk.inner.follows_device_offsets

    def run(self, inputs, outputs):
        self._thunk.launch(inputs, outputs, 0)

    start = run


class EmulatedGroup:
    """Workspaces in host memory, and a thread for each rank. Unless it is `by_position`, as on a
    GPU, all ranks share a build of each kernel, which saves compiling."""

    def __init__(self, size, *, timeout=20.0, edit=None, by_position=False, peer_atomics=True):
        self.size, self._edit, self._by_position = size, edit, by_position
        self.statuses = [abi.Status(timeout_ns=int(timeout * 1e9)) for _ in range(size)]
        self._memory = [mmap.mmap(-1, abi.WORKSPACE_BYTES) for _ in range(size)]
        workspaces = [np.frombuffer(memory, np.uint8).ctypes.data for memory in self._memory]
        self.counters = [ctypes.c_uint64.from_address(address) for address in workspaces]
        for address in workspaces:
            clear = load(KernelVariant("setup"), "clear_mailbox")
            EmulatedLaunch(clear, 1, 1, ctypes.c_uint64(address)).launch()
        topology = Topology(peer_atomics=peer_atomics)
        self._peers = [
            Peers(rank, workspaces, ctypes.addressof(status), topology)
            for rank, status in enumerate(self.statuses)
        ]
        self.memories, cluster = [EmulatedMemory() for _ in range(size)], Cluster(size)
        self._healths = [Health(tuple(range(size)), r, timeout, cluster) for r in range(size)]
        #: Of the plans made last, by rank.
        self.launches, self.mapped = [[]] * size, [False] * size
        self._same_addresses = np.zeros(size, np.int64)

    def on_each_rank(self, work):
        with ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(work, range(self.size)))

    def _load(self, call, routing, dimensions, rank, **changes):
        variant = variant_for(call, routing, dimensions, self._peers[rank])
        position = variant.position if self._by_position else -1
        return load(replace(variant, position=position, **changes), edit=self._edit)

    def plan(self, call, algorithm, rank, grid=(2, 32)):
        dimensions, routing = LaunchDimensions(algorithm, *grid), call.spec.routing(call, rank)
        function = self._load(call, routing, dimensions, rank)
        self.launches[rank] = []
        with mock.patch.object(launches, "_STAGED_BYTES_PER_GPU", 2 * 2048 * self.size):
            every = arguments_for(call, routing, dimensions, self._peers[rank])  # in short rounds
        for arguments in every:
            self.launches[rank].append(EmulatedLaunch(function, *grid, arguments))

        def translation(address):
            return self._same_addresses.ctypes.data if self.mapped[rank] else 0

        memory, health = self.memories[rank], self._healths[rank]
        thunk = KernelThunk(self.launches[rank], memory, health.recorder, translation)
        if isinstance(routing, FusedReduction):
            thunk = ListThunk.fused(thunk, routing.epilogue, memory)
        return self.on_stream(call, dimensions, thunk, rank, pairings_of(call, routing, rank))

    def plan_list(self, call, algorithm, rank):
        """All of it in one bucket."""
        (bucket,) = buckets_of(call, range(len(call.items)))
        members, dimensions = abi.List.of(bucket), LaunchDimensions(algorithm, 2, 32)
        routing, memory = call.spec.routing(bucket.call, rank), self.memories[rank]
        function = self._load(bucket.call, routing, dimensions, rank, listed=True)
        (arguments,) = arguments_for(bucket.call, routing, dimensions, self._peers[rank])
        self.launches[rank] = [EmulatedLaunch(function, 2, 32, arguments, members)]
        kernel = KernelThunk(self.launches[rank], memory, self._healths[rank].recorder, None)
        return self.on_stream(
            call, dimensions, ListThunk(kernel, [members], (members.count,) * 2, memory), rank
        )

    def plan_uneven(self, call, rank):
        routing, recorder = call.spec.routing(call, rank), self._healths[rank].recorder
        function = load(ragged_variant(call, routing), edit=self._edit)

        def launch(arguments, table):
            arguments.round = 2048
            return EmulatedLaunch(function, 2, 32, arguments, table)

        thunk = RaggedThunk(call, routing, launch, self._peers[rank], self.memories[rank], recorder)
        return self.on_stream(call, LaunchDimensions("ragged", 2, 32), thunk, rank)

    def token_exchange(self, call, routing, dimensions, rank, recorder):
        """A thunk, for a group of simulated ranks to run in place of its own."""
        memory, grid = self.memories[rank], (dimensions.blocks, dimensions.threads)

        def translation(address):
            return self._same_addresses.ctypes.data if self.mapped[rank] else 0

        def thunk_of(variant, name, *parameters):
            function = load(replace(variant, position=-1), name, edit=self._edit)
            self.launches[rank] = [EmulatedLaunch(function, *grid, *parameters)]
            return KernelThunk(self.launches[rank], memory, recorder, translation)

        return TokenThunk(call, routing, dimensions, self._peers[rank], memory, thunk_of)

    def on_stream(self, call, dimensions, thunk, rank, pairings=()):
        memory, health = self.memories[rank], self._healths[rank]
        staging = AddressComputationThunk(thunk, memory, pairings)
        return Plan(call, dimensions, AtOnce(staging), memory, health)

    def prepare(self, call, algorithm):
        """Compile, so that no rank's deadline runs meanwhile. Gives `run(rank, x, out=None)`, in
        which position 1 takes the slow path, and the others are dispatched."""
        plans = [self.plan(call, algorithm, rank) for rank in range(self.size)]

        def run(rank, x, out=None, *, mapped=False):
            if out is None:
                out = np.full(call.result(rank).shape, 77, x.dtype)
            self.mapped[rank], self.memories[rank].context = mapped, 9 + (rank == 1)
            plans[rank](x if type(x) is Window else on_device(x), out=on_device(out))
            return out.copy()  # at once, as the next kernel on the stream would read it

        return run
