"""The batches that serving_figures.py times."""

import itertools
import random
from dataclasses import dataclass, replace
from functools import partial

import torch
from tensorized.plain_attention import draw


@dataclass(frozen=True)
class Shape:
    lengths: list[tuple[int, int]]
    """The queries and keys of each sequence."""
    page_size: int = 16
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    fp8: bool = False
    window: int = 0
    """How many keys a query sees, if not all earlier ones."""
    softcap: float = 0.0
    packed: bool = False
    """Whether the queries are packed even if every sequence has as many."""


def about(median, count, queries=1, seed=0):
    normal = torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return [(queries, keys) for keys in (median * normal.exp()).clamp(16, 32768).int().tolist()]


def latent(lengths, heads=128):
    return Shape(lengths, 64, heads, 1, 576)


CHUNK, DECODES = [(2048, 16384)], Shape(about(2000, 64))
MAIN = {
    "a 2k chunk over 16k, pages of 256": Shape(CHUNK, 256),
    "a 2k chunk over 16k": Shape(CHUNK),
    "8 x 32 queries over 8k": Shape([(32, 8192)] * 8),
    "64 decodes of about 2,000": DECODES,
    "a decode of 64k beside 31 of 500, pages of 256": Shape([(1, 65536)] + [(1, 500)] * 31, 256),
    "two chunks and 62 decodes": Shape([(1024, 5000), (300, 300), *about(2000, 62)]),
    "MLA, 64 x 2 queries over about 4,000": latent(about(4000, 64, queries=2)),
}
OTHERS = {
    "64 decodes of about 2,000, FP8 cache": replace(DECODES, fp8=True),
    "a chunk of 560 over 20,000, pages of 64": Shape([(560, 20_000)], 64),
    "four prompts of 2k": Shape([(2048, 2048)] * 4),
    "100 decodes and two chunks": Shape([*about(1500, 100), (700, 3000), (1200, 1200)]),
    "32 queries over 32k": Shape([(32, 32768)]),
    "48 x 4 queries over about 3,000, 64/8 heads": Shape(about(3000, 48, queries=4), heads=64),
    "a 2k chunk over 16k, pages of 1": Shape(CHUNK, 1),
    "MLA, 128 decodes of 4k": latent([(1, 4096)] * 128),
    "MLA, 64 decodes of about 4,000, 16 heads": latent(about(4000, 64), heads=16),
}
# Batch invariance costs most where a few sequences would be split finely to fill the GPU.
SMALL = {
    "one decode of 8k": Shape([(1, 8192)]),
    "2 x 32 queries over 8k": Shape([(32, 8192)] * 2),
    "MLA, 8 decodes of 8k": latent([(1, 8192)] * 8),
    "MLA, 32 decodes of about 4,000": latent(about(4000, 32)),
}


def titled(shapes):
    return {f"{kind}, batch {len(s.lengths)}, first {s.lengths[0]}, {s.heads}/{s.kv_heads}": s for kind, s in shapes}


def drawn(seed, each=5):
    """Shapes of MAIN's kinds that nobody chose: each size is between half and twice that of its row."""
    source = random.Random(seed)

    def near(size):
        return round(size * 2 ** source.uniform(-1, 1))

    def uneven(median, count, queries=1):
        return about(near(median), near(count), queries, source.randrange(2**30))

    def grouped(lengths):
        return Shape(lengths, source.choice([16, 64, 256]), *source.choice([(32, 8), (64, 8), (28, 4), (32, 4)]))

    kinds = {
        "chunk": lambda: grouped([(near(2048), near(16384))]),
        "speculation": lambda: grouped([(near(32), near(8192))] * near(8)),
        "decodes": lambda: grouped(uneven(2000, 64)),
        "one long decode": lambda: grouped([(1, near(65536))] + [(1, near(500))] * near(31)),
        "mixed": lambda: grouped([(near(1024), near(5000)), (near(300),) * 2, *uneven(2000, 62)]),
        "MLA": lambda: latent(uneven(4000, 64, near(2)), source.choice([64, 128])),
    }
    return titled((kind, draw_one()) for kind, draw_one in kinds.items() for _ in range(each))


