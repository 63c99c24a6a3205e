"""Loading checkpoints, and what the reference says about bad input."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from minidsv4 import LLM, ReferenceModel, RequestError, SamplingParams, StartupError
from minidsv4.configs.files import load_config
from minidsv4.configs.hub import BUNDLED, locate
from minidsv4.reference.checkpoint import Checkpoint, read_tensors, unpack_e2m1

DATA = Path(__file__).parents[1] / "data"
CHECKPOINT = DATA / "v41" / "checkpoint"
EXPECTED = load_file(DATA / "v41" / "expected.safetensors")
WKV = "layers.0.attn.wkv"


@pytest.fixture(scope="module")
def model():
    return ReferenceModel.load(CHECKPOINT)


def write_checkpoint(folder, tensors, **config_changes):
    config = json.loads((CHECKPOINT / "config.json").read_text())
    config["text_config"].update(config_changes)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(CHECKPOINT / "tokenizer.json", folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_the_bundled_model_continues_a_story_as_the_engine_does():
    tokenizer = Tokenizer.from_file(str(locate(BUNDLED, []) / "tokenizer.json"))
    text = "<｜begin▁of▁sentence｜><｜User｜>Tell me a story about a fox.<｜Assistant｜></think>"
    prompt = tokenizer.encode(text).ids
    bundled = ReferenceModel.load()
    replay_start = bundled.replay_start("bounded", len(prompt))
    answer = []
    for _ in range(16):
        answer.append(int(bundled.forward(prompt + answer, replay_start).logits[-1].argmax()))
    assert tokenizer.decode(answer).startswith("Once upon a time, there was a fox")

    llm = LLM(device="cpu", kv_cache_dtype="float32", speculative="off", max_model_len=64)
    (served,) = llm.generate(prompt, SamplingParams(max_tokens=16, temperature=0))
    assert served.token_ids == answer


def test_a_checkpoint_of_plain_floats(tmp_path):
    stored = read_tensors(CHECKPOINT)
    config = load_config(CHECKPOINT)
    weights = Checkpoint(CHECKPOINT, config, stored, torch.float32, torch.device("cpu"))
    plain = {}
    for name, tensor in stored.items():
        if not name.endswith(".scale"):
            shape = unpack_e2m1(tensor).shape if tensor.dtype == torch.int8 else tensor.shape
            plain[name] = weights.tensor(name, *shape)
    folder = write_checkpoint(tmp_path, plain, quantization_config=None)
    logits = ReferenceModel.load(folder).forward(EXPECTED["ids"]).logits
    torch.testing.assert_close(logits, EXPECTED["logits"], atol=1e-3, rtol=0)


def test_the_markov_head_under_its_other_names(tmp_path):
    tensors = read_tensors(CHECKPOINT)
    head = "mtp.2.markov_head"
    tensors[f"{head}.markov_w1.weight"] = tensors.pop(f"{head}.embed.weight")
    tensors[f"{head}.markov_w2.weight"] = tensors.pop(f"{head}.head.weight")
    model = ReferenceModel.load(write_checkpoint(tmp_path, tensors))
    draft = model.draft(model.forward(EXPECTED["ids"][:5]), 4, EXPECTED["ids"][5])
    assert torch.equal(draft.tokens, EXPECTED["draft_4.tokens"])


def test_a_checkpoint_without_a_drafter(tmp_path):
    tensors = {name: x for name, x in read_tensors(CHECKPOINT).items() if "mtp." not in name}
    folder = write_checkpoint(
        tmp_path, tensors, num_nextn_predict_layers=0, dspark_target_layer_ids=[]
    )
    model = ReferenceModel.load(folder)
    output = model.forward([5, 6, 7])
    assert output.taps.shape == (3, 0, 128)
    with pytest.raises(RequestError, match="no DSpark drafter"):
        model.draft(output, 2, 8)


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        (f"{WKV}.weight", None, f"no tensor {WKV}.weight"),
        (f"{WKV}.scale", None, f"no tensor {WKV}.scale"),
        (f"{WKV}.weight", torch.zeros(3, 4), r"shape \[3, 4\], but the config implies \[64, 128\]"),
        (f"{WKV}.weight", torch.zeros(64, 128).long(), "neither plain floats nor"),
        (f"{WKV}.scale", torch.ones(2, 4), "should be E8M0"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, replacement, message):
    tensors = read_tensors(CHECKPOINT)
    del tensors[name]
    if replacement is not None:
        tensors[name] = replacement
    with pytest.raises(StartupError, match=message):
        ReferenceModel.load(write_checkpoint(tmp_path, tensors))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "not valid JSON"),
        ("tokenizer.json", "Engram needs"),
        ("model.safetensors", "cannot read"),
    ],
)
def test_a_truncated_file_is_named(tmp_path, file, message):
    path = write_checkpoint(tmp_path, read_tensors(CHECKPOINT)) / file
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(StartupError, match=message):
        ReferenceModel.load(tmp_path)


def test_bad_arguments_of_load(tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        ReferenceModel.load(tmp_path / "absent")
    with pytest.raises(StartupError, match="implements deepseek_v41, not deepseek_v4"):
        ReferenceModel.load(DATA / "v4" / "checkpoint")
    with pytest.raises(StartupError, match="dtype must be"):
        ReferenceModel.load(dtype=torch.bfloat16)
    with pytest.raises(StartupError, match="device abacus cannot be used"):
        ReferenceModel.load(device="abacus")
    shutil.copy(CHECKPOINT / "config.json", tmp_path)
    with pytest.raises(StartupError, match="has no model"):
        ReferenceModel.load(tmp_path)


@pytest.mark.parametrize(
    ("token_ids", "replay_start", "message"),
    [
        ([], 0, "number of tokens must be between 1 and 4096, not 0"),
        ([1] * 4097, 0, "number of tokens must be between 1 and 4096, not 4097"),
        ([1, 512], 0, "token id must be between 0 and 511, not 512"),
        ([1, -1], 0, "token id must be between 0 and 511, not -1"),
        ([1.5], 0, "token id must be an integer"),
        ("a story", 0, "token id must be an integer"),
        (torch.ones(1, 3).long(), 0, "one sequence"),
        (7, 0, "one sequence"),
        ([1, 2], 2, "replay_start must be between 0 and 1"),
    ],
)
def test_bad_arguments_of_forward(model, token_ids, replay_start, message):
    with pytest.raises(RequestError, match=message):
        model.forward(token_ids, replay_start)


def test_bad_arguments_of_replay_start_and_draft(model):
    with pytest.raises(RequestError, match="mode must be one of"):
        model.replay_start("fast", 10)
    with pytest.raises(RequestError, match="prompt_length must be"):
        model.replay_start("bounded", 0)
    output = model.forward(range(20), replay_start=10)
    for position in (16, 20):
        with pytest.raises(RequestError, match="position must be between 17 and 19"):
            model.draft(output, position, 1)
    with pytest.raises(RequestError, match="next_token_id must be"):
        model.draft(output, 19, 512)
