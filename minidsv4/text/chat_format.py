"""Turns a chat request of any protocol into a prompt and a grammar.

deepseek-recipe reads all three protocols, and renders DeepSeek's prompts. Other models' prompts
come from their chat templates.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import deepseek_recipe as recipe

from minidsv4.errors import RequestError
from minidsv4.text import markup
from minidsv4.text.chat_template import ChatTemplate
from minidsv4.text.deepseek_grammar import deepseek_grammar
from minidsv4.text.deepseek_prompt import DeepseekPromptEncoder
from minidsv4.text.grammars import OutputConstraints
from minidsv4.text.harmony_grammar import harmony_grammar
from minidsv4.text.harmony_parser import HarmonyParser
from minidsv4.text.harmony_prompt import (
    SUPPORTED_TEMPLATE_KWARGS,
    reasoning_effort,
    render_harmony_prompt,
)
from minidsv4.text.json_size import measure_json
from minidsv4.text.template_format import TemplateFormat
from minidsv4.text.tokenizer import MAX_CHARACTERS, Tokenizer
from minidsv4.text.tool_calls import ToolParser

# deepseek-recipe refuses names that it does not know, and reads a request alike for those it does.
RECIPE_MODEL_NAME = "DeepSeek-V4.1-Flash"
# Its parser reads text. It gets spellings that only real tokens have, so no text passes for markup.
RECIPE_SPECIAL_TOKENS = recipe.SpecialTokens(
    thinking_end=markup.MARKED_THINKING_END, dsml=markup.MARKED_DSML
)
# In this stage the parser starts inside the content, and keeps leading newlines.
CONTINUE_CONTENT = recipe.ThinkingInitialStage.ContentContinuation
# A conversation is copied several times before its prompt's length is known. It may be longer than
# a prompt, since earlier reasoning is dropped.
MAX_CONVERSATION_CHARACTERS = 2 * MAX_CHARACTERS
MAX_ARGUMENT_ITEMS = 1 << 20  # in the arguments of all its tool calls, which are JSON in a string
DEEPSEEK_TEMPLATE_KWARGS = {"reasoning_effort", "drop_thinking"}


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation that is ready for the model's next message, and how to parse that message."""

    request: recipe.ConversationRequest
    token_ids: list[int]
    grammar: str | None
    parsing_options: recipe.ParsingOptions
    tool_parser: ToolParser | None = None  # as at the prompt's end; None in DeepSeek's format
    strips_leading_space: bool = False  # SentencePiece's, before a message's first word


def _check_size(body: dict[str, Any]) -> None:
    num_chars = 0
    num_argument_items = 0
    unvisited: list[Any] = [body]
    while unvisited:
        match unvisited.pop():
            case str(text):
                num_chars += len(text)
            case list(items):
                unvisited += items
            case dict(fields):
                unvisited += [*fields, *fields.values()]
                arguments = fields.get("arguments")
                if isinstance(arguments, str):
                    size = measure_json(arguments.encode())
                    num_argument_items += size.num_structures + size.num_values
    if num_chars > MAX_CONVERSATION_CHARACTERS:
        raise RequestError(
            f"the conversation exceeds the limit of {MAX_CONVERSATION_CHARACTERS} characters"
        )
    if num_argument_items > MAX_ARGUMENT_ITEMS:
        raise RequestError(
            f"the tool calls' arguments exceed the limit of {MAX_ARGUMENT_ITEMS} keys and values"
        )


@contextmanager
def recipe_request(request_class: Any, body: dict[str, Any]) -> Iterator[Any]:
    """`body` as one of deepseek-recipe's requests. Refusals in the block become `RequestError`s."""
    _check_size(body)
    try:
        yield request_class(json.dumps(body | {"model": RECIPE_MODEL_NAME}))
    except recipe.ConversionError as error:
        raise RequestError(json.loads(error.body)["error"]["message"]) from None
    except ValueError as error:
        raise RequestError(str(error)) from None


def starts_in_reasoning(options: recipe.ParsingOptions) -> bool:
    stage = options.thinking_initial_stage
    return stage is not None and stage.starts_in_reasoning()


