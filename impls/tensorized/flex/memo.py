"""Saves tracing a function again when the result is sure to be the same.

A trace depends on the function's code, and on what it reads from its closure, defaults and globals. If those are only
numbers, tensors and more such functions, they make a key. Tensors count by their layout, provided that the function
did nothing with them but trace. Any other function is traced at every call, so a key is never a guess.
"""

import builtins
import dis
import functools
import math
import operator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnbench.impls.tensorized.common.request import Mods
from attnbench.impls.tensorized.flex.tracing import TRACED_NAMES, Indexed, Mod, Symbol, trace

_MOST_VALUES = 200
_MODULES = (torch, torch.nn.functional, math, operator)
_BUILTINS = {abs, all, any, bool, enumerate, float, int, len, max, min, pow, range, round, sum, tuple, zip}
_LAYOUT = {"shape", "size", "ndim", "dim", "numel", "stride", "dtype", "device"}
# None of these can reach state that a key leaves out, such as a generator's, or change anything.
_ATTRIBUTES = TRACED_NAMES | _LAYOUT | {"inf", "pi", "e", "finfo", "nn", "functional", "int32", "int64", "float32"}
_EFFECTS = ("IMPORT_", "DELETE_", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "LOAD_BUILD", "MATCH_")


class _OpaqueError(Exception):
    """The function reads something that has no key."""


@functools.lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """None if the code might have effects, or depend on more than these globals and its closure."""
    names: list[str] = []
    for step in dis.get_instructions(code):
        rebinds = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if rebinds or step.opname.startswith(_EFFECTS):
            return None
        if step.opname == "LOAD_GLOBAL":
            names.append(step.argval)
        elif step.opcode in dis.hasname and step.argval not in _ATTRIBUTES:
            return None
    for inner in (_globals_read(each) for each in code.co_consts if isinstance(each, CodeType)):
        if inner is None:
            return None
        names += inner
    return tuple(dict.fromkeys(names))


@dataclass
class _Walk:
    """Lists all that some functions can reach. Each entry says how many more belong to it, so the list is a key."""

    entries: list[object] = field(default_factory=list)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    """By their ids, in the order in which they were met."""

    def visit(self, value: Any) -> None:
        kind, entries = type(value), self.entries
        if len(entries) > _MOST_VALUES:
            raise _OpaqueError
        if value is None or kind in (int, bool, str, torch.dtype, torch.device):
            entries.append((kind, value))
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            self.tensors.setdefault(id(value), value)
            place = list(self.tensors).index(id(value))
            entries.append((place, value.shape, value.stride(), value.dtype, value.device, value.requires_grad))
        elif kind is float:
            entries.append(value.hex())
        elif kind in (tuple, list, torch.Size):
            entries.append((kind, len(value)))
            for each in value:
                self.visit(each)
        elif kind is functools.partial and not vars(value):
            entries.append(kind)
            self.visit((value.func, value.args, *value.keywords.items()))
        elif any(value is each for each in (*_MODULES, *_BUILTINS)):
            entries.append(value)
        else:
            raise _OpaqueError

    def _visit_function(self, function: FunctionType) -> None:
        names, scope = _globals_read(function.__code__), function.__globals__
        if names is None or vars(function):
            raise _OpaqueError
        self.entries.append(function.__code__)
        try:
            values = [cell.cell_contents for cell in function.__closure__ or ()]
            values += [scope[name] if name in scope else getattr(builtins, name) for name in names]
        except (ValueError, AttributeError):  # A name isn't bound yet.
            raise _OpaqueError from None
        defaults = function.__defaults__, function.__kwdefaults__
        self.visit((*values, defaults[0], *defaults[1].items()) if defaults[1] else (*values, defaults[0]))


class _Watch(TorchFunctionMode):
    """Notices when a function computes with real tensors, whose contents may then have shaped its trace."""

    saw_contents = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            self.saw_contents = True
            raise
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        self.saw_contents |= not (
            isinstance(result, Symbol | Indexed) or name in (*_LAYOUT, "__len__", "requires_grad")
        )
        return result


@dataclass
class _Memo:
    tried: bool = False
    traced: tuple[Mods, list[int]] | None = None
    """With the captured tensors' places among those of the walk."""


@functools.lru_cache(maxsize=256)
def _memo(*key: object) -> _Memo:
    return _Memo()


def trace_or_recall(mask_mod: Mod | None, score_mod: Mod | None, device: torch.device) -> tuple[Mods, list[Tensor]]:
    """Returns what `trace` would."""
    walk = _Walk()
    try:
        walk.visit((mask_mod, score_mod))
    except _OpaqueError:
        return trace(mask_mod, score_mod, device)
    memo, reached = _memo(device, torch.is_grad_enabled(), *walk.entries), list(walk.tensors.values())
    if memo.traced:
        mods, places = memo.traced
        return mods, [reached[place] for place in places]
    if memo.tried:
        return trace(mask_mod, score_mod, device)
    with _Watch() as watch:
        mods, captured = trace(mask_mod, score_mod, device)
    if not watch.saw_contents and all(id(each) in walk.tensors for each in captured):
        memo.traced = mods, [list(walk.tensors).index(id(each)) for each in captured]
    memo.tried = True
    return mods, captured
