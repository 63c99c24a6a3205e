"""`/v1/completions`."""

import itertools
import time
import uuid
from typing import Any

from minidsv4.engine.request import Logprobs
from minidsv4.errors import RequestError
from minidsv4.server.bodies import CompletionBody
from minidsv4.server.exchange import Exchange, Served, event
from minidsv4.text.grammars import json_rule
from minidsv4.text.tokenizer import listed
from minidsv4.text.transcript import Transcript

MAX_CHOICES = 2048  # prompts times n


class Completions(Exchange):
    def __init__(self, served: Served, body: CompletionBody) -> None:
        self.body, self.given, tokenizer = body, listed(body.prompt), served.tokenizer
        if not 0 < (choices := len(self.given) * body.n) <= MAX_CHOICES:
            raise RequestError(f"prompts times n is {choices}, and must be from 1 to {MAX_CHOICES}")
        scores_prompt = body.echo and body.logprobs is not None
        if body.prompt_logprobs_from and not scores_prompt:
            raise RequestError("prompt_logprobs_from needs echo and logprobs")
        params = body.params(
            max_tokens=body.most_tokens(),
            grammar=None
            if (schema := body.answer_schema()) is None
            else f"start: {json_rule(schema)}",
            logprobs=body.logprobs,
            prompt_logprobs_from=body.prompt_logprobs_from or 1 if scores_prompt else None,
        )
        prompts = [
            tokenizer.tokens_of(p, served.limits.max_model_len, body.add_special_tokens)
            for p in self.given
        ]
        super().__init__(served, prompts, params, body.stream)
        shown = (
            {}
            if body.skip_special_tokens
            else {token: tokenizer.piece(token) for token in tokenizer.special}
        )
        self.transcripts = [
            Transcript(tokenizer, p, params, shown=shown) for p in prompts for _ in range(params.n)
        ]
        self.offsets: dict[int, int] = {}  # in the text, of each choice that has begun
        self.head: dict[str, Any] = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
        self.head |= {"created": int(time.time()), "model": served.name}

    def events(self, index: int) -> bytes:
        return event(self.head | {"choices": [self._choice(index)]})

    def last_events(self) -> bytes:
        return self.usage_and_done(self.head, self.body.stream_options.include_usage)

    def whole(self) -> dict[str, Any]:
        return self.head | {
            "choices": [self._choice(i) for i in range(len(self.transcripts))],
            "usage": self.usage(),
        }

    def _choice(self, index: int) -> dict[str, Any]:
        part = self.transcripts[index].take()
        text, tokens, scores = part.text, part.token_ids, list[Logprobs | None](part.logprobs)
        if self.body.echo and index not in self.offsets:
            given, prompt = self.given[index // self.params.n], part.prompt_token_ids
            text = (
                given if isinstance(given, str) else self.served.tokenizer.decode(prompt)
            ) + text
            tokens, scores = prompt + tokens, [*[None] * (len(prompt) - len(part.prompt_logprobs))]
            scores += part.prompt_logprobs + part.logprobs
        self.offsets.setdefault(index, 0)
        logprobs = None if self.params.logprobs is None else self._logprobs(index, tokens, scores)
        choice = {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
        }
        return choice | {"token_ids": part.token_ids} if self.body.return_token_ids else choice

    def _logprobs(
        self, index: int, tokens: list[int], scores: list[Logprobs | None]
    ) -> dict[str, Any]:
        spell = self.served.tokenizer.spelling

        def top(token: int, score: Logprobs) -> dict[str, float]:
            best: dict[str, float] = {}
            for other, logprob in [*score.top, (token, score.logprob)]:
                best.setdefault(
                    spell(other), logprob
                )  # parts of characters share a spelling: keep the best
            return best

        spellings = list(map(spell, tokens))
        *offsets, self.offsets[index] = itertools.accumulate(
            map(len, spellings), initial=self.offsets[index]
        )
        return {
            "tokens": spellings,
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [
                score and top(token, score) for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }
