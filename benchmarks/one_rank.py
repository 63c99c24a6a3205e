"""The last of V4.1-Flash's eight ranks, alone on a GPU: its memory beside `minidsv4 plan`, and its steps.

It has random weights and small Engram tables. Its collectives go to a group of one, so times leave out communication.
"""

import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from minidsv4 import LLM
from minidsv4.bench.cases import served
from minidsv4.bench.geometry import write_config
from minidsv4.bench.timing import local
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.capacity import probe_pool
from minidsv4.engine.plan import GIB, make_plan
from minidsv4.mem_cache.translator import Space


class Alone(TensorParallelGroup):
    def side_by_side(self, x: Tensor) -> Tensor:
        return x.repeat(1, self.size)


def compare(name: str, measured: float, planned: float) -> None:
    print(f"{name:<28}{measured:12.2f}, planned {planned:12.2f}: {measured / planned - 1:+.1%}")


def noting_weights(*args: object) -> object:
    held.append(torch.cuda.memory_allocated())
    return probe_pool(*args)


held: list[int] = []
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
with (
    tempfile.TemporaryDirectory() as folder,
    mock.patch("minidsv4.engine.engine.join", return_value=Alone(7, 8, dist.group.WORLD)),
    mock.patch("minidsv4.engine.setup.probe_pool", noting_weights),
):
    model = write_config("flash", Path(folder), n_routed_experts=384, dspark_n_routed_experts=128)
    llm = LLM(model, load_format="dummy", tensor_parallel_size=8)

engine, pool = llm.engine, llm.engine.runner.pool
engine.scheduler.budget = None  # random proposals are never accepted
served(local(llm, 3))
(free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
plan, cache = (
    make_plan(engine.options, engine.config, total),
    sum(x.nbytes for own in pool.buffers.values() for x in own),
)
compare("weights, GiB", held[0] / GIB, plan.weights / GIB)
compare("with step and graphs, GiB", (reserved - cache) / GIB, (plan.weights + plan.step) / GIB)
compare(
    "cache, thousands of tokens",
    pool.layout.pages[Space.FULL] * pool.page_size / 1e3,
    plan.tokens / 1e3,
)
compare(
    "all in use, GiB", (total - free) / GIB, total * engine.options.gpu_memory_utilization / GIB
)
print(f"of which {(total - free - reserved) / GIB:.2f} GiB are CUDA's and NCCL's own")
dist.destroy_process_group()
