"""Trains one small model with each framework, which picks its own back end, as one rank of a job.

    torchrun --nproc-per-node 2 -m tests.support.torch_frameworks RESULTS.json [PORT...]

Nothing here imports or names us. Each takes three steps on all rows, which the ranks share out.
Rank 0 writes how far the weights are from one process's, and how many calls we served. With the
ports of three stores, each framework starts its own process group.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

ON_CPUS = not torch.cuda.is_available()
STEPS = 3
ROWS = [{"x": x} for x in torch.randn(12, 4, generator=torch.Generator().manual_seed(0))]
SHARE = len(ROWS) // int(os.environ["WORLD_SIZE"])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}

    def training_step(self, batch):
        self.log("loss", loss := self(**batch)["loss"], sync_dist=True, batch_size=SHARE)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_accelerate(model, folder):
    accelerator = accelerate.Accelerator(cpu=ON_CPUS)
    model, optimizer, batches = accelerator.prepare(
        model, model.configure_optimizers(), DataLoader(ROWS, batch_size=SHARE)
    )
    for batch in [*batches] * STEPS:
        optimizer.zero_grad()
        accelerator.backward(loss := model(**batch)["loss"])
        optimizer.step()
        assert len(accelerator.gather(loss.detach()[None])) == accelerator.num_processes
    accelerator.wait_for_everyone()


def with_trainer(model, folder):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=ON_CPUS,
        max_steps=STEPS,
        per_device_train_batch_size=SHARE,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
    )
    transformers.Trainer(model, arguments, train_dataset=ROWS).train()


def with_lightning(model, folder):
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["WORLD_SIZE"]),
        plugins=TorchElasticEnvironment(),
        max_epochs=STEPS,
        default_root_dir=folder,
        logger=False,
    )
    trainer.fit(model, DataLoader(ROWS, batch_size=SHARE))


def our_calls():
    """Only if something else has loaded us."""
    if not (ours := sys.modules.get("collectives.torch")):
        return 0
    return sum(counter.calls for counter in ours.group_of().counters().values())


def alone():
    optimizer = (model := Model()).configure_optimizers()
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.stack([row["x"] for row in ROWS]))["loss"].backward()
        optimizer.step()
    return model.layer.weight


def main(path, *ports):
    results = {}
    for index, train in enumerate([with_accelerate, with_trainer, with_lightning]):
        if ports:
            os.environ["MASTER_PORT"] = ports[index]
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            dist.destroy_process_group() if index else None
        model, before = Model(), our_calls() if dist.is_initialized() else 0
        with tempfile.TemporaryDirectory() as folder:
            train(model, folder)
        results[train.__name__.removeprefix("with_")] = {
            "backend": dist.get_backend(),
            "our calls": our_calls() - before,
            "error": (model.layer.weight.cpu() - alone()).abs().max().item(),
        }
    if dist.get_rank() == 0:
        Path(path).write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
