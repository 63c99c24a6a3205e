"""The reference against the stored vectors, which were computed outside the project."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from minidsv4 import ReferenceModel
from minidsv4.configs.files import load_config
from minidsv4.reference.engram import NgramHasher, load_token_classes
from minidsv4.reference.ops import topk
from minidsv4.reference.rounding import COMPRESSED, INDEX, WINDOW, round_trip

CHECKPOINT = Path(__file__).parents[1] / "data" / "v41" / "checkpoint"
EXPECTED = load_file(CHECKPOINT.parent / "expected.safetensors")
CONFIG = load_config(CHECKPOINT)
IDS = EXPECTED["ids"].tolist()

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.float32, torch.float64]


@functools.cache
def load(**options):
    return ReferenceModel.load(CHECKPOINT, **options)


def assert_close(actual, expected, atol=1e-3):
    torch.testing.assert_close(actual.to(expected), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rounding", "key"), [(False, "logits"), (True, "rounded.logits")])
def test_logits(device, dtype, rounding, key):
    logits = load(device=device, dtype=dtype, rounding=rounding).forward(IDS).logits
    assert logits.dtype == dtype
    assert_close(logits, EXPECTED[key])


@pytest.mark.parametrize("num_tokens", [1, 2, 3, 9, 38])
@pytest.mark.parametrize(("rounding", "key"), [(False, "logits"), (True, "rounded.logits")])
def test_a_prefix_has_the_same_logits(num_tokens, rounding, key):
    logits = load(rounding=rounding).forward(IDS[:num_tokens]).logits
    assert_close(logits, EXPECTED[key][:num_tokens])


def test_streams_after_each_layer():
    values = torch.stack([streams.values[:12] for streams in load().forward(IDS).streams])
    assert_close(values, EXPECTED["stream_after_layer"])


def test_engram_rows():
    token_classes = load_token_classes(CHECKPOINT, CONFIG)
    hashers = [NgramHasher(CONFIG, layer_id, token_classes) for layer_id in CONFIG.engram_layer_ids]
    rows = torch.stack([hasher(EXPECTED["ids"]) for hasher in hashers], dim=1)
    assert torch.equal(rows, EXPECTED["engram_rows"])


@pytest.mark.parametrize("device", DEVICES)
def test_bounded_replay(device):
    model = load(device=device)
    replay_start = model.replay_start("bounded", 75)
    output = model.forward(IDS, replay_start)
    assert_close(output.logits[74 - replay_start :], EXPECTED["bounded_75.logits"])

    num_rows = [len(streams.values) for streams in output.streams]
    assert num_rows == [101] * 7 + [101 - 67] * 3


def test_exact_replay_equals_off_and_has_no_row_to_spare():
    model = load(dtype=torch.float64)
    window = CONFIG.sliding_window
    replay_start = model.replay_start("exact", 75)
    assert replay_start == 53

    off = model.forward(IDS[:75], model.replay_start("off", 75))
    exact = model.forward(IDS[:75], replay_start)
    late = model.forward(IDS[:75], replay_start + 1)
    assert_close(exact.logits[-1], off.logits[-1], atol=1e-10)
    assert_close(exact.taps[-window:], off.taps[-window:], atol=1e-10)
    assert (late.taps[-window:] - off.taps[-window:]).abs().max() > 1e-3


@pytest.mark.parametrize("mode", ["off", "bounded", "exact"])
def test_a_short_prompt_is_replayed_whole(mode):
    assert load().replay_start(mode, 5) == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["off", "exact"])
@pytest.mark.parametrize("position", [4, 37, 74])
def test_draft(device, mode, position):
    model = load(device=device)
    output = model.forward(IDS, model.replay_start(mode, position + 1))
    draft = model.draft(output, position, IDS[position + 1])
    assert draft.tokens.tolist() == EXPECTED[f"draft_{position}.tokens"].tolist()
    assert_close(draft.logits, EXPECTED[f"draft_{position}.logits"])
    assert_close(draft.confidence, EXPECTED[f"draft_{position}.confidence"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["window", "compressed", "index"])
def test_round_trip(device, dtype, name):
    block_format = {"window": WINDOW, "compressed": COMPRESSED, "index": INDEX}[name]
    rounded = round_trip(EXPECTED["round.input"].to(device, dtype), block_format)
    assert torch.equal(rounded.cpu(), EXPECTED[f"round.{name}"].to(dtype))


def test_without_selection(tmp_path):
    shutil.copytree(CHECKPOINT, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"].update(
        index_topk=128, candidate_source_layer_id=-1, num_experts_per_tok=8
    )
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert_close(ReferenceModel.load(tmp_path).forward(IDS).logits, EXPECTED["smooth.logits"])

    # These values were not kept away from rounding ties, so only the overall error is bounded.
    rounded = ReferenceModel.load(tmp_path, rounding=True).forward(IDS).logits
    expected = EXPECTED["smooth_rounded.logits"]
    assert (rounded - expected).norm() / expected.norm() < 0.07


def test_ties_go_to_the_lower_index():
    scores = torch.zeros(100)
    scores[0] = -torch.inf
    scores[50] = 1
    assert topk(scores, 4).tolist() == [50, 1, 2, 3]
    assert topk(scores[:3], 4).tolist() == [1, 2, -1]
