"""The numbers of docs/worked-step.md, from the engine itself."""

from helpers.engines import PADDED, engine_for
from helpers.jobs import Job, run
from helpers.probes import watch

from minidsv4.configs.hub import BUNDLED
from minidsv4.mem_cache.translator import Space


def padded(values, size):
    return [*values, *[0] * (size - len(values))]


def test_the_worked_step():
    sizes = dict(block_size=16, max_num_seqs=2, max_num_batched_tokens=64)
    engine = engine_for(BUNDLED, PADDED, proposals=2, **sizes)
    stages = engine.runner.stages
    seen = {}

    def note(name):
        def record(result, *args):
            if len(engine.scheduler.running) == 2:
                seen.setdefault(name, result)
                seen.setdefault("tables", engine.pool.translator.page_tables[:, 1:, :3].tolist())

        return record

    with (
        watch(stages.state, "draft_batch", note("draft")),
        watch(stages.state, "batch", note("all")),
        watch(stages.state, "replay_batch", note("replay")),
        watch(engine.runner, "run_model", lambda _, step: note("step")(step)),
    ):
        run(engine, Job(list(range(100, 120)), 20), Job(list(range(200, 240)), 2, arrives=1))

    step = seen["step"]
    assert (step.num_rows, step.num_replay_rows, step.uses_replay_batch) == (43, 19, True)
    assert [span.request.replay_start for span in step.spans] == [4, 24]
    assert seen["tables"][Space.FULL] == seen["tables"][Space.WINDOW] == [[1, 2, 0], [3, 4, 5]]

    draft = seen["draft"]
    assert draft.positions.tolist() == [20, 21, 22, 23, 24]
    assert draft.window_read_slots.tolist() == [list(range(20, 41))] * 5

    rows = seen["all"]
    assert rows.request_indices.tolist() == padded([1] * 3 + [2] * 40, 48)
    assert rows.positions.tolist() == padded([20, 21, 22, *range(40)], 48)
    assert rows.window_write_slots.tolist() == padded([36, 37, 38, *range(48, 88)], 48)
    assert rows.window_read_slots[0].tolist() == list(range(21, 37))
    assert rows.groups[2].entry_slots[:7].tolist() == [0, 18, 0, 0, 24, 0, 25]

    replay = seen["replay"]
    assert replay.row_indices.tolist() == padded([0, 1, 2, *range(27, 43)], 24)
    assert replay.window_read_slots[3].tolist() == list(range(57, 73))
    assert replay.replay_window_read_slots[3].tolist() == [-1] * 15 + [72]
    assert step.sampled_and_scored_rows() == ([0, 1, 2, 18], [])
