"""What results are compared with: the reference model, or the engine's own plain run."""

import functools
import json

import torch

from helpers.checkpoints import QUICK
from helpers.engines import engine_for
from helpers.jobs import Job, run
from minidsv4 import ReferenceModel
from minidsv4.engine.engine import noise_seed
from minidsv4.engine.sampling.sampler import apply_filters
from minidsv4.kernels.ops.sampling import gumbel_noise

# For the median logprob, at about twice what bfloat16 costs in the tests' models. A test shows that
# a scale that is off by a tenth, or a dropped term, costs more.
BFLOAT16_TOLERANCE = {"deepseek_v41": 0.04, "deepseek_v4": 0.04, "gpt_oss": 0.015, "llama": 0.012}


def assert_close(actual, expected):
    actual = torch.as_tensor(actual).cpu()
    torch.testing.assert_close(actual, torch.as_tensor(expected).cpu(), atol=1e-3, rtol=0)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def values_of(logprobs):
    """For each token: its logprob, then those of the best alternatives."""
    return [[x.logprob, *(logprob for _, logprob in x.top)] for x in logprobs]


def first_scored(job):
    """The first token that needs logits. The replay start is that of a prompt that ends there."""
    return min(job.params.prompt_logprobs_from or len(job.prompt), len(job.prompt))


# The reference model, for V4.1

reference_model = functools.cache(ReferenceModel.load)


def assert_reference(engine, *jobs, **how):
    """Serve the jobs, and check each against one pass of the reference over prompt and answer."""
    model = reference_model(engine.options.model)
    results = run(engine, *jobs, **how)
    for job, result in zip(jobs, results, strict=True):
        _assert_stops_rightly(job, result)
        token_ids = job.prompt + result.tokens
        first = first_scored(job)
        replay_start = model.replay_start(engine.options.decoder_replay, first)
        logits = model.forward(token_ids, replay_start).logits[first - 1 - replay_start :]

        given = result.prompt_logprobs + result.logprobs
        for position, (actual, row) in enumerate(zip(given, logits, strict=False), first):
            logprobs = row.log_softmax(0)
            expected = [logprobs[token_ids[position]], *logprobs.topk(job.params.logprobs).values]
            assert_close(values_of([actual])[0], expected)
            if position >= len(job.prompt):
                assert token_ids[position] == _sampled(row, job.params, position)
    return results


def _assert_stops_rightly(job, result):
    stops = [token in job.params.stop_token_ids for token in result.tokens]
    assert not any(stops[:-1]) and len(result.logprobs) == len(result.tokens)
    if result.finish_reason is None:
        assert job.aborts is not None and not any(stops)
        return
    assert result.finish_reason == ("stop" if any(stops) else "length")
    assert any(stops) or len(result.tokens) == job.params.max_tokens
    assert len(result.prompt_logprobs) == len(job.prompt) - first_scored(job)


def _sampled(logits, params, position):
    if params.temperature == 0:
        return logits.argmax()
    top_k = params.top_k or len(logits)
    settings = torch.tensor([[params.temperature, top_k, params.top_p, params.min_p]])
    allowed = apply_filters(logits[None], *settings.split(1, 1))
    seeds = torch.tensor([noise_seed(params.seed, choice=0)])
    noise = gumbel_noise(seeds, torch.tensor([position]), torch.arange(len(logits)))
    return (allowed / params.temperature + noise).argmax()


# The plain run, for any model


def plain_engine(model=QUICK, mode="bounded"):
    options = dict(max_num_seqs=1, max_num_batched_tokens=512, kv_cache_tokens=512, block_size=128)
    return engine_for(model, decoder_replay=mode, enable_prefix_caching=False, **options)


@functools.cache
def _plain(model, mode, prompt, params):
    return run(plain_engine(model, mode), Job(list(prompt), **json.loads(params)))[0]


def plain(job, model=QUICK, mode="bounded"):
    """The job alone on a CPU in float32: cold, unchunked, eager and without speculation."""
    return _plain(str(model), mode, tuple(job.prompt), job.params.model_dump_json())


def assert_same(result, expected, aborted=False):
    """An aborted request need only agree as far as it came."""
    if not aborted or result.finish_reason:
        assert (result.tokens, result.finish_reason) == (expected.tokens, expected.finish_reason)
        assert len(result.logprobs) == len(expected.logprobs)
        assert len(result.prompt_logprobs) == len(expected.prompt_logprobs)
    assert result.tokens == expected.tokens[: len(result.tokens)]
    for name in ("logprobs", "prompt_logprobs"):
        actual = getattr(result, name)
        assert_close(values_of(actual), values_of(getattr(expected, name)[: len(actual)]))


def assert_plain(engine, *jobs, **how):
    """Serve the jobs, and compare each with its plain run."""
    results = run(engine, *jobs, **how)
    for job, result in zip(jobs, results, strict=True):
        expected = plain(job, engine.options.model, engine.options.decoder_replay)
        assert_same(result, expected, aborted=job.aborts is not None)
    return results


def errors_against_plain(engine, jobs, results):
    """A plain run scores the very tokens that were generated, so every position can be compared."""
    errors = []
    for job, result in zip(jobs, results, strict=True):
        actual = torch.tensor(values_of(result.prompt_logprobs + result.logprobs))
        if not len(actual):
            continue
        scoring = Job(job.prompt + result.tokens, 0, prompt_logprobs_from=first_scored(job))
        scored = plain(scoring, engine.options.model, engine.options.decoder_replay)
        expected = torch.tensor(values_of(scored.prompt_logprobs[: len(actual)]))
        errors.append((actual - expected).abs().mean(1))
    return torch.cat(errors)


def assert_near_plain(engine, *jobs):
    """For bfloat16. It flips some experts and entries, so the typical token is judged."""
    results = run(engine, *jobs)
    for job, result in zip(jobs, results, strict=True):
        _assert_stops_rightly(job, result)
    errors = errors_against_plain(engine, jobs, results)
    assert errors.isfinite().all()  # no junk was read
    assert errors.median() < BFLOAT16_TOLERANCE[engine.config.model_type], "too far from float32"
    return results
