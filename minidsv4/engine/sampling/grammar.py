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
from minidsv4.engine.device_state import DeviceState
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import upload
from minidsv4.errors import RequestError, StartupError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The compiler recurses along chains of `$ref`, and overflows a usual stack.
STACK_BYTES = 256 << 20


class Grammars:
    """A grammar can take seconds to compile.

    A caller that must not wait calls `matcher` only after the future from `compile` is done.
    """

    def __init__(self, tokenizer: str, config: ModelConfig) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self.threads = ThreadPoolExecutor(2)
        self.compile = lru_cache(maxsize=64)(self._submit)

    def matcher(self, grammar: str) -> "LLMatcher":
        compiled = self.compile(grammar).result()
        if isinstance(compiled, str):
            raise RequestError(f"the schema or grammar cannot be enforced: {compiled}")
        return compiled.deep_copy()

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        content = read_json(locate(self.tokenizer, SMALL_FILES) / "tokenizer.json")
        # Added tokens are markup, which only a grammar that names them allows.
        for added in content["added_tokens"]:
            added["special"] |= not added["content"].isspace()
        return LLTokenizer(json.dumps(content), self.config.vocab_size, self.config.eos_token_id)

    def _submit(self, grammar: str) -> "Future[LLMatcher | str]":
        usual_stack_bytes = threading.stack_size(STACK_BYTES)
        try:
            return self.threads.submit(self._compile, grammar)
        finally:
            threading.stack_size(usual_stack_bytes)

    def _compile(self, grammar: str) -> "LLMatcher | str":
        """Returns the cause, if it fails."""
        try:
            from llguidance import LLMatcher

            matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
        except (ImportError, StartupError, ValueError) as error:
            return str(error)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows some errors
        return _error_of(matcher) or matcher


def advance_matcher(matcher: "LLMatcher", token_ids: list[int]) -> str | None:
    """Returns an error if the grammar has outgrown the library's limits."""
    for token_id in token_ids:
        if not matcher.is_stopped():  # else the token is EOS
            matcher.consume_token(token_id)
    return f"the grammar failed: {_error_of(matcher)}" if matcher.is_error() else None


def _error_of(matcher: "LLMatcher") -> str:
    first_line, _, _ = matcher.get_error().partition("\n")  # the rest quotes grammar and output
    return first_line[:500]


def row_masks(step: Step, state: DeviceState) -> dict[int, bytes]:
    """A bit for each token, for those of the step's sampled rows that a grammar constrains.

    The previous step has been collected, so each matcher stands at its request's last token. Only
    proposals are unknown to the host, and only for them does it wait.
    """
    masks: dict[int, bytes] = {}
    first_row = 0
    if any(span.request.matcher for span in step.decodes):
        for span, proposals in zip(step.decodes, _fetch_proposals(step, state), strict=True):
            if span.request.matcher:
                masks.update(enumerate(_masks_along(span.request.matcher, proposals), first_row))
            first_row += 1 + len(proposals)

    first_row = len(step.decodes) + step.num_proposals
    for span in step.prefills:
        if span.num_sampled and span.request.matcher:
            masks[first_row] = span.request.matcher.compute_bitmask()
        first_row += span.num_sampled
    return masks


def _fetch_proposals(step: Step, state: DeviceState) -> list[list[int]]:
    """Those that each decode verifies in this step."""
    if not step.num_proposals:
        return [[] for _ in step.decodes]
    requests = state.spans.request_indices[: len(step.decodes), None]
    num_rows = state.spans.num_rows[: len(step.decodes), None]
    offsets = torch.arange(1, step.decodes[0].max_advance, device=state.device)
    drafted = state.token_ids[requests, state.seq_lens[requests] + offsets]
    return [tokens[: count - 1] for count, *tokens in torch.cat([num_rows, drafted], 1).tolist()]


def _masks_along(matcher: "LLMatcher", proposals: list[int]) -> list[bytes]:
    """The mask before each proposal, and after the last.

    It stops at a proposal that the grammar forbids, since the rest will be rejected anyway.
    """
    masks = [matcher.compute_bitmask()]
    if proposals:
        matcher = matcher.deep_copy()
    for token_id in proposals:
        if not matcher.try_consume_tokens([token_id]):
            break
        masks.append(matcher.compute_bitmask())
    return masks


def apply_masks(logits: Tensor, masks: dict[int, bytes], first_row: int) -> Tensor:
    """`logits` are those of the sampled rows from `first_row` on."""
    num_rows, vocab_size = logits.shape
    rows = [row for row in range(num_rows) if first_row + row in masks]
    if not rows:
        return logits
    bitmasks = [np.frombuffer(masks[first_row + row], np.uint8) for row in rows]
    packed = upload(bitmasks, logits.device, np.uint8)
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    is_forbidden = bits.flatten(1)[:, :vocab_size] == 0
    indices = upload(rows, logits.device)
    return logits.index_copy(0, indices, logits[indices].masked_fill_(is_forbidden, -torch.inf))
