"""Compile every kernel variant that each GPU architecture would launch. Needs no GPU.

The engine's own warm-up runs on the meta device, and its launches are recorded, not made. Each
variant is then compiled as Triton's JIT would specialise it, and held against the architecture's
shared memory. The Hopper kernels are built too, if cuda-bindings and NVRTC are installed.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import minidsv4
from minidsv4.bench.geometry import FLASH, GPT_OSS_20B, V4_FLASH
from minidsv4.configs.files import CONFIGS
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.device_state import DeviceState
from minidsv4.engine.runner import ModelRunner
from minidsv4.engine.sampling.sampler import Sampler
from minidsv4.engine.stages import Stages
from minidsv4.engine.startup import loading, warmup
from minidsv4.engine.startup.capacity import Capacity, choose_capacity, create_probe_pool
from minidsv4.engine.step import Step, dummy_step
from minidsv4.kernels import dispatch, gpu
from minidsv4.kernels.cuda import compiler, runtime
from minidsv4.kernels.invariance import batch_invariant_mode

META = torch.device("meta")
TENSOR_MEMORY_COLUMNS = 512  # of an sm_100's SM


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]  # as in config.json
    dtype: str = "bfloat16"
    kv_cache_dtype: str = "auto"
    world_size: int = 1
    max_rows: int | None = None
    batch_invariant: bool = False


BUNDLED = json.loads((Path(minidsv4.__file__).parent / "stories" / "config.json").read_text())

# The released models, with one layer of each kind.
V41 = FLASH | dict(
    num_hidden_layers=6,
    compress_ratios=[0, 2, 2, 1, 1, 1],
    kv_source_layer_ids=[1, 3],
    index_source_layer_ids=[1, 3, 4],
    candidate_source_layer_id=3,
    engram_layer_ids=[1],
    engram_num_embeddings=[2403994],
    n_routed_experts=384,
    dspark_n_routed_experts=128,
    dspark_target_layer_ids=[3, 4, 5],
)
V4 = V4_FLASH | dict(
    num_hidden_layers=4,
    compress_ratios=[0, 4, 128, 4, 0, 0, 0],
    n_routed_experts=256,
    num_hash_layers=1,
    dspark_target_layer_ids=[1, 2, 3],
)
GPT_OSS = GPT_OSS_20B | dict(num_hidden_layers=2, layer_types=GPT_OSS_20B["layer_types"][:2])

CASES = {
    "bundled": Case(BUNDLED),
    "bundled-float32": Case(BUNDLED, dtype="float32"),
    "v4.1-flash": Case(V41),
    "v4.1-flash-rank-of-8": Case(V41, world_size=8),
    "v4-flash": Case(V4),
    "gpt-oss-20b": Case(GPT_OSS),
    "gpt-oss-120b": Case(GPT_OSS | dict(num_local_experts=128)),
    # The largest chunks, which an expert cache chooses.
    "v4.1-flash-32k-rows": Case(V41, max_rows=32768),
    "v4-flash-32k-rows": Case(V4, max_rows=32768),
    "bundled-invariant": Case(BUNDLED, batch_invariant=True),
    "v4.1-flash-invariant": Case(V41, batch_invariant=True),
    "v4-flash-invariant": Case(V4, batch_invariant=True),
    "gpt-oss-20b-invariant": Case(GPT_OSS, batch_invariant=True),
    # No release runs so, but the tiles of these take the most shared memory.
    "v4.1-flash-float32": Case(V41, dtype="float32"),
    "v4.1-flash-float32-cache": Case(V41, dtype="float32", kv_cache_dtype="float32"),
    "float32-cache": Case(GPT_OSS | dict(head_dim=256), kv_cache_dtype="float32"),
    **{
        f"heads-of-{head_dim}-{dtype}": Case(GPT_OSS | dict(head_dim=head_dim), dtype)
        for head_dim in (64, 128, 256, 512)
        for dtype in ("bfloat16", "float32")
    },
}
# The sample has one variant for each size of tile, of the kernels with the largest tiles.
SAMPLE_CASES = ["v4.1-flash", "heads-of-512-bfloat16"]
SAMPLE_KERNELS = ["gemm_kernel", "grouped_query_kernel", "sparse_mla_kernel"]


@dataclass(frozen=True)
class TritonVariant:
    source: ASTSource
    options: Any  # Triton's `CUDAOptions`
    label: str


@dataclass(frozen=True)
class CudaVariant:
    name: str
    constants: tuple[tuple[str, int], ...]

    @property
    def label(self) -> str:
        return f"{self.name}.cu({', '.join(f'{name}={value}' for name, value in self.constants)})"


@dataclass
class Recorder:
    """Stands in for both launchers, and keeps each distinct variant."""

    target: GPUTarget
    triton_variants: dict[str, TritonVariant] = field(default_factory=dict)
    cuda_variants: dict[CudaVariant, int] = field(default_factory=dict)  # and its most row tiles
    binders: dict[JITFunction, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.backend = make_backend(self.target)

    def run_triton(self, kernel: Any, *args: Any, grid: Any, **options: Any) -> None:
        """A meta tensor's address is its offset, so it is aligned as on a GPU."""
        del options["warmup"]
        assert all(size > 0 for size in grid) and all(size < 1 << 16 for size in grid[1:]), grid
        if kernel not in self.binders:
            binder = create_function_from_signature(kernel.signature, kernel.params, self.backend)
            self.binders[kernel] = binder
        bound, specialization, _ = self.binders[kernel](*args, **options)
        key = f"{kernel.__name__} {specialization} {options}"
        if key in self.triton_variants:
            return
        packed = kernel._pack_args(self.backend, options, bound, specialization, options)
        parsed_options, signature, constexprs, attrs = packed
        source = ASTSource(kernel, signature, constexprs, attrs)
        sizes = [f"{name}={value}" for name, value in bound.items() if name.startswith("BLOCK_")]
        first_type = specialization[0][0]
        label = f"{kernel.__name__}({first_type}, {', '.join(sizes)})"
        self.triton_variants[key] = TritonVariant(source, parsed_options, label)

    def load_cuda(self, name: str, **constants: int) -> Any:
        variant = CudaVariant(name, tuple(constants.items()))

        def launch(grid: Any, args: tuple[Any, ...], max_tiles: int = 0) -> None:
            assert all(type(arg) in runtime.C_TYPES for arg in args), name
            self.cuda_variants[variant] = max(max_tiles, self.cuda_variants.get(variant, 0))

        return mock.Mock(launch=launch)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Imported only now, since the kernels read `current_gpu` when they are imported.
        from minidsv4.attention.triton_backend import TritonBackend

        def run(kernel: JITFunction, *args: Any, **options: Any) -> None:
            self.run_triton(kernel, *args, **options)

        def all_gather_columns(tp: TensorParallelGroup, x: torch.Tensor) -> torch.Tensor:
            return x.new_empty(len(x), tp.world_size * x.shape[1])

        with (
            mock.patch.object(TensorParallelGroup, "all_gather_columns", all_gather_columns),
            mock.patch.object(JITFunction, "run", run),
            mock.patch.object(runtime, "load_kernel", self.load_cuda),
            mock.patch.object(runtime, "tensor_map", lambda *args, **kwargs: None),
            mock.patch.object(dispatch, "uses_kernel", lambda first_argument: True),
            mock.patch.object(loading, "TorchBackend", TritonBackend),
            mock.patch.object(warmup, "ProgressBar", lambda sizes, **_: sizes),
            torch.no_grad(),
        ):
            yield


