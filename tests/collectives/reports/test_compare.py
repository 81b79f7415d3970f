import pytest

from collectives_runtime.errors import ArgumentError
from tests.support.cli import invoke


@pytest.mark.parametrize(
    ("time_us", "noise", "options", "verdict", "status"),
    [
        (10.4, 0.0, [], "same", 0),
        (10.6, 0.0, [], "slower", 1),
        (12.4, 0.1, [], "same", 0),
        (12.6, 0.1, [], "slower", 1),
        (19.0, 0.5, [], "noisy", 3),
        (12.0, 0.0, ["--tolerance", 25], "same", 0),
        (5.0, 0.0, [], "faster", 0),
    ],
)
def test_a_slowdown_counts_beyond_tolerance_and_noise(
    results_file, time_us, noise, options, verdict, status
):
    old = results_file("old", {"time_us": 10.0, "noise": noise})
    new = results_file("new", {"time_us": time_us, "noise": noise})
    result = invoke("compare", old, new, *options)
    (line,) = (line for line in result.output.splitlines() if "1 KiB" in line)
    assert verdict in line.split()
    assert result.exit_code == status


def test_rows_pair_by_what_was_asked_and_not_by_place_or_by_what_ran(results_file):
    small, large = {"bytes": 1024, "time_us": 10.0}, {"bytes": 4096, "time_us": 40.0}
    old = results_file("old", small, large, small | {"dtype": "int8", "time_us": 1.0})
    new = results_file("new", large | {"ran": "two-shot"}, small)
    result = invoke("compare", old, new)
    assert result.exit_code == 0
    assert "one-shot -> two-shot" in result.output
    assert "1 that only the old run" in result.output


def test_one_slowdown_is_not_hidden_by_gains_or_by_a_repeat(results_file):
    old = results_file("old", {}, {})
    new = results_file("new", {"time_us": 20.0}, {"time_us": 1.0})
    result = invoke("compare", old, new)
    assert result.exit_code == 1
    assert "Slower beyond the noise: 1 of 2" in result.output


def test_a_wrong_or_interrupted_run_fails_however_fast(results_file):
    old = results_file("old", {})
    assert (
        invoke("compare", old, results_file("wrong", {"time_us": 1.0, "wrong": 3})).exit_code == 1
    )
    assert invoke("compare", old, results_file("cut", {}, complete=False)).exit_code == 1


def test_one_pair_that_can_be_judged_decides_the_status(results_file):
    path = results_file("run", {"noise": 0.5}, {"bytes": 4096})
    assert invoke("compare", path, path).exit_code == 0


def test_runs_with_nothing_in_common_are_refused(results_file):
    with pytest.raises(ArgumentError, match="none in common"):
        invoke("compare", results_file("old", {"ranks": 2}), results_file("new", {"ranks": 4}))


def test_another_machine_is_pointed_out_and_names_stay_text(results_file):
    row = {"algorithm": "[/bold]:smile:"}
    old, new = results_file("old", row, device="A100"), results_file("new", row, device="H100")
    output = invoke("compare", old, new).output
    assert "differ in device: A100, then H100" in output
    assert "[/bold]:smile:" in output


@pytest.mark.parametrize("old_fields", [{"noise": 1.1}, {"core_wait": 0.5}])
def test_a_gain_within_the_margin_or_over_a_busy_run_is_no_gain(results_file, old_fields):
    old, new = results_file("old", old_fields), results_file("new", {"time_us": 4.6})
    output = invoke("compare", old, new).output
    assert ("noisy" in output, "faster" in output, "mean" in output) == (True, False, False)
    assert ("The old run: Warning: the host was busy" in output) == ("core_wait" in old_fields)


def test_it_is_said_when_only_one_run_was_tuned(results_file):
    note = "auto follows this machine's tuning profile; --untuned ignores it."
    plain, tuned = results_file("plain", {}), results_file("tuned", {}, notes=[note])
    assert "Only the new run was tuned" in invoke("compare", plain, tuned).output
    assert "Only the old run was tuned" in invoke("compare", tuned, plain).output
    assert "tuned" not in invoke("compare", tuned, tuned).output


def test_runs_that_look_alike_but_share_nothing_are_told_apart(results_file):
    old, new = (results_file(t, {"timing": t, "case": f"{t} case"}) for t in ("eager", "rewritten"))
    with pytest.raises(
        ArgumentError, match=r"in case: eager case, .* in timing: eager, then rewritten$"
    ):
        invoke("compare", old, new)


def test_a_dump_s_call_is_paired_however_often_a_step_makes_it(results_file):
    old, new = (results_file(n, {"shape": f"gather.3 float32[2,4] {n}"}) for n in ("x1", "x32"))
    assert "same" in invoke("compare", old, new).output
