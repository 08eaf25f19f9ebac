"""The Hopper kernels for small head dims, with a bias or mask that many sequences or heads share."""
