"""New weights in the old tensors, so that the CUDA graphs, which hold addresses, stay valid."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.stages import Stages
from minidsv4.engine.startup.loading import Weights, create_loader
from minidsv4.errors import StartupError
from minidsv4.kernels.ops.linear import forget_dequantized_weights
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.model.footprint import find_all
from minidsv4.speculative.loading import load_drafter


def check_weights(options: EngineOptions, config: ModelConfig, weights: Weights) -> None:
    """The whole model is checked, since a rank would notice a wrong expert only in its shard."""
    if options.engram_memory == "disk" and config.engram_table_bytes:
        raise StartupError(
            "weights cannot be replaced while Engram's tables are read from the checkpoint's "
            "files: start with engram_memory='host'"
        )
    loader = create_loader(options, config, weights, TensorParallelGroup(), torch.device("meta"))
    load_drafter(loader, loader.load_model(loader.load_layers()))
    loader.close()


def replace_weights(
    options: EngineOptions, config: ModelConfig, weights: Weights, stages: Stages
) -> None:
    """`weights` must have passed `check_weights`.

    Layers go through one at a time. So this needs room only for the largest, and for what lies
    outside the layers: the vocabulary, the drafter and Engram's tables.
    """
    loader = create_loader(options, config, weights, stages.tp, stages.state.device)
    loader = replace(loader, expert_cache=stages.expert_cache)  # which takes its experts in place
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
