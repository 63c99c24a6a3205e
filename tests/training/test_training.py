"""The training code's forward pass, against the engine and the reference on what it exports."""

import json
import random
from unittest import mock

import pytest
import torch

from minidsv4 import LLM, ReferenceModel, SamplingParams
from training.topics import draw_topic
from training.train import train

# This is longer than the window, and than all candidate blocks together.
PROMPT = random.Random(1).choices(range(11, 300), k=80)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.fixture(scope="module")
def model(folder):
    rng = random.Random(0)
    topics = [draw_topic(rng, ["fern", "lamp"]) for _ in range(40)]
    stories = [
        dict(
            hero=topic.hero,
            request=topic.request,
            story=f"Once there was {topic.subject}. It was glad.",
        )
        for topic in topics
    ]
    corpus = folder / "stories.jsonl"
    corpus.write_text("\n".join(map(json.dumps, stories)))
    return train(corpus, folder, steps=5, draft_steps=2, batch=2, device="cpu")


@torch.no_grad()
def forward(model, token_ids, replay_start=0, rounds_caches=False):
    model.rounds_caches = rounds_caches
    return model(torch.tensor([token_ids]), torch.tensor([replay_start]))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("replay_start", [0, 34])
def test_logits(model, folder, replay_start):
    expected = ReferenceModel.load(folder).forward(PROMPT, replay_start).logits
    assert_close(forward(model, PROMPT, replay_start).logits[0, replay_start:], expected)


def test_the_engine_serves_the_export(model, folder):
    llm = LLM(folder, device="cpu", kv_cache_dtype="float32", max_model_len=128)
    params = SamplingParams(max_tokens=0, prompt_logprobs_from=50)
    (answer,) = llm.generate(PROMPT, params)
    served = torch.tensor([token.logprob for token in answer.prompt_logprobs])

    logits = forward(model, PROMPT, 50 - model.config.sliding_window).logits[0]
    assert_close(logits.log_softmax(-1)[range(49, 79), PROMPT[50:]], served)


def test_logits_with_rounded_caches(model, folder):
    # Only the first rows are compared: later ones may follow a value that rounded the other way.
    expected = ReferenceModel.load(folder, rounding=True).forward(PROMPT).logits[:8]
    assert_close(forward(model, PROMPT, rounds_caches=True).logits[0, :8], expected)
    unrounded = forward(model, PROMPT).logits[0, :8]
    assert (unrounded - expected).abs().amax(1).min() > 1e-3


def test_training_goes_on_from_an_export(model, folder, tmp_path):
    with mock.patch("torch.optim.AdamW.step"), mock.patch("training.train.BIAS_UPDATE_RATE", 0):
        again = train(folder / "stories.jsonl", tmp_path, 1, 1, 2, "cpu", start=folder)
    assert_close(forward(again, PROMPT).logits, forward(model, PROMPT).logits)


def test_drafts(model, folder):
    reference = ReferenceModel.load(folder)
    expected = reference.draft(reference.forward(PROMPT), 73, PROMPT[74])
    token_ids = PROMPT[:75] + expected.tokens.tolist()
    taps = forward(model, token_ids).taps
    with torch.no_grad():
        draft = model.draft(torch.tensor([token_ids]), taps, anchors=torch.tensor([[20, 73]]))
    assert_close(draft.logits[0, 1], expected.logits)
    assert_close(draft.confidence[0, 1], expected.confidence)
