"""Restartable processes, in which all kernels run."""
