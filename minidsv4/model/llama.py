"""Llama and gpt-oss, which share one stack. The cut is the last layer, so replay is always exact.

gpt-oss has window layers between the full ones, attention sinks, biases, and experts for its MLP.
"""

import itertools
from dataclasses import dataclass

from torch import Tensor

from minidsv4.attention.base import AttentionBackend
from minidsv4.batch import Batch, Hook
from minidsv4.configs.llama import GroupedQueryConfig
from minidsv4.configs.options import ReplayMode
from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.ops.kv_cache import rope_and_cache
from minidsv4.kernels.ops.linear import SwiGLU, linear_unquantized, swiglu
from minidsv4.kernels.ops.norm import RMSNorm, fused_add_rmsnorm, rmsnorm
from minidsv4.mem_cache.pools import GroupedQueryKVPool, PoolLayout
from minidsv4.model.base import BackOutput, CutState, Model
from minidsv4.model.layers.moe import MoE


@dataclass(eq=False)
class Attention:
    layer_id: int
    window: int | None
    backend: AttentionBackend
    tp: TensorParallelGroup
    inv_freq: Tensor
    mscale: float
    qkv_proj: Tensor
    qkv_bias: Tensor | None
    o_proj: Tensor
    o_bias: Tensor | None
    attn_sink: Tensor | None

    def project_and_cache(self, x: Tensor, batch: Batch, pool: GroupedQueryKVPool) -> Tensor:
        """Write the keys and values of x [rows, hidden]. Returns q [rows, heads, head_dim]."""
        cache = pool.kv[self.layer_id]
        slots = batch.window_write_slots if self.window else batch.full_write_slots
        head_dim = cache.shape[3]
        qkv = linear_unquantized(x, self.qkv_proj, self.qkv_bias).unflatten(1, (-1, head_dim))
        return rope_and_cache(qkv, batch.positions, self.inv_freq, self.mscale, cache, slots)

    def attend(self, q: Tensor, batch: Batch, pool: GroupedQueryKVPool) -> Tensor:
        page_table = pool.translator.page_table(pool.spaces[self.layer_id], batch.request_indices)
        kv = PagedKV(pool.kv[self.layer_id], page_table, batch.positions, batch.shape, self.window)
        out = self.backend.grouped_query(q, kv, self.attn_sink)
        return self.tp.all_reduce(linear_unquantized(out.flatten(1), self.o_proj, self.o_bias))


@dataclass(eq=False)
class MLP:
    gate_up_proj: Tensor
    down_proj: Tensor
    tp: TensorParallelGroup

    @property
    def input_size(self) -> int:
        return self.gate_up_proj.shape[1]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        intermediate = swiglu(linear_unquantized(x, self.gate_up_proj), SwiGLU())
        return self.tp.all_reduce(linear_unquantized(intermediate, self.down_proj))


@dataclass(eq=False)
class Block:
    attn: Attention
    ffn: MLP | MoE
    attn_norm: RMSNorm
    ffn_norm: RMSNorm
    on_output: Hook | None = None

    def finish(
        self,
        q: Tensor,
        residual: Tensor,
        next_norm: RMSNorm,
        batch: Batch,
        pool: GroupedQueryKVPool,
    ) -> tuple[Tensor, Tensor]:
        """All that follows the layer's KV write. Returns the next layer's x, and the residual."""
        y = self.attn.attend(q, batch, pool)
        x, residual = fused_add_rmsnorm(y, residual, self.ffn_norm, pad_to=self.ffn.input_size)
        x, residual = fused_add_rmsnorm(self.ffn(x, batch), residual, next_norm)
        if self.on_output:
            self.on_output(residual, batch)
        return x, residual


@dataclass(frozen=True)
class QueriesAtCut(CutState):
    q: Tensor  # [rows, heads, head_dim]
    residual: Tensor  # [rows, hidden]


@dataclass(eq=False)
class Llama(Model[GroupedQueryKVPool, QueriesAtCut]):
    config: GroupedQueryConfig
    tp: TensorParallelGroup
    layers: list[Block]
    norm: RMSNorm

    def front(
        self, batch: Batch, pool: GroupedQueryKVPool, uses_replay_batch: bool
    ) -> QueriesAtCut:
        """One GEMM makes q, k and v, so this ends with the last layer's KV write either way."""
        residual = self.embed(batch.token_ids)
        x = rmsnorm(residual, self.layers[0].attn_norm)
        for layer, next_layer in itertools.pairwise(self.layers):
            q = layer.attn.project_and_cache(x, batch, pool)
            x, residual = layer.finish(q, residual, next_layer.attn_norm, batch, pool)
        q = self.layers[-1].attn.project_and_cache(x, batch, pool)
        return QueriesAtCut(taps=(), q=q, residual=residual)

    def back(
        self, state: QueriesAtCut, batch: Batch, pool: GroupedQueryKVPool, uses_replay_batch: bool
    ) -> BackOutput:
        rows = batch.row_indices if uses_replay_batch else slice(None)
        hidden_states, _ = self.layers[-1].finish(
            state.q[rows], state.residual[rows], self.norm, batch, pool
        )
        return BackOutput(hidden_states)

    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        return 0 if mode == "off" else prompt_length - 1

    def create_pool(self, layout: PoolLayout, num_draft_layers: int) -> GroupedQueryKVPool:
        windows = [layer.attn.window for layer in self.layers]
        num_kv_heads = self.config.num_key_value_heads // self.tp.world_size
        return GroupedQueryKVPool(layout, windows, num_kv_heads, self.config.head_dim)
