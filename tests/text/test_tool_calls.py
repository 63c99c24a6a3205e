"""A tool call is never silently wrong, in any format or API."""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass

import deepseek_recipe as recipe
import pytest
from answer_helpers import (
    BODIES,
    Answer,
    AnswerReader,
    load_format,
    served_model,
    split_answer,
    write_llama_model,
)
from chat_helpers import build_prompt, grammar_accepts, new_matcher, write_harmony_model
from serving import SMALL

from minidsv4.configs.files import load_config
from minidsv4.engine.outputs import Output
from minidsv4.server.handlers.messages import MessagesHandler
from minidsv4.server.protocol import MessagesRequest
from minidsv4.text.grammars import OutputConstraints
from minidsv4.text.markup import SENTINEL
from minidsv4.text.schema_patterns import MAX_PATTERN_CHARS, PatternFilter

D = "｜DSML｜"
FORMATS = ["v41", "v4", "harmony", "llama"]
# Every value has a word that occurs nowhere else, by which a test can follow it.
CALLS = [
    ("edit", {"path": 'WORD1 <b> "é"\n', "a key": [1.5, {"k": "WORD2"}], "n": 10**25 + 1}),
    ("view", {"path": "WORD3"}),
]
JUNK = [*'<>/"{}[],:= \n\\', "NaN", "1e999", "null", ' string="true"', "\\ud800", "WORD9"]


