"""What a kernel is given for a problem's mask function, and what using that mask amounts to."""

import functools
import time
from typing import Any

import torch
from torch import Tensor

from attnbench.cases.problem import Problem
from attnbench.device import synchronize
from attnbench.kernels.kernel import Kernel
from attnbench.masks import planning
from attnbench.masks.loading import mask_of
from attnbench.masks.mod import Mod
from attnbench.measure.figures import Sparsity

_PICTURE_SIDE = 32


def given_mask(problem: Problem, kernel: Kernel, device: torch.device) -> Mod | None:
    """The problem's mask function, or one that hides nothing for a kernel that requires a mask."""
    if problem.mask_mod is None and (kernel.requires("block_mask") or kernel.requires("mask_mod")):
        problem = problem.model_copy(update={"mask_mod": "full"})
    return mask_of(problem, device) if problem.mask_mod else None


def mask_arguments(problem: Problem, kernel: Kernel, device: torch.device) -> dict[str, Any]:
    """The function and its BlockMask for a kernel that names them, and otherwise a dense mask."""
    if (mod := given_mask(problem, kernel, device)) is None:
        return {}
    planned = plan_keyword(problem, mod, kernel)
    arguments = {"mask_mod": mod.function}
    return arguments | {planned: _plan(mod, kernel, planned)} if planned else arguments


def plan_keyword(problem: Problem, mod: Mod, kernel: Kernel) -> str | None:
    """The keyword of the form that must be built from the function, if any."""
    wants_tensor = "mask" in kernel.parameters and "mask_mod" not in kernel.parameters
    if "block_mask" not in kernel.parameters:
        return "mask" if wants_tensor else None
    # Protein models pass the key mask beside a pair bias as a tensor, and kernels for them are built for that.
    has_choice = wants_tensor and not kernel.requires("block_mask") and "mask" not in kernel.declaration.lacks
    return "mask" if has_choice and problem.bias_rows and not mod.uses_query else "block_mask"


def plan_shape(mod: Mod, keyword: str | None = None) -> planning.Shape:
    """An axis that the function ignores has size 1. A BlockMask can't be broadcast over the queries."""
    sizes = mod.sizes
    rows = 1 if keyword == "mask" and not mod.uses_query else sizes.seq_q
    return sizes.batch if mod.uses_batch else 1, sizes.heads if mod.uses_head else 1, rows, sizes.seq_k


def _plan(mod: Mod, kernel: Kernel, keyword: str) -> Any:
    """Each call gets a plan of its own, so that a kernel that writes to one spoils no other call."""
    shape, device = plan_shape(mod, keyword), mod.sizes.device
    with torch.inference_mode(False), torch.no_grad():
        if keyword == "mask":
            return planning.dense_mask(mod.function, shape, device)
        return planning.block_mask(mod.function, shape, device, kernel.info.masks.block or planning.BLOCK_SIZE)


def sparsity_of(problem: Problem, dense: Tensor | None, kernel: Kernel, device: torch.device) -> Sparsity | None:
    """What the problem's mask function, or its `dense` mask, leaves visible; and the time that planning it takes."""
    if problem.mask_mod is None:
        return None if dense is None else _count(problem, dense, device)
    sparsity, mod = _counted_function(problem, device), mask_of(problem, device)
    if (keyword := plan_keyword(problem, mod, kernel)) is None:
        return sparsity
    times = []
    for _ in range(3):
        synchronize(device)
        began = time.perf_counter()
        _plan(mod, kernel, keyword)
        synchronize(device)
        times.append(1e3 * (time.perf_counter() - began))
    compiled = keyword == "block_mask" and planning.compiles(plan_shape(mod), device)
    how = f"in strips of rows, {'compiled' if compiled else 'uncompiled'}"
    return sparsity.but(plan_ms=min(times), plan_method=f"best wall time of 3 to build the {keyword} {how}")


@functools.lru_cache(maxsize=1)
def _counted_function(problem: Problem, device: torch.device) -> Sparsity:
    return _count(problem, None, device)


@torch.no_grad()
def _count(problem: Problem, dense: Tensor | None, device: torch.device) -> Sparsity:
    """Counts the positions that both the mask and the problem's band show."""
    if dense is None:
        mod = mask_of(problem, device)
        shape = plan_shape(mod)
        strips = planning.strips(mod.function, shape, device)
    else:
        shape = (problem.batch if problem.k_lens else len(dense), dense.shape[1], problem.seq_q, problem.seq_k)
        whole = dense.expand(shape)
        strips = ((top, whole[:, :, top : top + 64]) for top in range(0, problem.seq_q, 64))
    keys, k_len = torch.arange(problem.seq_k, device=device), torch.tensor(problem.k_lens or [problem.seq_k])
    k_len = k_len.to(device).view(-1, 1, 1, 1)
    sides = min(_PICTURE_SIDE, problem.seq_q), min(_PICTURE_SIDE, problem.seq_k)
    cell_of_row, cell_of_key = (
        torch.arange(n, device=device) * side // n for n, side in zip(shape[2:], sides, strict=True)
    )
    pairs, cells = keys.new_zeros(()), keys.new_zeros(sides[0], problem.seq_k)
    seen = torch.zeros((*shape[:2], problem.seq_k), dtype=torch.bool, device=device)
    for top, strip in strips:
        rows = torch.arange(top, top + strip.shape[2], device=device)
        first, stop = problem.key_span(rows[:, None], problem.seq_q, k_len)
        visible = strip & (keys >= first) & (keys < stop)
        pairs += visible.count_nonzero()
        seen |= visible.any(2)
        cells.index_add_(0, cell_of_row[rows], visible[0, 0].long())
    shown = cells.new_zeros(sides).index_add_(1, cell_of_key, cells)
    share = shown / (cell_of_row.bincount()[:, None] * cell_of_key.bincount())
    # Only an empty cell is 0, and only a full one 9.
    digits = ((share * 8).ceil() + (share == 1)).int().tolist()
    by_kv_head = seen.expand(problem.batch, problem.heads, -1).unflatten(1, (-1, problem.group)).any(2)
    total = int(pairs) * problem.batch * problem.heads // (shape[0] * shape[1])
    return Sparsity(
        pairs=total,
        seen_keys=int(by_kv_head.sum()),
        density=total / max(1, problem.heads * sum(queries * length for queries, length in problem.lengths)),
        picture=tuple("".join(map(str, row)) for row in digits),
    )
