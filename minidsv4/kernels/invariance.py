"""Batch invariance: a row's bits follow from the model and the row's own request alone.

Most kernels always have it. The few that are faster without it ask for the mode here, which is
scoped like `torch.autocast`, so that one process can hold engines of both kinds.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_ENABLED = ContextVar("batch_invariant", default=False)


def is_batch_invariant() -> bool:
    return _ENABLED.get()


@contextlib.contextmanager
def batch_invariant_mode(enabled: bool = True) -> Iterator[None]:
    token = _ENABLED.set(enabled)
    try:
        yield
    finally:
        _ENABLED.reset(token)
