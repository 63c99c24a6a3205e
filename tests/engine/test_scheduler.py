"""The order in which requests are served, and each one's statistics."""

import math
from unittest import mock

import pytest
from helpers.checkpoints import IDS, WINDOW, random_tokens
from helpers.engines import engine_for, rows_limit
from helpers.jobs import Job, run
from helpers.oracles import assert_plain
from helpers.probes import watch

from minidsv4.engine.startup.capacity import Capacity
from minidsv4.engine.startup.step_cost import measure_step_cost


def test_requests_are_admitted_by_priority_and_then_by_arrival():
    engine = engine_for(max_num_seqs=1)
    admitted = []

    def note(step):
        admitted.extend(span.request.id for span in (step.admitted if step else []))

    with watch(engine.scheduler, "schedule", note):
        run(engine, *(Job(IDS[:5], 1, priority=priority) for priority in (0, 3, -2, 0, -2)))
    assert admitted == [2, 4, 0, 3, 1]


def test_the_least_urgent_request_is_preempted_even_if_it_is_the_oldest():
    engine = engine_for(kv_cache_tokens=48, max_model_len=48)
    preempted = []
    jobs = [Job(IDS[:5], 30, priority=1), Job(IDS[10:15], 30, arrives=1)]
    with watch(engine.scheduler, "preempt", lambda _, request: preempted.append(request.id)):
        assert_plain(engine, *jobs)
    assert preempted == [0]


def test_each_request_s_statistics_add_up_to_the_engine_s():
    engine = engine_for(proposals=3, max_num_seqs=1)
    for request_id, job in enumerate([Job(IDS[:30], 9, temperature=100, seed=1), Job(IDS[50:55])]):
        engine.add(request_id, job.prompt, job.params)
    last = {}
    while engine.busy:
        last |= {output.request_id: output for output in engine.step()}
    assert [last[0].skipped_rows, last[1].skipped_rows] == [30 - WINDOW, 0]
    assert last[0].drafts + last[1].drafts == engine.counters.drafts > 0
    assert last[0].accepted_tokens + last[1].accepted_tokens == engine.counters.accepted_tokens > 0
    assert engine.counters.proposed_tokens == 3 * engine.counters.drafts
    assert last[1].queue_seconds > last[0].queue_seconds > 0


def served(engine, jobs, check=assert_plain):
    """Each step's prefill rows, by request."""
    rows = []

    def note(step):
        rows.append({span.request.id: span.num_rows for span in (step.prefills if step else [])})

    with watch(engine.scheduler, "schedule", note):
        check(engine, *jobs)
    return rows


def test_a_short_request_shares_the_next_step_with_a_long_prefill():
    rows = served(engine_for(), [Job(IDS[:70], 1), Job(IDS[70:75], 1, arrives=1)], run)
    assert rows[:3] == [{0: 24}, {0: 19, 1: 5}, {0: 24}]


def test_short_requests_cannot_starve_a_long_prefill():
    stream = [Job(random_tokens(20, seed), 1, arrives=seed // 2) for seed in range(6)]
    rows = served(engine_for(), [Job(IDS[:36], 1), *stream], run)
    assert [step[0] for step in rows[:3]] == [12, 12, 12]


@pytest.mark.parametrize(
    "limits", [dict(max_num_seqs=2), dict(kv_cache_tokens=48, max_model_len=48)], ids=str
)
def test_a_request_takes_a_place_from_a_batch_that_fills_the_engine(limits):
    engine = engine_for(overlap=True, **limits)
    batch = [Job(IDS[k : k + 14], 6, caller="batch", prompt_logprobs_from=12) for k in range(3)]
    rows = served(engine, [*batch, Job(IDS[50:62], 2, arrives=2)])
    assert rows[2][3] == 12
    assert engine.scheduler.preemptions == 1


def test_a_batch_alone_runs_in_order_in_full_steps():
    engine = engine_for()
    jobs = [Job(IDS[k : k + length], 3, caller="batch") for k, length in enumerate([30, 25, 5])]
    with mock.patch.object(engine.scheduler, "step_limit", rows_limit(8)):
        rows = served(engine, jobs, run)
    assert rows[:3] == [{0: 24}, {0: 6, 1: 18}, {1: 7, 2: 5}]


def test_a_prefill_is_cut_only_while_another_caller_decodes():
    engine = engine_for()
    with mock.patch.object(engine.scheduler, "step_limit", rows_limit(8)):
        rows = served(engine, [Job(IDS[:5], 3), Job(IDS[10:60], 1, arrives=1)], run)
    assert rows[:4] == [{0: 5}, {1: 7}, {1: 7}, {1: 24}]


def test_a_more_urgent_request_takes_the_only_place_and_an_equal_one_waits():
    engine = engine_for(max_num_seqs=1, overlap=True)
    jobs = [
        Job(IDS[:5], 6),
        Job(IDS[10:15], 1, arrives=1),
        Job(IDS[20:25], 1, arrives=3, priority=-1),
    ]
    rows = served(engine, jobs)
    assert [request_id for step in rows for request_id in step] == [0, 2, 0, 1]
    assert rows[3] == {2: 5}


@pytest.mark.parametrize("mode", ["bounded", "off"])
def test_the_steps_that_time_a_prefill_read_a_real_context(mode):
    engine = engine_for(decoder_replay=mode, target_step_ms=1e6)  # Its pages now hold NaN.
    contexts = []

    def note(final, step):
        assert final.hidden_states.isfinite().all()
        batch = engine.runner.stages.state.batch(step.shape, engine.pool)
        assert batch.window_read_slots[-1].max() > 0 and batch.full_write_slots.min() > 0
        contexts.append(int(batch.positions[0]))

    capacity = Capacity(max_requests=1, max_rows=8, max_model_len=100, draft_block_size=0)
    with watch(engine.runner, "run_model", note):
        measure_step_cost(
            engine.runner, capacity, replay_enabled=mode != "off", long_seconds=math.inf
        )
    assert (contexts[0], contexts[-1]) == (0, 92)
    assert engine.scheduler.step_limit.target_seconds == 1000
    assert_plain(engine, Job(IDS[:5], 3), Job(IDS[10:15], 1, arrives=1))
