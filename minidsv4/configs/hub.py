"""From what the user calls a model to a folder on disk."""

from functools import cache
from pathlib import Path

from minidsv4.errors import StartupError

BUNDLED = "minidsv4-stories"  # the model inside the package
CONFIG_FILES = ["config.json", "generation_config.json"]
SMALL_FILES = ["*.json", "*.jinja"]
WEIGHT_FILES = ["model*.safetensors"]


def locate(name: str, patterns: list[str]) -> Path:
    """The folder `name`, or else the Hugging Face repository of that name with `patterns` downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name == BUNDLED:
        return Path(__file__).parents[1] / "stories"
    if folder.exists() or folder.is_absolute() or name.startswith("."):
        raise StartupError(f"{name} is not a folder")
    return _download(name, tuple(patterns))


@cache  # each call would ask the hub again
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{name} is not a folder, and cannot be fetched from the hub: {cause}"
        ) from None
