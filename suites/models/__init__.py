"""Kernels inside transformers models, and what a change of kernel does to a model."""
