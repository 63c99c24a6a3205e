"""The openai package, validating every response strictly, against a real server."""

import json
from functools import partial
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from serving import BRIEF, DSML, EOS, HELLO, THINKING_END, TOKENIZER, WEATHER, together

NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
FUNCTIONS = [
    {"name": "weather", "parameters": WEATHER, "strict": True},
    {"name": "note", "parameters": NOTE},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
SCHEMAS = {"weather": WEATHER, "note": NOTE}
SHORT_STRINGS = BRIEF | {TOKENIZER.token_to_id("<"): 7, TOKENIZER.token_to_id("/"): 7, DSML: 20}


class Answer(pydantic.BaseModel):
    sure: bool
    colour: Literal["red", "green"]


@pytest.fixture
def client(server):
    with openai.OpenAI(
        base_url=server.url + "/v1", api_key="none", _strict_response_validation=True
    ) as client:
        yield client


def ask(client, **fields):
    """The answer, which must be the same streamed."""
    fields = {
        "model": "tiny",
        "messages": HELLO,
        "seed": 1,
        "max_tokens": 300,
        "logit_bias": BRIEF,
    } | fields
    create = partial(client.chat.completions.create, **fields)
    whole, (*chunks, last) = together(
        create, lambda: list(create(stream=True, stream_options={"include_usage": True}))
    )
    assert last.choices == [] and not any(chunk.usage for chunk in chunks)
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        for name in ("content", "reasoning_content"):
            streamed = "".join(getattr(part.delta, name, None) or "" for part in parts)
            assert streamed == (getattr(choice.message, name, None) or "")
        calls = [call for part in parts for call in part.delta.tool_calls or []]
        for index, call in enumerate(choice.message.tool_calls or []):
            assert (
                "".join(c.function.arguments for c in calls if c.index == index)
                == call.function.arguments
            )
        if choice.logprobs:
            scores = [
                entry.bytes for part in parts if part.logprobs for entry in part.logprobs.content
            ]
            assert scores == [entry.bytes for entry in choice.logprobs.content]
    return whole


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_models_and_completions(client):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("tiny").id]
        == ["tiny"]
    )
    answer = client.completions.create(
        model="tiny", prompt=["a", "b"], max_tokens=3, logprobs=2, temperature=0
    )
    assert [len(choice.logprobs.tokens) for choice in answer.choices] == [3, 3]
    with pytest.raises(openai.NotFoundError, match="other"):
        client.completions.create(model="other", prompt="a")


def test_reasoning_is_split_from_content_for_each_choice(client):
    answer = ask(client, n=3, logprobs=True, top_logprobs=2, extra_body={"return_token_ids": True})
    assert len({tuple(choice.token_ids) for choice in answer.choices}) == 3
    assert answer.usage.completion_tokens == sum(
        len(choice.logprobs.content) for choice in answer.choices
    )
    ends = [[*choice.token_ids, THINKING_END].index(THINKING_END) for choice in answer.choices]
    assert (
        0
        < answer.usage.completion_tokens_details.reasoning_tokens
        == sum(ends)
        < answer.usage.completion_tokens
    )
    for choice, end in zip(answer.choices, ends, strict=True):
        assert choice.message.reasoning_content == TOKENIZER.decode(choice.token_ids[:end]).lstrip(
            "\n"
        )
        assert choice.token_ids[-1] == EOS and len(choice.logprobs.content[0].top_logprobs) == 2


