"""gpt-oss's chat format, on a small vocabulary that has its special tokens."""

import json

import deepseek_recipe as recipe
import pytest
from chat_helpers import (
    ARGUMENTS,
    NAMES,
    RETURN,
    STRICT,
    TOOLS,
    build_prompt,
    grammar_accepts,
    new_matcher,
    start_parser,
    write_harmony_model,
)
from serving import HELLO, WEATHER

from minidsv4 import RequestError
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Output
from minidsv4.text.chat_format import ChatFormat
from minidsv4.text.grammars import ContentFormat, OutputConstraints
from minidsv4.text.output_processor import OutputProcessor
from minidsv4.text.tokenizer import Tokenizer

AGAIN = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>a < b{AGAIN}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Let me look.{AGAIN}"
TO_EDIT = "to=functions.edit <|constrain|>json<|message|>"
EDIT = "<|channel|>commentary " + TO_EDIT
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL_HEADERS = [
    EDIT,
    "<|channel|>commentary to=functions.edit<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.edit<|message|>",
    " to=functions.edit<|channel|>commentary json<|message|>",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_harmony_model(tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="module")
def chat_format(folder):
    return ChatFormat(Tokenizer(EngineOptions(model=str(folder))), "llama", 4096)


def prompt(chat_format, **body):
    return chat_format.tokenizer.decode(build_prompt(chat_format, **body).token_ids)


def calling(*calls, **fields):
    made = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": text}}
        for name, text in calls
    ]
    return {"role": "assistant", "tool_calls": made} | fields


def result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


def parse(chat_format, answer, reason="stop", **body):
    """Reasoning, content, calls, the finish reason and the count of reasoning tokens."""
    tokens = chat_format.tokenizer.encode(answer) if isinstance(answer, str) else answer
    chat_prompt = build_prompt(chat_format, **{"tools": TOOLS} | body)
    parser = start_parser(chat_prompt, stream=False)
    processor = OutputProcessor(
        chat_format.tokenizer,
        chat_prompt.token_ids,
        SamplingParams(),
        parser,
        chat_format.markup_spellings,
    )
    if reason == "stop":
        tokens = [*tokens, RETURN]
    processor.process(Output(0, cached_tokens=0, tokens=tokens, finish_reason=reason))
    parser.finish(reason)
    (choice,) = parser.take_events()[0]["choices"]
    texts = [choice["message"].get(name) or "" for name in ("reasoning_content", "content")]
    calls = [tuple(call["function"].values()) for call in choice["message"].get("tool_calls") or []]
    return *texts, calls, choice["finish_reason"], parser.num_reasoning_tokens


# Prompts


def test_no_instruction_call_or_result_is_lost_in_the_template(chat_format):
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
    assert prompt(chat_format, messages=messages) == (
        "<|start|>system<|message|>A model. Reasoning: medium<|end|>"
        "<|start|>developer<|message|>One.\n\nTwo.<|end|>"
        "<|start|>user<|message|>Hello there.<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>"
        '<|start|>assistant to=functions.view<|channel|>commentary json<|message|>"{oops"<|call|>'
        "<|start|>functions.view to=assistant<|channel|>commentary<|message|>seen<|end|>"
        "<|start|>assistant to=functions.edit<|channel|>commentary json"
        '<|message|>{"path": "é"}<|call|>'
        "<|start|>functions.edit to=assistant<|channel|>commentary<|message|>done<|end|>"
        "<|start|>assistant"
    )


@pytest.mark.parametrize(
    ("asked", "told"), [("low", "low"), ("medium", "medium"), ("high", "high"), ("max", "high")]
)
def test_each_protocol_sets_the_effort(chat_format, asked, told):
    for kind, body in [
        (recipe.ChatCompletionRequest, {"messages": HELLO, "reasoning_effort": asked}),
        (recipe.ResponsesRequest, {"input": "Hello.", "reasoning": {"effort": asked}}),
        (recipe.MessagesRequest, {"messages": HELLO, "output_config": {"effort": asked}}),
    ]:
        chat_prompt = chat_format.build_prompt(kind, body, OutputConstraints())
        assert f"Reasoning: {told}<|end|>" in chat_format.tokenizer.decode(chat_prompt.token_ids)


def test_the_prompt_holds_the_schema_and_the_start_of_the_answer(chat_format):
    assert f"## answer\n\n{json.dumps(WEATHER)}" in prompt(
        chat_format, constraints=OutputConstraints(content=ContentFormat(WEATHER))
    )
    no_thought = f"assistant<|channel|>analysis<|message|>{AGAIN}"
    assert prompt(chat_format, reasoning_effort="none").endswith(no_thought + FINAL)
    assert prompt(chat_format, reasoning_effort="none", tools=TOOLS).endswith(no_thought)
    begun = {"role": "assistant", "content": "Once", "reasoning_content": "a < b"}
    assert (
        prompt(chat_format, messages=[*HELLO, begun], continue_final_message=True)
        == prompt(chat_format) + THOUGHT + FINAL + "Once"
    )
    assert parse(chat_format, "\nupon", messages=[*HELLO, begun], continue_final_message=True)[
        :2
    ] == ("", "\nupon")


def test_nothing_in_a_request_can_spell_a_special_token(chat_format):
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
        return chat_format.build_prompt(
            recipe.ChatCompletionRequest,
            body,
            OutputConstraints(),
            continue_final_message=True,
            template_kwargs={"model_identity": text},
        ).token_ids

    special, text = chat_format.tokenizer.special_tokens, "".join(f"<|{name}|>" for name in NAMES)
    ordinary, spelled = tokens("§"), tokens(text)
    assert [token for token in spelled if token in special] == [
        token for token in ordinary if token in special
    ]
    assert chat_format.tokenizer.decode(spelled) == chat_format.tokenizer.decode(ordinary).replace(
        "§", text
    )


