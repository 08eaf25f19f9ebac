"""The values of a case. The same case on the same kind of device always gets the same ones."""

import torch

from attnbench.case import Case
from attnbench.errors import one_of
from attnbench.inputs.captures import read_layer
from attnbench.tensors import TORCH_DTYPES, Values


def make_values(case: Case, device: torch.device) -> Values:
    problem = case.problem
    one_of("input family", case.inputs.family, ["gaussian"])
    generator = torch.Generator(device).manual_seed(case.inputs.seed)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device)

    if case.inputs.captured:
        q, k, v = read_layer(case.inputs.captured, problem, device)
    else:
        q = draw(problem.batch, problem.seq_q, problem.heads, problem.head_dim)
        k = draw(problem.batch, problem.seq_k, problem.kv_heads, problem.head_dim)
        v = draw(problem.batch, problem.seq_k, problem.kv_heads, problem.value_dim)
    dtype = TORCH_DTYPES[problem.dtype]
    dout = draw(*q.shape[:3], problem.value_dim).to(TORCH_DTYPES[problem.out_dtype]) if case.backward else None
    return Values(q=q.to(dtype), k=k.to(dtype), v=v.to(dtype), dout=dout)
