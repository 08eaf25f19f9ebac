"""FlashInfer's paths on Hopper, as peers for serving_figures.py. Written for flashinfer-python 0.7.8.

Each path takes a Batch, makes its plan, and returns the call that fills `batch.out`.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from importlib import import_module

import torch

from attnbench.impls.flash_infer import _compress_table

# FlashInfer's own choice between fa2 and fa3 turns at this many queries.
FEW_QUERIES = 64


@dataclass(frozen=True)
class Batch:
    q: torch.Tensor
    """[tokens, heads, dim], like `out`."""
    out: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_lens: torch.Tensor
    """On the host, like `k_lens`: the planners read them there."""
    k_lens: torch.Tensor
    table: torch.Tensor
    causal: bool
    scales: dict[str, float]
    layout: str

    def part(self, first, end):
        starts, own = offsets(self.q_lens), slice(first, end)
        tokens = slice(starts[first], starts[end])
        places = {"q_lens": self.q_lens[own], "k_lens": self.k_lens[own], "table": self.table[own]}
        return replace(self, q=self.q[tokens], out=self.out[tokens], **places)

    def caches(self):
        return (heads_first(self.k), heads_first(self.v)) if self.layout == "HND" else (self.k, self.v)

    def pages(self):
        """The planners want only the list of pages on the device."""
        starts, pages, last_keys = _compress_table(self.table.cpu(), self.k_lens, self.k.shape[1])
        return starts, pages.to(self.table.device), last_keys

    def types(self):
        return {"q_data_type": self.q.dtype, "kv_data_type": self.k.dtype}


@lru_cache(maxsize=2)
def heads_first(pages):
    """A row's settings share one copy of each of K and V."""
    return pages.transpose(1, 2).contiguous()


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths.tolist())], dtype=torch.int32)


def require(condition, reason):
    if not condition:
        raise NotImplementedError(reason)


@cache
def workspace(device):
    """Calls take turns on one stream and keep nothing here, so they share it."""
    return torch.empty(2**30, dtype=torch.uint8, device=device)


