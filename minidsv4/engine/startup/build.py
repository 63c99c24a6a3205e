"""Start-up, in order: place the weights, load, warm up, size the pool, capture the graphs."""

import logging
from dataclasses import replace

import torch

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.device_state import DeviceState
from minidsv4.engine.graphs import CudaGraphRecorder
from minidsv4.engine.runner import ModelRunner
from minidsv4.engine.sampling.sampler import Sampler
from minidsv4.engine.stages import Stages
from minidsv4.engine.startup.capacity import (
    GIB,
    Capacity,
    choose_capacity,
    choose_pool_size,
    create_probe_pool,
    equivalent_gpu_bytes,
    host_memory_bytes,
    spare_bytes,
)
from minidsv4.engine.startup.cluster import num_local_ranks, wait_for_ranks
from minidsv4.engine.startup.device import check_gpu_works
from minidsv4.engine.startup.loading import LoadedModel, load_model
from minidsv4.engine.startup.plan import make_cpu_plan, make_plan
from minidsv4.engine.startup.warmup import capture_graphs, compile_kernels
from minidsv4.errors import StartupError
from minidsv4.kernels.gpu import describe_gpu
from minidsv4.offload.expert_cache import ExpertCacheLayout

log = logging.getLogger(__name__)

MIN_PLANNED_HIDDEN_SIZE = 1024  # a narrower model fits any machine, and starts sooner unplanned


def place_weights(
    options: EngineOptions, config: ModelConfig, device: torch.device, tp: TensorParallelGroup
) -> tuple[EngineOptions, ExpertCacheLayout | None]:
    """The options with the plan's choices. What cannot fit is refused before any large download."""
    if device.type == "cuda":
        check_gpu_works()
    is_narrow = config.hidden_size < MIN_PLANNED_HIDDEN_SIZE
    if is_narrow and not options.expert_cache_gib:
        return options, None

    local_bytes = options.host_memory_gib * GIB if options.host_memory_gib else host_memory_bytes()
    num_hosts = tp.world_size / num_local_ranks(options)
    # Ranks must plan alike, so the smallest GPU and host count.
    host_bytes = tp.min(int(local_bytes * num_hosts))
    if device.type == "cuda":
        gpu_bytes = tp.min(_gpu_bytes_to_plan(options))
        plan = make_plan(options, config, gpu_bytes, host_bytes)
    else:
        plan = make_cpu_plan(options, config, host_bytes)

    if plan.experts:
        reason = "as asked" if options.expert_cache_gib else "since they do not fit the GPU"
        log.info(f"Experts stay in host memory, {reason}. Cache: {plan.experts.describe()}")
    if plan.options.engram_memory == "disk" and plan.engram_bytes:
        reason = "as asked" if options.engram_memory == "disk" else "since the host has no room"
        log.info(f"Engram's tables stay on disk, {reason}. Each step waits for its rows.")
    return plan.options, plan.experts


def _gpu_bytes_to_plan(options: EngineOptions) -> int:
    gpu_bytes = equivalent_gpu_bytes(options)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if gpu_bytes < total_bytes - GIB:
        log.warning(
            f"{(total_bytes - free_bytes) / GIB:.1f} GiB of this GPU are in use already. "
            f"Planning as for an empty one of {gpu_bytes / GIB:.0f} GiB."
        )
    return gpu_bytes


def build_runner(
    options: EngineOptions,
    config: ModelConfig,
    experts: ExpertCacheLayout | None,
    device: torch.device,
    tp: TensorParallelGroup,
) -> tuple[ModelRunner, Capacity]:
    """`options` and `experts` are those of `place_weights`."""
    try:
        loaded = load_model(options, config, device, tp, experts)
        wait_for_ranks(tp, "load the weights")
        return _build_for_model(options, loaded, device, tp)
    except torch.OutOfMemoryError:
        remedy = ": lower --expert-cache-gib or --max-num-batched-tokens" if experts else ""
        gpu_gib = torch.cuda.mem_get_info()[1] / GIB
        raise StartupError(
            f"the model, one step and the KV pool do not fit this GPU's {gpu_gib:.0f} GiB{remedy}"
        ) from None


def _build_for_model(
    options: EngineOptions, loaded: LoadedModel, device: torch.device, tp: TensorParallelGroup
) -> tuple[ModelRunner, Capacity]:
    on_gpu = device.type == "cuda"
    model = loaded.model
    vocab_size = loaded.config.vocab_size
    capacity = choose_capacity(options, device, loaded)
    probe = create_probe_pool(options, loaded, capacity, device)
    state = DeviceState(probe.translator, model.token_history_length, vocab_size)
    sampler = Sampler(model.head, loaded.config, state, tp)
    stages = Stages(model, loaded.drafter, probe, state, sampler, tp, loaded.expert_cache)
    if on_gpu:
        torch.cuda.empty_cache()
        compile_kernels(stages, capacity)

    budget_bytes = tp.min(spare_bytes(options, capacity, device))
    pool_size = choose_pool_size(options, capacity, probe, budget_bytes)
    pool = loaded.create_pool(replace(probe.layout, num_pages=pool_size.num_pages))
    capacity = replace(capacity, max_model_len=min(capacity.max_model_len, pool_size.max_tokens))
    runner = ModelRunner(replace(stages, pool=pool))
    if capacity.max_graph_rows:
        replay_enabled = options.decoder_replay != "off"
        recorder = CudaGraphRecorder()
        max_rows = capacity.max_graph_rows
        capture_graphs(runner, recorder, max_rows, capacity.max_requests, replay_enabled)

    device_name = describe_gpu() if on_gpu else "cpu"
    log.info(
        f"{loaded.config.model_type} on {device_name}, {loaded.backend_name} attention, "
        f"replay {options.decoder_replay}, DSpark {'on' if loaded.drafter else 'off'}; "
        f"max-model-len {capacity.max_model_len}, max-num-seqs {capacity.max_requests}, "
        f"max-num-batched-tokens {capacity.max_rows}, {pool_size.max_tokens} tokens of KV cache"
    )
    return runner, capacity