def with_features(seed, each=3):
    """drawn()'s shapes again, with each of the features that MAIN lacks. MLA takes only the pages of 1."""
    features = {
        "pages of 1": {"page_size": 1},
        "packed": {"packed": True},
        "window of 1k": {"window": 1024},
        "window of 4k": {"window": 4096},
        "softcap 50": {"softcap": 50.0},
        "dim 64": {"dim": 64},
        "dim 256": {"dim": 256},
    }
    return {
        f"{feature}: {title}": replace(shape, **changes)
        for feature, changes in features.items()
        for title, shape in drawn(seed, each).items()
        if shape.dim == 128 or "page_size" in changes
    }


def wide(seed, each=40):
    """Shapes far from MAIN's too: from one short sequence to hundreds of long ones, over few or many KV heads."""
    source = random.Random(seed)

    def between(least, most):
        return round(least * (most / least) ** source.random())

    def sequences(count, queries, keys):
        is_uneven = source.random() < 0.6
        lengths = about(keys, count, queries, source.randrange(2**30)) if is_uneven else [(queries, keys)] * count
        return [(queries, max(own, queries)) for _, own in lengths]

    def chunks(most):
        sizes = [between(128, 8192) for _ in range(source.randint(1, most))]
        return [(size, size + source.choice([0, 1, 1]) * between(256, 32768)) for size in sizes]

    def grouped(lengths):
        heads = source.choice([(32, 8), (64, 8), (28, 4), (32, 4), (32, 32), (8, 1), (16, 2), (40, 8), (16, 8)])
        return Shape(lengths, source.choice([1, 16, 16, 64, 256]), *heads, packed=source.random() < 0.5)

    kinds = {
        "chunk": lambda: grouped(chunks(3)),
        "speculation": lambda: grouped(sequences(between(1, 128), between(2, 64), between(512, 32768))),
        "decodes": lambda: grouped(sequences(between(1, 512), 1, between(256, 32768))),
        "mixed": lambda: grouped(chunks(3) + sequences(between(4, 256), source.choice([1, 1, 3]), between(512, 8192))),
        "MLA": lambda: latent(
            sequences(between(1, 256), between(1, 4), between(512, 16384)), 2 ** source.randint(4, 7)
        ),
    }

    def is_quick(shape):
        """Whether the cache has at most 2 GB, and the call takes a few milliseconds."""
        cache_bytes = 4 * shape.dim * shape.kv_heads * sum(keys for _, keys in shape.lengths)
        return cache_bytes < 2e9 and shape.heads * sum(queries * keys for queries, keys in shape.lengths) < 4e9

    return titled(
        (kind, shape)
        for kind, draw_one in kinds.items()
        for shape in itertools.islice(filter(is_quick, iter(draw_one, None)), each)
    )


def arguments_of(shape):
    """Returns q, k and v over shuffled pages, and the arguments that say where each sequence is."""
    q_lens, k_lens = zip(*shape.lengths, strict=True)
    counts = [-(-keys // shape.page_size) for keys in k_lens]
    pages = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).split(counts)
    places = {"cache_seqlens": torch.tensor(k_lens), "block_table": torch.nn.utils.rnn.pad_sequence(list(pages), True)}
    q, options = draw(sum(q_lens), shape.heads, shape.dim), {"causal": True}
    if len(set(q_lens)) == 1 and not shape.packed:
        q = q.unflatten(0, (len(q_lens), -1))
    else:
        places["cu_seqlens_q"] = torch.tensor([0, *itertools.accumulate(q_lens)])
        options["max_seqlen_q"] = max(q_lens)
    if shape.window:
        options["window_size"] = (shape.window - 1, 0)
    if shape.softcap:
        options["softcap"] = shape.softcap
    cache = partial(draw, sum(counts), shape.page_size, shape.kv_heads, shape.dim)
    k = cache(seed=1)
    v = k[..., :512] if shape.dim == 576 else cache(seed=2)
    if shape.fp8:
        k, v = (each.to(torch.float8_e4m3fn) for each in (k, v))
        options |= dict.fromkeys(("k_descale", "v_descale"), torch.full((len(k_lens), shape.kv_heads), 0.9).cuda())
    return (q, k, v), options | {name: each.to("cuda", torch.int32) for name, each in places.items()}