@dataclass
class Model:
    name: str
    folder: object
    chat_format: object

    def write_call(self, name, arguments):
        """A call with arguments that are given as pairs of a key and a JSON text."""
        members = ", ".join(f'"{key}": {value}' for key, value in arguments)
        if self.name == "harmony":
            header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            return f"{header}{{{members}}}"
        if self.name == "llama":
            return f'<|python_tag|>{{"name": "{name}", "parameters": {{{members}}}}}'
        tag = D + " " if self.name == "v41" else D
        lines = [f'<{tag}invoke name="{name}">']
        for key, value in arguments:
            is_string = re.fullmatch(r'"[^"]*WORD.*"', value) is not None
            text = json.loads(value) if is_string else value
            flag = json.dumps(is_string)
            lines.append(f'<{tag}parameter name="{key}" string="{flag}">{text}</{tag}parameter>')
        return "\n".join([*lines, f"</{tag}invoke>\n"])

    @property
    def start(self):
        """Reasoning, where the format has it, and content."""
        if self.name == "harmony":
            again = "<|end|><|start|>assistant"
            analysis = f"<|channel|>analysis<|message|>Hm.{again}"
            return f"{analysis}<|channel|>commentary<|message|>Look.{again}"
        return "Look." if self.name == "llama" else "Hm.</think>Look."

    def block(self, calls):
        if self.name in ("harmony", "llama"):
            return calls
        tag = f"{D} calls>" if self.name == "v41" else f"{D}tool_calls>"
        return f"\n\n<{tag}\n{calls}</{tag}"

    @property
    def calls(self):
        return CALLS[:1] if self.name == "harmony" else CALLS

    def write_calls(self, calls):
        written = []
        for name, arguments in calls:
            pairs = [(key, json.dumps(x, ensure_ascii=False)) for key, x in arguments.items()]
            written.append(self.write_call(name, pairs))
        return self.block("".join(written))

    def split(self, text):
        return split_answer(self.chat_format, text)

    def readers(self):
        thinking = {} if self.name == "llama" else {"thinking": {"type": "enabled"}}
        return [
            AnswerReader(self.chat_format, api, **(thinking if api == "Messages" else {}))
            for api in BODIES
        ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    harmony = write_harmony_model(tmp_path_factory.mktemp("harmony"))
    llama = write_llama_model(tmp_path_factory.mktemp("llama"))
    return {
        "v41": Model("v41", SMALL, load_format(SMALL, "deepseek_v41")),
        "v4": Model("v4", SMALL, load_format(SMALL, "deepseek_v4")),
        "harmony": Model("harmony", harmony, load_format(harmony)),
        "llama": Model("llama", llama, load_format(llama)),
    }


@pytest.fixture(params=FORMATS)
def model(request, models):
    return models[request.param]


def read_everywhere(readers, pieces, reason="stop"):
    """The answer that all APIs agree on, whole and streamed a character at a time."""
    answer = readers[0].read(["".join(pieces)], reason=reason)
    for reader in readers:
        assert reader.read(pieces, stream=True, reason=reason) == answer
        assert reader.read(["".join(pieces)], reason=reason) == answer
    return answer


def test_well_formed_calls_come_back_however_they_are_split(model):
    pieces = model.split(model.start + model.write_calls(model.calls))
    readers = model.readers()
    expected = Answer("" if model.name == "llama" else "Hm.", "Look.", model.calls)
    assert read_everywhere(readers, pieces) == expected
    for cut in range(len(pieces)):
        halves = ["".join(pieces[:cut]), "".join(pieces[cut:])]
        assert readers[cut % 3].read(halves, stream=True) == expected


def test_a_call_that_is_cut_off_is_text(model):
    readers = model.readers()
    pieces = model.split(model.write_calls(model.calls))
    start = "".join(model.split(model.start))
    for cut in range(len(pieces)):
        written = "".join(pieces[:cut])
        answer = readers[cut % 3].read([start, written], stream=cut % 2, reason="length")
        assert answer.calls == model.calls[: len(answer.calls)]
        assert words(f"{answer.content} {answer.calls}") == words(written)


def words(text):
    return sorted(re.findall(r"WORD\d", text))


def damage(pieces, rng):
    """Delete, repeat or move a span, or insert junk."""
    start = rng.randrange(len(pieces))
    end = start + rng.choice([1, 1, 2, 8, 40])
    before, span, after = pieces[:start], pieces[start:end], pieces[end:]
    place = rng.randrange(len(after) + 1)
    return rng.choice(
        [
            before + after,
            before + span + span + after,
            before + after[:place] + span + after[place:],
            before + list(rng.choice(JUNK)) + span + after,
            before
            + [rng.choice([piece for piece in pieces if len(piece) > 1] or ["<"])]
            + span
            + after,
        ]
    )


def is_written_in(model, text, name, arguments):
    """Whether a plain search finds the call's name, and then each key with its value, in order."""
    position = text.index(name)
    for key, value in arguments.items():
        is_dsml = model.name in ("v41", "v4")
        pattern = (
            r'name="([^"]*)"\s+string="(\w+)"\s*>' if is_dsml else r'("(?:[^"\\]|\\.)*")\s*:\s*'
        )
        for found in re.finditer(f"(?=({pattern}))", text[position:]):
            rest = text[position + found.end(1) :]
            try:
                found_key = found[2] if is_dsml else json.loads(found[2])
                found_value = rest.partition(f"</{D}")[0]
                if not is_dsml or found[3] == "false":
                    found_value, _ = json.JSONDecoder().raw_decode(rest.lstrip())
            except ValueError:
                continue
            if (found_key, found_value) == (key, value):
                position += found.end(1)
                break
        else:
            return False
    return True


def test_damaged_markup_gives_what_the_model_wrote_or_text(model):
    rng = random.Random(0)
    readers = model.readers()
    start = model.split(model.start)
    whole = model.split(model.write_calls(model.calls))
    call_counts = set()
    for trial in range(120):
        pieces = whole
        for _ in range(rng.choice([1, 1, 2, 3])):
            pieces = damage(pieces, rng)
        written = "".join(pieces).replace(SENTINEL, "")
        reason = rng.choice(["stop", "length"])
        answer = read_everywhere(readers, start + pieces, reason)
        call_counts.add(len(answer.calls))

        assert all(is_written_in(model, written, *call) for call in answer.calls), written
        kept = words(f"{answer.reasoning} {answer.content} {answer.calls}")
        if model.name != "harmony":
            assert kept == words(written), written
        elif not answer.calls and "to=" in written.partition("{")[0]:
            # Harmony may drop what precedes the recipient, and whatever follows a whole call.
            expected = words(written.partition("to=")[2])
            assert Counter(expected) <= Counter(kept) <= Counter(words(written)), written
        for cut in range(len(pieces)) if trial < 4 else []:
            halves = ["".join(start + pieces[:cut]), "".join(pieces[cut:])]
            assert readers[cut % 3].read(halves, stream=True, reason=reason) == answer
    assert call_counts >= set(range(len(model.calls) + 1))


@pytest.mark.parametrize(
    "arguments",
    [
        [("a", "1"), ("a", "2")],
        [("a", '{"b": 1, "b": 2}')],
        *[[("a", value)] for value in ["NaN", "[-Infinity]", "1e999", "", "[1,]", "True", "'x'"]],
        [("a", '["\\ud800"]')],
        [("a", "[" * 101 + "]" * 101)],
        [("a", "[" * 2000 + "]" * 2000)],
    ],
    ids=lambda arguments: arguments[0][1][:12],
)
def test_arguments_that_are_no_plain_json_are_text(model, arguments):
    call = model.write_call("edit", arguments)
    pieces = model.split(model.start + model.block(call))
    answer = model.readers()[2].read(["".join(pieces)])
    assert answer.calls == []
    assert call[call.index("edit") :] in answer.content


def test_tokens_and_sentinels_inside_a_string_are_kept(models):
    model = models["v41"]
    calls = [("edit", {"a\\b": f"WORD1 </think> {SENTINEL}"})]
    pieces = model.split(model.start + model.write_calls(calls))
    assert read_everywhere(model.readers(), pieces).calls == calls


LATE_PARAMETER = f'<{D} parameter name="b" string="true">y</{D} parameter>\n</{D} invoke>\n'
VIEW = (
    f'<{D} invoke name="view">\n'
    f'<{D} parameter name="a" string="true">x</{D} parameter>\n'
    f"</{D} invoke>\n"
)


def test_a_self_closing_invoke_is_a_call_of_its_own(models):
    model = models["v41"]
    pieces = model.split(model.start + model.block(f'<{D} invoke name="edit"/>\n' + VIEW))
    expected = Answer("Hm.", "Look.", [("edit", {}), ("view", {"a": "x"})])
    assert read_everywhere(model.readers(), pieces) == expected


@pytest.mark.parametrize(
    "damaged",
    [
        f'<{D} invoke name="edit"/>\n' + LATE_PARAMETER,
        VIEW + LATE_PARAMETER,
        VIEW.replace(f"</{D} invoke>\n", ""),
        VIEW.replace(f"</{D} parameter>\n</{D} invoke>\n", LATE_PARAMETER),
        VIEW.replace(' string="true"', ""),
        VIEW.replace('"true">x', '"false">1, "b": 2'),
        VIEW.replace("parameter", "argument"),
        VIEW.replace('"view">', '"view">stray'),
        VIEW.replace('"view"', '""'),
        f"<{D} unknown>markup</{D} unknown>\n",
    ],
    ids=range(10),
)
def test_a_damaged_call_is_text_and_spares_the_next(models, damaged):
    model = models["v41"]
    pieces = model.split(model.start + model.block(damaged + VIEW))
    answer = read_everywhere(model.readers(), pieces)
    assert answer.calls == [("view", {"a": "x"})]
    assert answer.content.split() == f"Look. {damaged}".split()


def test_a_damaged_call_ends_the_reasoning_like_a_whole_one(models):
    model = models["v41"]
    reader = model.readers()[0]
    assert reader.read(model.split("Hm." + model.block(VIEW))).calls == [("view", {"a": "x"})]
    assert reader.read(model.split("Hm." + VIEW[:30])) == Answer("Hm.", VIEW[:30])
    mention = f"Say <{D} and stop."
    assert reader.read(model.split(mention + "</think>Hi.")) == Answer(mention, "Hi.")


@pytest.mark.parametrize("name", ["v41", "v4"])
def test_well_formed_arguments_are_spelled_as_deepseeks_parser_spells_them(models, name):
    model = models[name]
    calls = [("edit", {"a": 'WORD1 é\x01\t"\\/ 🐈', "b": {"c": [1.50, None]}}), ("view", {})]
    pieces = model.split(model.start + model.write_calls(calls))
    reader = model.readers()[0]
    parser = reader.new_parser(stream=False)
    parser.feed("".join(pieces), 1)
    parser.finish("stop")

    generator = recipe.ChatCompletionRequest.chunk_generator(reader.prompt.request, "id", "tiny")
    oracle = recipe.StreamProcessor(generator, reader.prompt.parsing_options)
    response = recipe.ChatCompletionResponse("id", "tiny", 0, 0, 0)
    for chunk in [
        recipe.InferenceChunk.ready(),
        recipe.InferenceChunk.text("".join(pieces), 1),
        recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop),
    ]:
        for event in oracle.push(chunk):
            response.accumulate(event)
    choices = [parser.take_events()[0]["choices"], json.loads(response.to_json())["choices"]]
    ours, theirs = (re.sub(r"call_\w+", "", json.dumps(choice)) for choice in choices)
    assert ours == theirs


