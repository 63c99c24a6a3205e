import os

import torch

# Without a GPU the kernels run in Triton's interpreter, on tiny shapes and in float32.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup():
    torch.manual_seed(0)
