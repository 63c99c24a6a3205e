"""The `minidsv4` command. Each subcommand imports only what it needs."""

import argparse
import os
import sys
from typing import Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from minidsv4.bench import command as bench
from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import RequestError, StartupError, one_line
from minidsv4.server.options import ServerOptions, configure_logging

Options = TypeVar("Options", bound=BaseModel)


def add_flags(parser: argparse.ArgumentParser, options: type[BaseModel]) -> None:
    """One flag for each field. Values stay strings, for pydantic to convert."""
    for name, field in options.model_fields.items():
        flag = "--" + name.replace("_", "-")
        text = f"{field.description}" + (
            "" if field.default is None else f" (default: {field.default})"
        )
        if name == "model":
            parser.add_argument(name, nargs="?", metavar="MODEL", help=text)
        elif field.annotation is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            choices = (
                get_args(field.annotation) if get_origin(field.annotation) is Literal else None
            )
            parser.add_argument(flag, choices=choices, help=text)


def read_flags(args: argparse.Namespace, options: type[Options]) -> Options:
    try:
        return options(
            **{
                name: value
                for name in options.model_fields
                if (value := getattr(args, name)) is not None
            }
        )
    except ValidationError as error:
        name, _, cause = one_line(error).partition(":")
        raise StartupError(f"--{name.replace('_', '-')}:{cause}") from None


def serve(args: argparse.Namespace) -> None:
    engine, server = read_flags(args, EngineOptions), read_flags(args, ServerOptions)
    if engine.tensor_parallel_size > 1 and int(
        os.environ.get("RANK", 0)
    ):  # under torchrun, only rank 0 serves
        from minidsv4.server.worker import follow

        follow(engine)
    from minidsv4.server.lifecycle import run

    sys.exit(run(engine, server))


def plan(args: argparse.Namespace) -> None:
    if not (0 < args.gpu_memory < 1e6 and 0 < args.gpu_bandwidth < 1e6):
        raise StartupError("--gpu-memory and --gpu-bandwidth must be positive numbers")
    config = checked_config(options := read_flags(args, EngineOptions))
    from minidsv4.engine.plan import describe

    print(describe(options, config, args.gpu_memory * 2**30, args.gpu_bandwidth * 1e12))


def chat(args: argparse.Namespace) -> None:
    from minidsv4 import terminal

    fields = {
        name: getattr(args, name) for name in ("temperature", "max_tokens", "reasoning_effort")
    }
    terminal.chat(args.url, args.api_key, args.system_prompt, fields)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="minidsv4", description="An inference server for DeepSeek-V4-style models."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serving = commands.add_parser("serve", help="serve a model over HTTP")
    add_flags(serving, ServerOptions)
    add_flags(serving, EngineOptions)
    serving.set_defaults(
        run=serve, host=os.environ.get("MINIDSV4_HOST"), api_key=os.environ.get("MINIDSV4_API_KEY")
    )

    planning = commands.add_parser("plan", help="say what a model needs, from its config alone")
    planning.add_argument(
        "--gpu-memory", type=float, default=79.1, help="GiB of each GPU (default: an H100's 79.1)"
    )
    planning.add_argument(
        "--gpu-bandwidth", type=float, default=3.0, help="TB/s (default: an H100's 3.0)"
    )
    add_flags(planning, EngineOptions)
    planning.set_defaults(run=plan)

    chatting = commands.add_parser("chat", help="chat with a running server")
    chatting.add_argument(
        "--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)"
    )
    chatting.add_argument("--api-key", help="also read from MINIDSV4_API_KEY")
    chatting.add_argument("--system-prompt")
    chatting.add_argument("--temperature", type=float)
    chatting.add_argument("--max-tokens", type=int, help="of each answer")
    chatting.add_argument("--reasoning-effort", help="none, low, high or max")
    chatting.set_defaults(run=chat, api_key=os.environ.get("MINIDSV4_API_KEY"))

    benching = commands.add_parser("bench", help="time prefill and decode")
    bench.add_arguments(benching)
    benching.set_defaults(run=bench.run)

    args = parser.parse_args(argv)
    configure_logging()
    try:
        args.run(args)
    except (StartupError, RequestError) as error:
        sys.exit(f"minidsv4: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
