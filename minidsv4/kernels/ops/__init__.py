"""Each operation in plain PyTorch: its definition, and the CPU path."""
