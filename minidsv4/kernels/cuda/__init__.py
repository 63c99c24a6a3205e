"""CUDA C++ kernels for Hopper, where Triton was too slow, and their launchers."""
