"""Real server processes for the tests, on ports of their own."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from helpers.checkpoints import CHECKPOINT, variant
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[1]
# Two layers and a drafter with random weights: these tests are about everything around the model.
SMALL = variant(
    num_hidden_layers=2,
    compress_ratios=[2, 2],
    kv_source_layer_ids=[0],
    index_source_layer_ids=[0],
    candidate_source_layer_id=-1,
    index_topk=256,
    engram_layer_ids=[],
    engram_num_embeddings=[],
    num_nextn_predict_layers=1,
    dspark_target_layer_ids=[1],
    dspark_block_size=3,
    hc_sinkhorn_iters=1,
    n_routed_experts=2,
    num_experts_per_tok=2,
    dspark_n_routed_experts=2,
)
SMALL_OPTIONS = {"load_format": "dummy", "kv_cache_dtype": "float32", "device": "cpu"}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
EOS, THINKING_END, DSML, QUOTE = map(
    TOKENIZER.token_to_id, ["<｜end▁of▁sentence｜>", "</think>", "｜DSML｜", '"']
)
COMMAND = [sys.executable, "-m", "minidsv4"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENDLESS = {"prompt": "go on", "max_tokens": 4000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello there."}]

# The model ends its reasoning, a string or its answer only when nudged.
BRIEF = {THINKING_END: 7, EOS: 7, DSML: 7, QUOTE: 7}
WEATHER = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "city": {"type": "string", "maxLength": 6},
    },
    "required": ["unit", "days", "city"],
    "additionalProperties": False,
}


def until(condition):
    """The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def together(*calls):
    """Their results. On the tiny model, a step takes as long for several requests as for one."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def events(response):
    assert response.text.endswith("\n\n")
    return [
        json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")
    ]


class Server:
    def __init__(self, process, log):
        self.process = process
        self.log = log
        until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        self.url, self.port = re.search(r"at (http://\S+:(\d+))", log.read_text()).groups()
        self.http = httpx.Client(base_url=self.url, timeout=120)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return events(response) if body.get("stream") else response.json()

    def complete(self, **body):
        return self.post("/v1/completions", **{"temperature": 0} | body)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return next(
            s.value for family in families for s in family.samples if s.name == f"minidsv4_{name}"
        )

    @contextlib.contextmanager
    def streaming(self, **body):
        """The lines of a stream that has begun."""
        with self.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            assert response.status_code == 200
            yield response.iter_lines()


@contextlib.contextmanager
def launch(*flags, model=SMALL, **environment):
    """A server's process, which may still be loading, and its log."""
    flags += tuple(
        f"--{name.replace('_', '-')}={value}"
        for name, value in SMALL_OPTIONS.items()
        if model == SMALL
    )
    named = [str(model), "--served-model-name", "tiny"] if model else []
    command = [*COMMAND, "serve", *named, "--port", "0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=ENVIRONMENT | environment) as process,
    ):
        try:
            yield process, Path(log.name)
        finally:
            process.kill()


@contextlib.contextmanager
def serve(*flags, **options):
    with launch(*flags, **options) as (process, log):
        server = Server(process, log)
        with server.http:
            yield server