def build_stages(case: Case) -> tuple[Stages, Capacity]:
    """As start-up does, for the last rank."""
    config = CONFIGS[case.config["model_type"]].model_validate(case.config)
    options = EngineOptions(
        model="unused",
        dtype=case.dtype,
        kv_cache_dtype=case.kv_cache_dtype,
        tensor_parallel_size=case.world_size,
        max_num_batched_tokens=case.max_rows,
    )
    tp = TensorParallelGroup(case.world_size - 1, case.world_size)
    loaded = loading.load_model(options, config, META, tp)
    capacity = choose_capacity(options, META, loaded)
    pool = create_probe_pool(options, loaded, capacity, META)
    with mock.patch.object(torch, "Generator", return_value=torch.Generator()):  # meta has none
        state = DeviceState(pool.translator, loaded.model.token_history_length, config.vocab_size)
    sampler = Sampler(loaded.model.head, config, state, tp)
    return Stages(loaded.model, loaded.drafter, pool, state, sampler, tp), capacity


def run_steps(stages: Stages, steps: list[Step]) -> None:
    runner = ModelRunner(stages)
    for step in steps:
        stages.state.load(step)
        runner.run_model(step)


def record_case(recorder: Recorder, case: Case) -> list[str]:
    """Record the warm-up, and then steps of other sizes. Returns the variants new in those."""
    stages, capacity = build_stages(case)
    warmup.compile_kernels(stages, capacity)
    warmed_up = {*recorder.triton_variants, *recorder.cuda_variants}

    steps = [dummy_step(num_rows, num_rows + 5) for num_rows in (1, 7, 45, 333, 999)]
    steps += [dummy_step(3, 20, num_skipped=1), dummy_step(3000, 3000, num_skipped=2900)]
    run_steps(stages, steps)
    if stages.drafter:
        for num_requests in (3, 6, 12, 24, 48, 96):
            stages.draft(num_requests)
    variants = recorder.triton_variants | {key: key for key in recorder.cuda_variants}
    return [variant.label for key, variant in variants.items() if key not in warmed_up]


