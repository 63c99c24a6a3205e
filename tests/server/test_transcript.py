"""From tokens to text: characters, stop strings, and where an answer ends."""

import random

import pytest
import tokenizers
from serving import EOS, SMALL, SMOLLM

from minidsv4 import SamplingParams
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.request import Logprobs, Output
from minidsv4.text.tokenizer import Tokenizer
from minidsv4.text.transcript import Transcript

TEXT = "Naïve 龘 cats 🐈‍⬛ say: aab abab abc, then\n\nmore."


def load(model):
    return Tokenizer(EngineOptions(model=str(model)))


def read(tokenizer, tokens, run, reason="length", **params):
    """As if each step accepted `run` tokens. Gives the streamed parts."""
    transcript, parts = Transcript(tokenizer, [0], SamplingParams(**params)), []
    for start in range(0, len(tokens), run):
        own, last = tokens[start : start + run], start + run >= len(tokens)
        ended = transcript.add(
            Output(0, 0, own, [Logprobs(-1, [])] * len(own), [], reason if last else None)
        )
        parts.append(transcript.take())
        if ended:
            assert (
                transcript.length
                == sum(len(p.token_ids) for p in parts)
                == sum(len(p.logprobs) for p in parts)
            )
            return "".join(part.text for part in parts), transcript.length, parts[-1].finish_reason


@pytest.mark.parametrize("model", [SMALL, SMOLLM], ids=["tiny", "smollm"])
def test_streamed_text_is_the_librarys_decoding(model):
    tokenizer, rng = load(model), random.Random(0)
    assert read(tokenizer, tokenizer.encode(TEXT), 1)[0] == TEXT
    for _ in range(300):
        tokens = rng.choices(
            range(rng.choice([300, 60_000])), k=12
        )  # many partial characters, or unknown ids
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
