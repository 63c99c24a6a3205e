"""Reads a checkpoint's JSON files, and checks the options against them."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from minidsv4.configs.deepseek_v4 import DeepseekV4Config
from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.configs.hub import CONFIG_FILES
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
    """The JSON object in a file. Any failure is a `StartupError` that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def read_chat_template(path_or_source: str) -> str:
    """`--chat-template` is the name of a file, or else a template, which has a brace."""
    path = os.path.expanduser(path_or_source)
    if "{" in path_or_source and not os.path.exists(path):
        return path_or_source
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template: cannot read the file: {error}") from None


def load_config(folder: Path) -> ModelConfig:
    """The validated config of the checkpoint in `folder`."""
    path = folder / "config.json"
    fields = read_json(path)
    model_type = str(fields.get("model_type"))
    if model_type not in CONFIGS:
        raise StartupError(
            f"unknown architecture {model_type!r} in {path}; supported: {', '.join(CONFIGS)}"
        )
    # A multimodal checkpoint keeps the language model's fields in a section.
    fields = fields | section(fields, "text_config") | {"model_type": model_type}

    generation_path = folder / "generation_config.json"
    if generation_path.exists():
        eos_token_id = read_json(generation_path).get("eos_token_id")
        if eos_token_id is not None:
            fields["eos_token_id"] = eos_token_id
    try:
        return CONFIGS[model_type].model_validate(fields)
    except ValidationError as error:
        raise StartupError(f"{path}: {one_line(error)}") from None


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """The tokenizer's settings, which older checkpoints spread over two files."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists():
            settings |= read_json(folder / name)
    return settings


def named_token(tokenizer_config: dict[str, Any], name: str) -> str | None:
    """The spelling of a token such as `eos_token`."""
    token = tokenizer_config.get(name)
    return token.get("content") if isinstance(token, dict) else token


def _with_tokenizer_eos(config: ModelConfig, folder: Path) -> ModelConfig:
    """Add the tokenizer's end token. Many chat models name the end of a turn nowhere else."""
    eos_token = named_token(read_tokenizer_config(folder), "eos_token")
    path = folder / "tokenizer.json"
    if eos_token is None or not path.exists():
        return config
    for added in read_json(path).get("added_tokens", []):
        is_new = added["id"] not in config.eos_token_id and added["id"] < config.vocab_size
        if added["content"] == eos_token and is_new:
            return config.model_copy(update={"eos_token_id": [*config.eos_token_id, added["id"]]})
    return config


def checked_config(options: EngineOptions) -> ModelConfig:
    """The model's config, if the options suit it. This downloads nothing large."""
    config = load_config(options.locate(options.model, CONFIG_FILES))
    if options.max_model_len and options.max_model_len > config.max_position_embeddings:
        raise StartupError(
            f"--max-model-len {options.max_model_len} exceeds the model's "
            f"{config.max_position_embeddings} positions"
        )
    if options.speculative == "dspark" or options.num_speculative_tokens:
        if not config.has_drafter:
            raise StartupError(
                "speculation was asked for, but the checkpoint has no DSpark drafter"
            )
        if options.speculative == "off":
            raise StartupError("speculation was asked for, but --speculative is off")
    if options.chat_template and config.model_type.startswith("deepseek"):
        raise StartupError(
            "--chat-template cannot be met: DeepSeek's prompts come from deepseek-recipe"
        )
    if options.routing_trace and options.load_format != "dummy":
        raise StartupError("--routing-trace changes the answers, so it needs --load-format dummy")
    if options.block_size and options.block_size % config.page_size_multiple:
        raise StartupError(
            f"--block-size {options.block_size} is no multiple of the compression ratio "
            f"{config.page_size_multiple}"
        )
    if options.tensor_parallel_size not in config.tensor_parallel_sizes:
        valid_sizes = ", ".join(map(str, config.tensor_parallel_sizes))
        raise StartupError(
            f"--tensor-parallel-size {options.tensor_parallel_size} does not divide the model; "
            f"these do: {valid_sizes}"
        )
    return _with_tokenizer_eos(config, options.tokenizer_folder())
