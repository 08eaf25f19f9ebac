"""Prepares launches of the Hopper kernels with a call's traced functions compiled in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from attnbench.impls.tensorized.common.backward.launches import prepare_passes
from attnbench.impls.tensorized.common.backward.variant import PARAMS as BACKWARD_PARAMS
from attnbench.impls.tensorized.common.backward.variant import choose_tilings
from attnbench.impls.tensorized.common.layouts import Tensors
from attnbench.impls.tensorized.common.request import Mods, Request
from attnbench.impls.tensorized.flex.gradients import Summing, empty_sums, fraction_bits, to_floats
from attnbench.impls.tensorized.flex.program import MOST_FLOATS, MOST_INTEGERS, MOST_TENSORS
from attnbench.impls.tensorized.flex.tracing import trace
from attnbench.impls.tensorized.runtime.build import Variant
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.launch import Address
from attnbench.impls.tensorized.runtime.params import F32, I32, I64, POINTER, CStruct, c_struct
from attnbench.impls.tensorized.sm90_backward.backward import BackwardVariant
from attnbench.impls.tensorized.sm90_bias.plan import require_mask_kernels
from attnbench.impls.tensorized.sm90_forward import forward as sm90_forward
from attnbench.impls.tensorized.sm90_forward.variant import PARAMS as FORWARD_PARAMS
from attnbench.impls.tensorized.sm90_forward.variant import ForwardVariant

_TENSORS = [f"tensor_{place}" for place in range(MOST_TENSORS)]
_GRADIENTS = [f"gradient_{place}" for place in range(MOST_TENSORS)]
_FLEX_PARAMS = c_struct(
    "FlexParams",
    (c_struct("TileLists", (POINTER, "lists"), (I64, "batch_step head_step tile_step")), "tiles"),
    (POINTER, " ".join(_TENSORS + _GRADIENTS)),
    (I64 * MOST_INTEGERS, "integers"),
    (F32 * MOST_FLOATS, "floats"),
    (F32, "scale"),
    (I32, "fraction_bits"),
)
_POINTERS = f"const void *{', *'.join(_TENSORS)}; void *{', *'.join(_GRADIENTS)};\n"


def _with_flex(params: CStruct) -> CStruct:
    return c_struct("Params", *((c_type, name) for name, c_type, *_ in params._fields_), (_FLEX_PARAMS, "flex"))


@dataclass(frozen=True, kw_only=True)
class _Traced(Variant):
    code: str = ""
    mask_mod: bool = False
    score_mod: bool = False
    sparse: bool = False
    """Whether there are lists of the tiles to visit."""
    summing: Summing = Summing.FLOATS

    def macros(self) -> dict[str, int]:
        return super().macros() | {"flex": True, "most_integers": MOST_INTEGERS, "most_floats": MOST_FLOATS}

    def generated(self) -> dict[str, str]:
        return super().generated() | {"generated/mods.cuh": self.code, "generated/pointers.cuh": _POINTERS}


@dataclass(frozen=True, kw_only=True)
class FlexForwardVariant(_Traced, ForwardVariant):
    source, params = "flex/forward.cu", _with_flex(FORWARD_PARAMS)


@dataclass(frozen=True, kw_only=True)
class FlexBackwardVariant(_Traced, BackwardVariant):
    source, params = "flex/backward.cu", _with_flex(BACKWARD_PARAMS)


# The dense kernels' tilings whose blocks divide the lists' tiles of 128 x 128.
_FORWARD = (
    FlexForwardVariant(dim=32, narrow_values=64, k_stages=4, v_stages=4, q_register_steps=2, early_exps=64),
    FlexForwardVariant(dim=64, k_stages=4, v_stages=4, q_register_steps=4, early_exps=64),
    FlexForwardVariant(dim=128, q_register_steps=4, early_exps=32, ones_panel=True),
    FlexForwardVariant(dim=256, block_keys=64, k_stages=3, staged_output=False),
)
_DEEP = FlexBackwardVariant(dim=128, streamed_s_stages=3, streamed_dp_stages=3, early_pass=True)
_FUSED = replace(_DEEP, dq=True, dk=True, dv=True, staged_dq=True, staged_output=True)
_WIDE = FlexBackwardVariant(dim=256, streamed_dp_stages=1, early_pass=True)
_BACKWARD = (
    (replace(_FUSED, dim=64, block_rows=128, streamed_s_stages=2, streamed_dp_stages=2, early_pass=False),),
    (_FUSED,),
    (replace(_DEEP, dk=True, dv=True), replace(_DEEP, dq=True)),
    (replace(_WIDE, dv=True, streamed_dp_stages=3, early_pass=False), replace(_WIDE, dk=True), replace(_WIDE, dq=True)),
)


@dataclass(frozen=True, kw_only=True)
class _FlexRequest(Request):
    """`lists` names the tensor of lists that the launches walk, if the call has any."""

    lists: str

    def values(self) -> dict[str, Any]:
        mods, layout = self.options.mods or Mods(), self.layouts.get(self.lists)
        axes = zip(layout.shape, layout.strides, strict=True) if layout else [(1, 0)] * 4
        batch_step, head_step, tile_step, _ = (stride * (size > 1) for size, stride in axes)
        tiles = {"lists": Address(self.lists), "batch_step": batch_step, "head_step": head_step, "tile_step": tile_step}
        flex = {"tiles": tiles, "integers": mods.integers, "floats": mods.floats, "scale": self.scale}
        flex["fraction_bits"] = _fraction_bits(self)
        # A score function gives scores that are scaled already.
        return super().values() | {"flex": flex} | ({"scale": math.log2(math.e)} if mods.has_score else {})


def _fraction_bits(r: Request) -> int:
    loads = (r.options.mods or Mods()).code.count("add_gradient(")
    return fraction_bits(loads * r.batch * r.heads * r.seq_q * r.seq_k)


def serves(request: Request, gpu: GpuSpec) -> bool:
    if request.options.mods is not None:
        require_mask_kernels(request, gpu)
    return request.options.mods is not None


def _switches(mods: Mods | None, *, sparse: bool) -> dict[str, Any]:
    mods = mods or Mods()
    return {"code": mods.code, "mask_mod": mods.has_mask, "score_mod": mods.has_score, "sparse": sparse}


def _fit_registers(variant: FlexForwardVariant) -> FlexForwardVariant:
    """A score function needs the registers that would hold Q. Early exponentials lose beside a narrow head's LSE."""
    if not variant.score_mod:
        return replace(variant, early_exps=0) if variant.write_lse and variant.dim < 128 else variant
    if variant.ones_panel:
        variant = replace(variant, ones_panel=False, k_stages=3)
    return replace(
        variant, any_scale=False, early_exps=0, q_register_steps=variant.q_register_steps * (variant.dim < 128)
    )


