"""Tokens and lengths live on the device, and each step's rows are built from them there.

So the host can launch a step without knowing what the one before it sampled or accepted.
"""

import dataclasses
from array import array

import numpy as np
import torch
from torch import Tensor

from minidsv4.batch import Batch, BatchShape
from minidsv4.engine.step import Span, Step
from minidsv4.engine.transfer import upload, upload_into
from minidsv4.kernels.ops.spans import Rows, SpanTable, accept_tokens, expand_spans, token_history
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.translator import SINK, KVIndexTranslator, PageUpdate, Space

NUM_SPAN_FIELDS = len(dataclasses.fields(SpanTable))


class DeviceState:
    """Tables with a row for each request index.

    Index 0 is the sink's. Its tokens are random, so that timed dummy steps spread over the experts.
    """

    def __init__(self, translator: KVIndexTranslator, history_length: int, vocab_size: int) -> None:
        self.translator = translator
        self.history_length = history_length
        self.device = translator.device
        _, num_indices, max_pages = translator.page_tables.shape
        self.max_seq_len = max_pages * translator.page_size  # the longest that the tables hold

        shape = (num_indices, self.max_seq_len)
        self.token_ids = torch.zeros(shape, dtype=torch.int32, device=self.device)
        generator = torch.Generator(self.device).manual_seed(0)
        self.token_ids[SINK].random_(vocab_size, generator=generator)
        # The positions before this step, as vLLM's `num_computed_tokens`.
        self.num_computed = torch.zeros(num_indices, dtype=torch.int64, device=self.device)
        self.replay_starts = torch.zeros_like(self.num_computed)

        # The current step, in a buffer that stays in place: one copy loads it, and graphs read it.
        # No request has index 0, so the last span is always empty, and padding rows fall into it.
        shape = (NUM_SPAN_FIELDS + 1, num_indices)
        self._step_buffer = torch.zeros(shape, dtype=torch.int64, device=self.device)
        *span_fields, totals = self._step_buffer
        self.spans = SpanTable(*span_fields)
        self.num_decodes, self.num_proposals = totals[:2]  # int64 scalars

    def load(self, step: Step) -> None:
        for span in step.admitted:
            self._load_request(span)
        if step.page_updates:
            self._load_pages(step.page_updates)

        buffer = np.zeros(self._step_buffer.shape, np.int64)
        request_indices, num_rows, num_skipped, num_rebuilding, num_unsampled, totals = buffer
        request_indices[: len(step.spans)] = [span.request_index for span in step.spans]
        num_rows[: len(step.decodes)] = 1
        for index, span in enumerate(step.prefills, len(step.decodes)):
            num_rows[index] = span.num_rows
            num_skipped[index] = span.num_skipped
            num_rebuilding[index] = span.num_rebuilding
            num_unsampled[index] = span.num_unsampled
        totals[:2] = (len(step.decodes), step.num_proposals)
        upload_into(self._step_buffer, buffer)

    def _load_pages(self, updates: list[PageUpdate]) -> None:
        page_tables = self.translator.page_tables
        _, num_indices, max_pages = page_tables.shape
        places = array("L")  # in the flattened tables
        pages = array("I")
        for update in updates:
            first = (update.space * num_indices + update.request_index) * max_pages + update.first
            places.extend(range(first, first + len(update.pages)))
            pages.extend(update.pages)
        page_tables.view(-1)[upload(places, self.device)] = upload(pages, self.device, np.int32)

    def _load_request(self, span: Span) -> None:
        request = span.request
        index = span.request_index
        # An array cannot grow while a tensor views it, so the upload gets a copy.
        token_ids = upload(request.token_ids[:], self.device, np.int32)
        self.token_ids[index, : len(token_ids)] = token_ids
        self.num_computed[index].fill_(request.num_computed_tokens)
        self.replay_starts[index].fill_(request.replay_start)
        self.translator.page_tables[:, index].fill_(SINK)

    def batch(self, shape: BatchShape, pool: BaseSWAKVPool) -> Batch:
        """All rows of the step."""
        rows = expand_spans(self.spans, self.num_computed, shape.num_rows, only_replay=False)
        return self._model_batch(rows, shape, pool)

    def replay_batch(self, shape: BatchShape, pool: BaseSWAKVPool) -> Batch:
        """The rows from their request's replay start on."""
        rows = expand_spans(self.spans, self.num_computed, shape.num_rows, only_replay=True)
        return self._model_batch(rows, shape, pool)

    def _model_batch(self, rows: Rows, shape: BatchShape, pool: BaseSWAKVPool) -> Batch:
        translator = self.translator
        requests = rows.request_indices
        positions = rows.positions
        history = token_history(self.token_ids, requests, positions, self.history_length)
        full_write_slots = translator.write_slots(Space.FULL, requests, rows.full_write_positions)

        width = pool.num_window_read_slots
        window = replay_window = requests.new_empty(shape.num_rows, 0)
        if width:
            window = translator.window_read_slots(requests, positions, width)
            starts = self.replay_starts
            replay_window = translator.window_read_slots(requests, positions, width, starts)

        groups = {}
        if pool.compress_ratios:
            groups = translator.compression_groups(
                requests,
                positions,
                span_offsets=rows.span_offsets,
                full_write_slots=full_write_slots,
                ratios=pool.compress_ratios,
                ring_size=pool.state_ring_size,
            )
        return Batch(
            shape=shape,
            request_indices=requests,
            positions=positions,
            token_ids=history[:, 0],
            token_history=history,
            row_indices=rows.row_indices,
            full_write_slots=full_write_slots,
            window_write_slots=translator.write_slots(Space.WINDOW, requests, positions),
            window_read_slots=window,
            replay_window_read_slots=replay_window,
            groups=groups,
        )

    def draft_batch(self, num_requests: int, block_size: int, pool: BaseSWAKVPool) -> Batch:
        """A block of rows for each decode, from its last sampled token on.

        Only a block's first row has a real token id. The drafter puts in the others itself.
        """
        translator = self.translator
        row_indices = torch.arange(num_requests * block_size, device=self.device)
        spans = row_indices // block_size
        is_decode = spans < self.num_decodes  # the other rows are padding
        requests = self.spans.request_indices[spans] * is_decode
        block_starts = self.num_computed[requests]
        positions = block_starts + row_indices % block_size
        history = token_history(self.token_ids, requests, positions, 1)
        # A draft is not causal: each row reads what the block's last row does, which is a window of
        # context and the whole block. No replay start lies inside that window, so none masks it.
        block_ends = block_starts + (block_size - 1)
        width = pool.num_window_read_slots + block_size
        window = translator.window_read_slots(requests, block_ends, width)
        return Batch(
            shape=BatchShape(len(row_indices), self.max_seq_len),
            request_indices=requests,
            positions=positions,
            token_ids=history[:, 0],
            token_history=history,
            row_indices=row_indices,
            full_write_slots=translator.write_slots(Space.FULL, requests, positions),
            window_write_slots=translator.write_slots(Space.WINDOW, requests, positions),
            window_read_slots=window,
            replay_window_read_slots=window,
            groups={},
        )

    def add_proposals(self, request_indices: Tensor, proposals: Tensor, counts: Tensor) -> None:
        """Put proposals [decodes, block] after each last token, and `counts` of them in a span."""
        padded_decodes, block_size = proposals.shape
        offsets = torch.arange(1, block_size + 1, device=self.device)
        positions = self.num_computed[request_indices, None] + offsets
        self.token_ids[request_indices[:, None], positions] = proposals.int()
        self.spans.num_rows[:padded_decodes] += counts

    def accept(self, sampled: Tensor, num_spans: int, max_sampled: int) -> Tensor:
        """Verify the proposals, and advance the requests: see `accept_tokens`."""
        return accept_tokens(
            sampled, self.spans, num_spans, self.token_ids, self.num_computed, max_sampled
        )
