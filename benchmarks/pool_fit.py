"""How many requests of gpt-oss-20b run at once under each pool, in an H100's memory. It needs no GPU.

The engine's own pool sizes and scheduler run, without the model, until no further request is admitted.
"""

from dataclasses import replace

from minidsv4 import SamplingParams
from minidsv4.bench.geometry import GPT_OSS_20B
from minidsv4.configs.llama import GptOssConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.capacity import choose_load, choose_room, probe_pool
from minidsv4.engine.loading import load
from minidsv4.engine.plan import GIB, META
from minidsv4.engine.request import Request
from minidsv4.engine.scheduler import Scheduler
from minidsv4.mem_cache.manager import CacheManager

CACHE_BYTES = 55 * GIB


def fitting(kind: str, most: int, length: int) -> int:
    options = EngineOptions(kv_pool=kind, max_num_seqs=most)
    loaded = load(options, GptOssConfig(**GPT_OSS_20B), META, TensorParallelGroup(), False)
    probe = probe_pool(options, loaded, limits := choose_load(options, META, loaded), META)
    pages = choose_room(options, limits, probe, CACHE_BYTES).pages
    scheduler = Scheduler(
        CacheManager(loaded.pool(replace(probe.layout, pages=pages)), most, True), 8192, True, None
    )
    for i in range(min(most, 10_000_000 // length)):
        # It may not grow, so after its prefill it only keeps its pages.
        scheduler.waiting.append(
            Request(i, [i] * length, SamplingParams(), length, length, frozenset(), 0, 0, length)
        )
    while step := scheduler._plan():
        for span in step.spans:
            span.request.in_flight = 0
            scheduler.confirm(span.request, span.request.length + span.rows)
    return sum(request.length == length for request in scheduler.running)


for most in (128, 16384):
    for length in (128, 2048, 32768, 131072):
        static, unified = (fitting(kind, most, length) for kind in ("static", "unified"))
        print(f"--max-num-seqs {most}, prompts of {length}: static {static}, unified {unified}")