def prepare_forward(r: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    tiling = next(each for each in _FORWARD if each.dim >= r.head_dim and each.value_dim >= r.value_dim)
    variant = replace(tiling.for_request(r), **_switches(r.options.mods, sparse="key_lists" in r.layouts))
    return sm90_forward.prepare(_FlexRequest(**vars(r), lists="key_lists"), gpu, _fit_registers(variant))


def _gains_by_helpers(r: Request, first: FlexBackwardVariant) -> bool:
    """Helpers take registers that a score function needs. They gain nothing at dim 64, and lose under sparser masks."""
    if not (lengths := r.options.list_lengths) or first.score_mod or not (first.fused and first.dim == 128):
        return False
    tiles_per_query_tile = lengths.mean * r.seq_k / r.seq_q
    return tiles_per_query_tile >= (11 if lengths.scattered else 7)


def prepare_backward(r: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    switches = _switches(r.options.mods, sparse="key_lists" in r.layouts)
    passes = [replace(each, bf16=r.bf16, **switches) for each in choose_tilings(r, _BACKWARD)]
    passes[0] = replace(passes[0], background=_gains_by_helpers(r, passes[0]))
    gradients = [name for name in _GRADIENTS if name in r.layouts]
    if not (gradients and r.options.deterministic):
        return _prepare_passes(r, gpu, passes)
    # A deterministic call's last pass gives dQ, and so it is the one that adds to these gradients.
    *others, last = passes
    find_largest = _prepare_passes(r, gpu, [replace(last, summing=Summing.FIND_LARGEST)])
    add_terms, bits = _prepare_passes(r, gpu, [*others, replace(last, summing=Summing.FIXED_POINT)]), _fraction_bits(r)

    def launch(tensors: Tensors) -> None:
        sums = {name: empty_sums(tensors[name]) for name in gradients}
        find_largest(tensors | sums)
        add_terms(tensors | sums)
        for name in gradients:
            tensors[name].copy_(to_floats(sums[name], bits))

    return launch


def _prepare_passes(r: Request, gpu: GpuSpec, passes: list[FlexBackwardVariant]) -> Callable[[Tensors], None]:
    lists = {True: "query_lists", False: "key_lists"}
    return prepare_passes(
        r, gpu, passes, lambda variant: _FlexRequest(**vars(r), lists=lists[variant.keys_resident]).values()
    )


def covering_set() -> list[Variant]:
    """Each tiling with a causal mask in lists, and the most used ones with a score function that loads a bias."""
    bias = torch.empty(1, 1, requires_grad=True)
    causal, _ = trace(lambda batch, head, query, key: query >= key, None, bias.device)
    biased, _ = trace(None, lambda score, batch, head, query, key: score + bias[head, query - key], bias.device)
    masked, scored = _switches(causal, sparse=True), _switches(biased, sparse=False)
    forward = [replace(each, **masked) for each in _FORWARD] + [replace(_FORWARD[2], **scored)]
    backward = [replace(each, **masked) for passes in _BACKWARD[:3] for each in passes]
    return [*map(_fit_registers, forward), *backward]
