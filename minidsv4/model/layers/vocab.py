"""The embedding and the head. Each rank has the rows of an equal share of the vocabulary."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.ops.linear import linear_float32
from minidsv4.model.footprint import LookedUp


@dataclass(eq=False)
class Embedding:
    weight: LookedUp[Tensor]  # [vocabulary / ranks, hidden]
    tp: TensorParallelGroup

    def __call__(self, token_ids: Tensor) -> Tensor:
        """From token ids [rows] to [rows, hidden]."""
        if self.tp.world_size == 1:
            return F.embedding(token_ids, self.weight)
        shard_size = len(self.weight)
        embedding = F.embedding(token_ids % shard_size, self.weight)
        is_remote = token_ids // shard_size != self.tp.rank
        return self.tp.all_reduce(embedding.masked_fill_(is_remote[:, None], 0))


@dataclass(eq=False)
class LMHead:
    weight: Tensor  # [vocabulary / ranks, hidden]
    tp: TensorParallelGroup

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """From [rows, hidden] to the logits, float32 [rows, vocabulary]."""
        return self.tp.all_gather_columns(linear_float32(hidden_states, self.weight))
