"""The kernels as `torch.ops.attnbench.tensorized`, for autograd, autocast and `torch.compile`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnbench.impls.tensorized import dispatch
from attnbench.impls.tensorized.backward.gradients import gradients

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? slopes, Tensor? starts_q, Tensor? starts_k, "
    "float? scale, bool causal, SymInt left, SymInt right, float softcap, bool deterministic"
)
_TENSORS = 6

# Not custom_op, whose first call imports the compiler, which takes seconds.
_library = torch.library.Library("attnbench", "FRAGMENT")
_library.define(f"tensorized({_PROBLEM}, str flavour, bool with_lse) -> (Tensor, Tensor)")
_library.define(
    f"tensorized_backward(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_PROBLEM}) -> (Tensor, Tensor, Tensor)"
)
forward_op = torch.ops.attnbench.tensorized.default
backward_op = torch.ops.attnbench.tensorized_backward.default


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    slopes, starts_q, starts_k, scale, causal, left, right, softcap, _, flavour, with_lse = rest
    options = (scale, causal, (left, right), softcap, with_lse)
    result = dispatch.forward(flavour, q, k, v, slopes, starts_q, starts_k, options)
    return result if isinstance(result, tuple) else (result, q.new_empty(0, dtype=torch.float32))


def _forward_fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if rest[-1] else (0,)
    return q.new_empty(q.shape), q.new_empty(lse_shape, dtype=torch.float32)


def _forward_autocast(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """Only q, k and v are cast: ALiBi's slopes stay in fp32."""
    dtype = torch.get_autocast_dtype("cuda")
    inputs = [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)]
    with torch.autocast("cuda", enabled=False):
        return forward_op(*inputs, *rest)


def _backward(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *problem: Any) -> tuple[Tensor, ...]:
    q, k, v, slopes, starts_q, starts_k, scale, causal, left, right, softcap, deterministic = problem
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    options = (scale, causal, (left, right), softcap)
    return gradients(dout, dlse, q, k, v, out, lse, slopes, starts_q, starts_k, options, deterministic)


def _backward_fake(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *problem: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in problem[:3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    slopes, (*ctx.settings, flavour, with_lse) = inputs[3], inputs[_TENSORS:]
    if slopes is not None and slopes.requires_grad:
        raise NotImplementedError("tensorized has no gradient for alibi_slopes: detach them")
    if flavour == dispatch.PORTABLE:
        raise NotImplementedError(f"{flavour} has no backward pass: detach the inputs or use torch.no_grad()")
    if not with_lse:
        raise ValueError("tensorized's backward pass needs with_lse=True")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_TENSORS])


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, *saved = ctx.saved_tensors
    found = backward_op(torch.zeros_like(out) if dout is None else dout, dlse, out, *saved, *ctx.settings)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("tensorized has no second derivative")


_library.impl("tensorized", _forward, "CompositeExplicitAutograd")
_library.impl("tensorized", _forward_autocast, "AutocastCUDA")
_library.impl("tensorized_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward_op, _forward_fake, lib=_library)
torch.library.register_fake(backward_op, _backward_fake, lib=_library)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_remember, lib=_library)
torch.library.register_autograd(backward_op, _refuse_second_derivative, lib=_library)
