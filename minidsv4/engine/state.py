"""Tokens and lengths live on the device, and rows are built from them there.

So the host can launch a step without knowing what the previous one sampled or accepted.
"""

import numpy as np
import torch
from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import upload
from minidsv4.kernels.spans import accept, recent_tokens, rows_of
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.translator import SINK, KVIndexTranslator, Space


class DeviceState:
    """Each running request has a line in every table. Line 0 is the sink's, and runs random tokens."""

    def __init__(
        self,
        translator: KVIndexTranslator,
        history: int,
        vocab_size: int,
        ranks: TensorParallelGroup,
    ) -> None:
        self.ranks = ranks
        self.translator, self.history, self.device = translator, history, translator.tables.device
        _, lines, pages = translator.tables.shape
        self.tokens = torch.zeros(
            lines, pages * translator.page_size, dtype=torch.int32, device=self.device
        )
        self.tokens[SINK].random_(vocab_size, generator=torch.Generator(self.device).manual_seed(0))
        self.length = torch.zeros(lines, dtype=torch.long, device=self.device)
        self.replay_start = torch.zeros_like(self.length)
        # Graphs read the step from here. There is always one span more than a step can fill.
        self.plan = torch.zeros(5, lines, dtype=torch.long, device=self.device)
        self.line, self.rows, _, _, totals = self.plan
        self.decodes, self.proposals = totals[:2]

    def load(self, step: Step) -> None:
        for span in step.prefills:
            if (request := span.request) in step.admitted:
                self.tokens[span.line, : len(request.tokens)] = upload(
                    request.tokens, self.device, np.int32
                )
                self.length[span.line].fill_(request.length)
                self.replay_start[span.line].fill_(request.replay_start)
                self.translator.tables[:, span.line].zero_()
        if step.new_pages:
            space, line, index, page = upload(step.new_pages, self.device, np.int32).unbind(1)
            self.translator.tables[space, line, index] = page
        spans = [
            (span.line, span.rows, span.skipped, span.rows - span.sampled) for span in step.spans
        ]
        self.load_spans(spans, len(step.decodes), step.proposals)

    def load_spans(
        self, spans: list[tuple[int, int, int, int]], decodes: int = 0, proposals: int = 0
    ) -> None:
        plan = np.zeros(self.plan.shape, np.int64)
        plan[:4, : len(spans)], plan[4, :2] = np.transpose(spans), (decodes, proposals)
        self.plan.copy_(upload(plan, self.device))

    def batch(
        self,
        size: int,
        pool: BaseSWAKVPool,
        longest: int,
        uses_replay_batch: bool,
        replay: bool = False,
    ) -> Batch:
        """All rows of the step or its `replay` rows, padded to `size`."""
        request, position, source = rows_of(self.plan, self.length, size, replay)
        window = replay_window = request.new_empty(size, 0)
        if pool.window:
            window = self.translator.window_reads(request, position, pool.window)
            replay_window = self.translator.window_reads(
                request, position, pool.window, self.replay_start[request]
            )
        rows, groups = self._rows(request, position, self.history), {}
        if pool.ratios:
            groups = self.translator.groups(
                *rows[:2], position - self.length[request], rows[3], pool.ratios, pool.ring
            )
        return Batch(*rows, window, replay_window, groups, source, longest, uses_replay_batch)

    def draft_batch(self, requests: int, block: int, pool: BaseSWAKVPool) -> Batch:
        """A block of rows for each decode. Every row reads the context's last window and its whole block."""
        index = torch.arange(requests * block, device=self.device)
        span = index // block
        request = self.line[span] * (span < self.decodes)
        first = self.length[request]
        window = self.translator.window_reads(request, first + block - 1, pool.window + block)
        return Batch(
            *self._rows(request, first + index % block, 1), window, window, {}, index, 0, False
        )

    def _rows(
        self, request: Tensor, position: Tensor, history: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        full, window = (self.translator.write_slots(space, request, position) for space in Space)
        return (
            request,
            position,
            recent_tokens(self.tokens, request, position, history),
            full,
            window,
        )

    def propose(self, line: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Put each decode's proposals behind its last token, and add `counts` of them to its rows."""
        places = self.length[line, None] + torch.arange(1, tokens.shape[1] + 1, device=self.device)
        self.tokens[line[:, None], places] = tokens.int()
        self.rows[: len(line)] += counts

    def accept(self, chosen: Tensor, spans: int, most: int) -> Tensor:
        return accept(chosen, self.plan[:, :spans], self.tokens, self.length, most)
