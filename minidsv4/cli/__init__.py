"""The `minidsv4` command. Each subcommand imports only what it needs, since torch takes seconds."""

import argparse
import math
import os
import sys

from minidsv4.bench import command as bench
from minidsv4.cli import vllm_flags
from minidsv4.cli.config_file import read_config_file
from minidsv4.cli.flags import (
    ABBREVIATED_FLAGS,
    LIST_FIELDS,
    KeyHidingParser,
    Settings,
    add_flags,
    possible_keys,
    respell,
    validate,
)
from minidsv4.configs.files import checked_config
from minidsv4.configs.hub import BUNDLED
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import RequestError, StartupError
from minidsv4.server.key_hiding import hide_keys
from minidsv4.server.options import ServerOptions, configure_logging
from minidsv4.version import VERSION

FIELDS = ServerOptions.model_fields | EngineOptions.model_fields
ENVIRONMENT_VARIABLES = {"host": "MINIDSV4_HOST", "api_key": "MINIDSV4_API_KEY"}


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help="a YAML file of flags; the command line wins over it")
    add_flags(parser, EngineOptions)
    vllm_flags.add_vllm_flags(parser)


def read_settings(args: argparse.Namespace) -> Settings:
    """The command line wins over the config file, and that over the environment."""
    names = [*FIELDS, *vllm_flags.NAMES]
    settings: Settings = {
        name: os.environ[variable]
        for name, variable in ENVIRONMENT_VARIABLES.items()
        if variable in os.environ
    }
    if args.config:
        switches = [name for name, field in FIELDS.items() if field.annotation is bool]
        settings |= read_config_file(args.config, names, [*switches, *vllm_flags.SWITCHES])

    given = {name: value for name, value in vars(args).items() if value is not None}
    if args.positional_model is not None:
        if args.model not in (None, args.positional_model):
            raise StartupError("MODEL and --model name different models")
        given["model"] = args.positional_model
    for name in LIST_FIELDS:
        # Such a flag takes all the words after it, and the last of them may be MODEL.
        for words in given.get(name, []):
            if "model" not in given and len(words) > 1 and _names_a_model(words[-1]):
                given["model"] = words.pop()
            given[name] = words  # As with any flag, the last one counts.
    return vllm_flags.translate(settings | {name: given[name] for name in names if name in given})


def _names_a_model(word: str) -> bool:
    return "/" in word or word == BUNDLED or os.path.exists(os.path.expanduser(word))


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServerOptions)
    add_engine_arguments(parser)


def serve(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    engine_options = validate(settings, EngineOptions)
    server_options = validate(settings, ServerOptions)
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
    parser.add_argument(
        "--link-bandwidth",
        type=float,
        default=45.0,
        help="GB/s from host memory to a GPU (default: 45 with PCIe 5; PCIe 4 has half)",
    )
    parser.add_argument(
        "--all-cards",
        action="store_true",
        help="in place of that GPU, compare cards of 24, 32, 48, 80 and 141 GB",
    )
    add_engine_arguments(parser)


def plan(args: argparse.Namespace) -> None:
    if not all(0 < x < 1e6 for x in (args.gpu_memory, args.gpu_bandwidth, args.link_bandwidth)):
        raise StartupError(
            "--gpu-memory, --gpu-bandwidth and --link-bandwidth must be positive numbers"
        )
    options = validate(read_settings(args), EngineOptions)
    config = checked_config(options)
    from minidsv4.engine.startup.plan_report import Card, describe, describe_cards

    host_bytes = (options.host_memory_gib or math.inf) * 2**30
    if args.all_cards:
        print(describe_cards(options, config, host_bytes))
        return
    card = Card(args.gpu_memory * 2**30, args.gpu_bandwidth * 1e12, args.link_bandwidth * 1e9)
    print(describe(options, config, card, host_bytes))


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
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, help_text, add_arguments, run in [
        ("serve", "serve a model over HTTP", add_serve_arguments, serve),
        ("plan", "say what a model needs, from its config alone", add_plan_arguments, plan),
        ("chat", "chat with a running server", add_chat_arguments, chat),
        ("bench", "time prefill and decode", bench.add_arguments, bench.run),
    ]:
        # argparse could take a flag of vLLM's that is unknown here for the start of another.
        allow_abbrev = name not in ABBREVIATED_FLAGS
        subparser = subparsers.add_parser(
            name, keys=keys, help=help_text, allow_abbrev=allow_abbrev
        )
        add_arguments(subparser)
        subparser.set_defaults(run=run)
    return parser


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    respelled = argv
    if argv and argv[0] in ABBREVIATED_FLAGS:
        respelled = respell(argv, ABBREVIATED_FLAGS[argv[0]])
    return build_parser(possible_keys(argv)).parse_args(respelled)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    configure_logging()
    try:
        args = parse_arguments(argv)
        args.run(args)
    except (StartupError, RequestError) as error:
        # A key may have been taken for MODEL. An existing path is none.
        hidden = [key for key in possible_keys(argv) if not os.path.exists(key)]
        sys.exit(f"minidsv4: error: {hide_keys(str(error), hidden)}")
    except KeyboardInterrupt:
        sys.exit(130)  # the shell's status for SIGINT
