"""Streams, traces, new weights and wrong arguments, in the caller's process."""

import re

import numpy as np
import pytest
import torch
from helpers.checkpoints import IDS, tiny_llama, with_tensors
from helpers.oracles import assert_close
from serving import SMALL, SMALL_OPTIONS
from transformers import AutoModelForCausalLM

from minidsv4 import LLM, Completion, RequestError, SamplingParams, StartupError
from minidsv4.engine.startup import reloading
from minidsv4.model.loading.sources import SafetensorsFolder

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
EXACT = dict(device="cpu", kv_cache_tokens=512, decoder_replay="off")


def halved(tensors):
    return {name: tensor / 2 for name, tensor in tensors.items()}


def test_a_stream_adds_up_to_the_completions(plain):
    prompts = ["Hello there", [5, 6]]
    params = SamplingParams(n=2, seed=1, max_tokens=9, stop="e", logprobs=1, prompt_logprobs_from=1)
    totals = {}
    for index, delta in plain.stream(prompts, params):
        total = totals.setdefault(index, Completion(delta.prompt_token_ids))
        assert total.finish_reason is None
        total.text += delta.text
        total.token_ids += delta.token_ids
        total.logprobs += delta.logprobs
        total.prompt_logprobs += delta.prompt_logprobs
        total.finish_reason = delta.finish_reason
    assert totals == dict(enumerate(plain.generate(prompts, params)))


def test_a_stream_that_is_closed_dropped_or_overtaken_aborts(plain):
    expected = plain.generate("a", GREEDY)
    stream = plain.stream("a", GREEDY)
    next(stream)
    assert plain.engine.busy and torch.is_grad_enabled()
    stream.close()
    assert not plain.engine.busy
    next(plain.stream("a", GREEDY))
    assert not plain.engine.busy

    overtaken = plain.stream("a", GREEDY)
    next(overtaken)
    later = plain.stream("a", GREEDY)
    _, first = next(later)
    with pytest.raises(RuntimeError, match="ended by a later call"):
        next(overtaken)
    rest = [token for _, delta in later for token in delta.token_ids]
    assert first.token_ids + rest == expected[0].token_ids


