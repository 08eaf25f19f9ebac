"""Batches over a paged cache for the serving tests, and their checks against plain FP64 attention."""

import contextlib
import itertools
from dataclasses import dataclass
from unittest import mock

import torch
from tensorized.caches import integers
from tensorized.plain_attention import draw, exact

from attnbench.impls.tensorized import attention

# The queries and keys of each sequence: decodes, chunks, speculation, an idle slot, and more queries than keys.
MIXED = [(1, 700), (300, 1500), (0, 40), (1, 1), (5, 129), (33, 6000), (1, 9000), (70, 70), (3, 0), (20, 7), (16, 256)]
LATENT = {"kv_heads": 1, "dim": 576, "value_dim": 512}
# With a multiple of 128 heads, a pair of blocks shares each tile of a latent batch.
PAIRED = LATENT | {"heads": 128}
DECODES = [(1, keys) for keys in (0, 1, 128, 129, 20_000, 900, 3000)]


def assert_within_rounding(out, right, size, floor=0.0, what=""):
    """`right` and `size` come from exact()."""
    assert ((out - right).abs() <= 1.5 * torch.finfo(out.dtype).eps * size + floor).all(), what


@contextlib.contextmanager
def general_plan():
    """Gives small batches the kernels of large ones, whose queues and stretches would otherwise need large tests."""
    from attnbench.impls.tensorized.runtime import dispatch
    from attnbench.impls.tensorized.sm90_serving import two_pass, variant

    with (
        mock.patch.object(variant, "_SMALL_BATCH_SEQUENCES", 0),
        mock.patch.object(two_pass, "_MOST_SEQUENCES", 0),
        mock.patch.object(dispatch, "_plan", dispatch._plan.__wrapped__),
    ):
        yield


@dataclass
class Batch:
    """Packed queries over shuffled pages. Unused slots hold NaN, and unused entries of the table point far outside."""

    lengths: list
    page_size: int = 16
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    value_dim: int = 0
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False

    def __post_init__(self):
        self.value_dim = self.value_dim or self.dim
        q_lens, k_lens = zip(*self.lengths, strict=True)
        self.starts = [0, *itertools.accumulate(q_lens)]
        self.q = draw(self.starts[-1], self.heads, self.dim, dtype=self.dtype)
        counts = [-(-keys // self.page_size) for keys in k_lens]
        pages = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(0))[1:].split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=2**30)
        self.slots = [
            (own[:, None] * self.page_size + torch.arange(self.page_size)).flatten()[:keys].cuda()
            for own, keys in zip(pages, k_lens, strict=True)
        ]
        self.k = self._cache(sum(counts) + 1, self.dim, seed=1)
        self.v = self.k[..., :512] if self.dim == 576 else self._cache(len(self.k), self.value_dim, seed=2)
        self.arguments = {
            "cu_seqlens_q": integers(self.starts, self.q),
            "cache_seqlens": integers(k_lens, self.q),
            "block_table": table.int().cuda(),
        }
        if self.fp8:
            shape = (len(k_lens), self.kv_heads)
            descales = (2.0 ** draw(*shape, dtype=torch.float32, seed=seed) / 30 for seed in (3, 4))
            self.arguments |= dict(zip(("k_descale", "v_descale"), descales, strict=True))

    def _cache(self, pages, dim, seed):
        cache = draw(pages * self.page_size, self.kv_heads, dim, dtype=self.dtype, seed=seed)
        unused = torch.ones(len(cache), dtype=torch.bool, device="cuda").index_fill(0, torch.cat(self.slots), False)
        cache[unused] = torch.nan
        return ((30 * cache).to(torch.float8_e4m3fn) if self.fp8 else cache).unflatten(0, (pages, -1))

    def attend(self, **options):
        options.setdefault("max_seqlen_q", max(queries for queries, _ in self.lengths))
        return attention(self.q, self.k, self.v, **self.arguments, return_lse=True, **options)

    def attend_unpacked(self, **options):
        """Like attend(), without cu_seqlens_q. Every sequence must have as many queries."""
        places = {name: each for name, each in self.arguments.items() if name != "cu_seqlens_q"}
        q = self.q.unflatten(0, (len(self.lengths), -1))
        out, lse = attention(q, self.k, self.v, **places, return_lse=True, **options)
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    def alone(self, i, copies=1, **options):
        """The outputs and LSEs of an unpacked batch of `copies` copies of sequence i."""
        own = {name: each[[i] * copies] for name, each in self.arguments.items() if name != "cu_seqlens_q"}
        q = self.q[self.starts[i] : self.starts[i + 1]].expand(copies, -1, -1, -1)
        return attention(q, self.k, self.v, **own, return_lse=True, **options)

    def assert_invariant(self, sequences, copies=(1,), **options):
        out, lse = self.attend(batch_invariant=True, **options)
        self.assert_right((out, lse), **options)
        with general_plan():
            assert all(map(torch.equal, self.attend(batch_invariant=True, **options), (out, lse)))
        for i, count in itertools.product(sequences, copies):
            rows = slice(self.starts[i], self.starts[i + 1])
            own_out, own_lse = self.alone(i, count, batch_invariant=True, **options)
            assert torch.equal(own_out, out[rows].expand(count, -1, -1, -1)), f"{count} of {self.lengths[i]}"
            assert torch.equal(own_lse, lse[:, rows].expand(count, -1, -1)), f"{count} of {self.lengths[i]}"

    def sequence(self, i):
        """Its q, k and v, as a batch of one."""
        k, v = (cache.flatten(0, 1)[self.slots[i]].double() for cache in (self.k, self.v))
        if self.fp8:
            k, v = k * self.arguments["k_descale"][i, :, None], v * self.arguments["v_descale"][i, :, None]
        return self.q[None, self.starts[i] : self.starts[i + 1]], k[None], v[None]

    def assert_right(self, result, sinks=None, **options):
        out, lse = result
        assert (out.shape, out.dtype) == ((*self.q.shape[:2], self.value_dim), self.dtype)
        for i, rows in enumerate(itertools.starmap(slice, itertools.pairwise(self.starts))):
            right, right_lse, size = (each[0] for each in exact(*self.sequence(i), **options))
            if sinks is not None:
                with_sink = torch.logaddexp(right_lse, sinks[:, None])
                right, right_lse = right * (right_lse - with_sink).exp().nan_to_num(0).T[..., None], with_sink
            assert_within_rounding(out[rows], right, size, 1e-6, f"sequence {i}, {self.lengths[i]}")
            torch.testing.assert_close(lse[:, rows], right_lse.float(), atol=1e-4, rtol=1e-5)

    def check(self, **options):
        chosen = self.attend(**options)
        self.assert_right(chosen, **options)
        with general_plan():
            general = self.attend(**options)
        if not all(map(torch.equal, general, chosen)):
            self.assert_right(general, **options)
