"""Replays a program as one CUDA graph."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import cupy

from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.device.order import DeviceOrder, tells_arrival
from collectives_runtime.backends.cuda.device.streams import using_stream
from collectives_runtime.backends.cuda.kernels.ragged import fits_ragged_kernel
from collectives_runtime.execution.plan import Plan
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.memory.foreign import Array
from collectives_runtime.ops.uneven import RAGGED_ALL_TO_ALL

MAX_GRAPHS = 16
# So many calls in a row at new addresses show that none will come back soon.
MISSES_BEFORE_STAGING = 4
# Each launch is a node that takes memory on the host and the GPU, and a loop may be any length.
MAX_LAUNCHES_IN_A_GRAPH = 1 << 17
MAX_LAUNCHES_IN_ALL_GRAPHS = 4 * MAX_LAUNCHES_IN_A_GRAPH
# A GPU copies about this much while Python makes one launch.
STAGED_BYTES_PER_LAUNCH = 16 << 20
# Staging holds a second copy of every argument and result.
MAX_STAGED_BYTES = 1 << 30

# Launches a program on (arguments, results), and returns how many launches that took.
Launcher = Callable[[Sequence[Array], Sequence[Array]], int]


def can_capture(plan: Plan) -> bool:
    """Only our kernel reads a ragged-all-to-all's offsets without the host."""
    if plan.call.spec is not RAGGED_ALL_TO_ALL:
        return True
    routing = RAGGED_ALL_TO_ALL.routing(plan.call, 0)
    kernel = plan.dimensions.kernel
    return kernel is not None and kernel.is_ragged and fits_ragged_kernel(routing)


#: By group: a stream, since the default one cannot be captured, and a pool for graphs' temporaries.
#: Graphs keep those addresses, so only the group's graphs, which run in turn, may reuse them.
_capture_resources: weakref.WeakKeyDictionary[Communicator, tuple[Any, Any]]
_capture_resources = weakref.WeakKeyDictionary()


class GraphReplay:
    """A graph holds addresses, so there is one for each set of argument and result addresses.

    The first call with a set launches step by step, and the second captures. Where the addresses
    keep changing, arguments and results are copied through fixed arrays, if a graph repays that.
    """

    def __init__(
        self,
        launch: Launcher,
        communicator: Communicator,
        used: Collection[Communicator],
        plans: Collection[Plan],
        *,
        in_step: bool,
    ) -> None:
        """NCCL needs all ranks to capture together. So a program that runs `in_step` ignores its
        own rank's addresses, and is always staged. Its `plans` are in the groups `used`."""
        self.replays = 0
        self._launch, self._communicator, self._in_step = launch, communicator, in_step
        self._graphs: OrderedDict[tuple[int, ...], Any] = OrderedDict()
        #: How many launches a call takes, once the first has counted them.
        self._launches: int | None = None
        #: By group: how many collectives a call has, once a capture has counted them.
        self._calls = {group.health.recorder: 0 for group in used}
        #: Of the groups in which a peer that launches step by step may wait for this rank's stream.
        self._awaited: list[DeviceOrder] = []
        if not in_step and any(tells_arrival(p.call, part) for p in plans for part in p.parts):
            self._awaited = [g.order for g in used if isinstance(g.order, DeviceOrder)]
        self._misses = 0
        self._staged: tuple[list[Array], list[Array]] | None = None

    def __call__(self, arguments: Sequence[Array], results: Sequence[Array]) -> None:
        stream = cupy.cuda.get_current_stream()
        if stream.ptr and stream.is_capturing():  # we are part of the caller's graph
            self._launch(arguments, results)
        elif not self._in_step and self._replay(arguments, results):
            self._misses = 0
        elif self._wants_staging(arguments, results):
            self._run_staged(arguments, results)
        else:
            self._misses += 1
            launches = self._launch(arguments, list(map(_unowned, results)))
            if self._launches is None:
                self._launches = self._agree_on(launches) if self._in_step else launches

    def _replay(self, arguments: Sequence[Array], results: Sequence[Array]) -> bool:
        """Unless these addresses are new."""
        key = tuple([array.data.ptr for array in (*arguments, *results)])
        launches = self._launches or 0
        if launches > MAX_LAUNCHES_IN_A_GRAPH:
            return False
        if key not in self._graphs or self._launches is None:
            self._graphs[key] = None
            kept = len(self._graphs)
            if kept > MAX_GRAPHS or kept * launches > MAX_LAUNCHES_IN_ALL_GRAPHS:
                self._graphs.popitem(last=False)
            return False
        if graph := self._graphs[key]:
            for recorder, calls in self._calls.items():
                recorder.skip(calls)
        else:
            before = {recorder: recorder.count for recorder in self._calls}
            self._graphs[key] = graph = self._capture(arguments, results)
            self._calls = {recorder: recorder.count - count for recorder, count in before.items()}
        self._graphs.move_to_end(key)
        for order in self._awaited:
            order.tell_arrival()
        graph.launch(cupy.cuda.get_current_stream())
        self.replays += 1
        return True

    def _wants_staging(self, arguments: Sequence[Array], results: Sequence[Array]) -> bool:
        if self._launches is None or self._launches > MAX_LAUNCHES_IN_A_GRAPH:
            return False
        nbytes = sum(array.nbytes for array in (*arguments, *results))
        pays = nbytes <= min(self._launches * STAGED_BYTES_PER_LAUNCH, MAX_STAGED_BYTES)
        return pays and (self._in_step or self._misses >= MISSES_BEFORE_STAGING)

    def _run_staged(self, arguments: Sequence[Array], results: Sequence[Array]) -> None:
        copy = self._communicator.memory.kernels.copy
        if self._staged is None:
            allocate = self._communicator.memory.allocate
            self._staged = (
                [allocate(x.shape, x.dtype) for x in arguments],
                [allocate(x.shape, x.dtype) for x in results],
            )
        for staged, argument in zip(self._staged[0], arguments, strict=True):
            copy(staged, argument)
        if not self._replay(*self._staged):
            self._launch(*self._staged)
        for result, staged in zip(results, self._staged[1], strict=True):
            copy(result, staged)

    def _agree_on(self, launches: int) -> int:
        """Ranks may take different numbers of trips, but must decide alike."""
        self._communicator.agree_on("program", "first call")
        return max(self._communicator.share(launches))

    def weak_dropper(self) -> Callable[[], None]:
        """A function that frees the graphs, and does not keep them alive."""
        graphs = weakref.ref(self._graphs)
        return lambda: (graphs() or OrderedDict()).clear()

    def _capture(self, arguments: Sequence[Array], results: Sequence[Array]) -> Any:
        if self._communicator not in _capture_resources:
            resources = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
            _capture_resources[self._communicator] = resources
        (stream, pool), memory = _capture_resources[self._communicator], self._communicator.memory
        assert isinstance(memory, DeviceMemory)
        with using_stream(stream), cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                memory.of_graphs.claim(stream.ptr)
                self._launch(arguments, results)
            finally:
                graph = stream.end_capture()
        return graph


def _unowned(result: Array) -> Array:
    """A collective keeps its operands alive for a while, which would deny the next call this
    address. A result needs no keeping: it comes from the pool of the stream that writes it."""
    memory = cupy.cuda.UnownedMemory(result.data.ptr, result.nbytes, None, result.data.device_id)
    return cupy.ndarray(result.shape, result.dtype, cupy.cuda.MemoryPointer(memory, 0))
