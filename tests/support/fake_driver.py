"""CUDA's driver for backends/cuda/native/, with kernels that run in the emulator.

Each piece of work is a thread that waits for those that it follows. So a test can ask what follows
what, which needs no clock, and can hold up a stream with a gate.
"""

import ctypes
import functools
import itertools
import threading
import time
from ctypes import POINTER, c_int, c_size_t, c_ubyte, c_uint, c_uint64
from dataclasses import dataclass, field

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from tests.support.emulator import EmulatedLaunch, address_of, load

PATIENCE_SECONDS = 60
NOT_READY, ILLEGAL_ADDRESS, UNKNOWN = 600, 700, 999
_RELAXED, _WRITE_VALUE, _THREADS = 2, 2, 32
_TRANSFERS_BYTES = 8 + 2 * (abi.MAX_KERNEL_RANKS - 1) * (64 + 40 * abi.MESSAGES_PER_LAUNCH)
#: The bytes of each parameter. A kernel's handle is its place here, from 1.
KERNELS = {
    "copy": [ctypes.sizeof(abi.Copy)],
    "mark": [8] * 5 + [24],
    "transfer": [_TRANSFERS_BYTES],
}
#: A message that outgrows the ring would spend its time in switching threads, and on a busy machine
#: in waiting for a core after each yield. A block that naps also leaves the cores to its peer.
_FOR_LONG_RUNS = (
    "primitives.cuh",
    "% 16 == 0) relax();\n}",
    """% 512 == 0) relax();
    }
    inline void nap_sometimes() {
      static thread_local u32 rounds;
      const timespec nap = {0, 300'000};
      if (++rounds % 32 == 0) nanosleep(&nap, nullptr);
    }
    #define sched_yield nap_sometimes""",
)


@functools.cache
def _kernel(name):
    return load(KernelVariant(name), edit=_FOR_LONG_RUNS if name == "transfer" else None)


def takes(*types):
    """Marks a method that C calls."""

    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return mark


class FakeLibrary:
    """It must never be freed, because native threads keep its functions."""

    def __init__(self):
        self._functions = {}
        #: What its functions have raised, which C sees only as an error's code.
        self.misuses = []
        #: By name, the error that a function gives in place of running.
        self.errors = {}

    def find(self, name):
        method = getattr(self, name)

        def call(*arguments):
            try:
                return self.errors.get(name) or method(*arguments) or 0
            except Exception as error:
                self.misuses.append(f"{name}: {error!r}")
                return UNKNOWN

        return address_of(self._functions.setdefault(name, method.prototype(call)))


class Work:
    def __init__(self, name, stream, parents, run, details):
        self.name, self.stream, self.parents, self.run = name, stream, parents, run
        self.details, self.done = details, threading.Event()

    def follows(self, other):
        seen, left = set(), set(self.parents)
        while left and other not in left:
            seen |= left
            left = {parent for work in left for parent in work.parents} - seen
        return bool(left)


@dataclass
class Graph:
    number: int
    nodes: list = field(default_factory=list)


@dataclass(frozen=True)
class _Position:
    """Of a stream or an event: the work that comes last, and the capture that holds it."""

    latest: frozenset = frozenset()
    graph: Graph | None = None