def plan_of(batch, split):
    """The arguments that the plans of the prefill and decode wrappers share. A split is so many keys."""
    (_, heads, dim), (_, page_size, kv_heads, _) = batch.q.shape, batch.k.shape
    options = batch.types() | {"fixed_split_size": split and -(-split // page_size)}
    return (*batch.pages(), heads, kv_heads, dim, page_size), options


def prefill(batch, backend, split=None):
    require(backend == "fa2" or not batch.scales, "its fa3 takes no FP8 cache beside a 16-bit Q")
    require(not split or 1 < batch.q_lens.max() <= FEW_QUERIES, "fixed splits are for a few queries")
    make = import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper
    wrapper, (places, options) = make(workspace(batch.q.device), batch.layout, backend=backend), plan_of(batch, split)
    wrapper.plan(offsets(batch.q_lens), *places, causal=batch.causal, **options)
    return partial(wrapper.run, batch.q, batch.caches(), out=batch.out, **batch.scales)


def decode(batch, split):
    make = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
    wrapper = make(workspace(batch.q.device), batch.layout, use_tensor_cores=True, backend="fa2")
    places, options = plan_of(batch, split)
    wrapper.plan(*places, **options)
    return partial(wrapper.run, batch.q, batch.caches(), out=batch.out, **batch.scales)


def decodes_apart(batch, split):
    """Decodes go to the decode wrapper, and the rest of a mixed batch to fa3."""
    require(batch.q_lens.min() == 1, "the batch has no decodes")
    calls, first = [], 0
    for decodes, run in itertools.groupby((batch.q_lens == 1).tolist()):
        part = batch.part(first, first := first + len(list(run)))
        calls.append(decode(part, split) if decodes else prefill(part, "fa3"))
    return lambda: [call() for call in calls]


def persistent(batch):
    (_, heads, dim), (_, page_size, kv_heads, _) = batch.q.shape, batch.k.shape
    wrapper = import_module("flashinfer").BatchAttention(batch.layout, batch.q.device)
    places = (offsets(batch.q_lens), *batch.pages()[:2], batch.k_lens)
    wrapper.plan(*places, heads, kv_heads, dim, dim, page_size, causal=batch.causal, **batch.types())
    lse = batch.q.new_empty(batch.q.shape[:2], dtype=torch.float32)
    return partial(wrapper.run, batch.q, batch.caches(), out=batch.out, lse=lse, **batch.scales)


def xqa(batch, waves):
    """XQA splits the keys until there is a block for each SM, so a multiple of the SMs gives finer splits."""
    count, queries, device = len(batch.q_lens), int(batch.q_lens.max()), batch.q.device
    require(batch.q_lens.min() == queries <= FEW_QUERIES, "XQA takes a few queries, the same for each sequence")
    require(batch.k.shape[1] >= 16, "XQA takes no pages under 16")
    if (parts := batch.k.shape[1] // 64) > 2:
        # It takes no pages over 128 either, but such a page is several of 64.
        k, v = (each.view(-1, 64, *each.shape[2:]) for each in (batch.k, batch.v))
        table = batch.table[..., None] * parts + torch.arange(parts, dtype=torch.int32, device=device)
        batch = replace(batch, k=k, v=v, table=table.flatten(1))
    k_scale, v_scale = (batch.scales.get(name, 1.0) for name in ("k_scale", "v_scale"))
    options = {"q_scale": k_scale / v_scale, "kv_scale": v_scale, "kv_layout": batch.layout, "q_seq_len": queries}
    options["sm_count"] = waves * torch.cuda.get_device_properties(device).multi_processor_count
    if queries > 1:
        # A bit for each pair of queries, in rows of whole 32-bit words.
        rows = [2 ** (row + 1 if batch.causal else queries) - 1 for row in range(queries)]
        halves = [[row >> bit & 0xFFFF for bit in range(0, -(-queries // 32) * 32, 16)] for row in rows]
        options["mask"] = torch.tensor([halves] * count, dtype=torch.uint16).to(device)
    q, out = (each.unflatten(0, (count, 1, queries)).squeeze(2) for each in (batch.q, batch.out))
    places = (batch.table, batch.k_lens[:, None].to(device))
    buffers = (workspace(device), torch.zeros(2**23, dtype=torch.uint8, device=device))
    sizes = (batch.k.shape[2], batch.k.shape[1])
    return partial(import_module("flashinfer").xqa, q, *batch.caches(), *places, out, *buffers, *sizes, **options)


def latent(batch, backend):
    package, (_, heads, dim), rank = import_module("flashinfer.mla"), batch.q.shape, batch.v.shape[-1]
    wrapper = package.BatchMLAPagedAttentionWrapper(workspace(batch.q.device), backend=backend)
    metadata = package.MLAPlanMetadata.csr(offsets(batch.q_lens), *batch.pages()[:2], batch.k_lens)
    sizes = {"num_heads": heads, "head_dim_ckv": rank, "head_dim_kpe": dim - rank, "page_size": batch.k.shape[1]}
    options = {"causal": batch.causal, "sm_scale": dim**-0.5, "query_layout": "split"}
    wrapper.plan(metadata=metadata, **sizes, **options, **batch.types())
    query = tuple(each.contiguous() for each in batch.q.split([rank, dim - rank], -1))
    return partial(wrapper.run, query=query, kv_cache=batch.k.squeeze(2), out=batch.out)


def prepare(
    q, k, v, *, path, layout, cache_seqlens, block_table, causal, cu_seqlens_q=None, max_seqlen_q=None, **descales
):
    require((path.func is latent) == (k.shape[-1] == 576), "MLA has a wrapper of its own")
    require(all(name.endswith("descale") for name in descales), "these paths pass it no window or softcap")
    require(all(each.unique().numel() == 1 for each in descales.values()), "it takes one descale for a whole cache")
    scales = {name.replace("descale", "scale"): each.max().item() for name, each in descales.items()}
    k_lens, out = cache_seqlens.cpu(), q.new_empty(*q.shape[:-1], v.shape[-1])
    q_lens = torch.full_like(k_lens, q.shape[1]) if cu_seqlens_q is None else cu_seqlens_q.diff().cpu()
    # A lone query sees all keys, so decodes get the kernels without a mask.
    causal = causal and bool(q_lens.max() > 1)
    run = path(Batch(q.flatten(0, -3), out.flatten(0, -3), k, v, q_lens, k_lens, block_table, causal, scales, layout))

    def call():
        run()
        return out

    return call


# Its planner splits no keys once the batch fills the GPU, however uneven the sequences. A fixed split does.
SPLITS = (None, 512, 1024, 2048)
PATHS = [
    partial(prefill, backend="fa3"),
    *(partial(prefill, backend="fa2", split=split) for split in SPLITS),
    *(partial(decodes_apart, split=split) for split in SPLITS),
    partial(persistent),
    *(partial(xqa, waves=waves) for waves in (1, 4, 16)),
]
# For HND, the cache is copied outside the call.
SETTINGS = [
    *(partial(prepare, path=path, layout=layout) for path in PATHS for layout in ("NHD", "HND")),
    *(partial(prepare, path=partial(latent, backend=backend), layout="NHD") for backend in ("fa3", "fa2")),
]
