"""The elementwise operations that a mask or score function may use, as CUDA expressions with their derivatives."""

from typing import Literal, NamedTuple

CType = Literal["bool", "int", "i64", "float"]
C_TYPES: tuple[CType, ...] = ("bool", "int", "i64", "float")
"""In the order of promotion. All floating-point types are computed in fp32."""


class Operation(NamedTuple):
    code: str
    """{0}, {1} and {2} are the operands, already converted to a common type."""
    derivatives: tuple[str, ...] = ()
    """With respect to each operand; {y} is the result. Without any, no gradient passes."""
    least: CType = "bool"
    """The operands are promoted to at least this type."""
    result: CType | None = None
    """None if it is the operands' type."""


def _real(code: str, *derivatives: str) -> Operation:
    return Operation(code, derivatives, least="float")


def _comparison(symbol: str) -> Operation:
    return Operation(f"{{0}} {symbol} {{1}}", result="bool")


def _logical(symbol: str) -> Operation:
    return Operation(f"bool({{0}}) {symbol} bool({{1}})", result="bool")


# The keys are torch's names. The helpers that the code calls are in arithmetic.cuh.
OPERATIONS = {
    "add": Operation("{0} + {1}", ("1", "1")),
    "sub": Operation("{0} - {1}", ("1", "-1")),
    "mul": Operation("{0} * {1}", ("{1}", "{0}")),
    "neg": Operation("-{0}", ("-1",)),
    "abs": Operation("abs({0})", ("sign_of({0})",), least="int"),
    "sign": Operation("sign_of({0})", least="int"),
    "floor_divide": Operation("floor_divide({0}, {1})", least="int"),
    "remainder": Operation("{0} - {1} * floor_divide({0}, {1})", ("1", "-floor_divide({0}, {1})"), least="int"),
    "minimum": Operation("minimum({0}, {1})", ("share_below({0}, {1})", "share_below({1}, {0})")),
    "maximum": Operation("maximum({0}, {1})", ("share_below({1}, {0})", "share_below({0}, {1})")),
    "clamp_min": Operation("maximum({0}, {1})", ("float({0} >= {1})", "float({0} < {1})")),
    "clamp_max": Operation("minimum({0}, {1})", ("float({0} <= {1})", "float({0} > {1})")),
    "relu": Operation("maximum({0}, decltype({0})(0))", ("float({0} > 0)",)),
    "pow": Operation("power({0}, {1})", ("{1} * power({0}, {1} - 1)", "{y} * logf({0})"), least="int"),
    "true_divide": _real("divide({0}, {1})", "divide(1, {1})", "divide(-{y}, {1})"),
    "reciprocal": _real("divide(1, {0})", "-{y} * {y}"),
    "exp": _real("expf({0})", "{y}"),
    "exp2": _real("exp2f({0})", "{y} * 0.6931471805599453f"),
    "log": _real("logf({0})", "divide(1, {0})"),
    "log2": _real("log2f({0})", "divide(1.4426950408889634f, {0})"),
    "log1p": _real("log1pf({0})", "divide(1, 1 + {0})"),
    "sqrt": _real("square_root({0})", "divide(0.5f, {y})"),
    "rsqrt": _real("rsqrtf({0})", "divide(-0.5f * {y}, {0})"),
    "tanh": _real("tanhf({0})", "fmaf(-{y}, {y}, 1)"),
    "sigmoid": _real("divide(1, 1 + expf(-{0}))", "{y} * (1 - {y})"),
    "erf": _real("erff({0})", "1.1283791670955126f * expf(-{0} * {0})"),
    "sin": _real("sine({0})", "cosine({0})"),
    "cos": _real("cosine({0})", "-sine({0})"),
    "floor": _real("floorf({0})"),
    "ceil": _real("ceilf({0})"),
    "round": _real("rintf({0})"),
    "trunc": _real("truncf({0})"),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "logical_and": _logical("&"),
    "logical_or": _logical("|"),
    "logical_xor": _logical("^"),
    "logical_not": Operation("!{0}", result="bool"),
    "bitwise_and": Operation("{0} & {1}"),
    "bitwise_or": Operation("{0} | {1}"),
    "bitwise_xor": Operation("{0} ^ {1}"),
    "bitwise_not": Operation("invert({0})"),
    "bitwise_left_shift": Operation("{0} << {1}", least="int"),
    "bitwise_right_shift": Operation("{0} >> {1}", least="int"),
}
ROUNDINGS = ("floor", "ceil", "round", "trunc")
"""They leave integers as they are."""

# Python's operators, and torch's other names for the operations.
SYNONYMS = {
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "min": "minimum",
    "max": "maximum",
    "absolute": "abs",
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "clip": "clamp",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
}
