"""Start-up: size the pool, warm the kernels up, capture the graphs and time them."""

from dataclasses import replace

import torch
from tqdm import tqdm

from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.capacity import Load, choose_room, probe_pool, spare_bytes
from minidsv4.engine.graphs import CudaRecorder, sizes_up_to
from minidsv4.engine.loading import Loaded
from minidsv4.engine.runner import Runner
from minidsv4.engine.sampler import Sampler
from minidsv4.engine.state import DeviceState
from minidsv4.kernels.sampling import choose
from minidsv4.speculative.budget import RowBudget

CPU_TIMED_SIZES = (1, 2, 4, 6, 16, 64)


def build_runner(
    options: EngineOptions,
    loaded: Loaded,
    load: Load,
    device: torch.device,
    ranks: TensorParallelGroup,
) -> tuple[Runner, int]:
    """Also gives the longest context that its pool holds."""
    model, drafter, gpu = loaded.model, loaded.drafter, device.type == "cuda"
    probe = probe_pool(options, loaded, load, device)
    state = DeviceState(probe.translator, model.history, loaded.config.vocab_size, ranks)
    sampler = Sampler(model, state)
    if gpu:
        torch.cuda.empty_cache()
        warm_up(Runner(model, drafter, probe, state, sampler), load)
    room = choose_room(options, load, probe, ranks.min(spare_bytes(options, device)))
    runner = Runner(
        model, drafter, loaded.pool(replace(probe.layout, pages=room.pages)), state, sampler
    )
    if gpu and not options.enforce_eager:
        runner.capture(CudaRecorder(), load.rows, load.requests, options.decoder_replay != "off")
    return runner, room.tokens


def warm_up(runner: Runner, load: Load) -> None:
    """Kernels vary with the power of two above the row count alone, so nothing compiles after this."""
    sizes = sorted(
        {min(1 << n, load.rows) for n in range(load.rows.bit_length() + 1)}, reverse=True
    )
    for size in tqdm(
        sizes,
        desc="Warming up (the first start compiles the kernels)",
        delay=1,
        disable=runner.quiet,
    ):
        runner.rehearse(size)
        x, line, position = (part[: load.requests] for part in runner.whole(size, runner.longest))
        chosen = choose(
            runner.model.logits(x),
            runner.sampler.temperature[line],
            runner.sampler.key[line],
            position,
        )
        if runner.drafter:
            runner.draft(min(size, load.requests))
    runner.rehearse(0)
    runner.state.accept(chosen, 1, load.block + 1)


def build_budget(options: EngineOptions, runner: Runner, load: Load) -> RowBudget | None:
    if not runner.drafter:
        return None
    budget = RowBudget(load.block, options.num_speculative_tokens)
    if not budget.fixed:

        def sizes(largest: int) -> list[int]:
            return [
                size
                for size in sizes_up_to(largest)
                if runner.wholes.sizes or size in CPU_TIMED_SIZES
            ]

        rows = sizes(min(load.rows, load.requests * (load.block + 1)))
        budget.step_seconds = {
            size: runner.seconds(lambda n: runner.whole(n, n), size) for size in rows
        }
        budget.draft_seconds = {
            size: runner.seconds(runner.draft, size) for size in sizes(load.requests)
        }
        for name in ("step_seconds", "draft_seconds"):
            setattr(
                budget,
                name,
                runner.state.ranks.broadcast_message(getattr(budget, name), dict[int, float]),
            )
    return budget
