"""Tool calls through a chat template in the format of Llama 3.1 to 3.3."""

import json
from copy import deepcopy

import pytest
from answer_helpers import (
    EOT,
    LLAMA_NAMES,
    Answer,
    AnswerReader,
    load_format,
    split_answer,
    write_llama_model,
)
from chat_helpers import (
    ARGUMENTS,
    SCHEMA,
    STRICT,
    TOOLS,
    build_prompt,
    grammar_accepts,
    new_matcher,
)
from serving import HELLO
from transformers import PreTrainedTokenizerFast

from minidsv4 import RequestError
from minidsv4.text.grammars import ContentFormat, OutputConstraints

TAG = "<|python_tag|>"
EDIT = json.dumps({"name": "edit", "parameters": ARGUMENTS}, ensure_ascii=False)
VIEW = '{"name": "view", "parameters": {"path": "x"}}'
BAD_VIEW = '{"name": "view", "parameters": {"path": 1}}'
EDITED = ("edit", ARGUMENTS)
VIEWED = ("view", {"path": "x"})
FORCED = OutputConstraints(require_tool_call=True)
NAMED = OutputConstraints(require_tool_call=True, named_tool="view")
SINGLE = OutputConstraints(single_tool_call=True)
JSON_FORMAT = OutputConstraints(content=ContentFormat({"type": "object"}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def chat_format(folder):
    return load_format(folder)


def calling(*calls):
    made = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(value)}}
        for name, value in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


def test_prompts_are_those_of_transformers(folder, chat_format):
    oracle = PreTrainedTokenizerFast.from_pretrained(folder)
    function = {"name": "view", "description": "Shows <a> é.", "parameters": SCHEMA}
    tools = [TOOLS[0], {"type": "function", "function": function}]
    start = [{"role": "system", "content": "Be brief."}, *HELLO]
    one_by_one = [
        *start,
        calling(EDITED),
        result("edit", "é"),
        calling(VIEWED),
        result("view", "2"),
    ]
    parallel = [*start, calling(EDITED, VIEWED), result("edit", "é"), result("view", "2")]

    with_objects = deepcopy(one_by_one)  # transformers takes arguments as objects
    for message in with_objects:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    for offered in (tools, None):
        expected = oracle.apply_chat_template(with_objects, offered, add_generation_prompt=True)
        for messages in (one_by_one, parallel):
            prompt = build_prompt(chat_format, messages=messages, tools=offered)
            assert prompt.token_ids == expected["input_ids"]


def test_no_tool_call_or_result_can_spell_a_special_token(chat_format):
    def special_tokens(text):
        parameters = {"type": "object", "properties": {text: {"enum": [text]}}}
        function = {"name": "edit", "description": text, "parameters": parameters}
        messages = [*HELLO, calling(("edit", {text: text})), result("edit", text)]
        tools = [{"type": "function", "function": function}]
        token_ids = build_prompt(chat_format, messages=messages, tools=tools).token_ids
        assert chat_format.tokenizer.decode(token_ids).count(text) == 6
        return [token for token in token_ids if token in chat_format.tokenizer.special_tokens]

    assert special_tokens("".join(f"<|{name}|>" for name in LLAMA_NAMES)) == special_tokens("§")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for message in messages %}{{ message.content }}{% endfor %}", "ignores `tools`"),
        ("{{ tools | tojson }}<tool_call>{{ messages | tojson }}", "not in the format"),
    ],
)
def test_a_template_without_llamas_calls_refuses_tools(folder, source, cause):
    chat_format = load_format(folder)
    chat_format.template.source = source
    assert build_prompt(chat_format, tools=TOOLS, tool_choice="none").token_ids
    with pytest.raises(RequestError, match=cause):
        build_prompt(chat_format, tools=TOOLS)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (EDIT, "", [EDITED]),
        (TAG + EDIT, "", [EDITED]),
        (f"\n{EDIT}; {VIEW}\n", "", [EDITED, VIEWED]),
        (f"Look.{TAG}{VIEW}", "Look.", [VIEWED]),
        ('{"type": "function", "name":"view","arguments":{"path":"x"}}', "", [VIEWED]),
        (f"{VIEW}; {EDIT[:40]}", EDIT[:40], [VIEWED]),
        (TAG + 'search.call(query="x")', 'search.call(query="x")', []),
        *[
            (text, text, [])
            for text in [
                f"You could write {VIEW}",
                '{"name": "Ada", "parameters": {}}',
                '{"name": "view", "parameters": "{}"}',
                '{"name": "view", "parameters": {"a": 1}, "b": 2}',
                '{"name": "view", "parameters": {"a": 1}}, "b": 2}}',
                " \n",
            ]
        ],
    ],
)
def test_json_becomes_a_call_or_stays_text(chat_format, text, content, calls):
    reader = AnswerReader(chat_format)
    pieces = split_answer(chat_format, text)
    assert reader.read(pieces, stream=True) == Answer("", content, calls)
    assert reader.read(["".join(pieces)]) == Answer("", content, calls)


def test_json_is_content_without_tools_or_under_a_response_format(chat_format):
    tagged = split_answer(chat_format, TAG + VIEW)
    assert AnswerReader(chat_format, tools=[]).read(tagged) == Answer("", VIEW)
    reader = AnswerReader(chat_format, constraints=JSON_FORMAT)
    assert reader.read([VIEW]) == Answer("", VIEW)
    assert reader.read(tagged) == Answer("", "", [VIEWED])
    assert chat_format.stop_token_ids == [LLAMA_NAMES.index("eom_id")]


@pytest.mark.parametrize(
    ("constraints", "allowed", "forbidden"),
    [
        (FORCED, [EDIT, TAG + VIEW], ["Text.", "", BAD_VIEW, VIEW.replace("view", "other")]),
        (NAMED, [VIEW], [EDIT]),
        (
            STRICT,
            [VIEW, TAG + EDIT, f"Look.{TAG}{VIEW}", "Text.", "", '{"name": "Ada"}'],
            [BAD_VIEW, " " + BAD_VIEW, BAD_VIEW.replace(" ", ""), TAG + BAD_VIEW, TAG + "Text."],
        ),
        (SINGLE, [BAD_VIEW], [f"{VIEW}; {VIEW}", VIEW + TAG + VIEW]),
        (JSON_FORMAT, ['{"name": 1}', TAG + VIEW], ["Text."]),
    ],
)
def test_the_grammar_allows_llamas_calls_and_no_more(
    folder, chat_format, constraints, allowed, forbidden
):
    matcher = new_matcher(folder, build_prompt(chat_format, constraints, tools=TOOLS).grammar)
    for text in allowed + forbidden:
        tokens = chat_format.tokenizer.encode(text)
        assert grammar_accepts(matcher.deep_copy(), tokens, EOT) == (text in allowed), text


def test_ordinary_tools_need_no_grammar(chat_format):
    assert build_prompt(chat_format, tools=TOOLS).grammar is None
