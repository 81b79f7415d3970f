"""An epilogue as the macros that sources/rows.cuh expands. ops/pointwise.py says what each op must
give."""

import numpy as np

from collectives_runtime.algorithms.rows import RowShape
from collectives_runtime.ops.epilogues import Epilogue, RowValue, Varies, neutral_term
from collectives_runtime.ops.numerics import BFLOAT16, arithmetic_dtype, kind_of
from collectives_runtime.ops.spellings import COMPARISON_SIGNS, LIBM_NAMES

_TYPES = {
    "bool": "Bool",
    "float8_e4m3fn": "E4M3",
    "float8_e5m2": "E5M2",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_LIBM = LIBM_NAMES | {"abs": "fabs", "floor": "floor", "ceil": "ceil", "sqrt": "sqrt"}
_ORDERED = {
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "clamp": "minimum(maximum({0}, {1}), {2})",
}
#: `f` is the suffix of a float32 function.
_FLOAT = {
    **_ORDERED,
    **{opcode: f"{name}{{f}}({{0}})" for opcode, name in _LIBM.items()},
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negate": "-{0}",
    "remainder": "fmod{f}({0}, {1})",
    "power": "pow{f}({0}, {1})",
    "atan2": "atan2{f}({0}, {1})",
    "sign": "sign_of({0})",
    "is-finite": "u32({0} - {0} == 0)",
    "rsqrt": "1 / sqrt{f}({0})",
    "logistic": "1 / (1 + exp{f}(-{0}))",
}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
#: Unsigned arithmetic wraps, where signed would be undefined.
_INTEGER = {
    **_ORDERED,
    **_LOGIC,
    "add": "u64({0}) + u64({1})",
    "subtract": "u64({0}) - u64({1})",
    "multiply": "u64({0}) * u64({1})",
    "negate": "-u64({0})",
    "abs": "{0} < 0 ? -u64({0}) : u64({0})",
    "not": "~{0}",
}
_TEMPLATES = {"f": _FLOAT, "i": _INTEGER, "u": _INTEGER, "b": {**_LOGIC, "not": "{0} ^ 1"}}


def type_name(dtype: np.dtype) -> str:
    return _TYPES.get(dtype.name, f"{dtype.kind}{8 * dtype.itemsize}")


def epilogue_macros(epilogue: Epilogue) -> dict[str, object]:
    values, shape = epilogue.values, RowShape.of(epilogue)

    def arrays(indices: tuple[int, ...]) -> str:
        return " ".join(
            f"X({number}, {type_name(values[index].dtype)}, "
            f"{int(Varies.BY_ROW in epilogue.varies[index])}, "
            f"{int(Varies.BY_COLUMN in epilogue.varies[index])})"
            for number, index in enumerate(indices)
        )

    def reduction(number: int, value: RowValue) -> str:
        neutral = _bits(neutral_term(value.detail, value.dtype).tobytes())
        return f"X({number}, {type_name(value.dtype)}, {value.detail}, {neutral})"

    reductions = (reduction(k, values[index]) for k, index in enumerate(epilogue.reductions))
    statements = [_statement(epilogue, index) for index in range(len(values))]
    statements += [f"outcome.result{k} = v{index};" for k, index in enumerate(epilogue.results)]
    late = set(epilogue.reductions)
    for index, value in enumerate(values):
        if not late.isdisjoint(value.operands):
            late.add(index)
    return {
        "WIDTH": f"{epilogue.width}ull",
        "ROW_PACKETS": f"{shape.packets}ull",
        "TEAM": shape.team,
        "REDUCES": int(bool(epilogue.reductions)),
        "LATE_RESULTS": sum((index in late) << k for k, index in enumerate(epilogue.results)),
        "FOR_EACH_INPUT(X)": arrays(epilogue.inputs),
        "FOR_EACH_RESULT(X)": arrays(epilogue.results),
        "FOR_EACH_REDUCTION(X)": " ".join(reductions),
        "EVALUATE": " ".join(statements),
    }


def _statement(epilogue: Epilogue, index: int) -> str:
    """Each value is a pair of neighbours."""
    value = epilogue.values[index]
    kind, names = type_name(value.dtype), [f"v{operand}" for operand in value.operands]
    before, halves = "", [[f"{name}[{half}]" for name in names] for half in (0, 1)]
    match value.opcode:
        case "input":
            text = f"input{epilogue.inputs.index(index)}.get(pair)"
        case "constant":
            text = f"twice(bit_cast<{kind}>({_bits(value.detail)}))"
        case "reduce":
            number = epilogue.reductions.index(index)
            before, text = f"outcome.term{number} = {names[0]}; ", f"twice(reduced.value{number})"
        case "select":
            text = "pair_of({}, {})".format(*("widen({}) ? {} : {}".format(*h) for h in halves))
        case "bitcast-convert":
            text = f"bit_cast<Pair<{kind}>>({names[0]})"
        case "add" | "subtract" | "multiply" if arithmetic_dtype(value.dtype) != value.dtype:
            text = _FLOAT[value.opcode].format(*names)
        case _:
            source = arithmetic_dtype(epilogue.values[value.operands[-1]].dtype)
            wide = (_wide(value, source, [f"widen({x})" for x in half]) for half in halves)
            text = f"Pair<{kind}>::rounded({', '.join(wide)})"
    return f"{before}const Pair<{kind}> v{index} = {text};"


def _wide(value: RowValue, source: np.dtype, operands: list[str]) -> str:
    """Before it is rounded to its type."""
    if value.opcode == "compare":
        return f"u32({operands[0]} {COMPARISON_SIGNS[value.detail]} {operands[1]})"
    if value.opcode == "convert":
        return _converted(operands[0], source, value.dtype)
    suffix = "f" * (source.itemsize == 4)
    return _TEMPLATES[source.kind][value.opcode].format(*operands, f=suffix)


def _converted(x: str, source: np.dtype, target: np.dtype) -> str:
    if target.kind == "b":
        return f"u32({x} != 0)"
    if kind_of(target) != "f":
        return f"saturated<{type_name(target)}>({x})" if source.kind == "f" else x
    # float64 goes to float16 in one rounding, and to bfloat16 in two.
    is_direct = target.itemsize > 2 or (source.kind == "f" and target != BFLOAT16)
    return x if is_direct else f"float({x})"


def _bits(content: bytes) -> str:
    return f"u{8 * len(content)}({int.from_bytes(content, 'little')}ull)"
