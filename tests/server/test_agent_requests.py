"""What coding agents send, against the real front end over a scripted engine."""

import base64
import json
import logging
import re
from pathlib import Path

import httpx
import openai
import pytest
from scripted import call, calls, listening, scripted_app
from serving import HELLO, events

from minidsv4.server import body_lanes, bounded_json, field_policy
from minidsv4.server.handlers.history import NO_RESULT
from minidsv4.server.response_store import ENTRY_OVERHEAD_BYTES, ResponseStore

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COMPLETIONS = "/v1/completions"
BASES = {
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": HELLO},
    MESSAGES: {"messages": HELLO, "max_tokens": 300},
    COMPLETIONS: {"prompt": "a"},
}
MAX_MODEL_LEN = 2048
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
SHAPES = json.loads((Path(__file__).parents[1] / "data/client_requests.json").read_text())
HI = HELLO[0]
HURRY = {"role": "user", "content": "Hurry."}
ASIDE = {"role": "assistant", "content": "Looking."}


class Front:
    def __init__(self, http, engine):
        self.http = http
        self.engine = engine

    def send(self, path, fields):
        return self.http.post(path, json=BASES.get(path, {}) | fields)

    def post(self, path, **fields):
        response = self.send(path, fields)
        assert response.status_code == 200, response.text
        return events(response) if fields.get("stream") else response.json()

    def submitted(self, path, **fields):
        self.post(path, **fields)
        return self.engine.requests[-1]

    def prompt(self, path, **fields):
        return self.submitted(path, **fields).prompt

    def refusal(self, path, **fields):
        response = self.send(path, fields)
        assert response.status_code == 400, response.text
        return response.json()["error"]


def running_front(**options):
    app, engine = scripted_app(MAX_MODEL_LEN, api_key=["mine", "theirs"], **options)
    with listening(app) as url, httpx.Client(base_url=url, headers={"x-api-key": "mine"}) as http:
        yield Front(http, engine)


@pytest.fixture(scope="module")
def shared_front():
    yield from running_front()


@pytest.fixture(scope="module")
def strict():
    yield from running_front(strict_requests=True)


@pytest.fixture
def front(shared_front, monkeypatch):
    monkeypatch.setattr(field_policy, "_logged_names", set())
    shared_front.engine.script = lambda prompt: "Done."
    return shared_front


def ignored(caplog):
    return [record.args[0] for record in caplog.records if record.msg.startswith("Ignoring")]


@pytest.mark.parametrize("name", SHAPES)
def test_a_clients_later_turn_reaches_the_prompt(front, name):
    shape = SHAPES[name]
    prompt = front.prompt(shape["path"], **shape["body"])
    positions = [prompt.index(text) for text in shape["prompt_has"]]
    assert positions == sorted(positions) and "web_search" not in prompt


@pytest.mark.parametrize("path", BASES)
def test_an_unknown_field_changes_nothing_and_is_named_once(front, strict, caplog, path):
    plain = front.submitted(path)
    hints = {"verbosity": "low", "modalities": ["text"], "speed": "fast", "use_beam_search": False}
    for _ in range(2):
        assert front.submitted(path, trace_label="shed", **hints) == plain
    assert ignored(caplog) == ["trace_label", *hints]
    assert strict.submitted(path, **hints) == plain
    message = strict.refusal(path, trace_label="shed")["message"]
    assert message == "trace_label: this field is not supported"


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"thinking": {"type": "enabled", "mood": 1}}, "thinking.mood"),
        (CHAT, {"chat_template_kwargs": {"mood": 1}}, "chat_template_kwargs.mood"),
        (RESPONSES, {"text": {"mood": 1}}, "text.mood"),
        (MESSAGES, {"tool_choice": {"mood": 1}}, "tool_choice.mood"),
        ("/tokenize", {"prompt": "a", "mood": 1}, "mood"),
        ("/detokenize", {"tokens": [9], "mood": 1}, "mood"),
    ],
)
def test_the_rule_holds_at_every_level(front, strict, caplog, path, fields, name):
    front.post(path, **fields)
    assert ignored(caplog) == [name]
    assert strict.refusal(path, **fields)["message"].startswith(f"{name}: ")


