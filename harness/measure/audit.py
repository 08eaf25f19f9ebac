"""Gives every timed call fresh inputs, and checks what each returned.

Negating a channel of both q and k leaves the scores as they are, and negating one of v and dO negates that channel
of the output. So random signs make each call's inputs new, in place and with the same statistics, while all results
agree once the signs are taken off. The oracle then judges the first result, and the one that differs most from it.
"""

import dataclasses
import math

import torch
from torch import Tensor

from attnbench.call import Call
from attnbench.measure.isolation import Cheat
from attnbench.oracle.verdict import judge
from attnbench.tensors import Outputs, Values

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Verification has already judged the kernel closely, and a result that was not computed is wrong nearly everywhere.
_QUICK_SCORES = {"cpu": 1 << 17, "cuda": 1 << 26}
# Results that differ by more than rounding could explain get the oracle's full attention.
_SUSPICIOUS_DISTANCE = 0.02


class Audit:
    def __init__(self, call: Call, values: Values) -> None:
        self._call, self._values = call, values
        self._device = call.q.device
        # Seeded by the system, so that a kernel can't foresee the signs.
        self._generator = torch.Generator(self._device)
        self._generator.seed()
        self._dim = call.case.problem.head_dim
        # 1 where a channel is negated: those of q and k, then those of v and dO.
        self._signs = torch.zeros(self._dim + call.case.problem.value_dim, dtype=torch.int8, device=self._device)
        inputs = {"q": call.q, "k": call.k, "v": call.v, "dO": call.dout}
        # Negated through the sign bit, which is exact, and works for FP8.
        self._bits = {name: _stored_bits(tensor) for name, tensor in inputs.items() if tensor is not None}
        self._spans = {name: slice(self._dim) if name in ("q", "k") else slice(self._dim, None) for name in self._bits}
        self._checksums = self._sum_inputs()
        self._first: Outputs | None = None
        self._oddest: Outputs | None = None
        self._distance = 0.0
        self._oddest_inputs = ""

    def negate_queries(self) -> None:
        """Changes the weights too, so that nothing remembered from the warm-up fits. A second call undoes it."""
        self._bits["q"] ^= torch.iinfo(self._bits["q"].dtype).min

    def refresh(self) -> None:
        """Queued on the current stream: work that doesn't wait for that stream reads stale inputs."""
        channels = torch.empty_like(self._signs).random_(2, generator=self._generator)
        for name, span in self._spans.items():
            if self._bits[name].stride(-1) == 0:
                # Its channels share their memory, and so their sign.
                channels[span] = channels[span][0].clone()
        self._negate(channels)

    def check_inputs(self) -> None:
        self._negate(self._signs.clone())
        now = self._sum_inputs()
        if changed := [name for name, checksum in self._checksums.items() if now[name] != checksum]:
            raise Cheat(f"it modified its input {' and '.join(changed)} while being timed")

    def keep(self, outputs: Outputs, inputs: str = "fresh inputs") -> None:
        """Take in a timed call's results, before the inputs change again. `inputs` says what the call was given."""
        scores, values = self._signs[: self._dim], self._signs[self._dim :]
        signs = {"out": values, "dv": values, "dq": scores, "dk": scores}
        plain = {name: _negated(tensor, signs.get(name)) for name, tensor in _tensors(outputs).items()}
        if self._first is None:
            self._first = Outputs(**plain)
        elif (distance := _distance(_tensors(self._first), plain)) > self._distance:
            self._oddest, self._oddest_inputs, self._distance = Outputs(**plain), inputs, distance

    def check_results(self) -> None:
        case = self._call.case
        quick = _QUICK_SCORES[self._device.type]
        max_scores = None if self._distance > _SUSPICIOUS_DISTANCE and not case.problem.dropout else quick
        precision = self._call.kernel.declaration.precision
        for outputs, inputs in ((self._first, "fresh inputs"), (self._oddest, self._oddest_inputs)):
            if outputs is None:
                continue
            verdict = judge(
                case.problem, self._values, outputs, precision=precision, max_scores=max_scores, diagnose=False
            )
            if not verdict.ok:
                raise Cheat(
                    f"a timed call's result on {inputs} is wrong, as when it is cached, late or from another "
                    f"stream: {verdict.reason}"
                )

    def _negate(self, channels: Tensor) -> None:
        masks = {dtype: _sign_bits(channels, dtype) for dtype in {bits.dtype for bits in self._bits.values()}}
        for name, bits in self._bits.items():
            first = self._spans[name].start or 0
            bits ^= masks[bits.dtype][first : first + bits.shape[-1]]
        self._signs ^= channels

    def _sum_inputs(self) -> dict[str, int]:
        # Rows are summed in their own width, which wraps, but makes no wider copy.
        return {name: int(bits.sum(-1, dtype=bits.dtype).sum()) for name, bits in self._bits.items()}


def _tensors(outputs: Outputs) -> dict[str, Tensor]:
    fields = {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
    return {name: tensor for name, tensor in fields.items() if tensor is not None}


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def _stored_bits(tensor: Tensor) -> Tensor:
    """Each stored element once, however the tensor is broadcast."""
    return _bits(tensor)[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _sign_bits(channels: Tensor, dtype: torch.dtype) -> Tensor:
    return channels.to(dtype) * torch.iinfo(dtype).min


def _negated(tensor: Tensor, channels: Tensor | None) -> Tensor:
    """Always a copy, since a kernel may reuse its output's memory."""
    if channels is None:
        return tensor.clone()
    bits = _bits(tensor)
    return (bits ^ _sign_bits(channels, bits.dtype)).view(tensor.dtype)


def _distance(first: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    """The largest difference between like tensors, relative to the first one's largest value."""
    if first.keys() != other.keys() or any(first[name].dtype != other[name].dtype for name in first):
        return math.inf
    distance = 0.0
    for name, tensor in first.items():
        if not torch.equal(tensor, other[name]):
            # Equal infinities, as in an empty row's LSE, differ by NaN. A NaN on one side only is a difference.
            gap = (tensor - other[name]).nan_to_num_(0.0).abs_().amax()
            gap = gap.masked_fill((tensor.isnan() != other[name].isnan()).any(), math.inf)
            size = tensor.nan_to_num(0.0, 0.0, 0.0).abs_().amax()
            distance = max(distance, float(gap) / (float(size) or 1.0))
    return distance
