"""Which requests wait and which run: admission, preemption, and waiting for a common prefix."""

import itertools
import time
from dataclasses import dataclass

from minidsv4.engine.chunking import backlogs
from minidsv4.engine.fair_queue import RequestsByCaller, admission_order, victim_for
from minidsv4.engine.request import Request
from minidsv4.mem_cache.lookup import Hit
from minidsv4.mem_cache.manager import Allocation, KVCacheManager
from minidsv4.mem_cache.prefix import PrefixHasher


@dataclass(frozen=True)
class CommonPrefix:
    """The first pages of a waiting request, which a running prefill is about to publish."""

    leader: Request
    num_pages: int


class Admission:
    """The scheduler's lower half, which knows nothing of steps.

    A request runs while it has an allocation: a request index, and full pages for all its tokens.
    """

    def __init__(self, cache: KVCacheManager, max_rows: int) -> None:
        self.cache = cache
        self.max_rows = max_rows
        self.waiting = RequestsByCaller()
        self.running: dict[Request, Allocation] = {}  # in the order of their admission
        self.prefilling: list[Request] = []  # those of them with prefill rows still to schedule
        self.running_by_caller = RequestsByCaller()
        self.preemptions = 0
        self._prefixes: dict[Request, PrefixHasher] = {}
        self._awaited: dict[Request, CommonPrefix] = {}
        self._arrivals = itertools.count()
        self._admissions = itertools.count()

    def add(self, request: Request) -> None:
        request.arrival_order = next(self._arrivals)
        self._prefixes[request] = PrefixHasher(
            request.token_ids, self.cache.page_size, request.replay_start, request.params.cache_salt
        )
        self.waiting.add(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._stop(request)
        else:
            self.waiting.remove(request)
        del self._prefixes[request]
        self._awaited.pop(request, None)

    def preempt(self, request: Request) -> None:
        """It will resume as a prefill of those of its tokens that the cache has lost by then."""
        self._stop(request)
        self.waiting.add(request)
        self.preemptions += 1

    def preempt_for(self, request: Request) -> bool:
        """Preempt one request, if this one outranks any."""
        victim = victim_for(request, self.running_by_caller)
        if victim:
            self.preempt(victim)
        return victim is not None

    def admit_waiting(self) -> None:
        """Admit requests until one finds no room, which the others must then not take from it.

        A caller gets only a step's worth of prefill rows ahead, since its requests would just
        hold their pages idle.
        """
        if not self.waiting:
            return
        backlog = backlogs(self.prefilling)
        total_backlog = backlog.total()
        leaders = {self._next_published_hash(request): request for request in self.prefilling}
        for request in admission_order(
            self.waiting, self.running_by_caller, lambda caller: backlog[caller] < self.max_rows
        ):
            has_index = bool(self.cache.free_request_indices)
            if not has_index and not victim_for(request, self.running_by_caller):
                break
            if self._awaits_prefix(request):
                continue
            hit = self.cache.find_hit(self._prefixes[request], _max_hit(request))
            self._look_for_leader(request, hit, leaders)
            if self._awaits_prefix(request):
                continue

            # The prefills together need window pages for a step, and each for its look-back.
            num_rows = len(request.token_ids) - hit.start
            look_backs = len(self.prefilling) * self.cache.pool.look_back
            window_tokens = min(total_backlog + num_rows, self.max_rows + look_backs)
            if not self._start(request, hit, window_tokens):
                break
            backlog[request.caller] += num_rows
            total_backlog += num_rows
            leaders.setdefault(self._next_published_hash(request), request)

    def _start(self, request: Request, hit: Hit, window_tokens: int) -> bool:
        while True:
            spare_pages = len(self.running)  # or the newcomer would be preempted at once
            allocation = self.cache.admit(self._prefixes[request], hit, spare_pages, window_tokens)
            if allocation:
                break
            if not self.preempt_for(request):
                return False
        self.waiting.remove(request)
        self.running[request] = allocation
        self.prefilling.append(request)
        self.running_by_caller.add(request)
        request.admission_order = next(self._admissions)
        request.num_computed_tokens = hit.start
        request.prefill_end = len(request.token_ids)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = hit.start
            request.queue_seconds = time.monotonic() - request.arrival_time
        return True

    def _stop(self, request: Request) -> None:
        """A launched step may still use its pages, but their next owner's step runs after it.

        That step's results for the request are dropped.
        """
        self.cache.release(self.running.pop(request))
        self.running_by_caller.remove(request)
        if request in self.prefilling:
            self.prefilling.remove(request)
        request.admission_order = None
        request.num_in_flight = 0

    def _next_published_hash(self, request: Request) -> bytes | None:
        """Of the next page that a prefill will publish, if there is one."""
        allocation = self.running[request]
        num_pages = request.prefill_end // self.cache.page_size
        if not self.cache.prefix_caching or allocation.num_published >= num_pages:
            return None
        return allocation.prefix.page_hash(allocation.num_published)

    def _look_for_leader(
        self, request: Request, hit: Hit, leaders: dict[bytes | None, Request]
    ) -> None:
        """If a prefill is about to publish the first page that the hit lacks, wait for it."""
        prefix = self._prefixes[request]
        max_pages = _max_hit(request) // self.cache.page_size
        if not self.cache.prefix_caching or hit.first_exact_page >= max_pages:
            return
        leader = leaders.get(prefix.page_hash(hit.first_exact_page))
        if leader and leader.params.priority <= request.params.priority:
            num_common = prefix.num_common_pages(self._prefixes[leader])
            self._awaited[request] = CommonPrefix(leader, min(num_common, max_pages))

    def _awaits_prefix(self, request: Request) -> bool:
        common = self._awaited.get(request)
        if common is None:
            return False
        allocation = self.running.get(common.leader)
        if allocation and allocation.num_published < common.num_pages:
            return True
        del self._awaited[request]
        return False


def _max_hit(request: Request) -> int:
    if request.trace:  # it wants the values of every row
        return 0
    if request.next_scored_token < request.num_prompt_tokens:
        return request.next_scored_token - 1
    return len(request.token_ids) - 1  # a row must be left to run
