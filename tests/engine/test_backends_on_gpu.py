"""The backends for grouped-query models alone, in the engine: in graphs, and with each pool."""

from unittest import mock

import pytest
import torch
from helpers.checkpoints import IDS, random_tokens
from helpers.engines import Target, capture, engine_with, evict_windows, pool_bytes
from helpers.jobs import Job, count_tokens_without_synchronising, run
from helpers.oracles import assert_near_plain

from minidsv4.kernels.gpu import current_gpu

pytestmark = pytest.mark.gpu

# Chunks beside decodes, more short prompts than one pass takes, and a hit.
JOBS = [
    Job(IDS[:90], 12, prompt_logprobs_from=1),
    Job(IDS[70:75], 14, arrives=1),
    *(Job(random_tokens(3, seed), 8, arrives=4) for seed in range(9)),
    Job(IDS[:43], 6, arrives=6),
    Job(random_tokens(150, 0), 5, prompt_logprobs_from=100, arrives=7),
]


@pytest.fixture(params=["static", "unified", "llama"])
def pool(request):
    return request.param


@pytest.fixture(params=["flashattention", "trtllm_mha"])
def engine(request, pool):
    if request.param == "trtllm_mha":
        pytest.importorskip("flashinfer")
        if not current_gpu().is_hopper:
            pytest.skip("needs a Hopper GPU")
    return engine_with(
        pool,
        Target("cuda", request.param, graphs=True),
        dtype="bfloat16",
        kv_cache_dtype="bfloat16",
        block_size=16,
        max_num_seqs=14,
        max_num_batched_tokens=48,
    )


@pytest.mark.parametrize("graphs", [True, False])
def test_answers_stay_near_the_plain_run(engine, graphs):
    with mock.patch.object(engine.runner, "use_graphs", graphs):
        assert_near_plain(engine, *JOBS)


def test_a_hit_rebuilds_its_windows(engine):
    """A rebuild's first rows see positions that have no page."""
    history = random_tokens(100, 7)
    run(engine, Job(history, 1))
    evict_windows(engine)
    (result,) = assert_near_plain(engine, Job(history + IDS[:3], 30))
    assert result.cached_tokens > 0


def test_a_capture_amid_live_requests_writes_only_to_the_sink(engine):
    def pages():
        spaces = engine.cache.allocators
        return [buffer[1:].clone() for space in spaces for buffer in pool_bytes(engine, space)]

    def capture_again(step):
        if step == 7:
            assert len(engine.scheduler.running) > 1
            before = pages()
            capture(engine)
            assert all(map(torch.equal, before, pages()))

    run(engine, *JOBS, after_step=capture_again)


@pytest.mark.parametrize("graphs", [True, False])
def test_a_decode_step_never_synchronises(engine, graphs):
    jobs = [Job(IDS[:30], 40, logprobs=None), Job(IDS[30:35], 40, logprobs=None)]
    with mock.patch.object(engine.runner, "use_graphs", graphs):
        num_tokens = count_tokens_without_synchronising(engine, jobs, num_steps=10)
    assert num_tokens == 10 * len(jobs)
