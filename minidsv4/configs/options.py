"""The options of an engine."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from minidsv4.configs.hub import BUNDLED, SMALL_FILES, locate, resolve_revision

ReplayMode = Literal["bounded", "exact", "off"]

MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _expand_suffix(value: Any) -> Any:
    """As in vLLM, `32k` is 32,000 and `32K` is 32,768."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", str(value))
    return Decimal(match[1]) * MULTIPLIERS[match[2]] if match else value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


TokenCount = Annotated[int, BeforeValidator(_expand_suffix)]
PathText = Annotated[str, BeforeValidator(_path_as_text)]


class EngineOptions(BaseModel):
    """Each field is a flag of `serve` and a keyword of `LLM`; its description is the help text."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # The checkpoint, and the precision to run it in.
    model: str = Field(BUNDLED, description="a checkpoint folder or a Hugging Face id")
    tokenizer: str | None = Field(
        None, description="a folder or id to take the tokenizer from instead"
    )
    revision: str | None = Field(None, description="the model's branch, tag or commit on the hub")
    tokenizer_revision: str | None = Field(
        None, description="the tokenizer's, if it is not the model's"
    )
    download_dir: PathText | None = Field(
        None, description="where downloads go, in place of Hugging Face's cache"
    )
    chat_template: PathText | None = Field(
        None, description="a Jinja file, or the template itself, in place of the checkpoint's"
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto: CUDA if there is one")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="activations; auto: bfloat16 on a GPU, float32 on a CPU"
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="auto: the model's own formats and roundings"
    )

    # How a step is computed.
    decoder_replay: ReplayMode = Field(
        "bounded", description="which prompt rows the layers after the cut run"
    )
    speculative: Literal["auto", "dspark", "off"] = Field(
        "auto", description="auto: DSpark if the checkpoint has it"
    )
    num_speculative_tokens: int | None = Field(
        None,
        ge=1,
        description="verify this many proposals per request, in place of the adaptive row budget",
    )
    attention_backend: str = Field(
        "auto", description="auto, torch, triton, flashinfer, flashattention or trtllm_mha"
    )
    batch_invariant: bool = Field(
        False, description="give a request the same bits, whatever else runs; needs a GPU"
    )

    # Capacity. A limit that is None is fitted to the model and the memory.
    max_model_len: TokenCount | None = Field(
        None,
        ge=2,
        description="most tokens of one request, output included; 32k is 32,000, and 32K 32,768",
    )
    max_num_seqs: int | None = Field(
        None,
        ge=1,
        description="most requests running at once "
        "(default: 32 on a CPU or with an expert cache; otherwise 512, "
        "or 128 for a model with a million-token context)",
    )
    max_num_batched_tokens: TokenCount | None = Field(
        None, ge=1, description="most rows in one step"
    )
    target_step_ms: float | None = Field(
        None,
        gt=0,
        le=1e9,
        description="cut prefills so that a step in which other callers decode takes this long "
        "(default: on a GPU 50, or more where prefills would be too slow; "
        "on a CPU or with an expert cache no limit)",
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="share of the GPU's memory to use"
    )
    kv_cache_tokens: TokenCount | None = Field(
        None, ge=1, description="cache capacity; overrides the memory share"
    )
    kv_pool: Literal["auto", "static", "unified"] = Field(
        "auto",
        description="whether full and window pages share their memory; "
        "auto: unified if the model allows",
    )
    block_size: int | None = Field(
        None, ge=1, description="tokens in a cache page (default: 16; for V4, 128)"
    )

    # Weights that do not stay on the GPU.
    engram_memory: Literal["auto", "gpu", "host", "disk"] = Field(
        "auto",
        description="where Engram's tables lie; auto: on the host if they would take a tenth of "
        "the GPU, and in the checkpoint's files if the host has no room",
    )
    expert_cache_gib: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="keep the routed experts in host memory, and cache so many GiB of them on "
        "each GPU (default: only if the weights do not fit, and then all spare memory)",
    )
    host_memory_gib: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="the host's memory, by which experts and Engram's tables are placed "
        "(default: this machine's; for plan, as much as is needed)",
    )

    # Tensor parallelism.
    tensor_parallel_size: int = Field(
        1, ge=1, description="ranks that share the model, each with its own GPU"
    )
    distributed_backend: Literal["auto", "nccl", "gloo"] = Field(
        "auto", description="auto: NCCL on GPUs, gloo on CPUs; under gloo, ranks may share a GPU"
    )
    distributed_timeout_seconds: int = Field(
        600, ge=1, le=10**6, description="how long start-up waits for a rank to arrive"
    )

    # Switches for measuring and debugging.
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy: random weights")
    routing_trace: PathText | None = Field(
        None,
        description="with dummy weights, a .npy file of the experts to choose: "
        "[requests, positions, layers, experts per token]",
    )
    enforce_eager: bool = Field(False, description="capture no CUDA graphs")
    enable_prefix_caching: bool = Field(True, description="reuse the cache of earlier prompts")

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _auto_is_fitted(cls, value: Any) -> Any:
        return None if str(value) in ("auto", "-1") else value

    def locate(self, name: str, patterns: list[str]) -> Path:
        """The folder of a checkpoint. `revision` is the model's, and applies to no other."""
        return locate(name, patterns, self._revision_of(name), self.download_dir)

    def tokenizer_folder(self) -> Path:
        name = self.tokenizer or self.model
        revision = self.tokenizer_revision or self._revision_of(name)
        return locate(name, SMALL_FILES, revision, self.download_dir)

    def pinned(self) -> Self:
        """These options with commits for revisions, so that other processes read the same files."""
        tokenizer = self.tokenizer or self.model
        tokenizer_revision = self.tokenizer_revision or self._revision_of(tokenizer)
        commits = {
            "revision": resolve_revision(self.model, self.revision, self.download_dir),
            "tokenizer_revision": resolve_revision(
                tokenizer, tokenizer_revision, self.download_dir
            ),
        }
        return self.model_copy(update=commits)

    def _revision_of(self, name: str) -> str | None:
        return self.revision if name == self.model else None
