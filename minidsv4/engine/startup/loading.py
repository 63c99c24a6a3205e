"""From options to a model and its drafter on the device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from minidsv4.attention import create_backend
from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.configs.hub import SMALL_FILES, WEIGHT_FILES, locate
from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.errors import StartupError
from minidsv4.kernels.gpu import describe_gpu
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout
from minidsv4.model.base import Model
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.loading.base import ModelLoader
from minidsv4.model.loading.deepseek_v4 import DeepseekV4Loader
from minidsv4.model.loading.deepseek_v41 import DeepseekV41Loader
from minidsv4.model.loading.gpt_oss import GptOssLoader
from minidsv4.model.loading.llama import LlamaLoader
from minidsv4.model.loading.sources import Checkpoint, RandomWeights, WeightSource
from minidsv4.model.loading.weights import WeightLoader
from minidsv4.speculative.dspark import DSpark
from minidsv4.speculative.loading import load_drafter

LOADERS: dict[str, type[ModelLoader[Any]]] = {
    "deepseek_v41": DeepseekV41Loader,
    "deepseek_v4": DeepseekV4Loader,
    "gpt_oss": GptOssLoader,
    "llama": LlamaLoader,
}


@dataclass(frozen=True)
class LoadedModel:
    config: ModelConfig
    model: Model[Any, Any]
    drafter: DSpark | None
    cache_dtype: torch.dtype  # of entries that are not quantised
    backend_name: str

    def create_pool(self, layout: PoolLayout) -> BaseSWAKVPool:
        num_draft_layers = len(self.drafter.layers) if self.drafter else 0
        pool: BaseSWAKVPool = self.model.create_pool(layout, num_draft_layers)
        return pool


def load_model(
    options: EngineOptions,
    config: ModelConfig,
    device: torch.device,
    tp: TensorParallelGroup,
    engram_on_host: bool = False,
) -> LoadedModel:
    """On the meta device: as for a GPU, but only the shapes, and from the config alone."""
    on_cpu = device.type == "cpu"
    only_shapes = device.type == "meta"
    if device.type == "cuda":
        gpu_name = describe_gpu()  # this refuses a GPU that no model can run on
        reason = config.gpu_unsupported_reason()
        if reason:
            raise StartupError(f"the model cannot run on {gpu_name}: {reason}; pass --device cpu")

    dtype = _resolve_dtype(options.dtype, auto=torch.float32 if on_cpu else torch.bfloat16)
    cache_dtype = _resolve_dtype(options.kv_cache_dtype, auto=dtype)
    backend_name = options.attention_backend
    if backend_name == "auto":
        backend_name = "torch" if on_cpu else "triton"
    backend = (
        TorchBackend() if only_shapes else create_backend(backend_name, device, dtype, cache_dtype)
    )

    loader_class = LOADERS[config.model_type]
    source: WeightSource
    if only_shapes or options.load_format == "dummy":
        source = RandomWeights(device, quiet=only_shapes or tp.rank > 0)
        tokenizer_folder = Path()
    else:
        tokenizer_folder = locate(options.tokenizer or options.model, SMALL_FILES)
        folder = locate(options.model, SMALL_FILES + WEIGHT_FILES)
        source = Checkpoint(folder, device, loader_class.aliases, quiet=tp.rank > 0)

    loader = loader_class(
        config=config,
        weights=WeightLoader(source, dtype, config.rms_norm_eps, tp),
        backend=backend,
        tokenizer_folder=tokenizer_folder,
        engram_on_host=engram_on_host,
        with_drafter=config.has_drafter and options.speculative != "off",
    )
    model = loader.load_model()
    drafter = None
    if loader.with_drafter:
        assert isinstance(loader, DeepseekV41Loader) and isinstance(model, DeepseekV41)
        drafter = load_drafter(loader, model)
    loader.close()
    return LoadedModel(config, model, drafter, cache_dtype, backend_name)


def _resolve_dtype(name: str, auto: torch.dtype) -> torch.dtype:
    return auto if name == "auto" else getattr(torch, name)
