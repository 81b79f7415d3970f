"""The other libraries that can make a single call, by the name that `algorithm` gives them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from collectives.bench.contenders import mpi, nccl, symmetric_memory
from collectives.bench.contenders.distributed import prepare_distributed
from collectives.bench.contenders.setup import NEW_RESULT, NON_BLOCKING, PYTHON_FLOAT
from collectives.bench.driver import Prepared
from collectives.bench.harness.job import Job
from collectives.bench.harness.process_groups import TORCH_BACKENDS
from collectives_runtime.ops.replica_groups import Groups


class OtherLibrary(NamedTuple):
    #: Takes a RankSetup and a method, and the variant if it has any.
    prepare: Callable[..., Prepared]
    #: Called first, on every rank, also on those that are in no group.
    connect: Callable[[Job, Groups], object] = lambda job, groups: None
    #: The methods that it has, each with the variants that get a row. "direct" stands for the rest.
    methods: Mapping[str, tuple[str | None, ...]] = dict.fromkeys(("direct", NEW_RESULT), (None,))
    takes_columns: bool = False


LIBRARIES = {
    "bare-nccl": OtherLibrary(nccl.prepare_nccl, nccl.communicator),
    "nccl-window": OtherLibrary(nccl.prepare_nccl_window, nccl.communicator, {"direct": (None,)}),
    "mpi": OtherLibrary(
        mpi.prepare_mpi,
        mpi.communicator,
        dict.fromkeys(("direct", NEW_RESULT, NON_BLOCKING, PYTHON_FLOAT), (None,)),
        takes_columns=True,
    ),
    "torch": OtherLibrary(
        symmetric_memory.prepare_torch,
        methods={"direct": symmetric_memory.VARIANTS, NEW_RESULT: ("one-shot",)},
    ),
    **{
        name: OtherLibrary(partial(prepare_distributed, backend=backend))
        for name, backend in TORCH_BACKENDS.items()
    },
}
