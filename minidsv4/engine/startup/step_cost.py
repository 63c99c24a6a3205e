"""Times prefill steps at start-up, so that the scheduler can size chunks without reading a clock.

Dummy steps would not do: the sink's request has no pages, so attention and the indexer would read
nothing. These steps run a real request, on pages that nobody owns yet.
"""

import logging
import random
from array import array

import torch

from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.chunking import StepCost, StepLimit
from minidsv4.engine.request import Request
from minidsv4.engine.runner import ModelRunner
from minidsv4.engine.startup.capacity import Capacity
from minidsv4.engine.startup.timing import time_step
from minidsv4.engine.step import Span, Step
from minidsv4.kernels.sizes import cdiv
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.translator import SINK, PageUpdate, Space

log = logging.getLogger(__name__)

SIZE_FACTOR = 4  # between two timed sizes
LONG_STEP_SECONDS = 0.15  # after a step that takes this long, no larger one is timed
MAX_REPLAY_ROWS = 512  # that are timed
CONTEXT_PER_ROW = 32  # the context's cost is timed with so many earlier positions for each row
REQUEST_INDEX = SINK + 1


def create_step_limit(
    options: EngineOptions, runner: ModelRunner, capacity: Capacity
) -> StepLimit | None:
    """On a CPU or with an expert cache, there is a limit only if the user sets a target.

    Timing a CPU would take long. With the cache, a short chunk takes nearly as long as a full one.
    """
    is_slow = runner.stages.state.device.type == "cpu" or runner.stages.expert_cache
    if options.target_step_ms is None and is_slow:
        return None
    target_seconds = options.target_step_ms / 1000 if options.target_step_ms else None
    replay_enabled = options.decoder_replay != "off"
    # Time grows with rows only beyond the size at which every expert is copied.
    long_seconds = target_seconds if runner.stages.expert_cache else None
    cost = measure_step_cost(runner, capacity, replay_enabled, long_seconds or LONG_STEP_SECONDS)
    limit = StepLimit(cost, capacity.max_rows, target_seconds)
    log.info(
        f"prefills are cut to steps of {limit.target_seconds * 1000:.0f} ms while others decode"
    )
    return limit


@torch.no_grad()
def measure_step_cost(
    runner: ModelRunner,
    capacity: Capacity,
    replay_enabled: bool,
    long_seconds: float = LONG_STEP_SECONDS,
) -> StepCost:
    pool = runner.stages.pool
    vocab_size = runner.stages.sampler.vocab_size
    token_ids = array("I", random.Random(0).choices(range(vocab_size), k=capacity.max_rows))

    def seconds(num_rows: int, start: int = 0, all_replay: bool = False) -> float:
        num_skipped = num_rows - 1 if replay_enabled and not all_replay else 0
        step = _prefill_step(pool, token_ids[:num_rows], start, num_skipped)
        return time_step(runner, runner.run_model, step)

    sizes = [capacity.max_rows]
    while sizes[0] >= SIZE_FACTOR:
        sizes.insert(0, sizes[0] // SIZE_FACTOR)
    by_rows = {}
    by_replay_rows = {1: 0.0}
    for size in sizes:
        by_rows[size] = seconds(size)
        if replay_enabled and 1 < size <= MAX_REPLAY_ROWS:
            by_replay_rows[size] = max(0, seconds(size, all_replay=True) - by_rows[size])
        if by_rows[size] > long_seconds:
            break

    # The chunks that get cut are nearest to the second largest size. One that fills no page would
    # leave unwritten entries in its context.
    num_rows = min((size for size in list(by_rows)[-2:] if size >= pool.page_size), default=0)
    start = min(CONTEXT_PER_ROW * num_rows, capacity.max_model_len - num_rows)
    if start <= 0:
        return StepCost(by_rows, by_replay_rows)
    context_seconds = max(0, seconds(num_rows, start) - by_rows[num_rows])
    return StepCost(by_rows, by_replay_rows, context=context_seconds / (num_rows * start))


def _prefill_step(
    pool: BaseSWAKVPool, token_ids: "array[int]", start: int, num_skipped: int
) -> Step:
    """A chunk at `start`, whose page table repeats the few pages that the chunk itself fills.

    So a context of any length has real entries, without having been computed.
    """
    num_rows = len(token_ids)
    end = start + num_rows
    request = Request(
        id=-1,
        token_ids=(token_ids * cdiv(end, num_rows))[:end],
        params=SamplingParams(),
        num_prompt_tokens=end,
        max_num_tokens=end,
        stop_token_ids=frozenset(),
        noise_seed=0,
        replay_start=start + num_skipped,
        next_scored_token=end,
        num_computed_tokens=start,
    )
    page_updates = []
    for space in Space:
        if pool.buffers[space]:
            period = min(max(1, num_rows // pool.page_size), pool.layout.num_pages[space])
            pages = tuple(SINK + 1 + i % period for i in range(cdiv(end, pool.page_size)))
            page_updates.append(PageUpdate(space, REQUEST_INDEX, 0, pages))
    span = Span(
        request, REQUEST_INDEX, num_rows=num_rows, num_skipped=num_skipped, num_unsampled=num_rows
    )
    return Step(
        decodes=[],
        prefills=[span],
        num_proposals=0,
        max_seq_len=end,
        admitted=[span],
        page_updates=page_updates,
    )
