"""Checks the argument of `LLM.load_weights`, before any rank is touched."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from minidsv4.configs.hub import SMALL_FILES, WEIGHT_FILES, locate
from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.startup.loading import Weights, create_loader, with_device_defaults
from minidsv4.errors import StartupError
from minidsv4.speculative.loading import load_drafter

WeightsArgument = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def checked_weights(argument: Any, options: EngineOptions, config: ModelConfig) -> Weights:
    """The whole model is checked, since a rank would notice a wrong expert only in its shard."""
    weights: Weights
    if isinstance(argument, str | os.PathLike):
        weights = str(locate(os.fsdecode(argument), SMALL_FILES + WEIGHT_FILES).absolute())
    else:
        weights = _named_tensors(argument)
    meta = torch.device("meta")
    options = with_device_defaults(options, meta)
    loader = create_loader(options, config, weights, TensorParallelGroup(), meta)
    load_drafter(loader, loader.load_model(loader.load_layers()))
    loader.close()
    return weights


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
