"""Decoder replay."""

import pytest
import torch
from helpers.checkpoints import IDS, QUICK, WINDOW, random_tokens
from helpers.engines import engine_for
from helpers.jobs import Job, run
from helpers.oracles import assert_close, assert_plain, assert_same, plain
from helpers.probes import layer_rows, watch

CUT = 6
LAYERS = 10
TAPPED = (7, 8, 9)
# Rows of a long prompt.
REPLAYED = dict(bounded=WINDOW, exact=1 + (LAYERS - 1 - CUT) * (WINDOW - 1))


@pytest.mark.parametrize("length", [1, 22, 23, 49, 101])
@pytest.mark.sample("22", "23", "101")
def test_exact_equals_off(length):
    job = Job(IDS[:length], 8)
    assert_same(
        run(engine_for(decoder_replay="exact", proposals=3), job)[0], plain(job, QUICK, "off")
    )


def test_exact_equals_off_on_the_taps_and_no_later_start_does():
    def taps(mode, late=0):
        engine = engine_for(decoder_replay=mode, proposals=3)
        delay = watch(engine.model, "replay_start", lambda start, *_: start + late)
        with delay, layer_rows(engine, lambda before, *_: before.mean(1)) as seen:
            run(engine, Job(IDS[:75], 1))
        return torch.stack([seen[0, layer, p] for layer in TAPPED for p in range(75 - WINDOW, 75)])

    off = taps("off")
    assert_close(taps("exact"), off)
    assert (taps("exact", late=1) - off).abs().max() > 1e-3


@pytest.mark.parametrize("mode", REPLAYED)
def test_later_layers_run_only_the_rows_from_the_replay_start_on(mode):
    engine = engine_for(decoder_replay=mode)
    with layer_rows(engine, lambda before, *_: before) as seen:
        run(engine, Job(IDS[:5], 4), Job(IDS[20:80], 3))
    for layer in range(LAYERS):
        first = 0 if layer < CUT else 60 - REPLAYED[mode]
        assert [p for p in range(70) if (1, layer, p) in seen] == list(range(first, 62))
    assert engine.counters.rows_skipped_by_replay == 60 - REPLAYED[mode]


@pytest.mark.parametrize("mode", REPLAYED)
@pytest.mark.sample("bounded")
def test_replay_does_not_start_in_a_released_page(mode):
    engine = engine_for(decoder_replay=mode, block_size=2, proposals=3)
    run(engine, Job(IDS[:60], 1))
    for shared in range(WINDOW - 1, 2 * WINDOW + 2):
        # The replay starts where the cached prefix ends, and then inside it.
        prompts = (
            IDS[:shared] + random_tokens(REPLAYED[mode], shared),
            IDS[: shared + REPLAYED[mode]],
        )
        results = assert_plain(engine, *(Job(prompt, 2) for prompt in prompts))
        assert [result.cached_tokens for result in results] == [shared // 2 * 2] * 2


@pytest.mark.parametrize("mode", REPLAYED)
def test_prompt_logprobs_read_no_row_that_replay_dropped(mode):
    engine = engine_for(decoder_replay=mode, proposals=3)
    echo = Job(IDS[: 3 * WINDOW], prompt_logprobs_from=1)
    other = Job(IDS[:35])
    for _ in ("cold", "cached"):
        beside, result = run(engine, other, echo)
        assert len(result.prompt_logprobs) == 3 * WINDOW - 1 and result.cached_tokens == 0
        assert_same(result, plain(echo, QUICK, "off"))
        assert_same(beside, plain(other, QUICK, mode))


def test_a_hit_stops_before_the_first_scored_row():
    engine = engine_for(decoder_replay="off")
    run(engine, Job(IDS[:40], 1))
    results = assert_plain(
        engine, *(Job(IDS[:40], 0, prompt_logprobs_from=first) for first in (16, 17))
    )
    assert [(r.cached_tokens, len(r.prompt_logprobs), r.tokens) for r in results] == [
        (12, 24, []),
        (16, 23, []),
    ]
