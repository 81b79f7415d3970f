"""HLO that JAX on a CPU never prints, and text that must be refused."""

import random
import re

import numpy as np
import pytest

import collectives as cc
from collectives.programs.hlo.survey import distinct_collectives
from collectives.programs.interpreter import interpret
from tests.support.programs import hlo

GPU_DUMP = hlo(
    """
    %x = f32[2]{0} parameter(0), metadata={op_name="a}[,\\"b" source_file="//c/*d"}
    %ars = f32[2]{0} all-reduce-start(f32[2]{0} %x), channel_id=1, replica_groups=[1,2]<=[2],
      use_global_device_ids=true, to_apply=%sum, backend_config={"collective":{"is_sync":false}}
    %ags = (f32[2]{0}, f32[4]{0:S(1)}) all-gather-start(%x), channel_id=2, dimensions={0},
      replica_groups={{1,0}}, use_global_device_ids=true
    %cps = (f32[2], f32[2], u32[], u32[]) collective-permute-start(%x), channel_id=3,
      source_target_pairs={{0,1}}
    %rss = ((f32[2]), f32[1]) reduce-scatter-start(%x), channel_id=4, replica_groups={{0,1}},
      use_global_device_ids=true, dimensions={0}, to_apply=%sum
    %as = ((f32[2]), f32[2]) async-start(%x), calls=%exchange
    %ar = f32[2]{0} all-reduce-done(%ars)
    %ag = f32[4]{0} all-gather-done(%ags)
    %cp = f32[2]{0} collective-permute-done(%cps)
    %rs = f32[1]{0} reduce-scatter-done(%rss)
    %a = f32[2]{0} async-done(%as)
    %b = f32[2]{0} collective-broadcast(%x), channel_id=6, replica_groups={{1}}
    ROOT %t = (f32[2], f32[4], f32[2], f32[1], f32[2], /*index=5*/f32[2])
      tuple(%ar, %ag, %cp, %rs, %a, /*index=5*/%b)
    """,
    before="""%exchange (p: f32[2]) -> f32[2] {
      %p = f32[2]{0} parameter(0)
      ROOT %e = f32[2]{0} all-to-all(%p), channel_id=5, replica_groups={{0,1}}, dimensions={0}
    }
    """,
)


def results(text, *arguments_by_rank):
    """As lists; the same for the text, for what we print of it, and on ranks."""
    program = cc.Program.from_hlo(text)
    arguments = [[np.float32(x) for x in given] for given in arguments_by_rank]
    runs = [interpret(p, arguments) for p in (program, cc.Program.from_hlo(str(program)))]
    runs.append(cc.simulate(lambda g: g.compile(program)(*arguments[g.rank]), len(arguments)))
    first, *others = [[[x.tolist() for x in by_rank] for by_rank in run] for run in runs]
    assert others == [first, first]
    return first


def test_start_and_done_pairs():
    assert results(GPU_DUMP, [[1, 2]], [[10, 20]]) == [
        [[11, 22], [10, 20, 1, 2], [0, 0], [11], [1, 10], [0, 0]],
        [[11, 22], [10, 20, 1, 2], [1, 2], [22], [2, 20], [10, 20]],
    ]


def test_a_started_op_is_a_tuple_like_any_other():
    body = """
    x = f32[2] parameter(0)
    both = (f32[1], s32[]) constant(({7}, 1))
    u = f32[1] get-tuple-element(both), index=0
    i = s32[] get-tuple-element(both), index=1
    p = (f32[2], f32[2], u32[]) collective-permute-start(x), channel_id=1,
      source_target_pairs={{0,1}}
    held = (f32[2], f32[2], u32[]) opt-barrier(p)
    sent = f32[2] get-tuple-element(held), index=0
    received = f32[2] collective-permute-done(held)
    c = (f32[2], f32[2], u32[]) copy-start(received)
    copied = f32[2] copy-done(c)
    d = ((f32[2], f32[1], s32[]), f32[2]) dynamic-update-slice-start(copied, u, i)
    updated = f32[2] dynamic-update-slice-done(d)
    ROOT t = (f32[2], f32[2]) tuple(sent, updated)
    """
    assert results(hlo(body), [[1, 2]], [[3, 4]]) == [[[1, 2], [0, 7]], [[3, 4], [1, 7]]]


