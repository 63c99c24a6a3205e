"""The sampling parameters of one request."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_STOP_TOKENS = 1024
MAX_GRAMMAR_LENGTH = 1 << 20


def _wrap_single_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=256, fail_fast=True),
    BeforeValidator(_wrap_single_string, json_schema_input_type=str | list[str]),
]


class CommonSamplingFields(BaseModel):
    """The fields that the library and every generating route have in common."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    n: int = Field(1, ge=1, le=128)  # the number of completions for each prompt
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 and -1 both mean no limit
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    stop: StopStrings = []
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0, lt=2**24)  # before which nothing stops the output
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_BIASES, fail_fast=True
    )
    priority: int = Field(0, ge=-(2**63), lt=2**63)  # lower is served first, and preempted last
    # Only requests with the same salt share cached prefixes.
    cache_salt: str | None = Field(None, max_length=1024)


class SamplingParams(CommonSamplingFields):
    """How to continue one prompt. Temperature 0 is greedy.

    A seed fixes the sampling noise. It gives the same text under any load with `batch_invariant`,
    or in float32: otherwise the logits also depend on which requests share a step.
    """

    # None generates up to the model's length limit.
    max_tokens: int | None = Field(16, ge=0)
    # How many of the most likely tokens to report beside each chosen one.
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    # Also score the prompt's tokens from this position on.
    prompt_logprobs_from: int | None = Field(None, ge=1)
    # A grammar that the output must follow, in llguidance's Lark syntax.
    grammar: str | None = Field(None, max_length=MAX_GRAMMAR_LENGTH)

    # For the library alone: see `Completion`. Such a request runs without graphs or a prefix hit.
    return_logits: bool = False
    return_hidden_states: list[int] = []  # the ids of layers
    return_routed_experts: bool = False

    @property
    def wants_trace(self) -> bool:
        return self.return_logits or bool(self.return_hidden_states) or self.return_routed_experts

    @property
    def penalised(self) -> bool:
        """Whether any of the three penalties is on."""
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if self.grammar is not None and self.ignore_eos:
            raise ValueError(
                "ignore_eos cannot go with a response format or enforced tool calls, "
                "which end in EOS"
            )
        return self

    @model_validator(mode="after")
    def _check_min_tokens(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}")
        return self
