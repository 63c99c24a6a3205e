"""From options to a model and its drafter on the device."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from minidsv4.attention import create_backend
from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.configs.hub import SMALL_FILES, WEIGHT_FILES, locate
from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.errors import StartupError
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout
from minidsv4.model.base import Model
from minidsv4.model.deepseek_v4 import DeepseekV4
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.gpt_oss import GptOss
from minidsv4.model.llama import Llama
from minidsv4.model.sources import Checkpoint, RandomWeights, Source
from minidsv4.model.weights import Weights
from minidsv4.speculative.dspark import DSpark

ARCHITECTURES: dict[str, Any] = {
    "deepseek_v41": DeepseekV41,
    "deepseek_v4": DeepseekV4,
    "gpt_oss": GptOss,
    "llama": Llama,
}


class Loaded(NamedTuple):
    config: ModelConfig
    model: Model[Any]
    drafter: DSpark | None
    cache_dtype: torch.dtype  # of entries that are not rounded
    backend: str

    def pool(self, layout: PoolLayout) -> BaseSWAKVPool:
        return self.model.create_pool(layout, len(self.drafter.layers) if self.drafter else 0)


def load(
    options: EngineOptions,
    config: ModelConfig,
    device: torch.device,
    ranks: TensorParallelGroup,
    tables_on_host: bool,
) -> Loaded:
    """On the meta device: as for a GPU, but only the shapes, and from the config alone."""
    gpu, hollow, architecture = (
        device.type != "cpu",
        device.type == "meta",
        ARCHITECTURES[config.model_type],
    )
    if device.type == "cuda" and (
        obstacle := config.gpu_obstacle(torch.cuda.get_device_capability())
    ):
        raise StartupError(f"the model cannot run on this GPU: {obstacle}; pass --device cpu")
    dtype = getattr(
        torch, options.dtype if options.dtype != "auto" else "bfloat16" if gpu else "float32"
    )
    cache_dtype = getattr(torch, options.kv_cache_dtype, dtype)
    name = (
        options.attention_backend
        if options.attention_backend != "auto"
        else "triton"
        if gpu
        else "torch"
    )
    backend = TorchBackend() if hollow else create_backend(name, device, dtype, cache_dtype)

    source: Source
    if hollow or options.load_format == "dummy":
        source, tokenizer = RandomWeights(device, quiet=hollow or ranks.rank > 0), Path()
    else:
        tokenizer = locate(options.tokenizer or options.model, SMALL_FILES)
        folder = locate(options.model, SMALL_FILES + WEIGHT_FILES)
        source = Checkpoint(folder, device, architecture.aliases, quiet=ranks.rank > 0)
    model = architecture(
        Weights(source, dtype, config.rms_norm_eps, tokenizer, ranks, tables_on_host),
        config,
        backend,
    )
    drafter = DSpark(model) if options.speculative != "off" and config.has_drafter else None
    source.close(model.ignored(drafts=bool(drafter)))
    return Loaded(config, model, drafter, cache_dtype, name)
