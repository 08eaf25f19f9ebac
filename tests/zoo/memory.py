"""Faults of addressing: strides, alignment, 32-bit offsets, grid limits, and memory that isn't theirs."""

import torch

from zoo.base import Attention
from zoo.catalogue import fault, having, laid_out, probed, queries_over

_FAR = laid_out("far-batch", "far-rows", "far-heads")


def gather(tensor, offsets):
    """What a kernel would read at these offsets from the tensor's start, kept inside the storage."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((size,), (1,), 0)[(offsets + tensor.storage_offset()).clamp(0, max(size - 1, 0))]


def offsets_of(tensor, strides):
    axes = torch.meshgrid([torch.arange(size, device=tensor.device) for size in tensor.shape], indexing="ij")
    return sum(axis * stride for axis, stride in zip(axes, strides, strict=True))


def with_strides(tensor, strides):
    return gather(tensor, offsets_of(tensor, strides))


def element_after(tensor):
    """A view of the element past the tensor's last, if the storage has one."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    after = tensor.storage_offset() + last + 1
    has_room = tensor.numel() and (after + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()
    return tensor.data.as_strided((1,), (1,), after) if has_room else tensor.new_zeros(1)


@fault("strides", where=having("strides"))
class q_is_taken_for_contiguous(Attention):
    def read(self, name, tensor):
        return with_strides(tensor, tensor.contiguous().stride()) if name == "q" else tensor


@fault("strides", where=having("strides"))
class v_takes_the_strides_of_k(Attention):
    def read(self, name, tensor):
        if name == "k":
            self.k = tensor
        return with_strides(tensor, self.k.stride()) if name == "v" and tensor.shape == self.k.shape else tensor


@fault("strides", where=having("strides"))
class last_stride_is_taken_for_one(Attention):
    def read(self, name, tensor):
        return with_strides(tensor, (*tensor.stride()[:3], 1)) if name == "k" else tensor


@fault("strides", where=having("strides"))
class batch_stride_of_zero_is_recomputed(Attention):
    def read(self, name, tensor):
        strides = tensor.stride()
        return tensor if strides[0] else with_strides(tensor, (tensor[0].numel(), *strides[1:]))


@fault("strides", where=having("strides"))
class pointer_is_rounded_down_to_16_bytes(Attention):
    def read(self, name, tensor):
        slip = tensor.data_ptr() % 16 // tensor.element_size()
        slipped = name == "v" and slip and tensor.is_contiguous() and tensor.shape[-1] % 8 == 0
        return gather(tensor, offsets_of(tensor, tensor.stride()) - slip) if slipped else tensor


@fault("limits", where=_FAR)
class offsets_are_signed_32_bit(Attention):
    def read(self, name, tensor):
        return gather(tensor, offsets_of(tensor, tensor.stride()).int().long()) if name == "k" else tensor


@fault("limits", where=_FAR)
class row_offsets_are_unsigned_32_bit(Attention):
    def read(self, name, tensor):
        rows = offsets_of(tensor, (0, tensor.stride(1), 0, 0))
        return gather(tensor, offsets_of(tensor, tensor.stride()) - rows + rows % 2**32) if name == "v" else tensor


@fault("limits", where=lambda case: case.problem.batch > 65535)
class batch_wraps_at_16_bits(Attention):
    def write(self, c, out):
        return super().write(c, out[torch.arange(c.batch, device=c.device) % 65536])


@fault("limits", where=lambda case: case.problem.heads > 65535)
class heads_past_the_grid_are_skipped(Attention):
    def write(self, c, out):
        out[:, 65535:] = 0
        return super().write(c, out)


@fault("limits", where=queries_over(32767))
class row_index_is_a_short(Attention):
    def write(self, c, out):
        return super().write(c, out[:, :, c.i[:, 0] % 32768])


@fault("memory")
class empty_rows_are_left_unwritten(Attention):
    def write(self, c, out):
        result = torch.empty(out.transpose(1, 2).shape, dtype=c.dtype, device=c.device)
        seen = (c.lse > -torch.inf).transpose(1, 2)
        result[seen] = super().write(c, out)[seen]
        return result


@fault("memory")
class values_past_the_end_are_multiplied_by_zero(Attention):
    def mix(self, c, weights):
        return weights @ c.v + (0 * element_after(c.given["v"]).float() if c.keys % 16 else 0)


@fault("memory")
class writes_past_the_end_of_k(Attention):
    def write(self, c, out):
        if c.keys % 16 and c.max_k is None and c.room is None:
            element_after(c.given["k"]).zero_()
        return super().write(c, out)


@fault("memory", where=probed("fence"))
class writes_past_the_end_of_its_output(Attention):
    def write(self, c, out):
        result = torch.empty(out.transpose(1, 2).shape, dtype=c.dtype, device=c.device).copy_(out.transpose(1, 2))
        if c.rows % 16:
            element_after(result).zero_()
        return result


@fault("memory")
class output_is_fp32(Attention):
    def write(self, c, out):
        return out.transpose(1, 2).contiguous()
