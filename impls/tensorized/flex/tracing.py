"""Runs a mask or score function on symbols, which write down what is done to them.

A trace sees whatever the function's closure holds at that moment. memo.py knows when an earlier one still stands.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnbench.impls.tensorized.common.request import Mods
from attnbench.impls.tensorized.flex.operations import OPERATIONS, ROUNDINGS, SYNONYMS, CType
from attnbench.impls.tensorized.flex.program import Program, Variable, c_type_of

Mod = Callable[..., Any]
_DTYPES = {"bool": torch.bool, "int": torch.int32, "i64": torch.int64, "float": torch.float32}
_CASTS: dict[str, CType] = {"bool": "bool", "int": "int", "long": "i64"}
_CASTS |= dict.fromkeys(("half", "bfloat16", "float", "double"), "float")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"tensorized can't trace {what} in a mask or score function")


class Symbol:
    """Stands for a tensor of no dimensions: a position, a score, or what was computed from them."""

    shape, ndim = torch.Size(), 0

    def __init__(self, program: Program, variable: Variable, device: torch.device) -> None:
        self.program, self.variable, self.device, self.dtype = program, variable, device, _DTYPES[variable.c_type]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", repr(function)), kwargs or {}
        if name == "__getitem__":
            return Indexed(args[0], ())[args[1]]
        symbol = next((each for each in (*args, *kwargs.values()) if isinstance(each, Symbol)), None)
        return _refuse(f"torch.{name}") if symbol is None else symbol.call(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda condition, other: self.call(name, condition, self, other)
        return functools.partial(self.call, name, self)

    def __bool__(self) -> NoReturn:
        _refuse("a branch on a position or score (use torch.where, & and |)")

    def __index__(self) -> NoReturn:
        _refuse("a position used as a Python number (index a tensor, not a list)")

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        name = name.strip("_") if name.startswith("__") else name
        if name.startswith("r") and name[1:] in (*_BINARY, "div"):
            name, args = name[1:], args[::-1]
        name = SYNONYMS.get(name, name)
        if name in _COMPOSITES:
            return _COMPOSITES[name](self, *args, **kwargs)
        if name in _CASTS:
            return self.like(self.program.convert(self.variable, _CASTS[name]))
        operation = OPERATIONS.get(name)
        if operation is None or kwargs or len(args) != 1 + ("{1}" in operation.code):
            _refuse(f"{name}({', '.join(['x'] * len(args) + [f'{key}=...' for key in kwargs])})")
        if (cheaper := _cheaper(name, *args)) is not None:
            return cheaper
        return self.like(self.program.apply(operation, *map(self.read, args)))

    def like(self, variable: Variable) -> "Symbol":
        return Symbol(self.program, variable, self.device)

    def read(self, value: Any) -> Variable:
        if isinstance(value, Symbol):
            return value.variable
        if isinstance(value, Tensor) and value.numel() == 1:
            # As in torch, a scalar on the host may meet tensors on the device.
            if value.device != self.device and not value.requires_grad:
                return self.program.number(value.item())
            return self.program.load(value.reshape(()) if value.ndim else value, ())
        if isinstance(value, bool | int | float):
            return self.program.number(value)
        _refuse(
            "a whole tensor, or one with axes left unindexed," if isinstance(value, Tensor | Indexed) else repr(value)
        )


def _forward_operator(name: str) -> None:
    setattr(Symbol, f"__{name}__", lambda self, *others: self.call(name, self, *others))


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward_operator(_name)


class Indexed:
    """A captured tensor with some of its axes indexed. Once all are, its element is loaded."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices = tensor, indices

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        _refuse(f"{getattr(function, '__name__', function)}() of a tensor with axes left unindexed")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f".{name} of a tensor with axes left unindexed")

    def __getitem__(self, more: Any) -> Any:
        indices = (*self.indices, *(more if isinstance(more, tuple) else (more,)))
        if len(indices) < self.tensor.ndim:
            return Indexed(self.tensor, indices)
        if len(indices) > self.tensor.ndim:
            raise IndexError(f"{len(indices)} indices into a captured tensor of shape {tuple(self.tensor.shape)}")
        symbol = next(index for index in indices if isinstance(index, Symbol))
        return symbol.like(symbol.program.load(self.tensor, tuple(map(symbol.read, indices))))


for _name in (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    "matmul",
    "neg",
    "invert",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
):
    setattr(Indexed, f"__{_name}__", lambda self, *others: _refuse("arithmetic on a tensor with axes left unindexed"))


