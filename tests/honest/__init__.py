"""Correct kernels that round in different ways. The checker must pass every one."""
