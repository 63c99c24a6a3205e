"""One file for each architecture's forward pass, with `layers/` for their parts.

The classes hold tensors and compute. Reading and sharding those tensors is the job of `loading/`.
"""