def test_fma_rounds_once_and_reduce_precision_takes_any_format():
    body = """
    x = f32[1] parameter(0)
    minus = f32[1] constant({-16785408})
    fused = f32[1] fma(x, x, minus)
    y = f32[6] constant({1.0625, 1.1875, 247, 248, -0.015, 0.015625})
    rounded = f32[6] reduce-precision(y), exponent_bits=4, mantissa_bits=3
    ROOT t = (f32[1], f32[6]) tuple(fused, rounded)
    """
    assert results(hlo(body, "num_partitions=1"), [[4097]]) == [
        [[1], [1, 1.25, 240, np.inf, 0, 0.015625]]
    ]


def test_group_modes_with_replicas_and_partitions():
    body = """
    x = f32[1] parameter(0)
    r = u32[] replica-id()
    p = u32[] partition-id()
    replicas = f32[2] all-gather(x), replica_groups={}, dimensions={0}
    both = f32[6] all-gather(x), channel_id=1, replica_groups={{1,0}}, dimensions={0}
    along = f32[1] collective-permute(x), channel_id=2, source_target_pairs={{0,2},{2,1}}
    across = f32[1] collective-permute(x), source_target_pairs={{0,1}}
    again = f32[6] all-gather(along), channel_id=1, replica_groups={{0,1}}, dimensions={0}
    by_replica = f32[1] dynamic-slice(again, r), dynamic_slice_sizes={1}
    ROOT t = (u32[], u32[], f32[2], f32[6], f32[1], f32[1], f32[1])
      tuple(r, p, replicas, both, along, across, by_replica)
    """
    by_rank = results(hlo(body, "replica_count=2, num_partitions=3"), *[[[r]] for r in range(6)])
    assert by_rank[4] == [1, 1, [1, 4], [3, 4, 5, 0, 1, 2], [5], [1], [2]]
    assert by_rank[2] == [0, 2, [2, 5], [3, 4, 5, 0, 1, 2], [0], [0], [0]]


def test_collectives_reduce_with_any_function():
    larger_magnitude = """%larger {
      a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] abs(a) d = f32[] abs(b)
      first = pred[] compare(c, d), direction=GE
      ROOT e = f32[] select(first, a, b)
    }
    """
    common = "channel_id=1, replica_groups={{1,0}}, use_global_device_ids=true, to_apply=%larger"
    body = f"""
    x = f32[2] parameter(0)
    whole = f32[2] all-reduce(x), {common}
    piece = f32[1] reduce-scatter(x), dimensions={{0}}, {common}
    ROOT t = (f32[2], f32[1]) tuple(whole, piece)
    """
    got = results(hlo(body, before=larger_magnitude), [[-5, 1]], [[2, -3]])
    assert got == [[[-5, -3], [-3]], [[-5, -3], [-5]]]


