"""`LLM.generate`, with the penalties, biases and grammars that it reaches in the sampler."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from helpers.checkpoints import CHECKPOINT, QUICK
from serving import BRIEF, SMALL, SMALL_OPTIONS, SMOLLM, TOKENIZER, WEATHER
from transformers import AutoModelForCausalLM, AutoTokenizer

from minidsv4 import LLM, RequestError, SamplingParams, StartupError
from minidsv4.engine.sampling import penalties, sampler
from minidsv4.text.grammars import json_rule

# So that tokens repeat, and the penalties have something to count.
FEW = dict.fromkeys(range(100, 104), 20.0)
SCHEMA = f"start: {json_rule(WEATHER)}"
GREEDY = SamplingParams(temperature=0, max_tokens=6)


def test_the_package_imports_neither_torch_nor_http_and_the_front_end_no_torch():
    code = """import sys, minidsv4
assert not {"torch", "fastapi", "uvicorn"} & set(sys.modules)
import minidsv4.server.lifecycle
assert "torch" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_one_prompt_or_many_as_text_or_ids(plain):
    (one,) = plain.generate("Hello there", GREEDY)
    assert one.prompt_token_ids == TOKENIZER.encode(
        "Hello there"
    ).ids and one.text == TOKENIZER.decode(one.token_ids)
    assert plain.generate(one.prompt_token_ids, GREEDY) == [one]
    many = plain.generate(
        ["Hello there", [5, 6]], [GREEDY, SamplingParams(n=3, seed=1, max_tokens=4)]
    )
    assert many[0] == one and len({tuple(answer.token_ids) for answer in many[1:]}) == 3


@pytest.mark.parametrize("bad", [[512], [], [1.5], "\ud800", "x" * 10**6])
def test_a_bad_prompt_leaves_nothing_behind(plain, bad):
    with pytest.raises(RequestError):
        plain.generate(["fine", bad])
    assert not plain.engine.busy


def test_without_a_tokenizer_ids_work_and_text_is_refused(tmp_path):
    shutil.copy(SMALL / "config.json", tmp_path)
    llm = LLM(tmp_path, **SMALL_OPTIONS, speculative="off")
    assert [(len(answer.token_ids), answer.text) for answer in llm.generate([3, 4], GREEDY)] == [
        (6, "")
    ]
    for prompt, params in [
        ("text", GREEDY),
        ([3], SamplingParams(stop="a")),
        ([3], SamplingParams(grammar=SCHEMA)),
    ]:
        with pytest.raises(RequestError, match=r"tokenizer\.json"):
            llm.generate(prompt, params)
    with pytest.raises(StartupError, match="max_model_length"):
        LLM(tmp_path, max_model_length=5)


def test_a_folder_saved_on_windows_loads_alike(tmp_path):
    for path in CHECKPOINT.iterdir():
        if path.suffix == ".json":
            content = json.loads(path.read_text()) | (
                {} if path.name == "tokenizer.json" else {"unknown": 1}
            )
            text = json.dumps(content, indent=1, ensure_ascii=False)
            (tmp_path / path.name).write_text(text, "utf-8-sig", newline="\r\n")
        else:
            (tmp_path / path.name).symlink_to(path)
    saved, original = (
        LLM(folder, device="cpu", speculative="off") for folder in (tmp_path, CHECKPOINT)
    )
    assert saved.generate("Hello", GREEDY) == original.generate("Hello", GREEDY)


def test_repetition_penalty_is_that_of_transformers():
    prompt = AutoTokenizer.from_pretrained(SMOLLM)(
        "one two one two one two one", return_tensors="pt"
    ).input_ids
    oracle = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = oracle.generate(prompt, max_new_tokens=8, do_sample=False, repetition_penalty=1.6)[
        0, prompt.shape[1] :
    ]
    params = [
        SamplingParams(temperature=0, max_tokens=8, repetition_penalty=penalty)
        for penalty in (1.6, 1)
    ]
    penalised, free = LLM(SMOLLM, device="cpu", kv_cache_tokens=256).generate(
        [prompt[0].tolist()] * 2, params
    )
    assert penalised.token_ids == expected.tolist() != free.token_ids


