"""What the tests of the chat formats share."""

import json
from pathlib import Path

import deepseek_recipe as recipe
from helpers.checkpoints import CHECKPOINT, tiny_llama
from llguidance import LLMatcher
from serving import HELLO, TOKENIZER

from minidsv4.configs.files import load_config
from minidsv4.engine.sampling.grammar_worker import load_vocabulary
from minidsv4.text.chat_parser import ChatParser
from minidsv4.text.grammars import OutputConstraints

PROPERTIES = {
    "path": {"type": "string", "description": "any text"},
    "mode": {"anyOf": [{"type": "string", "enum": ["r", "w"]}, {"type": "null"}]},
    "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["path"],
    "$defs": {"line": {"type": "integer"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("edit", "view")
]
ARGUMENTS = {"path": 'a <b> </c>\n"é"', "mode": "r", "lines": [1, 2]}
STRICT = OutputConstraints(strict_tools=frozenset({"edit", "view"}))

# Harmony's special tokens, and their ids in the model that `write_harmony_model` makes.
NAMES = ["start", "return", "call", "channel", "constrain", "message", "end"]
START, RETURN, CALL, CHANNEL, CONSTRAIN, MESSAGE, END = range(len(NAMES))


def write_harmony_model(folder):
    """A Llama with random weights, whose config does not list <|call|> as an end."""
    text = (CHECKPOINT / "tokenizer.json").read_text()
    for token, name in enumerate(NAMES):
        text = text.replace(f'"{TOKENIZER.id_to_token(token)}"', f'"<|{name}|>"')
    (folder / "tokenizer.json").write_text(text)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": RETURN}))
    (folder / "chat_template.jinja").symlink_to(Path(__file__).parent / "data/harmony.jinja")
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(tiny_llama() / name)
    return folder


def build_prompt(chat_format, constraints=None, continue_final_message=False, **body):
    return chat_format.build_prompt(
        recipe.ChatCompletionRequest,
        {"messages": HELLO} | body,
        constraints or OutputConstraints(),
        continue_final_message=continue_final_message,
    )


def start_parser(chat_prompt, stream):
    """A parser that writes Chat Completions, ready for the first token."""
    full_response = None if stream else recipe.ChatCompletionResponse("id", "tiny", 0, 0, 0)
    generator = recipe.ChatCompletionRequest.chunk_generator(chat_prompt.request, "id", "tiny")
    parser = ChatParser(generator, chat_prompt, full_response)
    parser.start(prompt_tokens=1, cached_tokens=0)
    return parser


def new_matcher(folder, grammar):
    """llguidance's own matcher, over the vocabulary that the engine gives it."""
    config = load_config(folder)
    vocabulary = load_vocabulary(folder, config.vocab_size, config.eos_token_id)
    return LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)


def grammar_accepts(matcher, tokens, eos_token):
    """Whether the grammar's masks allow each of the tokens in turn, and then the end."""
    for token in tokens:
        if not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
            return False
    return bool(matcher.compute_logit_bias()[eos_token])
