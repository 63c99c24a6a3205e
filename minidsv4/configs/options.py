"""The options of an engine."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from minidsv4.configs.hub import BUNDLED

ReplayMode = Literal["bounded", "exact", "off"]


class EngineOptions(BaseModel):
    """Each field is a flag of `serve` and a keyword of `LLM`; its description is the help text."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # The checkpoint, and the precision to run it in.
    model: str = Field(BUNDLED, description="a checkpoint folder or a Hugging Face id")
    tokenizer: str | None = Field(
        None, description="a folder or id to take the tokenizer from instead"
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
    attention_backend: str = Field("auto", description="auto, torch, triton or flashinfer")

    # Capacity. A limit that is None is fitted to the model and the memory.
    max_model_len: int | None = Field(
        None, ge=2, description="most tokens of one request, output included"
    )
    max_num_seqs: int | None = Field(None, ge=1, description="most requests running at once")
    max_num_batched_tokens: int | None = Field(None, ge=1, description="most rows in one step")
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="share of the GPU's memory to use"
    )
    kv_cache_tokens: int | None = Field(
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
    engram_memory: Literal["auto", "gpu", "host"] = Field(
        "auto",
        description="where Engram's tables lie; "
        "auto: on the host if they would take a tenth of the GPU",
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
    enforce_eager: bool = Field(False, description="capture no CUDA graphs")
    enable_prefix_caching: bool = Field(True, description="reuse the cache of earlier prompts")
