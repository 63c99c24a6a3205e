"""Dummy steps at start-up: to compile the kernels, to capture the graphs, and to time them."""

from collections.abc import Callable

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.graphs import Recorder, graph_shape, graph_sizes
from minidsv4.engine.runner import ModelRunner
from minidsv4.engine.stages import Stages
from minidsv4.engine.startup.capacity import Capacity
from minidsv4.engine.startup.timing import time_on_device, time_step
from minidsv4.engine.step import Step, dummy_step
from minidsv4.progress import ProgressBar
from minidsv4.speculative.budget import RowBudget, StepTimes

EAGER_TIMED_SIZES = (1, 2, 4, 6, 16, 64)  # without graphs each size takes long, so time only a few
TIMED_EXPERTS = 4


def compile_kernels(stages: Stages, capacity: Capacity) -> None:
    """Kernels vary only with the power of two above the row count, so none compiles after this."""
    powers_of_two = (1 << n for n in range(capacity.max_rows.bit_length() + 1))
    sizes = sorted({min(size, capacity.max_rows) for size in powers_of_two}, reverse=True)
    description = "Warming up (the first start compiles the kernels)"
    max_seq_len = stages.state.max_seq_len
    # The largest eager step shows how much memory a step needs. The others are the graphs' shapes.
    steps = [dummy_step(size, graph_shape(size, max_seq_len).max_seq_len) for size in sizes]
    if steps[0].max_seq_len < max_seq_len:
        steps.insert(0, dummy_step(capacity.max_rows, max_seq_len))
    for step in ProgressBar(steps, desc=description, disable=stages.tp.rank > 0):
        stages.state.load(step)
        final = stages.whole(step.shape, step.uses_replay_batch)

        num_requests = min(step.num_rows, capacity.max_requests)
        token_ids = stages.sampler.warm_up(final.select(slice(num_requests)))
        if stages.drafter:
            stages.draft(num_requests)

    step = dummy_step(2, max_seq_len, num_skipped=1)  # the cut layer has other kernels then
    stages.state.load(step)
    ModelRunner(stages).run_model(step)

    stages.state.load(dummy_step(0, max_seq_len))  # no rows, so the sink's `num_computed` stays 0
    stages.state.accept(token_ids, num_spans=1, max_sampled=capacity.draft_block_size + 1)


def capture_graphs(
    runner: ModelRunner, record: Recorder, max_rows: int, max_requests: int, replay_enabled: bool
) -> None:
    """The largest come first, so that the smaller ones fit into their memory."""
    graphs = runner.graphs
    max_seq_len = runner.stages.state.max_seq_len
    jobs = []
    for size in reversed(graph_sizes(max_rows)):
        jobs.append((graphs.capture, dummy_step(size, max_seq_len)))
        if replay_enabled:  # one skipped row makes a step use a replay batch
            jobs.append((graphs.capture, dummy_step(size, max_seq_len, num_skipped=1)))
    if runner.stages.drafter:
        for size in reversed(graph_sizes(max_requests)):
            jobs.append((graphs.capture_draft, dummy_step(size, max_seq_len)))
    quiet = runner.stages.tp.rank > 0
    for capture, step in ProgressBar(jobs, desc="Capturing graphs", disable=quiet):
        capture(step, record)


def create_budget(
    options: EngineOptions, runner: ModelRunner, capacity: Capacity
) -> RowBudget | None:
    if not runner.stages.drafter:
        return None
    block_size = capacity.draft_block_size
    if options.num_speculative_tokens:
        return RowBudget(block_size, fixed=options.num_speculative_tokens)

    def time_sizes(run: Callable[[Step], object], largest: int) -> dict[int, float]:
        sizes = graph_sizes(largest)
        if not runner.graphs.whole.sizes:
            sizes = [size for size in sizes if size in EAGER_TIMED_SIZES]
        return {size: time_step(runner, run, dummy_step(size, size)) for size in sizes}

    max_verified = min(capacity.max_rows, capacity.max_requests * (block_size + 1))
    times = StepTimes(
        verify=time_sizes(runner.run_model, max_verified),
        draft=time_sizes(lambda step: runner.run_drafter(step.num_rows), capacity.max_requests),
        miss=_miss_seconds(runner),
    )
    return RowBudget(block_size, times=times)


def _miss_seconds(runner: ModelRunner) -> float:
    """Dummy steps miss no expert, so the link is timed by itself. Ranks copy side by side."""
    cache = runner.stages.expert_cache
    if not cache or not len(cache.host):
        return 0.0
    experts = cache.host[:TIMED_EXPERTS]
    seconds = time_on_device(runner, lambda: experts.to(runner.stages.state.device, copy=True))
    return seconds / len(experts) / runner.stages.tp.world_size
