"""Weights that do not stay on the GPU: routed experts in host memory, Engram's tables on disk."""
