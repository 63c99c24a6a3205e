"""The real lm_eval against a real server, compared with its own `hf` backend.

The tasks are model-generated.
"""

import datasets
import lm_eval
import pytest
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager
from serving import SMOLLM

DOCUMENTS = [
    {
        "question": "What is the capital of France?",
        "choices": ["Paris", "a naïve café"],
        "label": 0,
    },
    {"question": "What is two plus two?", "choices": ["five 🐈", "four"], "label": 1},
]
PROMPT = "Question: {{question}}\nAnswer:"
TASKS = {
    "multiple_choice": {
        "doc_to_text": PROMPT,
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "loglikelihood_rolling": {
        "doc_to_text": "",
        "doc_to_target": "{{question}} " * 6,
    },  # longer than one window
    "generate_until": {
        "doc_to_text": PROMPT,
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {
            "until": ["\n", ".", "Q:", "A:", "Question:"],
            "max_gen_toks": 8,
            "do_sample": False,
        },
    },
}


def responses(model, kinds=TASKS, **options):
    def data(**_):
        return datasets.DatasetDict(test=datasets.Dataset.from_list(DOCUMENTS))

    tasks = [
        {"task": k, "output_type": k, "custom_dataset": data, "test_split": "test"} | TASKS[k]
        for k in kinds
    ]
    manager = TaskManager(include_defaults=False)
    samples = lm_eval.simple_evaluate(
        model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
    )["samples"]
    return {
        kind: [item for sample in samples[kind] for item in sample["filtered_resps"]]
        for kind in kinds
    }


@pytest.fixture(scope="module")
def oracle():
    return get_model("hf")(SMOLLM, device="cpu", dtype="float32", max_length=40)


@pytest.fixture(scope="module")
def expected(oracle):
    return responses(oracle)


@pytest.mark.parametrize(
    "tokenizer",
    [{"tokenizer": SMOLLM, "tokenizer_backend": "huggingface"}, {"tokenizer_backend": "remote"}],
)
def test_completions_score_and_generate_as_the_hf_backend(smollm, expected, tokenizer):
    # The API backends keep two tokens of `max_length` for themselves.
    url = f"{smollm.url}/v1/completions"
    got = responses(
        get_model("local-completions")(url, model="tiny", batch_size=4, max_length=42, **tokenizer)
    )
    assert got["generate_until"] == expected["generate_until"]
    assert got["loglikelihood_rolling"] == pytest.approx(
        expected["loglikelihood_rolling"], abs=1e-3
    )
    for (score, greedy), (own, own_greedy) in zip(
        got["multiple_choice"], expected["multiple_choice"], strict=True
    ):
        assert score == pytest.approx(own, abs=1e-3) and greedy == own_greedy


def test_chat_completions_generate_as_the_hf_backend(smollm, oracle, monkeypatch):
    monkeypatch.setattr(oracle, "_max_length", 100)
    ours = get_model("local-chat-completions")(f"{smollm.url}/v1/chat/completions", model="tiny")
    got, expected = (
        responses(model, ["generate_until"], apply_chat_template=True) for model in (ours, oracle)
    )
    assert got == expected and all(got["generate_until"])
