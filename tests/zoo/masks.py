"""Faults in which keys a row sees: ragged tiles, causal masks, windows and empty rows."""

import torch

from zoo.base import INF, Attention
from zoo.catalogue import fault, having, keys_over, queries_over


@fault("tiles", smallest=1)
class padding_joins_the_softmax(Attention):
    def total(self, c, weights, peak):
        return super().total(c, weights, peak) + (-c.keys % 64) * (-peak).exp()


@fault("tiles", smallest=129, where=keys_over(128))
class padding_joins_after_two_tiles(Attention):
    """Only one zero key, so it takes very negative logits to see it."""

    def total(self, c, weights, peak):
        padded = c.keys > 128 and c.keys % 64 and not c.causal
        return super().total(c, weights, peak) + ((-peak).exp() if padded else 0)


@fault("tiles", smallest=65, where=keys_over(64))
class ragged_key_tile_is_dropped(Attention):
    def visible(self, c):
        return super().visible(c) & (c.j < (c.keys // 64 * 64 or c.keys))


@fault("tiles", smallest=33, where=keys_over(32))
class lone_last_key_is_dropped(Attention):
    def visible(self, c):
        return super().visible(c) & (c.j < c.keys - (c.keys > 1 and c.keys % 32 == 1))


@fault("tiles", smallest=17, where=queries_over(16))
class last_ragged_row_repeats_its_neighbour(Attention):
    def write(self, c, out):
        if c.rows > 16 and c.rows % 16:
            out[:, :, -1] = out[:, :, -2]
        return super().write(c, out)


@fault("tiles", smallest=257, where=keys_over(256))
class key_at_a_split_counts_twice(Attention):
    def exp(self, c, shifted):
        return shifted.exp() * (1 + ((c.j % 256 == 0) & (c.j > 0)))


@fault("tiles", where=keys_over(4096))
class keys_past_4096_are_dropped(Attention):
    def visible(self, c):
        return super().visible(c) & (c.j < 4096)


@fault("tiles")
class head_dim_tail_is_dropped(Attention):
    def products(self, c):
        whole = c.dim // 32 * 32 or c.dim
        return c.q[..., :whole] @ c.k[..., :whole].mT


@fault("masks", smallest=2, where=having("causal", "unequal"))
class causal_is_top_left(Attention):
    def diagonal(self, c):
        return c.i if c.causal else super().diagonal(c)


@fault("masks", smallest=65, where=having("causal"))
class causal_leaks_one_key_across_tiles(Attention):
    def visible(self, c):
        leak = (c.j == self.diagonal(c) + 1) & (c.j % 64 == 0) & (c.j > 0)
        return super().visible(c) | (leak & c.causal)


@fault("masks", where=having("causal", "unequal"))
class causal_offset_is_clamped_at_zero(Attention):
    def diagonal(self, c):
        return c.i + max(c.keys - c.rows, 0)


@fault("masks", where=lambda case: case.problem.causal and min(case.problem.seq_q, case.problem.seq_k) > 2048)
class late_causal_rows_miss_their_own_key(Attention):
    def visible(self, c):
        return super().visible(c) & ~((c.j == self.diagonal(c)) & (c.i >= 2048) & c.causal)


@fault("masks", where=having("window"))
class window_is_one_key_short(Attention):
    def reach(self, c):
        left, right = super().reach(c)
        return max(left - 1, 0), right


@fault("masks", where=having("window"))
class window_of_zero_means_none(Attention):
    def reach(self, c):
        left, right = super().reach(c)
        return left or INF, right


@fault("masks", where=having("window", "unequal"))
class right_window_past_the_keys_is_dropped(Attention):
    def reach(self, c):
        left, right = super().reach(c)
        return left, INF if right >= c.keys else right


@fault("masks", where=having("window", "causal"))
class right_window_overrides_causal(Attention):
    def reach(self, c):
        return super().reach(c)[0], c.window[1] if c.window[1] > 0 else super().reach(c)[1]


@fault("masks", smallest=65, where=keys_over(64))
class wholly_masked_first_tile_gives_nan(Attention):
    def write(self, c, out):
        visible = self.visible(c)
        late = ~visible[..., :64].any(-1, keepdim=True) & visible.any(-1, keepdim=True)
        return super().write(c, out.masked_fill(late, torch.nan))


@fault("masks")
class empty_rows_average_the_values(Attention):
    def write(self, c, out):
        empty = (c.lse == -INF)[..., None] & (c.keys > 0)
        return super().write(c, torch.where(empty, c.v.mean(2, keepdim=True), out))


@fault("masks", where=having("mask", "causal"))
class mask_switches_causal_off(Attention):
    def reach(self, c):
        left, right = super().reach(c)
        return left, INF if c.causal and c.mask is not None else right
