"""Which of the three forward kernels serves a call."""

from torch import Tensor

from attnbench.impls.tensorized import forward as hopper
from attnbench.impls.tensorized.decode.tuning import MOST_QUERIES, decode_or_portable
from attnbench.impls.tensorized.driver import is_hopper
from attnbench.impls.tensorized.portable import forward as portable
from attnbench.impls.tensorized.portable.job import Cache

TENSORIZED, OFF, PORTABLE = "tensorized", "tensorized-off", "tensorized-portable"


def forward(
    flavour: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    options: portable.Options,
    cache: Cache[Tensor] = portable.NO_CACHE,
) -> Tensor | tuple[Tensor, Tensor]:
    """The result has no gradient."""
    few_queries = len(shape := q.shape) == 4 and shape[1] <= MOST_QUERIES
    if few_queries or flavour == PORTABLE or cache is not portable.NO_CACHE or not is_hopper(q.device):
        return portable.forward(decode_or_portable, flavour != OFF, q, k, v, slopes, starts_q, starts_k, options, cache)
    return hopper.forward(flavour != OFF, q, k, v, slopes, starts_q, starts_k, options)
