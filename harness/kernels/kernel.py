"""A loaded kernel: its function, and what its signature and declaration say of it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Any

from attnbench.cases.case import Case
from attnbench.errors import UsageError
from attnbench.features import OPTIONS, VALUE_OPTIONS
from attnbench.kernels import loading
from attnbench.kernels.conventions import Convention
from attnbench.kernels.declaration import FEATURE_KEYWORDS, IMPLICIT_FEATURES, Declaration, declaration_of
from attnbench.kernels.interpreter import INTERPRETER_NOTE, is_interpreting, patch_interpreter
from attnbench.kernels.registry import KernelInfo, KernelSpec, resolve
from attnbench.masks.limits import MaskLimits


class Kernel:
    def __init__(self, function: Callable[..., Any], spec: KernelSpec, folder: Path | None = None) -> None:
        self._folder = folder
        declared = declaration_of(function)
        overrides = {**spec.overrides, "args": {**declared.args, **spec.overrides.get("args", {})}}
        overrides["lacks"] = tuple(dict.fromkeys((*declared.lacks, *spec.overrides.get("lacks", ()))))
        declared = dataclasses.replace(declared, **overrides)
        self.convention = Convention(function, declared, spec.name, _backward_of(declared, spec))
        self.function, self.declaration = self.convention.function, self.convention.declaration
        # Maps each attnbench keyword that the kernel takes to the kernel's own parameter.
        self.parameters = self.convention.parameters
        masks = MaskLimits.declared(self.declaration, self.parameters)
        # A mask function reaches most kernels as a dense mask, so one that lacks those gets neither.
        usable = self.parameters.keys() - {"mask"}.intersection(self.declaration.lacks)
        named = list(dict.fromkeys(option.name for option in OPTIONS if option.is_named(usable)))
        if unnamed := set(self.declaration.supports or ()).difference(named, IMPLICIT_FEATURES):
            feature = min(unnamed)
            raise UsageError(f"{spec.name} promises {feature}, but names no keyword {FEATURE_KEYWORDS[feature][0]}.")
        features = (*masks.features(named), *IMPLICIT_FEATURES, *self.convention.features)
        interpreted = [INTERPRETER_NOTE] if is_interpreting() and not spec.registered else []
        self.info = KernelInfo(
            name=spec.name if spec.registered else self.declaration.name or spec.name,
            spec=spec,
            summary=(inspect.getdoc(function) or "").partition("\n")[0],
            features=tuple(name for name in features if name not in self.declaration.lacks),
            dtypes=self.declaration.dtypes,
            head_dims=self.declaration.head_dims,
            causal_corner=self.declaration.causal_corner,
            precision=self.declaration.precision,
            notes=(*self.convention.notes, *interpreted),
            masks=masks,
        )

    def activate(self) -> None:
        """Make the kernel's own folder importable again, after another kernel has run in this process."""
        loading.activate(self._folder)

    def promises(self, case: Case) -> bool:
        supports = self.declaration.supports
        return supports is not None and case.features.issubset(supports)

    def requires(self, keyword: str) -> bool:
        return keyword in self.parameters and self.parameters[keyword].default is Parameter.empty

    def keywords(self, in_use: Mapping[str, Any], default_scale: float) -> dict[str, Any]:
        """The keywords for a call, under the kernel's own names.

        An option that is not in use gets its "off" value, unless the kernel's default for it is None.
        """
        off = {option.keyword: option.off_argument(default_scale) for option in VALUE_OPTIONS}
        spelled = {}
        for keyword, parameter in self.parameters.items():
            if keyword in in_use:
                spelled[parameter.name] = in_use[keyword]
            elif parameter.default is not None:
                # One parameter may take two keywords, as SDPA's attn_mask takes a mask or a bias.
                spelled.setdefault(parameter.name, off.get(keyword))
        return spelled


_loaded: dict[str, Kernel] = {}


def load_here(kernel: Callable[..., Any] | str) -> Kernel:
    """A user's function, or a kernel's name, for use in the user's own process."""
    if isinstance(kernel, str):
        return load(resolve(kernel))
    name = getattr(kernel, "__name__", type(kernel).__name__)
    return Kernel(kernel, KernelSpec(name=name, target=name))


def load(spec: KernelSpec) -> Kernel:
    """Import a kernel, once in each process. Only workers call this."""
    key = spec.model_dump_json()
    if key not in _loaded:
        function, folder = loading.load_function(spec.target)
        if is_interpreting():
            patch_interpreter()
        _loaded[key] = Kernel(function, spec, folder)
    _loaded[key].activate()
    return _loaded[key]


def _backward_of(declared: Declaration, spec: KernelSpec) -> Callable[..., Any] | None:
    if isinstance(declared.backward, str):
        return loading.load_function(spec.sibling(declared.backward).target)[0]
    return declared.backward
