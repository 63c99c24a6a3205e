"""Start-up, in order: check the memory, load, warm up, size the pool, capture the graphs."""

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
    host_memory_bytes,
    spare_bytes,
)
from minidsv4.engine.startup.cluster import wait_for_ranks
from minidsv4.engine.startup.device import check_gpu_works
from minidsv4.engine.startup.loading import LoadedModel, load_model
from minidsv4.engine.startup.plan import check_memory
from minidsv4.engine.startup.warmup import capture_graphs, compile_kernels
from minidsv4.errors import StartupError
from minidsv4.kernels.gpu import describe_gpu

log = logging.getLogger(__name__)


def build_runner(
    options: EngineOptions, config: ModelConfig, device: torch.device, tp: TensorParallelGroup
) -> tuple[ModelRunner, Capacity]:
    if device.type == "cuda":
        check_gpu_works()
    device_bytes = torch.cuda.mem_get_info()[1] if device.type == "cuda" else host_memory_bytes()
    check_memory(options, config, device, device_bytes)
    try:
        loaded = load_model(options, config, device, tp)
        wait_for_ranks(tp, "load the weights")
        return _build_for_model(options, loaded, device, tp)
    except torch.OutOfMemoryError:
        raise StartupError(
            "the model, one step and the KV pool do not fit "
            f"this GPU's {device_bytes / GIB:.0f} GiB"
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
    stages = Stages(model, loaded.drafter, probe, state, sampler, tp)
    if on_gpu:
        torch.cuda.empty_cache()
        compile_kernels(stages, capacity)

    pool_size = choose_pool_size(options, capacity, probe, tp.min(spare_bytes(options, device)))
    pool = loaded.create_pool(replace(probe.layout, num_pages=pool_size.num_pages))
    capacity = replace(capacity, max_model_len=min(capacity.max_model_len, pool_size.max_tokens))
    runner = ModelRunner(replace(stages, pool=pool))
    if on_gpu and not options.enforce_eager:
        replay_enabled = options.decoder_replay != "off"
        recorder = CudaGraphRecorder()
        capture_graphs(runner, recorder, capacity.max_rows, capacity.max_requests, replay_enabled)

    device_name = describe_gpu() if on_gpu else "cpu"
    log.info(
        f"{loaded.config.model_type} on {device_name}, {loaded.backend_name} attention, "
        f"replay {options.decoder_replay}, DSpark {'on' if loaded.drafter else 'off'}; "
        f"max-model-len {capacity.max_model_len}, max-num-seqs {capacity.max_requests}, "
        f"max-num-batched-tokens {capacity.max_rows}, {pool_size.max_tokens} tokens of KV cache"
    )
    return runner, capacity
