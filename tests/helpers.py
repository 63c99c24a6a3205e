"""Checkpoints, engines, and a driver that makes cache faults loud."""

import contextlib
import functools
import itertools
import json
import math
import random
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from minidsv4.batch import Batch
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.engine import Engine
from minidsv4.engine.graphs import CudaRecorder
from minidsv4.engine.transfer import upload
from minidsv4.model.deepseek_v41 import Layer

CHECKPOINT = Path(__file__).parent / "data/v41/checkpoint"
EXPECTED = load_file(CHECKPOINT.parent / "expected.safetensors")
IDS = EXPECTED["ids"].tolist()
V4 = Path(__file__).parent / "data/v4/checkpoint"
W, B, VOCABULARY = 8, 5, 512  # the checkpoint's window, draft block and vocabulary
MODES = ["off", "bounded", "exact"]
NAN = 0xFF  # a byte that is NaN in every float type and scale

_scratch = tempfile.TemporaryDirectory()


# Checkpoints


def variant(original=CHECKPOINT, **changes):
    """A conformance checkpoint's weights under a changed config."""
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    config = json.loads((original / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    for path in original.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    return folder


QUICK = variant(hc_sinkhorn_iters=2)  # for tests that compare with no stored vector
SMOOTH = variant(
    index_topk=128, candidate_source_layer_id=-1, num_experts_per_tok=8
)  # selects nothing
QUICK_V4 = variant(V4, hc_sinkhorn_iters=2)


def with_tensors(change, original=QUICK, **changes):
    """A checkpoint in one file, with the tensors `change(tensors)` that are not None."""
    folder, tensors = variant(original, **changes), {}
    for path in [*folder.glob("*.safetensors")]:
        tensors |= load_file(path)
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file(
        {name: x for name, x in change(tensors).items() if x is not None},
        folder / "model.safetensors",
    )
    return folder


@functools.cache
def v4_of_small_pages():
    """Without its layer of ratio 128, so that short prompts cross many pages."""
    return with_tensors(
        lambda tensors: {
            name: x for name, x in tensors.items() if "layers.2.attn.compressor" not in name
        },
        QUICK_V4,
        compress_ratios=[0, 4, 0, 4, 0, 0, 0],
    )


@functools.cache
def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=3, initializer_range=0.06, **sizes)
    )
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder := Path(_scratch.name) / "llama")
    return folder


def randomise(model):
    """transformers starts biases, sinks and the like at values that would hide a fault."""
    for name, x in [*model.named_parameters(), *model.named_buffers()]:
        if "norm" in name:
            x.data.uniform_(0.5, 1.5)
        elif "tid2eid" in name:
            x.random_(4)  # so some tokens name an expert twice
        elif "inv_freq" not in name:
            fan_in = x.shape[1] if name.endswith("_proj") else x.shape[-1]
            x.data.normal_(
                0, 1 if "embed" in name else 0.5 if x.dim() == 1 or "bias" in name else fan_in**-0.5
            )
    return model


@functools.cache
def tiny_gpt_oss(layers=4):
    from transformers import GptOssConfig, GptOssForCausalLM

    sizes = dict(
        hidden_size=96,
        intermediate_size=160,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=64,
    )
    sizes |= dict(
        num_local_experts=4, num_experts_per_tok=2, sliding_window=W, max_position_embeddings=2048
    )
    yarn = dict(
        rope_type="yarn",
        rope_theta=1e4,
        factor=32.0,
        original_max_position_embeddings=64,
        truncate=False,
    )
    torch.manual_seed(0)
    model = GptOssForCausalLM(
        GptOssConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, rope_parameters=yarn, **sizes)
    )
    for layer in randomise(model).model.layers:
        layer.mlp.experts.gate_up_proj.data *= 4  # so that the clamps act
        layer.mlp.experts.down_proj.data /= 8
    model.bfloat16().save_pretrained(folder := Path(_scratch.name) / f"gpt-oss-{layers}")
    return folder


def model_of(pool):
    """A checkpoint with that kind of pool, and the options that it needs."""
    if pool in ("static", "unified"):
        return tiny_gpt_oss(), dict(proposals=0, kv_pool=pool)
    if pool == "llama":
        return tiny_llama(), dict(proposals=0)
    return (
        (QUICK_V4, dict(block_size=128))
        if pool == "v4-128"
        else (v4_of_small_pages() if pool == "v4" else QUICK, {})
    )


