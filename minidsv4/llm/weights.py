"""Reads the argument of `LLM.load_weights`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from minidsv4.configs.hub import SMALL_FILES, WEIGHT_FILES
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.startup.loading import Weights
from minidsv4.errors import StartupError

WeightsArgument = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def read_weights(argument: Any, options: EngineOptions) -> Weights:
    """A folder's absolute path, or tensors by name."""
    if isinstance(argument, str | os.PathLike):
        folder = options.locate(os.fsdecode(argument), SMALL_FILES + WEIGHT_FILES)
        return str(folder.absolute())
    return _named_tensors(argument)


def _named_tensors(argument: Any) -> dict[str, Tensor]:
    expected = "the weights must be a folder, a Hugging Face id, or pairs of a name and a tensor"
    if not isinstance(argument, Iterable):
        raise StartupError(f"{expected}, not {type(argument).__name__}")
    tensors = {}
    for item in argument.items() if isinstance(argument, Mapping) else argument:
        match item:
            case (str(name), _) if name in tensors:
                raise StartupError(f"the tensor {name} is given twice")
            case (str(name), Tensor() as tensor):
                if tensor.is_meta or tensor.layout != torch.strided:
                    raise StartupError(f"the tensor {name} is sparse or has no data")
                tensors[name] = tensor.detach()
            case (str(name), other):
                raise StartupError(f"{name} must be a torch.Tensor, not {type(other).__name__}")
            case _:
                raise StartupError(f"{expected}, but one item is {type(item).__name__}")
    return tensors
