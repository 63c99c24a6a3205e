"""How many prefill rows a step takes, and whose they are."""

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from minidsv4.engine.graphs import graph_sizes
from minidsv4.engine.request import Request
from minidsv4.kernels.sizes import cdiv
from minidsv4.speculative.budget import interpolate

Chunks = dict[Request, int]  # the rows of each prefill that gets any

# Unless the user sets it, the target is this long, or as long as a prefill needs so that the fixed
# cost of its steps slows it by no more than that factor.
MIN_TARGET_SECONDS = 0.05
MAX_SLOWDOWN = 1.08


@dataclass(frozen=True)
class StepCost:
    """Seconds, as rank 0 measured them at start-up. The tables ascend."""

    by_rows: dict[int, float]  # of a step that starts a prompt, with the fewest replay rows
    by_replay_rows: dict[int, float]  # what so many replay rows add
    context: float = 0.0  # what each position before a chunk adds to each of its rows

    def seconds(self, num_rows: int, num_replay_rows: int = 1, row_positions: int = 0) -> float:
        """`row_positions` sums each chunk's rows times its first position."""
        return float(
            interpolate(self.by_rows, num_rows)
            + interpolate(self.by_replay_rows, num_replay_rows)
            + self.context * row_positions
        )

    def default_target(self, max_rows: int) -> float:
        max_row_seconds = MAX_SLOWDOWN * self.seconds(max_rows) / max_rows
        efficient_sizes = (
            size for size in range(1, max_rows + 1) if self.seconds(size) <= size * max_row_seconds
        )
        return max(MIN_TARGET_SECONDS, self.seconds(next(efficient_sizes)))


class StepLimit:
    """Cuts the prefills short, so that the decodes in their step get a token within the target."""

    def __init__(self, cost: StepCost, max_rows: int, target_seconds: float | None) -> None:
        self.cost = cost
        self.sizes = sorted({*graph_sizes(max_rows), max_rows})
        self.target_seconds = target_seconds or cost.default_target(max_rows)

    def chunks(self, prefills: list[Request], num_decode_rows: int) -> Chunks:
        """Padding takes as long as real rows, so a step that is cut fills a graph exactly."""
        sizes = [size for size in self.sizes if size > num_decode_rows]
        if not sizes:
            return {}
        # However long the decodes take, the prefills get half of the target.
        decode_seconds = self._seconds({}, num_decode_rows)
        max_seconds = max(self.target_seconds, decode_seconds + self.target_seconds / 2)

        def seconds(size: int) -> float:
            return self._seconds(share_rows(prefills, size - num_decode_rows), num_decode_rows)

        num_affordable = bisect.bisect_right(sizes, max_seconds, key=seconds)
        return share_rows(prefills, sizes[max(0, num_affordable - 1)] - num_decode_rows)

    def _seconds(self, chunks: Chunks, num_decode_rows: int) -> float:
        num_replay_rows = num_decode_rows
        row_positions = 0
        for request, num_rows in chunks.items():
            start = request.num_scheduled_tokens
            num_replay_rows += max(0, start + num_rows - max(start, request.replay_start))
            row_positions += num_rows * start
        num_rows = num_decode_rows + sum(chunks.values())
        padded_rows = self.sizes[bisect.bisect_left(self.sizes, num_rows)]
        return self.cost.seconds(padded_rows, num_replay_rows, row_positions)


def backlogs(prefills: Iterable[Request]) -> Counter[Hashable]:
    """The prefill rows that each caller still needs."""
    num_rows = Counter[Hashable]()
    for request in prefills:
        num_rows[request.caller] += request.num_prefill_rows
    return num_rows


def share_rows(prefills: list[Request], room: int) -> Chunks:
    """Give out `room` rows by priority. `prefills` are in the order of their admission.

    Within a priority the oldest prefill gets half, so none starves. The rest goes to the callers
    with the least left to do, so a short request is through in one step. Equal shares would
    instead finish every one of several long prompts as late as the last.
    """
    backlog = backlogs(prefills)
    chunks: Chunks = {}
    for _, group in itertools.groupby(sorted(prefills, key=_priority), key=_priority):
        peers = list(group)
        if room:
            chunks[peers[0]] = min(peers[0].num_prefill_rows, cdiv(room, 2))
            room -= chunks[peers[0]]
        for request in sorted(peers, key=lambda request: backlog[request.caller]):
            if not room:
                return chunks
            room += chunks.get(request, 0)
            chunks[request] = min(request.num_prefill_rows, room)
            room -= chunks[request]
    return chunks


def _priority(request: Request) -> int:
    return request.params.priority