HYBRID_POOLS = ["v41", "v4", "static", "unified"]  # the last two are gpt-oss's


# Engines


@dataclass(frozen=True)
class Target:
    device: str
    backend: str
    graphs: bool  # on a CPU: the same stages and padding, run eagerly

    @property
    def dtype(self):
        """The most precise that the backend has."""
        return "bfloat16" if self.backend == "flashinfer" else "float32"

    def param(self, *more):
        name = "-".join(
            [
                self.backend if self.device == "cuda" else "padded" if self.graphs else "eager",
                *map(str, more),
            ]
        )
        return pytest.param(
            self,
            *more,
            id=f"{self.device}-{name}",
            marks=[pytest.mark.gpu] * (self.device == "cuda"),
        )


CPU, PADDED = Target("cpu", "torch", False), Target("cpu", "torch", True)
CUDA_TORCH, TRITON, FLASHINFER = (
    Target("cuda", name, True) for name in ("torch", "triton", "flashinfer")
)
FLOAT32_TARGETS = [CPU, PADDED, CUDA_TORCH, TRITON]
TARGETS = [*FLOAT32_TARGETS, FLASHINFER]


def on(targets):
    return pytest.mark.parametrize("target", [target.param() for target in targets])


DEFAULTS = dict(
    dtype="float32",
    kv_cache_dtype="float32",
    decoder_replay="bounded",
    block_size=4,
    kv_cache_tokens=1024,
    max_num_seqs=6,
    max_num_batched_tokens=24,
)


class SwitchableRecorder:
    """Records real graphs on a GPU, but runs their stages in Python whenever `eager` is set."""

    eager = False

    def __init__(self, device):
        self.record = CudaRecorder() if device == "cuda" else None

    def __call__(self, stage):
        if not self.record:
            stage()
            return stage
        replay = self.record(stage)
        return lambda: stage() if self.eager else replay()


def eagerly():
    """Steps keep their padded shapes, and Python hooks see them."""
    return mock.patch.object(SwitchableRecorder, "eager", True)


def capture(engine):
    o, rows = engine.options, engine.options.max_num_batched_tokens
    engine.runner.capture(
        SwitchableRecorder(o.device), rows, min(o.max_num_seqs, rows), o.decoder_replay != "off"
    )


@functools.lru_cache(maxsize=32)
def _started(options, graphs):
    if options.attention_backend == "flashinfer":
        pytest.importorskip("flashinfer")
    with mock.patch("minidsv4.engine.setup.CudaRecorder", lambda: SwitchableRecorder("cuda")):
        engine = Engine(options)
    if graphs and options.device == "cpu":
        capture(engine)
    return engine


def engine_for(model=QUICK, target=CPU, *, proposals=0, overlap=None, **options):
    """An engine with an empty cache. Equal options give the same object, since start-up is slow.

    `proposals` are verified per request: 0 turns speculation off, and None leaves them to the row budget.
    """
    speculation = dict(
        speculative="off" if proposals == 0 else "dspark", num_speculative_tokens=proposals or None
    )
    place = dict(model=str(model), device=target.device, attention_backend=target.backend)
    engine = _started(EngineOptions(**DEFAULTS | place | speculation | options), target.graphs)
    for request_id in list(engine.requests):  # left by a test that failed
        engine.abort(request_id)
    engine.step()
    for space, pages in engine.cache.spaces.items():
        pages.__init__(engine.runner.pool.layout.pages[space])
        fill(engine, space, NAN)
    engine.overlap = target.device == "cuda" if overlap is None else overlap
    engine.counters, engine.scheduler.preemptions = type(engine.counters)(), 0
    return engine


def engine_with(pool, target=CPU, **options):
    model, needed = model_of(pool)
    return engine_for(model, target, **options | needed)


def pool_bytes(engine, space):
    """Each buffer of the id space, as a view [pages, entries of a page, bytes]."""
    pool = engine.runner.pool
    parts = [
        part
        for buffer in pool.buffers[space]
        for part in (buffer.data, buffer.scale)
        if part.numel()
    ]
    return [
        part.view(torch.uint8).unflatten(0, (pool.layout.pages[space] + 1, -1)) for part in parts
    ]


