"""Engram: a lookup by the hashes of the n-grams that end at each token."""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.ops.engram import engram_gate
from minidsv4.kernels.ops.kv_cache import gather_entries
from minidsv4.kernels.ops.linear import linear
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.side_stream import SideStream
from minidsv4.model.footprint import LookedUp
from minidsv4.model.layers.hyper_connections import Streams
from minidsv4.offload.disk_table import DiskTable


@dataclass(eq=False)
class NgramHash:
    """The table is a run of *columns*, one for each n-gram size and head. All is in int64."""

    token_classes: LookedUp[Tensor]  # [vocabulary + 1]; the last is for token -1, the padding
    multipliers: Tensor  # [max n-gram size]
    ngram_of_column: Tensor  # [columns] 0 for a 2-gram, 1 for a 3-gram, and so on
    primes: Tensor  # [columns] the rows that each has
    offsets: Tensor  # [columns] its first row

    def __call__(self, token_history: Tensor) -> Tensor:
        """From the tokens [rows, max n-gram size], latest first, to table rows [rows, columns]."""
        terms = (self.token_classes[token_history] * self.multipliers).unbind(1)
        _, *ngram_hashes = itertools.accumulate(terms, torch.bitwise_xor)
        hashes = torch.stack(ngram_hashes, 1)
        return hashes[:, self.ngram_of_column] % self.primes + self.offsets


@dataclass(eq=False)
class Engram:
    """Each rank has some of the columns, so the table exists once however many ranks there are."""

    hash: NgramHash
    table: LookedUp[QuantizedTensor]  # [table rows, engram_head_dim], maybe in host memory
    wkv: QuantizedTensor
    qk_weight: Tensor  # float32 [hc_mult, hidden]: q_weight ⊙ k_weight
    eps: float
    dtype: torch.dtype
    tp: TensorParallelGroup
    # Each layer has its own, so that an early layer does not wait for a later one's lookup.
    lookup_stream: SideStream = field(default_factory=SideStream)

    def lookup(self, token_history: Tensor) -> Tensor:
        """The embeddings [rows, columns · engram_head_dim], fetched while earlier layers run."""
        with self.lookup_stream.fork(token_history):
            rows = self.table_rows(token_history)
            return gather_entries(rows, self.table, self.dtype).flatten(1)

    def table_rows(self, token_history: Tensor) -> Tensor:
        return self.hash(token_history)

    def __call__(self, streams: Streams, embeddings: Tensor) -> Streams:
        values = streams.values
        self.lookup_stream.join()
        projected = self.tp.all_reduce(linear(embeddings, self.wkv))
        keys_and_value = projected.unflatten(1, (-1, values.shape[2]))
        return Streams(engram_gate(values, keys_and_value, self.qk_weight, self.eps), streams.pre)


@dataclass(eq=False)
class DiskEngram(Engram):
    """The table stays in its file, and `table` holds only the rows that the current step reads."""

    disk_table: DiskTable = field(kw_only=True)
    is_after_cut: bool = field(kw_only=True)  # then it may get only the replay rows

    def read_ahead(self, token_history: Tensor) -> None:
        """Call this before the step. It waits for the device, so no earlier step reads `table`."""
        self.disk_table.read(self.hash(token_history).flatten().cpu(), out=self.table)

    def table_rows(self, token_history: Tensor) -> Tensor:
        num_rows = len(token_history)
        num_entries = num_rows * len(self.hash.primes)
        assert num_entries <= len(self.table.data)
        return torch.arange(num_entries, device=token_history.device).view(num_rows, -1)