def test_progress_is_shown_only_on_request(plain, capsys):
    plain.generate(["a", "b"], GREEDY)
    assert capsys.readouterr() == ("", "")
    plain.generate(["a", "b"], GREEDY, use_tqdm=True)
    assert re.search("2/2.*12 tokens", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("prompts", "params", "name"),
    [
        (None, None, "not NoneType"),
        (7, None, "not int"),
        (b"ab", None, "not bytes"),
        ([b"ab"], None, "not bytes"),
        ([1.0, 2.0], None, "with float"),
        ([1, True], None, "with bool"),
        (np.array([True]), None, "with bool"),
        (torch.tensor(3), None, "not Tensor"),
        ([[[1]]], None, "with list"),
        ([1, "a"], None, "with str"),
        (["a", 1], None, "not int"),
        ([["a"]], None, "with str"),
        ({"prompt": "a"}, None, "not dict"),
        ([{1: 2}], None, "not dict"),
        ("a", {"max_tokens": 1}, "params .* not dict"),
        ("a", 5, "params .* not int"),
        ("a", [None], "params .* with NoneType"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(plain, prompts, params, name):
    for method in (plain.generate, plain.stream):
        with pytest.raises(RequestError, match=name):
            method(prompts, params)


def test_ids_may_come_in_any_sequence(plain):
    expected = plain.generate([5, 6], GREEDY)
    for ids in [(5, 6), range(5, 7), np.array([[5, 6]]), [np.int32(5), 6], torch.tensor([5, 6])]:
        assert plain.generate(ids, (GREEDY,)) == expected
    assert plain.generate([]) == []


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_logits_and_hidden_states_equal_those_of_transformers(max_tokens):
    wanted = dict(return_logits=True, return_hidden_states=[1], prompt_logprobs_from=7)
    params = SamplingParams(max_tokens=max_tokens, seed=0, ignore_eos=True, **wanted)
    answer, untraced = LLM(tiny_llama(), **EXACT).generate([IDS[:10]] * 2, [params, GREEDY])
    oracle = AutoModelForCausalLM.from_pretrained(tiny_llama(), dtype=torch.float32)
    with torch.no_grad():
        ran = torch.tensor([IDS[:10] + answer.token_ids])[:, :-1]
        expected = oracle(ran, output_hidden_states=True)
    assert answer.logits.shape == (3 + max_tokens, oracle.config.vocab_size)
    assert_close(answer.logits, expected.logits[0, 6:])
    assert_close(answer.hidden_states[1], expected.hidden_states[2][0])
    assert answer.routed_experts is untraced.logits is untraced.hidden_states is None


def test_a_trace_ends_where_a_stop_string_cuts_an_accepted_run():
    llm = LLM(device="cpu", num_speculative_tokens=3, max_model_len=128)
    prompt = "Once upon a time"
    deltas = [delta for _, delta in llm.stream(prompt, SamplingParams(temperature=0))]
    run = next(i for i, delta in enumerate(deltas) if len(delta.token_ids) > 1)
    before = [token for delta in deltas[:run] for token in delta.token_ids]
    kept = [*before, deltas[run].token_ids[0]]
    wanted = dict(return_logits=True, return_hidden_states=[0], return_routed_experts=True)
    params = SamplingParams(temperature=0, stop=llm.tokenizer.decode(kept), **wanted)
    (answer,) = llm.generate(prompt, params)
    assert answer.logits.argmax(1).tolist() == answer.token_ids == kept
    num_positions = len(answer.prompt_token_ids) + len(kept) - 1
    assert len(answer.hidden_states[0]) == len(answer.routed_experts) == num_positions
    assert llm.generate(prompt, params) == [answer]


def test_min_tokens_holds_back_stop_strings(plain):
    letter = plain.tokenizer.backend.token_to_id("a")
    for stop, min_tokens, text in [
        ("a", 0, ""),
        ("a", 3, "aaa"),
        ("aa", 3, "aa"),
        ("a", 5, "aaaaa"),
    ]:
        params = SamplingParams(
            max_tokens=5, min_tokens=min_tokens, stop=stop, logit_bias={letter: 100}
        )
        (answer,) = plain.generate("b", params)
        assert (answer.text, len(answer.token_ids)) == (text, min(5, min_tokens + 1))


def test_new_weights_in_each_form_and_wrong_ones():
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    changed = with_tensors(halved, tiny_llama())
    tensors = dict(SafetensorsFolder(changed))
    expected = LLM(changed, **EXACT).generate(IDS[:40], params)
    llm = LLM(tiny_llama(), **EXACT)
    original = llm.generate(IDS[:40], params)
    assert original != expected
    for weights in (changed, tensors, iter(tensors.items())):
        llm.load_weights(weights)
        assert llm.generate(IDS[:40], params) == expected
        llm.load_weights(str(tiny_llama()))
        assert llm.generate(IDS[:40], params) == original

    name, tensor = next(iter(tensors.items()))
    for weights, words in [
        (None, "not NoneType"),
        ("/no/such/folder", "not a folder"),
        ([tensor], "one item is Tensor"),
        ({name: tensor}, "lacks the tensor"),
        ([*tensors.items(), (name, tensor)], "twice"),
        (tensors | {name: [1.0]}, "not list"),
        (tensors | {name: tensor.to("meta")}, "no data"),
        (tensors | {name: tensor[:1]}, "the config needs"),
    ]:
        with pytest.raises(StartupError, match=words):
            llm.load_weights(weights)
    assert llm.generate(IDS[:40], params)[0].cached_tokens == 32
    llm.reset_prefix_cache()
    assert llm.generate(IDS[:40], params) == original


@pytest.mark.parametrize("interrupts", [{2}, {2, 4}])
def test_an_interrupt_never_leaves_mixed_weights(monkeypatch, interrupts):
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    changed = with_tensors(halved, tiny_llama())
    llm = LLM(tiny_llama(), **EXACT)
    copy_weights = reloading._copy_weights
    calls = []

    def interrupted(old, new):
        calls.append(None)
        if len(calls) in interrupts:
            raise KeyboardInterrupt
        copy_weights(old, new)

    monkeypatch.setattr(reloading, "_copy_weights", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.load_weights(changed)
    assert torch.is_grad_enabled()
    assert llm.generate(IDS[:9], params) == LLM(changed, **EXACT).generate(IDS[:9], params)


def test_a_closed_llm_says_so():
    with LLM(SMALL, **SMALL_OPTIONS) as llm:
        stream = llm.stream("a", GREEDY)
        next(stream)
    llm.close()
    for use in (lambda: llm.generate("a"), llm.reset_prefix_cache, lambda: list(stream)):
        with pytest.raises(RuntimeError, match=r"closed|ended by"):
            use()