def fill(engine, space, byte, pages=None):
    """Set `pages`, or else all pages, without waiting for the device: steps must still overlap."""
    index = upload(
        pages or range(engine.runner.pool.layout.pages[space] + 1),
        torch.device(engine.options.device),
    )
    for buffer in pool_bytes(engine, space):
        buffer.index_fill_(0, index, byte)


def assert_partitioned(cache, leases, sizes):
    """Every page is free, only cached, or held, and then by just the leases that list it."""
    for space, pages in cache.spaces.items():
        assert sorted([*pages.free, *pages.evictable, *pages.holders]) == list(
            range(1, sizes[space] + 1)
        )
        alike = [other for other in cache.spaces if cache.spaces[other] is pages]
        assert pages.holders == Counter(
            page for lease in leases for own in alike for page in lease.pages[own].values()
        )
        assert pages.key_of == {page: key for key, page in pages.page_of.items()}
        assert set(pages.evictable) == set(pages.key_of) - set(pages.holders)


# Requests


def random_tokens(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


class Job:
    """A request that arrives, and is perhaps aborted, before the steps with those numbers."""

    def __init__(self, prompt, max_tokens=4, *, arrives=0, aborts=None, **params):
        self.prompt, self.arrives, self.aborts = prompt, arrives, aborts
        defaults = dict(max_tokens=max_tokens, temperature=0, logprobs=3, ignore_eos=True)
        self.params = SamplingParams(**defaults | params)


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    runs: list = field(default_factory=list)  # how many tokens each step gave
    finish_reason: str | None = None
    cached_tokens: int | None = None


def run(engine, *jobs, after_step=lambda step: None, junk=NAN):
    """Serve the jobs, with `junk` in the sink and the free pages, and check the page accounts after each step."""
    results, cache = [Result() for _ in jobs], engine.cache
    for step in itertools.count():
        for index, job in enumerate(jobs):
            if job.arrives == step:
                engine.add(index, job.prompt, job.params)
            if job.aborts == step:
                engine.abort(index)
        if not engine.busy and all(job.arrives <= step for job in jobs):
            break
        assert step < 1000, "the engine makes no progress"
        for space, pages in cache.spaces.items():
            fill(engine, space, junk, [0, *pages.free])
        for output in engine.step():
            result = results[output.request_id]
            assert result.finish_reason is None
            result.tokens += output.tokens
            result.logprobs += output.logprobs
            result.prompt_logprobs += output.prompt_logprobs
            result.runs += [len(output.tokens)] * bool(output.tokens)
            result.finish_reason, result.cached_tokens = output.finish_reason, output.cached_tokens
        assert_partitioned(
            cache, engine.scheduler.running.values(), engine.runner.pool.layout.pages
        )
        after_step(step)
    assert cache.pages_in_use == 0
    return results


def plain_engine(model=QUICK, mode="bounded"):
    options = dict(max_num_seqs=1, max_num_batched_tokens=512, kv_cache_tokens=512, block_size=128)
    return engine_for(model, decoder_replay=mode, enable_prefix_caching=False, **options)


@functools.cache
def _plain(model, mode, prompt, params):
    return run(plain_engine(model, mode), Job(list(prompt), **json.loads(params)))[0]


def plain(job, model=QUICK, mode="bounded"):
    """The job alone on a CPU: cold, unchunked, eager and without speculation."""
    return _plain(str(model), mode, tuple(job.prompt), job.params.model_dump_json())


def assert_close(actual, expected):
    torch.testing.assert_close(
        torch.as_tensor(actual).cpu(), torch.as_tensor(expected).cpu(), atol=1e-3, rtol=0
    )


def assert_same(result, reference, aborted=False):
    """An aborted request need only agree as far as it came."""
    if not aborted or result.finish_reason:
        assert (result.tokens, result.finish_reason) == (reference.tokens, reference.finish_reason)
        assert len(result.logprobs) == len(reference.logprobs)
        assert len(result.prompt_logprobs) == len(reference.prompt_logprobs)
    assert result.tokens == reference.tokens[: len(result.tokens)]
    for own, other in [
        (result.logprobs, reference.logprobs),
        (result.prompt_logprobs, reference.prompt_logprobs),
    ]:
        assert_close(
            *(
                [[x.logprob, *(p for _, p in x.top)] for x in side]
                for side in (own, other[: len(own)])
            )
        )


def assert_plain(engine, *jobs, **how):
    """Serve the jobs, and compare each with its plain run."""
    results = run(engine, *jobs, **how)
    for job, result in zip(jobs, results, strict=True):
        assert_same(
            result,
            plain(job, engine.options.model, engine.options.decoder_replay),
            job.aborts is not None,
        )
    return results


def assert_near_plain(engine, *jobs):
    """For bfloat16, which flips some choices: compares the typical logprob, up to the first token that differs."""
    results, errors = run(engine, *jobs), []
    for job, result in zip(jobs, results, strict=True):
        assert all(
            math.isfinite(x.logprob) for x in result.prompt_logprobs + result.logprobs
        )  # no junk was read
        assert result.finish_reason or job.aborts is not None
        reference = plain(job, engine.options.model, engine.options.decoder_replay)
        same = len([*itertools.takewhile(bool, map(int.__eq__, result.tokens, reference.tokens))])
        own, other = (x.prompt_logprobs + x.logprobs[: same + 1] for x in (result, reference))
        errors += [abs(a.top[0][1] - b.top[0][1]) for a, b in zip(own, other, strict=False)]
    assert torch.tensor(errors).isfinite().all() and torch.tensor(errors).median() < 0.1
    return results


# Looking inside


def watch(owner, name, callback):
    """Within the context, `callback(result, *args)` follows each call. What it returns replaces the result."""
    original = getattr(owner, name)

    def watched(*args):
        result = original(*args)
        replacement = callback(result, *args)
        return result if replacement is None else replacement

    return mock.patch.object(owner, name, watched)


def real_rows(engine, batch):
    """(row, request id, position) for each row that is no padding."""
    ids = {lease.line: request.id for request, lease in engine.scheduler.running.items()}
    rows = enumerate(zip(batch.request.tolist(), batch.position.tolist(), strict=True))
    return [(row, ids[line], position) for row, (line, position) in rows if line]


@contextlib.contextmanager
def layer_rows(engine, value):
    """Gathers `value(X before, X after, batch)` by [request id, layer, position]. A later run of a row wins."""
    seen, layers = {}, engine.runner.model.layers

    def record(result, layer, X, *args):
        if layer in layers:
            batch = next(arg for arg in args if isinstance(arg, Batch))
            values = value(X, result[0], batch).to("cpu", copy=True)
            seen.update(
                {(i, layers.index(layer), p): values[row] for row, i, p in real_rows(engine, batch)}
            )

    with eagerly(), watch(Layer, "__call__", record):
        yield seen


def engram_rows(engine):
    engrams = engine.runner.model.engrams.values()
    return layer_rows(
        engine, lambda _, __, batch: torch.stack([e.hashes(batch.tokens) for e in engrams], 1)
    )


@contextlib.contextmanager
def drafts(engine):
    """Gathers (tokens, logits, confidence) by [request id, the last position that the model has run]."""
    seen = {}

    def record(draft, _, batch, *args):
        parts = [
            x.to("cpu", copy=True)
            for x in (draft.tokens, torch.stack(list(draft.logits), 1), draft.confidence)
        ]
        seen.update(
            {
                (i, p - 1): [x[row // B] for x in parts]
                for row, i, p in real_rows(engine, batch)[::B]
            }
        )

    with eagerly(), watch(type(engine.runner.drafter), "__call__", record):
        yield seen


def prompt_logits(engine, prompt, first=1):
    """The logits from position `first - 1` on, of a prompt that shares its steps with a prefill and with decodes."""
    calls = []
    others = Job(prompt[:5], 8), Job(prompt[::-1][:19], 2, arrives=2)
    with watch(
        engine.runner.model, "logits", lambda logits, _: calls.append(logits.to("cpu", copy=True))
    ):
        result = run(
            engine, Job(prompt, 1, prompt_logprobs_from=first, logprobs=8, arrives=1), *others
        )[0]
    # The logprobs that the request was given tell which rows were its own.
    logits = torch.cat(calls)
    given = torch.tensor([[p for _, p in x.top] for x in result.prompt_logprobs + result.logprobs])
    distance, rows = (
        torch.cdist(given, logits.log_softmax(1).topk(8).values, p=1).nan_to_num(torch.inf).min(1)
    )
    assert distance.max() < 1e-3
    own = logits[rows[:-1]].log_softmax(1)[range(len(rows) - 1), prompt[first:]]
    assert_close([x.logprob for x in result.prompt_logprobs], own)
    return logits[rows]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
