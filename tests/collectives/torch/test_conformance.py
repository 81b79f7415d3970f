"""The distributed tests in PyTorch's own wheel pass on our back end."""

import json

import pytest

from tests.support.jobs import ROOT, run_job

pytest.importorskip("expecttest")
pytest.importorskip("torch")
from collectives.torch.releases import IS_BEFORE_2_14

#: Of those that pass on Gloo at 3 ranks on CPUs, by the start of their names.
LEFT_OUT = {
    "test_barrier_timeout_": "they look for the words of Gloo's own message",
    "test_get_backend": "it compares the back end's name with Gloo's",
    "test_monitored_barrier_": "they look for the words of Gloo's own message",
    "test_send_recv_any_source": "we refuse a receive from any source",
}
if not IS_BEFORE_2_14:
    LEFT_OUT["test_ddp_logging_data_cpu"] = "PyTorch logs every back end but its own as 'custom'"


@pytest.mark.parametrize(
    ("tested_as", "pattern", "least"),
    [("gloo", f"^(?!{'|'.join(LEFT_OUT)})", 99 + IS_BEFORE_2_14), ("mpi", "all_to_all", 12)],
    ids=["those for Gloo", "the all-to-all ones for MPI"],
)
def test_none_fails(tested_as, pattern, least, tmp_path):
    runner = ROOT / "tests/support/torch_conformance.py"
    arguments = "collectives", tested_as, tmp_path, pattern
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run_job(runner, 3, *arguments, launcher="bare", env=environment, timeout=400).check()
    verdicts = json.loads((tmp_path / "verdicts.json").read_text())
    ran = {name: verdict for name, verdict in verdicts.items() if verdict != "skipped"}
    assert ran == dict.fromkeys(ran, "passed")
    assert len(ran) >= least
