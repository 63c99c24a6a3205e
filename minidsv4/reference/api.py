"""The reference's public interface, which checks its arguments."""

import operator
import os
from collections.abc import Sequence
from typing import Any, Self, get_args

import torch
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.configs.files import load_config
from minidsv4.configs.hub import BUNDLED, SMALL_FILES, WEIGHT_FILES, locate
from minidsv4.configs.options import ReplayMode
from minidsv4.errors import RequestError, StartupError
from minidsv4.reference import replay
from minidsv4.reference.checkpoint import Checkpoint, read_tensors
from minidsv4.reference.dspark import Draft, Drafter
from minidsv4.reference.model import ReferenceOutput, Transformer


class ReferenceModel:
    """DeepSeek-V4.1 over one whole sequence, to compare an engine or a port with.

    Make one with `load`. A checkpoint that cannot be used raises `StartupError`, and a bad argument
    of another method raises `RequestError`.
    """

    def __init__(self, transformer: Transformer, drafter: Drafter | None) -> None:
        self._config = transformer.config
        self._transformer = transformer
        self._drafter = drafter

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] = BUNDLED,
        *,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        rounding: bool = False,
        revision: str | None = None,
        download_dir: str | None = None,
    ) -> Self:
        """Loads a folder or a Hugging Face id. All weights are held in `dtype`, float32 or float64.

        `rounding` rounds cache entries and indexer queries to FP8 and FP4, as serving does.
        """
        if dtype not in (torch.float32, torch.float64):
            raise StartupError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
        try:
            device = torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError) as error:  # It depends on the backend.
            cause = str(error).partition("\n")[0]
            raise StartupError(f"device {device} cannot be used: {cause}") from None

        # The config comes first, so that no weights are downloaded in vain.
        config = load_config(locate(str(model), SMALL_FILES, revision, download_dir))
        if type(config) is not DeepseekV41Config:
            raise StartupError(f"the reference implements deepseek_v41, not {config.model_type}")
        folder = locate(str(model), SMALL_FILES + WEIGHT_FILES, revision, download_dir)
        weights = Checkpoint(folder, config, read_tensors(folder), dtype, device)
        transformer = Transformer(weights, config, rounding)
        drafter = Drafter(weights, transformer, rounding) if config.has_drafter else None
        return cls(transformer, drafter)

    def forward(self, token_ids: Sequence[int] | Tensor, replay_start: int = 0) -> ReferenceOutput:
        """Runs a sequence from position 0. Layers after the cut run from `replay_start` on."""
        config = self._config
        if not isinstance(token_ids, Sequence) and getattr(token_ids, "ndim", None) != 1:
            raise RequestError("token_ids must be one sequence of integers")
        _checked("the number of tokens", len(token_ids), 1, config.max_position_embeddings)
        ids = [_checked("a token id", token, 0, config.vocab_size - 1) for token in token_ids]
        replay_start = _checked("replay_start", replay_start, 0, len(ids) - 1)
        device = self._transformer.embed.device
        return self._transformer(torch.tensor(ids, device=device), replay_start)

    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        """The replay start of a prompt under `--decoder-replay mode`. It holds while decoding."""
        if mode not in get_args(ReplayMode):
            raise RequestError(f"mode must be one of {get_args(ReplayMode)}, not {mode!r}")
        max_length = self._config.max_position_embeddings
        prompt_length = _checked("prompt_length", prompt_length, 1, max_length)
        return replay.replay_start(self._config, mode, prompt_length)

    def draft(self, output: ReferenceOutput, position: int, next_token_id: int) -> Draft:
        """DSpark's greedy draft, after the model ran `position` and chose `next_token_id`.

        `output` is what `forward` gave. Its rows after `position` are not read.
        """
        if self._drafter is None:
            raise RequestError("the checkpoint has no DSpark drafter")
        config = self._config
        start = output.replay_start
        # The drafter's window must not reach back to positions that have no taps.
        earliest = start + config.sliding_window - 1 if start else 0
        position = _checked("position", position, earliest, start + len(output.taps) - 1)
        next_token_id = _checked("next_token_id", next_token_id, 0, config.vocab_size - 1)
        taps = output.taps[: position + 1 - start][-config.sliding_window :]
        return self._drafter(taps, position, next_token_id)


def _checked(name: str, value: Any, minimum: int, maximum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise RequestError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not minimum <= number <= maximum:
        raise RequestError(f"{name} must be between {minimum} and {maximum}, not {number}")
    return number
