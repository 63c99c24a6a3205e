"""From tokens to text: characters, stop strings, and where an answer ends."""

import random

import pytest
import tokenizers
from serving import EOS, SMALL, SMOLLM

from minidsv4 import SamplingParams
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Logprobs, Output
from minidsv4.text.output_processor import OutputProcessor
from minidsv4.text.tokenizer import Tokenizer

TEXT = "Naïve 龘 cats 🐈‍⬛ say: aab abab abc, then\n\nmore."


def load(model):
    return Tokenizer(EngineOptions(model=str(model)))


def read(tokenizer, tokens, run, reason="length", **params):
    """As if each step accepted `run` tokens. Gives the text, its length and the reason."""
    processor = OutputProcessor(tokenizer, [0], SamplingParams(**params))
    deltas = []
    for start in range(0, len(tokens), run):
        accepted = tokens[start : start + run]
        is_last = start + run >= len(tokens)
        output = Output(
            request_id=0,
            cached_tokens=0,
            tokens=accepted,
            logprobs=[Logprobs(-1, [])] * len(accepted),
            finish_reason=reason if is_last else None,
        )
        finished = processor.process(output)
        deltas.append(processor.take_delta())
        if finished:
            break
    num_tokens = processor.num_output_tokens
    assert num_tokens == sum(len(delta.token_ids) for delta in deltas)
    assert num_tokens == sum(len(delta.logprobs) for delta in deltas)
    return "".join(delta.text for delta in deltas), num_tokens, deltas[-1].finish_reason


@pytest.mark.parametrize("model", [SMALL, SMOLLM], ids=["tiny", "smollm"])
def test_streamed_text_is_the_librarys_decoding(model):
    tokenizer, rng = load(model), random.Random(0)
    assert read(tokenizer, tokenizer.encode(TEXT), 1)[0] == TEXT
    for _ in range(300):
        # The low ids hold many parts of characters, and most high ones are unknown.
        tokens = rng.choices(range(rng.choice([300, 60_000])), k=12)
        assert read(tokenizer, tokens, 1)[0] == tokenizer.backend.decode(tokens)


def test_a_sentencepiece_vocabulary_with_byte_fallback(tmp_path):
    vocabulary = {name: token for token, name in enumerate(["▁a", "b", "<0xC3>", "<0xA9>"])}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True)).save(
        f"{tmp_path}/tokenizer.json"
    )
    assert read(load(tmp_path), [1, 0, 2, 3], 1)[0] == "b aé"


@pytest.mark.parametrize(
    "stop", [["abab"], ["ab abc"], ["🐈"], ["N"], ["\n\n", "say: aab", "y:"], ["e."], ["."]]
)
def test_a_stop_string_ends_alike_at_each_offset_of_a_run(stop):
    tokenizer = load(SMALL)
    tokens = tokenizer.encode(TEXT)
    count = next(
        n for n in range(len(tokens) + 1) if any(s in tokenizer.decode(tokens[:n]) for s in stop)
    )
    first = min(stop, key=lambda s: TEXT.index(s) + len(s))
    for run in range(1, 8):
        assert read(tokenizer, tokens, run, stop=stop) == (TEXT.partition(first)[0], count, "stop")


def test_the_start_of_a_stop_string_is_released_at_the_end():
    tokenizer = load(SMALL)
    tokens = tokenizer.encode(TEXT)
    assert read(tokenizer, tokens, 1, stop=["more.!"]) == (TEXT, len(tokens), "length")
    assert read(tokenizer, [*tokens, EOS], 3, "stop", stop=["more.!"]) == (
        TEXT,
        len(tokens) + 1,
        "stop",
    )


def test_a_special_tokens_spelling_stops_although_it_has_no_text():
    tokenizer = load(SMALL)
    assert read(tokenizer, tokenizer.encode("a<｜User｜>b"), 3, stop=["<｜User｜>"]) == (
        "a",
        2,
        "stop",
    )
