"""Writes a case's mask and score functions into a stand-alone script, as the operations that they perform."""

import math
import textwrap

import torch
from torch import Tensor

from attnbench.cases.problem import Problem
from attnbench.kernels.kernel import Kernel
from attnbench.masks.arguments import given_mask, plan_keyword, plan_shape
from attnbench.masks.loading import score_of
from attnbench.masks.mod import Mod
from attnbench.masks.planning import BLOCK_SIZE
from attnbench.suites.reproducer.tracing import Untraceable, trace_function

_MOST_ELEMENTS = 50_000
_INDICES = ("b", "h", "q_idx", "kv_idx")


def mods_source(problem: Problem, kernel: Kernel, device: torch.device) -> tuple[str, list[str]]:
    """Code that defines the functions and whatever the kernel is given for them, and the learned tensors' names."""
    parts: list[str] = []
    learned: list[str] = []
    if problem.score_mod:
        mod = score_of(problem, device)
        source, names = _definition(mod, "score", ("score", *_INDICES))
        parts.append(source)
        learned = [names[id(tensor)] for tensor in mod.learned]
    if mask := given_mask(problem, kernel, device):
        parts.append(_definition(mask, "mask", _INDICES)[0])
        keyword = plan_keyword(problem, mask, kernel)
        arguments = f'mask_mod, {", ".join(map(str, plan_shape(mask, keyword)))}, "{device.type}"'
        if keyword is not None:
            maker = "create_block_mask" if keyword == "block_mask" else "create_mask"
            arguments += f", {kernel.info.masks.block or BLOCK_SIZE}" if keyword == "block_mask" else ""
            parts.append(f"from torch.nn.attention.flex_attention import {maker}\n\n{keyword} = {maker}({arguments})")
    if parts:
        sizes = problem.shape_of("bhqk")
        parts.append(
            "# The sequence, head, query and key of each score, for the reference.\n"
            f'positions = torch.meshgrid([torch.arange(n, device="{device.type}") for n in {sizes}], indexing="ij")'
        )
    return "\n\n\n".join(parts), learned


def _definition(mod: Mod, kind: str, parameters: tuple[str, ...]) -> tuple[str, dict[int, str]]:
    """The function with its captured tensors, and the name of each by its id."""
    if sum(tensor.numel() for tensor in mod.captured) > _MOST_ELEMENTS:
        raise Untraceable("its tables are too large to spell out")
    tables = {f"{kind}_table{number}": tensor for number, tensor in enumerate(mod.captured, 1)}
    device = mod.sizes.device
    arguments = {
        name: torch.zeros((), dtype=None if name == "score" else torch.long, device=device) for name in parameters
    }
    with torch.no_grad():
        body = trace_function(lambda: mod.function(*arguments.values()), arguments | tables)
    lines = [f"{name} = {_literal(tensor)}" for name, tensor in tables.items()]
    definition = f"def {kind}_mod({', '.join(parameters)}):\n{textwrap.indent(body, '    ')}"
    return "\n".join([*lines, *["\n"] * bool(lines), definition]), {id(tensor): name for name, tensor in tables.items()}


def _literal(tensor: Tensor) -> str:
    numbers = tensor.detach().flatten().tolist()
    listed = ", ".join(repr(x + 0) if math.isfinite(x) else f'float("{x}")' for x in numbers)
    if len(listed) > 40:
        listed = f"\n{textwrap.indent(textwrap.fill(listed, 112), '    ')}\n"
    keywords = f'dtype={tensor.dtype}, device="{tensor.device.type}"'
    return f"torch.tensor([{listed}], {keywords}).view({tuple(tensor.shape)})"
