"""What one request asks of the sampler."""

from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_GRAMMAR_LENGTH = 1 << 20

Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=256, fail_fast=True),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
]


class Sampling(BaseModel):
    """The fields that the library and every generating route spell alike."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    n: int = Field(1, ge=1, le=128)  # how many answers
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 and -1: no limit
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    stop: Stops = []
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    ignore_eos: bool = False
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_BIASES, fail_fast=True
    )


class SamplingParams(Sampling):
    """How to continue one prompt. Temperature 0 is greedy; a seed fixes the text."""

    max_tokens: int | None = Field(16, ge=0)  # None: up to the model's length limit
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives to report
    prompt_logprobs_from: int | None = Field(
        None, ge=1
    )  # also score the prompt's tokens from this one on
    grammar: str | None = Field(None, max_length=MAX_GRAMMAR_LENGTH)  # in llguidance's Lark syntax

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if self.grammar is not None and self.ignore_eos:
            raise ValueError(
                "ignore_eos cannot go with a response format or enforced tool calls, which end in EOS"
            )
        return self
