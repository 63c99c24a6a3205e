"""Reads a checkpoint's JSON files, and holds the options against them."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from minidsv4.configs.deepseek import DeepseekV4Config, DeepseekV41Config
from minidsv4.configs.hub import CONFIG_FILES, locate
from minidsv4.configs.llama import GptOssConfig, LlamaConfig
from minidsv4.configs.model import ModelConfig, section
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import StartupError, one_line

CONFIGS: dict[str, type[ModelConfig]] = {
    "deepseek_v41": DeepseekV41Config,
    "deepseek_v4": DeepseekV4Config,
    "gpt_oss": GptOssConfig,
    "llama": LlamaConfig,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def load_config(folder: Path) -> ModelConfig:
    path, generation = folder / "config.json", folder / "generation_config.json"
    raw = read_json(path)
    kind = str(raw.get("model_type"))
    if kind not in CONFIGS:
        raise StartupError(
            f"unknown architecture {kind!r} in {path}; supported: {', '.join(CONFIGS)}"
        )
    raw = raw | section(raw, "text_config") | {"model_type": kind}
    if generation.exists() and (eos := read_json(generation).get("eos_token_id")) is not None:
        raw["eos_token_id"] = eos
    try:
        return CONFIGS[kind].model_validate(raw)
    except ValidationError as error:
        raise StartupError(f"{path}: {one_line(error)}") from None


def checked_config(options: EngineOptions) -> ModelConfig:
    """The model's config, if the options suit it. This downloads nothing large."""
    c, size = load_config(locate(options.model, CONFIG_FILES)), options.tensor_parallel_size
    if (options.max_model_len or 0) > c.max_position_embeddings:
        limit = c.max_position_embeddings
        raise StartupError(
            f"--max-model-len {options.max_model_len} exceeds the model's {limit} positions"
        )
    wanted = options.speculative == "dspark" or options.num_speculative_tokens
    if wanted and (options.speculative == "off" or not c.has_drafter):
        cause = "--speculative is off" if c.has_drafter else "the checkpoint has no DSpark drafter"
        raise StartupError(f"speculation was asked for, but {cause}")
    if (options.block_size or 0) % c.page_multiple:
        raise StartupError(
            f"--block-size {options.block_size} is no multiple of the compression ratio {c.page_multiple}"
        )
    if size not in c.rank_counts:
        sizes = ", ".join(map(str, c.rank_counts))
        raise StartupError(
            f"--tensor-parallel-size {size} does not divide the model; these do: {sizes}"
        )
    return c
