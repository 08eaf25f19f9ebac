"""The tensorized CUDA kernel."""
