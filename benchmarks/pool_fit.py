"""How many requests of gpt-oss-20b run at once under each pool, in an H100's memory.

It needs no GPU: the engine's own pool sizes and scheduler run, without the model, until no further
request is admitted.
"""

from array import array
from dataclasses import replace

from minidsv4 import SamplingParams
from minidsv4.bench.geometry import GPT_OSS_20B
from minidsv4.configs.llama import GptOssConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.request import Request
from minidsv4.engine.scheduler import Scheduler
from minidsv4.engine.startup.capacity import (
    GIB,
    choose_capacity,
    choose_pool_size,
    create_probe_pool,
)
from minidsv4.engine.startup.loading import load_model
from minidsv4.engine.startup.plan import META
from minidsv4.mem_cache.manager import KVCacheManager

CACHE_BYTES = 55 * GIB


def prompt_only_request(request_id: int, length: int) -> Request:
    """It may not grow, so after its prefill it only keeps its pages."""
    return Request(
        id=request_id,
        token_ids=array("I", [request_id] * length),
        params=SamplingParams(),
        num_prompt_tokens=length,
        max_num_tokens=length,
        stop_token_ids=frozenset(),
        noise_seed=0,
        replay_start=0,
        next_scored_token=length,
    )


def num_fitting(kv_pool: str, max_requests: int, length: int) -> int:
    options = EngineOptions(kv_pool=kv_pool, max_num_seqs=max_requests)
    loaded = load_model(options, GptOssConfig(**GPT_OSS_20B), META, TensorParallelGroup())
    capacity = choose_capacity(options, META, loaded)
    probe = create_probe_pool(options, loaded, capacity, META)
    num_pages = choose_pool_size(options, capacity, probe, CACHE_BYTES).num_pages
    pool = loaded.create_pool(replace(probe.layout, num_pages=num_pages))
    cache = KVCacheManager(pool, max_requests, prefix_caching=True)
    scheduler = Scheduler(cache, max_rows=8192)

    for request_id in range(min(max_requests, 10_000_000 // length)):
        scheduler.add(prompt_only_request(request_id, length))
    while step := scheduler.try_schedule():
        for span in step.spans:
            scheduler.confirm(span, span.num_rows - span.num_unsampled)
    return sum(request.num_computed_tokens == length for request in scheduler.running)


if __name__ == "__main__":
    for max_requests in (512, 16384):
        for length in (128, 2048, 32768, 131072):
            static = num_fitting("static", max_requests, length)
            unified = num_fitting("unified", max_requests, length)
            print(
                f"--max-num-seqs {max_requests}, prompts of {length}: "
                f"static {static}, unified {unified}"
            )
