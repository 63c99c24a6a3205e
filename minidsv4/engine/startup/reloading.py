"""New weights in the old tensors, so that the CUDA graphs, which hold addresses, stay valid."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minidsv4.engine.stages import Stages
from minidsv4.kernels.ops.linear import forget_dequantized_weights
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.model.footprint import find_all
from minidsv4.model.loading.base import ModelLoader
from minidsv4.speculative.loading import load_drafter


def replace_weights(
    stages: Stages, create_loader: Callable[[torch.device], ModelLoader[Any]]
) -> None:
    """The new weights are checked first, so that a wrong set of them changes nothing.

    Layers then go through one at a time. So this needs room only for the largest, and for what
    lies outside the layers: the vocabulary, the drafter and Engram's tables.
    """
    checker = create_loader(torch.device("meta"))
    load_drafter(checker, checker.load_model(checker.load_layers()))
    checker.close()

    loader = create_loader(stages.state.device)
    layers = stages.model.layers
    for layer_id, layer in enumerate(layers):
        _copy_weights(layer, loader.load_layer(layer_id))
    model = loader.load_model(layers)
    _copy_weights([stages.model, stages.drafter], [model, load_drafter(loader, model)])
    loader.close()
    forget_dequantized_weights()


def _copy_weights(old: Any, new: Any) -> None:
    for target, source in zip(find_all(old, Tensor), find_all(new, Tensor), strict=True):
        assert target.shape == source.shape and target.dtype == source.dtype
        target.copy_(source)
    for weight in find_all(old, QuantizedTensor):
        weight.refresh_max_scale()
