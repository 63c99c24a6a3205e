"""`LLM.generate` under interrupts and costly grammars."""

import json
import random
import shutil
import sys

import pytest
import torch
from serving import HELLO, SMALL, SMALL_OPTIONS

from minidsv4 import LLM, RequestError, SamplingParams

PROMPTS = [list(range(20, 60)), list(range(20, 50)), [7, 8]]
GREEDY = SamplingParams(temperature=0, max_tokens=3, frequency_penalty=1)


@pytest.fixture(scope="module")
def llm():
    return LLM(SMALL, **SMALL_OPTIONS, num_speculative_tokens=2)


def answers(llm):
    return [answer.token_ids for answer in llm.generate(PROMPTS, GREEDY)]


def trace_lines(llm, on_line):
    """Generate, and call `on_line` before each line of the engine's bookkeeping or of `no_grad`."""

    def trace(frame, event, _):
        path = frame.f_code.co_filename
        if not any(
            part in path for part in ("/engine/", "/mem_cache/", "grad_mode", "_contextlib")
        ):
            return None
        if event == "line":
            on_line((path, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        answers(llm)
    finally:
        sys.settrace(None)


def test_an_interrupt_anywhere_leaves_the_caller_and_the_engine_as_they_were(llm):
    expected = answers(llm)
    llm.engine.reset()
    lines = set()
    trace_lines(llm, lines.add)
    in_torch = [line for line in sorted(lines) if "/torch/" in line[0]]
    assert in_torch
    for target in in_torch + random.Random(0).sample(sorted(lines), 25):

        def interrupt(line, target=target):
            if line == target:
                raise KeyboardInterrupt

        llm.engine.reset()
        with pytest.raises(KeyboardInterrupt):
            trace_lines(llm, interrupt)
        assert torch.is_grad_enabled(), target
        assert not llm.engine.busy and llm.engine.cache.pages_in_use == 0, target
        assert answers(llm) == expected, target


@pytest.mark.parametrize("method", ["stream", "chat"])
def test_an_interrupt_in_the_library_itself_harms_no_later_call(llm, method):
    params = SamplingParams(temperature=0, max_tokens=1, return_logits=True)
    argument = HELLO if method == "chat" else [7, 8]

    def use(on_line):
        def trace(frame, event, _):
            path = frame.f_code.co_filename
            if "/minidsv4/llm/" not in path:
                return None
            if event == "line":
                on_line((path, frame.f_lineno))
            return trace

        sys.settrace(trace)
        try:
            return list(getattr(llm, method)(argument, params))
        finally:
            sys.settrace(None)

    lines = set()
    use(lambda line: None)  # What is set up once does not run again.
    expected = use(lines.add)
    for target in random.Random(0).sample(sorted(lines), 20):

        def interrupt(line, target=target):
            if line == target:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            use(interrupt)
        assert torch.is_grad_enabled(), target
        assert use(lambda line: None) == expected, target
        assert not llm.engine.busy and llm.engine.cache.pages_in_use == 0, target


@pytest.mark.parametrize(
    ("prefix", "count", "cause"),
    [("", 100_000, "compiling it exceeds"), ("[bc]{3}", 20_000, "masks exceed")],
)
def test_a_costly_grammar_fails_its_call_alone(llm, prefix, count, cause):
    schema = {"type": "string", "pattern": f"^{prefix}{'a?' * count}$"}
    with pytest.raises(RequestError, match=cause):
        llm.generate("a", SamplingParams(grammar=f"start: %json {json.dumps(schema)}"))
    assert llm.engine.cache.pages_in_use == 0
    params = [SamplingParams(grammar=f'start: "{text}"', n=2) for text in ("yes", "</think>")]
    texts = [answer.text for answer in llm.generate(["a", "b"], params)]
    assert texts == ["yes", "yes", "</think>", "</think>"]


def test_a_grammar_can_still_name_a_special_token(llm):
    (answer,) = llm.generate("a", SamplingParams(grammar='start: </think> "a"'))
    assert answer.token_ids[0] == llm.tokenizer.backend.token_to_id("</think>")


def test_a_tokenizer_without_added_tokens_serves_grammars(tmp_path):
    shutil.copy(SMALL / "config.json", tmp_path)
    content = json.loads((SMALL / "tokenizer.json").read_text())
    del content["added_tokens"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    llm = LLM(tmp_path, **SMALL_OPTIONS)
    (answer,) = llm.generate("a", SamplingParams(grammar='start: "yes"'))
    assert answer.text == "yes"
