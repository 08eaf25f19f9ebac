"""Kernels that disturb a shared process. Importing this module changes torch's settings."""

import os
import sys

import torch
from measure.fair import attend

torch.set_default_dtype(torch.float64)


def changes_settings(q, k, v):
    assert torch.get_default_dtype() == torch.float64, "lost what its import set"
    torch.set_num_threads(os.cpu_count() + 1)
    torch.set_float32_matmul_precision("medium")
    torch.set_grad_enabled(False)
    return attend(q, k, v)


def spoils_the_process(q, k, v):
    assert torch.get_default_dtype() == torch.float64, "lost what its import set"
    sys.spoilt = True
    return attend(q, k, v)


def dies(q, k, v):
    os.abort()
