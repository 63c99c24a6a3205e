"""The host's plan for one step."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from minidsv4.batch import BatchShape
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.request import Request
from minidsv4.mem_cache.translator import SINK, PageUpdate


class Span(msgspec.Struct, frozen=True, gc=False):  # far quicker to make than a dataclass
    """Consecutive rows of one request.

    They start at the request's `num_computed` on the device, which the host may not know yet. The
    defaults describe a decode, whose proposals only the device can add: they come behind its one
    row here, and each of them yields a token too.
    """

    request: Request
    request_index: int
    admission_order: int | None = None  # differs from the request's once that ends or is preempted
    num_rows: int = 1
    num_skipped: int = 0  # so many of the first rows lie before the replay start
    num_rebuilding: int = 0  # so many of the first rows must not write to their shared full pages
    num_unsampled: int = 0  # so many of the first rows yield no token
    scored_rows: range = range(0)  # offsets of the rows that give the next prompt token's logprob
    max_advance: int = 1  # `num_computed` grows by at most this


@dataclass(frozen=True)
class Step:
    decodes: list[Span]
    prefills: list[Span]
    num_proposals: int  # further rows, which the decodes share out on the device
    max_seq_len: int  # no row's context is longer
    admitted: list[Span] = field(default_factory=list)  # prefills that the device has not seen
    page_updates: list[PageUpdate] = field(default_factory=list)

    @cached_property
    def spans(self) -> list[Span]:
        return self.decodes + self.prefills

    @cached_property
    def num_rows(self) -> int:
        return len(self.decodes) + self.num_proposals + sum(span.num_rows for span in self.prefills)

    @cached_property
    def num_replay_rows(self) -> int:
        """The rows from their request's replay start on."""
        return self.num_rows - sum(span.num_skipped for span in self.prefills)

    @property
    def uses_replay_batch(self) -> bool:
        """The one replay decision: whether fewer than all rows go on after the cut.

        It is made here alone. The model, DSpark and the graphs are handed this value.
        """
        return self.num_replay_rows < self.num_rows

    @cached_property
    def is_traced(self) -> bool:
        return any(span.request.trace for span in self.spans)

    @property
    def shape(self) -> BatchShape:
        """Of the batch of all rows."""
        return self._shape(self.num_rows, [span.num_rows for span in self.spans])

    @property
    def replay_shape(self) -> BatchShape:
        query_lens = [span.num_rows - span.num_skipped for span in self.spans]
        return self._shape(self.num_replay_rows, query_lens)

    def _shape(self, num_rows: int, query_lens: list[int]) -> BatchShape:
        if self.num_proposals:  # only the device knows whose they are
            return BatchShape(num_rows, self.max_seq_len)
        return BatchShape(num_rows, self.max_seq_len, tuple(n for n in query_lens if n))

    def sampled_and_scored_rows(self) -> tuple[list[int], list[int]]:
        """Indices among the replay rows: of those that yield a token, and those that are scored."""
        end = len(self.decodes) + self.num_proposals
        sampled = list(range(end))
        scored = []
        for span in self.prefills:
            # The index that the span's first row would have, if its skipped rows were there.
            origin = end - span.num_skipped
            end = origin + span.num_rows
            sampled += range(origin + span.num_unsampled, end)
            scored += [origin + offset for offset in span.scored_rows]
        return sampled, scored


def dummy_step(num_rows: int, max_seq_len: int, num_skipped: int = 0) -> Step:
    """For warm-up and capture. Its rows belong to the sink's request, so they write to no page."""
    request = Request(
        id=-1,
        token_ids=array("I"),
        params=SamplingParams(),
        num_prompt_tokens=0,
        max_num_tokens=0,
        stop_token_ids=frozenset(),
        noise_seed=0,
        replay_start=0,
        next_scored_token=0,
    )
    span = Span(request, SINK, num_rows=num_rows, num_skipped=num_skipped, num_unsampled=num_rows)
    return Step(decodes=[], prefills=[span], num_proposals=0, max_seq_len=max_seq_len)
