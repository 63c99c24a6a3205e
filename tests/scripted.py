"""The real HTTP front end over an engine that says what it is told to."""

import asyncio
import contextlib
import functools
import os
import socket
import threading
from types import SimpleNamespace

import uvicorn
from serving import EOS, SMALL, until

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Limits, Output
from minidsv4.server import ipc
from minidsv4.server.app import create_app, with_middleware
from minidsv4.server.engine_client import RequestGroup
from minidsv4.server.metrics import Metrics
from minidsv4.server.options import ServerOptions
from minidsv4.server.served_model import ServedModel
from minidsv4.text.chat_format import ChatFormat
from minidsv4.text.tokenizer import Tokenizer

TOKENS_PER_STEP = 3


def call(name, **arguments):
    """A call with string arguments, as DeepSeek V4.1 writes it."""
    parameters = "".join(
        f'<｜DSML｜ parameter name="{key}" string="true">{value}</｜DSML｜ parameter>\n'
        for key, value in arguments.items()
    )
    return f'<｜DSML｜ invoke name="{name}">\n{parameters}</｜DSML｜ invoke>\n'


def calls(*invocations):
    return "\n\n<｜DSML｜ calls>\n" + "".join(invocations) + "</｜DSML｜ calls>"


class ScriptedEngine:
    """Stands in for the `EngineClient`. `script` maps a prompt's text to the answer's content."""

    def __init__(self, tokenizer, options):
        self.tokenizer = tokenizer
        self.options = options
        self.stats = ipc.EngineStats()
        self.processes = SimpleNamespace(by_rank=[SimpleNamespace(pid=os.getpid())])
        self.script = lambda prompt: "Done."
        self.requests = []

    def check_health(self):
        pass

    def check_capacity(self):
        pass

    def abort(self, request_ids):
        pass

    @contextlib.contextmanager
    def submit(self, prompts, params):
        (token_ids,) = prompts
        prompt = self.tokenizer.decode(token_ids)
        self.requests.append(SimpleNamespace(prompt=prompt, token_ids=token_ids, params=params))
        reasoning = "Let me see.</think>" if prompt.endswith("<think>") else ""
        tokens = [*self.tokenizer.encode(reasoning + self.script(prompt), False), EOS]
        kept = tokens[: params.max_tokens]
        group = RequestGroup(range(params.n))
        for request_id in group.request_ids:
            for start in range(0, len(kept) or 1, TOKENS_PER_STEP):
                output = Output(request_id, 0, kept[start : start + TOKENS_PER_STEP])
                group.unread_outputs.append(output)
            output.finish_reason = "stop" if kept == tokens else "length"
        yield group

    async def wait_for_outputs(self, group):
        await asyncio.sleep(0)
        return [group.unread_outputs.pop(0)]


@functools.cache
def _tokenizer():
    return Tokenizer(EngineOptions(model=str(SMALL)))


def scripted_app(max_model_len=4096, **options):
    """The application and its engine. `options` are the server's."""
    tokenizer = _tokenizer()
    engine = ScriptedEngine(tokenizer, ServerOptions(**options))
    model = ServedModel(
        name="tiny",
        root="tiny",
        limits=Limits(tokenizer.backend.get_vocab_size(), max_model_len),
        tokenizer=tokenizer,
        chat_format=ChatFormat(tokenizer, "deepseek_v41", max_model_len),
        sampling_defaults={},
        strict_requests=engine.options.strict_requests,
    )
    app = create_app(model, engine, Metrics(engine, model.name))
    return with_middleware(app, engine.options), engine


@contextlib.contextmanager
def listening(app):
    """The URL of `app`, which a thread serves on a free port of the loopback interface."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