def test_text_streams_until_a_call_begins(model):
    parser = model.readers()[0].new_parser(stream=True)
    for piece in model.split(model.start):
        parser.feed(piece, 1)
    deltas = [event["choices"][0]["delta"] for event in parser.take_events()]
    assert "".join(delta.get("content") or "" for delta in deltas) == "Look."
    assert not parser.is_holding_back
    parser.feed("".join(model.split(model.write_calls(model.calls))), 1)
    assert parser.is_holding_back
    assert not any(any(event["choices"][0]["delta"].values()) for event in parser.take_events())


def test_a_stream_is_never_silent_while_a_call_is_written(model):
    request = MessagesRequest(**BODIES["Messages"], max_tokens=1000, stream=True)
    handler = MessagesHandler(served_model(model.chat_format), request)
    text = model.start + model.write_calls(model.calls)
    for token in model.chat_format.tokenizer.encode(text, add_special_tokens=False):
        handler.process_output(0, Output(0, 0, [token]))
        events = handler.stream_events(0)
        assert events or not handler.parsers[0].is_holding_back
        assert b"tool_use" not in events
    handler.process_output(0, Output(0, 0, [0], finish_reason="stop"))
    assert handler.stream_events(0).count(b'"type":"tool_use"') == len(model.calls)


@pytest.mark.parametrize(
    "constraints",
    [
        OutputConstraints(require_tool_call=True),
        OutputConstraints(strict_tools=frozenset({"edit"})),
    ],
    ids=["forced", "strict"],
)
def test_a_look_ahead_is_not_enforced_but_the_rest_of_its_schema_is(model, constraints):
    properties = {
        "path": {"type": "string", "pattern": r"^(?!\.)\w+$"},
        "code": {"type": "string", "pattern": "^[a-c]+$"},
    }
    schema = {"type": "object", "properties": properties, "required": ["path", "code"]}
    tools = [{"type": "function", "function": {"name": "edit", "parameters": schema}}]
    prompt = build_prompt(model.chat_format, constraints, tools=tools, reasoning_effort="none")
    matcher = new_matcher(model.folder, prompt.grammar)
    (eos_token,) = load_config(model.folder).eos_token_id
    for code, is_allowed in [("abc", True), ("xyz", False)]:
        text = model.write_calls([("edit", {"path": ".WORD1", "code": code})])
        tokens = model.chat_format.tokenizer.encode(text, add_special_tokens=False)
        assert grammar_accepts(matcher.deep_copy(), tokens, eos_token) == is_allowed


def test_only_patterns_that_cannot_be_enforced_are_taken_out():
    for pattern in ["(?=a)", "(?i)(?<!a)b", r"(a)\1", r"\bx", r"a\Z", "a^b", "[^]", "("]:
        schema = {"items": [{"properties": {"enum": {"pattern": pattern, "minLength": 1}}}]}
        assert PatternFilter().apply(schema) == {
            "items": [{"properties": {"enum": {"minLength": 1}}}]
        }
        schema = {"patternProperties": {pattern: {}}, "additionalProperties": False}
        assert PatternFilter().apply(schema) == {}
    for schema in [
        {"pattern": r"(?i)^\(\?=(a|b$)"},
        {"const": {"pattern": "(?=a)"}},
        {"properties": {"pattern": {"type": "string"}}},
        {"pattern": "(?=a)" * MAX_PATTERN_CHARS},  # is left to the grammar's worker
    ]:
        assert PatternFilter().apply(schema) == schema
