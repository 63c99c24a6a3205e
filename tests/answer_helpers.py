"""Parses a scripted answer as each API would, and makes a model with Llama's special tokens."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import deepseek_recipe as recipe
from helpers.checkpoints import CHECKPOINT
from serving import HELLO, TOKENIZER

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Limits
from minidsv4.server.served_model import ServedModel
from minidsv4.text.chat_format import ChatFormat
from minidsv4.text.chat_parser import ChatParser
from minidsv4.text.grammars import OutputConstraints
from minidsv4.text.markup import SENTINEL
from minidsv4.text.tokenizer import Tokenizer

LLAMA_NAMES = [
    "begin_of_text",
    "eot_id",
    "eom_id",
    "python_tag",
    "start_header_id",
    "end_header_id",
]
EOT = LLAMA_NAMES.index("eot_id")
TOOL_NAMES = ["edit", "view"]
ANY_OBJECT = {"type": "object"}
FUNCTIONS = [{"name": name, "parameters": ANY_OBJECT} for name in TOOL_NAMES]
BODIES = {
    "ChatCompletion": {
        "messages": HELLO,
        "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
    },
    "Responses": {
        "input": "Hello.",
        "tools": [{"type": "function"} | function for function in FUNCTIONS],
    },
    "Messages": {
        "messages": HELLO,
        "tools": [{"name": name, "input_schema": ANY_OBJECT} for name in TOOL_NAMES],
    },
}


def write_config(folder, vocab_size, eos_token_id):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 1, **sizes}
    config |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    config |= {"vocab_size": vocab_size, "eos_token_id": eos_token_id}
    (folder / "config.json").write_text(json.dumps(config))


def write_llama_model(folder):
    text = (CHECKPOINT / "tokenizer.json").read_text()
    for token, name in enumerate(LLAMA_NAMES):
        text = text.replace(f'"{TOKENIZER.id_to_token(token)}"', f'"<|{name}|>"')
    (folder / "tokenizer.json").write_text(text)
    settings = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").symlink_to(Path(__file__).parent / "data/llama.jinja")
    write_config(folder, TOKENIZER.get_vocab_size(), EOT)
    return folder


def load_format(folder, model_type="llama"):
    return ChatFormat(Tokenizer(EngineOptions(model=str(folder))), model_type, 4096)


def served_model(chat_format):
    """Enough for a handler, which a test then feeds with outputs."""
    tokenizer = chat_format.tokenizer
    return ServedModel(
        name="tiny",
        root=str(tokenizer.folder),
        limits=Limits(tokenizer.backend.get_vocab_size(), 4096),
        tokenizer=tokenizer,
        chat_format=chat_format,
        sampling_defaults={},
        strict_requests=False,
    )


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # pairs of a name and its arguments, as values


def strict_json(text):
    def refuse(constant):
        raise AssertionError(constant)

    def unique(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    return json.loads(text, parse_constant=refuse, object_pairs_hook=unique)


def split_answer(chat_format, text):
    """Single characters, and markup tokens as the detokenizer spells them."""
    marked = [spelling.decode() for spelling in chat_format.markup_spellings.values()]
    tokens = {spelling.removeprefix(SENTINEL): spelling for spelling in marked}
    pieces = re.findall("|".join([*map(re.escape, tokens), "(?s:.)"]), text)
    return [tokens.get(piece, piece) for piece in pieces]


class AnswerReader:
    """What a client of `api` makes of an answer."""

    def __init__(self, chat_format, api="ChatCompletion", constraints=None, **body):
        self.api = api
        self.request_class = getattr(recipe, f"{api}Request")
        self.prompt = chat_format.build_prompt(
            self.request_class, BODIES[api] | body, constraints or OutputConstraints()
        )

    def new_parser(self, stream):
        response_class = getattr(recipe, f"{self.api}Response")
        full_response = None if stream else response_class("id", "tiny", 0, 0, 0)
        generator = self.request_class.chunk_generator(self.prompt.request, "id", "tiny")
        parser = ChatParser(generator, self.prompt, full_response)
        parser.start(prompt_tokens=1, cached_tokens=0)
        return parser

    def read(self, pieces, stream=False, reason="stop"):
        parser = self.new_parser(stream)
        for piece in pieces:
            parser.feed(piece, 1)
        parser.finish(reason)
        answer = Answer()
        for event in parser.take_events():
            getattr(self, f"_add_{self.api}")(answer, event)
        answer.calls = [(name, strict_json(arguments)) for name, arguments in answer.calls]
        return answer

    def _add_ChatCompletion(self, answer, event):
        (choice,) = event["choices"]
        part = choice.get("delta") or choice.get("message") or {}
        answer.reasoning += part.get("reasoning_content") or ""
        answer.content += part.get("content") or ""
        for call in part.get("tool_calls") or []:
            if call["function"].get("name"):
                answer.calls.append([call["function"]["name"], ""])
            answer.calls[-1][1] += call["function"]["arguments"]

    def _add_Responses(self, answer, event):
        kind = event.get("type")
        if kind == "response.reasoning_text.delta":
            answer.reasoning += event["delta"]
        elif kind == "response.output_text.delta":
            answer.content += event["delta"]
        elif kind == "response.function_call_arguments.delta":
            answer.calls[-1][1] += event["delta"]
        items = [event["item"]] if kind == "response.output_item.added" else event.get("output", [])
        for item in items:
            text = "".join(part["text"] for part in item.get("content") or [])
            if item["type"] == "function_call":
                answer.calls.append([item["name"], item["arguments"]])
            elif item["type"] == "reasoning":
                answer.reasoning += text
            else:
                answer.content += text

    def _add_Messages(self, answer, event):
        is_whole = event["type"] == "message"
        parts = event["content"] if is_whole else [event.get("content_block") or event.get("delta")]
        for part in filter(None, parts):
            answer.reasoning += part.get("thinking", "")
            answer.content += part.get("text", "")
            if part.get("type") == "tool_use":
                answer.calls.append([part["name"], json.dumps(part["input"]) if is_whole else ""])
            if "partial_json" in part:
                answer.calls[-1][1] += part["partial_json"]
