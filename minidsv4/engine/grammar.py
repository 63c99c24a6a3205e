"""Constrained decoding, by llguidance: which tokens each row of a step may yield."""

import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from minidsv4.configs.files import read_json
from minidsv4.configs.hub import SMALL_FILES, locate
from minidsv4.configs.model import ModelConfig
from minidsv4.engine.state import DeviceState
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import upload
from minidsv4.errors import RequestError, StartupError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

STACK_BYTES = 256 << 20  # the compiler recurses along chains of `$ref`, and overflows a usual stack


class Grammars:
    """A grammar can take seconds to compile. A caller that must not wait calls `matcher` after `compile` is done."""

    def __init__(self, tokenizer: str, config: ModelConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.threads = ThreadPoolExecutor(2)
        self.compile = lru_cache(maxsize=64)(self._submit)

    def matcher(self, grammar: str) -> "LLMatcher":
        if isinstance(compiled := self.compile(grammar).result(), str):
            raise RequestError(f"the schema or grammar cannot be enforced: {compiled}")
        return compiled.deep_copy()

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        content = read_json(locate(self.tokenizer, SMALL_FILES) / "tokenizer.json")
        for added in content["added_tokens"]:  # markup, which only a grammar that names it allows
            added["special"] |= not added["content"].isspace()
        return LLTokenizer(json.dumps(content), self.config.vocab_size, self.config.eos_token_id)

    def _submit(self, grammar: str) -> "Future[LLMatcher | str]":
        usual = threading.stack_size(STACK_BYTES)
        try:
            return self.threads.submit(self._compile, grammar)
        finally:
            threading.stack_size(usual)

    def _compile(self, grammar: str) -> "LLMatcher | str":
        try:
            from llguidance import LLMatcher

            matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
        except (ImportError, StartupError, ValueError) as error:
            return str(error)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows some errors
        return _cause(matcher) or matcher


def advance(matcher: "LLMatcher", tokens: list[int]) -> str | None:
    """Gives an error if the grammar has outgrown the library's limits."""
    for token in tokens:
        if not matcher.is_stopped():  # else the token is EOS
            matcher.consume_token(token)
    return f"the grammar failed: {_cause(matcher)}" if matcher.is_error() else None


def _cause(matcher: "LLMatcher") -> str:
    return matcher.get_error().partition("\n")[0][
        :500
    ]  # the rest quotes the grammar and the output


def row_masks(step: Step, state: DeviceState) -> dict[int, bytes]:
    """A bit for each token, for those of the step's sampled rows that a grammar constrains.

    The previous step has been collected, so each matcher stands at its request's last token. Only
    proposals are unknown to the host, and only for them does it wait.
    """
    counts = [span.sampled for span in step.spans]
    proposals: list[list[int]] = [[] for _ in counts]
    if step.proposals and any(span.request.matcher for span in step.decodes):
        line, rows = state.line[: len(step.decodes), None], state.rows[: len(step.decodes), None]
        places = state.length[line] + torch.arange(1, step.decodes[0].most, device=state.device)
        for index, (count, *tokens) in enumerate(
            torch.cat([rows, state.tokens[line, places]], 1).tolist()
        ):
            counts[index], proposals[index] = count, tokens[: count - 1]
    else:
        counts[0] += (
            step.proposals
        )  # whichever decodes have them, they come before the prefills' rows
    masks, first = {}, 0
    for span, count, proposed in zip(step.spans, counts, proposals, strict=True):
        if count and (matcher := span.request.matcher):
            masks[first] = matcher.compute_bitmask()
            ahead = matcher.deep_copy() if proposed else matcher
            for row, token in enumerate(proposed, first + 1):
                if not ahead.try_consume_tokens([token]):
                    break  # the row before cannot yield this token, so the rest is rejected anyway
                masks[row] = ahead.compute_bitmask()
        first += count
    return masks


def constrain(logits: Tensor, masks: dict[int, bytes], first: int) -> Tensor:
    """`logits` are those of the sampled rows from `first` on."""
    if not (rows := [row for row in range(len(logits)) if first + row in masks]):
        return logits
    packed = upload(
        [np.frombuffer(masks[first + row], np.uint8) for row in rows], logits.device, np.uint8
    )
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    index = upload(rows, logits.device)
    return logits.index_copy(
        0, index, logits[index].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -np.inf)
    )
