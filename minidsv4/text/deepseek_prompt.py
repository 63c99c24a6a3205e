"""Prompts in DeepSeek's chat format, rendered by deepseek-recipe."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.errors import RequestError
from minidsv4.text import markup
from minidsv4.text.chunked_encoding import encode_segments
from minidsv4.text.tokenizer import Tokenizer


class DeepseekPromptEncoder:
    def __init__(self, tokenizer: Tokenizer, is_v4: bool) -> None:
        self.tokenizer = tokenizer
        self.encoding = recipe.DeepseekV4Encoding() if is_v4 else recipe.DeepseekV41Encoding()
        self._text_only_backend = tokenizer.without_added_tokens()

    def encode(
        self,
        conversation: recipe.Conversation,
        messages: list[recipe.Message],
        schema: dict[str, Any] | None,
        drop_thinking: bool,
        max_model_len: int,
    ) -> list[int]:
        is_any_object = schema == {"type": "object"}
        try:
            with_format = recipe.Conversation(
                messages,
                thinking_mode=conversation.thinking_mode,
                tools=conversation.tools,
                reasoning_effort=conversation.reasoning_effort,
                response_format="json_object" if is_any_object else "text",
                response_schema=None if is_any_object else schema,
            )
            rendered = self.encoding.render_conversation(with_format)
        except (RuntimeError, ValueError, OverflowError) as error:
            raise RequestError(f"cannot encode the prompt: {error}") from None
        text = rendered.prompt
        self.tokenizer.check_length(text, max_model_len)
        # Only the ranges are markup: a user's spelling of a special token stays text. The library's
        # `encode` gives the same ids, but takes gigabytes for a long message.
        segments = []
        special_tokens = []
        segment_start = 0
        for start, end in rendered.special_ranges:
            segments.append(text[segment_start:start])
            special_tokens.append(text[start:end])
            segment_start = end
        segments.append(text[segment_start:])
        if conversation.thinking_mode and not drop_thinking:
            segments, special_tokens = _restore_reasoning(segments, special_tokens, messages)

        special_ids = []
        for token in special_tokens:
            token_id = self.tokenizer.backend.token_to_id(token)
            if token_id is None:
                raise RequestError(f"cannot encode the prompt: there is no token {token}")
            special_ids.append(token_id)
        return encode_segments(self._text_only_backend, segments, special_ids, max_model_len)


def _restore_reasoning(
    segments: list[str], special_tokens: list[str], messages: list[recipe.Message]
) -> tuple[list[str], list[str]]:
    """Put back the reasoning of earlier turns, which deepseek-recipe keeps only beside tools.

    A prompt is its segments with a special token between each two.
    """
    assistant_token = recipe.SpecialToken.Assistant.default_str()
    reasonings = (message.reasoning_content for message in messages if message.role == "assistant")
    new_segments = segments[:1]
    new_tokens: list[str] = []
    for token, segment in zip(special_tokens, segments[1:], strict=True):
        if new_tokens[-1:] == [assistant_token]:
            reasoning = next(reasonings, None)
            if token == markup.THINKING_END:
                new_tokens.append(recipe.SpecialToken.ThinkingStart.default_str())
                new_segments.append(reasoning or "")
        new_tokens.append(token)
        new_segments.append(segment)
    return new_segments, new_tokens
