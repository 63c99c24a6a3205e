"""The `minidsv4` command. Each subcommand imports only what it needs, since torch takes seconds."""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from minidsv4.bench import command as bench
from minidsv4.configs.files import checked_config
from minidsv4.configs.hub import BUNDLED
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import RequestError, StartupError, one_line
from minidsv4.server.options import ServerOptions, configure_logging

Options = TypeVar("Options", bound=BaseModel)

# `--api-key`, its abbreviations and its usual misspellings, with a value after `=` if there is one.
API_KEY_FLAG = re.compile(r"--?(?:a|ap|api[\w-]*)(?:=(.*))?", re.DOTALL)


def possible_keys(argv: list[str]) -> list[str]:
    """The arguments that may be meant as keys, whether or not the command line is valid."""
    keys = []
    follows_flag = False
    for argument in argv:
        flag = API_KEY_FLAG.fullmatch(argument)
        if flag:
            follows_flag = True
            keys.append(flag[1])
        elif argument.startswith("--"):
            follows_flag = False
        elif follows_flag:
            keys.append(argument)
    return [key for key in keys if key]


def hide_keys(message: str, keys: Iterable[str]) -> str:
    for key in sorted(keys, key=len, reverse=True):
        for spelling in (key, repr(key)[1:-1]):
            message = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", message)
    return message


class KeyHidingParser(argparse.ArgumentParser):
    """argparse quotes the arguments that it cannot place."""

    def __init__(self, keys: list[str], **options: Any) -> None:
        super().__init__(**options)
        self.keys = keys

    def error(self, message: str) -> NoReturn:
        super().error(hide_keys(message, self.keys))


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, options_class: type[BaseModel]) -> None:
    """Add one flag for each field. Values stay strings, for pydantic to convert."""
    for name, field in options_class.model_fields.items():
        help_text = str(field.description)
        if field.default is not None:
            help_text += f" (default: {field.default})"
        flag = flag_name(name)
        if name == "model":
            parser.add_argument(name, nargs="?", metavar="MODEL", help=help_text)
        elif name == "api_key":
            parser.add_argument(flag, nargs="+", action="append", metavar="KEY", help=help_text)
        elif field.annotation is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
        elif get_origin(field.annotation) is Literal:
            parser.add_argument(flag, choices=get_args(field.annotation), help=help_text)
        else:
            parser.add_argument(flag, help=help_text)


def read_flags(args: argparse.Namespace, options_class: type[Options]) -> Options:
    """Validate the flags that `add_flags` added. Those that were left out keep their defaults."""
    values = {name: getattr(args, name) for name in options_class.model_fields}
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return options_class(**given)
    except ValidationError as error:
        name, _, cause = one_line(error).partition(":")
        field_name, _, _ = name.partition(".")
        raise StartupError(f"{flag_name(field_name)}:{cause}") from None


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServerOptions)
    add_flags(parser, EngineOptions)
    parser.set_defaults(host=os.environ.get("MINIDSV4_HOST"))


def separate_keys_from_model(args: argparse.Namespace) -> None:
    """`--api-key` takes all the words after it, and the last of them may be MODEL."""
    if args.api_key is None:
        key = os.environ.get("MINIDSV4_API_KEY")
        args.api_key = None if key is None else [key]
        return
    for words in args.api_key:
        last = words[-1]
        names_a_model = "/" in last or last == BUNDLED or os.path.exists(last)
        if args.model is None and len(words) > 1 and names_a_model:
            args.model = words.pop()
    args.api_key = args.api_key[-1]  # As with any flag, the last one counts.


def serve(args: argparse.Namespace) -> None:
    separate_keys_from_model(args)
    engine_options = read_flags(args, EngineOptions)
    server_options = read_flags(args, ServerOptions)
    # torchrun runs this command once for each rank, and only rank 0 serves HTTP.
    if engine_options.tensor_parallel_size > 1 and int(os.environ.get("RANK", 0)) != 0:
        from minidsv4.server.worker import run_follower

        run_follower(engine_options)
    from minidsv4.server.lifecycle import run_server

    sys.exit(run_server(engine_options, server_options))


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu-memory", type=float, default=79.1, help="GiB of each GPU (default: an H100's 79.1)"
    )
    parser.add_argument(
        "--gpu-bandwidth", type=float, default=3.0, help="TB/s (default: an H100's 3.0)"
    )
    add_flags(parser, EngineOptions)


def plan(args: argparse.Namespace) -> None:
    if not (0 < args.gpu_memory < 1e6 and 0 < args.gpu_bandwidth < 1e6):
        raise StartupError("--gpu-memory and --gpu-bandwidth must be positive numbers")
    options = read_flags(args, EngineOptions)
    config = checked_config(options)
    from minidsv4.engine.startup.plan import describe

    print(describe(options, config, args.gpu_memory * 2**30, args.gpu_bandwidth * 1e12))


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)"
    )
    parser.add_argument("--api-key", help="also read from MINIDSV4_API_KEY")
    parser.add_argument("--system-prompt")
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--max-tokens", type=int, help="of each answer")
    parser.add_argument("--reasoning-effort", help="none, low, high or max")
    parser.set_defaults(api_key=os.environ.get("MINIDSV4_API_KEY"))


def chat(args: argparse.Namespace) -> None:
    from minidsv4 import terminal

    request_fields = {
        "temperature": args.temperature,
        "max_tokens": args.max_tokens,
        "reasoning_effort": args.reasoning_effort,
    }
    terminal.chat(args.url, args.api_key, args.system_prompt, request_fields)


def build_parser(keys: list[str]) -> argparse.ArgumentParser:
    parser = KeyHidingParser(
        keys, prog="minidsv4", description="An inference server for DeepSeek-V4-style models."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, help_text, add_arguments, run in [
        ("serve", "serve a model over HTTP", add_serve_arguments, serve),
        ("plan", "say what a model needs, from its config alone", add_plan_arguments, plan),
        ("chat", "chat with a running server", add_chat_arguments, chat),
        ("bench", "time prefill and decode", bench.add_arguments, bench.run),
    ]:
        subparser = subparsers.add_parser(name, keys=keys, help=help_text)
        add_arguments(subparser)
        subparser.set_defaults(run=run)
    return parser


def main(argv: list[str] | None = None) -> None:
    keys = possible_keys(sys.argv[1:] if argv is None else argv)
    args = build_parser(keys).parse_args(argv)
    configure_logging()
    try:
        args.run(args)
    except (StartupError, RequestError) as error:
        # A key may have been taken for MODEL. An existing path is none.
        hidden = [key for key in keys if not os.path.exists(key)]
        sys.exit(f"minidsv4: error: {hide_keys(str(error), hidden)}")
    except KeyboardInterrupt:
        sys.exit(130)  # the shell's status for SIGINT
