"""How a step's rows are shared out, and how far prefills are cut. No model runs."""

from types import SimpleNamespace

import pytest

from minidsv4.engine.chunking import StepCost, StepLimit, share_rows
from minidsv4.engine.graphs import graph_sizes

# Of the order of a large model with experts, and of a small one whose attention reads everything.
LARGE = StepCost({1: 0.0064, 512: 0.025, 8192: 0.203}, {1: 0, 128: 0.012}, context=6.5e-11)
SMALL = StepCost({1: 0.002, 512: 0.0106, 8192: 0.115}, {1: 0}, context=6e-10)


class Prefill:
    def __init__(self, length, caller=None, priority=0, start=0):
        self.length = length
        self.caller = caller or self
        self.params = SimpleNamespace(priority=priority)
        self.num_scheduled_tokens = start
        self.replay_start = length - 128

    @property
    def num_prefill_rows(self):
        return self.length - self.num_scheduled_tokens


def shares(room, *prefills):
    chunks = share_rows(list(prefills), room)
    return [chunks.get(prefill, 0) for prefill in prefills]


def test_the_oldest_gets_half_and_the_rest_goes_to_the_shortest_caller():
    assert shares(100, Prefill(900), Prefill(500), Prefill(20)) == [50, 30, 20]
    assert shares(100, Prefill(900), Prefill(20)) == [80, 20]
    assert shares(100, Prefill(400), Prefill(500)) == [100, 0]
    assert shares(1, Prefill(900), Prefill(20)) == [1, 0]
    batch = [Prefill(10, caller="batch") for _ in range(12)]
    assert shares(100, *batch, Prefill(65)) == [10, 10, 10, 5, *[0] * 8, 65]


def test_rows_go_by_priority_first():
    assert shares(100, Prefill(20), Prefill(900, priority=-1)) == [0, 100]
    assert shares(100, Prefill(90), Prefill(30, priority=-1)) == [70, 30]


@pytest.mark.parametrize(("cost", "max_gap"), [(LARGE, 0.1), (SMALL, 0.06)])
def test_the_default_target_bounds_the_gap_and_the_slowdown(cost, max_gap):
    def step_seconds(limit):
        prefill = Prefill(65536)
        while prefill.num_prefill_rows:
            start = prefill.num_scheduled_tokens
            num_rows = limit.chunks([prefill], 1)[prefill] if limit else 8192
            prefill.num_scheduled_tokens += num_rows
            assert not limit or not prefill.num_prefill_rows or num_rows + 1 in graph_sizes(8192)
            num_replay_rows = 1 if prefill.num_prefill_rows else 129
            yield cost.seconds(num_rows + 1, num_replay_rows, num_rows * start)

    steps = list(step_seconds(StepLimit(cost, 8192, target_seconds=None)))
    assert max(steps) < max_gap
    assert sum(steps) < 1.25 * sum(step_seconds(None))


def test_a_chunk_shrinks_with_its_context_but_never_to_nothing():
    def num_rows(target, start, num_decode_rows=1):
        prefill = Prefill(10**6, start=start)
        return StepLimit(SMALL, 8192, target).chunks([prefill], num_decode_rows)[prefill]

    assert num_rows(0.05, 0) > 3 * num_rows(0.05, 100_000) > 0
    assert num_rows(1e-9, 100_000) == 1
    assert num_rows(0.05, 0, num_decode_rows=4096) > 1024  # These alone take over the target.
    assert StepLimit(SMALL, 64, 0.05).chunks([Prefill(9)], 64) == {}
