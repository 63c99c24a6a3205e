"""From options to a loaded model, a sized pool, compiled kernels and captured graphs."""
