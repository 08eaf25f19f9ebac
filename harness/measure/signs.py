"""Random signs for the channels of a kernel's inputs. They go through the sign bit, which is exact and suits FP8."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DRAWN_AT_ONCE = 64


class Signs:
    """Of tensors whose channels change sign together. Each is given as its `stored_bits`."""

    def __init__(self, inputs: Sequence[Tensor], generator: torch.Generator) -> None:
        # A mask, with the sign bit set where a channel is negated. Channels that share their memory share one sign.
        self._now = inputs[0].new_zeros(min(bits.shape[-1] for bits in inputs))
        self._changing = (*inputs, self._now)
        self._changes = _random_masks(self._now, generator)

    def change(self) -> None:
        self._negate(next(self._changes))

    def restore(self) -> None:
        self._negate(self._now.clone())

    def taken_off(self, result: Tensor) -> Tensor:
        """A copy of `result`, as it would be with no channel negated."""
        bits = result.view(_INTEGERS[result.element_size()])
        return bits.bitwise_xor(_mask_for(bits, self._now)).view(result.dtype)

    def _negate(self, mask: Tensor) -> None:
        for bits in self._changing:
            bits.bitwise_xor_(_mask_for(bits, mask))


def stored_bits(tensor: Tensor) -> Tensor:
    """As signed integers, and each stored element once, however the tensor is broadcast."""
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    return bits if all(bits.stride()) else bits[tuple(slice(None) if stride else slice(1) for stride in bits.stride())]


def _random_masks(like: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        masks = like.new_empty(_DRAWN_AT_ONCE, len(like)).random_(2, generator=generator)
        yield from masks.mul_(torch.iinfo(like.dtype).min).unbind()


def _mask_for(bits: Tensor, mask: Tensor) -> Tensor:
    """FP8 inputs have wider results."""
    return mask if mask.dtype == bits.dtype else (mask != 0).to(bits.dtype) * torch.iinfo(bits.dtype).min
