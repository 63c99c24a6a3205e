"""Samples, verifies and scores a step's rows, without waiting for the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.sampling import SamplingParams
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.device_state import DeviceState
from minidsv4.engine.sampling.grammar import apply_masks, row_masks
from minidsv4.engine.sampling.penalties import Penalties
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import map_tensors, upload
from minidsv4.kernels.ops.filters import apply_filters
from minidsv4.kernels.ops.logprobs import LogprobTensors, compute_logprobs
from minidsv4.kernels.ops.sampling import sample_next_tokens
from minidsv4.model.layers.vocab import LMHead

T = TypeVar("T")

ROWS_AT_ONCE = 256  # bounds the logits that are held


@dataclass(frozen=True)
class FinalRows:
    """The rows that went through the whole model."""

    hidden_states: Tensor  # [rows, hidden]
    request_indices: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows]

    def select(self, rows: Tensor | slice) -> "FinalRows":
        return FinalRows(self.hidden_states[rows], self.request_indices[rows], self.positions[rows])


@dataclass(frozen=True)
class SamplerOutput:
    """Logprobs are of the model's own distribution, before temperature, penalties and filters."""

    token_ids: Tensor  # int64 [sampled rows]
    kept: Tensor  # int64 [spans, 2] the first index and the length of each span's run of them
    logprobs: LogprobTensors | None  # for the sampled rows, if any request wants them
    prompt_logprobs: LogprobTensors | None  # for the scored rows, if there are any


@dataclass(frozen=True)
class _Needs:
    """What at least one request of the step needs. It changes no token of the others."""

    penalties: bool
    biases: bool
    filters: bool
    grammar_masks: dict[int, bytes]  # by sampled row
    max_seq_len: int


