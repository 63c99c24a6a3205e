"""`/v1/completions`."""

import time
import uuid
from typing import Any

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Logprobs
from minidsv4.errors import RequestError
from minidsv4.server.handlers.base import GenerationHandler
from minidsv4.server.protocol import CompletionRequest
from minidsv4.server.serialization import sse_event
from minidsv4.server.served_model import ServedModel
from minidsv4.server.structured_outputs import content_format
from minidsv4.text.output_processor import OutputProcessor
from minidsv4.text.text_offsets import TextOffsets
from minidsv4.text.tokenizer import MAX_TOKENS, as_prompt_list

MAX_CHOICES = 2048  # prompts times n


def _sampling_params(request: CompletionRequest) -> SamplingParams:
    prompt_logprobs_from = None
    echoes_logprobs = request.echo and request.logprobs is not None
    if echoes_logprobs or request.prompt_logprobs is not None:
        prompt_logprobs_from = request.prompt_logprobs_from or 1
    elif request.prompt_logprobs_from:
        raise RequestError("prompt_logprobs_from needs echo and logprobs, or prompt_logprobs")
    return request.to_sampling_params(
        max_tokens=request.max_output_tokens(),
        grammar=content_format(request).grammar(),
        logprobs=request.engine_logprobs(request.logprobs),
        prompt_logprobs_from=prompt_logprobs_from,
    )


class CompletionHandler(GenerationHandler):
    def __init__(self, model: ServedModel, request: CompletionRequest) -> None:
        self.request = request
        self.raw_prompts = as_prompt_list(request.prompt)
        num_choices = len(self.raw_prompts) * request.n
        if not 0 < num_choices <= MAX_CHOICES:
            raise RequestError(
                f"prompts times n is {num_choices}, and must be from 1 to {MAX_CHOICES}"
            )
        params = _sampling_params(request)
        tokenizer = model.tokenizer
        max_model_len = model.limits.max_model_len
        prompts = []
        num_tokens = 0
        for prompt in self.raw_prompts:
            prompts.append(
                tokenizer.encode_prompt(prompt, max_model_len, request.add_special_tokens)
            )
            num_tokens += len(prompts[-1])
            if num_tokens > MAX_TOKENS:
                raise RequestError(f"the prompts exceed the limit of {MAX_TOKENS} tokens in all")
        super().__init__(model, prompts, params, request.stream, request.return_engine_stats)

        spellings = {}
        if not request.skip_special_tokens:
            spellings = {token: tokenizer.token_bytes(token) for token in tokenizer.special_tokens}
        self.processors = [
            OutputProcessor(tokenizer, prompt, params, special_spellings=spellings)
            for prompt in prompts
            for _ in range(params.n)
        ]
        # For each choice: whether its prompt is yet to be echoed, and where its tokens begin.
        self.echo_pending = [request.echo] * num_choices
        self.text_offsets = [
            TextOffsets(tokenizer, spellings, processor.prompt_token_ids)
            for processor in self.processors
        ]
        self.started_choices: set[int] = set()
        self.envelope: dict[str, Any] = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    def stream_events(self, index: int) -> bytes:
        return sse_event(self.envelope | {"choices": [self._take_choice(index)]})

    def final_events(self) -> bytes:
        return self.usage_and_done_events(self.envelope, self.request.stream_options.include_usage)

    def full_response(self) -> dict[str, Any]:
        choices = [self._take_choice(index) for index in range(len(self.processors))]
        return self.envelope | {"choices": choices, "usage": self.usage()}

    def _take_choice(self, index: int) -> dict[str, Any]:
        """A choice object with what is new since the last call."""
        delta = self.processors[index].take_delta()
        text = delta.text
        token_ids = delta.token_ids
        logprobs: list[Logprobs | None] = list(delta.logprobs)
        echoed_text = None
        if self.echo_pending[index]:
            self.echo_pending[index] = False
            echoed_text = self._prompt_text(index // self.params.n)
            text = echoed_text + text
            token_ids = delta.prompt_token_ids + token_ids
            # Clients expect one entry for each prompt token, scored or not.
            num_unscored = len(delta.prompt_token_ids) - len(delta.prompt_logprobs)
            logprobs = [*[None] * num_unscored, *delta.prompt_logprobs, *logprobs]

        choice: dict[str, Any] = {
            "index": index,
            "text": text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if self.request.logprobs is not None:
            text_offsets = self.text_offsets[index].take(delta.token_ids, echoed_text)
            choice["logprobs"] = self._format_logprobs(token_ids, logprobs, text_offsets)
        if self.request.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if index not in self.started_choices:
                choice["prompt_token_ids"] = delta.prompt_token_ids
        self.started_choices.add(index)
        num_top = self.request.prompt_logprobs
        if num_top is not None:
            choice["prompt_logprobs"] = self.format_prompt_logprobs(delta, num_top)
        return choice

    def _prompt_text(self, prompt_index: int) -> str:
        raw_prompt = self.raw_prompts[prompt_index]
        if isinstance(raw_prompt, str):
            return raw_prompt
        return self.model.tokenizer.decode(self.prompts[prompt_index])

    def _format_logprobs(
        self, token_ids: list[int], logprobs: list[Logprobs | None], text_offsets: list[int]
    ) -> dict[str, Any]:
        tokens = [self.model.tokenizer.token_text(token_id) for token_id in token_ids]
        return {
            "tokens": tokens,
            "token_logprobs": [None if entry is None else entry.logprob for entry in logprobs],
            "top_logprobs": [
                None if entry is None else self._top_logprobs(token_id, entry)
                for token_id, entry in zip(token_ids, logprobs, strict=True)
            ],
            "text_offset": text_offsets,
        }

    def _top_logprobs(self, chosen_id: int, logprobs: Logprobs) -> dict[str, float]:
        """The most likely tokens and the chosen one, by their text."""
        by_text: dict[str, float] = {}
        top = logprobs.top[: self.request.logprobs]
        for token_id, logprob in [*top, (chosen_id, logprobs.logprob)]:
            # Parts of characters share one text. The first of them has the best logprob.
            by_text.setdefault(self.model.tokenizer.token_text(token_id), logprob)
        return by_text
