import re

import numpy as np
import pytest

from collectives.bench.config.files import DEFAULT_FILE, read_files
from collectives.bench.config.keys import Overrides
from collectives.bench.errors import ConfigError
from collectives.bench.starting import common_backend, default_ranks
from collectives_runtime.errors import ArgumentError
from tests.support.jobs import ROOT

PLAIN = """\
collective: all_reduce
sizes: [1KiB, 1MiB]
dtype: float32
op: max
replica_groups: [[0, 1], [2, 3]]
algorithm: [auto, two-shot]
in_place: true
"""
MINIMAL = "collective: all_reduce\nsizes: 1K\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        path = tmp_path / "bench.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_files([path], Overrides(**overrides))

    return read


def test_every_key_reaches_the_workloads(read):
    (benchmark,) = read(PLAIN)
    assert benchmark.case.algorithms == ("auto", "two-shot")
    assert [workload.size for workload in benchmark.case.workloads] == [1024, 1 << 20]
    first = benchmark.case.workloads[0]
    assert (first.collective, first.dtype, first.options) == (
        "all_reduce",
        "float32",
        {"op": "max"},
    )
    assert (first.groups, first.in_place) == (((0, 1), (2, 3)), True)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        "---\n# größe\n" + PLAIN.replace("\n", "  # note\n\n"),
        re.sub(r":.*", lambda value: value[0].upper(), PLAIN),
        PLAIN.replace("all_reduce", "AllReduce").replace("float32", "float").replace("true", "Yes"),
        PLAIN.replace("1KiB, 1MiB", "'1024', \"1_048_576\"").replace("[0, 1]", "['0', '1']"),
        PLAIN.replace("[1KiB, 1MiB]", "{from: 1K, to: 1 MiB, factor: '1024'}"),
        PLAIN.replace("[[0, 1], [2, 3]]", "{{0,1},{2,3}}"),
        PLAIN.replace("max", "\uff4d\uff41\uff58"),
        PLAIN.replace("op: max", "<<: {op: max, dtype: int8}"),
        PLAIN.replace("op: max", "<<: [{<<: {op: max}}, {op: min}]"),
        PLAIN.replace("op: max", "<<: &itself {op: max, <<: *itself}"),
        PLAIN.replace("[1KiB, 1MiB]", "{<<: {from: 1K, to: 2K}, to: 1M, factor: 1024}"),
        PLAIN.replace("[[0, 1], [2, 3]]", '"[2,2]<=[4]"'),
        PLAIN.replace("[[0, 1], [2, 3]]", "\n  - [0, 1]\n  - [2, 3]"),
    ],
)
def test_the_same_file_saved_another_way_gives_the_same_run(read, content):
    assert read(content) == read(PLAIN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MINIMAL + "algoritm: auto\n", ":3: unknown key 'algoritm'; did you mean 'algorithm'?"),
        (MINIMAL + "sizes: 2K\n", ":3: repeated key 'sizes', first on line 2"),
        ("sizes: 1K\n", ":1: the key 'collective' is missing"),
        ("# nothing\n", ":1: the file is empty"),
        ("- all_reduce\n", ":1: expected lines of the form `key: value`"),
        ("collective: all_reduce\nsizes:\n  - 1K\n  - 4:8\n", ":4: sizes: '4:8' is not a size"),
        ("collective: all_reduce\nsizes: [1,024]\n", ":2: sizes: '024' is ambiguous"),
        ("collective: all_reduce\nsizes: []\n", ":2: sizes: the list is empty"),
        ("collective: all_reduce\nsizes:\n", ":2: sizes: the value is missing"),
        ("collective: all_reduce\nsizes: {from: 2K, to: 1K}\n", ":2: sizes: the first size, 2 KiB"),
        ("collective: all_reduce\nsizes: {from: 1, to: 9, factor: 1}\n", "at least 2, found '1'"),
        ("collective: all_redcue\nsizes: 1K\n", ":1: collective: unknown value 'all_redcue'; did"),
        (MINIMAL + "algorithm: one-shoot\n", ":3: algorithm: unknown algorithm 'one-shoot' (did"),
        (MINIMAL + "dtype: int8\nop: avg\n", ":4: op: op 'avg' is not defined on int8"),
        (MINIMAL + "rounds: true\n", ":3: rounds: expected a whole number"),
        (MINIMAL + "baseline: nccl\n", ":3: baseline: unknown value 'nccl'"),
        (MINIMAL + "baseline: tensor\n", ":3: baseline: unknown value 'tensor'"),
        (MINIMAL + "arrays: tensors\n", ":3: arrays: unknown value 'tensors'; did you mean"),
        (MINIMAL + "replica_groups: [0, 1]\n", ":3: replica_groups: expected a list of lists"),
        (MINIMAL + "replica_groups: [[0], [0]]\n", "list 0 more than once"),
        (MINIMAL + "replica_groups: [2,2]<=[4]\n", 'in quotes: "[2,2]<=[4]"'),
        (MINIMAL + "format: 2\n", ":3: format: this release reads format 1, not 2"),
        (MINIMAL + "name: a\ncases: [{}, {}]\n", "2 cases are called 'a'"),
        ("collective: all_reduce\nsizes:\n\t- 1K\n", ":3: not valid YAML"),
        (MINIMAL.replace(" ", "\xa0", 1), "followed by a no-break space"),
        (MINIMAL + 'name: "\\UFFFFFFFF"\n', ":3: not valid YAML: found an escape or a number"),
        (MINIMAL + 'name: "\\U00110000"\n', ":3: not valid YAML: found an escape or a number"),
        (MINIMAL + 'name: "C:\\Users"\n', "holds a backslash in single quotes"),
        (f"```yaml\n{MINIMAL}```\n", "Markdown's code fence"),
        (MINIMAL + "<<: text\n", ":3: expected lines of the form `key: value`"),
        (MINIMAL + "<<: {op: min, op: max}\n", ":3: repeated key 'op'"),
        ("collective: reduce\nsizes: {from: 1, to: 16,384}\n", "without a thousands separator"),
        (MINIMAL.encode() + b"# gr\xf6\xdfe\n", "save the file as UTF-8"),
        (MINIMAL + "arrays: list of 0\n", ":3: arrays: 'list of 0' needs a number of arrays"),
        (MINIMAL + "counts: [1, 2]\n", ":3: counts: unknown value '1'; choose from even, uneven"),
        (MINIMAL + "tokens: 0\n", ":3: tokens: expected a whole number of at least 1"),
    ],
)
def test_a_bad_file_gets_line_and_cause(read, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(content)


def test_a_case_merges_another_over_the_defaults(read):
    cases = "cases:\n  - &a {name: a, sizes: 2K, dtype: int8}\n  - {<<: *a, name: b, dtype: half}\n"
    _, second = read(MINIMAL + cases)
    assert second.case.name == "b"
    assert [(w.dtype, w.size) for w in second.case.workloads] == [("float16", 2048)]


def test_merges_that_double_at_each_level_are_read_once(read):
    levels = (f"&m{n + 1} {{<<: [*m{n}, *m{n}]}}" for n in range(60))
    assert read(f"<<: [&m0 {{op: max}}, {', '.join(levels)}]\n{MINIMAL}") == read(
        MINIMAL + "op: max\n"
    )


@pytest.mark.parametrize(
    ("written", "named", "sizes"),
    [
        ("[16,384]", "16,384", [16, 384]),
        ("[8, 32,768,65,536]", "32,768", [8, 32, 768, 65, 536]),
        ("[1,500 KB]", "1,500 KB", [1, 500_000]),
    ],
)
def test_what_may_be_a_thousands_separator_is_read_with_one_warning(read, written, named, sizes):
    with pytest.warns(UserWarning, match=f":2: sizes: {named} is read as two values") as warned:
        (benchmark,) = read(f"collective: broadcast\nsizes: {written}\n")
    assert ([w.size for w in benchmark.case.workloads], len(warned)) == (sizes, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("written", ["[16, 384]", "[16,1024]", "[1K,512K]", "['16','384']"])
def test_sizes_that_are_plainly_two_get_no_warning(read, written):
    (benchmark,) = read(f"collective: broadcast\nsizes: {written}\n")
    assert len(benchmark.case.workloads) == 2


def test_cases_take_their_defaults_from_the_top(read):
    first, second = read(MINIMAL + "cases:\n  - dtype: int8\n  - {name: big, sizes: 1M}\n")
    assert (first.case.name, second.case.name) == ("bench 1", "big")
    assert [(w.dtype, w.size) for w in first.case.workloads] == [("int8", 1024)]
    assert [(w.dtype, w.size) for w in second.case.workloads] == [("float32", 1 << 20)]


@pytest.mark.parametrize(
    ("baseline", "together"),
    [("Ordinary", [("ordinary", "tensor")]), ("auto", [("ordinary",), ("tensor",)])],
)
def test_kinds_of_array_take_turns_when_one_is_the_baseline(read, baseline, together):
    (benchmark,) = read(MINIMAL + f"arrays: [ordinary, tensor]\nbaseline: {baseline}\n")
    assert [workload.arrays for workload in benchmark.case.workloads] == together


def test_the_kernels_of_uneven_calls_and_of_messages_can_be_named(read):
    (benchmark,) = read(MINIMAL + "algorithm: [ragged@8x256, pull, Peer Memory]\n")
    assert benchmark.case.algorithms == ("ragged@8x256", "pull", "peer-memory")


def test_operators_multiply_only_the_collectives_that_reduce(read):
    (benchmark,) = read("collective: [all_reduce, all_gather]\nsizes: 1K\nop: [min, max]\n")
    assert [(w.collective, w.options) for w in benchmark.case.workloads] == [
        ("all_reduce", {"op": "min"}),
        ("all_reduce", {"op": "max"}),
        ("all_gather", {}),
    ]


@pytest.mark.parametrize(
    ("written", "flags", "sizes"),
    [
        ("[64, 100, 512]", {"first": 8, "last": 32}, [8, 16, 32]),
        ("[64, 100, 512]", {"last": 200}, [64, 100]),
        ("[64, 100, 512]", {"last": 16}, [16]),
        ("[64, 100, 512]", {"first": 1024}, [1024]),
        ("[64, 100, 512]", {"factor": 8}, [64, 512]),
        ("{from: 4, to: 16, factor: 4}", {"last": 256}, [4, 16, 64, 256]),
    ],
)
def test_flags_override_sizes(read, written, flags, sizes):
    (benchmark,) = read(f"collective: broadcast\nsizes: {written}\n", **flags)
    assert [workload.size for workload in benchmark.case.workloads] == sizes


def test_flags_override_type_operator_and_counts(read):
    (benchmark,) = read(PLAIN + "warmup: 9\n", dtype=np.dtype("int8"), op="or", warmup=0, calls=4)
    first = benchmark.case.workloads[0]
    assert (first.dtype, first.options) == ("int8", {"op": "or"})
    assert (first.schedule.warmup, first.schedule.calls) == (0, 4)


def test_a_flag_that_cannot_apply_is_refused_and_no_line_is_blamed(read):
    with pytest.raises(ConfigError, match="do not apply to programs"):
        read("programs: [{program: softmax, shape: 2x2}]\n", dtype=np.dtype("float16"))
    with pytest.raises(ArgumentError, match=r"^op 'xor' is not defined on float32"):
        read(MINIMAL, op="xor")


def test_a_file_says_how_many_ranks_to_start(read):
    texts = [MINIMAL, PLAIN, MINIMAL + "ranks: [3, 6]\n"]
    assert [default_ranks(read(text), "host") for text in texts] == [2, 4, 3]


def test_one_run_has_one_back_end(read):
    assert common_backend(read(MINIMAL + "cases: [{backend: host}, {}]\n")) == "host"
    with pytest.raises(ConfigError, match="bench 1 is for host and bench 2 is for cuda"):
        common_backend(read(MINIMAL + "cases: [{backend: host}, {backend: cuda}]\n"))


def test_the_shipped_files_and_the_manual_s_example_are_valid(read):
    shipped = read_files([DEFAULT_FILE, *(ROOT / "configs").glob("*.yaml")], Overrides())
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/benchmarks.md").read_text(), re.S)
    assert all(benchmark.case.length() > 0 for benchmark in [*shipped, *read(example[1])])


def test_the_first_benchmarks_that_people_run_rewrite_their_inputs():
    for benchmark in read_files([DEFAULT_FILE, ROOT / "configs/quickstart.yaml"], Overrides()):
        assert {workload.schedule.timing for workload in benchmark.case.workloads} == {"rewritten"}


def test_the_acceptance_files_and_the_manual_s_example_have_floors(read):
    shipped = read_files(sorted((ROOT / "configs").glob("acceptance*.yaml")), Overrides())
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/acceptance.md").read_text(), re.S)
    found = [(each.backend, bool(each.floors)) for each in [*shipped, *read(example[1])]]
    assert found == [("host", True), ("cuda", True), ("auto", True), ("auto", True)]