class Sampler:
    """Settings are kept by request index, since only the device knows which rows are whose."""

    def __init__(
        self, head: LMHead, config: ModelConfig, state: DeviceState, tp: TensorParallelGroup
    ) -> None:
        self.head = head
        self.vocab_size = config.vocab_size
        self.state = state
        self.tp = tp
        # Temperature, top_k, top_p and min_p.
        self.settings = torch.zeros(len(state.num_computed), 4, device=state.device)
        self.temperature = self.settings[:, 0]
        self.noise_seeds = torch.zeros_like(state.num_computed)
        self._no_tokens = self.noise_seeds.new_zeros(1)
        self.penalties = Penalties(state, len(config.eos_token_id))
        self.on_logits: Callable[[Tensor, FinalRows], None] | None = None  # a hook, for tracing

    def load(self, step: Step) -> None:
        for span in step.admitted:
            params = span.request.params
            top_k = params.top_k if params.top_k > 0 else np.inf
            settings = (params.temperature, top_k, params.top_p, params.min_p)
            self.settings[span.request_index] = upload(settings, self.state.device, np.float32)
            self.noise_seeds[span.request_index].fill_(span.request.noise_seed)
            self.penalties.load(span.request_index, span.request)

    def __call__(self, step: Step, final: FinalRows | None) -> SamplerOutput:
        params = [span.request.params for span in step.spans]
        needs = self._needs(step, params)
        wants_logprobs = any(p.logprobs is not None for p in params)
        num_top = min(max(p.logprobs or 0 for p in params), self.vocab_size)
        sampled_rows, scored_rows = step.sampled_and_scored_rows()

        prompt_logprobs = []
        for rows in self._in_chunks(final, scored_rows):
            next_tokens = self.state.token_ids[rows.request_indices, rows.positions + 1].long()
            prompt_logprobs.append(compute_logprobs(self._logits(rows), next_tokens, num_top))

        sampled = []
        logprobs = []
        for chunk, rows in enumerate(self._in_chunks(final, sampled_rows)):
            logits = self._logits(rows)
            processed = self._process_logits(logits, rows, chunk * ROWS_AT_ONCE, needs)
            token_ids = self._sample(processed, rows)
            sampled.append(self.tp.broadcast(token_ids))
            if wants_logprobs:
                logprobs.append(compute_logprobs(logits, token_ids, num_top))

        # Even if no row was sampled, `accept` must advance the prefills. It then reads no token.
        token_ids = _concatenate(sampled) if sampled else self._no_tokens
        max_sampled = max((span.max_advance for span in step.decodes), default=1)
        return SamplerOutput(
            token_ids=token_ids,
            kept=self.state.accept(token_ids, len(step.spans), max_sampled),
            logprobs=_concatenate(logprobs) if logprobs else None,
            prompt_logprobs=_concatenate(prompt_logprobs) if prompt_logprobs else None,
        )

    def warm_up(self, final_rows: FinalRows) -> Tensor:
        """Meet each kernel that so many rows can need, and change no state. Returns the tokens."""
        rows = final_rows.select(slice(ROWS_AT_ONCE))
        logits = self.head(rows.hidden_states)
        token_ids = self._sample(logits, rows)
        # These take long on a CPU, and their kernels are the same for any number of rows.
        self._filter(logits[:1], rows.request_indices[:1])
        compute_logprobs(logits[:1], token_ids[:1], num_top=1)
        return token_ids

    def _sample(self, logits: Tensor, rows: FinalRows) -> Tensor:
        return sample_next_tokens(
            logits, self.temperature, self.noise_seeds, rows.request_indices, rows.positions
        )

    def _filter(self, logits: Tensor, request_indices: Tensor) -> Tensor:
        temperature, top_k, top_p, min_p = self.settings[request_indices].split(1, 1)
        return apply_filters(logits, temperature, top_k, top_p, min_p)

    def _logits(self, rows: FinalRows) -> Tensor:
        logits = self.head(rows.hidden_states)
        if self.on_logits:
            self.on_logits(logits, rows)
        return logits

    def _in_chunks(self, final: FinalRows | None, rows: list[int]) -> Iterator[FinalRows]:
        """`rows` ascend. Those of decodes are the first ones, and need no upload or gather."""
        for start in range(0, len(rows), ROWS_AT_ONCE):
            assert final, "rows that are sampled or scored go past the cut"
            chunk = rows[start : start + ROWS_AT_ONCE]
            if chunk[0] == start and chunk[-1] == start + len(chunk) - 1:
                yield final.select(slice(start, start + len(chunk)))
            else:
                yield final.select(upload(chunk, self.state.device))

    def _needs(self, step: Step, params: list[SamplingParams]) -> _Needs:
        has_grammar = any(span.request.matcher for span in step.spans)
        may_penalise = bool(self.penalties.in_use)
        return _Needs(
            penalties=may_penalise and any(p.penalised for p in params),
            biases=may_penalise and any(p.logit_bias or p.min_tokens for p in params),
            filters=any(p.temperature and (p.top_k > 0 or p.top_p < 1 or p.min_p) for p in params),
            grammar_masks=row_masks(step, self.state) if has_grammar else {},
            max_seq_len=step.max_seq_len,
        )

    def _process_logits(
        self, logits: Tensor, rows: FinalRows, first_row: int, needs: _Needs
    ) -> Tensor:
        """Leaves `logits` as they are, for the logprobs."""
        requests = rows.request_indices
        if needs.penalties:
            logits = self.penalties.apply(logits, requests, rows.positions, needs.max_seq_len)
        if needs.biases:
            logits = self.penalties.add_biases(logits, requests, rows.positions)
        if needs.grammar_masks:
            logits = apply_masks(logits, needs.grammar_masks, first_row)
        if needs.filters:
            logits = self._filter(logits, requests)
        return logits


def _concatenate(chunks: list[T]) -> T:
    if len(chunks) == 1:
        return chunks[0]
    return map_tensors(lambda *parts: torch.cat(parts), *chunks)
