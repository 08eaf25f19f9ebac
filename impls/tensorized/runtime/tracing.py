"""torch's tracers and transforms see only operators, so a launch outside one would silently go missing from them."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PROXY = torch._C._TorchDispatchModeKey.PROXY
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def needs_operator(*tensors: Tensor) -> bool:
    """Whether anything but autograd must see the call."""
    return (
        torch.compiler.is_compiling()
        or type(tensors[0]) is not Tensor
        or tensors[0].is_meta
        or (torch.is_autocast_enabled() and any(x.dtype != torch.get_autocast_dtype("cuda") for x in tensors))
        or torch._C._len_torch_dispatch_stack() > 0
        or _tracer() is not None
    )


def is_recorded() -> bool:
    """Whether the call goes into a graph that has no guards, unlike those of torch.compile."""
    return not torch.compiler.is_compiling() and _tracer() is not None


def _tracer() -> str | None:
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if torch._C._get_dispatch_mode(_PROXY) or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return "make_fx or torch.export"
    return "a torch.func transform" if torch._C._are_functorch_transforms_active() else None


def refuse_tangents(tensors: Iterable[Tensor | None]) -> None:
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x)[1] is not None for x in tensors
    ):
        raise NotImplementedError("tensorized has no forward-mode derivative (torch.func.jvp, forward_ad)")


def refuse_tracing(tensors: Iterable[Tensor]) -> None:
    """For the calls that have no operator. torch.compile breaks its graph around them, which is safe."""
    refuse_tangents(tensors)
    if is_recorded():
        raise NotImplementedError(f"tensorized takes no KV cache, FP8 or `out` under {_tracer()}")
