"""What a request gets depends on nothing but itself and the replay mode.

Lengths, chunks, page sizes, prefix hits, callers, priorities, aborts and speculation are random.
V4.1 is checked against the reference model, and the other models against their own plain run.
To try more seeds, set MINIDSV4_SEEDS to a count and pass --all-cases.
"""

import os
import random
from collections import Counter
from unittest import mock

import pytest
from helpers.checkpoints import DRAFT_BLOCK, random_tokens
from helpers.engines import (
    CPU,
    CUDA_TORCH,
    FLASHINFER,
    MODES,
    PADDED,
    TRITON,
    engine_with,
    evict_windows,
    rows_limit,
)
from helpers.jobs import Job
from helpers.oracles import assert_near_plain, assert_plain, assert_reference
from helpers.probes import watch

# A selection near a tie can flip with the order of a sum. These two seeds have one within 1e-5.
SEEDS = [seed for seed in range(int(os.environ.get("MINIDSV4_SEEDS", 30))) if seed not in (5, 18)]
CASES = [
    (PADDED if seed % 4 == 2 else CPU).param(
        "llama" if seed % 7 == 6 else "v41", MODES[seed % 3], seed
    )
    for seed in SEEDS
]
# These stay 2e-4 from any tie, and turn on speculation, overlap and the prefix cache.
CASES += [
    TRITON.param("v41", mode, seed)
    for mode, seed in [("off", 324), ("bounded", 469), ("exact", 74)]
]
CASES += [CUDA_TORCH.param("v41", "bounded", 358)]
OTHERS = ["v4", "static", "unified", "v4-128"]
CASES += [
    (PADDED if seed % 3 == 0 else CPU).param(OTHERS[seed % 4], MODES[seed // 4 % 2], seed)
    for seed in SEEDS
    if seed < 20 or "MINIDSV4_SEEDS" in os.environ
]
CASES += [
    target.param(pool, "bounded", 469)
    for target in (TRITON, CUDA_TORCH)
    for pool in [*OTHERS, "llama"]
]


def random_jobs(rng, crowded, start):
    """`crowded` jobs are short and grow side by side, so that they preempt each other."""

    def tokens(most):
        return rng.choices(range(512), k=rng.randint(1, most))

    jobs = []
    stems = [tokens(20) + tokens(40) for _ in range(2)]
    for _ in range(rng.randint(4, 6)):
        stem = rng.choice(stems)
        arrives = rng.choice([0, rng.randrange(3 if crowded else 25)])
        prompt = rng.choice(
            [stem, stem + tokens(20), stem[: rng.randrange(len(stem))] + tokens(12)]
        )
        prompt = prompt[: rng.randint(3, 20)] if crowded else prompt
        stems.append(prompt[:60])
        seeded = dict(temperature=rng.choice([0.3, 1.0]), seed=rng.getrandbits(64))
        params = rng.choice(
            [{}, {}, seeded, seeded | dict(top_k=40, top_p=0.9, min_p=0.01)]
        ) | dict(
            prompt_logprobs_from=rng.choice([None, None, None, rng.randint(1, len(prompt))]),
            stop_token_ids=rng.choice([[], tokens(60)]),
            aborts=rng.choice([None, None, None, arrives + rng.randrange(8)]),
        )
        jobs.append(
            Job(start + prompt, 20 if crowded else rng.randint(0, 16), arrives=arrives, **params)
        )
    return jobs


def random_options(rng, jobs, crowded, pool):
    page = rng.choice({"v4": [4, 8, 12, 16], "v4-128": [128]}.get(pool, [2, 4, 6, 8, 16]))
    least = -(-max(len(job.prompt) + job.params.max_tokens + 1 for job in jobs) // page)
    return dict(
        block_size=page,
        kv_cache_tokens=page
        * (least if crowded else rng.choice([least, least + rng.randrange(least), 4 * least])),
        max_num_seqs=6 if crowded else rng.randint(1, 6),
        max_num_batched_tokens=rng.choice([rng.randint(3, 12), rng.randint(13, 40), 64]),
        enable_prefix_caching=rng.random() < 0.75,
        overlap=rng.random() < 0.6,
        proposals=rng.choice([0, 0, None, DRAFT_BLOCK, rng.randint(1, DRAFT_BLOCK)]),
    )


def case(pool, seed):
    rng = random.Random(seed)
    crowded = seed % 5 == 0
    jobs = random_jobs(rng, crowded, random_tokens(112, seed) if pool == "v4-128" else [])
    options = random_options(rng, jobs, crowded, pool)
    for job in jobs:
        job.caller = rng.choice([None, "batch", "batch"])
        job.params = job.params.model_copy(update=dict(priority=rng.choice([0, 0, 0, 1])))
    return jobs, options


@pytest.mark.parametrize(("target", "pool", "mode", "seed"), CASES)
@pytest.mark.sample(
    "v41-off-9",
    "v41-exact-8",
    "v41-bounded-10",
    "v41-bounded-4",
    "llama",
    "static",
    "unified",
    "v4-bounded-4",
    "v4-128-bounded-7",
)
def test_any_schedule_gives_the_same_answers(target, pool, mode, seed):
    jobs, options = case(pool, seed)
    check = assert_reference if pool == "v41" else assert_plain
    check(engine_with(pool, target, decoder_replay=mode, **options), *jobs)


def conversations(rng):
    """A long history, then turns that branch from it, from callers that may ask for siblings."""
    history = rng.choices(range(512), k=rng.randint(90, 100))
    jobs = [Job(history, 1), Job(rng.choices(range(512), k=3), 12, arrives=rng.randrange(3))]
    arrives = 4
    for caller in "ab":
        arrives += rng.randint(1, 3)
        prompt = history[: rng.randint(85, 100)] + rng.choices(range(512), k=rng.randint(1, 12))
        priority = rng.choice([0, 0, -1])
        for _ in range(rng.randint(2, 3)):
            params = dict(temperature=1.0, seed=rng.getrandbits(64), priority=priority)
            aborts = rng.choice([None, None, None, arrives + rng.randint(1, 4)])
            jobs.append(Job(prompt, 4, arrives=arrives, aborts=aborts, caller=caller, **params))
    return jobs


TRAFFIC = [
    ("v41", "bounded", 0),
    ("v41", "exact", 1),
    ("v41", "off", 2),
    ("v4", "bounded", 3),
    ("unified", "bounded", 4),
]
TRAFFIC += [
    (*TRAFFIC[seed % 5][:2], seed) for seed in range(5, int(os.environ.get("MINIDSV4_SEEDS", 0)))
]


@pytest.mark.parametrize(("pool", "mode", "seed"), TRAFFIC)
@pytest.mark.sample("exact", "v4-", "unified")
def test_rebuilds_siblings_and_shared_steps_give_the_same_answers(pool, mode, seed):
    rng = random.Random(seed)
    jobs = conversations(rng)
    max_rows = rng.randint(40, 64)
    engine = engine_with(
        pool,
        PADDED if seed % 5 == 0 else CPU,
        decoder_replay=mode,
        max_num_seqs=rng.randint(3, 4),
        max_num_batched_tokens=max_rows,
        proposals=rng.choice([0, 3]),
        overlap=rng.random() < 0.7,
    )
    seen = Counter()

    def note(step):
        prefills = step.prefills if step else []
        seen["rebuild"] += any(span.num_rebuilding for span in prefills)
        seen["sibling"] += any(span.num_rows <= 4 for span in prefills if span in step.admitted)
        seen["shared"] += len({span.request.caller for span in prefills}) > 1

    def evict(step):
        evict_windows(engine, lambda: step == 4 or rng.random() < 0.03)

    check = assert_reference if pool == "v41" else assert_plain
    with (
        mock.patch.object(engine.scheduler, "step_limit", rows_limit(32, max_rows)),
        watch(engine.scheduler, "schedule", note),
    ):
        check(engine, *jobs, after_step=evict)
    assert seed >= 5 or min(seen.values()) > 0, seen


@pytest.mark.parametrize(
    ("target", "pool"),
    [target.param(pool) for target in (TRITON, FLASHINFER) for pool in ["v41", *OTHERS, "llama"]],
)
def test_any_schedule_stays_near_the_plain_run_in_bfloat16(target, pool):
    jobs, options = case(pool, 469)
    assert_near_plain(
        engine_with(pool, target, dtype="bfloat16", kv_cache_dtype="bfloat16", **options), *jobs
    )


def wrong_scale(attend):
    return lambda q, *args: attend(q * 1.1, *args)


def dropped_sink(attend):
    return lambda *args: attend(*args[:-1], args[-1] - 1e4)


@pytest.mark.parametrize(
    ("pool", "fault"),
    [(pool, fault) for pool in ("v41", "v4", "static") for fault in (wrong_scale, dropped_sink)]
    + [("llama", wrong_scale)],
)
def test_the_bfloat16_check_notices_a_fault(monkeypatch, pool, fault):
    jobs = [Job(random_tokens(20, seed), 2, prompt_logprobs_from=1) for seed in (1, 2)]
    engine = engine_with(pool, dtype="bfloat16", kv_cache_dtype="bfloat16")
    assert_near_plain(engine, *jobs)

    backend = engine.model.layers[0].attn.backend
    for name in ("sparse_mla", "grouped_query"):
        monkeypatch.setattr(backend, name, fault(getattr(backend, name)))
    with pytest.raises(AssertionError, match="too far from float32"):
        assert_near_plain(engine, *jobs)
