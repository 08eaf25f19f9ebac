"""Check, time and compare attention kernels."""
