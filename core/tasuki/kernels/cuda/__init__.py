"""Kernels for NVIDIA GPUs: our own in Triton, and flash-attn where it is installed."""
