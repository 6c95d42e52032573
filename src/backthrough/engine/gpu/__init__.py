"""Triton kernels for CUDA, generated from the same graph and derivative as the CPU's."""
