"""Which rows run next. It plans while the previous step runs, so it allocates to upper bounds."""

from collections import deque

from minidsv4.engine.request import Request
from minidsv4.engine.step import Span, Step
from minidsv4.mem_cache.manager import CacheManager, Lease
from minidsv4.speculative.budget import RowBudget


class Scheduler:
    """First come, first served: decodes, then their proposals, then prefill chunks, in one budget of rows."""

    def __init__(
        self, cache: CacheManager, max_rows: int, replays: bool, budget: RowBudget | None
    ) -> None:
        self.cache, self.max_rows, self.replays, self.budget = cache, max_rows, replays, budget
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}  # oldest first
        self.preemptions = 0

    def plan(self) -> Step | None:
        """A request that finds no page sits out. Only when all do is the youngest preempted."""
        while (
            not (step := self._plan())
            and self.running
            and not any(r.in_flight for r in self.running)
        ):
            self.preempt(next(reversed(self.running)))
        return step

    def preempt(self, request: Request) -> None:
        """It must have nothing in flight. It resumes as a prefill of all its tokens."""
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def confirm(self, request: Request, length: int) -> None:
        request.length = length
        self.cache.confirm(self.running[request], request.tokens, request.page_keys, length)

    def remove(self, request: Request) -> None:
        """A launched step may still use its pages: their next owner's step comes later on the same stream."""
        if lease := self.running.pop(request, None):
            self.cache.release(lease)
        else:
            self.waiting.remove(request)

    def _plan(self) -> Step | None:
        block = self.budget.block if self.budget else 0
        decoding, prefilling, starved = [], deque[Request](), False
        for request, lease in self.running.items():
            start = request.length + request.in_flight
            if start < request.prefill_end:
                prefilling.append(request)
            elif len(request.tokens) + bool(request.in_flight) < request.limit:
                if self.cache.reserve(lease, min(start + 1 + block, request.limit)):
                    decoding.append(request)
                else:
                    starved = True
        room = self.max_rows - len(decoding)
        proposals = min(self.budget.choose(len(decoding)), room) if self.budget and decoding else 0
        decodes = [Span(r, self.running[r].line, most=1 + min(proposals, block)) for r in decoding]
        room -= proposals

        prefills: list[Span] = []
        while room and (
            next_up := prefilling.popleft()
            if prefilling
            else None
            if starved
            else self._admit(room)
        ):
            if not (span := self._chunk(next_up, room)):
                break
            prefills.append(span)
            room -= span.rows
        if not (spans := decodes + prefills):
            return None

        admitted, new_pages = [], []
        for span in spans:
            lease = self.running[span.request]
            if span.request.length == lease.hit and not span.request.in_flight:
                admitted.append(span.request)
            span.request.in_flight += span.most
            new_pages += lease.unsent
            lease.unsent.clear()
        longest = max(span.request.length + span.request.in_flight for span in spans)
        return Step(decodes, prefills, proposals, longest, admitted, new_pages)

    def _admit(self, room: int) -> Request | None:
        if not self.waiting:
            return None
        request = self.waiting[0]
        hit_limit = len(request.tokens) - 1
        if self.replays:  # entries after the cut exist only from their writer's replay start on
            hit_limit = min(hit_limit, request.replay_start)
        if request.next_scored < request.prompt_length:
            hit_limit = min(hit_limit, request.next_scored - 1)
        # A spare page for each running request keeps a newcomer from being preempted at once.
        lease = self.cache.admit(
            request.tokens, request.page_keys, hit_limit, len(self.running), room
        )
        if not lease:
            return None
        self.running[self.waiting.popleft()] = lease
        request.length, request.prefill_end = lease.hit, len(request.tokens)
        if request.cached_tokens is None:
            request.cached_tokens = lease.hit
        return request

    def _chunk(self, request: Request, room: int) -> Span | None:
        start, lease = request.length + request.in_flight, self.running[request]
        rows = min(request.prefill_end - start, room)
        if not self.cache.reserve(lease, start + rows):
            return None
        scored = range(
            request.next_scored - 1 - start, min(rows, request.prompt_length - 1 - start)
        )
        request.next_scored += len(scored)
        skipped = min(max(request.replay_start - start, 0), rows)
        return Span(
            request,
            lease.line,
            rows,
            skipped,
            int(start + rows == request.prefill_end),
            scored,
            rows,
        )
