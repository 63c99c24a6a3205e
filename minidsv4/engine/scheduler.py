"""Which rows run next. It plans while the previous step runs, so it allocates to upper bounds."""

from minidsv4.engine.admission import Admission
from minidsv4.engine.chunking import Chunks, StepLimit, share_rows
from minidsv4.engine.fair_queue import first_to_preempt
from minidsv4.engine.request import Request
from minidsv4.engine.step import Span, Step
from minidsv4.mem_cache.manager import KVCacheManager
from minidsv4.speculative.budget import RowBudget


class Scheduler(Admission):
    """Fills one budget of rows: with decodes, then their proposals, then prefills."""

    def __init__(
        self,
        cache: KVCacheManager,
        max_rows: int,
        budget: RowBudget | None = None,
        step_limit: StepLimit | None = None,
    ) -> None:
        super().__init__(cache, max_rows)
        self.budget = budget
        self.step_limit = step_limit
        self.draft_block_size = budget.block_size if budget else 0

    def schedule(self) -> Step | None:
        """A request that finds no page sits out. When all do, the last one is preempted."""
        while True:
            preemptions = self.preemptions
            step = self.try_schedule()
            pages_may_come = any(request.num_in_flight for request in self.running)
            if step or pages_may_come or not self.running:
                return step
            if self.preemptions == preemptions:  # or else pages are free for another try
                self.preempt(first_to_preempt(self.running_by_caller))

    def try_schedule(self) -> Step | None:
        """This preempts only for a request that outranks its victim."""
        decoding = self._reserve_decodes()
        preemptions = self.preemptions
        self.admit_waiting()
        if self.preemptions > preemptions:
            # A victim may even have been admitted again, as a prefill.
            decoding = [r for r in decoding if r in self.running and not r.num_prefill_rows]

        num_proposals = 0
        if self.budget and decoding:
            num_proposals = min(self.budget.choose(len(decoding)), self.max_rows - len(decoding))
        chunks = self._choose_chunks(decoding, len(decoding) + num_proposals)
        prefills = [
            self._prefill_span(request, num_rows)
            for request, num_rows in chunks.items()
            if self.cache.reserve(self.running[request], request.num_scheduled_tokens + num_rows)
        ]
        if not decoding and not prefills:
            return None
        return self._commit(self._decode_spans(decoding, num_proposals), prefills, num_proposals)

    def publish(self, step: Step) -> None:
        """The step is launched, so the next one can already read its prefills' pages."""
        for span in step.prefills:
            self.cache.publish(self.running[span.request], span.request.num_scheduled_tokens)

    def confirm(self, span: Span, num_new_tokens: int) -> None:
        """The span has run, and its request has taken so many of its sampled tokens."""
        request = span.request
        request.num_in_flight -= span.max_advance
        # A row that yields a token counts only if the token was taken. So a prefill chunk advances
        # by all its rows, and a decode by one row and its accepted proposals.
        request.num_computed_tokens += span.num_unsampled + num_new_tokens
        request.next_scored_token += len(span.scored_rows)
        self.cache.confirm(self.running[request], request.num_computed_tokens)

    def _reserve_decodes(self) -> list[Request]:
        """The requests that need a decode, and have its pages."""
        decoding = []
        without_pages = []
        for request, allocation in self.running.items():
            start = request.num_computed_tokens + request.num_in_flight
            if start < request.prefill_end:
                continue
            # A step in flight yields at least one token, which may reach the length limit.
            if len(request.token_ids) + bool(request.num_in_flight) >= request.max_num_tokens:
                continue
            end = min(start + 1 + self.draft_block_size, request.max_num_tokens)
            if self.cache.reserve(allocation, end):
                decoding.append(request)
            else:
                without_pages.append(request)
        if without_pages and self.preempt_for(min(without_pages, key=self._urgency)):
            return self._reserve_decodes()
        return decoding

    def _urgency(self, request: Request) -> tuple[int, int]:
        return request.params.priority, self.running_by_caller.num_peers(request)

    def _choose_chunks(self, decoding: list[Request], num_decode_rows: int) -> Chunks:
        """A caller that is alone waits only for itself, and is served best by full steps."""
        prefilling = self.prefilling
        if not prefilling:
            return {}
        if self.step_limit and decoding:
            caller = decoding[0].caller
            if any(request.caller != caller for request in prefilling + decoding):
                return self.step_limit.chunks(prefilling, num_decode_rows)
        return share_rows(prefilling, self.max_rows - num_decode_rows)

    def _decode_spans(self, decoding: list[Request], num_proposals: int) -> list[Span]:
        max_advance = 1 + min(num_proposals, self.draft_block_size)
        return [
            Span(
                request=request,
                request_index=self.running[request].request_index,
                admission_order=request.admission_order,
                max_advance=max_advance,
            )
            for request in decoding
        ]

    def _prefill_span(self, request: Request, num_rows: int) -> Span:
        allocation = self.running[request]
        start = request.num_scheduled_tokens
        end = start + num_rows
        num_skipped = min(max(request.replay_start - start, 0), num_rows)
        num_rebuilding = min(max(allocation.hit.end - start, 0), num_rows)
        num_unsampled = num_rows - 1 if end == request.prefill_end else num_rows
        # The row at position p scores the token at p + 1. Offsets count from the span's start.
        first_scored = max(start, request.next_scored_token - 1)
        scored_rows = range(first_scored - start, min(end, request.num_prompt_tokens - 1) - start)

        first_usable = max(num_skipped, num_rebuilding)
        assert first_usable <= num_unsampled, "a sampled row must be an exact replay row"
        assert not scored_rows or first_usable <= scored_rows.start, "so must a scored row"
        return Span(
            request=request,
            request_index=allocation.request_index,
            admission_order=request.admission_order,
            num_rows=num_rows,
            num_skipped=num_skipped,
            num_rebuilding=num_rebuilding,
            num_unsampled=num_unsampled,
            scored_rows=scored_rows,
            max_advance=num_rows,
        )

    def _commit(self, decodes: list[Span], prefills: list[Span], num_proposals: int) -> Step:
        """Count the spans as in flight, and gather what the device has yet to be told."""
        # A chunk that starts where its hit does is the first since its request's admission.
        admitted = [
            span
            for span in prefills
            if span.request.num_scheduled_tokens == self.running[span.request].hit.start
        ]
        page_updates = []
        seq_lens = []
        for span in decodes + prefills:
            request = span.request
            request.num_in_flight += span.max_advance
            seq_lens.append(request.num_computed_tokens + request.num_in_flight)
            unsent = self.running[request].unsent
            if unsent:
                page_updates += unsent
                unsent.clear()
        self.prefilling = [request for request in self.prefilling if request.num_prefill_rows]
        return Step(decodes, prefills, num_proposals, max(seq_lens), admitted, page_updates)
