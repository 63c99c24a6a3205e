"""The anthropic package against a real server."""

import json

import anthropic
import jsonschema
import pytest
from serving import BRIEF, EOS, HELLO, THINKING_END, WEATHER, together

TOOLS = [{"name": "weather", "input_schema": WEATHER}]
NO_THINKING = {"type": "disabled"}


@pytest.fixture
def client(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key="none", _strict_response_validation=True
    ) as client:
        yield client


def ask(client, bias=BRIEF, **fields):
    """The answer, which must be the same streamed."""
    fields = {"model": "tiny", "messages": HELLO, "max_tokens": 300} | fields
    fields["extra_body"] = {"seed": 2, "logit_bias": bias}

    def stream_answer():
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    whole, streamed = together(lambda: client.messages.create(**fields), stream_answer)
    same = {
        "content": {"__all__": {"type", "text", "thinking", "name", "input"}},
        "stop_reason": True,
    }
    assert streamed.model_dump(include=same) == whole.model_dump(include=same)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_thinking_then_a_format(client):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    answer = ask(
        client, system=system, output_config={"format": {"type": "json_schema", "schema": WEATHER}}
    )
    assert [block.type for block in answer.content] == [
        "thinking",
        "text",
    ] and answer.stop_reason == "end_turn"
    jsonschema.validate(json.loads(answer.content[1].text), WEATHER)


def test_the_thinking_budget_binds(client):
    answer = ask(
        client,
        {THINKING_END: -100, EOS: -100},
        thinking={"type": "enabled", "budget_tokens": 5},
        max_tokens=12,
    )
    assert [block.type for block in answer.content] == [
        "thinking",
        "text",
    ] and answer.stop_reason == "max_tokens"


def test_stop_sequences_are_named(client):
    text = ask(client, {}, thinking=NO_THINKING, max_tokens=12).content[0].text
    stop = next(
        character for character in text[4:] if character.isalpha() and character not in text[:4]
    )
    answer = ask(client, {}, thinking=NO_THINKING, max_tokens=12, stop_sequences=[stop])
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", stop)
    assert answer.content[0].text == text.partition(stop)[0]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
@pytest.mark.sample("choice1")
def test_a_forced_call_and_its_result(client, choice):
    first = ask(client, tools=TOOLS, tool_choice=choice | {"disable_parallel_tool_use": True})
    (call,) = first.content
    assert first.stop_reason == "tool_use"
    jsonschema.validate(call.input, WEATHER)
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}],
    }
    messages = [*HELLO, {"role": "assistant", "content": first.content}, result]
    second = ask(client, tools=TOOLS, messages=messages, thinking=NO_THINKING, max_tokens=2)
    assert second.usage.cache_read_input_tokens > 0


def test_a_call_that_is_cut_off_says_so(client):
    answer = client.messages.create(
        model="tiny", messages=HELLO, max_tokens=45, tools=TOOLS, tool_choice={"type": "any"}
    )
    (block,) = answer.content
    assert answer.stop_reason == "max_tokens" and 'invoke name="weather"' in block.text


def test_images_are_refused(client):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AA=="},
    }
    with pytest.raises(anthropic.BadRequestError, match="'image' is not supported"):
        ask(client, messages=[{"role": "user", "content": [image]}])