class FakeDriver(FakeLibrary):
    def __init__(self):
        super().__init__()
        self._handles = itertools.count(16)
        self._streams, self._events, self._stream_ids = {0: _Position()}, {}, {0: 1}
        # By thread. Python forgets a native thread's locals after each call.
        self._contexts, self._modes = {}, {}
        self._before_capture, self._gates, self._nodes = {}, [], {}
        #: All that was launched, in that order.
        self.log = []
        #: How often an event has been asked about.
        self.queries = 0

    def stream(self, handle=None):
        """With the `handle` of one that is thereby destroyed, whose work runs on."""
        number = next(self._handles)
        handle = handle or number
        self._streams[handle], self._stream_ids[handle] = _Position(), number
        return handle

    def enqueue(self, stream, name="computation", run=lambda: None, **details):
        position = self._streams[stream]
        work = Work(name, stream, position.latest, run, details)
        self._streams[stream] = _Position(frozenset([work]), position.graph)
        if position.graph:
            position.graph.nodes.append(work)
        else:
            self._start(work)
        self.log.append(work)
        return work

    def gate(self, stream):
        """Holds up `stream` until the event that this gives is set."""
        self._gates.append(is_open := threading.Event())
        self.enqueue(stream, "gate", is_open.wait)
        return is_open

    def launched(self, name):
        return [work for work in self.log if work.name == name]

    def synchronize(self, stream):
        self._wait(self._streams[stream].latest)

    def begin_capture(self, stream):
        self._before_capture = dict(self._streams)
        self._streams[stream] = _Position(graph=Graph(next(self._handles)))

    def end_capture(self, stream):
        end = self.enqueue(stream)
        graph = self._streams[stream].graph
        for handle, position in list(self._streams.items()):
            if position.graph is graph:
                self._streams[handle] = self._before_capture.get(handle, _Position())
        self._before_capture = {}
        assert all(map(end.follows, graph.nodes[:-1])), "a stream has not rejoined the capture"
        return graph

    def replay(self, graph, stream):
        copies, before = {}, self._streams[stream].latest
        for node in graph.nodes:
            parents = before | {copies[parent] for parent in node.parents}
            copies[node] = Work(node.name, stream, parents, node.run, node.details)
            self._start(copies[node])
        self._streams[stream] = _Position(frozenset(copies.values()))

    def reset(self):
        """Waits for all work, and gives the misuses."""
        self.errors.clear()
        while self._gates:
            self._gates.pop().set()
        for position in list(self._streams.values()):
            self._wait(() if position.graph else position.latest)
        self._streams, self._before_capture, self.log = {0: _Position()}, {}, []
        misuses, self.misuses = self.misuses, []
        return misuses

    def _start(self, work):
        def run():
            for parent in work.parents:
                parent.done.wait()
            try:
                work.run()
            except Exception as error:
                self.misuses.append(f"{work.name}: {error!r}")
            work.done.set()

        threading.Thread(target=run, daemon=True).start()

    def _wait(self, works):
        assert all(work.done.wait(PATIENCE_SECONDS) for work in works), "a stream is stuck"

    @takes(POINTER(c_uint64))
    def cuCtxGetCurrent(self, context):
        context[0] = self._contexts.get(threading.get_ident(), 0)

    @takes(c_uint64)
    def cuCtxSetCurrent(self, context):
        self._contexts[threading.get_ident()] = context

    @takes(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        thread = threading.get_ident()
        mode[0], self._modes[thread] = self._modes.get(thread, 0), mode[0]

    @takes(POINTER(c_uint64), c_uint)
    def cuEventCreate(self, event, flags):
        event[0] = next(self._handles)

    @takes(c_uint64, c_uint64)
    def cuEventRecord(self, event, stream):
        self._events[event] = self._streams[stream]

    @takes(c_uint64)
    def cuEventQuery(self, event):
        self.queries += 1
        is_relaxed = self._modes.get(threading.get_ident()) == _RELAXED
        assert is_relaxed or not self._before_capture, "this spoils the capture"
        assert not self._events[event].graph, "the event is a capture's"
        return 0 if all(work.done.is_set() for work in self._events[event].latest) else NOT_READY

    @takes(c_uint64, c_uint64, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        ours, theirs = self._streams[stream], self._events[event]
        if ours.graph is theirs.graph or flags:  # a flag makes it a node that waits for the event
            self._streams[stream] = _Position(ours.latest | theirs.latest, ours.graph)
        else:
            assert not ours.graph and self._before_capture, "the event crosses a capture's edge"
            self._streams[stream] = theirs

    @takes(POINTER(c_uint64), c_uint, c_int)
    def cuStreamCreateWithPriority(self, stream, flags, priority):
        stream[0] = self.stream()

    @takes(c_uint64)
    def cuStreamDestroy(self, stream):
        """There is nothing to free."""

    @takes(c_uint64, POINTER(c_uint64))
    def cuStreamGetId(self, stream, number):
        assert not self._streams[stream].graph, "this spoils the capture"
        number[0] = self._stream_ids[stream]

    @takes(c_uint64, POINTER(c_int), POINTER(c_uint64), c_uint64, *[POINTER(c_uint64)] * 2)
    def cuStreamGetCaptureInfo(self, stream, status, number, _, nodes, count):
        graph = self._streams[stream].graph
        status[0], number[0] = bool(graph), graph.number if graph else 0
        if nodes:
            self._nodes = self._nodes | {id(work): work for work in self._streams[stream].latest}
            self._latest = (c_uint64 * 64)(*map(id, self._streams[stream].latest))
            nodes[0], count[0] = ctypes.addressof(self._latest), len(self._streams[stream].latest)

    @takes(c_uint64, *[c_uint] * 7, c_uint64, POINTER(c_uint64), c_uint64)
    def cuLaunchKernel(self, function, blocks, _y, _z, threads, *rest):
        name, (stream, parameters, _) = list(KERNELS)[function - 1], rest[3:]
        copies = [
            ctypes.create_string_buffer(ctypes.string_at(parameters[k], size))
            for k, size in enumerate(KERNELS[name])
        ]
        launch = EmulatedLaunch(_kernel(name), blocks, min(threads, _THREADS), *copies)
        self.enqueue(stream, name, launch.launch, blocks=blocks)

    @takes(c_uint64, POINTER(c_uint64))
    def cuGraphKernelNodeGetParams(self, node, found):
        found[5] = ctypes.addressof(self._nodes[node].details["parameters"])

    @takes(c_uint64, POINTER(c_uint64))
    def cuGraphKernelNodeSetParams(self, node, changed):
        self._nodes[node].details["commit"]()

    @takes(c_uint64, c_uint64, c_size_t, c_uint64)
    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    @takes(c_uint64)
    def cuStreamQuery(self, stream):
        """It is asked only about copies, which are made at once."""
        assert self._modes.get(threading.get_ident()) == _RELAXED, "this may spoil a capture"

    @takes(c_uint64, c_ubyte, c_size_t, c_uint64)
    def cuMemsetD8Async(self, address, value, nbytes, stream):
        self.enqueue(stream, "memset", lambda: ctypes.memset(address, value, nbytes))

    @takes(c_uint64, c_uint, POINTER(c_uint64 * 6), c_uint)
    def cuStreamBatchMemOp(self, stream, count, operations, flags):
        steps = [(kind & 3, c_uint.from_address(at), n) for kind, at, n, *_ in operations[:count]]

        def run():
            for kind, word, value in steps:
                if kind == _WRITE_VALUE:
                    word.value = value
                while c_int(word.value - value).value < 0:
                    time.sleep(0.001)

        self.enqueue(stream, "arrival", run, waits=count > 1)

    @takes(c_uint64, POINTER(c_uint), c_uint, c_uint)
    def cuStreamWriteValue32(self, stream, address, value, flags):
        word = c_uint.from_address(ctypes.addressof(address.contents))
        self.enqueue(stream, "write", lambda: setattr(word, "value", value), value=value)


@functools.cache
def driver():
    for name in KERNELS:  # now, so that no kernel's deadline runs during a build
        _kernel(name)
    return FakeDriver()
