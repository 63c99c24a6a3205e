"""Finds a model's folder: on disk, inside the package, or on the Hugging Face hub."""

import contextlib
from functools import cache
from pathlib import Path
from typing import Any

from minidsv4.errors import StartupError
from minidsv4.progress import ProgressBar

BUNDLED = "minidsv4-stories"  # the model inside the package
CONFIG_FILES = ["config.json", "generation_config.json"]
SMALL_FILES = ["*.json", "*.jinja"]
WEIGHT_FILES = ["model*.safetensors"]
# Fetched to learn a revision's commit. Every model has the first, and every tokenizer the second.
RESOLVING_FILES = ("config.json", "tokenizer_config.json")


def locate(
    name: str, patterns: list[str], revision: str | None = None, download_dir: str | None = None
) -> Path:
    """The folder of the model `name`. Only files that match `patterns` are downloaded."""
    folder = _local_folder(name)
    if folder:
        return folder
    commit = resolve_revision(name, revision, download_dir)
    return _download(name, tuple(patterns), commit, download_dir)


def resolve_revision(name: str, revision: str | None, download_dir: str | None) -> str | None:
    """The commit that a branch or tag had when this process first asked. A folder has none.

    So a branch that moves during a long download cannot mix the files of two commits.
    """
    if _local_folder(name):
        return None
    return _download(name, RESOLVING_FILES, revision, download_dir).name


def _local_folder(name: str) -> Path | None:
    """None if `name` is an id on the hub."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name == BUNDLED:
        return Path(__file__).parents[1] / "stories"
    is_local_path = folder.exists() or folder.is_absolute() or name.startswith(".")
    if is_local_path:
        raise StartupError(f"{name} is not a folder")
    return None


@cache  # Without this, each call would ask the hub again.
def _download(
    name: str, patterns: tuple[str, ...], revision: str | None, download_dir: str | None
) -> Path:
    """The snapshot's folder, which is named after its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.constants import HF_HUB_CACHE, HF_HUB_DISABLE_PROGRESS_BARS

    bar_class: Any = None if HF_HUB_DISABLE_PROGRESS_BARS else ProgressBar
    cache_dir = Path(download_dir or HF_HUB_CACHE).expanduser()
    try:
        _remove_abandoned_downloads(name, cache_dir)
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=cache_dir,
            allow_patterns=list(patterns),
            tqdm_class=bar_class,
        )
        return Path(folder)
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = str(error).strip().partition("\n")[0]
        at_revision = f" at revision {revision}" if revision else ""
        raise StartupError(
            f"{name} is not a folder, and cannot be fetched from the hub{at_revision}: {cause}"
        ) from None


def _remove_abandoned_downloads(name: str, cache_dir: Path) -> None:
    """The hub's client never resumes or removes the partial file of a process that was killed.

    It names that `<etag>.<random>.incomplete`, and holds the etag's lock while it writes.
    """
    from filelock import FileLock, Timeout
    from huggingface_hub.file_download import repo_folder_name

    repo_folder = repo_folder_name(repo_id=name, repo_type="model")
    for partial in Path(cache_dir, repo_folder, "blobs").glob("*.*.incomplete"):
        etag, _, _ = partial.name.partition(".")
        lock = FileLock(Path(cache_dir, ".locks", repo_folder, f"{etag}.lock"), timeout=0)
        # Another process may still be writing it, or the cache may be read-only.
        with contextlib.suppress(Timeout, OSError), lock:
            partial.unlink()
