"""The one adapter around deepseek-recipe, which reads all three chat protocols and writes their answers.

It renders DeepSeek's prompts too; other models' go through their chat template.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe

from minidsv4.engine.request import FinishReason
from minidsv4.errors import RequestError
from minidsv4.text import harmony
from minidsv4.text.grammars import (
    DSML,
    THINKING_END,
    Demands,
    Tags,
    answer_grammar,
    harmony_grammar,
)
from minidsv4.text.template import BREAK, ChatTemplate
from minidsv4.text.tokenizer import Tokenizer

MODEL = "DeepSeek-V4.1-Flash"  # the library reads a request alike for either model that it knows
V4: tuple[Any, Tags] = recipe.DeepseekV4Encoding, ("tool_calls", "invoke", "parameter")
V41: tuple[Any, Tags] = recipe.DeepseekV41Encoding, (" calls", " invoke", " parameter")
# The parser reads text. It is given spellings that only the real tokens have, so that text cannot pass for markup.
MARKUP = recipe.SpecialTokens(thinking_end=BREAK + THINKING_END, dsml=BREAK + DSML)
OPEN_TAG = re.compile(rf"</?({BREAK}{DSML}[^>\n]*)?\Z")
GOES_ON = recipe.ThinkingInitialStage.ContentContinuation


@dataclass(frozen=True)
class Turn:
    """A conversation, ready for the model's next message."""

    request: recipe.ConversationRequest
    prompt: list[int]
    grammar: str | None
    parsing: recipe.ParsingOptions
    channels: harmony.Channels | None = None  # as they stand at the end of the prompt


@contextmanager
def reading(kind: Any, body: dict[str, Any]) -> Iterator[Any]:
    """The library's request of the class `kind`. Its refusals become ours."""
    try:
        yield kind(json.dumps(body | {"model": MODEL}))
    except recipe.ConversionError as error:
        raise RequestError(json.loads(error.body)["error"]["message"]) from None
    except ValueError as error:
        raise RequestError(str(error)) from None


def starts_thinking(options: recipe.ParsingOptions) -> bool:
    return (
        options.thinking_initial_stage is not None
        and options.thinking_initial_stage.starts_in_reasoning()
    )


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, model_type: str, max_model_len: int) -> None:
        self.tokenizer, self.most = tokenizer, max_model_len
        self.thinking_end, self.dsml = map(tokenizer.backend.token_to_id, (THINKING_END, DSML))
        self.template: ChatTemplate | None = None
        self.harmony = set(harmony.TOKENS) <= set(tokenizer.special.values())
        markup = harmony.TOKENS if self.harmony else []
        encoding, self.tags = V4 if model_type == "deepseek_v4" else V41
        if (
            model_type.startswith("deepseek")
            and self.thinking_end is not None
            and self.dsml is not None
        ):
            self.encoding = encoding().with_tokenizer(
                recipe.Tokenizer.from_str(tokenizer.backend.to_str())
            )
            markup = [THINKING_END, DSML]
        else:
            self.template = ChatTemplate(tokenizer)
        self.thinks = bool(markup)  # and calls tools
        self.spellings: dict[Any, bytes] = {
            tokenizer.backend.token_to_id(n): (BREAK + n).encode() for n in markup
        }
        self.stops = [
            token
            for token, name in tokenizer.special.items()
            if self.harmony and name in harmony.STOPS
        ]

    def prepare(
        self,
        kind: Any,
        body: dict[str, Any],
        demands: Demands,
        goes_on: bool,
        variables: dict[str, Any],
    ) -> Turn:
        """If `goes_on`, a last message by the assistant is continued."""
        options = recipe.ConversionOptions(
            default_thinking_mode=self.thinks and not demands.must_call
        )
        with reading(kind, body) as unconverted:
            request = unconverted.convert(options)
        given, parsing = request.conversation, request.parsing_options
        messages, tools = given.messages, given.tools
        if demands.must_call and not any(demands.only_tool in (None, tool.name) for tool in tools):
            raise RequestError(
                f"tool_choice asks for {demands.only_tool or 'a tool'}, which is not among the tools"
            )
        if goes_on and messages[-1].role == "assistant":
            messages[-1] = recipe.AssistantMessage(
                messages[-1].content, messages[-1].reasoning_content, prefix=True
            )
            parsing.thinking_initial_stage = GOES_ON
        if messages[-1].prefix and (demands.must_call or demands.schema is not None):
            raise RequestError(
                "a message that is continued cannot have a response format or a forced tool call"
            )

        parsing.special_tokens, thinking = MARKUP, starts_thinking(parsing)
        if self.template and self.harmony:
            variables = {"reasoning_effort": harmony.effort_of(body)} | variables
            text, in_final = harmony.render(
                self.template, given, messages[-1], thinking, demands.schema, variables
            )
            grammar = harmony_grammar(demands, tools, thinking, in_final, self.template.ids)
            channels = harmony.Channels(thinking, bool(tools), in_final)
            return Turn(request, self.template.encode(text, self.most), grammar, parsing, channels)
        if self.template:
            if tools or given.thinking_mode or any(message.tool_calls for message in messages):
                raise RequestError(
                    "tools and thinking are supported for DeepSeek and gpt-oss models only"
                )
            plain: list[dict[str, str]] = [{"role": m.role, "content": m.content} for m in messages]
            prompt = self.template.encode(
                self.template.render(plain, messages[-1].prefix, variables), self.most
            )
            parsing.thinking_initial_stage = GOES_ON  # which keeps leading newlines
        elif variables:
            raise RequestError(f"chat_template_kwargs: {next(iter(variables))} is not supported")
        else:
            prompt = self._encode(given, messages, demands.schema)
        grammar = answer_grammar(
            demands, tools, self.thinking_end if thinking else None, self.dsml, self.tags
        )
        return Turn(request, prompt, grammar, parsing)

    def _encode(
        self, given: recipe.Conversation, messages: list[recipe.Message], schema: Any
    ) -> list[int]:
        any_object = schema == {"type": "object"}
        try:
            conversation = recipe.Conversation(
                messages,
                thinking_mode=given.thinking_mode,
                tools=given.tools,
                reasoning_effort=given.reasoning_effort,
                response_format="json_object" if any_object else "text",
                response_schema=None if any_object else schema,
            )
            self.tokenizer.check_length(
                self.encoding.render_conversation(conversation).prompt, self.most
            )
            return self.encoding.encode(conversation)
        except (RuntimeError, ValueError, OverflowError) as error:
            raise RequestError(f"cannot encode the prompt: {error}") from None


