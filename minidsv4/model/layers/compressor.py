"""The compressor: one KV entry and one index key for every `ratio` positions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from minidsv4.batch import Batch, CompressionGroups
from minidsv4.kernels.ops.compressor import pool_groups
from minidsv4.kernels.ops.kv_cache import write_entries
from minidsv4.kernels.ops.linear import linear_float32
from minidsv4.kernels.ops.norm import RMSNorm, rmsnorm
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.side_stream import SideStream
from minidsv4.mem_cache.pools import DeepseekKVPool
from minidsv4.model.layers.hyper_connections import SUBLAYER_STREAM

COMPRESSOR_STREAM = SideStream()  # whoever reads entries or index keys joins it first


@dataclass(eq=False)
class BaseCompressor(ABC):
    """Projects, pools each group, and keeps the state of unfinished groups for later steps.

    Every row is computed. One that ends no group writes its entry to the sink.
    """

    layer_id: int
    ratio: int
    inv_freq: Tensor
    wkv_wgate: Tensor  # [2 · state channels, hidden]; at ratio 1, which pools nothing, wkv alone

    @property
    def state_channels(self) -> int:
        return len(self.wkv_wgate) // 2

    def __call__(self, x: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        """`write`, alongside the layer's other projections."""
        with COMPRESSOR_STREAM.fork(x):
            self._start_write(x, batch, pool)

    def write(self, x: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        self._start_write(x, batch, pool)
        SUBLAYER_STREAM.join()

    def _start_write(self, x: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        groups = batch.groups[self.ratio]
        projected = linear_float32(x, self.wkv_wgate)
        if self.ratio == 1:
            self.write_groups(projected, groups, pool)
            return
        kv_and_gate = projected.unflatten(1, (2, -1))
        states = pool.compressor_states[self.layer_id]
        state_table = pool.translator.state_table(batch.request_indices, pool.state_ring_size)
        latent, new_states = self.compress(
            kv_and_gate, batch.positions, groups, states, state_table
        )
        with SUBLAYER_STREAM.fork(new_states):  # only later steps read them
            states[groups.state_slots] = new_states
        self.write_groups(latent, groups, pool)

    def compress(
        self,
        kv_and_gate: Tensor,
        positions: Tensor,
        groups: CompressionGroups,
        states: Tensor,
        state_table: PageTable,
    ) -> tuple[Tensor, Tensor]:
        return pool_groups(kv_and_gate, positions, groups, states, state_table)

    @abstractmethod
    def write_groups(self, latent: Tensor, groups: CompressionGroups, pool: DeepseekKVPool) -> None:
        """From each group's latent, float32 [rows, width], to what the cache keeps of them."""


@dataclass(eq=False)
class Compressor(BaseCompressor):
    """V4.1's, whose index key is a projection of the normalised latent."""

    norm: RMSNorm
    wk: Tensor
    k_norm: RMSNorm

    def write_groups(self, latent: Tensor, groups: CompressionGroups, pool: DeepseekKVPool) -> None:
        positions = groups.start_positions
        slots = groups.entry_slots
        latent = rmsnorm(latent, self.norm)
        compressed_kv = pool.compressed_kv[self.layer_id]
        write_entries(latent, None, positions, self.inv_freq, compressed_kv, slots)

        keys = linear_float32(latent.to(self.wk.dtype), self.wk)
        index_keys = pool.index_keys[self.layer_id]
        write_entries(keys, self.k_norm, positions, self.inv_freq, index_keys, slots)
