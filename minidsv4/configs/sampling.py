"""What one request asks of the sampler."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

MAX_LOGPROBS = 20


class Sampling(BaseModel):
    """The fields that the library and every generating route spell alike."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    n: int = Field(1, ge=1, le=128)  # how many answers
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 and -1: no limit
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=256, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class SamplingParams(Sampling):
    """How to continue one prompt. Temperature 0 is greedy; a seed fixes the text."""

    max_tokens: int | None = Field(16, ge=0)  # None: up to the model's length limit
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives to report
    prompt_logprobs_from: int | None = Field(None, ge=1)  # also score the prompt's tokens from this one on
