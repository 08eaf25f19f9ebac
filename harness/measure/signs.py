"""Random signs for the channels of a kernel's inputs. They go through the sign bit, which is exact and suits FP8."""

from collections.abc import Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Enough for all the samples of a sweep's case.
_DRAWN_AT_ONCE = 48


class Signs:
    """Of tensors whose channels change sign together. Each is given as its `stored_bits`."""

    def __init__(self, inputs: Sequence[Tensor], generator: torch.Generator) -> None:
        self._changing, self._generator = list(inputs), generator
        # Masks, with the sign bit set where a channel is negated. Channels that share their memory share one sign.
        self._masks = inputs[0].new_zeros(1, min(bits.shape[-1] for bits in inputs))
        self._changes: Sequence[Tensor] = ()
        # Which mask holds now.
        self._step = 0

    def carry(self, result: Tensor) -> None:
        """From now on, its channels change sign with the inputs'."""
        self._changing.append(stored_bits(result))

    def change(self) -> None:
        if self._step == len(self._changes):
            self._draw()
        self._negate(self._changes[self._step])
        self._step += 1

    def restore(self) -> None:
        self._negate(self._masks[self._step])
        self._masks[self._step] = 0
        if self._step < len(self._changes):
            self._changes[self._step].copy_(self._masks[self._step + 1])

    def taken_off(self, result: Tensor) -> Tensor:
        """A copy of `result`, as it would be with no channel negated."""
        bits = result.view(_INTEGERS[result.element_size()])
        return bits.bitwise_xor(_mask_for(bits, self._masks[self._step])).view(result.dtype)

    def _draw(self) -> None:
        now = self._masks[self._step]
        masks = now.new_empty(1 + _DRAWN_AT_ONCE, len(now)).random_(2, generator=self._generator)
        masks.mul_(torch.iinfo(now.dtype).min)[0] = now
        self._masks, self._changes, self._step = masks, (masks[1:] ^ masks[:-1]).unbind(), 0

    def _negate(self, mask: Tensor) -> None:
        for bits in self._changing:
            bits.bitwise_xor_(_mask_for(bits, mask))


def stored_bits(tensor: Tensor) -> Tensor:
    """As signed integers, and each stored element once, however the tensor is broadcast."""
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    return bits if all(bits.stride()) else bits[tuple(slice(None) if stride else slice(1) for stride in bits.stride())]


def _mask_for(bits: Tensor, mask: Tensor) -> Tensor:
    """FP8 inputs have wider results."""
    return mask if mask.dtype == bits.dtype else (mask != 0).to(bits.dtype) * torch.iinfo(bits.dtype).min
