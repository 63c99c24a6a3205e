"""The model's operations.

`ops/` defines each one in plain PyTorch, which is also the CPU path. `triton/` has a module of the
same name with its GPU kernel, and `cuda/` the Hopper kernels that some of those hand over to.
"""
