"""A tokenizer in SentencePiece's style: its leading space, and an end token that only it names."""

import json
import random

import pytest
import tokenizers
from answer_helpers import load_format, served_model, write_config
from serving import HELLO
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from minidsv4 import LLM, SamplingParams
from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Logprobs, Output
from minidsv4.server.handlers.chat_completions import ChatCompletionHandler
from minidsv4.server.handlers.completions import CompletionHandler
from minidsv4.server.handlers.tokenization import detokenize
from minidsv4.server.protocol import ChatCompletionRequest, CompletionRequest, DetokenizeRequest

SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
BOS, CONFIG_EOS, TOKENIZER_EOS = 1, 2, 3
MERGES = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("a", "b")]
WORDS = ["▁", "a", "b", ".", *map("".join, MERGES)]
PIECES = [*SPECIAL, *WORDS, *[f"<0x{byte:02X}>" for byte in range(256)]]
IDS = {piece: token_id for token_id, piece in enumerate(PIECES)}
E_ACUTE = [IDS["<0xC3>"], IDS["<0xA9>"]]
TEMPLATE = "<s>{% for m in messages %}{{ m.role[0] }}.{{ m.content }}<|end|>{% endfor %}"


def write_model(folder, style):
    """Llama 2's tokenizer adds the space in its normalizer, and later ones in a pre-tokenizer."""
    backend = tokenizers.Tokenizer(models.BPE(IDS, MERGES, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIAL)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if style == "normalizer":
        prepend = normalizers.Prepend("▁")
        backend.normalizer = normalizers.Sequence([prepend, normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style)
    if style != "never":
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "<|end|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_config(folder, len(PIECES), CONFIG_EOS)
    return folder


@pytest.fixture(scope="module", params=["normalizer", "first", "never"])
def model(request, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("sentencepiece"), request.param)
    return served_model(load_format(folder))


@pytest.fixture(scope="module")
def oracle(model):
    return PreTrainedTokenizerFast.from_pretrained(model.root)


def answers():
    rng = random.Random(0)
    parts = [E_ACUTE, [BOS], *[[IDS[word]] for word in WORDS]]
    return [[token for part in rng.choices(parts, k=4) for token in part] for _ in range(40)]


def respond(handler, tokens):
    logprobs = [Logprobs(-1.0, [])] * len(tokens)
    handler.process_output(0, Output(0, 0, tokens, logprobs, finish_reason="length"))
    (choice,) = handler.full_response()["choices"]
    return choice


@pytest.mark.parametrize("prompt", ["ab b", "a<|end|>", ""])
def test_a_completion_continues_its_prompt(model, oracle, prompt):
    prompt_ids = oracle.encode(prompt)

    def text_after_prompt(tokens):
        start = oracle.decode(prompt_ids, skip_special_tokens=True)
        return oracle.decode(prompt_ids + tokens, skip_special_tokens=True).removeprefix(start)

    for tokens in answers():
        choice = respond(
            CompletionHandler(model, CompletionRequest(prompt=prompt, logprobs=0)), tokens
        )
        assert choice["text"] == text_after_prompt(tokens)
        # A token begins where the whole characters before it end.
        cuts = [cut - (token == E_ACUTE[1]) for cut, token in enumerate(tokens)]
        offsets = [len(text_after_prompt(tokens[:cut])) for cut in cuts]
        assert choice["logprobs"]["text_offset"] == offsets


@pytest.mark.parametrize("prompt", ["ab b.", "é ab", "a<|end|>b a"])
def test_an_echoed_text_has_the_offsets_of_its_encoding(model, oracle, prompt):
    request = CompletionRequest(prompt=prompt, logprobs=0, echo=True)
    choice = respond(CompletionHandler(model, request), [IDS["▁a"], IDS["b"]])
    assert choice["text"] == prompt + " ab"
    spans = oracle(prompt, return_offsets_mapping=True)["offset_mapping"]
    offsets = [start for start, _ in spans] + [len(prompt), len(prompt) + 2]
    assert choice["logprobs"]["text_offset"] == offsets


def test_echoed_ids_and_detokenize_are_transformers_decoding(model, oracle):
    for tokens in answers():
        tokens = [*tokens, IDS["."]]
        text = oracle.decode(tokens)
        assert json.loads(detokenize(model, DetokenizeRequest(tokens=tokens))) == {"prompt": text}
        request = CompletionRequest(prompt=tokens, logprobs=0, echo=True)
        choice = respond(CompletionHandler(model, request), [IDS["▁a"]])
        assert choice["text"] == text + " a"
        cuts = [cut - (token == E_ACUTE[1]) for cut, token in enumerate(tokens)]
        offsets = [len(oracle.decode(tokens[:cut])) for cut in cuts] + [len(text)]
        assert choice["logprobs"]["text_offset"] == offsets


def test_a_chat_answer_starts_a_text_unless_it_continues_one(model, oracle):
    begun = [*HELLO, {"role": "assistant", "content": "ab"}]
    for tokens in answers():
        handler = ChatCompletionHandler(model, ChatCompletionRequest(messages=HELLO))
        content = respond(handler, tokens)["message"]["content"]
        assert content == oracle.decode(tokens, skip_special_tokens=True)

        request = ChatCompletionRequest(messages=begun, continue_final_message=True)
        content = respond(ChatCompletionHandler(model, request), tokens)["message"]["content"]
        assert "ab" + content == oracle.decode([IDS["ab"], *tokens], skip_special_tokens=True)


def test_an_end_token_that_only_the_tokenizer_names_ends_answers_and_grammars(tmp_path):
    folder = write_model(tmp_path, "first")
    llm = LLM(folder, load_format="dummy", device="cpu", max_model_len=64)
    for eos_token in (CONFIG_EOS, TOKENIZER_EOS):
        params = SamplingParams(temperature=0, max_tokens=4, logit_bias={eos_token: 100})
        (answer,) = llm.generate("a", params)
        assert (answer.token_ids, answer.finish_reason) == ([eos_token], "stop")
    (answer,) = llm.generate("a", params.model_copy(update={"ignore_eos": True}))
    assert answer.finish_reason == "length"
    (answer,) = llm.generate("a", params.model_copy(update={"grammar": "start: /b+/"}))
    assert (answer.text, answer.token_ids[-1]) == ("b", TOKENIZER_EOS)


def test_the_end_token_comes_from_the_tokenizer_that_is_used(tmp_path):
    write_config(tmp_path, len(PIECES), CONFIG_EOS)
    assert checked_config(EngineOptions(model=str(tmp_path))).eos_token_id == [CONFIG_EOS]
    (tmp_path / "other").mkdir()
    other = write_model(tmp_path / "other", "first")
    options = EngineOptions(model=str(tmp_path), tokenizer=str(other))
    assert checked_config(options).eos_token_id == [CONFIG_EOS, TOKENIZER_EOS]
