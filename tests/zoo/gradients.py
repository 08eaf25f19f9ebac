"""Faults that leave the output and the LSE right."""

import torch

from zoo.base import INF, Attention
from zoo.catalogue import gradient_fault, having, keys_over, laid_out, probed, queries_over
from zoo.memory import gather, offsets_of, with_strides


def in_16_bit_steps(c, left, right):
    total = 0
    for one, other in zip(left.split(32, -1), right.split(32, -2), strict=True):
        total = (total + one @ other).to(c.dtype).float()
    return total


@gradient_fault("heads", having("gqa"))
class last_head_of_a_group_overwrites_the_others(Attention):
    def over_group(self, c, gradient):
        return gradient[:, c.group - 1 :: c.group]


@gradient_fault("heads", having("gqa"))
class groups_are_summed_across(Attention):
    def over_group(self, c, gradient):
        return gradient.unflatten(1, (c.group, c.heads // c.group)).sum(1)


@gradient_fault("options", having("scale"))
class dk_uses_the_default_scale(Attention):
    def dk(self, c, dscores):
        return dscores.mT @ c.q * c.dim**-0.5


@gradient_fault("options", having("softcap"))
class softcap_has_no_slope(Attention):
    def cap_slope(self, c):
        return 1


@gradient_fault("options", having("softcap", "bias"))
class dbias_gets_the_softcap_slope(Attention):
    def dbias(self, c, dlogits):
        return super().dbias(c, dlogits * self.cap_slope(c))


@gradient_fault("options", having("bias"))
class dbias_is_not_summed_over_the_batch(Attention):
    def dbias(self, c, dlogits):
        return super().dbias(c, dlogits[: len(c.bias)])


@gradient_fault("options", having("sinks"))
class dsinks_has_the_wrong_sign(Attention):
    def dsinks(self, c):
        return -super().dsinks(c)


@gradient_fault("options", having("dropout"))
class backward_draws_a_new_dropout_mask(Attention):
    def gradients(self, c):
        c.kept = self.keep(c) if c.dropout else 1
        return super().gradients(c)


@gradient_fault("masks", having("window"))
class backward_window_is_one_key_wide(Attention):
    def reach(self, c):
        left, right = super().reach(c)
        return left + c.backward, right


@gradient_fault("masks", having("causal", "unequal"))
class dv_skips_rows_by_the_top_left_diagonal(Attention):
    def dv(self, c, weights):
        return super().dv(c, weights * (c.i // 64 >= c.j // 64) if c.causal else weights)


@gradient_fault("masks")
class empty_rows_give_nan_gradients(Attention):
    def dq(self, c, dscores):
        return super().dq(c, dscores).masked_fill((c.lse == -INF)[..., None], torch.nan)


@gradient_fault("tiles", queries_over(32), smallest=33)
class dk_misses_the_ragged_rows(Attention):
    def dk(self, c, dscores):
        return super().dk(c, dscores * (c.i < (c.rows // 32 * 32 or c.rows)))


@gradient_fault("tiles", keys_over(128), smallest=129)
class dq_misses_a_lone_last_key(Attention):
    def dq(self, c, dscores):
        return super().dq(c, dscores * (c.j < c.keys - (c.keys > 1 and c.keys % 128 == 1)))


@gradient_fault("tiles", lambda case: case.problem.head_dim > 64)
class delta_covers_64_dims(Attention):
    def delta(self, c):
        return (c.dout * c.out)[..., :64].sum(-1, keepdim=True)


@gradient_fault("strides", having("strides"))
class dout_is_taken_for_contiguous(Attention):
    def read(self, name, tensor):
        return with_strides(tensor, tensor.contiguous().stride()) if name == "dout" else tensor


@gradient_fault("limits", laid_out("far-batch", "far-rows", "far-heads"))
class dout_offsets_are_32_bit(Attention):
    def read(self, name, tensor):
        return gather(tensor, offsets_of(tensor, tensor.stride()).int().long()) if name == "dout" else tensor


@gradient_fault("numerics")
class saved_lse_is_rounded(Attention):
    def gradients(self, c):
        c.lse = c.lse.to(c.dtype).float()
        return super().gradients(c)


@gradient_fault("numerics", queries_over(1024))
class dv_accumulates_in_16_bits(Attention):
    def dv(self, c, weights):
        return in_16_bit_steps(c, weights.mT, c.dout)


@gradient_fault("numerics", queries_over(1024))
class dk_accumulates_in_16_bits(Attention):
    def dk(self, c, dscores):
        return in_16_bit_steps(c, dscores.mT, c.q) * self.scale(c)


@gradient_fault("numerics", keys_over(1024))
class dq_accumulates_in_16_bits(Attention):
    def dq(self, c, dscores):
        return in_16_bit_steps(c, dscores, c.k) * self.scale(c)


@gradient_fault("numerics")
class dq_is_one_percent_large(Attention):
    def dq(self, c, dscores):
        return super().dq(c, dscores) * (1.01 if c.dtype == torch.float16 else 1)


@gradient_fault("memory")
class unseen_keys_get_no_dv(Attention):
    def dv(self, c, weights):
        dv = super().dv(c, weights)
        return torch.where(self.visible(c).any(-2)[..., None], dv, torch.empty_like(dv))


@gradient_fault("state")
class backward_overwrites_dout(Attention):
    def gradients(self, c):
        if c.given["dout"].is_contiguous():
            c.dout = c.dout.clone()
            c.given["dout"].mul_(0.5)
        return super().gradients(c)


@gradient_fault("state", probed("frozen"))
class dk_needs_dq_to_be_wanted(Attention):
    def delta(self, c):
        return super().delta(c) * c.needs[0]


@gradient_fault("state", probed("neighbours"))
class backward_reads_the_latest_lse(Attention):
    def __init__(self):
        self.latest = {}

    def report_lse(self, c, lse):
        self.latest[lse.shape] = lse
        return lse

    def gradients(self, c):
        if c.batch > 1:
            c.lse = self.latest[c.lse.shape]
        return super().gradients(c)


@gradient_fault("state", probed("repeat"))
class dq_accumulator_is_not_cleared(Attention):
    def dq(self, c, dscores):
        c.sum = getattr(c, "sum", 0) + super().dq(c, dscores)
        return c.sum