def test_the_log_keeps_names_as_text_and_its_memory_is_bounded(front, caplog):
    front.post(CHAT, messages=[HI | {"a\nERROR \x1b[2J%s" + "x" * 500: 1}])
    (line,) = (message for message in caplog.messages if message.startswith("Ignoring"))
    assert line.isprintable() and "messages.a\\nERROR" in line and len(line) < 200
    with caplog.at_level(logging.WARNING):
        front.post(CHAT, messages=[HI | {f"field{index}": 1 for index in range(3000)}])
    assert len(ignored(caplog)) == len(field_policy._logged_names) == field_policy.MAX_LOGGED_NAMES


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
UNANSWERED_CALLS = [{"type": "function_call", "call_id": str(index)} for index in range(1025)]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"temprature": 0}, "did you mean temperature?"),
        (CHAT, {"topP": 0.5}, "did you mean top_p?"),
        (COMPLETIONS, {"stpo": "a"}, "did you mean stop?"),
        (RESPONSES, {"max_tokens": 5}, "did you mean max_output_tokens?"),
        (CHAT, {"guided_regex": "a"}, "did you mean structured_outputs?"),
        (CHAT, {"structured_outputs": {"regexp": "a"}}, "did you mean regex?"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"use_beam_search": True}, "use_beam_search"),
        (CHAT, {"system": "Be brief."}, "system"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "hosted tool 'web_search'"),
        (RESPONSES, {"tools": [{"type": "mcp"}], "tool_choice": "required"}, "hosted tool 'mcp'"),
        (RESPONSES, {"input": [{"type": "hologram"}]}, "hologram"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "a"}] * 1025}, "limit of 1024"),
        (RESPONSES, {"input": UNANSWERED_CALLS}, "limit of 1024"),
        (
            MESSAGES,
            {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "hosted tool 'web_search'",
        ),
        (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}, "'image'"),
        (MESSAGES, {"messages": [{"role": "user", "content": [PDF]}]}, "'document'"),
        (CHAT, {"messages": [HI, {"role": "tool", "tool_call_id": "x", "content": "a"}]}, "tool"),
        (CHAT, {"messages": [{"role": "system", "content": ""}]}, "empty"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(front, path, fields, cause):
    assert cause in front.refusal(path, **fields)["message"]


def test_a_thread_is_refused_so_that_anthropics_sdk_goes_on_without(front):
    error = front.refusal(MESSAGES, thread={"type": "create"})
    assert error["details"]["error_code"] == "thread_unsupported_request"


@pytest.mark.parametrize("path", BASES)
def test_vllms_sampling_fields_reach_the_engine(front, path):
    params = front.submitted(path, min_tokens=2, priority=-3, cache_salt="s", top_p=0).params
    assert (params.min_tokens, params.priority, params.cache_salt) == (2, -3, "s")
    assert (params.top_k, params.top_p) == (1, 1)


def tool_call(path, call_id, arguments="{}"):
    function = {"name": "look", "arguments": arguments}
    if path == RESPONSES:
        return {"type": "function_call", "call_id": call_id} | function
    if path == MESSAGES:
        block = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
        return {"role": "assistant", "content": [block]}
    chat_call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [chat_call]}


def tool_result(path, call_id, content):
    if path == RESPONSES:
        return {"type": "function_call_output", "call_id": call_id, "output": content}
    if path == MESSAGES:
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return {"role": "user", "content": [block]}
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def history_prompt(front, path, *history):
    return front.prompt(path, **{"input" if path == RESPONSES else "messages": [HI, *history]})


chat_apis = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