@pytest.mark.parametrize(
    "control",
    [
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_can_be_turned_off(client, control):
    message = ask(client, max_tokens=4, logit_bias={}, extra_body=control).choices[0].message
    assert message.content and not getattr(message, "reasoning_content", None)


def test_temperature_zero_is_greedy_while_thinking(client):
    answer = ask(client, temperature=0, n=2, max_completion_tokens=6, logit_bias={})
    assert (
        answer.choices[0].message == answer.choices[1].message
        and answer.usage.completion_tokens == 12
    )


def test_a_stop_string_ends_the_content_and_its_count(client):
    fields = {"reasoning_effort": "none", "max_tokens": 12, "logit_bias": {}, "logprobs": True}
    free = ask(client, **fields).choices[0]
    index, stop = next(
        (i, e.token) for i, e in enumerate(free.logprobs.content) if i > 2 and e.token.isalpha()
    )
    stopped = ask(client, **fields, stop=[f"never {i}" for i in range(30)] + [stop])
    assert stopped.choices[0].message.content == free.message.content.partition(stop)[0]
    assert (
        stopped.choices[0].finish_reason == "stop" and stopped.usage.completion_tokens <= index + 1
    )


def assert_tool_choice_is_enforced(client, name, thinking):
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    fields = {
        "tools": TOOLS,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "logit_bias": SHORT_STRINGS,
        "seed": 2,  # With this one, every call ends before `max_tokens`.
    }
    answer = ask(client, **fields, **thinking).choices[0]
    (call,) = answer.message.tool_calls
    assert answer.finish_reason == "tool_calls" and name in (None, call.function.name)
    assert (getattr(answer.message, "reasoning_content", None) is not None) == bool(thinking)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])


def test_tool_choice_is_enforced(client):
    checks = [
        partial(assert_tool_choice_is_enforced, client, name, thinking)
        for name in (None, "weather", "note")
        for thinking in ({}, {"reasoning_effort": "high"})
    ]
    together(*checks)


def test_a_strict_tool_holds_when_the_model_chooses_to_call(client):
    fields = {"tools": TOOLS[:1], "parallel_tool_calls": False, "reasoning_effort": "none"}
    (call,) = (
        ask(client, **fields, logit_bias=SHORT_STRINGS | {EOS: -20}).choices[0].message.tool_calls
    )
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


def test_a_tool_turn_is_sent_back_with_its_reasoning_and_hits_the_cache(client):
    fields = {"tools": TOOLS[:1], "reasoning_effort": "high", "parallel_tool_calls": False}
    first = ask(client, **fields, tool_choice="required")
    message = first.choices[0].message.model_dump()
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "sunny"}

    def usage(reasoning):
        messages = [*HELLO, message | {"reasoning_content": reasoning}, result]
        return client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=1, **fields
        ).usage

    short, long = usage(""), usage("the weather is wanted")
    assert long.prompt_tokens - short.prompt_tokens == len(
        TOKENIZER.encode("the weather is wanted").ids
    )
    assert short.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16


def test_response_formats_hold_after_the_reasoning(client):
    fields = {"model": "tiny", "messages": HELLO, "seed": 2, "max_tokens": 300}
    message = (
        client.chat.completions.parse(**fields, logit_bias=BRIEF, response_format=Answer)
        .choices[0]
        .message
    )
    assert isinstance(message.parsed, Answer) and message.reasoning_content
    closing = BRIEF | {TOKENIZER.token_to_id("}"): 12}
    answer = ask(
        client, response_format={"type": "json_object"}, logit_bias=closing, reasoning_effort="none"
    ).choices[0]
    assert isinstance(json.loads(answer.message.content), dict)


def test_responses(client):
    fields = {
        "model": "tiny",
        "input": "Hello.",
        "instructions": "Be brief.",
        "max_output_tokens": 300,
    }
    fields["extra_body"] = {"seed": 4, "logit_bias": BRIEF | {THINKING_END: 4}}
    whole = client.responses.parse(**fields, text_format=Answer)
    assert [item.type for item in whole.output] == [
        "reasoning",
        "message",
    ] and whole.status == "completed"
    with client.responses.stream(**fields, text_format=Answer) as stream:
        text = "".join(
            event.delta for event in stream if event.type == "response.output_text.delta"
        )
        assert stream.get_final_response().usage.output_tokens == whole.usage.output_tokens
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    assert text == whole.output_text and isinstance(whole.output_parsed, Answer)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(**fields, previous_response_id="resp_unknown")


def test_responses_call_a_tool_and_take_its_output(client):
    fields = {
        "model": "tiny",
        "tools": [{"type": "function", "strict": False} | function for function in FUNCTIONS],
    }
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}
    first = client.responses.create(**fields, **forced, input=HELLO, extra_body={"seed": 1})
    (call,) = first.output
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    second = client.responses.create(
        **fields, input=[*HELLO, call, result], max_output_tokens=2, store=False
    )
    assert second.status == "incomplete" and second.usage.input_tokens > first.usage.total_tokens
