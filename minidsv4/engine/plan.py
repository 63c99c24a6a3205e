"""What a model needs, from its config alone: the loader itself runs, on the meta device."""

from dataclasses import dataclass

import torch

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.capacity import (
    GPU_HEADROOM_BYTES,
    choose_load,
    choose_room,
    host_memory,
    probe_pool,
)
from minidsv4.engine.cluster import local_ranks
from minidsv4.engine.loading import load
from minidsv4.errors import StartupError
from minidsv4.model.footprint import experts_of, held_bytes, read_bytes

GIB, META = 2**30, torch.device("meta")
STEP_BYTES = 60  # of temporaries, for each row and channel: measured on V4.1-Flash
NARROW = 1024  # a model with fewer channels fits any machine, and starts sooner unchecked


def tables_on_host(options: EngineOptions, config: ModelConfig, gpu_bytes: float) -> bool:
    large = config.table_bytes / options.tensor_parallel_size > gpu_bytes / 10
    return options.engram_memory == "host" or (options.engram_memory == "auto" and large)


@dataclass(frozen=True)
class Plan:
    """In bytes, for the rank that holds most."""

    weights: int
    host: int  # Engram's tables, unless they are among the weights
    step: int  # an estimate of the largest step's temporaries, with the graphs and the requests' tables
    read: int  # by a decode step of one request
    tokens: int  # that the cache holds; 0 if there is no room for it


def make_plan(options: EngineOptions, config: ModelConfig, gpu_bytes: float) -> Plan:
    size = options.tensor_parallel_size
    loaded = load(options, config, META, TensorParallelGroup(size - 1, size), False)
    host = config.table_bytes // size * tables_on_host(options, config, gpu_bytes)
    weights, most = (
        held_bytes([loaded.model, loaded.drafter]) - host,
        choose_load(options, META, loaded),
    )
    probe = probe_pool(options, loaded, most, META)
    step = STEP_BYTES * most.rows * config.hidden_size + GPU_HEADROOM_BYTES
    step += probe.translator.tables.nbytes * (2 + probe.page_size) // 2
    read = read_bytes(loaded.model)
    read += sum(
        -(-layer.router.per_row // size) * layer.expert_bytes for layer in experts_of(loaded.model)
    )
    spare = int(gpu_bytes * options.gpu_memory_utilization) - weights - step
    try:
        tokens = choose_room(options, most, probe, spare).tokens if spare > 0 else 0
    except StartupError:
        tokens = 0
    return Plan(weights, host, step, read, tokens)


def shortage(
    options: EngineOptions, config: ModelConfig, gpu_bytes: float, plan: Plan
) -> StartupError:
    size, remedy = options.tensor_parallel_size, "no number of these GPUs is enough"
    for larger in (count for count in config.rank_counts if count > size):
        if make_plan(
            options.model_copy(update={"tensor_parallel_size": larger}), config, gpu_bytes
        ).tokens:
            remedy = f"it fits with --tensor-parallel-size {larger}"
            break
    needed = (plan.weights + plan.step) / options.gpu_memory_utilization / GIB
    return StartupError(
        f"the model and its cache do not fit {size} × {gpu_bytes / GIB:.0f} GiB: a rank's {plan.weights / GIB:.1f} GiB "
        f"of weights need a GPU of more than {needed:.0f} GiB; {remedy}"
    )


def describe(
    options: EngineOptions, config: ModelConfig, gpu_bytes: float, bandwidth: float
) -> str:
    plan, size = make_plan(options, config, gpu_bytes), options.tensor_parallel_size
    if not plan.tokens:
        raise shortage(options, config, gpu_bytes, plan)
    return (
        f"{config.model_type} on {size} × {gpu_bytes / GIB:.0f} GiB\n"
        f"weights per rank   {plan.weights / GIB:.2f} GiB\n"
        f"step and graphs    {plan.step / GIB:.2f} GiB per rank, estimated\n"
        f"host memory        {plan.host * size / GIB:.2f} GiB for Engram, over all ranks\n"
        f"cache capacity     {plan.tokens:,} tokens\n"
        f"floor per token    {plan.read / bandwidth * 1e3:.2f} ms at {bandwidth / 1e12:g} TB/s, without communication"
    )


def check_memory(options: EngineOptions, config: ModelConfig, device: torch.device) -> bool:
    """Refuses what cannot fit, before anything large is fetched. Says whether Engram's tables stay on the host."""
    gpu = device.type == "cuda"
    memory = torch.cuda.mem_get_info()[1] if gpu else host_memory()
    if config.hidden_size >= NARROW:
        float32 = not gpu and options.dtype == "auto"
        plan = make_plan(
            options.model_copy(update={"dtype": "float32"} if float32 else {}), config, memory
        )
        if gpu and plan.weights + plan.step > memory * (
            1 if options.kv_cache_tokens else options.gpu_memory_utilization
        ):
            raise shortage(options, config, memory, plan)
        if (
            needed := (plan.host + plan.weights * (not gpu)) * local_ranks(options)
        ) > host_memory():
            raise StartupError(
                f"the model needs {needed / GIB:.0f} GiB of host memory, but there are {host_memory() / GIB:.0f}"
            )
    return tables_on_host(options, config, memory)
