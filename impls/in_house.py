"""Our CUDA kernel's declarations. They go on its own functions, so no wrapper adds to the time of a call."""

from attnbench.declaration import register
from attnbench.impls.backends import needs_gpu
from attnbench.impls.forms import HALF
from attnbench.impls.tensorized import attention, attention_off

_HOPPER = needs_gpu((9, 0), (9, 0))

tensorized = register("tensorized", dtypes=HALF, lacks=["backward"], unavailable=_HOPPER)(attention)
tensorized_off = register("tensorized-off", dtypes=HALF, lacks=["backward"], unavailable=_HOPPER)(attention_off)
