"""What a model needs, from its config alone: the loader itself runs, on the meta device."""

from dataclasses import dataclass

import torch

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.startup.capacity import (
    GIB,
    GPU_HEADROOM_BYTES,
    choose_capacity,
    choose_pool_size,
    create_probe_pool,
    host_memory_bytes,
)
from minidsv4.engine.startup.cluster import num_local_ranks
from minidsv4.engine.startup.loading import engram_on_host, load_model
from minidsv4.errors import StartupError
from minidsv4.kernels.sizes import cdiv
from minidsv4.model.footprint import dense_bytes, find_all, held_bytes
from minidsv4.model.layers.moe import MoE

META = torch.device("meta")
STEP_BYTES_PER_CHANNEL = 60  # of temporaries, for each row: measured on V4.1-Flash
MIN_CHECKED_HIDDEN_SIZE = 1024  # a narrower model fits any machine, and starts sooner unchecked


@dataclass(frozen=True)
class Plan:
    """For the rank that holds most."""

    weight_bytes: int
    host_bytes: int  # Engram's tables, unless they are among the weights
    step_bytes: int  # an estimate: the largest step's temporaries, the graphs, the requests' tables
    decode_read_bytes: int  # by a decode step of one request
    cache_tokens: int  # 0 if there is no room for a cache


def make_plan(options: EngineOptions, config: ModelConfig, gpu_bytes: float) -> Plan:
    world_size = options.tensor_parallel_size
    last_rank = TensorParallelGroup(world_size - 1, world_size)
    loaded = load_model(options, config, META, last_rank)
    host_bytes = 0
    if engram_on_host(options, config, gpu_bytes):
        host_bytes = config.engram_table_bytes // world_size
    weight_bytes = held_bytes([loaded.model, loaded.drafter]) - host_bytes

    capacity = choose_capacity(options, META, loaded)
    probe = create_probe_pool(options, loaded, capacity, META)
    page_tables = probe.translator.page_tables
    token_table_bytes = page_tables[0].nbytes * probe.page_size
    temporary_bytes = STEP_BYTES_PER_CHANNEL * capacity.max_rows * config.hidden_size
    if not options.enforce_eager:
        temporary_bytes *= 2  # the graphs have their own
    step_bytes = temporary_bytes + GPU_HEADROOM_BYTES + page_tables.nbytes + token_table_bytes

    moe_layers = find_all(loaded.model, MoE)
    routed_bytes = sum(cdiv(moe.router.topk, world_size) * moe.expert_bytes for moe in moe_layers)
    decode_read_bytes = dense_bytes(loaded.model) + routed_bytes

    spare = int(gpu_bytes * options.gpu_memory_utilization) - weight_bytes - step_bytes
    try:
        tokens = choose_pool_size(options, capacity, probe, spare).max_tokens if spare > 0 else 0
    except StartupError:
        tokens = 0
    return Plan(weight_bytes, host_bytes, step_bytes, decode_read_bytes, tokens)


def describe(
    options: EngineOptions, config: ModelConfig, gpu_bytes: float, bandwidth: float
) -> str:
    """What `minidsv4 plan` prints. `bandwidth` is in bytes a second."""
    plan = make_plan(options, config, gpu_bytes)
    if not plan.cache_tokens:
        raise _does_not_fit(options, config, gpu_bytes, plan)
    world_size = options.tensor_parallel_size
    host_gib = plan.host_bytes * world_size / GIB
    floor_ms = plan.decode_read_bytes / bandwidth * 1e3
    return (
        f"{config.model_type} on {world_size} × {gpu_bytes / GIB:.0f} GiB\n"
        f"weights per rank   {plan.weight_bytes / GIB:.2f} GiB\n"
        f"step and graphs    {plan.step_bytes / GIB:.2f} GiB per rank, estimated\n"
        f"host memory        {host_gib:.2f} GiB for Engram, over all ranks\n"
        f"cache capacity     {plan.cache_tokens:,} tokens\n"
        f"floor per token    {floor_ms:.2f} ms at {bandwidth / 1e12:g} TB/s, without communication"
    )


def check_memory(
    options: EngineOptions, config: ModelConfig, device: torch.device, device_bytes: int
) -> None:
    """Refuse what cannot fit, before anything large is fetched."""
    if config.hidden_size < MIN_CHECKED_HIDDEN_SIZE:
        return
    on_gpu = device.type == "cuda"
    plan = make_plan(options, config, device_bytes)

    usable_share = 1 if options.kv_cache_tokens else options.gpu_memory_utilization
    if on_gpu and plan.weight_bytes + plan.step_bytes > device_bytes * usable_share:
        raise _does_not_fit(options, config, device_bytes, plan)
    host_bytes_per_rank = plan.host_bytes if on_gpu else plan.host_bytes + plan.weight_bytes
    needed = host_bytes_per_rank * num_local_ranks(options)
    if needed > host_memory_bytes():
        raise StartupError(
            f"the model needs {needed / GIB:.0f} GiB of host memory, "
            f"but there are {host_memory_bytes() / GIB:.0f}"
        )


def _does_not_fit(
    options: EngineOptions, config: ModelConfig, gpu_bytes: float, plan: Plan
) -> StartupError:
    world_size = options.tensor_parallel_size
    remedy = "no number of these GPUs is enough"
    for size in config.tensor_parallel_sizes:
        with_size = options.model_copy(update={"tensor_parallel_size": size})
        if size > world_size and make_plan(with_size, config, gpu_bytes).cache_tokens:
            remedy = f"it fits with --tensor-parallel-size {size}"
            break
    needed_gib = (plan.weight_bytes + plan.step_bytes) / options.gpu_memory_utilization / GIB
    return StartupError(
        f"the model and its cache do not fit {world_size} × {gpu_bytes / GIB:.0f} GiB: "
        f"a rank's {plan.weight_bytes / GIB:.1f} GiB of weights need a GPU of more than "
        f"{needed_gib:.0f} GiB; {remedy}"
    )
