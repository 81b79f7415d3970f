"""One rank's forward and backward pass, under each kind of parallelism."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from collectives.bench.harness.process_groups import FAKE
from collectives.bench.training.blocks import ExpertBlock, MlpBlock, TensorParallelBlock
from collectives.bench.training.shapes import MICROBATCHES, REPLICAS, MlpShape
from collectives_runtime.ops.replica_groups import Groups

#: Gives this rank's process group among these. Collective.
GroupAmong = Callable[[Groups], dist.ProcessGroup]


class Step:
    """The weights never change, so the gradients depend only on what was loaded."""

    model: nn.Module
    #: Whether the ranks work on one batch, and not each on its own.
    shares_batch = False

    def __init__(self, shape: MlpShape, device: torch.device, group_among: GroupAmong) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.shape, self.device, self.group_among = shape, device, group_among
        self.group = group_among((tuple(range(self.ranks)),))
        self.is_alone = dist.get_backend(self.group) == FAKE
        self.random = torch.Generator(device)
        dtype = getattr(torch, shape.dtype.name)
        self.batch = torch.empty(shape.tokens, shape.width, dtype=dtype, device=device)
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def stack(self, block: Callable[[int], MlpBlock], seed: int, stages: int = 1) -> nn.Sequential:
        torch.manual_seed(seed)
        with self.device:
            blocks = [block(self.shape.width) for _ in range(self.shape.layers // stages)]
        return nn.Sequential(*blocks).to(self.batch.dtype)

    def load(self, draw: int) -> None:
        owner = 0 if self.shares_batch else self.rank
        self.random.manual_seed(draw * self.ranks + owner)
        # Batches of one scale have such similar gradients that one could pass for their mean.
        self.batch.normal_(std=1 + owner, generator=self.random)

    def run(self) -> None:
        self.model.zero_grad()
        _loss(self.model(self.batch)).backward()


def _loss(output: Tensor) -> Tensor:
    return output.float().square().mean()


class Ddp(Step):
    def build(self) -> None:
        model = nn.parallel.DistributedDataParallel(
            self.stack(MlpBlock, 0), process_group=self.group
        )
        if self.is_alone:
            model.register_comm_hook(None, noop_hook)
        self.model = model


class Fsdp(Step):
    def build(self) -> None:
        self.model, mesh = self.stack(MlpBlock, 0), self.mesh()
        for module in (*self.model.children(), self.model):
            fully_shard(module, mesh=mesh)

    def mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self.group, self.device.type)


class Hsdp(Fsdp):
    def mesh(self) -> DeviceMesh:
        grid = torch.arange(self.ranks).view(REPLICAS, -1)
        groups = [self.group_among(tuple(map(tuple, rows.tolist()))) for rows in (grid.T, grid)]
        names = ("replicate", "shard")
        return DeviceMesh.from_group(groups, self.device.type, mesh=grid, mesh_dim_names=names)


class TensorParallel(Step):
    shares_batch = True

    def build(self) -> None:
        self.model = self.stack(partial(TensorParallelBlock, group=self.group), self.rank)


class Pipeline(Step):
    shares_batch = True

    def build(self) -> None:
        self.model = self.stack(MlpBlock, self.rank, stages=self.ranks)
        if not self.is_alone:
            stage = PipelineStage(self.model, self.rank, self.ranks, self.device, group=self.group)
            self._schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)

    def run(self) -> None:
        self.model.zero_grad()
        if self.is_alone:  # A stage learns its shapes from messages, so no schedule can run.
            for microbatch in self.batch.chunk(MICROBATCHES):
                self.model(microbatch.detach().requires_grad_(self.rank > 0)).backward(microbatch)
        elif self.rank == 0:
            self._schedule.step(self.batch)
        else:
            self._schedule.step(target=self.batch if self.rank == self.ranks - 1 else None)


class Experts(Step):
    def build(self) -> None:
        group = None if self.is_alone else self.group
        block = partial(ExpertBlock, ranks=self.ranks, group=group, random=self.random)
        self.model = self.stack(block, self.rank)

    def run(self) -> None:
        # cuBLAS takes long over a shape that is new to the process, and the back end that ran
        # first would pay for all. So the counts change with every layer, and not with the step.
        self.random.manual_seed(self.random.initial_seed())
        super().run()


STEPS: dict[str, type[Step]] = {
    "ddp": Ddp,
    "fsdp2": Fsdp,
    "hsdp": Hsdp,
    "tensor": TensorParallel,
    "pipeline": Pipeline,
    "experts": Experts,
}
