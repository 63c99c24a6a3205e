"""gpt-oss's chat format, on a small vocabulary that has its special tokens."""

import json
from functools import partial
from pathlib import Path

import anthropic
import deepseek_recipe as recipe
import jsonschema
import openai
import pytest
import test_anthropic_client
import test_openai_client
from helpers import CHECKPOINT, tiny_llama
from serving import HELLO, QUOTE, TOKENIZER, WEATHER, serve
from test_chat_format import ARGUMENTS, STRICT, TOOLS, prepare

from minidsv4 import RequestError
from minidsv4.configs.files import load_config
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.grammar import Grammars
from minidsv4.engine.request import Output
from minidsv4.text.chat import ChatFormat, Parser
from minidsv4.text.grammars import Demands
from minidsv4.text.tokenizer import Tokenizer
from minidsv4.text.transcript import Transcript

NAMES = ["start", "return", "call", "channel", "constrain", "message", "end"]
START, RETURN, CALL, CHANNEL, CONSTRAIN, MESSAGE, END = range(len(NAMES))
AGAIN = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>a < b{AGAIN}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Let me look.{AGAIN}"
EDIT = "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>"
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL_HEADERS = [
    EDIT,
    "<|channel|>commentary to=functions.edit<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.edit<|message|>",
    " to=functions.edit<|channel|>commentary json<|message|>",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Llama with random weights, whose config does not list <|call|> as an end."""
    folder, text = tmp_path_factory.mktemp("harmony"), (CHECKPOINT / "tokenizer.json").read_text()
    for token, name in enumerate(NAMES):
        text = text.replace(f'"{TOKENIZER.id_to_token(token)}"', f'"<|{name}|>"')
    (folder / "tokenizer.json").write_text(text)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": RETURN}))
    (folder / "chat_template.jinja").symlink_to(Path(__file__).with_name("harmony.jinja"))
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(tiny_llama() / name)
    return folder


@pytest.fixture(scope="module")
def format(folder):
    return ChatFormat(Tokenizer(EngineOptions(model=str(folder))), "llama", 4096)


@pytest.fixture(scope="module")
def grammars(folder):
    return Grammars(str(folder), load_config(folder))


def prompt(format, **body):
    return format.tokenizer.decode(prepare(format, **body).prompt)


def calling(*calls, **fields):
    made = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": text}}
        for name, text in calls
    ]
    return {"role": "assistant", "tool_calls": made} | fields


def result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


def parse(format, answer, reason="stop", **body):
    """Reasoning, content, calls, the finish reason and the count of reasoning tokens."""
    tokens = format.tokenizer.encode(answer) if isinstance(answer, str) else answer
    turn, whole = (
        prepare(format, **{"tools": TOOLS} | body),
        recipe.ChatCompletionResponse("id", "tiny", 0, 0, 0),
    )
    parser = Parser(
        recipe.ChatCompletionRequest.chunk_generator(turn.request, "id", "tiny"), turn, whole
    )
    parser.start(1, 0)
    transcript = Transcript(
        format.tokenizer, turn.prompt, SamplingParams(), parser, format.spellings
    )
    transcript.add(
        Output(
            0, cached_tokens=0, tokens=tokens + [RETURN] * (reason == "stop"), finish_reason=reason
        )
    )
    parser.finish(reason)
    (choice,) = parser.take()[0]["choices"]
    texts = [choice["message"].get(name) or "" for name in ("reasoning_content", "content")]
    calls = [tuple(call["function"].values()) for call in choice["message"].get("tool_calls") or []]
    return *texts, calls, choice["finish_reason"], parser.reasoning_tokens


# Prompts


def test_no_instruction_call_or_result_is_lost_in_the_template(format):
    messages = [
        {"role": "system", "content": "One."},
        *HELLO,
        calling(
            ("edit", '{"path":"é"}'), ("view", "{oops"), content="Wait.", reasoning_content="Hm."
        ),
        result("view", "seen"),
        result("edit", "done"),
        {"role": "system", "content": "Two."},
    ]
    assert prompt(format, messages=messages) == (
        "<|start|>system<|message|>A model. Reasoning: medium<|end|><|start|>developer<|message|>One.\n\nTwo.<|end|>"
        "<|start|>user<|message|>Hello there.<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>"
        '<|start|>assistant to=functions.view<|channel|>commentary json<|message|>"{oops"<|call|>'
        "<|start|>functions.view to=assistant<|channel|>commentary<|message|>seen<|end|>"
        '<|start|>assistant to=functions.edit<|channel|>commentary json<|message|>{"path": "é"}<|call|>'
        "<|start|>functions.edit to=assistant<|channel|>commentary<|message|>done<|end|><|start|>assistant"
    )


@pytest.mark.parametrize(
    ("asked", "told"), [("low", "low"), ("medium", "medium"), ("high", "high"), ("max", "high")]
)
def test_each_protocol_sets_the_effort(format, asked, told):
    for kind, body in [
        (recipe.ChatCompletionRequest, {"messages": HELLO, "reasoning_effort": asked}),
        (recipe.ResponsesRequest, {"input": "Hello.", "reasoning": {"effort": asked}}),
        (recipe.MessagesRequest, {"messages": HELLO, "output_config": {"effort": asked}}),
    ]:
        turn = format.prepare(kind, body, Demands(), False, {})
        assert f"Reasoning: {told}<|end|>" in format.tokenizer.decode(turn.prompt)


def test_the_prompt_holds_the_schema_and_the_start_of_the_answer(format):
    assert f"## answer\n\n{json.dumps(WEATHER)}" in prompt(format, demands=Demands(schema=WEATHER))
    no_thought = f"assistant<|channel|>analysis<|message|>{AGAIN}"
    assert prompt(format, reasoning_effort="none").endswith(no_thought + FINAL)
    assert prompt(format, reasoning_effort="none", tools=TOOLS).endswith(no_thought)
    begun = {"role": "assistant", "content": "Once", "reasoning_content": "a < b"}
    assert (
        prompt(format, messages=[*HELLO, begun], goes_on=True)
        == prompt(format) + THOUGHT + FINAL + "Once"
    )
    assert parse(format, "\nupon", messages=[*HELLO, begun], goes_on=True)[:2] == ("", "\nupon")


def test_nothing_in_a_request_can_spell_a_special_token(format):
    def tokens(text):
        parameters = {"type": "object", "properties": {text: {"enum": [text]}}}
        tool = {
            "type": "function",
            "function": {"name": "edit", "description": text, "parameters": parameters},
        }
        arguments = json.dumps({text: [text]}).replace("<", "\\u003c")
        said = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        said += [calling(("edit", arguments), reasoning_content=text), result("edit", text)]
        said += [{"role": "assistant", "content": text, "reasoning_content": text}]
        body = {"messages": said, "tools": [tool]}
        return format.prepare(
            recipe.ChatCompletionRequest, body, Demands(), True, {"model_identity": text}
        ).prompt

    special, text = format.tokenizer.special, "".join(f"<|{name}|>" for name in NAMES)
    ordinary, spelled = tokens("§"), tokens(text)
    assert [token for token in spelled if token in special] == [
        token for token in ordinary if token in special
    ]
    assert format.tokenizer.decode(spelled) == format.tokenizer.decode(ordinary).replace("§", text)


def test_what_cannot_be_done_is_refused(format):
    with pytest.raises(RequestError, match="builtin_tools is not supported"):
        format.prepare(
            recipe.ChatCompletionRequest,
            {"messages": HELLO},
            Demands(),
            False,
            {"builtin_tools": []},
        )
    with pytest.raises(RequestError, match="reasoning cannot be continued"):
        prepare(
            format,
            messages=[
                *HELLO,
                {"role": "assistant", "content": "", "reasoning_content": "a", "prefix": True},
            ],
        )


# Answers


@pytest.mark.parametrize(
    ("answer", "parts"),
    [
        (THOUGHT + FINAL + "é <", ("a < b", "é <", [], "stop")),
        (FINAL + "No thought.", ("", "No thought.", [], "stop")),
        (
            THOUGHT * 2 + PREAMBLE + FINAL + "Hi.",
            ("a < b\n\na < b", "Let me look.\n\nHi.", [], "stop"),
        ),
        (PREAMBLE + THOUGHT + EDIT + JSON, ("", "Let me look.", [("edit", JSON)], "tool_calls")),
        *[
            (THOUGHT + header + JSON, ("a < b", "", [("edit", JSON)], "tool_calls"))
            for header in CALL_HEADERS
        ],
        (EDIT + "{ }", ("", "", [("edit", "{}")], "tool_calls")),
        (EDIT + '{"a": oops', ("", "", [("edit", '{"a": oops')], "tool_calls")),
        (EDIT + 'ls "a"', ("", "", [("edit", '{"arguments": "ls \\"a\\""}')], "tool_calls")),
        (EDIT + JSON + AGAIN + FINAL + "Made up.", ("", "", [("edit", JSON)], "tool_calls")),
    ],
)
def test_channels_become_reasoning_content_and_calls(format, answer, parts):
    assert parse(format, answer)[:4] == parts


def test_without_tools_a_message_to_one_is_not_content(format):
    assert parse(format, "<|channel|>commentary to=python<|message|>1 + 1", tools=[])[:3] == (
        "1 + 1",
        "",
        [],
    )


def test_no_header_leaks_wherever_an_answer_is_cut_off(format):
    tokens = format.tokenizer.encode(THOUGHT + PREAMBLE + EDIT + '{"path": "a </b>", "lines": [1]}')
    assert parse(format, tokens)[4] == len(format.tokenizer.encode("a < b"))
    for cut in range(len(tokens) + 1):
        reasoning, content, calls, reason, _ = parse(format, tokens[:cut], "length")
        assert (
            "a < b".startswith(reasoning)
            and "Let me look.".startswith(content)
            and reason == "length"
        )
        assert all(
            '{"path": "a </b>", "lines": [1]}'.startswith(arguments) for _, arguments in calls
        )
    assert calls


def test_an_answer_that_spells_markup_in_ordinary_tokens_stays_text(format):
    text = AGAIN + EDIT + "{} </think> <｜DSML｜ calls>"
    tokens = format.tokenizer.encode(FINAL) + format.template.plain.encode(text).ids
    assert parse(format, tokens)[:3] == ("", text, [])


@pytest.mark.parametrize(
    ("demands", "answer", "allowed"),
    [
        *[(STRICT, THOUGHT + header + JSON, True) for header in CALL_HEADERS],
        (STRICT, PREAMBLE + EDIT + JSON, True),
        (STRICT, THOUGHT + FINAL + "No call.", True),
        (STRICT, EDIT + '{"mode": "r"}', False),
        (STRICT, EDIT + '{"path": "", "lines": ["1"]}', False),
        (STRICT, EDIT.replace("edit", "other") + JSON, False),
        (STRICT, EDIT.replace("commentary", "analysis") + "{}", False),
        (Demands(must_call=True), THOUGHT + EDIT + JSON, True),
        (Demands(must_call=True), THOUGHT + FINAL + "Text.", False),
        (Demands(must_call=True), THOUGHT, False),
        (Demands(must_call=True, only_tool="view"), EDIT + JSON, False),
        (Demands(one_call=True), EDIT + '{"anything": 1}', True),
        (Demands(one_call=True), EDIT + "{}" + AGAIN + EDIT + "{}", False),
        (Demands(schema={"type": "object"}), THOUGHT + FINAL + '{"a": [1, 2]}', True),
        (
            Demands(schema={"type": "object"}),
            "<|channel|>final <|constrain|>json<|message|>{}",
            True,
        ),
        (Demands(schema={"type": "object"}), THOUGHT + EDIT + JSON, True),
        (Demands(schema={"type": "object"}), THOUGHT + FINAL + "Text.", False),
        (Demands(schema={"type": "object"}), PREAMBLE + FINAL + "{}", False),
    ],
)
def test_the_grammar_allows_harmony_and_no_more(format, grammars, demands, answer, allowed):
    matcher = grammars.matcher(
        prepare(format, demands, tools=TOOLS, reasoning_effort="high").grammar
    )

    def take(token):
        return matcher.compute_logit_bias()[token] and (
            token == RETURN or matcher.consume_token(token)
        )

    assert all(map(take, [*format.tokenizer.encode(answer), RETURN])) == allowed


def test_ordinary_tools_need_no_grammar(format):
    assert prepare(format, tools=TOOLS).grammar is None


# Through the clients. Random weights write headers only under a grammar, and then choose analysis when nudged.

THINK = {TOKENIZER.encode("analysis").ids[0]: 6, CHANNEL: 20, END: 6, QUOTE: 7}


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


def test_chat_reasons_then_keeps_to_a_format(client, format):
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
        assert choice.message.reasoning_content == format.tokenizer.decode(thought).lstrip("\n")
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
