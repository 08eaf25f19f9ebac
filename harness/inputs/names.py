"""The names that a case may use for its values, its layouts and its probe. Loads no torch.

Each tuple starts with its plainest member. Saved cases hold these names, so none may change its meaning.
"""

FAMILIES = (
    "gaussian",
    "flat",
    "peaked",
    "positions",
    "edges",
    "same-sign",
    "offset",
    "opposed",
    "negative",
    "rising",
    "falling",
    "sink",
    "tied",
    "sparse",
    "outliers",
    "masked",
    "large",
    "tiny",
    "huge",
    "overflow",
    "abyss",
)
# Their scores don't fit in fp16, so they say nothing of a kernel that declares that it rounds its scores.
WIDE_SCORE_FAMILIES = ("overflow", "abyss")

LAYOUTS = (
    "contiguous",
    "transposed",
    "seq-first",
    "packed",
    "gapped",
    "broadcast",
    "broadcast-heads",
    "dim-major",
    "strided",
    "unaligned",
    "offset",
)
# What `out.sum().backward()` hands a kernel: one number, with every stride 0.
DOUT_LAYOUTS = (*LAYOUTS, "scalar")
# Offsets pass 2^31 and 2^32 elements. These take address space on a CPU, and 8 to 17 GB on a GPU.
FAR_LAYOUTS = ("far-batch", "far-rows", "far-heads")

PROBES = ("repeat", "refill", "neighbours", "fence", "frozen", "stream", "graph")
GPU_PROBES = ("stream", "graph")
BACKWARD_PROBES = ("frozen",)
