"""How many bytes a model holds, and how many a step must read. It works on the meta device too."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from minidsv4.model.experts import Experts

FOREIGN = {"weights", "config", "backend", "ranks"}  # attributes that lead away from the model
# Looked up or read in part, or reached another way.
NOT_READ_WHOLE = {
    "embed",
    "markov_embed",
    "table",
    "classes",
    "by_token",
    "routed",
    "scale",
    "model",
}


def parts_of(root: Any, skipped: Collection[str] = ()) -> Iterator[Any]:
    """All that `root` leads to, each once, but not through the `skipped` attributes."""
    seen, waiting = set(), [root]
    while waiting:
        if id(part := waiting.pop()) not in seen:
            seen.add(id(part))
            yield part
            if isinstance(part, list | tuple | dict):
                waiting += part.values() if isinstance(part, dict) else part
            elif not isinstance(part, Tensor | type) and hasattr(part, "__dict__"):
                waiting += [
                    value for name, value in vars(part).items() if name not in (*FOREIGN, *skipped)
                ]


def held_bytes(root: Any) -> int:
    return sum(part.nbytes for part in parts_of(root) if isinstance(part, Tensor))


def read_whole(root: Any) -> list[Tensor]:
    return [part for part in parts_of(root, NOT_READ_WHOLE) if isinstance(part, Tensor)]


def read_bytes(root: Any) -> int:
    return sum(weight.nbytes for weight in read_whole(root))


def experts_of(root: Any) -> list[Experts]:
    return [part for part in parts_of(root, ["model"]) if isinstance(part, Experts)]
