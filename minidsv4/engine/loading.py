"""From options to a model and its drafter on the device."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from minidsv4.attention import create_backend
from minidsv4.configs.hub import SMALL_FILES, WEIGHT_FILES, locate
from minidsv4.configs.model import ModelConfig, load_config
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import StartupError
from minidsv4.model.base import Model
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.llama import Llama
from minidsv4.model.sources import Checkpoint, RandomWeights
from minidsv4.model.weights import Weights
from minidsv4.speculative.dspark import DSpark

# For each `model_type`: the model, and its drafter if the architecture has one.
ARCHITECTURES: dict[str, tuple[Any, Any]] = {"deepseek_v41": (DeepseekV41, DSpark), "llama": (Llama, None)}


class Loaded(NamedTuple):
    config: ModelConfig
    model: Model[Any]
    drafter: DSpark | None
    cache_dtype: torch.dtype  # of entries that are not rounded
    backend: str


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda was asked for, but PyTorch sees no GPU")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def load(options: EngineOptions, device: torch.device) -> Loaded:
    gpu = device.type == "cuda"
    folder = locate(options.model, SMALL_FILES)
    config = load_config(folder)
    if (options.max_model_len or 0) > config.max_position_embeddings:
        limit = config.max_position_embeddings
        raise StartupError(f"--max-model-len {options.max_model_len} exceeds the model's {limit} positions")
    if gpu and (obstacle := config.gpu_obstacle(torch.cuda.get_device_capability())):
        raise StartupError(f"the model cannot run on this GPU: {obstacle}")
    model_class, drafter_class = ARCHITECTURES[config.model_type]
    drafts = options.speculative != "off" and config.has_drafter
    if not drafts and (options.speculative == "dspark" or options.num_speculative_tokens):
        cause = "--speculative is off" if config.has_drafter else "the checkpoint has no DSpark drafter"
        raise StartupError(f"speculation was asked for, but {cause}")

    dtype = getattr(torch, options.dtype if options.dtype != "auto" else "bfloat16" if gpu else "float32")
    cache_dtype = getattr(torch, options.kv_cache_dtype, dtype)
    name = options.attention_backend if options.attention_backend != "auto" else "triton" if gpu else "torch"
    backend = create_backend(name, device, dtype, cache_dtype)

    tokenizer: Path = locate(options.tokenizer, SMALL_FILES) if options.tokenizer else folder
    dummy = options.load_format == "dummy"
    source = RandomWeights(device) if dummy else Checkpoint(locate(options.model, SMALL_FILES + WEIGHT_FILES), device)
    model = model_class(Weights(source, dtype, config.rms_norm_eps, tokenizer), config, backend)
    drafter = drafter_class(model) if drafts else None
    source.close(model.unused_tensors + (r"|mtp\..*" if config.has_drafter and not drafts else ""))
    return Loaded(config, model, drafter, cache_dtype, name)