def _cheaper(name: str, first: Any, second: Any = None) -> Any:
    """The same result in fewer instructions, or None. Only a score's quotient gets one more rounding."""
    if not isinstance(first, Symbol):
        return None
    c_type = first.variable.c_type
    if name in ROUNDINGS and c_type != "float":
        return first
    if name == "pow" and type(second) is int and 1 <= second <= 4:
        return functools.reduce(operator.mul, [first] * second)
    # A score isn't exact anyway. A position's quotient must be, since it may be truncated or compared.
    if name == "true_divide" and first.variable.differentiable and type(second) in (int, float):
        return first * (1 / second) if 2**-100 < abs(second) < 2**100 else None
    if (
        name in ("floor_divide", "remainder")
        and c_type in ("int", "i64")
        and type(second) is int
        and 0 < abs(second) < 2**31
    ):
        dividend = first if second > 0 else first.call("neg", first)
        quotient: Any = first.like(first.program.floor_divide(dividend.variable, abs(second)))
        return quotient if name == "floor_divide" else first - quotient * second
    return None


def _where(symbol: Symbol, condition: Any, input: Any, other: Any) -> Symbol:
    return symbol.like(symbol.program.select(*map(symbol.read, (condition, input, other))))


def _clamp(symbol: Symbol, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else symbol.call("clamp_min", x, min)
    return x if max is None else symbol.call("clamp_max", x, max)


def _divide(symbol: Symbol, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return symbol.call("true_divide", x, y)
    if rounding_mode == "floor":
        return symbol.call("floor_divide", x, y)
    return symbol.call("floor_divide", abs(x), abs(y)) * symbol.call("sign", x) * symbol.call("sign", y)


def _to(symbol: Symbol, x: Any, *args: Any, **kwargs: Any) -> Any:
    wanted = (getattr(each, "dtype", each) for each in (*args, *kwargs.values()))
    dtype = next((each for each in wanted if isinstance(each, torch.dtype)), x.dtype)
    return symbol.like(symbol.program.convert(symbol.read(x), c_type_of(dtype)))


def _filled(symbol: Symbol, x: Any, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return _to(symbol, symbol.like(symbol.read(value)), dtype or x.dtype)


def _gelu(symbol: Symbol, x: Any, approximate: str = "none") -> Any:
    curve = (0.7978845608028654 * (x + 0.044715 * x**3)).tanh() if approximate == "tanh" else (x * 0.5**0.5).erf()
    return 0.5 * x * (1 + curve)


# Operations that are made of others. Each gets one of the call's symbols, and then torch's arguments.
_COMPOSITES: Mapping[str, Callable[..., Any]] = {
    "where": _where,
    "masked_fill": lambda symbol, x, mask, value: _where(symbol, mask, value, x),
    "clamp": _clamp,
    "div": _divide,
    "square": lambda symbol, x: x * x,
    "relu": lambda symbol, x, inplace=False: symbol.like(symbol.program.apply(OPERATIONS["relu"], x.variable)),
    "gelu": _gelu,
    "silu": lambda symbol, x, inplace=False: x * x.sigmoid(),
    "to": _to,
    "type": _to,
    "type_as": _to,
    "clone": lambda symbol, x: x,
    "detach": lambda symbol, x: symbol.like(x.variable._replace(differentiable=False)),
    "full_like": _filled,
    "ones_like": lambda symbol, x, **options: _filled(symbol, x, 1, **options),
    "zeros_like": lambda symbol, x, **options: _filled(symbol, x, 0, **options),
    "new_full": lambda symbol, x, size, value, **options: _filled(symbol, x, value, **options),
    "new_ones": lambda symbol, x, size, **options: _filled(symbol, x, 1, **options),
    "new_zeros": lambda symbol, x, size, **options: _filled(symbol, x, 0, **options),
}
TRACED_NAMES = frozenset((*OPERATIONS, *SYNONYMS, *_COMPOSITES, *_CASTS))


def trace(mask_mod: Mod | None, score_mod: Mod | None, device: torch.device) -> tuple[Mods, list[Tensor]]:
    """Returns the functions' code and numbers, and the tensors that they capture."""
    program, code = Program(with_gradients=torch.is_grad_enabled()), []
    at = [Symbol(program, Variable(f"at.{axis}", "int"), device) for axis in ("batch", "head", "query", "key")]
    if mask_mod is not None:
        visible = at[0].read(mask_mod(*at))
        if visible.c_type != "bool":
            raise ValueError(f"mask_mod must return a boolean, not {_DTYPES[visible.c_type]}")
        code.append(program.finish_mask(visible))
    if score_mod is not None:
        score = at[0].like(Variable("score", "float", differentiable=True))
        code.append(program.finish_score(score.read(score_mod(score, *at))))
    mods = Mods("".join(code), mask_mod is not None, score_mod is not None, (*program.integers,), (*program.floats,))
    return mods, program.tensors
