"""The sampling defaults that a checkpoint recommends in its `generation_config.json`."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from minidsv4.configs.files import read_json
from minidsv4.configs.hub import CONFIG_FILES
from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.errors import StartupError, one_line

FILE_NAME = "generation_config.json"
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_sampling_defaults(
    options: EngineOptions, config: ModelConfig, source: str, overrides: dict[str, Any]
) -> dict[str, Any]:
    """The values for the fields that a request leaves out. `source` is `--generation-config`."""
    defaults = {"temperature": config.default_temperature}
    if source == "auto":
        path = options.locate(options.model, CONFIG_FILES) / FILE_NAME
        if path.exists():
            defaults |= _sampling_fields(read_json(path), origin=str(path))
        if "default_temperature" in config.model_fields_set:
            defaults["temperature"] = config.default_temperature
    elif source != "vllm":
        path = Path(source).expanduser() / FILE_NAME
        defaults |= _sampling_fields(read_json(path), origin=str(path))

    for name in overrides:
        if name not in SAMPLING_FIELDS:
            raise StartupError(
                f"--override-generation-config: {name} is none of {', '.join(SAMPLING_FIELDS)}"
            )
    return defaults | _sampling_fields(overrides, origin="--override-generation-config")


def _sampling_fields(content: dict[str, Any], origin: str) -> dict[str, Any]:
    given = {name: content[name] for name in SAMPLING_FIELDS if content.get(name) is not None}
    try:
        params = SamplingParams.model_validate(given)
    except ValidationError as error:
        raise StartupError(f"{origin}: {one_line(error)} (see --generation-config)") from None
    return {name: getattr(params, name) for name in given}
