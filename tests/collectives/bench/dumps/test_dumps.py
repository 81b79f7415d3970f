"""`collectives bench` on an HLO dump."""

import pytest

from collectives.bench.dumps.scaling import scaled, whole_bytes
from collectives.bench.errors import ConfigError
from collectives.programs.hlo.survey import distinct_collectives
from collectives.reports.files import read_run
from tests.support.cli import invoke
from tests.support.jobs import run_cli
from tests.support.programs import hlo

GROUPS = "channel_id=1, replica_groups=[2,64]<=[128], use_global_device_ids=true"
STATE = "(s32[], s32[], f32[4,6], s4[8])"
REDUCE = f"f32[4,6] all-reduce(x), {GROUPS}, to_apply=%sum"
INNER_LOOP = "while(tuple(zero, n, x, q)), condition=below, body=inner"


def loop_body(name, inside):
    return f"""{name} {{ p = {STATE} parameter(0) i = get-tuple-element(p), index=0
      n = get-tuple-element(p), index=1 x = get-tuple-element(p), index=2
      q = s4[8] get-tuple-element(p), index=3 zero = s32[] constant(0)
      {inside}
      ROOT t = tuple(add(i, s32[] constant(1)), n, x, q) }}
    """


def dump(limit="s32[] constant(5)", config=""):
    """Five trips of a loop around five trips of another, with no rank count."""
    blocks = f"""below {{ p = {STATE} parameter(0) i = get-tuple-element(p), index=0
      n = get-tuple-element(p), index=1 c = compare(i, n), direction=LT }}
    unused {{ x = f32[4,6] parameter(0) r = {REDUCE} }}
    {loop_body("inner", f"g = f32[4,384] all-gather(x), {GROUPS}, dimensions={{1}}")}
    {loop_body("outer", f"r = {REDUCE} w = {INNER_LOOP}")}
    """
    body = f"""
    x = f32[4,6] custom-call(), custom_call_target="unknown"
    limit = {limit}
    w2 = while(tuple(s32[] constant(0), limit, x, s4[8] parameter(0))), condition=below,
      body=outer{config}
    last = {REDUCE}
    s = (f32[4,6], u32[], token[]) send(x, after-all()), channel_id=2,
      frontend_attributes={{_xla_send_recv_source_target_pairs={{{{0,127}}}}}}
    """
    return hlo(body, "is_scheduled=true", blocks)


def counts(survey):
    return {x.kind: x.count for x in survey.collectives}


def test_collectives_count_once_for_each_trip_of_their_loops():
    survey = distinct_collectives(dump())
    assert (survey.ranks, survey.skipped, survey.uncounted) == (128, [], [])
    assert counts(survey) == {"all_reduce": 6, "all_gather": 25, "permute": 1}


@pytest.mark.parametrize(
    ("config", "trips", "uncounted"),
    [("", 1, ["w2", "w"]), (', backend_config={"known_trip_count":{"n":"7"}}', 7, ["w"])],
)
def test_a_loop_that_data_decides_counts_once_unless_xla_knows_better(config, trips, uncounted):
    survey = distinct_collectives(dump("s32[] parameter(1)", config))
    assert (counts(survey)["all_gather"], survey.uncounted) == (trips, uncounted)


def test_a_tuple_and_a_started_collective_are_one_call_each():
    body = """
    x = f32[4] parameter(0)
    both = (f32[4], f32[4]) all-reduce(x, x), to_apply=%sum
    s = (f32[4], f32[12]) all-gather-start(x), dimensions={0}
    g = f32[12] all-gather-done(s)
    """
    found = distinct_collectives(hlo(body, "is_scheduled=true")).collectives
    assert [(x.kind, x.shape, x.count) for x in found] == [
        ("all_reduce", (8,), 1),
        ("all_gather", (4,), 1),
    ]


@pytest.mark.parametrize(
    ("operation", "most_bytes", "shape", "nbytes"),
    [
        ("f32[4,4096] all-gather(x)", 1 << 30, (4, 1366), 65568),
        ("f32[4,4096] all-gather(x)", 4096, (4, 43), 2064),
        ("f32[4,1] reduce-scatter(x), to_apply=%sum", 1 << 30, (4, 66), 1056),
        ("f32[4,1] reduce-scatter(x), to_apply=%sum", 1, (1, 3), 12),
    ],
)
def test_scaling_keeps_the_size_that_fits_and_splits_evenly(operation, most_bytes, shape, nbytes):
    text = hlo(f"x = f32[4,64] parameter(0) y = {operation}, {GROUPS}, dimensions={{1}}", "a=b")
    (dumped,) = distinct_collectives(text).collectives
    fitted = scaled(dumped, 3, most_bytes)
    assert (fitted.groups, fitted.shape, whole_bytes(fitted)) == (((0, 1, 2),), shape, nbytes)


def test_a_dump_for_more_ranks_is_refused_before_any_starts(tmp_path):
    (path := tmp_path / "m.hlo").write_text(dump())
    with pytest.raises(ConfigError, match="is for 128 ranks, and this job has 2; add --scale"):
        invoke("bench", path, "-n", 2)


def test_a_scaled_dump_gives_one_table_and_a_marked_total(tmp_path):
    (path := tmp_path / "m.hlo").write_text(dump())
    flags = ["--scale", "-n", 2, "--iters", 2, "--backend", "host", "--json", tmp_path / "r.json"]
    printed = run_cli("bench", path, *flags).check().stdout
    results = read_run(tmp_path / "r.json")
    assert [(row.shape, row.ranks, row.wrong) for row in results.rows] == [
        ("r float32[4,6] x6, scaled", 2, 0),
        ("g float32[4,192] x25, scaled", 2, 0),
        ("s float32[4,6] x1, scaled", 2, 0),
    ]
    total = sum(row.time_us * calls for row, calls in zip(results.rows, (6, 25, 1), strict=True))
    assert results.run["step_us"] == {str(path): pytest.approx(total)}
    assert printed.count("time(us)") == 1
    assert f"Total for a step (scaled): {total / 1e3:,.3f} ms, for the 32 calls" in printed
