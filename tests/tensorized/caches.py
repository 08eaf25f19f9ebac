"""KV caches with NaN wherever no key is, and a comparison of each sequence with plain attention."""

import torch
from tensorized.plain_attention import assert_right


def integers(numbers, like):
    return torch.tensor(numbers, dtype=torch.int32, device=like.device)


def with_nan_after(keys, lengths):
    unused = torch.arange(keys.shape[1], device=keys.device) >= integers(lengths, keys)[:, None]
    return keys.masked_fill(unused[:, :, None, None], torch.nan)


def in_pages(k, v, lengths, page_size):
    """Shuffled pages, and their table, whose unused entries point far outside."""
    batch, width = len(k), -(-k.shape[1] // page_size)
    table = torch.randperm(batch * width, generator=torch.Generator().manual_seed(0)).view(batch, width)
    pages = []
    for keys in (k, v):
        padded = torch.nn.functional.pad(keys, (0, 0, 0, 0, 0, width * page_size - keys.shape[1]))
        in_order = with_nan_after(padded, lengths).view(batch * width, page_size, *keys.shape[2:])
        pages.append(in_order[table.flatten().argsort().to(k.device)])
    table[torch.arange(width) * page_size >= torch.tensor(lengths)[:, None]] = 2**30
    return *pages, table.to(k.device, torch.int32)


def assert_each_right(result, q, k, v, lengths, starts=None, alibi_slopes=None, **options):
    """On the CPU, since each comparison would wait for the GPU."""
    out, lse, q, k, v = (tensor.cpu() for tensor in (*result, q, k, v))
    for i, length in enumerate(lengths):
        keys = (slice(i, i + 1), slice(starts[i] if starts else 0, length))
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes.cpu().expand(len(q), -1)[i]
        assert_right((out[keys[0]], lse[keys[0]]), q[keys[0]], k[keys], v[keys], **options)
