"""The order in which requests are served, and each one's statistics."""

from helpers.checkpoints import IDS, WINDOW
from helpers.engines import engine_for
from helpers.jobs import Job, run
from helpers.oracles import assert_plain
from helpers.probes import watch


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
