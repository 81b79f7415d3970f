"""Runs the self-test as a job of its own, so that a crash or a hang becomes a finding."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from collectives.doctor.findings import Finding
from collectives.launch import prepared_job
from collectives.launch.processes import TIMED_OUT, deferred_signals, supervise
from collectives_runtime.bootstrap.launchers import is_torchrun, read_number
from collectives_runtime.bootstrap.mpi.startup import load_mpi

_OUTPUT_LINES = 20
# Beyond a wait's own deadline, whose report says more than ours could.
_START_AND_COMPILE_SECONDS = 60


def is_first_rank() -> bool:
    return (read_number("RANK") if is_torchrun() else load_mpi().COMM_WORLD.rank) == 0


def check_in_new_job(ranks: int, timeout: float, launcher: str) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as directory:
        findings, log = Path(directory, "findings"), Path(directory, "log")
        findings.touch()
        arguments = ["-m", __name__, str(findings), str(timeout)]
        seconds = timeout + _START_AND_COMPILE_SECONDS
        with (
            deferred_signals() as signals,
            prepared_job(ranks, arguments, launcher=launcher) as job,
            log.open("w") as output,
        ):
            environment = os.environ | job.environment
            status = supervise(job.command, environment, signals, output=output, seconds=seconds)
        if signals:
            raise SystemExit(status)
        yield from (Finding(**json.loads(line)) for line in findings.read_text().splitlines())
        last_lines = log.read_text(errors="replace").strip().splitlines()[-_OUTPUT_LINES:]

    if status:
        end = f"hung for {seconds:g} s" if status == TIMED_OUT else f"failed with status {status}"
        ring_test = f"collectives run -n {ranks} -m mpi4py.bench ringtest"
        try_mpi = f"see whether MPI alone works: `{ring_test}`; if it does, "
        yield Finding(
            "problem",
            "Self-test",
            "\n".join([f"a job of {ranks} ranks {end}", *last_lines]),
            f"{try_mpi if launcher == 'mpirun' else ''}run doctor again with NCCL_DEBUG=WARN",
        )
    elif last_lines:
        yield Finding("note", "Job's output", "\n".join(last_lines))


def _record_findings(path: Path, timeout: float) -> None:
    from collectives.doctor.self_test import check_job

    for finding in check_job(timeout):
        if is_first_rank():
            with path.open("a") as file:
                print(json.dumps(asdict(finding)), file=file)


if __name__ == "__main__":
    _record_findings(Path(sys.argv[1]), float(sys.argv[2]))
