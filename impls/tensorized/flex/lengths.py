"""Brings the lengths of a BlockMask's lists to the host, which schedules the backward pass by them."""

import math

import torch
from torch import Tensor

from attnbench.impls.tensorized.common.request import ListLengths

_MOST_RUNS = 3
"""A window with a few global tokens has no more runs of consecutive tiles than this in a list."""


def _rounded(number: float) -> float:
    """To a quarter of an octave, so that masks that are much alike share their prepared launches."""
    return math.exp2(round(4 * math.log2(number)) / 4)


class PendingLengths:
    """The copy starts when the lists are made, and nothing waits for it before the first backward pass."""

    def __init__(self, visible: Tensor) -> None:
        """`visible` is boolean, with a list along its last axis."""
        counts = torch.sum(visible, -1).clamp(min=1).float()
        runs = torch.sum(visible[..., 1:] > visible[..., :-1], -1) + visible[..., 0]
        rises = torch.sum(counts[..., 1:] > counts[..., :-1])
        figures = counts.mean(), counts.max(), (counts + counts.flip(-1)).max(), runs.float().mean(), rises.float()
        self._figures = torch.stack(figures).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(visible.device).record_event() if visible.is_cuda else None
        self._lengths: ListLengths | None = None

    def read(self) -> ListLengths | None:
        """None if they aren't known yet and a CUDA graph is being captured, which forbids waiting."""
        if self._lengths is None:
            if self._copied is not None:
                if torch.cuda.is_current_stream_capturing():
                    return None
                self._copied.synchronize()
            mean, *maxima, runs, rises = self._figures.tolist()
            longest, longest_pair = (_rounded(mean) * _rounded(each / mean) for each in maxima)
            self._lengths = ListLengths(_rounded(mean), longest, longest_pair, runs > _MOST_RUNS, rises == 0)
        return self._lengths
