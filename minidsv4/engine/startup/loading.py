"""From options to a model and its drafter on the device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minidsv4.attention import create_backend
from minidsv4.attention.base import AttentionBackend, AttentionSetup
from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.configs.hub import SMALL_FILES, WEIGHT_FILES
from minidsv4.configs.llama import GroupedQueryConfig
from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.errors import StartupError
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout
from minidsv4.model.base import Model
from minidsv4.model.footprint import find_all
from minidsv4.model.layers.moe import MoE
from minidsv4.model.layers.routing_trace import read_routing_trace
from minidsv4.model.loading.base import ModelLoader
from minidsv4.model.loading.deepseek_v4 import DeepseekV4Loader
from minidsv4.model.loading.deepseek_v41 import DeepseekV41Loader
from minidsv4.model.loading.gpt_oss import GptOssLoader
from minidsv4.model.loading.llama import LlamaLoader
from minidsv4.model.loading.sources import (
    Checkpoint,
    RandomWeights,
    SafetensorsFolder,
    WeightSource,
)
from minidsv4.model.loading.weights import WeightLoader
from minidsv4.offload.expert_cache import ExpertCache, ExpertCacheLayout
from minidsv4.speculative.dspark import DSpark
from minidsv4.speculative.loading import load_drafter

Weights = str | Mapping[str, Tensor]  # a folder or a Hugging Face id; or a checkpoint's tensors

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
    expert_cache: ExpertCache | None

    def create_pool(self, layout: PoolLayout) -> BaseSWAKVPool:
        num_draft_layers = len(self.drafter.layers) if self.drafter else 0
        pool: BaseSWAKVPool = self.model.create_pool(layout, num_draft_layers)
        return pool


def load_model(
    options: EngineOptions,
    config: ModelConfig,
    device: torch.device,
    tp: TensorParallelGroup,
    experts: ExpertCacheLayout | None = None,
) -> LoadedModel:
    """On the meta device: as for a GPU, but only the shapes, and from the config alone."""
    if device.type == "cuda":
        reason = config.gpu_unsupported_reason()
        if reason:
            raise StartupError(f"the model cannot run on a GPU: {reason}; pass --device cpu")
    is_random = device.type == "meta" or options.load_format == "dummy"
    options = with_device_defaults(options, device)
    weights = None if is_random else options.model
    loader = create_loader(options, config, weights, tp, device)
    # This comes after the loader has found the checkpoint, since pinning takes long.
    expert_cache = ExpertCache(experts, device) if experts else None
    loader = replace(loader, expert_cache=expert_cache)
    model = loader.load_model(loader.load_layers())
    drafter = load_drafter(loader, model)
    loader.close()
    if options.routing_trace:
        _follow_routing_trace(model, options.routing_trace)
    cache_dtype = _cache_dtype(options)
    return LoadedModel(config, model, drafter, cache_dtype, options.attention_backend, expert_cache)


def _follow_routing_trace(model: Model[Any, Any], path: str) -> None:
    layers = find_all(model, MoE)
    if not layers:
        raise StartupError("--routing-trace: the model has no routed experts")
    traces = read_routing_trace(path, [layer.router for layer in layers])
    for layer, trace in zip(layers, traces, strict=True):
        layer.routing_trace = trace


def with_device_defaults(options: EngineOptions, device: torch.device) -> EngineOptions:
    """The options with no `auto` left for the activations' type and the attention backend."""
    defaults = dict(dtype="bfloat16", attention_backend="triton")
    if device.type == "cpu":
        defaults = dict(dtype="float32", attention_backend="torch")
    chosen = {name: value for name, value in defaults.items() if getattr(options, name) == "auto"}
    return options.model_copy(update=chosen)


def create_loader(
    options: EngineOptions,
    config: ModelConfig,
    weights: Weights | None,
    tp: TensorParallelGroup,
    device: torch.device,
) -> ModelLoader[Any]:
    """`options` must have their device's defaults. Without `weights` they are random."""
    only_shapes = device.type == "meta"
    dtype = getattr(torch, options.dtype)
    backend: AttentionBackend = TorchBackend()
    if not only_shapes:
        backend = create_backend(
            options.attention_backend, _attention_setup(options, config, device)
        )

    loader_class = LOADERS[config.model_type]
    quiet = only_shapes or tp.rank > 0
    source: WeightSource
    if weights is None:
        source = RandomWeights(device, quiet)
        tokenizer_folder = Path()
    else:
        tokenizer_folder = options.tokenizer_folder()
        if isinstance(weights, str):
            weights = SafetensorsFolder(options.locate(weights, SMALL_FILES + WEIGHT_FILES))
        source = Checkpoint(weights, device, loader_class.aliases, quiet)

    return loader_class(
        config=config,
        weights=WeightLoader(source, dtype, config.rms_norm_eps, tp),
        backend=backend,
        tokenizer_folder=tokenizer_folder,
        engram_memory="gpu" if options.engram_memory == "auto" else options.engram_memory,
        max_rows=choose_max_rows(options, device),
        with_drafter=config.has_drafter and options.speculative != "off",
    )


def choose_max_rows(options: EngineOptions, device: torch.device) -> int:
    default_rows = 1024 if device.type == "cpu" else 8192
    return options.max_num_batched_tokens or max(default_rows, options.max_num_seqs or 0)


def choose_page_size(options: EngineOptions, config: ModelConfig) -> int:
    return options.block_size or math.lcm(16, config.page_size_multiple)


def _attention_setup(
    options: EngineOptions, config: ModelConfig, device: torch.device
) -> AttentionSetup:
    num_kv_heads = config.num_key_value_heads if isinstance(config, GroupedQueryConfig) else 1
    return AttentionSetup(
        device=device,
        dtype=getattr(torch, options.dtype),
        cache_dtype=_cache_dtype(options),
        is_sparse=not isinstance(config, GroupedQueryConfig),
        head_dim=config.head_dim,
        group_size=config.num_attention_heads // num_kv_heads,
        page_size=choose_page_size(options, config),
    )


def _cache_dtype(options: EngineOptions) -> torch.dtype:
    name = options.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    dtype: torch.dtype = getattr(torch, name)
    return dtype
