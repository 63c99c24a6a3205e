"""The training code's forward pass, against the engine's on what it exports."""

import json
import random
from unittest import mock

import pytest
import torch
from helpers import Job, assert_close, drafts, engine_for, prompt_logits, random_tokens, run

from training.topics import draw_topic
from training.train import train

PROMPT = [
    token % 300 for token in random_tokens(80, seed=1)
]  # longer than the window, and than all candidates


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("trained"), random.Random(0)
    topics = [draw_topic(rng, ["fern", "lamp"]) for _ in range(40)]
    stories = [
        dict(hero=t.hero, request=t.request, story=f"Once there was {t.told}. It was glad.")
        for t in topics
    ]
    (folder / "stories.jsonl").write_text("\n".join(map(json.dumps, stories)))
    return train(
        folder / "stories.jsonl", folder, steps=5, draft_steps=2, batch=2, device="cpu"
    ), folder


@torch.no_grad()
def forward(model, tokens, replay_start=0, rounds_caches=False):
    model.rounds_caches = rounds_caches
    return model(torch.tensor([tokens]), torch.tensor([replay_start]))


@pytest.mark.parametrize("first", [1, 50])
def test_logits(trained, first):
    model, folder = trained
    logits = forward(model, PROMPT, first - model.c.sliding_window)[0][0]
    assert_close(prompt_logits(engine_for(folder), PROMPT, first), logits[first - 1 :])


def test_logits_with_rounded_caches(trained):
    model, folder = trained
    served = prompt_logits(engine_for(folder, kv_cache_dtype="auto"), PROMPT)
    rounded, plain = (
        (served - forward(model, PROMPT, 0, on)[0][0]).abs().amax(1) for on in (True, False)
    )
    assert (
        rounded[:8].max() < 1e-3 < plain[:8].min()
    )  # later rows may follow a value that rounded the other way


def test_training_goes_on_from_an_export(trained, tmp_path):
    model, folder = trained
    with mock.patch("torch.optim.AdamW.step"), mock.patch("training.train.BALANCING", 0):
        again = train(folder / "stories.jsonl", tmp_path, 1, 1, 2, "cpu", start=folder)
    assert_close(forward(again, PROMPT)[0], forward(model, PROMPT)[0])


def test_drafts(trained):
    model, folder = trained
    with drafts(engine := engine_for(folder, proposals=5, decoder_replay="off")) as seen:
        (result,) = run(engine, Job(PROMPT[:74], 3))
    proposals, logits, confidence = seen[0, 73]
    tokens = PROMPT[:74] + result.tokens[:1] + proposals.tolist()
    with torch.no_grad():
        own_logits, own_confidence, _ = model.draft(
            torch.tensor([tokens]), forward(model, tokens)[1], torch.tensor([[73]])
        )
    assert_close(logits, own_logits[0, 0])
    assert_close(confidence, own_confidence[0, 0])
