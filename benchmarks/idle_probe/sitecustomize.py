"""Loaded into the engine's process by serve_load.py: profiles DSpark steps of 64 requests."""

import sys

NUM_REQUESTS = 64
FIRST_STEP = 5
NUM_STEPS = 40

if "minidsv4.server.worker" in sys.orig_argv:
    import torch
    from profile_step import kernels_of, time_by_kernel

    from minidsv4.engine.engine import Engine
    from minidsv4.engine.outputs import Output

    unwatched_step = Engine.step
    steps_at_full_load = 0
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def report() -> None:
        kernels = kernels_of(profile)
        # Starting the profiler stalls the host, so the first quarter is left out.
        spent = time_by_kernel(kernels[len(kernels) // 4 :])
        step_ms = spent.total() / (NUM_STEPS * 3 / 4) / 1e3
        idle = spent["(idle)"] / spent.total()
        print(f"GPU idle: {idle:.2%} of {step_ms:.1f} ms a step", flush=True)

    def step(engine: Engine) -> list[Output]:
        global steps_at_full_load
        running = engine.scheduler.running
        num_decoding = sum(len(r.token_ids) > r.num_prompt_tokens for r in running)
        if steps_at_full_load or num_decoding == NUM_REQUESTS:
            steps_at_full_load += 1
        if steps_at_full_load == 1 and engine.budget:
            engine.budget.fixed = 2  # left alone, it would stop drafting for random weights
        elif steps_at_full_load == FIRST_STEP:
            profile.start()
        elif steps_at_full_load == FIRST_STEP + NUM_STEPS:
            profile.stop()
            report()
        return unwatched_step(engine)

    Engine.step = step
