"""From a checkpoint to a model: which tensors it has, and which part of each a rank takes."""