def allocate(variant: TritonVariant, target: GPUTarget) -> tuple[int, int]:
    """(Shared bytes, tensor memory columns), from only the passes up to their allocation."""
    backend = make_backend(target)
    options = variant.options
    capability = int(options.arch.removeprefix("sm"))
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    module = variant.source.make_ir(target, options, codegen, backend.get_module_map(), context)
    module = backend.make_ttir(module, {}, options, capability)
    module = backend.make_ttgir(module, {}, options, capability)

    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    ptx_version = get_ptx_version_from_options(options, target.arch)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, ptx_version)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size") or 0


def assemble(variant: TritonVariant, target: GPUTarget) -> tuple[int, int]:
    """The same, from a whole compilation down to machine code."""
    metadata = triton.compile(variant.source, target, vars(variant.options)).metadata
    return metadata.shared, metadata.tmem_size or 0


def pretend_to_have(architecture: str, host: str | None) -> GPUTarget:
    """From now on this process has that GPU; or has `host`, and imitates that GPU."""
    device = gpu.ARCHITECTURES[host or architecture]
    os.environ[gpu.IMITATE_VARIABLE] = architecture
    with mock.patch.object(gpu, "_read_device", return_value=device):
        gpu.current_gpu()
    return GPUTarget("cuda", device.capability, 32)


def check(architecture: str, args: argparse.Namespace) -> bool:
    """Print the architecture's faults and its summary. Returns whether it has no faults."""
    start = time.perf_counter()
    target = pretend_to_have(architecture, args.imitated_on)
    limit = gpu.current_gpu().shared_bytes
    faults = []
    variants: dict[str, TritonVariant] = {}
    cuda_variants: dict[CudaVariant, int] = {}
    for name in SAMPLE_CASES if args.sample else args.cases:
        recorder = Recorder(target)
        with recorder.recording(), batch_invariant_mode(CASES[name].batch_invariant):
            if args.sample:
                stages, capacity = build_stages(CASES[name])
                sizes = (capacity.max_rows, 64)
                run_steps(stages, [dummy_step(size, size) for size in sizes])
            else:
                late = record_case(recorder, CASES[name])
                faults += [f"{label} of {name} compiles after the warm-up" for label in late]
        for key, variant in recorder.triton_variants.items():
            if args.sample and variant.source.name not in SAMPLE_KERNELS:
                continue
            named = replace(variant, label=f"{variant.label} of {name}")
            variants.setdefault(variant.label if args.sample else key, named)
        for cuda_variant, max_tiles in recorder.cuda_variants.items():
            cuda_variants[cuda_variant] = max(max_tiles, cuda_variants.get(cuda_variant, 0))

    needs = []  # (shared bytes, label)
    measure = assemble if args.assemble else allocate
    for variant in variants.values():
        try:
            shared_bytes, tensor_memory_columns = measure(variant, target)
        except Exception as error:
            faults.append(f"{variant.label} does not compile: {error!r}")
            continue
        needs.append((shared_bytes, variant.label))
        if tensor_memory_columns > TENSOR_MEMORY_COLUMNS:
            faults.append(f"{variant.label} needs {tensor_memory_columns} tensor memory columns")
    counts = f"{len(needs)} Triton variants"

    if cuda_variants and not args.sample:
        has_nvrtc = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
        counts += f", {len(cuda_variants)} in CUDA"
        if has_nvrtc:
            for cuda_variant, max_tiles in cuda_variants.items():
                built = compiler.build(cuda_variant.name, dict(cuda_variant.constants))
                shared_bytes = built.shared_bytes + max_tiles * built.shared_bytes_per_tile
                needs.append((shared_bytes, cuda_variant.label))
        else:
            counts += " (not built: cuda-bindings is not installed)"

    faults += [f"{label} needs {size:,} bytes" for size, label in needs if size > limit]
    for fault in faults:
        print(f"{architecture}: FAULT: {fault}")
    largest, label = max(needs, default=(0, "nothing"))
    seconds = time.perf_counter() - start
    print(
        f"{architecture}: {counts}; {len(faults)} faults; {seconds:.0f} s; "
        f"at most {largest:,} of {limit:,} bytes, for {label}",
        flush=True,
    )
    return not faults


def main() -> None:
    architectures = list(gpu.ARCHITECTURES)
    cases = list(CASES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=architectures, default=architectures)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--sample", action="store_true", help="only the largest tiles, as in CI")
    parser.add_argument("--assemble", action="store_true", help="go on to machine code (slow)")
    parser.add_argument("--imitated-on", choices=architectures, help="the GPU that imitates them")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("TRITON_INTERPRET must not be set")

    # A process knows one GPU, so each architecture gets its own.
    passed = []
    for architecture in args.architectures:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            passed.append(process.submit(check, architecture, args).result())
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
