"""Exact attention in FP64, the rounding budget, and the verdict."""
