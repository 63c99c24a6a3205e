"""`LLM.chat` against the server's handler of Chat Completions."""

import json

import pytest
from chat_helpers import TOOLS
from serving import BRIEF, HELLO, serve

from minidsv4 import RequestError, SamplingParams

CALL = {"id": "1", "type": "function", "function": {"name": "view", "arguments": '{"path": "a"}'}}
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    *HELLO,
    {"role": "assistant", "content": None, "reasoning": "Look first.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "empty"},
]


def test_answers_equal_the_servers(plain):
    sampling = dict(seed=5, n=2, temperature=1, max_tokens=24, logit_bias=BRIEF, stop=["e"])
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    answers = []
    with serve("--speculative", "off") as server:
        for messages, fields in [
            (HELLO, {}),
            (HELLO, {"chat_template_kwargs": {"enable_thinking": False}}),
            (HISTORY, {"tools": TOOLS}),
            (HELLO, {"tools": strict}),
        ]:
            body = dict(messages=messages, return_token_ids=True) | fields | sampling
            response = server.post("/v1/chat/completions", **body)
            pair = plain.chat(messages, SamplingParams(**sampling), **fields)
            for answer, choice in zip(pair, response["choices"], strict=True):
                assert len(answer.prompt_token_ids) == response["usage"]["prompt_tokens"]
                assert answer.token_ids == choice["token_ids"]
                assert answer.text == (choice["message"]["content"] or "")
                assert answer.reasoning == (choice["message"].get("reasoning_content") or "")
            answers += pair
    assert any(answer.reasoning for answer in answers) and any(answer.text for answer in answers)


def test_tool_calls_whole_and_streamed(plain):
    # A grammar puts the words into the model's mouth.
    words = (
        '"Hm." </think> "Sure.\\n\\n<" DSML " calls>\\n<" DSML " invoke name=\\"view\\">\\n<" DSML '
        '" parameter name=\\"path\\" string=\\"true\\">a.txt</" DSML " parameter>\\n</" DSML '
        '" invoke>\\n</" DSML " calls>"'
    )
    dsml = plain.tokenizer.backend.token_to_id("｜DSML｜")
    params = SamplingParams(
        grammar="start: " + words.replace("DSML", f"<[{dsml}]>"), max_tokens=None
    )
    first, second = plain.chat([HELLO, HISTORY], params, tools=TOOLS)
    for answer in (first, second):
        (call,) = answer.tool_calls
        assert (answer.reasoning, answer.text, call["function"]["name"]) == ("Hm.", "Sure.", "view")
        assert json.loads(call["function"]["arguments"]) == {"path": "a.txt"}

    deltas = [delta for _, delta in plain.stream_chat(HELLO, params, tools=TOOLS)]
    pieces = [call["function"] for delta in deltas for call in delta.tool_calls]
    assert "".join(delta.reasoning for delta in deltas) == "Hm."
    assert "".join(delta.text for delta in deltas) == "Sure."
    assert "".join(piece.get("arguments", "") for piece in pieces) == call["function"]["arguments"]

    (answer,) = plain.chat(HELLO, params, tools=[{"type": "custom", "custom": {"name": "view"}}])
    assert [call["custom"] for call in answer.tool_calls] == [{"name": "view", "input": "a.txt"}]


@pytest.mark.parametrize(
    ("messages", "fields", "words"),
    [
        ("Hello", {}, "not str"),
        (HELLO[0], {}, "not dict"),
        (["Hello"], {}, "messages.0"),
        ([{"role": "user", "content": b"a"}], {}, "bytes"),
        ([{"role": "user", "content": "\ud800"}], {}, "surrogates"),
        ([[]], {}, "(?i)empty|message"),
        (HELLO, {"tools": [print]}, "not JSON"),
        (HELLO, {"chat_template_kwargs": 5}, "chat_template_kwargs"),
    ],
)
def test_a_wrong_conversation_is_refused(plain, messages, fields, words):
    with pytest.raises(RequestError, match=words):
        plain.chat(messages, **fields)
