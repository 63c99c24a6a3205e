"""The request models of the routes.

`field_policy` decides on the fields that are not listed here. Messages and tools stay plain JSON,
since deepseek-recipe validates them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationInfo,
    model_validator,
)

from minidsv4.configs.sampling import (
    MAX_GRAMMAR_LENGTH,
    MAX_LOGPROBS,
    CommonSamplingFields,
    SamplingParams,
    StopStrings,
)
from minidsv4.errors import RequestError, validate_request
from minidsv4.server.field_policy import ignore_or_refuse, log_ignored, log_unread_fields
from minidsv4.text.tokenizer import MAX_TOKENS

MAX_FIELDS = 1024  # of a request, known or not
# A near miss of one of these is refused, on the routes that have it.
SAMPLING_FIELDS = (
    *CommonSamplingFields.model_fields,
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "stop_sequences",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "structured_outputs",
)

Item = TypeVar("Item")
# Without `fail_fast`, a long list of wrong items would cost one error object for each.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]
JsonObject = dict[str, Any]
MessageList = FailFastList[JsonObject]
TokenCount = Annotated[int, Field(ge=0)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
GrammarText = Annotated[str, Field(max_length=MAX_GRAMMAR_LENGTH)]


def schema_of_format(response_format: JsonObject) -> JsonObject | None:
    """The JSON schema that a response format asks for, or None for free text."""
    log_unread_fields(
        "format", response_format, ("type", "schema", "json_schema", "name", "strict")
    )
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


@dataclass(frozen=True)
class ValidationContext:
    strict: bool  # whether every unknown field is refused


class ProtocolModel(BaseModel):
    """A JSON object in a request. A null field counts as left out."""

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)

    location: ClassVar[str] = ""  # how the log and the errors name this object
    aliases: ClassVar[dict[str, str]] = {}  # from a further name of a field to its name here

    @classmethod
    def known_names(cls) -> list[str]:
        names = [field.alias or name for name, field in cls.model_fields.items()]
        return [*cls.aliases, *names]

    @classmethod
    def guarded_names(cls) -> Collection[str]:
        """The fields whose near misses are refused."""
        return cls.known_names()

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"{len(fields)} fields exceed the limit of {MAX_FIELDS}")
        known_names = cls.known_names()
        guarded_names = cls.guarded_names()
        strict = info.context is not None and info.context.strict
        kept = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name not in known_names:
                ignore_or_refuse(
                    name, value, location=cls.location, guarded_names=guarded_names, strict=strict
                )
                continue
            field_name = cls.aliases.get(name, name)
            if field_name in kept:
                raise RequestError(f"{name}: the request has this field under two names")
            kept[field_name] = value
        return kept


class ApiRequest(ProtocolModel):
    """The body of any POST route."""

    max_values: ClassVar[int] = 1 << 19  # in the whole body. Routes that take token ids allow more.

    model: str | None = None

    @classmethod
    def guarded_names(cls) -> Collection[str]:
        return [name for name in cls.known_names() if name in SAMPLING_FIELDS]


class DetokenizeRequest(ApiRequest):
    """The body of `/detokenize`."""

    max_values: ClassVar[int] = 1 << 21

    tokens: FailFastList[StrictInt]


class StreamOptions(BaseModel):
    include_usage: bool | None = False

    @model_validator(mode="before")
    @classmethod
    def _log_other_options(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            log_unread_fields("stream_options", fields, cls.model_fields)
        return fields


class StructuredOutputs(ProtocolModel):
    """vLLM's constraints on the content. One of them may be given."""

    location = "structured_outputs"

    json_schema: JsonObject | GrammarText | None = Field(None, alias="json")
    json_object: bool = False
    regex: GrammarText | None = None
    choice: Annotated[FailFastList[str], Field(min_length=1)] | None = None
    grammar: GrammarText | None = None  # in Lark's syntax or in GBNF


