import os

import pytest
import torch

pytest.register_assert_rewrite("helpers", "kernel_helpers")
torch.set_num_threads(1)

# Without a GPU the kernels run in Triton's interpreter. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="ignore the `sample` marks")


def is_left_out(item):
    sample = item.get_closest_marker("sample")
    if not sample or item.get_closest_marker("gpu") or item.config.getoption("--all-cases"):
        return False
    return not any(words in item.callspec.id for words in sample.args)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def plain():
    from serving import SMALL, SMALL_OPTIONS

    from minidsv4 import LLM

    return LLM(SMALL, **SMALL_OPTIONS, speculative="off", enable_prefix_caching=False)
