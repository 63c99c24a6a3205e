"""Request bodies. An unknown field may be meant to change the answer, so it is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from minidsv4.configs.sampling import MAX_LOGPROBS, Sampling, SamplingParams

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]

# Bookkeeping of the hosted services, which changes no answer.
HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "client_metadata", "cache_control"}
HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "request_id"}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            raise ValueError("the body must be a JSON object")
        return {name: value for name, value in raw.items() if value is not None and name not in HARMLESS}


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: TokenIds


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationBody(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def params(self, **more: Any) -> SamplingParams:
        return SamplingParams(**{name: getattr(self, name) for name in Sampling.model_fields} | more)


class CompletionBody(GenerationBody):
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    max_tokens: int = Field(16, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs_from: int | None = Field(None, ge=1)
    return_token_ids: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
