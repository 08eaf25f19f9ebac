"""From tensors to a launch of a kernel on mma.sync. What needs no address is decided once, in _plan."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnbench.impls.tensorized.layouts import aligned, has_aligned_rows
from attnbench.impls.tensorized.portable.append import append
from attnbench.impls.tensorized.portable.card import Card, card_of
from attnbench.impls.tensorized.portable.job import Cache, Job, read_job
from attnbench.impls.tensorized.portable.launch import Grid, Launch
from attnbench.impls.tensorized.request import Call, fill_unattended, layout_of

Options = tuple[float | None, bool, tuple[int, ...], float, bool]
"""The last fields of a Call."""
Chooser = Callable[[Job, Card], Grid]
NO_CACHE: Cache[Tensor] = Cache()


class _Plan(NamedTuple):
    job: Job
    launch: Launch | None = None
    """None if there is no query or no key."""
    copies: bool = False


@functools.lru_cache(maxsize=1024)
def _plan(choose: Chooser, settings: tuple[bool, int, int], options: Options, *layouts: Any) -> _Plan:
    call = Call._make((*layouts[:6], *options))
    tensorized, appended, num_splits = settings
    job = read_job(call, Cache(*layouts[6:]), appended=appended, num_splits=num_splits, tensorized=tensorized)
    request, device = job.request, call.q[3]
    card = card_of(device)
    if request.empty:
        return _Plan(job)
    return _Plan(job, Launch(job, choose(job, card), device), not all(map(has_aligned_rows, layouts[:3])))


def forward(
    choose: Chooser,
    tensorized: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    options: Options,
    cache: Cache[Tensor] = NO_CACHE,
    *,
    new: tuple[Tensor, Tensor] | None = None,
    num_splits: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """`new` keys and values are first appended to k and v, which needs cache_seqlens."""
    extras = [None if tensor is None else tensor.contiguous() for tensor in (slopes, starts_q, starts_k, *cache)]
    layouts = [None if tensor is None else layout_of(tensor) for tensor in (q, k, v, *extras)]
    settings = (tensorized, new[0].shape[1] if new else 0, num_splits)
    job, launch, copies = _plan(choose, settings, options, *layouts)
    if new:
        append(job, new, (k, v), Cache(*extras[3:]))
    if launch and (copies or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16):
        q, k, v = aligned(q), aligned(k), aligned(v)
        launch = _plan(choose, settings, options, *map(layout_of, (q, k, v)), *layouts[3:]).launch

    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32) if options[-1] else None
    if launch:
        launch([0 if tensor is None else tensor.data_ptr() for tensor in (q, k, v, out, lse, *extras)])
    else:
        fill_unattended(out, lse)
    return out if lse is None else (out, lse)
