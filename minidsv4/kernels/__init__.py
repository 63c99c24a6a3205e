"""The model's operations. `x.py` defines them in plain PyTorch; `x_triton.py` holds their GPU kernels."""
