"""What one request asks of the sampler."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_LOGPROBS = 20


class SamplingParams(BaseModel):
    """How to continue one prompt. Temperature 0 is greedy; a seed fixes the text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_tokens: int | None = Field(16, ge=0)  # None: up to the model's length limit
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 and -1: no limit
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=256)
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives to report
    prompt_logprobs_from: int | None = Field(None, ge=1)  # also score the prompt's tokens from this one on
