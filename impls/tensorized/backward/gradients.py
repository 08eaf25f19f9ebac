"""From tensors to the backward launches. Whatever can be decided without their addresses is decided once, in _plan."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnbench.impls.tensorized.backward.launch import Launches
from attnbench.impls.tensorized.backward.tuning import choose_passes
from attnbench.impls.tensorized.driver import require_hopper
from attnbench.impls.tensorized.layouts import addressable
from attnbench.impls.tensorized.request import Call, Layout, layout_of, read_request


@functools.lru_cache(maxsize=1024)
def _plan(deterministic: bool, dout: Layout, *fields: Any) -> Launches | None:
    """None if there is no query or no key."""
    call = Call(*fields)
    request = read_request(call)
    require_hopper(call.q[3], "backward pass")
    if request.empty:
        return None
    return Launches(call, dout, request, choose_passes(request, deterministic=deterministic))


def gradients(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    slopes: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    options: tuple[float | None, bool, tuple[int, ...], float],
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """dQ, dK and dV, contiguous. `out` and `lse` are what the forward kernel gave for the same arguments."""
    strided = {"dout": addressable(dout), "q": addressable(q), "k": addressable(k), "v": addressable(v)}
    others = {"slopes": slopes, "starts_q": starts_q, "starts_k": starts_k, "out": out, "lse": lse, "dlse": dlse}
    tensors = strided | {name: None if tensor is None else tensor.contiguous() for name, tensor in others.items()}
    layouts = [None if tensor is None else layout_of(tensor) for tensor in list(tensors.values())[:7]]
    launches = _plan(deterministic, *layouts, *options, True)

    dq, dk, dv = (torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in (q, k, v))
    if launches is None:
        return dq.zero_(), dk.zero_(), dv.zero_()
    workspace = q.new_empty(launches.workspace_floats, dtype=torch.float32)
    tensors |= {"dq": dq, "dk": dk, "dv": dv}
    launches(
        {name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()}, workspace.data_ptr()
    )
    return dq, dk, dv
