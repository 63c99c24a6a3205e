"""Engines on each device and backend, and a view of their pools' bytes."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from helpers.checkpoints import QUICK, model_of
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.chunking import StepCost, StepLimit
from minidsv4.engine.engine import Counters, Engine
from minidsv4.engine.graphs import CudaGraphRecorder
from minidsv4.engine.startup.warmup import capture_graphs
from minidsv4.engine.transfer import upload
from minidsv4.mem_cache.translator import Space

MODES = ["off", "bounded", "exact"]
NAN = 0xFF  # a byte that is NaN in every float type and scale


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
        if self.device == "cuda":
            kind = self.backend
            marks = [pytest.mark.gpu]
        else:
            kind = "padded" if self.graphs else "eager"
            marks = []
        name = "-".join([self.device, kind, *map(str, more)])
        return pytest.param(self, *more, id=name, marks=marks)


CPU = Target("cpu", "torch", graphs=False)
PADDED = Target("cpu", "torch", graphs=True)
CUDA_TORCH = Target("cuda", "torch", graphs=True)
TRITON = Target("cuda", "triton", graphs=True)
FLASHINFER = Target("cuda", "flashinfer", graphs=True)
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

    def __init__(self, device="cuda", num_runs=math.inf):
        """A CPU runs the first `num_runs` stages in place of capturing them."""
        self.record = CudaGraphRecorder() if device == "cuda" else None
        self.num_runs = num_runs

    def __call__(self, stage):
        if not self.record:
            self.num_runs -= 1
            if self.num_runs >= 0:
                stage()
            return stage
        replay = self.record(stage)
        return lambda: stage() if self.eager else replay()


def eagerly():
    """Steps keep their padded shapes, and Python hooks see them."""
    return mock.patch.object(SwitchableRecorder, "eager", True)


def capture(engine, num_runs=math.inf):
    options = engine.options
    max_rows = options.max_num_batched_tokens
    capture_graphs(
        engine.runner,
        SwitchableRecorder(options.device, num_runs),
        max_rows,
        max_requests=min(options.max_num_seqs, max_rows),
        replay_enabled=options.decoder_replay != "off",
    )


@functools.lru_cache(maxsize=32)
def _started(options, graphs):
    if options.attention_backend == "flashinfer":
        pytest.importorskip("flashinfer")
    with mock.patch("minidsv4.engine.startup.build.CudaGraphRecorder", SwitchableRecorder):
        engine = Engine(options)
    if graphs and options.device == "cpu":
        capture(engine, num_runs=3)  # the largest whole, front and back make the static buffers
    return engine


def engine_for(model=QUICK, target=CPU, *, proposals=0, overlap=None, **options):
    """An engine with an empty cache. Equal options give the same object, since start-up is slow.

    `proposals` are verified for each request: 0 turns DSpark off, and None leaves it to the budget.
    """
    chosen = dict(
        model=str(model),
        device=target.device,
        attention_backend=target.backend,
        speculative="off" if proposals == 0 else "dspark",
        num_speculative_tokens=proposals or None,
    )
    engine = _started(EngineOptions(**DEFAULTS | chosen | options), target.graphs)
    for request_id in list(engine.requests):  # left by a test that failed
        engine.abort(request_id)
    engine.step()
    for space, allocator in engine.cache.allocators.items():
        allocator.__init__(engine.pool.layout.num_pages[space])
        fill(engine, space, NAN)
    engine.overlap = target.device == "cuda" if overlap is None else overlap
    engine.counters = Counters()
    engine.scheduler.preemptions = 0
    if "target_step_ms" not in options:
        engine.scheduler.step_limit = None  # A busy GPU must not change a test's steps.
    return engine


def engine_with(pool, target=CPU, **options):
    model, needed = model_of(pool)
    return engine_for(model, target, **options | needed)


def rows_limit(num_rows, max_rows=24):
    """A step limit under which each row takes a second, and the target is `num_rows` of them."""
    return StepLimit(StepCost({1: 1.0}, {1: 0.0}), max_rows, target_seconds=num_rows)


def pool_bytes(engine, space):
    """Each buffer of the id space, as a view [pages, slots of a page, bytes]."""
    num_pages = engine.pool.layout.num_pages[space] + 1
    parts = [part for buffer in engine.pool.buffers[space] for part in (buffer.data, buffer.scale)]
    return [part.view(torch.uint8).unflatten(0, (num_pages, -1)) for part in parts if part.numel()]


def fill(engine, space, byte, pages=None):
    """Set `pages`, or else all pages, without waiting for the device: steps must still overlap."""
    pages = pages or range(engine.pool.layout.num_pages[space] + 1)
    indices = upload(pages, torch.device(engine.options.device))
    word = int.from_bytes([byte] * 4, signed=True)
    for buffer in pool_bytes(engine, space):
        if buffer.shape[2] % 4:
            buffer.index_fill_(0, indices, byte)
        else:  # four times as fast
            buffer.view(torch.int32).index_fill_(0, indices, word)


def assert_partitioned(cache, allocations, num_pages):
    """Every page is free, only cached, or held, and then by just the allocations that list it."""
    for space, allocator in cache.allocators.items():
        every_page = [*allocator.free, *allocator.evictable, *allocator.ref_counts]
        assert sorted(every_page) == list(range(1, num_pages[space] + 1))
        sharing = [other for other in cache.allocators if cache.allocators[other] is allocator]
        held = [page for a in allocations for other in sharing for page in a.pages[other].values()]
        assert allocator.ref_counts == Counter(held)
        keys = [(key, page) for page, keys in allocator.keys_of.items() for key in keys]
        assert Counter(keys) == Counter(allocator.page_of.items())
        assert set(allocator.evictable) == set(allocator.keys_of) - set(allocator.ref_counts)


def evict_windows(engine, is_evicted=lambda: True):
    """Free cached window pages that nobody holds, as other traffic would. Full pages stay."""
    allocator = engine.cache.allocators.get(Space.WINDOW)
    for page in list(allocator.evictable if allocator else []):
        is_window = isinstance(allocator.keys_of[page][0], tuple)
        if is_window and is_evicted():
            del allocator.evictable[page]
            for key in allocator.keys_of.pop(page):
                del allocator.page_of[key]
            allocator.free.append(page)
