"""Finds a model's folder: on disk, inside the package, or on the Hugging Face hub."""

import contextlib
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
        _remove_abandoned_downloads(name)
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{name} is not a folder, and cannot be fetched from the hub: {cause}"
        ) from None


def _remove_abandoned_downloads(name: str) -> None:
    """The hub's client never resumes or removes the partial file of a process that was killed.

    It names that `<etag>.<random>.incomplete`, and holds the etag's lock while it writes.
    """
    from filelock import FileLock, Timeout
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.file_download import repo_folder_name

    repo_folder = repo_folder_name(repo_id=name, repo_type="model")
    for partial in Path(HF_HUB_CACHE, repo_folder, "blobs").glob("*.*.incomplete"):
        etag, _, _ = partial.name.partition(".")
        lock = FileLock(Path(HF_HUB_CACHE, ".locks", repo_folder, f"{etag}.lock"), timeout=0)
        # Another process may still be writing it, or the cache may be read-only.
        with contextlib.suppress(Timeout, OSError), lock:
            partial.unlink()
