"""What the choice of a tiling and of a grid must know about the GPU."""

import functools
from dataclasses import dataclass

import torch

RESERVED_BYTES = 1024
"""The shared memory that the driver takes for each resident block."""


@dataclass(frozen=True, kw_only=True)
class Card:
    architecture: str
    shared_bytes: int
    """Of one multiprocessor."""
    multiprocessors: int
    l2_bytes: int


EXAMPLES = {
    "A100": Card(architecture="sm_80", shared_bytes=164 * 1024, multiprocessors=108, l2_bytes=40 * 2**20),
    "A10": Card(architecture="sm_86", shared_bytes=100 * 1024, multiprocessors=72, l2_bytes=6 * 2**20),
    "L4": Card(architecture="sm_89", shared_bytes=100 * 1024, multiprocessors=58, l2_bytes=48 * 2**20),
    "H100": Card(architecture="sm_90", shared_bytes=228 * 1024, multiprocessors=132, l2_bytes=50 * 2**20),
    "B200": Card(architecture="sm_100", shared_bytes=228 * 1024, multiprocessors=148, l2_bytes=126 * 2**20),
    "RTX 5090": Card(architecture="sm_120", shared_bytes=100 * 1024, multiprocessors=170, l2_bytes=96 * 2**20),
}
"""One card of each architecture that is compiled for without a GPU."""


@functools.cache
def card_of(device: torch.device) -> Card:
    needs = "tensorized needs an NVIDIA GPU of compute capability 8.0 or later"
    if device.type != "cuda" or torch.version.hip:
        raise NotImplementedError(f"{needs}, but q is on {device}")
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise NotImplementedError(f"{needs}, but {device} is {gpu.name} ({gpu.major}.{gpu.minor})")
    return Card(
        architecture=f"sm_{gpu.major}{gpu.minor}",
        shared_bytes=gpu.shared_memory_per_multiprocessor,
        multiprocessors=gpu.multi_processor_count,
        l2_bytes=gpu.L2_cache_size,
    )
