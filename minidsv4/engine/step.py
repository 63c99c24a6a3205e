"""The host's plan for one step."""

from dataclasses import dataclass
from functools import cached_property

from minidsv4.engine.request import Request


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one request. They start at its length on the device, which the host may not know."""

    request: Request
    line: int
    rows: int = 1  # for a decode, before the device adds proposals
    skipped: int = 0  # how many of the first rows lie before the replay start
    sampled: int = 1  # how many of the last rows yield a token
    scored: range = range(0)  # the rows whose next token's logprob is wanted
    most: int = 1  # the length grows by at most this


@dataclass(frozen=True)
class Step:
    decodes: list[Span]
    prefills: list[Span]
    proposals: int  # rows that the decodes share out on the device
    longest: int  # no row's context is longer
    admitted: list[Request]
    new_pages: list[tuple[int, int, int, int]]  # (space, line, index, page)

    @cached_property
    def spans(self) -> list[Span]:
        return self.decodes + self.prefills

    @cached_property
    def rows(self) -> int:
        return self.proposals + sum(span.rows for span in self.spans)

    @cached_property
    def replay_rows(self) -> int:
        return self.rows - sum(span.skipped for span in self.prefills)

    @property
    def uses_replay_batch(self) -> bool:
        """The one replay decision. The later layers, the cut's KV write, DSpark and the graphs only read it."""
        return self.replay_rows < self.rows

    def wanted_rows(self) -> tuple[list[int], list[int]]:
        """Among the replay rows: those that yield a token, and those whose next token is scored."""
        end = len(self.decodes) + self.proposals
        sampled, scored = list(range(end)), []
        for span in self.prefills:
            end += span.rows - span.skipped
            sampled += range(end - span.sampled, end)
            scored += [end - span.rows + row for row in span.scored]
        return sampled, scored
