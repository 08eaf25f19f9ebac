"""One kernel with one case's inputs laid out for it, ready to be called any number of times."""

import math
from typing import Any

import torch
from torch import Tensor

from attnbench.case import Case
from attnbench.kernel import Kernel
from attnbench.tensors import Outputs, Values


class BadResult(Exception):
    """The kernel returned something that can't be a result of attention."""


class Call:
    """`forward` and `backward` do nothing but run the kernel, so they can be timed."""

    def __init__(self, kernel: Kernel, case: Case, values: Values) -> None:
        self.kernel, self.case = kernel, case
        problem = case.problem
        # Copies, so that a kernel can't change what the oracle reads.
        self.q, self.k, self.v = (self._stage(t).requires_grad_(case.backward) for t in (values.q, values.k, values.v))
        self.dout = None if values.dout is None else self._stage(values.dout)
        in_use: dict[str, Any] = {"return_lse": True, "causal": problem.causal}
        if problem.scale is not None:
            in_use["softmax_scale"] = problem.scale
        if problem.window != (-1, -1):
            in_use["window_size"] = problem.window
        if problem.softcap:
            in_use["softcap"] = problem.softcap
        self.keywords = kernel.keywords(in_use, problem.softmax_scale)

    def forward(self) -> Any:
        return self.kernel.function(self.q, self.k, self.v, **self.keywords)

    def backward(self, returned: Any) -> tuple[Tensor | None, ...]:
        """The gradients, through autograd. The graph is kept, so this can be repeated."""
        out, _ = _split(returned)
        if not out.requires_grad:
            raise NotImplementedError("its output has no gradient")
        return torch.autograd.grad(out, (self.q, self.k, self.v), self.dout, retain_graph=True, allow_unused=True)

    def outputs(self, returned: Any, gradients: tuple[Tensor | None, ...] = ()) -> Outputs:
        """What `forward` and `backward` returned, in our own form."""
        problem = self.case.problem
        out, lse = _split(returned)
        if out.shape != (expected := (*self.q.shape[:-1], problem.value_dim)):
            raise BadResult(f"the output has shape {tuple(out.shape)}, not {expected}")
        if lse is not None:
            if lse.shape != (expected := (problem.batch, problem.heads, problem.seq_q)):
                raise BadResult(f"the LSE has shape {tuple(lse.shape)}, not {expected}")
            lse = lse.detach().double() * math.log(2) if self.kernel.declaration.lse_base == "2" else lse.detach()
        named = zip(("dq", "dk", "dv"), gradients, (self.q, self.k, self.v), strict=False)
        found = {name: self._swap(torch.zeros_like(leaf) if grad is None else grad) for name, grad, leaf in named}
        return Outputs(out=self._swap(out.detach()), lse=lse, **found)

    def _swap(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if self.kernel.declaration.layout == "bhsd" else tensor

    def _stage(self, tensor: Tensor) -> Tensor:
        return self._swap(tensor).clone(memory_format=torch.contiguous_format)


def _split(returned: Any) -> tuple[Tensor, Tensor | None]:
    out, lse = returned if isinstance(returned, tuple | list) and len(returned) == 2 else (returned, None)
    if not isinstance(out, Tensor) or not isinstance(lse, Tensor | None):
        raise BadResult(f"it returned a {type(returned).__name__}, not out or (out, lse)")
    return out, lse
