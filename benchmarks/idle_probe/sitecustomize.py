"""Loaded into the engine's process by serve_load.py: profiles 30 DSpark steps once 64 requests are decoding."""

import sys

if "minidsv4.server.worker" in sys.orig_argv:
    import torch
    from profile_step import kernels_of, shares

    from minidsv4.engine.engine import Engine
    from minidsv4.engine.request import Output

    plain_step, steps = Engine.step, 0
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def step(engine: Engine) -> list[Output]:
        global steps
        if (
            steps
            or sum(
                len(request.tokens) > request.prompt_length for request in engine.scheduler.running
            )
            == 64
        ):
            steps += 1
        if steps == 1 and engine.budget:
            engine.budget.fixed = 2  # left alone, it would stop drafting for random weights
        elif steps == 5:
            profile.start()
        elif steps == 45:
            profile.stop()
            kernels = kernels_of(profile)
            spent = shares(kernels[len(kernels) // 4 :])  # starting the profiler stalls the host
            print(
                f"GPU idle: {spent['(idle)'] / spent.total():.2%} of {spent.total() / 30e3:.1f} ms a step",
                flush=True,
            )
        return plain_step(engine)

    Engine.step = step
