"""Sends one trace to a server, and sums up the replies."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from minidsv4.bench.client import Client, Reply, ServerError
from minidsv4.bench.serving.trace import Conversation, Trace, Turn


@dataclass
class Outcome:
    """Each turn of a trace is in `replies` or in `failures`."""

    seconds: float = 0.0  # from the start of the trace to the end of its last answer
    replies: list[tuple[Turn, Reply]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # their causes

    def describe_failures(self) -> str:
        return "; ".join(f"{count} × {cause}" for cause, count in Counter(self.failures).items())


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Of the requests that succeeded. Times are in seconds, and None is a figure without data."""

    load: float  # the requests a second that the trace offers
    completed: int
    failed: int
    requests_per_second: float
    output_tokens_per_second: float
    hit_rate: float | None  # cached tokens, as the server reports them, over prompt tokens
    possible_hit_rate: float | None  # if every token of an earlier prompt were a hit
    first_token_median: float | None
    first_token_p99: float | None
    gap_median: float | None
    gap_p99: float | None


def send_trace(client: Client, trace: Trace, duration: float) -> Outcome:
    """A turn is sent when it is due, but not before the previous turn's answer has ended."""
    # A server that has run for a while holds the shared histories, so their prefill is not timed.
    for history in trace.shared_histories:
        client.stream(history, max_tokens=1)

    outcome = Outcome()
    interrupted = threading.Event()
    start_time = time.perf_counter()

    def converse(conversation: Conversation) -> None:
        for turn in conversation.turns:
            if interrupted.wait(start_time + turn.due_seconds - time.perf_counter()):
                return
            try:
                prompt = conversation.token_ids[: turn.prompt_length]
                outcome.replies.append((turn, client.stream(prompt, turn.output_length)))
            except ServerError as error:
                outcome.failures.append(str(error))

    with ThreadPoolExecutor(len(trace.conversations)) as threads:
        try:
            list(threads.map(converse, trace.conversations))
        finally:
            interrupted.set()
    # If the last arrival happens to be early, the load has still lasted for the whole duration.
    outcome.seconds = max(duration, time.perf_counter() - start_time)
    return outcome


def summarize(load: float, outcome: Outcome) -> Summary:
    turns = [turn for turn, _ in outcome.replies]
    replies = [reply for _, reply in outcome.replies]
    first_token_times = [reply.chunk_times[0] - reply.send_time for reply in replies]
    gaps = [
        later - earlier
        for reply in replies
        for earlier, later in itertools.pairwise(reply.chunk_times)
    ]
    prompt_tokens = sum(turn.prompt_length for turn in turns)
    seen_tokens = sum(turn.seen_length for turn in turns)
    # Some servers leave the count out when it is 0, and others always do.
    hits = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return Summary(
        load=load,
        completed=len(replies),
        failed=len(outcome.failures),
        requests_per_second=len(replies) / outcome.seconds,
        output_tokens_per_second=sum(turn.output_length for turn in turns) / outcome.seconds,
        hit_rate=sum(hits) / prompt_tokens if hits else None,
        possible_hit_rate=seen_tokens / prompt_tokens if turns else None,
        first_token_median=_percentile(first_token_times, 50),
        first_token_p99=_percentile(first_token_times, 99),
        gap_median=_percentile(gaps, 50),
        gap_p99=_percentile(gaps, 99),
    )


def _percentile(values: list[float], percent: float) -> float | None:
    return float(np.percentile(values, percent)) if values else None
