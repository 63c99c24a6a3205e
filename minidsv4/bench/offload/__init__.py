"""The benchmark of weights outside the GPU: experts in host memory, and Engram's tables on disk."""
