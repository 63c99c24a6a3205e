"""gpt-oss's chat format, through the openai and anthropic clients."""

import json
from functools import partial

import anthropic
import jsonschema
import openai
import pytest
import test_anthropic_client
import test_openai_client
from chat_helpers import (
    CALL,
    CHANNEL,
    END,
    MESSAGE,
    NAMES,
    RETURN,
    write_harmony_model,
)
from serving import HELLO, QUOTE, TOKENIZER, WEATHER, serve

from minidsv4.configs.options import EngineOptions
from minidsv4.text.tokenizer import Tokenizer

# Random weights write headers only under a grammar, and then choose analysis when nudged.
THINK = {TOKENIZER.encode("analysis").ids[0]: 6, CHANNEL: 20, END: 6, QUOTE: 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_harmony_model(tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="module")
def harmony(folder):
    with serve("--kv-cache-tokens", 4096, "--max-model-len", 2048, model=folder) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def client(harmony):
    with openai.OpenAI(
        base_url=harmony.url + "/v1", api_key="none", _strict_response_validation=True
    ) as client:
        yield client


def test_chat_reasons_then_keeps_to_a_format(client, folder):
    tokenizer = Tokenizer(EngineOptions(model=str(folder)))
    fields = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    }
    answer = test_openai_client.ask(
        client, **fields, n=2, logit_bias=THINK, extra_body={"return_token_ids": True}
    )
    thoughts = [
        c.token_ids[c.token_ids.index(MESSAGE) + 1 : c.token_ids.index(END)] for c in answer.choices
    ]
    assert 0 < sum(map(len, thoughts)) == answer.usage.completion_tokens_details.reasoning_tokens
    for choice, thought in zip(answer.choices, thoughts, strict=True):
        assert choice.message.reasoning_content == tokenizer.decode(thought).lstrip("\n")
        jsonschema.validate(json.loads(choice.message.content), WEATHER)


@pytest.mark.parametrize("token", [RETURN, CALL])
def test_both_stop_tokens_end_an_answer(client, token):
    ask = partial(test_openai_client.ask, client, max_tokens=3, logit_bias={token: 100})
    assert (
        ask().usage.completion_tokens == 1
        and ask(extra_body={"ignore_eos": True}).usage.completion_tokens == 3
    )


def test_chat_without_thinking_gives_content_up_to_a_stop_string(client):
    fields = {"max_tokens": 12, "logit_bias": dict.fromkeys(range(len(NAMES)), -100)}
    ask = partial(
        test_openai_client.ask,
        client,
        **fields,
        extra_body={"chat_template_kwargs": {"thinking": False}},
    )
    text = ask().choices[0].message.content
    stop = next(
        character for character in text[4:] if character.isalpha() and character not in text[:4]
    )
    assert ask(stop=stop).choices[0].message.content == text.partition(stop)[0]


def test_responses_call_a_tool_and_take_its_output(client):
    fields = {
        "model": "tiny",
        "tools": [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}],
    }
    fields |= {"reasoning": {"effort": "low"}, "extra_body": {"seed": 1, "logit_bias": THINK}}
    first = client.responses.create(**fields, input=HELLO, tool_choice="required")
    thought, call = first.output
    assert thought.type == "reasoning" and first.usage.output_tokens_details.reasoning_tokens
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    with client.responses.stream(**fields, input=HELLO, tool_choice="required") as stream:
        assert (
            "".join(e.delta for e in stream if e.type == "response.function_call_arguments.delta")
            == call.arguments
        )
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    kept, dropped = (
        client.responses.create(
            **fields, input=[*HELLO, *items, output], max_output_tokens=1
        ).usage.input_tokens
        for items in ([thought, call], [call])
    )
    assert kept > dropped > first.usage.input_tokens


def test_messages_think_within_a_budget_call_a_tool_and_go_on(harmony):
    with anthropic.Anthropic(
        base_url=harmony.url, api_key="none", _strict_response_validation=True
    ) as client:
        ask = partial(test_anthropic_client.ask, client, tools=test_anthropic_client.TOOLS)
        budget = {"type": "enabled", "budget_tokens": 5}
        first = ask(THINK | {END: -100}, thinking=budget, tool_choice={"type": "any"})
        thought, call = first.content
        assert thought.thinking and (call.name, first.stop_reason) == ("weather", "tool_use")
        jsonschema.validate(call.input, WEATHER)
        output = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}],
        }
        messages = [*HELLO, {"role": "assistant", "content": first.content}, output]
        second = ask(
            {QUOTE: 100},
            messages=[*messages, {"role": "assistant", "content": "It is"}],
            max_tokens=2,
        )
        assert second.content[-1].text == '""' and second.usage.cache_read_input_tokens > 0
