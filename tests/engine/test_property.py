"""What a request gets depends on nothing but itself and the replay mode.

Lengths, chunks, page sizes, prefix hits, preemptions, aborts and speculation are random. V4.1 is
checked against the reference model, and the other models against their own plain run.
Set MINIDSV4_SEEDS to a count to try more seeds than CI does.
"""

import os
import random

import pytest
from helpers.checkpoints import DRAFT_BLOCK, random_tokens
from helpers.engines import CPU, CUDA_TORCH, FLASHINFER, MODES, PADDED, TRITON, engine_with
from helpers.jobs import Job
from helpers.oracles import assert_near_plain, assert_plain, assert_reference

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
    return jobs, random_options(rng, jobs, crowded, pool)


@pytest.mark.parametrize(("target", "pool", "mode", "seed"), CASES)
def test_any_schedule_gives_the_same_answers(target, pool, mode, seed):
    jobs, options = case(pool, seed)
    check = assert_reference if pool == "v41" else assert_plain
    check(engine_with(pool, target, decoder_replay=mode, **options), *jobs)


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
