"""The GPU kernels of `ops/`, in modules and functions of the same names.

Shapes and types are given there. Tensors are contiguous, but for the axes whose strides a kernel
takes. The other modules here hold attention, and what several kernels share: start at `launch.py`.

An argument that changes from step to step is `do_not_specialize`, so that no kernel is compiled
while serving. A pointer that is None removes its branch at compile time.
"""
