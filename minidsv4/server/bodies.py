"""Request bodies. An unknown field may be meant to change the answer, so it is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from minidsv4.configs.sampling import MAX_LOGPROBS, Sampling, SamplingParams, Stops
from minidsv4.errors import RequestError, validated

# Bookkeeping of the hosted services, which changes no answer.
HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "client_metadata",
    "cache_control",
}
HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "request_id"}
# The types of messages and their parts. The library would drop any other, or put a placeholder there.
READABLE = [
    "text",
    "input_text",
    "output_text",
    "message",
    "thinking",
    "reasoning",
    "reasoning_text",
    "tool_use",
]
READABLE += [
    "tool_result",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
]


def only_text(items: Any) -> Any:
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            if (item.get("type") or "text") not in READABLE:
                raise ValueError(
                    f"content of type {item['type']!r} is not supported: this server reads text only"
                )
            only_text(item.get("content") or item.get("output"))
    return items


T = TypeVar("T")
Many = Annotated[
    list[T], Field(fail_fast=True)
]  # else a long wrong list costs an error for each item
Object = dict[str, Any]
Items = Annotated[Many[Object], AfterValidator(only_text)]
Count = Annotated[int, Field(ge=0)]


def schema_of(format: Object) -> Object | None:
    """The JSON schema that a response format asks for."""
    match format:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
        case {"type": "text"}:
            return None
    raise RequestError(
        "the response format must be of type text, json_object, or json_schema with a schema"
    )


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            raise ValueError("must be a JSON object")
        return {
            name: value for name, value in raw.items() if value is not None and name not in HARMLESS
        }


class Body(Part):
    model: str | None = None


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Many[StrictInt]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationBody(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def params(self, **more: Any) -> SamplingParams:
        return validated(
            SamplingParams, {name: getattr(self, name) for name in Sampling.model_fields} | more
        )


class ChoicesBody(GenerationBody):
    """What Completions and Chat Completions share."""

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    response_format: Object = Field({"type": "text"})
    return_token_ids: bool = False

    def most_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def answer_schema(self) -> Object | None:
        inner = self.response_format.get("json_schema")
        return schema_of((inner if isinstance(inner, dict) else {}) | self.response_format)


class CompletionBody(ChoicesBody):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    max_tokens: Count = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs_from: int | None = Field(None, ge=1)
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class Named(Part):
    name: str
    type: Literal["function", "custom"] = "function"


class NamedFunction(Part):
    type: Literal["function"]
    function: Named


class Thinking(Part):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=1, lt=2**31)
    display: Literal["summarized"] | None = None


class ChatBody(ChoicesBody):
    messages: Items
    tools: Many[Object] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    thinking: Thinking | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Object = {}
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class OutputFormat(Part):
    format: Object = Field({"type": "text"})


class ResponsesBody(GenerationBody):
    input: str | Items
    instructions: str | None = None
    tools: Many[Object] = []
    tool_choice: Literal["auto", "none", "required"] | Named = "auto"
    parallel_tool_calls: bool = True
    reasoning: Object | None = None
    text: OutputFormat = OutputFormat()
    max_output_tokens: Count | None = None
    include: Many[Literal["reasoning.encrypted_content"]] = []
    n: Literal[1] = 1
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False


class ToolChoice(Part):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(OutputFormat):
    effort: str | None = None


class KeepEverything(Part):
    type: str
    keep: Literal["all"]


class MessagesBody(GenerationBody):
    messages: Items
    system: str | Items | None = None
    max_tokens: Count
    stop: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Many[Object] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: dict[Literal["edits"], Many[KeepEverything]] = {}
    n: Literal[1] = 1
