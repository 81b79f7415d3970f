"""Random calls have Gloo's results, and are refused where Gloo refuses them."""

from tests.support.jobs import ROOT, run_job


def test_every_form_of_every_call():
    script = ROOT / "tests/support/torch_random_calls.py"
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run_job(script, 3, 0, 400, launcher="bare", env=environment, timeout=200).check()
