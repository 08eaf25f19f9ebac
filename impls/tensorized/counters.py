"""Counters through which a launch's blocks agree. Every kernel leaves them at zero."""

import torch
from cuda.bindings import driver as cu

from attnbench.impls.tensorized.driver import checked, in_context

COUNTERS = 8192

_by_stream: dict[tuple[int, int], torch.Tensor] = {}


def counters_for(device: torch.device, stream: int) -> torch.Tensor:
    """Launches on one stream can share them, but a graph may be replayed on any stream."""
    if stream:  # The default stream can't be captured.
        with in_context(device.index):
            if checked(cu.cuStreamIsCapturing(stream)):
                return torch.zeros(COUNTERS, dtype=torch.int32, device=device)
    key = (device.index, stream)
    if key not in _by_stream:
        _by_stream.setdefault(key, torch.zeros(COUNTERS, dtype=torch.int32, device=device))
    return _by_stream[key]
