"""What a request gets depends on nothing but itself and the replay mode.

Set MINIDSV4_SEEDS to a count to try more seeds than CI does.
"""

import os
import random

import pytest
from helpers import CPU, CUDA_TORCH, MODES, PADDED, QUICK, TRITON, B, Job, assert_plain, engine_for, tiny_llama

# A selection near a tie can flip with the order of a sum. These two seeds have one within 1e-5.
SEEDS = [seed for seed in range(int(os.environ.get("MINIDSV4_SEEDS", 30))) if seed not in (5, 18)]
CASES = [
    (PADDED if seed % 4 == 2 else CPU).param("llama" if seed % 7 == 6 else "deepseek", MODES[seed % 3], seed)
    for seed in SEEDS
]
# These stay 2e-4 from any tie, and turn on speculation, overlap and the prefix cache.
CASES += [TRITON.param("deepseek", mode, seed) for mode, seed in [("off", 324), ("bounded", 469), ("exact", 74)]]
CASES += [CUDA_TORCH.param("deepseek", "bounded", 358)]


def random_jobs(rng, crowded):
    """`crowded` jobs are short and grow side by side, so that they preempt each other."""

    def tokens(most):
        return rng.choices(range(512), k=rng.randint(1, most))

    jobs, stems = [], [tokens(20) + tokens(40) for _ in range(2)]
    for _ in range(rng.randint(4, 6)):
        stem, arrives = rng.choice(stems), rng.choice([0, rng.randrange(3 if crowded else 25)])
        prompt = rng.choice([stem, stem + tokens(20), stem[: rng.randrange(len(stem))] + tokens(12)])
        prompt = prompt[: rng.randint(3, 20)] if crowded else prompt
        stems.append(prompt[:60])
        seeded = dict(temperature=rng.choice([0.3, 1.0]), seed=rng.getrandbits(64))
        params = rng.choice([{}, {}, seeded, seeded | dict(top_k=40, top_p=0.9, min_p=0.01)]) | dict(
            prompt_logprobs_from=rng.choice([None, None, None, rng.randint(1, len(prompt))]),
            stop_token_ids=rng.choice([[], tokens(60)]),
            aborts=rng.choice([None, None, None, arrives + rng.randrange(8)]),
        )
        jobs.append(Job(prompt, 20 if crowded else rng.randint(0, 16), arrives=arrives, **params))
    return jobs


def random_options(rng, jobs, crowded):
    page = rng.choice([2, 4, 6, 8, 16])
    least = -(-max(len(job.prompt) + job.params.max_tokens + 1 for job in jobs) // page)
    return dict(
        block_size=page,
        kv_cache_tokens=page * (least if crowded else rng.choice([least, least + rng.randrange(least), 4 * least])),
        max_num_seqs=6 if crowded else rng.randint(1, 6),
        max_num_batched_tokens=rng.choice([rng.randint(3, 12), rng.randint(13, 40), 64]),
        enable_prefix_caching=rng.random() < 0.75,
        overlap=rng.random() < 0.6,
        proposals=rng.choice([0, 0, None, B, rng.randint(1, B)]),
    )


@pytest.mark.parametrize(("target", "model", "mode", "seed"), CASES)
def test_any_schedule_gives_the_plain_run(target, model, mode, seed):
    rng, crowded = random.Random(seed), seed % 5 == 0
    jobs = random_jobs(rng, crowded)
    options = random_options(rng, jobs, crowded) | (dict(proposals=0) if model == "llama" else {})
    assert_plain(engine_for(tiny_llama() if model == "llama" else QUICK, target, decoder_replay=mode, **options), *jobs)
