"""The device that a worker runs on."""

import gc

import torch

from attnbench.errors import UsageError


def open_device(name: str | None) -> torch.device:
    """Make `name` the current device. None means the GPU, else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise UsageError(f"Unknown device {name!r}. Choose cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        why = "this torch is a CPU build" if torch.version.cuda is None else "torch finds no CUDA GPU"
        raise UsageError(f"There is no device {name}: {why}. Use --device cpu.")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"There is no device {name}: the last GPU here is cuda:{count - 1}.")
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)
    return device


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory(device: torch.device) -> None:
    """Hand cached memory back, since other workers share the device."""
    if device.type == "cuda":
        gc.collect(1)
        torch.cuda.empty_cache()


def is_poisoned(device: torch.device) -> bool:
    """After a CUDA fault, every later call in the process fails."""
    try:
        synchronize(device)
    except RuntimeError:
        return True
    return False