class ChatFormat:
    """One model's chat format: DeepSeek's, Harmony, or a plain chat template."""

    def __init__(self, tokenizer: Tokenizer, model_type: str, max_model_len: int) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self._thinking_end_id = tokenizer.backend.token_to_id(markup.THINKING_END)
        self._dsml_id = tokenizer.backend.token_to_id(markup.DSML)
        is_v4 = model_type == "deepseek_v4"
        self._dsml_tags = markup.V4_TAGS if is_v4 else markup.V41_TAGS
        self._is_harmony = set(markup.HARMONY_TOKENS) <= set(tokenizer.special_tokens.values())

        self.template: ChatTemplate | None = None  # None in DeepSeek's format
        has_deepseek_tokens = self._thinking_end_id is not None and self._dsml_id is not None
        if model_type.startswith("deepseek") and has_deepseek_tokens:
            self.deepseek_encoder = DeepseekPromptEncoder(tokenizer, is_v4)
            markup_tokens = [markup.THINKING_END, markup.DSML]
        else:
            self.template = ChatTemplate(tokenizer)
            markup_tokens = markup.HARMONY_TOKENS if self._is_harmony else []

        self.supports_thinking = bool(markup_tokens)  # Such a format has tool calls too.
        # How the detokenizer must spell the markup tokens for the parsers.
        self.markup_spellings: dict[int, bytes] = {
            _token_id(tokenizer, token): (markup.SENTINEL + token).encode()
            for token in markup_tokens
        }
        # The tokens that end an answer, whether or not the model's config lists them.
        self.stop_token_ids: list[int] = []
        if self._is_harmony:
            self.stop_token_ids = [
                _token_id(tokenizer, token) for token in markup.HARMONY_STOP_TOKENS
            ]
        elif self.template:
            self._template_format = TemplateFormat(self.template)
            self.markup_spellings = self._template_format.markup_spellings
            self.stop_token_ids = self._template_format.stop_token_ids

    @property
    def template_kwarg_names(self) -> set[str] | None:
        """The `template_kwargs` that `build_prompt` takes. None for a template that takes any."""
        if self.template is None:
            return DEEPSEEK_TEMPLATE_KWARGS
        return SUPPORTED_TEMPLATE_KWARGS if self._is_harmony else None

    def with_max_model_len(self, max_model_len: int) -> Self:
        other = copy(self)
        other.max_model_len = max_model_len
        return other

    def build_prompt(
        self,
        request_class: Any,
        body: dict[str, Any],
        constraints: OutputConstraints,
        *,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        template_kwargs: dict[str, Any] | None = None,
    ) -> ChatPrompt:
        """The prompt for `body`, which `request_class` of deepseek-recipe reads.

        With `continue_final_message`, a last message by the assistant is continued. Otherwise,
        `add_generation_prompt` opens the assistant's next message.
        """
        template_kwargs = template_kwargs or {}
        if self.template is None and template_kwargs.get("reasoning_effort") is not None:
            body = body | {"reasoning_effort": template_kwargs["reasoning_effort"]}
        schema = constraints.content.schema
        thinks_by_default = self.supports_thinking and not constraints.require_tool_call
        conversion_options = recipe.ConversionOptions(default_thinking_mode=thinks_by_default)
        with recipe_request(request_class, body) as unconverted:
            request = unconverted.convert(conversion_options)
        # The library's getters return copies, so these are read once and passed along.
        conversation = request.conversation
        messages = conversation.messages
        if not messages:  # The library drops an empty system message.
            raise RequestError("messages: the conversation is empty")
        if any(message.image_sources for message in messages):
            raise RequestError("images are not supported: this server reads text only")
        tools = conversation.tools
        parsing_options = request.parsing_options
        parsing_options.special_tokens = RECIPE_SPECIAL_TOKENS

        if continue_final_message and messages[-1].role == "assistant":
            last = messages[-1]
            messages[-1] = recipe.AssistantMessage(
                last.content, last.reasoning_content, prefix=True
            )
            parsing_options.thinking_initial_stage = CONTINUE_CONTENT
        _check_constraints(constraints, tools, is_continued=messages[-1].prefix)
        thinking = starts_in_reasoning(parsing_options)

        template = self.template
        add_generation_prompt = add_generation_prompt or messages[-1].prefix
        if not add_generation_prompt:
            if constraints.needs_grammar(tools, thinking):
                raise RequestError(
                    "without add_generation_prompt, no format, call or budget can be enforced"
                )
            if not self._is_harmony:  # Harmony's parser reads the header that the model writes.
                parsing_options.thinking_initial_stage = CONTINUE_CONTENT

        if template and self._is_harmony:
            prompt = render_harmony_prompt(
                template,
                conversation,
                messages[-1],
                thinking=thinking,
                schema=schema,
                template_kwargs={"reasoning_effort": reasoning_effort(body)} | template_kwargs,
                add_generation_prompt=add_generation_prompt,
            )
            grammar = harmony_grammar(
                constraints,
                tools,
                thinking=thinking,
                in_final_channel=prompt.in_final_channel,
                special_token_ids=template.special_token_ids,
            )
            harmony_parser = HarmonyParser(
                thinking=thinking, has_tools=bool(tools), in_final_channel=prompt.in_final_channel
            )
            token_ids = template.encode(prompt.text, self.max_model_len)
            return ChatPrompt(request, token_ids, grammar, parsing_options, harmony_parser)

        if template:
            plain = self._template_format.build(
                conversation,
                messages,
                constraints,
                template_kwargs,
                self.max_model_len,
                add_generation_prompt=add_generation_prompt,
            )
            parsing_options.thinking_initial_stage = CONTINUE_CONTENT
            return ChatPrompt(
                request,
                plain.token_ids,
                plain.grammar,
                parsing_options,
                tool_parser=plain.tool_parser,
                strips_leading_space=self.tokenizer.adds_leading_space and not messages[-1].prefix,
            )

        unsupported = template_kwargs.keys() - DEEPSEEK_TEMPLATE_KWARGS
        if unsupported:
            raise RequestError(f"chat_template_kwargs: {min(unsupported)} is not supported")
        drop_thinking = template_kwargs.get("drop_thinking") is not False
        token_ids = self.deepseek_encoder.encode(
            conversation, messages, schema, drop_thinking, self.max_model_len
        )
        if not add_generation_prompt:
            del token_ids[-2:]  # the assistant's token, and the start or end of reasoning
        grammar = deepseek_grammar(
            constraints,
            tools,
            thinking_end_id=self._thinking_end_id if thinking else None,
            dsml_id=self._dsml_id,
            tags=self._dsml_tags,
        )
        return ChatPrompt(request, token_ids, grammar, parsing_options)


def _token_id(tokenizer: Tokenizer, token: str) -> int:
    token_id = tokenizer.backend.token_to_id(token)
    assert token_id is not None, "a format is chosen only if the tokenizer has all its tokens"
    return token_id


def _check_constraints(
    constraints: OutputConstraints, tools: list[recipe.ToolDefinition], is_continued: bool
) -> None:
    if constraints.require_tool_call and not constraints.allowed_tools(tools):
        wanted = constraints.named_tool or "a tool"
        raise RequestError(f"tool_choice asks for {wanted}, which is not among the tools")
    if is_continued and not constraints.allows_free_text:
        raise RequestError(
            "a message that is continued cannot have a response format or a forced tool call"
        )
