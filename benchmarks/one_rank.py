"""The last of V4.1-Flash's eight ranks, alone on a GPU: its steps, and its memory beside the plan.

It has random weights and small Engram tables. Its collectives go to a group of one, so the times
leave out communication.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from minidsv4.bench.cases import report_main_cases
from minidsv4.bench.geometry import write_config
from minidsv4.bench.results import Results
from minidsv4.bench.sizes import FULL_SIZES
from minidsv4.bench.timing import engine_timer
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.engine import Engine
from minidsv4.engine.startup.capacity import GIB
from minidsv4.engine.startup.plan import make_plan
from minidsv4.mem_cache.translator import Space
from minidsv4.model.footprint import held_bytes

SHORT_PREFILL = 1024


class LoneRank(TensorParallelGroup):
    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.device_group)
        return x

    def all_gather_columns(self, x: Tensor) -> Tensor:
        return x.repeat(1, self.world_size)


@contextlib.contextmanager
def lone_rank_engine(batch_invariant: bool = False) -> Iterator[Engine]:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(
            "flash", Path(folder), n_routed_experts=384, dspark_n_routed_experts=128
        )
        options = EngineOptions(
            model=model,
            load_format="dummy",
            tensor_parallel_size=8,
            batch_invariant=batch_invariant,
        )
        engine = Engine(options, tp=LoneRank(7, 8, dist.group.WORLD))
        engine.scheduler.budget = None  # random proposals are never accepted
        yield engine
    dist.destroy_process_group()


def report_times(engine: Engine, results: Results) -> None:
    timer = engine_timer(engine, repeats=3)
    report_main_cases(timer, FULL_SIZES, results)
    results.add("prefill", f"prefill of {SHORT_PREFILL:,}", timer.prefill(SHORT_PREFILL))


def compare(name: str, measured: float, planned: float) -> None:
    print(f"{name:<28}{measured:12.2f}, planned {planned:12.2f}: {measured / planned - 1:+.1%}")


def report_memory(engine: Engine) -> None:
    options = engine.options
    free, total = torch.cuda.mem_get_info()
    reserved = torch.cuda.memory_reserved()
    plan = make_plan(options, engine.config, total)
    pool = engine.pool
    weight_bytes = held_bytes([engine.model, engine.runner.stages.drafter])
    planned_with_step = plan.weight_bytes + plan.step_bytes
    cache_tokens = pool.layout.num_pages[Space.FULL] * pool.page_size
    without_cache = reserved - held_bytes(pool.buffers)
    compare("weights, GiB", weight_bytes / GIB, plan.weight_bytes / GIB)
    compare("with step and graphs, GiB", without_cache / GIB, planned_with_step / GIB)
    compare("cache, thousands of tokens", cache_tokens / 1e3, plan.cache_tokens(total) / 1e3)
    compare("all in use, GiB", (total - free) / GIB, total * options.gpu_memory_utilization / GIB)
    print(f"of which {(total - free - reserved) / GIB:.2f} GiB are CUDA's and NCCL's own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the times as JSON")
    parser.add_argument("--batch-invariant", action="store_true")
    args = parser.parse_args()
    results = Results("flash, one rank of eight", args.output)
    results.save()
    start_time = time.perf_counter()
    with lone_rank_engine(args.batch_invariant) as engine:
        results.add("startup", "start-up", time.perf_counter() - start_time)
        report_times(engine, results)
        report_memory(engine)


if __name__ == "__main__":
    main()
