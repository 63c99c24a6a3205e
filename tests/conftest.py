import os

import pytest
import torch

pytest.register_assert_rewrite("helpers", "kernel_helpers")
torch.set_num_threads(1)

# Without a GPU the kernels run in Triton's interpreter. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def plain():
    from serving import SMALL, SMALL_OPTIONS

    from minidsv4 import LLM

    return LLM(SMALL, **SMALL_OPTIONS, speculative="off", enable_prefix_caching=False)
