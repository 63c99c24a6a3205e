"""Finds a model's folder: on disk, inside the package, or on the Hugging Face hub."""

from functools import cache
from pathlib import Path

from minidsv4.errors import StartupError

BUNDLED = "minidsv4-stories"  # the model inside the package
CONFIG_FILES = ["config.json", "generation_config.json"]
SMALL_FILES = ["*.json", "*.jinja"]
WEIGHT_FILES = ["model*.safetensors"]


def locate(name: str, patterns: list[str]) -> Path:
    """The folder of the model `name`. Only files that match `patterns` are downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name == BUNDLED:
        return Path(__file__).parents[1] / "stories"
    is_local_path = folder.exists() or folder.is_absolute() or name.startswith(".")
    if is_local_path:
        raise StartupError(f"{name} is not a folder")
    return _download(name, tuple(patterns))


@cache  # Without this, each call would ask the hub again.
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{name} is not a folder, and cannot be fetched from the hub: {cause}"
        ) from None
