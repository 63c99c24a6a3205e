"""Capture and padding, with the real pools."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers.checkpoints import CHECKPOINT, DRAFT_BLOCK, IDS, SMOOTH, variant
from helpers.engines import (
    CPU,
    FLASHINFER,
    MODES,
    NAN,
    PADDED,
    TARGETS,
    TRITON,
    capture,
    eagerly,
    engine_for,
    engine_with,
    fill,
    on,
    pool_bytes,
)
from helpers.jobs import Job, count_tokens_without_synchronising, run
from helpers.oracles import assert_plain
from helpers.probes import watch

from minidsv4.distributed import TensorParallelGroup
from minidsv4.mem_cache.translator import Space

# Steps of many sizes: with no replay rows, with a few, with only such, and with decodes alone.
# No selection of the conformance checkpoint comes within 2e-4 of a tie in them.
JOBS = [
    Job(IDS[:63], 12),
    Job(IDS[70:75], 14, temperature=0.8, seed=2, arrives=1),
    *(Job(IDS[k : k + 2], 8, arrives=3) for k in (10, 20, 30)),
    Job(IDS[:43], 6, arrives=5),
    Job(IDS[80:99], 5, prompt_logprobs_from=15, arrives=6),
]


def bfloat16_engine(pool, target, **options):
    cache = "auto" if pool.endswith("-rounded") else "bfloat16"
    return engine_with(
        pool.removesuffix("-rounded"),
        target,
        proposals=3,
        dtype="bfloat16",
        kv_cache_dtype=cache,
        **options,
    )


def snapshot(engine):
    return [
        (space, buffer.to("cpu", copy=True))
        for space in engine.cache.allocators
        for buffer in pool_bytes(engine, space)
    ]


def assert_only_changed(engine, before, rows):
    """`rows` has an (allocation's pages, position) for each row that may have been written."""
    page_size = engine.options.block_size
    for (space, old), (_, new) in zip(before, snapshot(engine), strict=True):
        changed = {(page, slot) for page, slot in (old != new).any(2).nonzero().tolist() if page}
        slots_per_page = old.shape[1]  # a ring of states, or an entry for every few positions
        allowed = set()
        for pages, position in rows:
            index, offset = divmod(position, page_size)
            if space == Space.WINDOW:
                slot = offset % slots_per_page
            else:
                slot = offset * slots_per_page // page_size
            spaces = Space if engine.pool.unified else [space]
            allowed |= {(pages[sharing].get(index), slot) for sharing in spaces}
        assert changed <= allowed


@on([target for target in TARGETS if target.graphs])
@pytest.mark.parametrize(
    "pool", ["v41-rounded", "v41", "v4", "v4-128-rounded", "llama", "static", "unified"]
)
@pytest.mark.sample("v41-rounded", "v4-cpu", "unified")
def test_capture_and_padding_write_only_to_the_sink_and_never_read_it(target, pool):
    def serve(junk):
        engine = bfloat16_engine(pool, target, overlap=False)
        before = []
        rows = []
        shapes = set()
        for space in engine.cache.allocators:
            fill(engine, space, junk)

        def note(step):
            before[:] = snapshot(engine)
            rows[:] = []
            shapes.add((len(step.decodes), len(step.prefills)))
            for span in step.spans:
                pages = {
                    space: dict(held)
                    for space, held in engine.scheduler.running[span.request].pages.items()
                }
                count = (
                    max(span.max_advance, DRAFT_BLOCK)
                    if step.num_proposals and span in step.decodes
                    else span.num_rows
                )
                rows.extend((pages, span.request.num_computed_tokens + k) for k in range(count))

        def check(step):
            assert_only_changed(engine, before, rows)
            if step == 7 and junk == NAN:  # amid live requests, whose pages the tables name
                assert len(engine.scheduler.running) > 1
                live = snapshot(engine)
                capture(engine)
                assert_only_changed(engine, live, [])

        with watch(engine.scheduler, "schedule", note):
            results = run(engine, *JOBS, after_step=check, junk=junk)
        # Five drafts are padded to six, and the sixth span is a prefill's.
        # Pages of 128 give other steps.
        assert (5, 1) in shapes or engine.pool.page_size == 128
        return results

    assert serve(NAN) == serve(0)


@on([PADDED, TRITON])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sample("bounded")
def test_graphs_with_dspark_give_the_plain_cpu_run(target, mode):
    engine = engine_for(CHECKPOINT, target, proposals=3, decoder_replay=mode, overlap=True)
    assert_plain(engine, *JOBS)
    assert engine.counters.accepted_tokens > 0
    assert (engine.counters.rows_skipped_by_replay > 0) == (mode != "off")


@on([TRITON])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graph_equals_the_eager_step_of_the_same_padded_shape(target, mode, dtype):
    def serve():
        model, cache = (CHECKPOINT, dtype) if dtype == "float32" else (SMOOTH, "auto")
        engine = engine_for(
            model, target, proposals=3, decoder_replay=mode, dtype=dtype, kv_cache_dtype=cache
        )
        return run(engine, *JOBS), [buffer[1:] for _, buffer in snapshot(engine)]

    results, pool = serve()
    with eagerly():
        eager_results, eager_pool = serve()
    assert results == eager_results
    assert all(map(torch.equal, pool, eager_pool))


@on([TRITON])
def test_graphs_read_engram_s_tables_from_host_memory(target):
    engine = engine_for(CHECKPOINT, target, proposals=3, engram_memory="host")
    assert [engram.table.data.is_cpu for engram in engine.model.engrams.values()] == [True, True]
    assert_plain(engine, *JOBS)


@on([TRITON])
def test_graphs_replay_nccl_s_collectives(target):
    """The drafter gathers its logits inside its graph: without that, nothing would be accepted."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with mock.patch(
        "minidsv4.engine.engine.join_ranks",
        return_value=TensorParallelGroup(0, 1, dist.new_group(backend="nccl")),
    ):
        engine = engine_for(variant(), target, proposals=3)
    with mock.patch.object(dist, "all_reduce") as reduce:
        results = assert_plain(engine, *JOBS)
    assert engine.tp.device_group and not reduce.called  # from Python
    assert [x.runs for x in results] == [
        x.runs for x in run(engine_for(CHECKPOINT, target, proposals=3), *JOBS)
    ]
    assert engine.counters.accepted_tokens > 0


@pytest.mark.parametrize(
    ("target", "pool", "graphs"),
    [
        target.param(pool, graphs)
        for target in (TRITON, FLASHINFER)
        for pool in ("v41", "v4", "unified")
        for graphs in (True, False)
    ],
)
def test_a_decode_step_never_synchronises(target, pool, graphs):
    engine = bfloat16_engine(pool, target)
    jobs = [
        Job(IDS[:30], 80),
        Job(IDS[30:35], 80, temperature=0.8, top_p=0.9, top_k=40),
        Job(IDS[40:50], 80, frequency_penalty=0.5, logit_bias={7: 2}),
    ]
    with mock.patch.object(engine.runner, "use_graphs", graphs):
        num_tokens = count_tokens_without_synchronising(engine, jobs, num_steps=10)
    assert num_tokens >= 10 * len(jobs)


@pytest.mark.parametrize("graphs", [False, True])
def test_the_model_and_the_drafter_get_the_steps_own_decision(graphs):
    engine = engine_for(CHECKPOINT, PADDED if graphs else CPU, proposals=3)
    decisions = []
    seen = []

    def note_step(step):
        decisions.append(step.uses_replay_batch)

    def note_call(name):
        return lambda result, *args: seen.append((name, args[-1], decisions[-1]))

    with (
        watch(engine.scheduler, "schedule", note_step),
        watch(engine.model, "front", note_call("front")),
        watch(engine.model, "back", note_call("back")),
        watch(engine.runner.stages.drafter, "write_context", note_call("context")),
    ):
        run(engine, *JOBS)
    names = ["front", "back", "context"]
    assert set(seen) == {(name, uses, uses) for name in names for uses in (False, True)}
