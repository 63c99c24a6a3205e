"""vLLM's flags that have no field here. Each is translated, ignored with a note, or refused."""

import argparse
import json
import logging
from typing import Any

from minidsv4.cli.flags import Settings, flag_name, validate
from minidsv4.configs.files import load_config
from minidsv4.configs.hub import CONFIG_FILES
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import StartupError

log = logging.getLogger(__name__)

# What these choose is automatic here, or tunes a part that only vLLM has.
IGNORED_SWITCHES = (
    "trust_remote_code",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "async_scheduling",
    "enable_flashinfer_autotune",
    "enable_prompt_tokens_details",
    "enable_request_id_headers",
    "disable_custom_all_reduce",
    "disable_hybrid_kv_cache_manager",
    "disable_log_requests",
    "disable_log_stats",
    "language_model_only",
)
IGNORED_VALUES = (
    "tokenizer_mode",
    "tool_call_parser",
    "reasoning_parser",
    "distributed_executor_backend",
    "all2all_backend",
    "moe_backend",
    "max_cudagraph_capture_size",
    "mm_encoder_tp_mode",
    "safetensors_load_strategy",
    "stream_interval",
    "swap_space",
)
IGNORED_OBJECTS = ("compilation_config", "attention_config", "kernel_config", "reasoning_config")
# Only the value 1 of these can be met.
PARALLEL_SIZES = {
    "data_parallel_size": "run one server for each replica, behind a router",
    "pipeline_parallel_size": "only --tensor-parallel-size shares out a model",
}
REFUSED_VALUES = {
    "kv_transfer_config": "the cache stays in one server",
    "tool_server": "the server runs no tools",
    "seed": "give each request its own seed",
}

SWITCHES = (*IGNORED_SWITCHES, "disable_uvicorn_access_log", "swa_bounded_replay")
VALUES = (*IGNORED_VALUES, *PARALLEL_SIZES, *REFUSED_VALUES)
OBJECTS = (*IGNORED_OBJECTS, "speculative_config", "engram_config")
NAMES = (*SWITCHES, *VALUES, *OBJECTS)


class UpdateObject(argparse.Action):
    """Takes a JSON object, or the `key=value` that `respell` makes of `--flag.key value`."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, text: Any, *_: Any
    ) -> None:
        key, equals, value = text.partition("=")
        is_one_key = equals and not text.lstrip().startswith("{")
        fields = {key: value} if is_one_key else _as_object(self.dest, text)
        setattr(args, self.dest, (getattr(args, self.dest) or {}) | fields)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    hidden = argparse.SUPPRESS
    for name in SWITCHES:
        parser.add_argument(flag_name(name), action=argparse.BooleanOptionalAction, help=hidden)
    for name in VALUES:
        parser.add_argument(flag_name(name), help=hidden)
    for name in OBJECTS:
        parser.add_argument(flag_name(name), action=UpdateObject, help=hidden)


def translate(settings: Settings) -> Settings:
    """The settings with vLLM's flags and values turned into this server's."""
    settings = dict(settings)
    ignored = [
        flag_name(name)
        for name in (*IGNORED_SWITCHES, *IGNORED_VALUES, *IGNORED_OBJECTS)
        if name in settings
    ]
    _refuse_what_cannot_be_met(settings)

    if str(settings.get("attention_backend")).isupper():  # as the names of vLLM's backends are
        ignored.append(f"--attention-backend {settings.pop('attention_backend')}")
    if settings.get("load_format") == "safetensors":
        settings["load_format"] = "auto"
    if settings.get("disable_uvicorn_access_log"):
        settings.setdefault("access_log", False)
    if settings.get("swa_bounded_replay") is False:
        settings.setdefault("decoder_replay", "exact")
    engram = _as_object("engram_config", settings.get("engram_config", {}))
    if "cpu_offload" in engram:
        settings.setdefault("engram_memory", "host" if _is_true(engram["cpu_offload"]) else "gpu")
    if "speculative_config" in settings:
        settings = _speculation(settings["speculative_config"]) | settings
    if settings.get("kv_cache_dtype") in ("fp8", "fp8_e4m3", "fp8_ds_mla"):
        settings["kv_cache_dtype"] = "auto"
        options = validate(settings, EngineOptions)
        config = load_config(options.locate(options.model, CONFIG_FILES))
        if not config.model_type.startswith("deepseek"):
            raise StartupError(
                "--kv-cache-dtype fp8 cannot be met: only DeepSeek's caches have FP8"
            )

    if ignored:
        note = "; no code of a checkpoint is ever run" if settings.get("trust_remote_code") else ""
        log.info(
            "These flags are not needed here, and change nothing: %s%s", " ".join(ignored), note
        )
    return settings


def _refuse_what_cannot_be_met(settings: Settings) -> None:
    reasons = {name: why for name, why in PARALLEL_SIZES.items() if settings.get(name, "1") != "1"}
    reasons |= {name: why for name, why in REFUSED_VALUES.items() if name in settings}
    if reasons:
        causes = [f"{flag_name(name)} cannot be met: {why}" for name, why in reasons.items()]
        raise StartupError("; ".join(causes))


def _speculation(value: Any) -> Settings:
    fields = _as_object("speculative_config", value)
    if fields.get("method") != "dspark" or fields.get("model"):
        raise StartupError(
            "--speculative-config cannot be met: the only method is dspark, with the checkpoint's "
            "own drafter"
        )
    if _is_true(fields.get("enable_adaptive_verification")):
        return {"speculative": "dspark"}
    return {"speculative": "dspark", "num_speculative_tokens": fields.get("num_speculative_tokens")}


def _as_object(name: str, value: Any) -> dict[str, Any]:
    try:
        fields = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise StartupError(f"{flag_name(name)} must be a JSON object")
    return fields


def _is_true(value: Any) -> bool:
    """JSON has booleans, but a config file and a dotted flag have words."""
    return str(value).lower() == "true"
