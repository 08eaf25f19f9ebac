"""Attention over a KV cache, for a few queries at a time."""
