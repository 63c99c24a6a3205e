"""The one device branch: whether an operation runs its PyTorch definition or its kernel."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def uses_kernel(first_argument: Any) -> bool:
    return bool(first_argument.is_cuda)


@functools.cache
def kernel_of(definition: Callable[..., Any]) -> Any:
    """Imported on first use, so that a CPU needs no Triton."""
    module = importlib.import_module(definition.__module__.replace(".ops.", ".triton."))
    return getattr(module, definition.__name__)


def custom_op(definition: Callable[P, T]) -> Callable[P, T]:
    """If the first argument is on a GPU, run the function of the same name in `triton/`."""

    @functools.wraps(definition)
    def operation(*args: P.args, **kwargs: P.kwargs) -> T:
        implementation = kernel_of(definition) if uses_kernel(args[0]) else definition
        return implementation(*args, **kwargs)

    return operation
