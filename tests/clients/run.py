"""Runs real clients against the front end, with a script in place of the model.

    PYTHONPATH=tests python tests/clients/run.py FOLDER [CLIENT ...]

FOLDER holds the clients; docs/clients.md says how to install them. Each is told to read three notes
with a tool, one in each turn. It passes if the last prompt holds all three, it shows the final
answer, and the server has refused nothing.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripted import call, calls, listening, scripted_app

HERE = Path(__file__).parent
API_KEY = "local-key"
TASK = "Read the three notes."
ANSWER = "The shed holds a rake, a hoe and a spade."
NOTES = {"0.txt": "a-rusty-rake", "1.txt": "a-blunt-hoe", "2.txt": "a-new-spade"}
# No client may report usage, look for updates or fetch a list of models.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "npm_config_offline": "true",
}
CODEX_CONFIG = """
model = "tiny"
model_provider = "minidsv4"
model_context_window = 131072
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.minidsv4]
name = "minidsv4"
base_url = "{url}/v1"
env_key = "MINIDSV4_API_KEY"
wire_api = "responses"
"""


@dataclass(frozen=True)
class Setup:
    clients: Path  # where they are installed
    home: Path  # an empty folder, for their settings and the notes
    url: str


@dataclass(frozen=True)
class Client:
    command: Callable[[Setup], list]
    read_note: Callable[[Path], str] = lambda path: call("read_note", path=path)


def codex(setup):
    (setup.home / ".codex").mkdir()
    (setup.home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=setup.url))
    return [setup.clients / "node/node_modules/.bin/codex", "exec", "--skip-git-repo-check", TASK]


def opencode(setup):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{setup.url}/v1", "apiKey": "{env:MINIDSV4_API_KEY}"},
        "models": {"tiny": {"limit": {"context": 131072, "output": 32768}}},
    }
    config = {
        "provider": {"minidsv4": provider},
        "enabled_providers": ["minidsv4"],
        "model": "minidsv4/tiny",
        "autoupdate": False,
        "share": "disabled",
    }
    (setup.home / "opencode.json").write_text(json.dumps(config))
    return [setup.clients / "node/node_modules/opencode-linux-x64/bin/opencode", "run", TASK]


def vercel(api):
    def command(setup):
        # Node looks for packages from the script's folder upwards.
        script = shutil.copy(HERE / "vercel.mjs", setup.clients / "node")
        return ["node", script, api, setup.url, TASK]

    return Client(command)


def python(environment, function, **fields):
    def command(setup):
        interpreter = setup.clients / environment / "bin/python"
        return [interpreter, HERE / "python_clients.py", function, setup.url, TASK]

    return Client(command, **fields)


CLIENTS = {
    "codex": Client(codex, lambda path: call("exec_command", cmd=f"cat {path}")),
    "opencode": Client(opencode, lambda path: call("read", filePath=path)),
    "vercel-responses": vercel("responses"),
    "vercel-chat": vercel("chat"),
    "vercel-compatible": vercel("compatible"),
    "vercel-anthropic": vercel("anthropic"),
    "litellm-openai": python("py", "litellm_openai"),
    "litellm-anthropic": python("py", "litellm_anthropic"),
    "agents-responses": python("agents", "agents_responses"),
    "agents-previous-id": python("agents", "agents_previous_id"),
    "agents-chat": python("agents", "agents_chat"),
    "agents-custom-tool": python(
        "agents", "agents_custom_tool", read_note=lambda path: call("read_note", input=path)
    ),
    "anthropic": python("py", "anthropic_sdk"),
}


def recording_refusals(app, refusals):
    async def wrapper(scope, receive, send):
        async def record(message):
            body = message.get("body", b"")
            # Anthropic's SDK first asks for a thread, and goes on without one.
            if body.startswith(b'{"type":"error"') and b"thread_unsupported_request" not in body:
                refusals.append(f"{scope['path']} {body.decode()}")
            await send(message)

        await app(scope, receive, record)

    return wrapper


def converse(name, clients, home):
    """Run one client, print what happened, and return whether it passed."""
    client = CLIENTS[name]
    for file_name, text in NOTES.items():
        (home / file_name).write_text(text)

    def script(prompt):
        if "Tool Schemas" not in prompt:
            return "Notes"  # opencode asks for a title.
        turn = prompt.count("</tool_result>")
        if turn >= len(NOTES):
            return ANSWER
        return "One moment." + calls(client.read_note(home / f"{turn}.txt"))

    app, engine = scripted_app(max_model_len=131072, api_key=[API_KEY])
    engine.script = script
    refusals = []
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "MINIDSV4_API_KEY": API_KEY}
    with listening(recording_refusals(app, refusals)) as url:
        done = subprocess.run(
            client.command(Setup(clients, home, url)),
            cwd=home,
            env=environment | OFFLINE,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    prompts = [request.prompt for request in engine.requests if "Tool Schemas" in request.prompt]
    last_prompt = prompts[-1] if prompts else ""
    has_notes = all(text in last_prompt for text in NOTES.values())
    passed = has_notes and ANSWER in done.stdout and not refusals and done.returncode == 0
    print(
        f"{name}: {'passed' if passed else 'FAILED'}, {len(prompts)} requests, reasoning sent back "
        f"for {last_prompt.count('Let me see.')} of {len(NOTES)} calls",
        flush=True,
    )
    if not passed:
        print(refusals, done.stdout[-1500:], done.stderr[-2500:], last_prompt[-1500:], sep="\n")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("clients", nargs="*", help=f"by default all of: {', '.join(CLIENTS)}")
    arguments = parser.parse_args()
    logging.basicConfig(format="  server: %(message)s")
    results = []
    for name in arguments.clients or CLIENTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as home:
            results.append(converse(name, arguments.folder.resolve(), Path(home).resolve()))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
