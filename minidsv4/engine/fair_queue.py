"""Whose turn it is to be admitted, and who gives way. A *caller* is one API call.

Lower `priority` always wins. Within a priority, callers get equal numbers of running requests, and
each caller's requests go in the order of their arrival.
"""

import bisect
import heapq
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter

from minidsv4.engine.request import Request

_arrival_order = attrgetter("arrival_order")


class RequestsByCaller:
    def __init__(self) -> None:
        # By priority and caller. No list is empty, and each is in the order of arrival.
        self.groups: dict[tuple[int, Hashable], list[Request]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request) -> None:
        group = self.groups.setdefault((request.params.priority, request.caller), [])
        bisect.insort(group, request, key=_arrival_order)
        self._count += 1

    def remove(self, request: Request) -> None:
        key = request.params.priority, request.caller
        self.groups[key].remove(request)
        if not self.groups[key]:
            del self.groups[key]
        self._count -= 1

    def num_peers(self, request: Request) -> int:
        """How many requests here have its priority and its caller."""
        return len(self.groups.get((request.params.priority, request.caller), ()))


def admission_order(
    waiting: RequestsByCaller, running: RequestsByCaller, has_room: Callable[[Hashable], bool]
) -> Iterator[Request]:
    """The waiting requests, in the order in which their turns come if each is admitted.

    Once a caller fails `has_room`, its other requests are left out. Both sets may change meanwhile.
    """
    turns = [
        (key[0], len(running.groups.get(key, ())), group[0].arrival_order, 0, group.copy())
        for key, group in waiting.groups.items()
    ]
    heapq.heapify(turns)
    while turns:
        priority, num_running, _, index, group = heapq.heappop(turns)
        if not has_room(group[index].caller):
            continue
        yield group[index]
        index += 1
        if index < len(group):
            next_turn = (priority, num_running + 1, group[index].arrival_order, index, group)
            heapq.heappush(turns, next_turn)


def first_to_preempt(running: RequestsByCaller) -> Request:
    """Among the least urgent, the latest request of the caller that has the most."""
    _, _, _, request = max(
        (priority, len(group), group[-1].arrival_order, group[-1])
        for (priority, _), group in running.groups.items()
    )
    return request


def victim_for(request: Request, running: RequestsByCaller) -> Request | None:
    """The running request that must give its place or its pages to this one, if any must.

    A victim's caller keeps at least as many requests as the other then has, so it cannot take its
    place back, and a caller's only request yields to nothing but priority.
    """
    if not running:
        return None
    victim = first_to_preempt(running)
    victim_rank = victim.params.priority, running.num_peers(victim) - 1
    return victim if victim_rank > (request.params.priority, running.num_peers(request)) else None
