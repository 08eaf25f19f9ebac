"""The kernels as `torch.ops.attnbench.tensorized`, for autograd, autocast, tracing and `torch.compile`."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attnbench.impls.tensorized.common.layouts import Tensors, side_tensors
from attnbench.impls.tensorized.common.request import Options
from attnbench.impls.tensorized.runtime import dispatch
from attnbench.impls.tensorized.runtime.tracing import needs_operator


class OpArguments(NamedTuple):
    """The forward operator's arguments, which torch passes by position. The backward operator takes them too."""

    q: Tensor
    k: Tensor
    v: Tensor
    alibi_slopes: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    softmax_scale: float | None
    causal: bool
    left: int
    right: int
    softcap: float
    deterministic: bool
    impl: str
    with_lse: bool
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None

    def tensors(self) -> Tensors:
        return {"q": self.q, "k": self.k, "v": self.v} | side_tensors(
            alibi_slopes=self.alibi_slopes,
            cu_seqlens_q=self.cu_seqlens_q,
            cu_seqlens_k=self.cu_seqlens_k,
            sinks=self.sinks,
            dropout_seed=self.dropout_seed,
        )

    def options(self) -> Options:
        return Options(
            softmax_scale=self.softmax_scale,
            causal=self.causal,
            window_size=(self.left, self.right),
            softcap=self.softcap,
            dropout_p=self.dropout_p,
            return_lse=self.with_lse,
            deterministic=self.deterministic or torch.are_deterministic_algorithms_enabled(),
            impl=self.impl,
        )


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? alibi_slopes, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "float? softmax_scale, bool causal, SymInt left, SymInt right, float softcap, bool deterministic, "
    "str impl, bool with_lse, Tensor? sinks=None, float dropout_p=0.0, Tensor? dropout_seed=None"
)
_TENSORS = [argument.split()[1].partition("=")[0] for argument in _ARGUMENTS.split(", ") if "Tensor" in argument]
_DIFFERENTIABLE = ("q", "k", "v", "sinks")

# torch.library.custom_op would import the compiler at its first call, which takes seconds.
_library = torch.library.Library("attnbench", "FRAGMENT")
_library.define(f"tensorized({_ARGUMENTS}) -> (Tensor, Tensor)")
_library.define(
    f"tensorized_backward(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
forward_op = torch.ops.attnbench.tensorized.default
backward_op = torch.ops.attnbench.tensorized_backward.default


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = OpArguments(*arguments)
    result = dispatch.forward(call.tensors(), call.options())
    return result if isinstance(result, tuple) else (result, call.q.new_empty(0, dtype=torch.float32))


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = OpArguments(*arguments)
    *batch, seq_q, heads, _ = call.q.shape
    lse = call.q.new_empty((*batch, heads, seq_q) if call.with_lse else (0,), dtype=torch.float32)
    return call.q.new_empty((*batch, seq_q, heads, call.v.shape[-1])), lse


def _forward_autocast(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """Only q, k and v are cast: ALiBi's slopes and the sinks stay in fp32."""
    dtype = torch.get_autocast_dtype("cuda")
    inputs = [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)]
    with torch.autocast("cuda", enabled=False):
        return forward_op(*inputs, *rest)


def _backward(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = OpArguments(*arguments)
    tensors = call.tensors() | {"dout": dout} | side_tensors(dlse=dlse, out=out, lse=lse)
    if call.sinks is None:
        return *dispatch.backward(tensors, call.options()), lse.new_empty(0)
    rows = tensors["dsinks"] = lse.new_zeros(lse.shape)
    return *dispatch.backward(tensors, call.options()), rows.sum((0, 2) if rows.ndim == 3 else 1).to(call.sinks.dtype)


def _backward_fake(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    inputs = [getattr(OpArguments(*arguments), name) for name in _DIFFERENTIABLE]
    return tuple(lse.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = OpArguments(*inputs)
    if call.alibi_slopes is not None and call.alibi_slopes.requires_grad:
        raise NotImplementedError("tensorized has no gradient for alibi_slopes: detach them")
    if not call.with_lse:
        raise ValueError("tensorized's backward pass needs with_lse=True")
    ctx.set_materialize_grads(False)
    ctx.settings = call._asdict()
    ctx.save_for_backward(*output, *map(ctx.settings.pop, _TENSORS))


def _is_watched(*gradients: Tensor | None) -> bool:
    """Whether anything must see the backward pass as an operator: a second derivative, a tracer or a transform."""
    given = [x for x in gradients if x is not None]
    return (
        torch.is_grad_enabled()
        or not given
        or needs_operator(*given)
        or any(map(torch._C._functorch.is_legacy_batchedtensor, given))
    )


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *saved = ctx.saved_tensors
    call = OpArguments(**ctx.settings, **dict(zip(_TENSORS, saved, strict=True)))
    backward = backward_op if _is_watched(dout, dlse) else _backward
    found = backward(torch.zeros_like(out) if dout is None else dout, dlse, out, lse, *call)
    gradients = dict(zip(_DIFFERENTIABLE, found, strict=True))
    # torch leaves out the last arguments where they have their default values.
    wanted = zip(call._fields, ctx.needs_input_grad, strict=False)
    return tuple(gradients[name] if is_wanted else None for name, is_wanted in wanted)


class _EagerAttention(torch.autograd.Function):
    """The operator for calls that only autograd sees. It leaves out the dispatcher, which costs more than the rest."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*arguments)
        _setup_context(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *gradients)


eager_op: Callable[..., tuple[Tensor, Tensor]] = _EagerAttention.apply


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("tensorized has no second derivative")


_library.impl("tensorized", _forward, "CompositeExplicitAutograd")
_library.impl("tensorized", _forward_autocast, "AutocastCUDA")
_library.impl("tensorized_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward_op, _forward_fake, lib=_library)
torch.library.register_fake(backward_op, _backward_fake, lib=_library)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_setup_context, lib=_library)
torch.library.register_autograd(backward_op, _refuse_second_derivative, lib=_library)