def test_presence_frequency_and_bias_follow_openais_formula(plain, monkeypatch):
    monkeypatch.setattr(penalties, "POSITIONS_AT_ONCE", 5)
    bias = {token: 20 + token % 3 for token in FEW}
    prompt = [100, 100, 101]
    params = SamplingParams(
        temperature=0, max_tokens=16, presence_penalty=1.1, frequency_penalty=0.7, logit_bias=bias
    )
    tokens = plain.generate(prompt, params)[0].token_ids
    for done, token in enumerate(tokens):
        scoring = SamplingParams(max_tokens=0, logprobs=0, prompt_logprobs_from=len(prompt) + done)
        scored = plain.generate(
            [prompt + tokens[:done] + [candidate] for candidate in bias], scoring
        )
        counts = Counter(tokens[:done])
        own = {t: answer.prompt_logprobs[0].logprob for t, answer in zip(bias, scored, strict=True)}
        assert token == max(
            bias, key=lambda t: own[t] + bias[t] - 0.7 * counts[t] - 1.1 * (counts[t] > 0)
        )


@pytest.mark.parametrize("grammars", [False, True])
@pytest.mark.parametrize(
    ("device", "overlap"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
@pytest.mark.sample("False-False", "True-True")
def test_speculation_changes_no_penalised_or_constrained_answer(
    monkeypatch, device, overlap, grammars
):
    """Proposals are the right tokens with a few wrong ones, so runs of every length are accepted.

    With three requests at once, the second grammar is prefilled in a step whose decodes have
    proposals and no grammar.
    """
    if grammars and device == "cuda":
        pytest.importorskip("llguidance")
    model, options = (
        (SMALL, SMALL_OPTIONS) if device == "cpu" else (QUICK, {"kv_cache_dtype": "float32"})
    )
    options = options | {
        "dtype": "float32",
        "enforce_eager": True,
        "kv_cache_tokens": 1024,
        "max_num_seqs": 3,
    }
    common = {"max_tokens": 40, "seed": 3}
    params = [
        SamplingParams(
            **common, logit_bias=FEW, frequency_penalty=0.5, presence_penalty=-0.3, temperature=0
        ),
        SamplingParams(**common, grammar=SCHEMA, logit_bias=BRIEF, top_k=5),
        SamplingParams(**common, logit_bias=FEW, repetition_penalty=3),
        SamplingParams(**common, grammar="start: /[a-f]{5,12}/", frequency_penalty=2),
        SamplingParams(**common, stop=["e"]),  # takes over a request index with penalties
        SamplingParams(**common),
    ]
    params = [own for own in params if grammars or not own.grammar]
    plain = LLM(model, **options, speculative="off")
    prompts = [[200 + index, 7, 8] for index in range(len(params))]
    expected = [plain.generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]
    llm = LLM(model, **options, num_speculative_tokens=2)
    state = llm.engine.runner.stages.state
    add_proposals = state.add_proposals

    def scripted(request_indices, proposals, counts):
        for index, row in zip(request_indices, proposals, strict=True):
            answer = expected[int(state.token_ids[index, 0]) - 200]
            start = int(state.num_computed[index]) + 1
            right = (answer.prompt_token_ids + answer.token_ids)[start : start + len(row)]
            for k, token in enumerate(right):
                row[k] = token + ((start + k) % 7 == 0)
        add_proposals(request_indices, proposals, counts)

    monkeypatch.setattr(state, "add_proposals", scripted)
    monkeypatch.setattr(sampler, "ROWS_AT_ONCE", 5)
    llm.engine.overlap = overlap
    assert llm.generate(prompts, params) == expected
    assert llm.engine.counters.accepted_tokens > llm.engine.counters.drafts
    assert not grammars or re.fullmatch("[a-f]{5,12}", expected[3].text)
