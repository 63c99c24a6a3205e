"""Prefixes that are computed once for several requests, and hits that outlive their windows."""

import math
from unittest import mock

import pytest
import torch
from helpers.checkpoints import HYBRID_POOLS, IDS, random_tokens
from helpers.engines import CPU, TRITON, engine_with, evict_windows, pool_bytes
from helpers.jobs import Job, run
from helpers.oracles import assert_close, assert_plain, values_of
from helpers.probes import drafts, watch

from minidsv4 import LLM, SamplingParams
from minidsv4.mem_cache.translator import SINK, Space

HISTORY = random_tokens(100, 7)
ONE_STEP = dict(max_num_batched_tokens=128)


def prefill_rows(engine, *jobs):
    """Serve and check the jobs, and count each one's prefill rows."""
    rows = [0] * len(jobs)

    def note(step):
        for span in step.prefills if step else []:
            rows[span.request.id] += span.num_rows

    with watch(engine.scheduler, "schedule", note):
        assert_plain(engine, *jobs)
    return rows


def siblings(prompt, count, **first):
    return [
        Job(prompt, 2, temperature=1, seed=seed, **(first if seed == 0 else {}))
        for seed in range(count)
    ]


@pytest.mark.parametrize(
    ("target", "pool"),
    [target.param(pool) for target in (CPU, TRITON) for pool in ("v41", "v4", "unified", "llama")],
)
def test_siblings_run_only_the_last_page_even_after_another_replay_start(target, pool):
    engine = engine_with(pool, target, proposals=3, overlap=True)
    assert prefill_rows(engine, *siblings(IDS[:42], 3)) == [42, 2, 2]
    # The cached pages' entries after the cut are of no use to a shorter prompt.
    first, *others = prefill_rows(engine, *siblings(IDS[:39], 3))
    assert (first, others) == (11 if pool.startswith("v4") else 3, [3, 3])


def test_a_common_prefix_is_computed_once_and_holds_up_nobody_else():
    engine = engine_with("v41", overlap=True)
    jobs = [Job(IDS[:32] + random_tokens(9, seed), 1, caller="batch") for seed in range(2)]
    assert prefill_rows(engine, *jobs, Job(IDS[50:55], 1, caller="batch")) == [41, 9, 5]


@pytest.mark.parametrize(("aborts", "rows"), [(1, [24, 18, 2]), (2, [42, 2, 2])])
def test_aborting_the_first_sibling_harms_no_other(aborts, rows):
    engine = engine_with("v41", proposals=3, overlap=True)
    assert prefill_rows(engine, *siblings(IDS[:42], 3, aborts=aborts)) == rows


def test_nobody_waits_for_a_prefix_with_another_salt_or_less_urgency():
    engine = engine_with("v41", **ONE_STEP)
    assert prefill_rows(engine, Job(IDS[:20], 1), Job(IDS[:20], 1, cache_salt="a")) == [20, 20]
    engine = engine_with("v41")
    urgent = Job(IDS[:45], 1, arrives=1, priority=-1)
    assert prefill_rows(engine, Job(IDS[:60], 1), urgent) == [60, 21]


def test_the_choices_of_n_share_their_prompt():
    with LLM(speculative="off") as llm:
        answers = llm.generate([list(range(100, 150))], SamplingParams(n=3, max_tokens=1))
    assert [answer.cached_tokens for answer in answers] == [0, 48, 48]


def resumed_engine(pool, mode, target=CPU, **options):
    """It has the history's full pages, and none of its window pages."""
    engine = engine_with(pool, target, decoder_replay=mode, **ONE_STEP | options)
    run(engine, Job(HISTORY, 1))
    evict_windows(engine)
    return engine


REBUILDS = [(pool, "bounded") for pool in HYBRID_POOLS] + [("v41", "off"), ("v41", "exact")]


@pytest.mark.parametrize(
    ("target", "pool", "mode"), [t.param(*case) for t in (CPU, TRITON) for case in REBUILDS]
)
def test_a_rebuild_is_exact_and_leaves_the_shared_pages_alone(target, pool, mode):
    engine = resumed_engine(pool, mode, target, proposals=3)
    allocator = engine.cache.allocators[Space.FULL]
    shared = list(allocator.evictable)
    before = [buffer[shared] for buffer in pool_bytes(engine, Space.FULL)]
    first, sibling = prefill_rows(engine, *siblings(HISTORY + IDS[:3], 2))
    assert 3 + 8 < first < 90 and sibling == 3
    assert all(map(torch.equal, before, (x[shared] for x in pool_bytes(engine, Space.FULL))))
    # Had an inexact page been published, these would hit it.
    assert_plain(engine, *(Job(HISTORY[:length], 1) for length in (103 - first + 17, 85)))


@pytest.mark.parametrize(
    ("pool", "mode", "depth"),
    [
        ("v41", "bounded", "front_window_depth"),
        ("v41", "off", "window_depth"),
        ("v4", "bounded", "front_window_depth"),
    ],
)
def test_a_rebuild_reaches_back_far_enough_and_no_further(pool, mode, depth):
    """An error fades from layer to layer, so here whatever the first rows lack is NaN."""

    def is_finite(missing_layers):
        engine = resumed_engine(pool, mode)
        window_table = engine.pool.translator.page_tables[Space.WINDOW]
        unused_page = engine.cache.allocators[Space.WINDOW].free[0]

        def poison(_, step):
            for span in step.admitted:
                pages = window_table[span.request_index]
                pages.masked_fill_(pages == SINK, unused_page)

        with (
            watch(engine.runner.stages.state, "load", poison),
            mock.patch.object(engine.pool, depth, getattr(engine.pool, depth) - missing_layers),
        ):
            (result,) = run(engine, Job(HISTORY + IDS[:1] * (1 if mode == "off" else 8), 1))
        assert result.cached_tokens > 0
        return math.isfinite(result.logprobs[0].logprob)

    assert is_finite(missing_layers=0)
    assert not is_finite(missing_layers=1)


@pytest.mark.parametrize("mode", ["bounded", "off"])
def test_the_drafter_has_its_context_after_a_rebuild(mode):
    def first_draft(engine):
        with drafts(engine) as seen:
            (result,) = run(engine, Job(HISTORY + IDS[:1], 2))
        return result, seen[0, 100][1]

    options = dict(decoder_replay=mode, proposals=3, **ONE_STEP)
    cold, cold_logits = first_draft(engine_with("v41", **options))
    rebuilt, logits = first_draft(resumed_engine("v41", mode, proposals=3))
    assert cold.cached_tokens == 0 < rebuilt.cached_tokens
    assert_close(values_of(rebuilt.logprobs), values_of(cold.logprobs))
    assert_close(logits, cold_logits)
