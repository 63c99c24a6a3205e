"""Whether a set of weights fits an engine, found without touching any rank."""

import torch

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.startup.loading import Weights, create_loader
from minidsv4.speculative.loading import load_drafter


def check_weights(options: EngineOptions, config: ModelConfig, weights: Weights) -> None:
    """The whole model is checked, since a rank would notice a wrong expert only in its shard."""
    loader = create_loader(options, config, weights, TensorParallelGroup(), torch.device("meta"))
    load_drafter(loader, loader.load_model(loader.load_layers()))
    loader.close()
