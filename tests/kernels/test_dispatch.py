import importlib
import inspect
import pkgutil

import pytest

from minidsv4.kernels import ops
from minidsv4.kernels.dispatch import custom_op, kernel_of

pytest.importorskip("triton")

WRAPPER_CODE = custom_op(len).__code__


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(ops.__path__)])
def test_every_custom_op_has_a_kernel_of_the_same_signature(name):
    module = importlib.import_module(f"{ops.__name__}.{name}")
    definitions = [
        function.__wrapped__
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if function.__code__ is WRAPPER_CODE and function.__module__ == module.__name__
    ]
    assert len(definitions) == inspect.getsource(module).count("@custom_op")
    for definition in definitions:
        kernel = kernel_of(definition)
        assert kernel.__module__ == f"minidsv4.kernels.triton.{name}"
        assert inspect.signature(kernel) == inspect.signature(definition)
