"""The GPU kernels of `ops/`, in modules and functions of the same names."""