@chat_apis
def test_a_disordered_history_gives_the_prompt_of_the_orderly_one(front, path):
    look = tool_call(path, "1")
    rake = tool_result(path, "1", "a rake")
    nothing = tool_result(path, "1", NO_RESULT)
    for sent, orderly in [
        ([look, HURRY, rake], [look, rake, HURRY]),
        ([look, ASIDE, rake], [ASIDE, look, rake]),
        ([look, HURRY], [look, nothing, HURRY]),
        ([look], [look, nothing]),
    ]:
        assert history_prompt(front, path, *sent) == history_prompt(front, path, *orderly)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_every_spelling_of_no_arguments_is_an_empty_object(front, path):
    rake = tool_result(path, "1", "a rake")
    prompts = {
        history_prompt(front, path, tool_call(path, "1", arguments), rake)
        for arguments in ("{}", "", "null", None, {})
    }
    assert len(prompts) == 1


@chat_apis
def test_a_screenshot_in_a_result_becomes_a_note_and_a_text_document_is_read(front, path):
    url = "data:text/plain;base64," + base64.b64encode(b"one rake").decode()
    image, document = {
        CHAT: [{"type": "image_url"}, {"type": "file", "file": {"file_data": url}}],
        RESPONSES: [{"type": "input_image"}, {"type": "input_file", "file_data": url}],
        MESSAGES: [IMAGE, {"type": "document", "source": {"type": "text", "data": "one rake"}}],
    }[path]
    screenshot = tool_result(path, "1", [image])
    attached = {"role": "user", "content": [document]}
    prompt = history_prompt(front, path, tool_call(path, "1"), screenshot, attached)
    assert re.search(r"<tool_result>\[An image was left out.*</tool_result>\s*one rake", prompt)


def test_a_deferred_tool_is_shown_once_it_is_referred_to_or_cannot_be_found(front):
    tools = [
        {"name": "look", "input_schema": {}},
        {"name": "dig", "input_schema": PATH, "defer_loading": True},
    ]
    references = [{"type": "tool_reference", "tool_name": name} for name in ("dig", "gone")]
    history = [HI, tool_call(MESSAGES, "1"), tool_result(MESSAGES, "1", references)]
    search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert '"name": "dig"' not in front.prompt(MESSAGES, tools=tools)
    assert '"name": "dig"' in front.prompt(MESSAGES, tools=tools, messages=history)
    assert '"name": "dig"' in front.prompt(MESSAGES, tools=[*tools, search])


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_act_as_if_there_were_no_others(front, path, mode):
    tools = [{"type": "function", "name": name} for name in ("look", "dig")]
    choice = {"type": "allowed_tools", "mode": mode, "tools": tools[1:]}
    if path == CHAT:
        tools = [{"type": "function", "function": {"name": tool["name"]}} for tool in tools]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
    expected = front.submitted(path, tools=tools[1:], tool_choice=mode)
    assert front.submitted(path, tools=tools, tool_choice=choice) == expected
    assert "dig" in front.refusal(path, tools=tools[:1], tool_choice=choice)["message"]


PATCH = '+ a "rake"\n\\ é'
THREE_CALLS = calls(call("patch", input=PATCH), call("look", path="a"), call("patch", input=""))


