"""Attention with mask and score functions, under autograd, and under the signature of torch's flex_attention."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from attnbench.impls.tensorized.common.layouts import Layout, Tensors, from_signature, side_tensors, signature
from attnbench.impls.tensorized.common.request import Options, check_qkv, read_request
from attnbench.impls.tensorized.flex.blocks import block_lists, mask_in_tiles
from attnbench.impls.tensorized.flex.lengths import PendingLengths
from attnbench.impls.tensorized.flex.memo import trace_or_recall
from attnbench.impls.tensorized.flex.tracing import Mod
from attnbench.impls.tensorized.runtime import dispatch
from attnbench.impls.tensorized.sm90_bias.plan import suits

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, lengths: PendingLengths | None, names: tuple[str, ...], *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, lse = cast(tuple[Tensor, Tensor], dispatch.forward(dict(zip(names, tensors, strict=True)), options))
        ctx.options, ctx.lengths, ctx.names = options, lengths, names
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *saved = ctx.saved_tensors
        inputs = dict(zip(ctx.names, saved, strict=True))
        captured = {name: each for name, each in inputs.items() if name.startswith("tensor_") and each.requires_grad}
        sums = {name: lse.new_zeros(each.shape, dtype=torch.float64) for name, each in captured.items()}
        deterministic = ctx.options.deterministic or torch.are_deterministic_algorithms_enabled()
        # The schedule decides the order of sums, and a graph may have to do without the lengths.
        lengths = ctx.lengths.read() if ctx.lengths and not deterministic else None
        options = ctx.options._replace(deterministic=deterministic, list_lengths=lengths)
        tensors = inputs | {name.replace("tensor", "gradient"): each for name, each in sums.items()}
        tensors |= side_tensors(dlse=dlse, out=out, lse=lse) | {"dout": torch.zeros_like(out) if dout is None else dout}
        if "bias" in inputs and inputs["bias"].requires_grad:
            sums["bias"] = tensors["dbias"] = torch.empty_like(inputs["bias"], memory_format=torch.contiguous_format)
        gradients = dict(zip("qkv", dispatch.backward(tensors, options), strict=True)) | sums
        by_input = (gradients[name].to(inputs[name].dtype) if name in gradients else None for name in ctx.names)
        return None, None, None, *by_input


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, score_mod: Mod | None, mask: "BlockMask | Mod | None"
) -> Tensor | tuple[Tensor, Tensor]:
    """q, k and v are (batch, seq, heads, dim). `mask` is a BlockMask, or a function to apply to every score."""
    if torch.compiler.is_compiling():
        # The functions are traced here, and not by torch.compile, which breaks its graph around the call.
        return cast(Tensor, torch.compiler.disable(attend)(q, k, v, options, score_mod, mask))
    tensors, lengths = _operands(q, k, v), None
    check_qkv(*map(Layout.of, tensors.values()), packed=False)
    if mask is not None and not callable(mask):
        lists = block_lists(mask, q, k)
        tensors |= {"key_lists": lists.key_lists, "query_lists": lists.query_lists}
        mask, lengths = mask_in_tiles(mask, lists), lists.lengths
    mods, captured = trace_or_recall(mask, score_mod, q.device)
    tensors |= {f"tensor_{place}": tensor for place, tensor in enumerate(captured)}
    return _run(tensors, options._replace(mods=mods), lengths)


def _operands(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
    if torch.is_autocast_enabled():
        q, k, v = (x.to(torch.get_autocast_dtype("cuda")) for x in (q, k, v))
    return {"q": q, "k": k, "v": v}


def _run(tensors: Tensors, options: Options, lengths: PendingLengths | None = None) -> Tensor | tuple[Tensor, Tensor]:
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())):
        return dispatch.forward(tensors, options)
    out, lse = _Attend.apply(options._replace(return_lse=True), lengths, tuple(tensors), *tensors.values())  # type: ignore[no-untyped-call]
    return (out, lse) if options.return_lse else cast(Tensor, out)


class Modifiers(NamedTuple):
    """The arguments of `attention` that change or hide scores. Beside any of the others, ALiBi is traced too."""

    bias: Tensor | None
    mask: Tensor | None
    block_mask: "BlockMask | None"
    score_mod: Mod | None
    alibi_slopes: Tensor | None


def _like_scores(name: str, tensor: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Gives a tensor the four axes of the scores. Consecutive sequences may share an entry of the first."""
    tensor = tensor[(None,) * (4 - tensor.ndim)] if tensor.ndim < 4 else tensor
    fits = all(size in (1, wanted) for size, wanted in zip(tensor.shape[1:], scores[1:], strict=False))
    if tensor.ndim > 4 or not fits or not len(tensor) or scores[0] % len(tensor):
        raise ValueError(f"{name} of shape {tuple(tensor.shape)} doesn't broadcast to the scores, {scores}")
    if 0 in tensor.stride() and not (tensor.requires_grad and torch.is_grad_enabled()):
        # What the caller has expanded is shared all the same.
        return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return tensor


