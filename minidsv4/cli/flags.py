"""Flags from the fields of the options, and the spellings in which they are accepted."""

import argparse
import re
from collections.abc import Collection
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from minidsv4.errors import StartupError, one_line
from minidsv4.server.key_hiding import hide_keys

Options = TypeVar("Options", bound=BaseModel)
Settings = dict[str, Any]  # by field name, only those that were given, and not yet validated

# `--api-key`, its abbreviations and its usual misspellings, with a value after `=` if there is one.
API_KEY_FLAG = re.compile(r"--?(?:a|ap|api[\w-]*)(?:=(.*))?", re.DOTALL)
LIST_FIELDS = ("api_key", "served_model_name")

# These were released with their abbreviations, and no later flag may make one ambiguous.
_ABBREVIATED_ENGINE_FLAGS = """
    --help --tokenizer --device --dtype --kv-cache-dtype --decoder-replay --speculative
    --num-speculative-tokens --attention-backend --max-model-len --max-num-seqs
    --max-num-batched-tokens --gpu-memory-utilization --kv-cache-tokens --kv-pool --block-size
    --engram-memory --tensor-parallel-size --distributed-backend --load-format --enforce-eager
    --no-enforce-eager --enable-prefix-caching --no-enable-prefix-caching
"""
ABBREVIATED_FLAGS = {
    "serve": f"""{_ABBREVIATED_ENGINE_FLAGS} --host --port --api-key --served-model-name
        --max-open-requests --shutdown-timeout --step-timeout --send-timeout""".split(),
    "plan": f"{_ABBREVIATED_ENGINE_FLAGS} --gpu-memory --gpu-bandwidth".split(),
}
SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-cc": "--compilation-config",
}


def possible_keys(argv: list[str]) -> list[str]:
    """The arguments that may be meant as keys, whether or not the command line is valid."""
    keys = []
    follows_flag = False
    for argument in argv:
        flag = API_KEY_FLAG.fullmatch(argument)
        if flag:
            follows_flag = True
            keys.append(flag[1])
        elif argument.startswith("--") or argument in SHORT_FLAGS:
            follows_flag = False
        elif follows_flag:
            keys.append(argument)
    return [key for key in keys if key]


class KeyHidingParser(argparse.ArgumentParser):
    """argparse quotes the arguments that it cannot place."""

    def __init__(self, keys: list[str], **options: Any) -> None:
        super().__init__(**options)
        self.keys = keys

    def error(self, message: str) -> NoReturn:
        super().error(hide_keys(message, self.keys))


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def field_name(flag: str) -> str:
    return SHORT_FLAGS.get(flag, flag).removeprefix("--").replace("-", "_")


def respell(arguments: list[str], abbreviated_flags: Collection[str]) -> list[str]:
    """Each flag in its full spelling, without underscores. `--a.b c` becomes `--a=b=c`."""
    respelled: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            return [*respelled, argument, *remaining]
        flag, equals, value = argument.partition("=")
        flag, _, key = flag.partition(".")
        if flag not in SHORT_FLAGS and not re.fullmatch(r"--[\w-]+", flag):
            respelled.append(argument)
            continue
        flag = flag_name(field_name(flag))
        completions = [full for full in abbreviated_flags if full.startswith(flag)]
        if len(completions) == 1:
            flag = completions[0]
        if key and flag.endswith("-config"):
            respelled.append(f"{flag}={key}={value if equals else next(remaining, '')}")
        elif key:
            respelled.append(argument)
        else:
            respelled.append(flag + equals + value)
    return respelled


def add_flags(parser: argparse.ArgumentParser, options_class: type[BaseModel]) -> None:
    """Add one flag for each field. Values stay strings, for pydantic to convert."""
    for name, field in options_class.model_fields.items():
        help_text = str(field.description)
        if field.default is not None:
            help_text += f" (default: {field.default})"
        flag = flag_name(name)
        for short_flag in SHORT_FLAGS:
            if SHORT_FLAGS[short_flag] == flag:
                help_text += f"; also {short_flag}"
        if name == "model":
            parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=help_text)
            parser.add_argument(flag, help="the same as MODEL")
        elif name in LIST_FIELDS:
            parser.add_argument(flag, nargs="+", action="append", help=help_text)
        elif field.annotation is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
        elif get_origin(field.annotation) is Literal:
            choices = ",".join(get_args(field.annotation))
            parser.add_argument(flag, metavar=f"{{{choices}}}", help=help_text)
        else:
            parser.add_argument(flag, help=help_text)


def validate(settings: Settings, options_class: type[Options]) -> Options:
    """The fields that were left out keep their defaults. No error quotes a value."""
    given = {name: settings[name] for name in options_class.model_fields if name in settings}
    try:
        return options_class(**given)
    except ValidationError as error:
        location, _, cause = one_line(error).partition(":")
        name, _, _ = location.partition(".")
        raise StartupError(f"{flag_name(name)}:{cause}") from None