def test_custom_calls_in_chat_come_back_as_such_and_can_be_sent_again(front):
    front.engine.script = lambda prompt: THREE_CALLS
    tools = [
        {"type": "custom", "custom": {"name": "patch"}},
        {"type": "function", "function": {"name": "look", "parameters": PATH}},
    ]
    message = front.post(CHAT, tools=tools)["choices"][0]["message"]
    first, second, third = message["tool_calls"]
    assert (first["type"], first["custom"]) == ("custom", {"name": "patch", "input": PATCH})
    assert json.loads(second["function"]["arguments"]) == {"path": "a"}
    assert third["custom"]["input"] == ""

    chunks = front.post(CHAT, tools=tools, stream=True)
    deltas = [
        part for chunk in chunks for part in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert [(part["index"], part["custom"]) for part in deltas if "function" not in part] == [
        (0, first["custom"]),
        (2, third["custom"]),
    ]
    assert {part["index"] for part in deltas if "function" in part} == {1}
    assert THREE_CALLS in front.prompt(CHAT, tools=tools, messages=[HI, message])
    forced = front.submitted(CHAT, tools=tools, tool_choice=tools[0])
    assert "patch" in forced.params.grammar and "look" not in forced.params.grammar


@pytest.mark.parametrize("namespace", [None, "shed"])
def test_custom_calls_in_responses_come_back_as_such_and_can_be_sent_again(front, namespace):
    written = THREE_CALLS
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    if namespace:
        written = written.replace('"patch"', '"shed::patch"')
        patch = {"type": "namespace", "name": namespace, "description": "", "tools": [patch]}
    front.engine.script = lambda prompt: written
    fields = {"model": "tiny", "tools": [patch, {"type": "function", "name": "look"}]}
    with openai.OpenAI(base_url=str(front.http.base_url.join("/v1")), api_key="mine") as client:
        whole = client.responses.create(**fields, input="Go.")
        streamed = list(client.responses.create(**fields, input="Go.", stream=True))
    assert "start: HUNK+" in front.engine.requests[-1].prompt
    assert [event.sequence_number for event in streamed] == list(range(len(streamed)))
    done = [event.item for event in streamed if event.type == "response.output_item.done"]
    assert done == streamed[-1].response.output
    for _, first, second, third in (whole.output, done):
        assert (first.type, first.name, first.input) == ("custom_tool_call", "patch", PATCH)
        assert (first.namespace, second.type, third.input) == (namespace, "function_call", "")
    inputs = {e.item_id: e.delta for e in streamed if e.type.endswith("tool_call_input.delta")}
    assert inputs == {done[1].id: PATCH, done[3].id: ""}
    assert {e.item_id for e in streamed if "function_call_arguments" in e.type} == {done[2].id}
    assert written in front.prompt(RESPONSES, **fields, previous_response_id=whole.id, input=[])


@pytest.mark.parametrize("stream", [False, True])
def test_references_give_the_prompt_of_the_whole_history(front, stream):
    front.engine.script = lambda prompt: "Wait." + calls(call("look", path="a"))
    fields = {"tools": [{"type": "function", "name": "look"}]}
    history = []
    references = []
    new_items = [HI]
    previous_id = None
    for turn in range(3):
        history += new_items
        references += new_items
        expected = front.prompt(RESPONSES, **fields, input=history)
        assert front.prompt(RESPONSES, **fields, input=references) == expected
        answer = front.post(
            RESPONSES, **fields, input=new_items, previous_response_id=previous_id, stream=stream
        )
        response = answer[-1]["response"] if stream else answer
        assert front.engine.requests[-1].prompt == expected
        assert response["store"] and response["previous_response_id"] == previous_id
        previous_id = response["id"]
        history += response["output"]
        references += [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
        new_items = [tool_result(RESPONSES, response["output"][-1]["call_id"], f"rake {turn}")]


def test_a_stored_response_is_its_api_keys_alone_and_store_false_keeps_nothing(front):
    kept = front.post(RESPONSES)
    not_kept = front.post(RESPONSES, store=False)
    for response, key, status in [
        (kept, "mine", 200),
        (kept, "theirs", 400),
        (not_kept, "mine", 400),
    ]:
        by_item = {"input": [HI, {"id": response["output"][-1]["id"]}]}
        for body in (by_item, {"input": "a", "previous_response_id": response["id"]}):
            for path in (RESPONSES, RESPONSES + "/input_tokens"):
                headers = {"x-api-key": key, "authorization": "Bearer shared-dummy"}
                assert front.http.post(path, json=body, headers=headers).status_code == status
    assert not_kept["store"] is False
    error = front.refusal(RESPONSES, previous_response_id=not_kept["id"])
    assert error["code"] == "previous_response_not_found"


def test_the_store_keeps_to_its_bytes_at_the_cost_of_its_largest_user():
    store = ResponseStore(max_bytes=10 * (1000 + ENTRY_OVERHEAD_BYTES))
    store.put(b"quiet", "only", bytes(1000))
    for index in range(50):
        store.put(b"busy", index, bytes(1000))
        assert store.get(b"busy", 0) and store.num_bytes <= store.max_bytes
    assert [index for index in range(50) if store.get(b"busy", index)] == [0, *range(42, 50)]
    assert store.get(b"quiet", "only")


def test_what_a_request_refers_to_counts_as_its_body(front, monkeypatch):
    front.engine.script = lambda prompt: "rake " * 300
    item = front.post(RESPONSES)["output"][-1]
    references = [{"id": item["id"]}] * (body_lanes.LANES[-1].max_body_bytes // 1500)
    assert front.send(RESPONSES, {"input": references}).status_code == 413
    monkeypatch.setattr(bounded_json, "MAX_STRUCTURES", 100)
    assert "limit of 100" in front.refusal(RESPONSES, input=references[:20])["message"]


@chat_apis
def test_max_tokens_is_clamped_to_the_room_left(front, path):
    name = "max_output_tokens" if path == RESPONSES else "max_tokens"
    request = front.submitted(path, **{name: 64000})
    assert request.params.max_tokens == MAX_MODEL_LEN - len(request.token_ids)
    error = front.refusal(path, **{name: 64000}, min_tokens=MAX_MODEL_LEN)
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "wording"),
    [
        (CHAT, r"This model's maximum context length is 2048 tokens"),
        (COMPLETIONS, r"This model's maximum context length is 2048 tokens"),
        (RESPONSES, r"Your input exceeds the context window"),
        (MESSAGES, r"prompt is too long: \d+ tokens > 204[78] maximum"),
    ],
)
@pytest.mark.parametrize("num_words", [3000, 200_000])
def test_an_overflow_has_the_wording_that_agents_look_for(front, path, wording, num_words):
    text = "a " * num_words
    name = next(iter(BASES[path]))
    content = text if path == COMPLETIONS else [{"role": "user", "content": text}]
    error = front.refusal(path, **{name: content}, max_tokens=1 if path == MESSAGES else None)
    assert error["code"] == "context_length_exceeded" and re.match(wording, error["message"])


@pytest.mark.parametrize(
    ("path", "counting_path", "count_name", "tool"),
    [
        (CHAT, "/tokenize", "count", {"type": "function", "function": {"name": "look"}}),
        (RESPONSES, RESPONSES + "/input_tokens", "input_tokens", {"type": "custom", "name": "a"}),
        (MESSAGES, MESSAGES + "/count_tokens", "input_tokens", {"name": "a", "input_schema": PATH}),
    ],
)
def test_a_count_is_the_prompts_length_even_beyond_the_context(
    front, path, counting_path, count_name, tool
):
    name = next(iter(BASES[path]))
    token_ids = front.submitted(path, tools=[tool]).token_ids
    counted = front.post(counting_path, **{name: HELLO}, tools=[tool])
    assert counted[count_name] == len(token_ids) and counted.get("tokens", token_ids) == token_ids
    long = [{"role": "user", "content": "a " * 100_000}]
    assert front.post(counting_path, **{name: long})[count_name] > 100_000


def test_the_end_of_the_prompt_and_the_template_kwargs(front):
    history = [HI, ASIDE | {"reasoning_content": "Hm."}]
    assert front.prompt(CHAT, messages=history, add_generation_prompt=False).endswith(
        "Looking.<｜end▁of▁sentence｜>"
    )
    continued = {"messages": history, "continue_final_message": True}
    assert front.prompt(CHAT, **continued, add_generation_prompt=False).endswith("Looking.")
    assert "cannot go" in front.refusal(CHAT, **continued, add_generation_prompt=True)["message"]
    for effort in ("none", "low", "max"):
        expected = front.prompt(CHAT, reasoning_effort=effort)
        assert expected != front.prompt(CHAT) != front.prompt(CHAT, reasoning={"effort": effort})
        for name in ("effort", "reasoning_effort"):
            assert front.prompt(CHAT, chat_template_kwargs={name: effort}) == expected
    kept = front.prompt(
        CHAT, messages=[*history, HI], chat_template_kwargs={"drop_thinking": False}
    )
    assert "Hm." in kept and "Hm." not in front.prompt(CHAT, messages=[*history, HI])
