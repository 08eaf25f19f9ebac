"""From tensors to a launch of the Hopper kernel. What needs no address is decided once, in _plan."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnbench.impls.tensorized.launch import Launch
from attnbench.impls.tensorized.layouts import addressable, is_addressable
from attnbench.impls.tensorized.request import Call, Layout, fill_unattended, layout_of, read_request
from attnbench.impls.tensorized.tuning import choose_variant

_NO_LAYOUTS: tuple[Layout | None, ...] = (None, None, None)
_NO_ADDRESSES: tuple[int, ...] = (0, 0, 0)


@dataclass(frozen=True)
class _Plan:
    lse_shape: tuple[int, ...] | None
    launch: Launch | None = None
    """None if there is no query or no key, or if inputs must be copied first."""
    copies: bool = False


@functools.lru_cache(maxsize=1024)
def _plan(tensorized: bool, *fields: Any) -> _Plan:
    call = Call(*fields)
    request = read_request(call)
    lse_shape = (*call.q[0][:-3], request.heads, request.seq_q) if request.return_lse else None
    if request.empty:
        return _Plan(lse_shape)
    if not all(map(is_addressable, (call.q, call.k, call.v))):
        return _Plan(lse_shape, copies=True)
    return _Plan(lse_shape, Launch(call, request, choose_variant(request, tensorized=tensorized)))


def forward(
    tensorized: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    options: tuple[float | None, bool, tuple[int, ...], float, bool],
) -> Tensor | tuple[Tensor, Tensor]:
    # For short sequences this function is most of the time, so the usual call builds no lists.
    if slopes is None and starts_q is None and starts_k is None:
        extra_layouts, extra_addresses = _NO_LAYOUTS, _NO_ADDRESSES
    else:
        extras = [None if tensor is None else tensor.contiguous() for tensor in (slopes, starts_q, starts_k)]
        extra_layouts = tuple(None if tensor is None else layout_of(tensor) for tensor in extras)
        extra_addresses = tuple(0 if tensor is None else tensor.data_ptr() for tensor in extras)
    plan = _plan(tensorized, layout_of(q), layout_of(k), layout_of(v), *extra_layouts, *options)
    q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if plan.copies or (plan.launch and (q_at | k_at | v_at) % 16):
        return forward(tensorized, addressable(q), addressable(k), addressable(v), slopes, starts_q, starts_k, options)

    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = None if plan.lse_shape is None else q.new_empty(plan.lse_shape, dtype=torch.float32)
    if plan.launch:
        plan.launch(q_at, k_at, v_at, out.data_ptr(), 0 if lse is None else lse.data_ptr(), *extra_addresses)
    else:
        fill_unattended(out, lse)
    return out if lse is None else (out, lse)
