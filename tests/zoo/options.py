"""Faults in head mapping, the scale, softcap, ALiBi, bias, sinks, dropout and the LSE."""

import math

import torch

from zoo.base import Attention
from zoo.catalogue import fault, having


@fault("heads", where=having("gqa"))
class kv_heads_are_tiled(Attention):
    def head_map(self, c):
        return torch.arange(c.heads, device=c.device) % (c.heads // c.group)


@fault("heads", where=having("gqa"))
class group_is_taken_for_a_power_of_two(Attention):
    def head_map(self, c):
        shifted = torch.arange(c.heads, device=c.device) >> int(math.log2(c.group))
        return shifted.clamp(max=c.heads // c.group - 1)


@fault("heads", where=having("gqa", "alibi"))
class slopes_follow_the_kv_head(Attention):
    def alibi(self, c):
        return -c.slopes[..., self.head_map(c), None, None] * (self.diagonal(c) - c.j).abs()


@fault("options", where=having("scale"))
class scale_of_zero_means_default(Attention):
    def scale(self, c):
        return c.scale or c.dim**-0.5


@fault("options")
class scale_uses_the_padded_dim(Attention):
    def scale(self, c):
        return (-(-c.dim // 8) * 8) ** -0.5 if c.scale is None else c.scale


@fault("options", where=having("value-dim"))
class scale_uses_the_value_dim(Attention):
    def scale(self, c):
        return c.v.shape[-1] ** -0.5 if c.scale is None else c.scale


@fault("options", where=having("bias"))
class scale_applies_to_the_bias(Attention):
    def additions(self, c):
        return super().additions(c) + (0 if c.bias is None else c.bias.float() * (self.scale(c) - 1))


@fault("options", where=having("softcap", "alibi"))
class softcap_comes_after_alibi(Attention):
    def logits(self, c):
        if c.bias is not None:
            return super().logits(c)
        return self.cap(c, self.products(c) * self.scale(c) + self.additions(c))


@fault("options", where=having("softcap"))
class large_softcap_is_ignored(Attention):
    def cap(self, c, scores):
        return scores if c.softcap >= 30 else super().cap(c, scores)


@fault("options", where=having("alibi", "unequal"))
class alibi_ignores_the_offset(Attention):
    def alibi(self, c):
        return -c.slopes[..., None, None] * (c.i - c.j).abs()


@fault("options", where=having("alibi"))
class slopes_of_the_first_sequence_serve_all(Attention):
    def alibi(self, c):
        return -c.slopes.view(-1, c.heads)[0, :, None, None] * (self.diagonal(c) - c.j).abs()


@fault("options", where=having("sinks"))
class sink_joins_every_tile(Attention):
    def total(self, c, weights, peak):
        more = 0 if c.sinks is None else max(c.keys - 1, 0) // 128 * (c.sinks[:, None, None] - peak).exp()
        return super().total(c, weights, peak) + more


@fault("options", where=having("dropout"))
class dropout_is_not_rescaled(Attention):
    def keep(self, c):
        return super().keep(c) * (1 - c.dropout)


@fault("options", where=having("dropout"))
class heads_share_a_dropout_mask(Attention):
    def keep(self, c):
        return super().keep(c)[:, :1]


@fault("lse")
class lse_is_base_2(Attention):
    def report_lse(self, c, lse):
        return lse / math.log(2)


@fault("lse")
class lse_leaves_out_the_mean_key(Attention):
    """Keys are centred for accuracy, and the LSE is not moved back."""

    def report_lse(self, c, lse):
        return lse - self.scale(c) * self.products(c).sum(-1) / max(c.keys, 1)


@fault("lse", where=having("sinks"))
class lse_leaves_out_the_sink(Attention):
    def report_lse(self, c, lse):
        return lse if c.sinks is None else self.masked(c).logsumexp(-1)


@fault("lse")
class lse_is_rounded_to_bf16(Attention):
    def report_lse(self, c, lse):
        return lse.bfloat16().float()


@fault("lse", smallest=129, where=lambda case: case.problem.seq_k > 128)
class lse_forgets_the_last_split(Attention):
    def report_lse(self, c, lse):
        return self.masked(c)[..., : (c.keys - 1) // 128 * 128].logsumexp(-1) if c.keys > 128 else lse
