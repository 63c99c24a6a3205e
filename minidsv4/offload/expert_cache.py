"""Routed experts in host memory, with a cache of them on the GPU. See docs/one-gpu.md.

All layers share one pool of *slots*, each for one expert. Between its routing and its GEMMs, a
layer has the experts that it lacks copied into slots. Kernels decide and do all of that, so it
works inside a CUDA graph: `kernels/ops/expert_cache.py` has the policy. The GEMMs are the resident
model's, and read the same bytes from another address.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from minidsv4.kernels.host_memory import host_tensor
from minidsv4.kernels.ops.expert_cache import CacheTables, assign_slots, move_experts
from minidsv4.kernels.ops.moe import ExpertWeights, Routes
from minidsv4.kernels.ops.quantization import UNQUANTIZED, QuantizedTensor
from minidsv4.kernels.side_stream import SideStream

# With so many rows for the average expert, nearly all are needed, and are copied before routing.
# With fewer, copying the unused ones would take longer than the work that the copy can overlap.
MIN_STREAMED_ROWS_PER_EXPERT = 64


@dataclass(frozen=True)
class ExpertCacheLayout:
    """Of one rank. The drafter's layers follow the model's."""

    template: ExpertWeights  # any layer's stacks, on the meta device
    experts_per_layer: tuple[int, ...]
    num_model_layers: int
    cut: int
    num_slots: int
    # Whether the host holds only the experts that are not cached. A miss then swaps two of them.
    swaps: bool

    @cached_property
    def expert_bytes(self) -> int:
        return sum(part[0].nbytes for part in _parts(self.template))

    @property
    def num_experts(self) -> int:
        return sum(self.experts_per_layer)

    @property
    def min_slots(self) -> int:
        """A step may need all experts of a layer at once."""
        return max(self.experts_per_layer)

    @property
    def num_uncached(self) -> int:
        return self.num_experts - self.num_slots

    @property
    def cached_share(self) -> float:
        return self.num_slots / self.num_experts

    @property
    def num_host_rows(self) -> int:
        return self.num_uncached if self.swaps else self.num_experts

    @property
    def cache_bytes(self) -> int:
        return self.num_slots * self.expert_bytes

    @property
    def host_bytes(self) -> int:
        return self.num_host_rows * self.expert_bytes

    def describe(self) -> str:
        cached = f"{self.num_slots:,} of {self.num_experts:,} experts ({self.cached_share:.0%})"
        on_host = "only the others" if self.swaps else "all"
        return f"{self.cache_bytes / 2**30:.2f} GiB, {cached}; the host holds {on_host}"


@dataclass(frozen=True)
class ExpertCacheStats:
    """Totals. An expert counts once in a step, however many rows chose it."""

    hits: int = 0
    misses: int = 0
    bytes_moved: int = 0  # to the GPU; with swapping, as many went back


class ExpertCache:
    def __init__(self, layout: ExpertCacheLayout, device: torch.device) -> None:
        """The weights come later, through each layer's `load`."""
        assert layout.min_slots <= layout.num_slots <= layout.num_experts
        self.layout = layout
        self.pool = ExpertWeights(
            gate_up=_empty_stack(layout.template.gate_up, layout.num_slots, device),
            down=_empty_stack(layout.template.down, layout.num_slots, device),
        )
        self.parts = _parts(self.pool)
        self.host = host_tensor(layout.num_host_rows, layout.expert_bytes // 4, torch.int32, device)
        self.tables = _initial_tables(layout, device)
        self.num_decode_rows = torch.zeros(1, dtype=torch.int64, device=device)
        self.copy_stream = SideStream(forks_eagerly=True)
        self.layers = [CachedLayer(self, i) for i in range(len(layout.experts_per_layer))]

    def begin_step(self, num_decode_rows: int) -> None:
        """So many of the step's first rows are decodes and proposals, whose experts are kept."""
        self.num_decode_rows.fill_(num_decode_rows)

    def stats(self, totals: Tensor) -> ExpertCacheStats:
        """From `tables.totals`, or their sum over the ranks."""
        hits, misses = totals.tolist()
        return ExpertCacheStats(hits, misses, bytes_moved=misses * self.layout.expert_bytes)


class CachedLayer:
    """One layer's use of the cache."""

    def __init__(self, cache: ExpertCache, layer_id: int) -> None:
        self.cache = cache
        self.layer_id = layer_id
        self.slots = cache.tables.slot_of.new_zeros(cache.layout.experts_per_layer[layer_id])
        self.weights = ExpertWeights(cache.pool.gate_up, cache.pool.down, slots=self.slots)

    def load(self, stacks: Iterable[ExpertWeights]) -> None:
        """Write the layer's experts, which come a few at a time, to wherever each now belongs."""
        cache = self.cache
        slots = cache.tables.slot_of[self.layer_id].tolist()
        host_rows = cache.tables.host_row_of[self.layer_id].tolist()
        experts = (parts for stack in stacks for parts in zip(*_parts(stack), strict=True))
        for expert, parts in zip(range(len(self.slots)), experts, strict=True):
            is_cached = slots[expert] >= 0
            if is_cached:
                for pool_part, part in zip(cache.parts, parts, strict=True):
                    pool_part[slots[expert]] = part
            if not (is_cached and cache.layout.swaps):
                cache.host[host_rows[expert]].copy_(torch.cat(parts), non_blocking=True)

    def fetch(self, routes: Routes, request_indices: Tensor) -> None:
        """After this, `weights` has every expert that a row other than padding chose."""
        cache = self.cache
        if self._is_streamed(routes):
            cache.copy_stream.join()
        else:
            is_drafter = self.layer_id >= cache.layout.num_model_layers
            num_decode_rows = None if is_drafter else cache.num_decode_rows
            self._assign_slots(request_indices, routes.local_ids, num_decode_rows)
            self._move_experts()

        next_layer = cache.layers[(self.layer_id + 1) % len(cache.layers)]
        if next_layer._is_streamed(routes):
            next_layer._assign_slots(request_indices, local_ids=None, num_decode_rows=None)
            with cache.copy_stream.fork(next_layer.slots):
                next_layer._move_experts()

    def _is_streamed(self, routes: Routes) -> bool:
        """Whether, for so many rows, the layer before this one has all of its experts copied."""
        layout = self.cache.layout
        # The cut layer may get far fewer rows than the layer before it, and in another graph.
        has_same_rows = 0 < self.layer_id < layout.num_model_layers and self.layer_id != layout.cut
        holds_two_layers = layout.num_slots >= 2 * layout.min_slots
        rows_per_expert = len(routes.local_ids) * routes.density
        has_many_rows = rows_per_expert >= MIN_STREAMED_ROWS_PER_EXPERT
        return has_same_rows and holds_two_layers and has_many_rows

    def _assign_slots(
        self, request_indices: Tensor, local_ids: Tensor | None, num_decode_rows: Tensor | None
    ) -> None:
        tables = self.cache.tables
        assign_slots(tables, self.layer_id, self.slots, request_indices, local_ids, num_decode_rows)

    def _move_experts(self) -> None:
        cache = self.cache
        swaps = cache.layout.swaps
        move_experts(cache.tables, self.layer_id, self.slots, cache.parts, cache.host, swaps)


def _parts(stacks: ExpertWeights) -> tuple[Tensor, ...]:
    """All that the GEMMs read by slot, each as a view int32 [experts, words]."""
    tensors = []
    for stack in (stacks.gate_up, stacks.down):
        tensors.append(stack.data)
        if stack.format != UNQUANTIZED:
            tensors += [stack.scale, stack.max_scale]
    return tuple(tensor.flatten(1).view(torch.int32) for tensor in tensors)


def _empty_stack(like: QuantizedTensor, num_experts: int, device: torch.device) -> QuantizedTensor:
    shape = (num_experts, like.data.shape[1], like.width)
    return QuantizedTensor.empty(shape, like.format, like.data.dtype, device)


def _initial_tables(layout: ExpertCacheLayout, device: torch.device) -> CacheTables:
    """The cache starts with the first few experts of every layer."""
    num_layers = len(layout.experts_per_layer)
    max_experts = max(layout.experts_per_layer)
    keys = torch.tensor(
        [
            layer_id * max_experts + expert
            for expert in range(max_experts)
            for layer_id, num_experts in enumerate(layout.experts_per_layer)
            if expert < num_experts
        ],
        dtype=torch.int32,
        device=device,
    )

    def indices_in(members: Tensor) -> Tensor:
        table = keys.new_full((num_layers * max_experts,), -1)
        table[members] = torch.arange(len(members), dtype=torch.int32, device=device)
        return table.view(num_layers, max_experts)

    cached_keys = keys[: layout.num_slots]
    ticks = torch.zeros(num_layers, max_experts, dtype=torch.int64, device=device)
    return CacheTables(
        slot_of=indices_in(cached_keys),
        host_row_of=indices_in(keys[layout.num_slots :] if layout.swaps else keys),
        key_in_slot=cached_keys,
        last_needed=ticks,
        last_decoded=ticks.clone(),
        clock=ticks.new_full((1,), num_layers),
        totals=ticks.new_zeros(2),
        missing=keys.new_zeros(max_experts),
        num_missing=keys.new_zeros(1),
    )
