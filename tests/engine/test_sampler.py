"""The Gumbel rule, the filters and seeds."""

import itertools
import math

import pytest
import torch
from helpers.checkpoints import IDS, VOCABULARY
from helpers.engines import CPU, TRITON, engine_for
from helpers.jobs import Job, run
from helpers.oracles import assert_close, plain
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from minidsv4.engine.sampling.sampler import apply_filters
from minidsv4.kernels.ops.sampling import gumbel_sample

LOGITS = torch.tensor([2.0, 1.5, 1.0, 0.0, -1.0, -2.0, -math.inf])
COUNTING = torch.arange(100_000)
CONSTANT = torch.full_like(COUNTING, 7)


def draws(temperature, key, position):
    return gumbel_sample(
        LOGITS.expand(len(key), -1), torch.full((len(key),), temperature), key, position
    )


def assert_distributed(samples, chances):
    """Each count is within 4.5 standard deviations of its mean."""
    mean = len(samples) * chances
    assert (
        (samples.bincount(minlength=len(chances)) - mean).abs()
        <= 4.5 * (mean * (1 - chances)).sqrt()
    ).all()


@pytest.mark.parametrize("temperature", [0.7, 1.0, 3.0])
@pytest.mark.parametrize(
    ("key", "position"),
    [(COUNTING, CONSTANT), (COUNTING << 32, CONSTANT), (CONSTANT, COUNTING)],
    ids=["low key bits", "high key bits", "positions"],
)
def test_draws_follow_the_softmax_independently(temperature, key, position):
    tokens = draws(temperature, key, position)
    chances = (LOGITS / temperature).softmax(0)
    assert_distributed(tokens, chances)
    if temperature > 1:  # where no pair is rare
        assert_distributed(
            tokens[0::2] * len(LOGITS) + tokens[1::2], chances.outer(chances).flatten()
        )


def test_temperature_zero_is_greedy_beside_rows_that_sample():
    tokens = gumbel_sample(
        LOGITS.expand(200, -1), torch.tensor([0.0, 5.0]).repeat(100), COUNTING[:200], CONSTANT[:200]
    )
    assert set(tokens[0::2].tolist()) == {0} and set(tokens[1::2].tolist()) == set(range(6))


def test_filters_keep_what_the_warpers_of_transformers_keep():
    settings = list(
        itertools.product(
            [0.5, 1.0, 2.0], [1, 7, 50, 1000], [1e-6, 0.5, 0.9, 1.0], [0.0, 0.05, 1.0]
        )
    )
    logits = 2.5 * torch.randn(
        len(settings), VOCABULARY, generator=torch.Generator().manual_seed(0)
    )
    kept = apply_filters(logits, *torch.tensor(settings).split(1, 1))
    for own, scores, (temperature, top_k, top_p, min_p) in zip(
        kept, logits[:, None], settings, strict=True
    ):
        warped = TopKLogitsWarper(top_k)(None, TemperatureLogitsWarper(temperature)(None, scores))
        warped = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, warped))
        assert torch.equal(own, scores.where(warped.isfinite(), -math.inf)[0])


def test_each_request_is_filtered_by_its_own_settings_and_scored_before_them():
    greedy = plain(Job(IDS[:9], 6))
    filters = [dict(top_k=1), dict(top_p=1e-6), dict(min_p=1), {}]
    *narrow, free = run(
        engine_for(), *(Job(IDS[:9], 6, temperature=5, seed=1, **params) for params in filters)
    )
    for result in narrow:
        assert result.tokens == greedy.tokens
        assert_close([x.logprob for x in result.logprobs], [x.logprob for x in greedy.logprobs])
    assert free.tokens != greedy.tokens


def test_only_an_equal_seed_repeats_the_text():
    seeds = [1, 2, -1, 1 + 2**64, None, None, 1]
    *texts, again = (
        tuple(r.tokens)
        for r in run(engine_for(), *(Job(IDS[:9], 6, temperature=5, seed=s) for s in seeds))
    )
    assert again == texts[0] and len(set(texts)) == len(texts)


def test_choices_of_one_seed_differ():
    engine = engine_for()
    job = Job(IDS[:5], 1, temperature=100, seed=1)
    for choice in range(4):
        engine.add(choice, job.prompt, job.params, choice)
    # The first choice computes the prompt's complete page, and the others follow a step later.
    tokens = [output.tokens[0] for _ in range(2) for output in engine.step()]
    assert len(set(tokens)) == 4 and tokens[:1] == plain(job).tokens


@pytest.mark.parametrize("target", [CPU.param(), TRITON.param()])
@pytest.mark.parametrize("proposals", [0, 3])
def test_min_tokens_holds_back_every_stop_token(target, proposals):
    eos = engine_for().config.eos_token_id[0]
    eager_to_stop = dict(logit_bias={eos: 50, 7: 40}, stop_token_ids=[7], ignore_eos=False)
    jobs = [Job(IDS[:9], 12, min_tokens=count, **eager_to_stop) for count in (0, 1, 5, 12)]
    results = run(engine_for(target=target, proposals=proposals), *jobs)
    banned = plain(Job(IDS[:9], 12, logit_bias={eos: -100, 7: -100})).tokens
    expected = [[eos], banned[:1] + [eos], banned[:5] + [eos], banned]
    assert [result.tokens for result in results] == expected
