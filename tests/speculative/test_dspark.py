"""DSpark: verification, stops inside a run, the drafter's context, and the row budget."""

import dataclasses
import itertools

import pytest
import torch
from helpers.checkpoints import DRAFT_BLOCK, IDS, QUICK, VOCABULARY, variant
from helpers.engines import MODES, engine_for
from helpers.jobs import Job, run
from helpers.oracles import assert_close, assert_plain, plain
from helpers.probes import drafts, real_rows, watch

from minidsv4.speculative.budget import PROBE_INTERVAL, RowBudget, StepTimes, allot_proposals

# For every accept count in one step.
ROOMY = dict(proposals=DRAFT_BLOCK, max_num_seqs=DRAFT_BLOCK + 1, max_num_batched_tokens=64)


def scripted(engine, text, right):
    """The drafter proposes `text`, with one wrong token after `right(request id, position)`."""

    def script(draft, _, batch, *args):
        for row, request_id, position in real_rows(engine, batch)[::DRAFT_BLOCK]:
            proposals = (text + [0] * 2 * DRAFT_BLOCK)[position + 1 : position + 1 + DRAFT_BLOCK]
            wrong = right(request_id, position)
            draft.token_ids[row // DRAFT_BLOCK] = torch.tensor(
                [(t + (k == wrong)) % VOCABULARY for k, t in enumerate(proposals)]
            )

    return watch(type(engine.runner.stages.drafter), "__call__", script)


def continued(prompt):
    return prompt + plain(Job(prompt, 2 * DRAFT_BLOCK + 4)).tokens


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", [10, 11])
@pytest.mark.sample("10-True", "11-False")
def test_rejected_tokens_leave_the_compressor_and_accepted_ones_enter_it(length, overlap):
    engine = engine_for(overlap=overlap, **ROOMY)
    text = continued(IDS[:length])
    with scripted(engine, text, lambda request_id, _: request_id):
        results = assert_plain(
            engine, *[Job(IDS[:length], 2 * DRAFT_BLOCK + 4)] * (DRAFT_BLOCK + 1)
        )
    assert [result.runs[:3] for result in results] == [
        [1, accepted + 1, accepted + 1] for accepted in range(DRAFT_BLOCK + 1)
    ]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("stop", ["eos", "stop_token_ids", "max_tokens"])
def test_nothing_follows_a_stop_inside_an_accepted_run(stop, overlap):
    text = continued(IDS[:10])
    count = DRAFT_BLOCK + 3
    *before, last = answer = text[10 : 10 + count]
    assert last not in before
    params = dict(
        eos=dict(ignore_eos=False),
        stop_token_ids=dict(stop_token_ids=[last]),
        max_tokens=dict(max_tokens=count),
    )
    model = variant(hc_sinkhorn_iters=2, eos_token_id=[last]) if stop == "eos" else QUICK
    engine = engine_for(model, overlap=overlap, **ROOMY)
    # Each request's first run has another length, so the stop falls on each offset of the second.
    with scripted(
        engine, text, lambda request_id, position: request_id if position == 10 else DRAFT_BLOCK
    ):
        results = run(
            engine, *[Job(IDS[:10], **dict(max_tokens=30) | params[stop])] * (DRAFT_BLOCK + 1)
        )
    assert [result.runs for result in results] == [
        [1, k + 1, DRAFT_BLOCK + 1 - k] for k in range(DRAFT_BLOCK + 1)
    ]
    for result in results:
        assert (result.tokens, len(result.logprobs)) == (answer, count)
        assert result.finish_reason == ("length" if stop == "max_tokens" else "stop")


@pytest.mark.parametrize("overlap", [False, True])
def test_accepted_runs_stop_at_the_end_of_a_full_pool(overlap):
    engine = engine_for(proposals=DRAFT_BLOCK, overlap=overlap, kv_cache_tokens=24)
    with scripted(engine, text := continued(IDS[:10]), lambda *_: DRAFT_BLOCK):
        (result,) = run(engine, Job(IDS[:10], None))
    assert (result.tokens, result.runs, result.finish_reason) == (
        text[10:],
        [1, DRAFT_BLOCK + 1, DRAFT_BLOCK + 1, 1],
        "length",
    )
    assert engine.scheduler.preemptions == 0


