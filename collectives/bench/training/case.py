"""Timing a step of DistributedDataParallel on each back end, with its gradients checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from collectives.bench.driver import Contender, Experiment, Prepared
from collectives.bench.harness.arrays import training_tensors
from collectives.bench.harness.job import Job
from collectives.bench.harness.process_groups import TORCH_BACKENDS, process_group
from collectives.bench.harness.timing import RoundSchedule, Subject
from collectives.bench.results.schema import TRAINING_STEP, Row, Skip
from collectives.bench.training.shape import TransformerShape

#: The same step with no communication, which no back end can beat.
ALONE = "alone"
ALGORITHMS = (*TORCH_BACKENDS, ALONE)


@dataclass(frozen=True)
class TrainingCase:
    name: str
    shapes: Sequence[TransformerShape]
    algorithms: Sequence[str]
    schedule: RoundSchedule

    @property
    def preferred_ranks(self) -> int | None:
        return None

    def check(self, job: Job) -> None:
        models = len(self.algorithms) + 1
        job.check_fits(self.name, [(s.label, s.least_bytes * models) for s in self.shapes])

    def steps(self) -> int:
        return len(self.shapes)

    def run(self, job: Job) -> Iterator[list[Row | Skip]]:
        for shape in self.shapes:
            columns = {
                "case": self.name,
                "collective": TRAINING_STEP,
                "shape": shape.label,
                "dtype": "float32",
            }
            yield Experiment(job, self.schedule, columns).measure(
                Contender(name, partial(_prepare, job, shape, name)) for name in self.algorithms
            )


def _prepare(job: Job, shape: TransformerShape, algorithm: str) -> Prepared:
    tensors, mine = training_tensors(job), [job.world.rank]
    from collectives.bench.training.transformer import Training

    backend = TORCH_BACKENDS.get(algorithm)
    training = Training(shape, tensors.device, mine, backend and process_group(job, backend))

    def count_wrong(draw: int, returned: list[Any]) -> int:
        reference = Training(shape, tensors.device, range(job.world.size) if backend else mine)
        while reference.steps < training.steps:
            reference.step()
        return training.count_wrong(reference)

    ran = f"DDP on {backend}" if backend else "no communication"
    columns = {"ran": ran, "bytes": training.gradient_bytes}
    # With the two steps before it, this one is past DDP's second layout of its buckets.
    return Prepared(Subject([training.step]), lambda: columns, count_wrong, checked_calls=1)