@functools.lru_cache(maxsize=1024)
def _suits_tables(options: Options, *tensors: Any) -> bool:
    return suits(read_request(from_signature(tensors), options))


def _reader(tensor: Tensor | None, sequences: int) -> Mod | None:
    if tensor is None:
        return None
    sharing = max(sequences // len(tensor), 1)

    def read(batch: Any, *rest: Any) -> Any:
        return tensor[
            batch // sharing, *(0 if size == 1 else index for size, index in zip(tensor.shape[1:], rest, strict=True))
        ]

    return read


def attend_modified(
    q: Tensor, k: Tensor, v: Tensor, options: Options, given: Modifiers
) -> Tensor | tuple[Tensor, Tensor]:
    """The order is the scale, softcap, score_mod, the bias and ALiBi, and then the masks."""
    if torch.compiler.is_compiling():
        return cast(Tensor, torch.compiler.disable(attend_modified)(q, k, v, options, given))
    if not q.ndim == k.ndim == 4:
        raise ValueError(f"with a mask or bias, q and k must be (batch, seq, heads, dim), not {q.shape} and {k.shape}")
    scores, cap, slopes = (len(q), q.shape[2], q.shape[1], k.shape[1]), options.softcap, given.alibi_slopes
    if given.mask is not None and given.mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean, not {given.mask.dtype}: pass numbers as a bias")
    named = {
        "bias": given.bias,
        "mask": given.mask,
        "alibi_slopes": None if slopes is None else slopes[..., None, None],
    }
    dense = {name: _like_scores(name, tensor, scores) for name, tensor in named.items() if tensor is not None}
    if slopes is None and given.block_mask is None and given.score_mod is None:
        tensors = _operands(q, k, v) | dense
        if "mask" in dense and dense["mask"].shape[2:] == (1, scores[3]):
            tensors["key_mask"] = tensors.pop("mask")
        if _suits_tables(options, *signature(tensors)):
            return _run(tensors, options)
    bias, mask, slope = (_reader(dense.get(name), len(q)) for name in named)
    # A BlockMask's full blocks skip the mask function, so a dense mask beside one goes into the score function.
    hides = mask if given.block_mask is not None else None
    given_mod, shift = given.score_mod, scores[3] - scores[2]

    def score_mod(score: Any, *at: Any) -> Any:
        score = cap * torch.tanh(score * (1 / cap)) if cap else score
        score = score if given_mod is None else given_mod(score, *at)
        score = score if bias is None else score + bias(*at)
        score = score if slope is None else score - slope(*at) * abs(at[2] + shift - at[3])
        return score if hides is None else torch.where(hides(*at), score, -torch.inf)

    modified = cap or any(each is not None for each in (given_mod, bias, slope, hides))
    visible = mask if given.block_mask is None else given.block_mask
    return attend(q, k, v, options._replace(softcap=0.0), score_mod if modified else None, visible)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch.nn.attention.flex_attention, with no need for torch.compile. Tensors are (batch, heads, seq, dim).

    `kernel_options` tune torch's own kernels, and have no effect here. Raises NotImplementedError, with its name, for
    an operation that can't be traced.
    """
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError("query, key and value must be (batch, heads, seq, dim)")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(f"{query.shape[1]} query heads over {key.shape[1]} key heads need enable_gqa=True")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("tensorized returns no max_scores")
    key, value = (x.expand(len(query), -1, -1, -1) if len(x) == 1 else x for x in (key, value))
    with_lse = bool(return_lse or (return_aux is not None and return_aux.lse))
    options = Options(softmax_scale=None if scale is None else float(scale), return_lse=with_lse)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    result = attend(q, k, v, options, score_mod, block_mask)
    out, lse = result if isinstance(result, tuple) else (result, None)
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput

        return out.transpose(1, 2), AuxOutput(lse=lse)
    return (out.transpose(1, 2), lse) if with_lse else out.transpose(1, 2)