@pytest.mark.parametrize("cached", [0, 8])
@pytest.mark.sample("8")
def test_a_short_prefill_is_not_mistaken_for_a_verify_step(cached):
    engine = engine_for(decoder_replay="off", overlap=True, **ROOMY)
    run(engine, Job(IDS[:9], 1))
    jobs = [
        Job(IDS[:cached] + IDS[20 + n : 20 + 2 * n], 3, arrives=n)
        for n in range(1, 2 * DRAFT_BLOCK + 4)
    ]
    assert [result.cached_tokens for result in assert_plain(engine, *jobs)] == [cached] * len(jobs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sample("bounded")
def test_the_drafter_has_its_context_after_a_hit_and_after_a_preemption(mode):
    engine = engine_for(decoder_replay=mode, proposals=3)

    def drafted(after_step=lambda step: None):
        # With every proposal wrong, each position gets a draft.
        with drafts(engine) as seen, scripted(engine, [0] * 60, lambda *_: None):
            return run(engine, Job(IDS[:43], 8), after_step=after_step)[0].cached_tokens, seen

    _, cold = drafted()
    engine = engine_for(decoder_replay=mode, proposals=3)
    run(engine, Job(IDS[:70], 1))  # under replay, its pages hold no context for the shorter prompt
    hit_length, hit = drafted()
    _, resumed = drafted(lambda step: step == 2 and engine.scheduler.preempt(engine.requests[0]))
    assert hit_length > 0 and engine.scheduler.preemptions == 1
    assert hit.keys() == cold.keys() and max(resumed) == max(cold) and len(resumed) == len(cold) - 1
    for key, (_, logits, confidence) in [*hit.items(), *resumed.items()]:
        assert_close(logits, cold[key][1])
        assert_close(confidence, cold[key][2])


def test_the_drafter_samples_with_the_models_noise():
    """At a high temperature the noise decides, so only a drafter that shares it is often right."""
    engine = engine_for(proposals=3)
    assert_plain(engine, Job(IDS[:9], 16, temperature=100, seed=1))
    assert engine.counters.accepted_tokens > 2 * engine.counters.drafts


def test_allot_gives_the_budget_to_the_likeliest_proposals():
    # The last is padding.
    survival = torch.tensor([[0.9, 0.5, 0.1], [0.6, 0.5, 0.5], [0.0, 0.0, 0.0], [-1, -1, -1]])
    order = [0, 1, 0, 1, 1, 0, 2, 2, 2]
    for budget in range(len(order) + 1):
        assert allot_proposals(survival, torch.tensor(budget)).tolist() == [
            order[:budget].count(row) for row in range(4)
        ]


def budget_after(survival, accepted, row_seconds, draft_seconds=0.1):
    times = StepTimes(
        verify={rows: 1 + rows * row_seconds for rows in range(1, 25)},
        draft={1: draft_seconds, 4: draft_seconds},
    )
    budget = RowBudget(DRAFT_BLOCK, times=times)
    for _ in range(100):
        budget.observe([survival], DRAFT_BLOCK, accepted)
    return budget


def test_a_fixed_budget_is_per_request_and_at_most_a_block():
    assert [
        RowBudget(DRAFT_BLOCK, fixed).choose(3) for fixed in (1, 2, DRAFT_BLOCK, DRAFT_BLOCK + 4)
    ] == [3, 6, 3 * DRAFT_BLOCK, 3 * DRAFT_BLOCK]


def test_the_budget_counts_the_misses_that_its_rows_cause():
    survival = [0.9, 0.6, 0.3, 0.15, 0.05]
    budget = budget_after(survival, 2, row_seconds=0)
    budget.times = dataclasses.replace(budget.times, miss=0.01)
    assert budget.choose(1) == DRAFT_BLOCK
    for _ in range(100):
        budget.observe_misses(num_misses=120, num_rows=6)
    assert budget.choose(1) == budget_after(survival, 2, row_seconds=0.2).choose(1) == 3


def test_the_budget_verifies_everything_until_it_has_seen_a_draft():
    assert RowBudget(DRAFT_BLOCK).choose(3) == 3 * DRAFT_BLOCK


@pytest.mark.parametrize(
    ("requests", "row_seconds"), list(itertools.product([1, 4], [0, 0.03, 0.2, 2]))
)
def test_the_budget_maximises_tokens_over_time(requests, row_seconds):
    survival = [0.9, 0.6, 0.3, 0.15, 0.05]

    def rate(rows):
        tokens = requests + sum(sorted(survival * requests, reverse=True)[:rows])
        return tokens / (1 + (requests + rows) * row_seconds + 0.1 * bool(rows))

    assert budget_after(survival, 2, row_seconds).choose(requests) == max(
        range(requests * DRAFT_BLOCK + 1), key=rate
    )


def test_the_budget_distrusts_a_confidence_head_that_is_too_sure():
    assert [budget_after([0.8] * DRAFT_BLOCK, accepted, 0.1).choose(1) for accepted in (4, 0)] == [
        DRAFT_BLOCK,
        0,
    ]


def test_a_budget_of_nothing_still_tries_a_draft_now_and_then():
    budget = budget_after([0.01] * DRAFT_BLOCK, 0, 0.1)
    assert [budget.choose(2) for _ in range(2 * PROBE_INTERVAL)] == (
        [0] * (PROBE_INTERVAL - 1) + [2]
    ) * 2