def test_what_cannot_be_done_is_refused(chat_format):
    with pytest.raises(RequestError, match="builtin_tools is not supported"):
        chat_format.build_prompt(
            recipe.ChatCompletionRequest,
            {"messages": HELLO},
            OutputConstraints(),
            template_kwargs={"builtin_tools": []},
        )
    with pytest.raises(RequestError, match="reasoning cannot be continued"):
        build_prompt(
            chat_format,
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
        (EDIT, ("", "", [("edit", "{}")], "tool_calls")),
        (THOUGHT + EDIT + '{"a": oops', ("a < b", TO_EDIT + '{"a": oops', [], "stop")),
        (PREAMBLE + EDIT + 'ls "a"', ("", f'Let me look.\n\n{TO_EDIT}ls "a"', [], "stop")),
        (
            THOUGHT + "<|channel|>commentary to=functions.edit {}",
            ("a < b", "to=functions.edit {}", [], "stop"),
        ),
        (THOUGHT + "<|channel|>edit {}", ("a < b", "<|channel|>edit {}", [], "stop")),
        (EDIT + JSON + AGAIN + EDIT + "{}", ("", TO_EDIT + "{}", [("edit", JSON)], "tool_calls")),
        (EDIT + JSON + AGAIN + FINAL + "Made up.", ("", "", [("edit", JSON)], "tool_calls")),
    ],
)
def test_channels_become_reasoning_content_and_calls(chat_format, answer, parts):
    assert parse(chat_format, answer)[:4] == parts


def test_without_tools_a_message_to_one_is_not_content(chat_format):
    assert parse(chat_format, "<|channel|>commentary to=python<|message|>1 + 1", tools=[])[:3] == (
        "1 + 1",
        "",
        [],
    )


def test_a_call_that_is_cut_off_anywhere_is_text(chat_format):
    arguments = '{"path": "a </b>", "lines": [1]}'
    tokens = chat_format.tokenizer.encode(THOUGHT + PREAMBLE + EDIT + arguments)
    assert parse(chat_format, tokens)[4] == len(chat_format.tokenizer.encode("a < b"))
    for cut in range(len(tokens)):
        reasoning, content, calls, reason, _ = parse(chat_format, tokens[:cut], "length")
        assert "a < b".startswith(reasoning)
        assert f"Let me look.\n\n{TO_EDIT}{arguments}".startswith(content)
        assert (calls, reason) == ([], "length")
    assert parse(chat_format, tokens, "length")[1:3] == ("Let me look.", [("edit", arguments)])


def test_an_answer_that_spells_markup_in_ordinary_tokens_stays_text(chat_format):
    text = AGAIN + EDIT + "{} </think> <｜DSML｜ calls>"
    tokens = (
        chat_format.tokenizer.encode(FINAL)
        + chat_format.template.text_only_backend.encode(text).ids
    )
    assert parse(chat_format, tokens)[:3] == ("", text, [])


@pytest.mark.parametrize(
    ("constraints", "answer", "allowed"),
    [
        *[(STRICT, THOUGHT + header + JSON, True) for header in CALL_HEADERS],
        (STRICT, PREAMBLE + EDIT + JSON, True),
        (STRICT, THOUGHT + FINAL + "No call.", True),
        (STRICT, EDIT + '{"mode": "r"}', False),
        (STRICT, EDIT + '{"path": "", "lines": ["1"]}', False),
        (STRICT, EDIT.replace("edit", "other") + JSON, False),
        (STRICT, EDIT.replace("commentary", "analysis") + "{}", False),
        (OutputConstraints(require_tool_call=True), THOUGHT + EDIT + JSON, True),
        (OutputConstraints(require_tool_call=True), THOUGHT + FINAL + "Text.", False),
        (OutputConstraints(require_tool_call=True), THOUGHT, False),
        (OutputConstraints(require_tool_call=True, named_tool="view"), EDIT + JSON, False),
        (OutputConstraints(single_tool_call=True), EDIT + '{"anything": 1}', True),
        (OutputConstraints(single_tool_call=True), EDIT + "{}" + AGAIN + EDIT + "{}", False),
        (
            OutputConstraints(content=ContentFormat({"type": "object"})),
            THOUGHT + FINAL + '{"a": [1, 2]}',
            True,
        ),
        (
            OutputConstraints(content=ContentFormat({"type": "object"})),
            "<|channel|>final <|constrain|>json<|message|>{}",
            True,
        ),
        (OutputConstraints(content=ContentFormat({"type": "object"})), THOUGHT + EDIT + JSON, True),
        (
            OutputConstraints(content=ContentFormat({"type": "object"})),
            THOUGHT + FINAL + "Text.",
            False,
        ),
        (
            OutputConstraints(content=ContentFormat({"type": "object"})),
            PREAMBLE + FINAL + "{}",
            False,
        ),
    ],
)
def test_the_grammar_allows_harmony_and_no_more(chat_format, folder, constraints, answer, allowed):
    matcher = new_matcher(
        folder, build_prompt(chat_format, constraints, tools=TOOLS, reasoning_effort="high").grammar
    )

    assert grammar_accepts(matcher, chat_format.tokenizer.encode(answer), RETURN) == allowed


def test_ordinary_tools_need_no_grammar(chat_format):
    assert build_prompt(chat_format, tools=TOOLS).grammar is None
