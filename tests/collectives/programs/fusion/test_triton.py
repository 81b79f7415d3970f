"""Generated kernels without a GPU: compiled for sm_90 and disassembled, or interpreted."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

from collectives.programs.array_type import BF16, DTYPES, F32, ArrayType
from collectives.programs.fusion.gemm_choice import tiled_plans
from collectives.programs.fusion.gpu.compiler import compile_kernel, compile_to_fit
from collectives.programs.fusion.gpu.source import kernel_source
from collectives.programs.ir import Computation, parameter
from tests.support import fusion_cases as cases
from tests.support.fusion_cases import Case, cast, dot, op, scaled

triton = pytest.importorskip("triton")
HOPPER = 90


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLECTIVES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def plan_of(case):
    (fusion,) = case.fusions()
    return fusion.attributes["plan"]


def machine_code(plan):
    with tempfile.NamedTemporaryFile(buffering=0) as cubin:
        cubin.write(compile_kernel(kernel_source(plan, HOPPER), HOPPER).cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
        return subprocess.check_output(command, text=True)


def product_plans(lhs, rhs, *, prologue=False):
    a, b = (parameter(ArrayType(dtype, (2048, 2048))) for dtype in (lhs, rhs))
    product = dot(op("floor", a) if prologue else a, cast(b, lhs))
    timed = tiled_plans(Computation([a, b], [op("ceil", product)]), 132)
    return [plan for _, plan in sorted(timed, key=lambda pair: pair[0])]


def test_kernels_match_numpy_in_tritons_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    subprocess.run([sys.executable, "-m", "tests.support.triton_interpreter"], check=True)


@pytest.mark.parametrize(
    "case",
    [
        cases.every_op("u16"),
        cases.every_op("bf16"),
        cases.every_op("f32", approximate=True),
        cases.random_graph(13),
        cases.reductions()["softmax"],
        cases.products()["batched, transposed (True, False)"],
    ],
    ids=["integers", "floats", "transcendentals", "random graph", "softmax", "batched product"],
)
def test_kernels_compile(case):
    assert "STG" in machine_code(plan_of(case))


def test_pointwise_ops_round_one_by_one_and_move_16_bytes_at_a_time():
    case = Case()
    x = case.summable(F32, (1 << 20,))
    code = machine_code(plan_of(case.giving(op("floor", op("add", scaled(x, 1.1), x)))))
    assert {"FMUL", "FADD", "FRND.FLOOR", "LDG.E.128", "STG.E.128"} <= set(code.split())
    assert "FFMA" not in code
    assert "FTZ" not in code


def test_float32_goes_to_tensor_cores_but_not_as_tf32():
    code = machine_code(product_plans(F32, F32)[0])
    assert "HGMMA" in code
    assert "TF32" not in code


def test_tma_loads_never_meet_a_prologue():
    assert "UTMALDG" in machine_code(product_plans(BF16, BF16)[0])
    plans = [replace(plan, tma=True) for plan in product_plans(BF16, BF16, prologue=True)]
    assert not any(kernel_source(plan, HOPPER).descriptors for plan in plans)
    assert "UTMALDG" not in machine_code(plans[0])


def test_operands_in_registers_are_not_in_flight_when_a_step_ends():
    code = machine_code(product_plans(BF16, DTYPES["s8"])[0])
    rest_of_the_step = code.rsplit("HGMMA", 1)[1].split(" BRA ")[0]
    assert re.search(r"WARPGROUP.DEPBAR.LE gsb0, 0x0\b", rest_of_the_step)


def test_a_product_shrinks_to_fit_an_older_gpu():
    plan = replace(product_plans(BF16, BF16)[0], stages=3, depth=64)
    source, compiled = compile_to_fit(plan, 80, 60 << 10)
    assert compiled.shared_bytes <= 60 << 10
    assert "range(0, 2048, 32)" in source.text
    assert not source.descriptors


def test_one_process_compiles_without_pytorch_and_the_others_need_no_triton(tmp_path):
    source = tmp_path / "source.pickle"
    source.write_bytes(pickle.dumps(kernel_source(plan_of(cases.every_op("pred")), HOPPER)))
    script = f"""
import pickle, sys
from collectives.programs.fusion.gpu.compiler import compile_kernel
cubin = compile_kernel(pickle.load(open({str(source)!r}, "rb")), {HOPPER}).cubin
print(len(cubin), cubin[1:4], sorted(sys.modules.keys() & {{"torch", "triton"}}))
"""

    def start():
        return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)

    racers = [process.communicate()[0].split(maxsplit=2) for process in (start(), start())]
    length, magic, imported = start().communicate()[0].split(maxsplit=2)
    assert (magic, imported) == ("b'ELF'", "[]\n")
    assert [racer[:2] for racer in racers] == [[length, magic]] * 2
    assert sorted(racer[2] for racer in racers) == ["['triton']\n", "[]\n"]
