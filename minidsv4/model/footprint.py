"""How many bytes a model holds, and how many a step must read. It works on the meta device too.

A model is a tree of dataclasses, lists and dicts. A field's type says if it is only `LookedUp`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar, get_args

from torch import Tensor

T = TypeVar("T")

_LOOKED_UP = "looked up"
# The type of a field of which a step reads only the part that its tokens choose.
LookedUp = Annotated[T, _LOOKED_UP]


def find_all(root: Any, kind: type[T], skip_looked_up: bool = False) -> list[T]:
    """Every `kind` in the tree, each once, in the order of the fields."""
    found = {id(node): node for node in _walk(root, skip_looked_up) if isinstance(node, kind)}
    return list(found.values())


def _walk(node: Any, skip_looked_up: bool) -> Iterator[Any]:
    yield node
    children: list[Any] = []
    if isinstance(node, list | tuple):
        children = list(node)
    elif isinstance(node, dict):
        children = list(node.values())
    elif dataclasses.is_dataclass(node):
        children = [
            getattr(node, field.name)
            for field in dataclasses.fields(node)
            if not (skip_looked_up and _LOOKED_UP in get_args(field.type))
        ]
    for child in children:
        yield from _walk(child, skip_looked_up)


def held_bytes(root: Any) -> int:
    return sum(tensor.nbytes for tensor in find_all(root, Tensor))


def dense_weights(root: Any) -> list[Tensor]:
    """The tensors that every step reads whole."""
    return find_all(root, Tensor, skip_looked_up=True)


def dense_bytes(root: Any) -> int:
    return sum(tensor.nbytes for tensor in dense_weights(root))
