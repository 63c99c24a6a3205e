"""Which rows run next. It plans while the previous step runs, so it allocates to upper bounds."""

import bisect
import itertools
import time
from collections import deque

from minidsv4.engine.request import Request
from minidsv4.engine.step import Span, Step
from minidsv4.mem_cache.manager import Allocation, KVCacheManager
from minidsv4.speculative.budget import RowBudget


class Scheduler:
    """Fills one budget of rows: with decodes, then their proposals, then prefills.

    Requests are admitted by priority, and within one priority in the order of their arrival.
    """

    def __init__(
        self, cache: KVCacheManager, max_rows: int, replay_enabled: bool, budget: RowBudget | None
    ) -> None:
        self.cache = cache
        self.max_rows = max_rows
        self.replay_enabled = replay_enabled
        self.budget = budget
        self.draft_block_size = budget.block_size if budget else 0
        self.waiting: list[Request] = []  # by precedence
        self.running: dict[Request, Allocation] = {}  # oldest first
        self.preemptions = 0
        self._arrivals = itertools.count()

    def add(self, request: Request) -> None:
        request.arrival_order = next(self._arrivals)
        bisect.insort(self.waiting, request, key=_precedence)

    def schedule(self) -> Step | None:
        """A request that finds no page sits out. Only when all do is the last one preempted."""
        while True:
            step = self.schedule_without_preemption()
            pages_may_come = any(request.num_in_flight for request in self.running)
            if step or pages_may_come or not self.running:
                return step
            self.preempt(max(self.running, key=_precedence))

    def preempt(self, request: Request) -> None:
        """It will resume as a prefill of all its tokens."""
        assert not request.num_in_flight
        self.remove(request)
        bisect.insort(self.waiting, request, key=_precedence)
        self.preemptions += 1

    def confirm(self, span: Span, num_new_tokens: int) -> None:
        """The span has run, and its request has taken so many of its sampled tokens."""
        request = span.request
        request.num_in_flight -= span.max_advance
        # A row that yields a token counts only if the token was taken. So a prefill chunk advances
        # by all its rows, and a decode by one row and its accepted proposals.
        request.num_computed_tokens += span.num_unsampled + num_new_tokens
        self.cache.confirm(self.running[request], request.num_computed_tokens)

    def remove(self, request: Request) -> None:
        """A launched step may still use its pages, but their next owner's step runs after it."""
        if request in self.running:
            self.cache.release(self.running.pop(request))
        else:
            self.waiting.remove(request)

    def schedule_without_preemption(self) -> Step | None:
        decoding = [request for request in self.running if _needs_decode(request)]
        ready = [request for request in decoding if self._reserve_decode(request)]
        room = self.max_rows - len(ready)
        num_proposals = 0
        if self.budget and ready:
            num_proposals = min(self.budget.choose(len(ready)), room)
        max_advance = 1 + min(num_proposals, self.draft_block_size)
        decodes = [
            Span(request, self.running[request].request_index, max_advance=max_advance)
            for request in ready
        ]
        # A newcomer must not take the pages that a running request is waiting for.
        may_admit = len(ready) == len(decoding)
        prefills = self._schedule_prefills(room - num_proposals, may_admit)
        if not decodes and not prefills:
            return None
        return self._commit(decodes, prefills, num_proposals)

    def _reserve_decode(self, request: Request) -> bool:
        end = request.num_scheduled_tokens + 1 + self.draft_block_size
        return self.cache.reserve(self.running[request], min(end, request.max_num_tokens))

    def _schedule_prefills(self, room: int, may_admit: bool) -> list[Span]:
        prefilling = deque(sorted(filter(_needs_prefill, self.running), key=_precedence))
        spans = []
        while room:
            request = None
            if prefilling:
                request = prefilling.popleft()
            elif may_admit:
                request = self._admit(room)
            span = self._next_chunk(request, room) if request else None
            if span is None:
                break
            spans.append(span)
            room -= span.num_rows
        return spans

    def _admit(self, room: int) -> Request | None:
        """The first waiting request, if there is one and it gets its pages."""
        if not self.waiting:
            return None
        request = self.waiting[0]
        allocation = self.cache.admit(
            request.prefix,
            max_hit=self._max_hit(request),
            spare_pages=len(self.running),  # or the newcomer would be preempted at once
            first_chunk=room,
        )
        if allocation is None:
            return None
        self.running[self.waiting.pop(0)] = allocation
        request.num_computed_tokens = allocation.num_cached_tokens
        request.prefill_end = len(request.token_ids)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = allocation.num_cached_tokens
            request.queue_seconds = time.monotonic() - request.arrival_time
        return request

    def _max_hit(self, request: Request) -> int:
        if request.trace:  # it wants the values of every row
            return 0
        max_hit = len(request.token_ids) - 1  # a row must be left to run
        if self.replay_enabled:
            # Entries after the cut exist only from their writer's replay start on, so a request
            # must write those that it reads itself.
            max_hit = min(max_hit, request.replay_start)
        if request.next_scored_token < request.num_prompt_tokens:
            max_hit = min(max_hit, request.next_scored_token - 1)
        return max_hit

    def _next_chunk(self, request: Request, room: int) -> Span | None:
        allocation = self.running[request]
        start = request.num_scheduled_tokens
        end = min(request.prefill_end, start + room)
        if not self.cache.reserve(allocation, end):
            return None
        num_rows = end - start
        num_skipped = min(max(request.replay_start - start, 0), num_rows)
        num_unsampled = num_rows - 1 if end == request.prefill_end else num_rows
        # The row at position p scores the token at p + 1. Offsets count from the span's start.
        first_scored = request.next_scored_token - 1
        scored_rows = range(first_scored - start, min(end, request.num_prompt_tokens - 1) - start)
        request.next_scored_token += len(scored_rows)

        assert num_skipped <= num_unsampled, "a sampled row must be a replay row"
        assert not scored_rows or scored_rows.start >= num_skipped, "so must a scored row"
        return Span(
            request=request,
            request_index=allocation.request_index,
            num_rows=num_rows,
            num_skipped=num_skipped,
            num_unsampled=num_unsampled,
            scored_rows=scored_rows,
            max_advance=num_rows,
        )

    def _commit(self, decodes: list[Span], prefills: list[Span], num_proposals: int) -> Step:
        """Count the spans as in flight, and gather what the device has yet to be told."""
        # A chunk that starts where the prefix hit ends is the first since its request's admission.
        admitted = [
            span
            for span in prefills
            if span.request.num_scheduled_tokens == self.running[span.request].num_cached_tokens
        ]
        page_updates = []
        max_seq_len = 0
        for span in decodes + prefills:
            span.request.num_in_flight += span.max_advance
            max_seq_len = max(max_seq_len, span.request.num_scheduled_tokens)
            allocation = self.running[span.request]
            page_updates += allocation.unsent
            allocation.unsent.clear()
        return Step(decodes, prefills, num_proposals, max_seq_len, admitted, page_updates)


def _precedence(request: Request) -> tuple[int, int]:
    """The least is admitted first, and the greatest is preempted first."""
    return request.params.priority, request.arrival_order


def _needs_prefill(request: Request) -> bool:
    return request.num_scheduled_tokens < request.prefill_end


def _needs_decode(request: Request) -> bool:
    """Not if the step in flight, which yields at least one token, reaches the length limit."""
    min_num_tokens = len(request.token_ids) + (1 if request.num_in_flight else 0)
    return not _needs_prefill(request) and min_num_tokens < request.max_num_tokens
