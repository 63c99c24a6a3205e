"""The cases that are more than one call: a prefill among other requests, and a resumed history."""

import gc
import itertools
from dataclasses import dataclass

from minidsv4.bench.driver import Driver
from minidsv4.bench.results import CaseError
from minidsv4.engine.engine import Engine
from minidsv4.mem_cache.translator import Space

SETTLING_TOKENS = 4  # that a stream decodes before it counts as steady


@dataclass(frozen=True)
class Interference:
    """What a long prefill and the requests around it cost each other, in seconds."""

    max_gap: float  # between two tokens of the stream
    long_first_token: float
    short_first_token: float


def measure_interference(
    engine: Engine, stream_prompt: list[int], long_prompt: list[int], short_prompt: list[int]
) -> Interference:
    """While a stream decodes, the long prompt arrives, and one step later the short one."""
    gc.collect()  # Otherwise the garbage of earlier cases could make the longest gap.
    with Driver(engine) as driver:
        stream = driver.add(stream_prompt, max_tokens=None)
        driver.wait_for_tokens(stream, SETTLING_TOKENS)
        long_request = driver.add(long_prompt, max_tokens=1)
        driver.step()
        short_request = driver.add(short_prompt, max_tokens=1)
        driver.wait_for_tokens(long_request, 1)
        driver.wait_for_tokens(short_request, 1)
        # One more token closes the last gap, even if the stream has sat out the whole prefill.
        driver.wait_for_tokens(stream, len(stream.token_ids) + 1)
    token_times = stream.token_times[SETTLING_TOKENS - 1 :]
    return Interference(
        max_gap=max(later - earlier for earlier, later in itertools.pairwise(token_times)),
        long_first_token=long_request.first_token_seconds,
        short_first_token=short_request.first_token_seconds,
    )


def evict_window_pages(engine: Engine) -> None:
    """Take every window page and give it back, as seconds of other requests' traffic would."""
    assert not engine.busy
    assert not engine.pool.unified, "this would evict the full pages too"
    allocator = engine.cache.allocators.get(Space.WINDOW)
    if allocator is None:
        raise CaseError("the model has no window pages to evict")
    pages = [allocator.allocate() for _ in range(allocator.num_available)]
    for page in pages:
        allocator.release(page)