class Parser:
    """Turns one answer's text into its protocol's events, or adds them up in `whole`."""

    def __init__(self, generator: Any, turn: Turn, whole: Any = None) -> None:
        options, self.channels = turn.parsing, copy(turn.channels)
        self.processor, self.has_tools = (
            recipe.StreamProcessor(generator, options),
            options.parse_tool_calls,
        )
        self.whole = whole
        self.events: list[Any] = []
        self.held, self.calling = "", False
        self.thinking, self.reasoning_tokens = (
            starts_thinking(options),
            0,
        )  # the library undercounts these

    def start(self, prompt_tokens: int, cached_tokens: int) -> None:
        usage = recipe.PromptUsage(
            prompt_tokens=prompt_tokens, prompt_cache_hit_tokens=cached_tokens
        )
        self._push(recipe.InferenceChunk.ready(prompt_usage=usage))

    def read(self, text: str, tokens: int) -> bool:
        """An unfinished tag is held here, since the library would pass it on as text if the answer were cut off."""
        if self.channels:
            was, text = self.channels.part, self.channels.read(text)
            self.thinking = was == self.channels.part == harmony.REASONING
        text, self.held = self.held + text, ""
        self.thinking &= BREAK + THINKING_END not in text
        self.reasoning_tokens += tokens * self.thinking
        self.calling |= self.has_tools and BREAK + DSML in text
        if self.has_tools and (tag := OPEN_TAG.search(text)):
            text, self.held = text[: tag.start()], tag[0]
        self._push(recipe.InferenceChunk.text(text, tokens))
        return self.processor.finished

    def finish(self, reason: FinishReason) -> None:
        if self.channels and reason == "stop":
            self._push(recipe.InferenceChunk.text(self.channels.close()))
        if not self.calling:
            self._push(recipe.InferenceChunk.text(self.held))
        reasons = recipe.InferenceFinishReason
        self._push(
            recipe.InferenceChunk.finish(reasons.Stop if reason == "stop" else reasons.Length)
        )

    def take(self) -> list[dict[str, Any]]:
        """The events since the last call, or the whole answer alone."""
        taken, self.events = [self.whole] if self.whole else self.events, []
        return [json.loads(item.to_json().replace(BREAK, "")) for item in taken]

    def _push(self, chunk: recipe.InferenceChunk) -> None:
        for event in [] if self.processor.finished else self.processor.push(chunk):
            (self.whole.accumulate if self.whole else self.events.append)(event)
