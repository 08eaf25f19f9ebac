"""What the user asked of an end-to-end comparison. Loads no torch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Request:
    """None leaves the choice to the device and the model."""

    # A hub name, a folder, or a config file for random weights.
    model: str
    text: str | None = None
    dtype: str | None = None
    context: int | None = None
    prompt_lens: tuple[int, ...] | None = None
    batch: int | None = None
    steps: int | None = None
    seeds: int | None = None
    learning_rate: float | None = None
