"""Timing a language model's step under DDP on each back end, with its gradients checked."""

from functools import partial
from typing import Any

from collectives.bench.case import ProblemCase
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.driver import Contender, Experiment, Prepared
from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.job import Job
from collectives.bench.harness.process_groups import ALONE, TORCH_BACKENDS, process_group
from collectives.bench.harness.timing import Subject
from collectives.bench.results.schema import TRAINING_STEP, Outcomes
from collectives.bench.training.shapes import HEAD_WIDTH, TransformerShape


class LanguageModelCase(ProblemCase[TransformerShape]):
    collective = TRAINING_STEP
    case_keys, required_keys = ("calls",), ("layers", "width", "batch", "tokens")
    parse_algorithm = choice((*TORCH_BACKENDS, ALONE))
    usual_algorithms = ("dist-collectives", "dist-gloo")

    @staticmethod
    def read_problems(entry: YamlSection) -> list[TransformerShape]:
        sizes = {key: entry.value(key, integer(1), 0) for key in ("layers", "batch", "tokens")}
        return [TransformerShape(width=entry.value("width", integer(1, HEAD_WIDTH), 0), **sizes)]

    def check(self, job: Job) -> None:
        models = len(self.algorithms) + 1
        job.check_fits(self.name, [(s.label, s.least_bytes * models) for s in self.problems])

    def measure(self, job: Job, problem: TransformerShape) -> Outcomes:
        # Only a model that has been built knows its bytes.
        return Experiment(job, self.schedule, self.columns(problem, nbytes=0)).measure(
            Contender(name, partial(_prepare, job, problem, name)) for name in self.algorithms
        )


def _prepare(job: Job, shape: TransformerShape, algorithm: str) -> Prepared:
    tensors, mine = torch_tensors(job), [job.world.rank]
    from collectives.bench.training import gradients
    from collectives.bench.training.transformer import Training

    backend = TORCH_BACKENDS.get(algorithm)
    training = Training(shape, tensors.device, mine, backend and process_group(job, backend))

    def count_wrong(draw: int, returned: list[Any]) -> int:
        reference = Training(shape, tensors.device, range(job.world.size) if backend else mine)
        while reference.steps < training.steps:
            reference.step()
        return gradients.count_wrong(training.model, reference.model)

    ran = f"DDP on {backend}" if backend else "no communication"
    columns = {"ran": ran, "bytes": sum(each.nbytes for each in training.model.parameters())}
    # With the two steps before it, this one is past DDP's second layout of its buckets.
    return Prepared(Subject([training.step]), lambda: columns, count_wrong, checked_calls=1)
