"""Triton and CUDA C kernels, each beside its launcher."""
