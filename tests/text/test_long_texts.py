"""Large inputs are measured and tokenised piecewise, with the results that the whole would give."""

import json
import random

import pytest
import tokenizers
from serving import SMALL, SMOLLM

from minidsv4 import RequestError
from minidsv4.configs.options import EngineOptions
from minidsv4.text import chunked_encoding
from minidsv4.text.json_size import JsonSize, measure_json
from minidsv4.text.tokenizer import Tokenizer

PIECES = ["the", " cat", "don't", "'", " ", "   ", "\n", "\n\n", "1234567", ".", "...", "e\u0301"]
PIECES += ["中文，", "😀", "a" * 300, "</think>", "<｜User｜>", "<|im_start|>", "<s>"]


def random_text(seed):
    return "".join(random.Random(seed).choices(PIECES, k=3000))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's: a space goes before the text, and merges may cross words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    replace_spaces = tokenizers.normalizers.Replace(" ", "▁")
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), replace_spaces]
    )
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>", "</s>"])
    backend.train_from_iterator([random_text(99)], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("model", [SMALL, SMOLLM, None], ids=["deepseek", "smollm", "llama"])
def test_chunks_give_the_ids_of_the_whole_text(model, sentencepiece, monkeypatch):
    monkeypatch.setattr(chunked_encoding, "CHUNK_CHARS", 300)
    tokenizer = Tokenizer(EngineOptions(model=str(model or sentencepiece)))
    for text in ["", " ", random_text(0), random_text(1)]:
        for add_special_tokens in (False, True):
            whole = tokenizer.backend.encode(text, add_special_tokens=add_special_tokens)
            assert tokenizer.encode(text, add_special_tokens) == whole.ids


def test_a_text_is_given_up_once_it_has_too_many_tokens():
    tokenizer = Tokenizer(EngineOptions(model=str(SMALL)))
    with pytest.raises(RequestError, match="limit of 20000 tokens"):
        tokenizer.encode("a," * 100_000, max_tokens=20_000)


@pytest.mark.parametrize("text", ["", ',{["', '\\",[', "\\", '\\\\"\\\\,', "é,😀"])
def test_what_is_inside_a_string_is_not_counted(text):
    document = json.dumps({text: [1, text, {}], "other": None}).encode()
    assert measure_json(document) == JsonSize(num_structures=6, num_values=4)
