"""Lets commands share flags: a parameter whose type is a dataclass stands for that class's fields."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_flag_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    flat = [
        flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for flag in (inspect.signature(parameter.annotation).parameters.values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def regroup(**flags: Any) -> Any:
        for name, group in groups.items():
            assert isinstance(group, type)
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
        return command(**flags)

    regroup.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regroup.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return regroup
