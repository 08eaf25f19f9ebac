"""The CUDA code of a call's mask and score functions, and the values that it reads from the launch's parameters.

Tensors, their sizes and Python's numbers are all parameters. So the code depends only on what a function does, and
new values or lengths need no compilation.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from attnbench.impls.tensorized.flex.operations import C_TYPES, CType, Operation
from attnbench.impls.tensorized.runtime.params import divider

MOST_TENSORS, MOST_INTEGERS, MOST_FLOATS = 16, 128, 32
_STORED: dict[torch.dtype, tuple[str, CType]] = {
    torch.bool: ("bool", "bool"),
    torch.uint8: ("unsigned char", "int"),
    torch.int8: ("signed char", "int"),
    torch.int16: ("short", "int"),
    torch.int32: ("int", "int"),
    torch.int64: ("i64", "i64"),
    torch.float16: ("Half", "float"),
    torch.bfloat16: ("BFloat16", "float"),
    torch.float32: ("float", "float"),
    torch.float64: ("double", "float"),
}


def c_type_of(dtype: torch.dtype) -> CType:
    if dtype not in _STORED:
        raise NotImplementedError(f"tensorized can't trace a function that uses {dtype}")
    return _STORED[dtype][1]


class Variable(NamedTuple):
    name: str
    c_type: CType
    differentiable: bool = False


@dataclass
class Program:
    with_gradients: bool
    tensors: list[Tensor] = field(default_factory=list)
    integers: list[int] = field(default_factory=list)
    floats: list[float] = field(default_factory=list)
    # The function that is being traced: its statements, and those of its derivative, which run in reverse.
    _statements: list[str] = field(default_factory=list)
    _adjoints: list[str] = field(default_factory=list)

    def define(self, c_type: CType, code: str, *, differentiable: bool = False) -> Variable:
        name = f"v{len(self._statements)}"
        self._statements.append(f"{c_type} {name} = {code};" + f" float d_{name} = -0.f;" * differentiable)
        return Variable(name, c_type, differentiable)

    def _parameter(self, values: list[int] | list[float] | list[Tensor], value: object, most: int, what: str) -> int:
        if len(values) == most:
            raise NotImplementedError(f"tensorized takes mask and score functions with at most {most} {what} together")
        values.append(value)  # type: ignore[arg-type]
        return len(values) - 1

    def _integer(self, value: int, c_type: str = "int") -> str:
        return f"{c_type}(f.integers[{self._parameter(self.integers, value, MOST_INTEGERS, 'integers and sizes')}])"

    def number(self, value: float) -> Variable:
        if isinstance(value, float):
            return Variable(f"f.floats[{self._parameter(self.floats, value, MOST_FLOATS, 'floats')}]", "float")
        c_type: CType = "bool" if isinstance(value, bool) else "int" if -(2**31) <= value < 2**31 else "i64"
        return Variable(self._integer(int(value), c_type), c_type)

    def convert(self, variable: Variable, c_type: CType) -> Variable:
        return variable if variable.c_type == c_type else self.define(c_type, variable.name)

    def apply(self, operation: Operation, *operands: Variable) -> Variable:
        c_type = max((operation.least, *(each.c_type for each in operands)), key=C_TYPES.index)
        names = [self.convert(each, c_type).name for each in operands]
        sources = [pair for pair in zip(operands, operation.derivatives, strict=False) if pair[0].differentiable]
        result = self.define(operation.result or c_type, operation.code.format(*names), differentiable=bool(sources))
        for operand, derivative in sources:
            self._adjoints.append(
                f"d_{operand.name} += d_{result.name} * ({derivative.format(*names, y=result.name)});"
            )
        return result

    def select(self, condition: Variable, first: Variable, second: Variable) -> Variable:
        c_type = max(first.c_type, second.c_type, key=C_TYPES.index)
        code = f"{condition.name} ? {c_type}({first.name}) : {c_type}({second.name})"
        result = self.define(c_type, code, differentiable=first.differentiable or second.differentiable)
        for operand, negation in ((first, ""), (second, "!")):
            if operand.differentiable:
                self._adjoints.append(f"if ({negation}{condition.name}) d_{operand.name} += d_{result.name};")
        return result

    def floor_divide(self, dividend: Variable, divisor: int) -> Variable:
        """Divides an integer by a positive number that the host knows, with a multiplication."""
        if dividend.c_type == "i64":
            bits = (divisor - 1).bit_length()
            # The factor's top bit is set, so it travels as a negative number.
            factor, shift = self._integer(-(-(2 ** (63 + bits)) // divisor) - 2**64, "u64"), self._integer(bits, "u32")
            return self.define("i64", f"floor_divide({dividend.name}, WideDivider{{{factor}, {shift}}})")
        factor, shift = (self._integer(each, "u32") for each in divider(divisor).values())
        return self.define("int", f"floor_divide({dividend.name}, Divider{{{factor}, {shift}}})")

    def load(self, tensor: Tensor, indices: tuple[Variable, ...]) -> Variable:
        if any(index.c_type in ("bool", "float") for index in indices) or not tensor.numel():
            raise NotImplementedError("tensorized traces only integer indices into tensors that have elements")
        c_type, differentiable = c_type_of(tensor.dtype), tensor.requires_grad and self.with_gradients
        known = (place for place, each in enumerate(self.tensors) if each is tensor)
        place = next(known, None)
        if place is None:
            place = self._parameter(self.tensors, tensor, MOST_TENSORS, "tensors")
        wrapped = [
            self.define("int", f"wrap({index.name}, {self._integer(size)})")
            for index, size in zip(indices, tensor.shape, strict=True)
        ]
        address = f"static_cast<const {_STORED[tensor.dtype][0]}*>(f.tensor_{place})"
        code = f"load({address} + {self._offset(wrapped, tensor.shape, tensor.stride())})"
        result = self.define(c_type, code, differentiable=differentiable)
        if differentiable:
            strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim))
            offset = self._offset(wrapped, tensor.shape, strides)
            self._adjoints.append(f"add_gradient(f.gradient_{place}, {offset}, d_{result.name}, f.fraction_bits);")
        return result

    def _offset(self, indices: list[Variable], shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
        c_type = "int" if sum(size * stride for size, stride in zip(shape, strides, strict=True)) < 2**31 else "i64"
        terms = (
            f"{index.name} * {self._integer(stride, c_type)}" for index, stride in zip(indices, strides, strict=True)
        )
        return f"({' + '.join(terms) or 0})"

    def finish_mask(self, result: Variable) -> str:
        return self._function("DEVICE bool mask_mod(const FlexParams& f, Position at)", f"return {result.name};")

    def finish_score(self, result: Variable) -> str:
        """`upstream` gets the modified score and gives its gradient. The function returns the plain score's."""
        gradient = f"d_{result.name} = " * result.differentiable + f"upstream(float({result.name}));"
        head = "template <bool BACKWARD, class Upstream>\n"
        head += "DEVICE float score_mod(const FlexParams& f, float score, Position at, Upstream upstream)"
        ending = (gradient, "if constexpr (!BACKWARD) return 0;", *reversed(self._adjoints), "return d_score;")
        self._statements.insert(0, "float d_score = -0.f;")
        return self._function(head, *ending)

    def _function(self, head: str, *ending: str) -> str:
        body = "".join(f"  {statement}\n" for statement in (*self._statements, *ending))
        self._statements, self._adjoints = [], []
        return f"{head} {{\n{body}}}\n"
