"""What CUDA C++ and Triton both call HLO's pointwise ops."""

COMPARISON_SIGNS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
#: libdevice uses the names of C's maths library.
LIBM_NAMES = {
    "exponential": "exp",
    "exponential-minus-one": "expm1",
    "log-plus-one": "log1p",
    "sine": "sin",
    "cosine": "cos",
    "round-nearest-even": "rint",
    "round-nearest-afz": "round",
    **{name: name for name in ("log", "cbrt", "erf", "tan", "sinh", "cosh", "tanh")},
    **{name: name for name in ("asin", "acos", "asinh", "acosh", "atanh")},
}
