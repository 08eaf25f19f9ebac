"""The one line that puts a kernel into a user's transformers model."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def use_attention(model: Any, kernel: Callable[..., Any] | str) -> None:
    """Make a transformers model attend with `kernel`, until its `set_attn_implementation` is called again.

    Whatever the model asks for and the kernel can't do raises NotImplementedError when the model is called.

    Args:
        model: A `transformers.PreTrainedModel`, on the device where it will run.
        kernel: A function, or a name as `attnbench verify` takes it.
    """
    # By name, because the harness must not depend on the suites.
    import_module("attnbench.suites.models.interface").use_attention(model, kernel)