def test_bitcast_follows_layouts_and_starts_clamp():
    body = """
    x = f32[2,3]{1,0} parameter(0)
    turned = f32[3,2]{0,1} bitcast(x)
    flat = f32[6]{0} bitcast(turned)
    minus = s32[] constant(-1)
    wrapped = u32[] convert(minus)
    low = f32[2] dynamic-slice(flat, minus), dynamic_slice_sizes={2}
    high = f32[2] dynamic-slice(flat, wrapped), dynamic_slice_sizes={2}
    ROOT t = (f32[3,2], (f32[2], f32[2])) tuple(turned, low, high)
    """
    assert results(hlo(body, "is_scheduled=true"), [[[0, 1, 2], [3, 4, 5]]]) == [
        [[[0, 3], [1, 4], [2, 5]], [0, 1], [4, 5]]
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = f32[4] cholesky(x)", "op cholesky is not supported; compute it outside"),
        ('y = f32[4] custom-call(x), custom_call_target="foo"', 'custom-call "foo" is not supp'),
        ('y = f32[4] custom-call(x), custom_call_target="Sharding"', "not partitioned yet"),
        ('y = f32[4] custom-call(x), custom_call_target="__cublas$gemm"', "JAX's CPU devices"),
        ("y = f32[20] constant({...})", "left out.*as an argument"),
        ("y = f32[3] constant({1, 2})", "cannot be made of 2 numbers"),
        ("y = s8[] constant(300)", "malformed"),
        ("y = f32[5] negate(x)", r"declared as f32\[5\], but this negate gives f32\[4\]"),
        ("y = f32[4] add(x, z)", "operand %z is not defined"),
        ("y = f32[4] add(x)", "takes 2 operands"),
        ("y = f32[4] not(x)", "not defined on f32"),
        ("y = s4[4] convert(x)", "element type s4"),
        ("y = f32[<=4] negate(x)", "no fixed size"),
        ("y = f32[5] slice(x), slice={[0:5]}", "not within 4"),
        ("y = f32[4] transpose(x)", "needs the attribute dimensions="),
        ("y = f32[4] fusion(x), calls=%nowhere", "no computation is called %nowhere"),
        ("y = f32[4] fusion(x), calls=%main", "nest deeper than 64 levels, or are recursive"),
        ("y = f32[4] parameter(2)", None),
        ("x = f32[4] negate(x)", "defined twice"),
        ("y = f32[4] all-reduce(x), replica_groups={{0,0}}, to_apply=%sum", "more than once"),
        ("y = f32[4] all-to-all(x), channel_id=1, replica_groups={{0}}", "list 1 of the module's"),
        ("y = f32[4] collective-permute(x), channel_id=1, source_target_pairs={{0,2}}", "name 2"),
        ("y = f32[4] all-reduce(x), replica_group={{0}}, to_apply=%sum", "write replica_groups="),
        ("y = f32[4] all-reduce(x), use_global_device_ids=True, to_apply=%sum", "true or false"),
        ("y = (f32[1], s32[1]) topk(x), k=1, largets=false", "largets= and no largest="),
        ("y = f32[4] reverse(x), dimensions={0}, dimensions={}", "dimensions= is given twice"),
        ("y = f32[2,3] constant({{1, 2}, {3, 4}, {5, 6}})", r"do not nest as f32\[2,3\]"),
        ("y = f32[2,2] constant({{1}, {2, 3, 4}})", "do not nest"),
        (f"y = f32[{2**61}] iota(), iota_dimension=0", "larger than any array"),
        (f"y = f32[{'1,' * 64}4] reshape(x)", "at most 64 dimensions"),
        (f"y = {'(' * 99}f32[]{')' * 99} tuple()", "nest deeper"),
    ],
)
def test_a_bad_instruction_is_refused_at_its_line(line, message):
    expected = f"HLO line 5: .*{message}" if message else "HLO line 4: number the parameters"
    with pytest.raises(cc.ArgumentError, match=expected):
        cc.Program.from_hlo(hlo(f"x = f32[4] parameter(0)\n{line}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmodule @jit_f {\n func.func public @main", "line 2: this is StableHLO.*compile"),
        ("", "line 1: HLO text starts with 'HloModule"),
        (b"HloModule m", "must be text, not bytes"),
        ("HloModule m, num_partitions=0", "from 1 to"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(cc.ArgumentError, match=message):
        cc.Program.from_hlo(text)


def test_text_that_is_cut_off_anywhere_says_so():
    # Without this, text that ends after any computation is a whole module.
    dump = GPU_DUMP.replace("\n", ", entry_computation_layout={(f32[2]{0}, s8[])->()}\n", 1)
    for end in range(dump.index("\n"), len(dump.rstrip())):
        with pytest.raises(cc.ArgumentError, match=r"HLO line \d+: .*cut off"):
            cc.Program.from_hlo(dump[:end])


def test_damaged_text_is_read_or_refused_with_its_line():
    rng, words, refused = random.Random(0), re.split(r"(\W)", GPU_DUMP), 0
    for _ in range(400):
        damaged = list(words)
        damaged[rng.randrange(len(words))] = rng.choice([*words, "-1", "99", ""])
        try:
            cc.Program.from_hlo("".join(damaged))
        except cc.ArgumentError as error:
            assert str(error).startswith("HLO line ")
            refused += 1
    assert refused > 100


def test_calls_that_double_at_each_level_are_refused_without_being_expanded():
    blocks = "f0 { p = f32[] parameter(0) }\n"
    for level in range(1, 40):
        call = f"f32[] call(p), to_apply=f{level - 1}\n"
        blocks += f"f{level} {{ p = f32[] parameter(0) a = {call} b = {call} }}\n"
    with pytest.raises(cc.ArgumentError, match="over 2,000,000 instructions"):
        cc.Program.from_hlo(
            hlo("p = f32[] parameter(0) a = f32[] call(p), to_apply=f39", before=blocks)
        )


def test_a_chain_far_longer_than_the_recursion_limit():
    chain = "\n".join(f"v{n + 1} = f32[1] add(v{n}, v0)" for n in range(2500))
    program = cc.Program.from_hlo(hlo(f"v0 = f32[1] parameter(0)\n{chain}", "num_partitions=1"))
    assert cc.simulate(lambda g: g.compile(program)(np.float32([1]))[0].item(), 1) == [2501]


def test_the_survey_lists_collectives_among_unsupported_ops():
    reduce = "all-reduce(y), channel_id=1, replica_groups={{1,0}}, use_global_device_ids=true"
    body = f"""
    x = s4[8] parameter(0)
    y = f32[3,2] custom-call(x), custom_call_target="unknown"
    a = f32[3,2] {reduce}, to_apply=%sum
    b = f32[3,2] {reduce}, to_apply=%sum
    c = s4[16] all-gather(x), channel_id=1, dimensions={{0}}
    """
    survey = distinct_collectives(hlo(body))
    ranks, (found,), (skipped,) = survey.ranks, survey.collectives, survey.skipped
    assert (ranks, found.kind, found.shape, found.count) == (2, "all_reduce", (3, 2), 2)
    assert (found.groups, found.options) == (((1, 0),), {"op": "sum"})
    assert "line 8" in skipped


@pytest.mark.parametrize("read", [cc.Program.from_hlo, distinct_collectives])
@pytest.mark.parametrize("width", [2, 3000])
def test_tuples_that_multiply_are_refused_before_they_are_built(monkeypatch, read, width):
    monkeypatch.setattr("collectives.programs.hlo.reader.MAX_TUPLE_ARRAYS", 10_000)
    lines = [f"t{i + 1} = tuple({f't{i},' * width})" for i in range(40)]
    with pytest.raises(cc.ArgumentError, match="hold over 10,000 arrays"):
        read(hlo("\n".join(["t0 = f32[] parameter(0)", *lines])))


def test_a_scalar_beside_the_arrays_of_a_collective_passes_through():
    groups = "channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true, dimensions={0}"
    text = hlo(f"""
        x = f32[2] parameter(0)
        order = f32[] constant(7)
        cut = (f32[1], f32[]) reduce-scatter(x, order), {groups}, to_apply=%sum
        joined = (f32[], f32[4]) all-gather(order, x), {groups}
        ROOT both = tuple(cut, joined)""")
    assert results(text, [[1, 2]], [[10, 20]])[1] == [[22], 7, 7, [1, 2, 10, 20]]
    with pytest.raises(cc.ArgumentError, match="a scalar has no dimension"):
        cc.Program.from_hlo(text.replace("(order, x)", "(order, order)"))
