"""From tensors to a launch. Whatever can be decided without their addresses is decided once, in _plan."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnbench.impls.tensorized.launch import Launch, is_addressable
from attnbench.impls.tensorized.request import Call, Layout, read_request
from attnbench.impls.tensorized.tuning import choose_variant


@dataclass(frozen=True)
class _Plan:
    lse_shape: tuple[int, ...] | None
    launch: Launch | None = None
    """None if there is no query or no key, or if inputs must be copied first."""
    copies: bool = False


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _require_hopper(device: torch.device) -> None:
    if device.type != "cuda":
        raise NotImplementedError(f"tensorized needs a Hopper GPU (H100 or H200), but q is on {device}")
    if torch.cuda.get_device_capability(device) != (9, 0):
        name = torch.cuda.get_device_name(device)
        raise NotImplementedError(f"tensorized needs a Hopper GPU (H100 or H200), but {device} is {name}")


@functools.lru_cache(maxsize=1024)
def _plan(tensorized: bool, *fields: Any) -> _Plan:
    call = Call(*fields)
    request = read_request(call)
    _require_hopper(call.q[3])
    lse_shape = (*call.q[0][:-3], request.heads, request.seq_q) if request.return_lse else None
    if 0 in (request.batch, request.heads, request.seq_q, request.seq_k):
        return _Plan(lse_shape)
    if not all(map(is_addressable, (call.q, call.k, call.v))):
        return _Plan(lse_shape, copies=True)
    return _Plan(lse_shape, Launch(call, request, choose_variant(request, tensorized=tensorized)))


def _addressable(tensor: Tensor) -> Tensor:
    if is_addressable(_layout(tensor)) and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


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
    wants_grad = q.requires_grad or k.requires_grad or v.requires_grad or (slopes is not None and slopes.requires_grad)
    if wants_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "tensorized has no backward pass, but an input requires grad: detach it or use torch.no_grad()"
        )
    extras = [None if tensor is None else tensor.contiguous() for tensor in (slopes, starts_q, starts_k)]
    layouts = [None if tensor is None else _layout(tensor) for tensor in (q, k, v, *extras)]
    plan = _plan(tensorized, *layouts, *options)
    q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if plan.copies or (plan.launch and (q_at | k_at | v_at) % 16):
        return forward(
            tensorized, _addressable(q), _addressable(k), _addressable(v), slopes, starts_q, starts_k, options
        )

    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = None if plan.lse_shape is None else q.new_empty(plan.lse_shape, dtype=torch.float32)
    if plan.launch:
        optional = [0 if tensor is None else tensor.data_ptr() for tensor in (lse, *extras)]
        plan.launch(q_at, k_at, v_at, out.data_ptr(), *optional)
    else:
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
    return out if lse is None else (out, lse)
