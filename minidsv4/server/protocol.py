"""The request models of the routes.

An unknown field may be meant to change the answer, so it is refused. Messages and tools stay plain
JSON here, since deepseek-recipe validates them.
"""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from minidsv4.configs.sampling import (
    MAX_LOGPROBS,
    CommonSamplingFields,
    SamplingParams,
    StopStrings,
)
from minidsv4.errors import RequestError, validate_request
from minidsv4.text.tokenizer import MAX_TOKENS

MAX_FIELDS = 1024  # of a request, known or not
# The bookkeeping of the hosted services, which changes no answer.
IGNORED_FIELDS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "client_metadata",
    "cache_control",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
}
# The types that a message or a content part may have. deepseek-recipe would drop any other, or put
# a placeholder in its place.
TEXT_CONTENT_TYPES = (
    "text",
    "input_text",
    "output_text",
    "message",
    "thinking",
    "reasoning",
    "reasoning_text",
    "tool_use",
    "tool_result",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)


def _check_text_only(items: Any) -> Any:
    """Refuse images, audio and files, at any depth of a list of messages."""
    if not isinstance(items, list):
        return items
    for item in items:
        if not isinstance(item, dict):
            continue
        content_type = item.get("type") or "text"
        if content_type not in TEXT_CONTENT_TYPES:
            raise ValueError(
                f"content of type {content_type!r} is not supported: this server reads text only"
            )
        _check_text_only(item.get("content") or item.get("output"))
    return items


Item = TypeVar("Item")
# Without `fail_fast`, a long list of wrong items would cost one error object for each.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]
JsonObject = dict[str, Any]
MessageList = Annotated[FailFastList[JsonObject], AfterValidator(_check_text_only)]
TokenCount = Annotated[int, Field(ge=0)]


def schema_of_format(response_format: JsonObject) -> JsonObject | None:
    """The JSON schema that a response format asks for, or None for free text."""
    match response_format:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
        case {"type": "text"}:
            return None
    raise RequestError(
        "the response format must be of type text, json_object, or json_schema with a schema"
    )


class ProtocolModel(BaseModel):
    """A JSON object in a request. A null field counts as left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_and_ignored_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"{len(fields)} fields exceed the limit of {MAX_FIELDS}")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in IGNORED_FIELDS
        }


class ApiRequest(ProtocolModel):
    """The body of any POST route."""

    max_values: ClassVar[int] = 1 << 19  # in the whole body. Routes that take token ids allow more.

    model: str | None = None


class TokenizeRequest(ApiRequest):
    """The body of `/tokenize`."""

    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(ApiRequest):
    """The body of `/detokenize`."""

    max_values: ClassVar[int] = 1 << 21

    tokens: FailFastList[StrictInt]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationRequest(ApiRequest, CommonSamplingFields):
    """The fields of all four generating routes."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def to_sampling_params(self, **overrides: Any) -> SamplingParams:
        """The common fields, with `overrides` for those that each protocol names differently."""
        fields = {name: getattr(self, name) for name in CommonSamplingFields.model_fields}
        return validate_request(SamplingParams, fields | overrides)


class BaseCompletionRequest(GenerationRequest):
    """The fields that Completions and Chat Completions share."""

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    response_format: JsonObject = Field({"type": "text"})
    return_token_ids: bool = False

    def max_output_tokens(self) -> int | None:
        """`max_completion_tokens` is the newer name, and wins."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def response_schema(self) -> JsonObject | None:
        """The schema may stand under `json_schema`, or directly in the response format."""
        nested = self.response_format.get("json_schema")
        if isinstance(nested, dict):
            return schema_of_format(nested | self.response_format)
        return schema_of_format(self.response_format)


class CompletionRequest(BaseCompletionRequest):
    """The body of `/v1/completions`."""

    max_values: ClassVar[int] = MAX_TOKENS

    prompt: (
        str | FailFastList[StrictInt] | FailFastList[str] | FailFastList[FailFastList[StrictInt]]
    )
    max_tokens: TokenCount = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs_from: int | None = Field(None, ge=1)
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    # These are accepted only with the value that asks for nothing.
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


# The names of the next two classes appear in the error messages about `tool_choice`.
class Named(ProtocolModel):
    """A tool, by name: the Responses API's way to force a call."""

    name: str
    type: Literal["function", "custom"] = "function"


class NamedFunction(ProtocolModel):
    """Chat Completions' way to force a call to one tool."""

    type: Literal["function"]
    function: Named


class ThinkingConfig(ProtocolModel):
    """Whether the model reasons before it answers, and for how many tokens."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=1, lt=2**31)
    display: Literal["summarized"] | None = None


class ChatCompletionRequest(BaseCompletionRequest):
    """The body of `/v1/chat/completions`."""

    messages: MessageList
    tools: FailFastList[JsonObject] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    thinking: ThinkingConfig | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class OutputFormat(ProtocolModel):
    """Holds the response format in the Responses and Messages APIs."""

    format: JsonObject = Field({"type": "text"})


class ResponsesRequest(GenerationRequest):
    """The body of `/v1/responses`."""

    input: str | MessageList
    instructions: str | None = None
    tools: FailFastList[JsonObject] = []
    tool_choice: Literal["auto", "none", "required"] | Named = "auto"
    parallel_tool_calls: bool = True
    reasoning: JsonObject | None = None
    text: OutputFormat = OutputFormat()
    max_output_tokens: TokenCount | None = None
    include: FailFastList[Literal["reasoning.encrypted_content"]] = []
    # These are accepted only with the value that asks for nothing.
    n: Literal[1] = 1
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False


class AnthropicToolChoice(ProtocolModel):
    """`any` forces a call to some tool, and `tool` a call to the one that is named."""

    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class AnthropicOutputConfig(OutputFormat):
    """The response format and the reasoning effort."""

    effort: str | None = None


class AnthropicContextEdit(ProtocolModel):
    """An edit of the history. Only one that keeps everything is accepted."""

    type: str
    keep: Literal["all"]


class MessagesRequest(GenerationRequest):
    """The body of `/v1/messages`, Anthropic's API."""

    messages: MessageList
    system: str | MessageList | None = None
    max_tokens: TokenCount
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: FailFastList[JsonObject] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: AnthropicOutputConfig = AnthropicOutputConfig()
    context_management: dict[Literal["edits"], FailFastList[AnthropicContextEdit]] = {}
    n: Literal[1] = 1
