"""Which kernel serves a call. All that doesn't depend on addresses is decided once for each kind of call."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnbench.impls.tensorized.common import layouts
from attnbench.impls.tensorized.common.layouts import Layout, Tensors
from attnbench.impls.tensorized.common.request import Options, Request, read_request
from attnbench.impls.tensorized.decode import decode
from attnbench.impls.tensorized.flex import kernels as flex
from attnbench.impls.tensorized.runtime.gpu import GpuSpec, gpu_spec
from attnbench.impls.tensorized.runtime.tracing import refuse_tracing
from attnbench.impls.tensorized.sm80 import backward as sm80_backward
from attnbench.impls.tensorized.sm80 import forward as sm80_forward
from attnbench.impls.tensorized.sm90_backward import backward as sm90_backward
from attnbench.impls.tensorized.sm90_bias import launches as sm90_bias
from attnbench.impls.tensorized.sm90_bias import plan as sm90_bias_plan
from attnbench.impls.tensorized.sm90_forward import forward as sm90_forward
from attnbench.impls.tensorized.sm90_serving import serving as sm90_serving


class Route(NamedTuple):
    serves: Callable[[Request, GpuSpec], bool]
    prepare: Callable[[Request, GpuSpec], Callable[[Tensors], None]]
    """Returns what launches the kernels, given the inputs and the allocated outputs."""
    can_read: Callable[[Layout], bool]
    """Inputs in other layouts are copied first."""


# The first route that serves a request is taken.
ROUTES = {
    "forward": (
        Route(flex.serves, flex.prepare_forward, layouts.suits_tma),
        Route(sm90_bias_plan.serves, sm90_bias.prepare_forward, layouts.suits_tma),
        Route(sm90_serving.serves, sm90_serving.prepare, layouts.suits_tma),
        Route(decode.serves, decode.prepare, layouts.has_aligned_rows),
        Route(sm90_forward.serves, sm90_forward.prepare, layouts.suits_tma),
        Route(lambda request, gpu: True, sm80_forward.prepare, layouts.has_aligned_rows),
    ),
    "backward": (
        Route(flex.serves, flex.prepare_backward, layouts.suits_tma),
        Route(sm90_bias_plan.serves, sm90_bias.prepare_backward, layouts.suits_tma),
        Route(sm90_backward.serves, sm90_backward.prepare, layouts.suits_tma),
        Route(lambda request, gpu: True, sm80_backward.prepare, layouts.has_aligned_rows),
    ),
}
_STRIDED = ("q", "k", "v", "dout")


class _Plan(NamedTuple):
    request: Request
    launch: Callable[[Tensors], None] | None = None
    """None if there is no query or no key, or if inputs must be copied first."""
    copies: tuple[str, ...] = ()
    padded: bool = False
    """Whether the launch is for head dims that were padded to multiples of 8."""


@functools.lru_cache(maxsize=1024)
def _plan(direction: str, options: Options, *signature: Any) -> _Plan:
    request = read_request(layouts.from_signature(signature), options)
    gpu = gpu_spec(request.device)
    if request.empty:
        return _Plan(request)
    if request.head_dim % 8 or request.value_dim % 8:
        return _Plan(request, padded=True)
    route = next(route for route in ROUTES[direction] if route.serves(request, gpu))
    copies = tuple(name for name, layout in request.layouts.items() if name in _STRIDED and not route.can_read(layout))
    return _Plan(request, None if copies else route.prepare(request, gpu), copies)


def _plan_and_copy(direction: str, tensors: Tensors, options: Options) -> _Plan:
    """Replaces the inputs that the kernel can't read in place with copies."""
    plan = _plan(direction, options, *layouts.signature(tensors))
    if plan.padded:
        rows = {name: tensors[name] for name in (*_STRIDED, "out") if name in tensors}
        tensors |= {name: torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % 8)) for name, tensor in rows.items()}
        launch = _plan_and_copy(direction, tensors, options._replace(softmax_scale=plan.request.scale)).launch
        return plan._replace(launch=launch)
    misaligned = [name for name in _STRIDED if name in tensors and tensors[name].data_ptr() % 16]
    if not (misaligned or plan.copies):
        return plan
    tensors |= {name: layouts.contiguous_copy(tensors[name]) for name in {*misaligned, *plan.copies}}
    return _plan(direction, options, *layouts.signature(tensors))


def forward(tensors: Tensors, options: Options, out: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the output, and the LSE if it is asked for. Neither has a gradient."""
    refuse_tracing(tensors.values())
    request, launch, _, padded = _plan_and_copy("forward", tensors, options)
    q = tensors["q"]
    in_place = out is not None and _can_write(out, q, request) and not padded
    result = tensors["out"] = (
        out if out is not None and in_place else q.new_empty((*q.shape[:-1], tensors["v"].shape[-1]))
    )
    if options.return_lse:
        tensors["lse"] = q.new_empty(request.lse_shape, dtype=torch.float32)
    if launch:
        launch(tensors)
    else:
        fill_unattended(tensors)
    if padded:
        result = result[..., : request.value_dim].contiguous()
    if out is not None and not in_place:
        result = out.copy_(result)
    return (result, tensors["lse"]) if options.return_lse else result


def _can_write(out: Tensor, q: Tensor, request: Request) -> bool:
    """Whether the kernels can write to the caller's `out` directly."""
    shape = (*q.shape[:-1], request.value_dim)
    if (out.shape, out.dtype, out.device) != (shape, q.dtype, q.device):
        given = f"{out.dtype} of shape {tuple(out.shape)} on {out.device}"
        raise ValueError(f"out must be {q.dtype} of shape {shape} on {q.device}, not {given}")
    return out.is_contiguous() and out.data_ptr() % 16 == 0


def fill_unattended(tensors: Tensors) -> None:
    """Writes the results of a call without keys."""
    tensors["out"].zero_()
    if "lse" in tensors:
        tensors["lse"][...] = tensors["sinks"][:, None] if "sinks" in tensors else -math.inf


def backward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dQ, dK and dV. Besides the forward's inputs, `tensors` has its out and lse, dout, and perhaps dlse."""
    request, launch, _, padded = _plan_and_copy("backward", tensors, options)
    dq, dk, dv = (torch.empty_like(tensors[name], memory_format=torch.contiguous_format) for name in "qkv")
    if launch is None:
        if "dsinks" in tensors and "dlse" in tensors:  # Without keys, the LSE is the sink.
            tensors["dsinks"].copy_(tensors["dlse"])
        return dq.zero_(), dk.zero_(), dv.zero_()
    launch(tensors | {"dq": dq, "dk": dk, "dv": dv})
    if padded:
        dq, dk = (gradient[..., : request.head_dim].contiguous() for gradient in (dq, dk))
        dv = dv[..., : request.value_dim].contiguous()
    return dq, dk, dv
