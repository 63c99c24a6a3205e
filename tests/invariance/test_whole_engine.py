"""Under `batch_invariant`, a request's answer is that of the request alone, bit for bit."""

import gc

import pytest
import torch
from helpers.jobs import run
from schedules import (
    MODELS,
    RandomSchedule,
    first_difference,
    make_jobs,
    run_alone,
    set_replay,
    start_engine,
    with_params,
)

from minidsv4 import LLM, SamplingParams
from minidsv4.mem_cache.translator import Space

EVENTS = [
    "graph step",
    "eager step",
    "replay batch",
    "chunk beside decodes",
    "crowd",
    "trace beside others",
    "prefix hit",
    "preempted decode",
    "decodes rerun as a prefill",
]


class Comparison:
    """Gathers every difference, since which kinds of run differ says much about the cause."""

    def __init__(self, jobs):
        self.jobs = jobs
        self.differences = []

    def generated(self, name, results, expected):
        for index, result in results:
            self._compare(name, index, expected, result.tokens, result.logprobs)

    def scored(self, name, results, expected):
        for index, result in results:
            self._compare(name, index, expected, expected[index].tokens, result.prompt_logprobs)

    def _compare(self, name, index, expected, tokens, logprobs):
        difference = first_difference(self.jobs[index], expected[index], tokens, logprobs)
        if difference and f"{name}: {difference}" not in self.differences:
            self.differences.append(f"{name}: {difference}")


def scoring_jobs(jobs, results):
    """Each prompt with its answer, of which the logprobs are wanted."""
    no_output = dict(max_tokens=0, min_tokens=0)
    return [
        with_params(
            job, job.prompt + result.tokens, prompt_logprobs_from=len(job.prompt), **no_output
        )
        for job, result in zip(jobs, results, strict=True)
    ]


def missing_events(engine, schedule):
    """What the schedules should have led to, and did not."""
    events = list(EVENTS)
    if Space.WINDOW in engine.cache.allocators:
        events.append("rebuilt window")
    if engine.budget:
        events += ["accepted proposal", "rejected proposal", "decodes without proposals"]
    return [event for event in events if not schedule.events[event]]


# One test does it all for a model, because starting an engine takes most of the time.
@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_any_schedule_gives_the_bits_of_the_request_alone(model, tmp_path):
    engine = start_engine(model, tmp_path)
    assert engine.options.dtype == "bfloat16"
    jobs = make_jobs(engine)
    comparison = Comparison(jobs)
    schedule = RandomSchedule(engine, seed=0)

    bounded = run_alone(engine, jobs)
    comparison.generated("replay bounded", schedule.run(jobs), bounded)
    scored = schedule.run(scoring_jobs(jobs, bounded), num_crowd=0)
    comparison.scored("scored under replay bounded", scored, bounded)

    set_replay(engine, "off")
    exact = run_alone(engine, jobs)
    for mode in ("off", "exact"):
        set_replay(engine, mode)
        comparison.generated(f"replay {mode}", schedule.run(jobs), exact)
        scored = schedule.run(scoring_jobs(jobs, exact), num_crowd=0)
        comparison.scored(f"scored under replay {mode}", scored, exact)
    print(dict(schedule.events), "step sizes:", len(schedule.step_sizes))
    assert len(schedule.step_sizes) > 30
    missing = missing_events(engine, schedule)
    # Only V4.1 has layers after its cut.
    is_replay_exact = engine.config.model_type != "deepseek_v41"

    del engine, schedule
    gc.collect()
    torch.cuda.empty_cache()
    other_limits = dict(kv_cache_tokens=24576, max_num_seqs=8, max_num_batched_tokens=512)
    restarted = start_engine(model, tmp_path, speculative="off", **other_limits)
    comparison.generated("restarted", enumerate(run(restarted, *jobs)), bounded)
    assert not comparison.differences, "\n".join(comparison.differences)
    assert not missing
    assert ([r.logprobs for r in bounded] == [r.logprobs for r in exact]) == is_replay_exact


@pytest.mark.gpu
@pytest.mark.parametrize(("num_ranks", "expert_cache_gib"), [(1, None), (2, 1e-3)])
def test_choices_and_scores_through_the_library(num_ranks, expert_cache_gib):
    """Under gloo, ranks can share one GPU."""
    limits = dict(kv_cache_tokens=8192, max_num_seqs=48, max_num_batched_tokens=4096)
    ranks = dict(tensor_parallel_size=num_ranks, distributed_backend="gloo", enforce_eager=True)
    limits["expert_cache_gib"] = expert_cache_gib
    prompts = [f"Tell me a story about {count} foxes. " * count for count in (1, 3, 10, 70)]
    sampling = dict(seed=1, temperature=1, max_tokens=12, logprobs=3)
    with LLM(batch_invariant=True, decoder_replay="exact", **limits, **ranks) as llm:
        alone = [llm.generate(prompt, SamplingParams(**sampling))[0] for prompt in prompts]
        together = llm.generate(prompts, SamplingParams(n=8, **sampling))
        for answer, first_choice in zip(alone, together[::8], strict=True):
            assert answer.token_ids == first_choice.token_ids
            assert answer.logprobs == first_choice.logprobs

        for answer in together[3::8]:
            scoring = SamplingParams(max_tokens=0, prompt_logprobs_from=1, logprobs=3)
            llm.reset_prefix_cache()
            (scored,) = llm.generate(answer.prompt_token_ids + answer.token_ids, scoring)
            assert scored.prompt_logprobs[-len(answer.token_ids) :] == answer.logprobs