class GenerationRequest(ApiRequest, CommonSamplingFields):
    """The fields of all four generating routes."""

    model_config = ProtocolModel.model_config

    top_p: float = Field(1.0, ge=0, le=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs.model_construct()
    return_engine_stats: bool = False

    def response_schema(self) -> JsonObject | None:
        """The JSON schema in the protocol's response format."""
        raise NotImplementedError

    def to_sampling_params(self, **overrides: Any) -> SamplingParams:
        """The common fields, with `overrides` for those that each protocol names differently."""
        fields = {name: getattr(self, name) for name in CommonSamplingFields.model_fields}
        if self.top_p == 0:
            fields |= {"top_p": 1, "top_k": 1}  # The smallest nucleus is the most likely token.
        return validate_request(SamplingParams, fields | overrides)


class BaseCompletionRequest(GenerationRequest):
    """The fields that Completions and Chat Completions share."""

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    response_format: JsonObject = Field({"type": "text"})
    return_token_ids: bool = False
    prompt_logprobs: LogprobCount | None = None

    @model_validator(mode="after")
    def _check_prompt_logprobs(self) -> Self:
        if self.prompt_logprobs is not None and self.stream:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self

    def max_output_tokens(self) -> int | None:
        """`max_completion_tokens` is the newer name, and wins."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def response_schema(self) -> JsonObject | None:
        """The schema may stand under `json_schema`, or directly in the response format."""
        nested = self.response_format.get("json_schema")
        if isinstance(nested, dict):
            return schema_of_format(nested | self.response_format)
        return schema_of_format(self.response_format)

    def engine_logprobs(self, output_logprobs: int | None) -> int | None:
        """The engine has one number of alternatives for the prompt and the output."""
        counts = [count for count in (output_logprobs, self.prompt_logprobs) if count is not None]
        return max(counts, default=None)


class CompletionRequest(BaseCompletionRequest):
    """The body of `/v1/completions`."""

    max_values: ClassVar[int] = MAX_TOKENS
    aliases: ClassVar[dict[str, str]] = {"prompt_token_ids": "prompt"}

    prompt: (
        str | FailFastList[StrictInt] | FailFastList[str] | FailFastList[FailFastList[StrictInt]]
    )
    max_tokens: TokenCount = 16
    echo: bool = False
    logprobs: LogprobCount | None = None
    prompt_logprobs_from: int | None = Field(None, ge=1)
    add_special_tokens: bool = True
    skip_special_tokens: bool = True


class NamedTool(ProtocolModel):
    location = "tool_choice"

    name: str
    type: Literal["function", "custom"] = "function"


class AllowedTools(ProtocolModel):
    """The tools that the model may call, or of which it must call one."""

    location = "tool_choice"

    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[JsonObject] = []


class ToolChoice(AllowedTools):
    """One tool to call, or `allowed_tools`. Chat Completions nests what Responses has here."""

    type: str = "function"
    name: str | None = None
    function: NamedTool | None = None
    custom: NamedTool | None = None
    allowed_tools: AllowedTools | None = None


class ThinkingConfig(ProtocolModel):
    """Whether the model reasons before it answers, and for how many tokens."""

    location = "thinking"

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=1, lt=2**31)


class OpenAIChatRequest(GenerationRequest):
    """The fields that Chat Completions and the Responses API share."""

    tools: FailFastList[JsonObject] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: JsonObject = {}
    reasoning_effort: str | None = None

    def effort(self) -> Any:
        log_unread_fields("reasoning", self.reasoning, ("effort",))
        if self.reasoning_effort is None:
            return self.reasoning.get("effort")
        return self.reasoning_effort


class ChatCompletionRequest(BaseCompletionRequest, OpenAIChatRequest):
    """The body of `/v1/chat/completions`."""

    messages: MessageList
    thinking: ThinkingConfig | None = None
    chat_template_kwargs: JsonObject = Field({}, max_length=MAX_FIELDS)
    add_generation_prompt: bool | None = None  # by default, unless a message is continued
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: LogprobCount = 0

    @model_validator(mode="after")
    def _check_end_of_prompt(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt cannot go with continue_final_message")
        return self


class TokenizeRequest(ChatCompletionRequest):
    """The body of `/tokenize`: a `prompt`, or a request for Chat Completions."""

    prompt: str | None = None
    add_special_tokens: bool = True  # for a `prompt`. A chat format has those that it needs.
    messages: MessageList = []

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("either prompt or messages is required, and not both")
        return self


class OutputFormat(ProtocolModel):
    """Holds the response format in the Responses API."""

    location = "text"

    format: JsonObject = Field({"type": "text"})


class ResponsesRequest(OpenAIChatRequest):
    """The body of `/v1/responses` and `/v1/responses/input_tokens`."""

    input: str | MessageList
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    text: OutputFormat = OutputFormat.model_construct()
    max_output_tokens: TokenCount | None = None
    include: FailFastList[str] = []
    # These are accepted only with the value that asks for nothing.
    n: Literal[1] = 1
    background: Literal[False] = False

    @model_validator(mode="after")
    def _check_include(self) -> Self:
        for name in self.include:
            if name == "message.output_text.logprobs":
                raise ValueError(f"include: {name} is not supported")
            # The others are about hosted tools. Reasoning is always included, as plain text.
            if name != "reasoning.encrypted_content":
                log_ignored(f"include: {name}")
        return self

    def response_schema(self) -> JsonObject | None:
        return schema_of_format(self.text.format)


class AnthropicToolChoice(ProtocolModel):
    """`any` forces a call to some tool, and `tool` a call to the one that is named."""

    location = "tool_choice"

    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class AnthropicOutputConfig(OutputFormat):
    """The response format and the reasoning effort."""

    location = "output_config"

    effort: str | None = None


class CountTokensRequest(GenerationRequest):
    """The body of `/v1/messages/count_tokens`."""

    messages: MessageList
    system: str | MessageList | None = None
    max_tokens: TokenCount = 0
    stop_sequences: StopStrings = []
    tools: FailFastList[JsonObject] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice.model_construct()
    thinking: ThinkingConfig | None = None
    output_config: AnthropicOutputConfig = AnthropicOutputConfig.model_construct()
    output_format: JsonObject | None = None  # the earlier name of `output_config.format`
    thread: JsonObject | None = None  # always refused
    n: Literal[1] = 1

    def response_schema(self) -> JsonObject | None:
        return schema_of_format(self.output_format or self.output_config.format)

    def to_sampling_params(self, **overrides: Any) -> SamplingParams:
        return super().to_sampling_params(stop=self.stop_sequences or self.stop, **overrides)


class MessagesRequest(CountTokensRequest):
    """The body of `/v1/messages`, Anthropic's API."""

    max_tokens: TokenCount
